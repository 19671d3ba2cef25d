"""Code paths for wide or sparse data."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import cluster, linear_model
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

import rachel


def make_documents(rows=1500, words=4000):
    """Return normalized word counts with a Zipf distribution."""
    rng = np.random.default_rng(1)
    used = ((rng.zipf(1.2, 40 * rows) - 1) % words).astype(np.int32)
    counts = sparse.csr_array((np.ones(len(used)), (np.arange(len(used), dtype=np.int32) // 40, used)), (rows, words))
    return sparse.csr_array(normalize(counts))


@pytest.mark.parametrize("targets", [1, 2, 150])
@pytest.mark.parametrize("collinear", [False, True])
def test_least_squares_many_columns(targets, collinear):
    rng = np.random.default_rng(0)
    X, Y, weights = rng.normal(3, size=(900, 200)), rng.normal(size=(900, targets)), rng.random(900)
    X[:, 0] = X[:, 1] if collinear else X[:, 0]
    actual, expected = (library.LinearRegression().fit(X, Y, weights) for library in (rachel, linear_model))
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-10)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=1e-9)
    assert actual.rank_ == 200 - collinear


@pytest.mark.parametrize("intercept", [True, False])
def test_wide_ridge_ignores_offset(intercept):
    rng = np.random.default_rng(0)
    X, y = rng.integers(-99, 99, (60, 1300)) / 16, rng.normal(size=60)
    weights = rng.integers(3, size=60)
    expected = linear_model.Ridge(fit_intercept=intercept).fit(X, y, weights).coef_
    actual = rachel.Ridge(fit_intercept=intercept).fit(X + 2.0**40 * intercept, y, weights).coef_
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(("classes", "offset"), [(2, 1), (3, 1), (2, 1e7)])
def test_logistic_regression_wide_rows(classes, offset):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(300, 1100)), np.arange(300) % classes, rng.integers(3, size=300)
    expected = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(X, y, weights)
    actual = rachel.LogisticRegression(tol=1e-8).fit(X + offset, y, weights)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-4)


@pytest.mark.parametrize("classes", [2, 4, 15])
def test_logistic_regression_sparse_iteration_count(classes):
    rng = np.random.default_rng(0)
    X = make_documents()
    y = (X @ rng.normal(size=(X.shape[1], classes))).argmax(axis=1)
    actual = rachel.LogisticRegression().fit(X, y)
    expected = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(X, y)
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=2e-3)
    assert actual.n_iter_[0] < 40


def test_sparse_kmeans_matches_sklearn():
    rng = np.random.default_rng(0)
    X, weights = make_documents(), rng.random(1500)
    start = X[:40].toarray()
    actual, expected = (
        library.KMeans(40, init=start, tol=0).fit(X, sample_weight=weights) for library in (rachel, cluster)
    )
    assert actual.inertia_ == pytest.approx(expected.inertia_)


@pytest.mark.parametrize("estimator_class", [rachel.Ridge, rachel.SGDRegressor])
@pytest.mark.parametrize("convert", [np.float32, sparse.csr_array, sparse.csr_matrix, sparse.csc_array])
def test_predict_accepts_formats_and_rejects_nan(estimator_class, convert):
    rng = np.random.default_rng(0)
    X = rng.integers(5, size=(3000, 40)) * (np.arange(40) > 0) * 1.0
    model = estimator_class().fit(X, X[:, 1:4])
    np.testing.assert_allclose(model.predict(convert(X)), model.predict(X), atol=1e-9)
    X[2500, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.predict(convert(X))
    with pytest.raises(ValueError, match="features"):
        model.predict(convert(X[:, 1:]))


@pytest.mark.parametrize(("noise", "scale"), [(1, 1), (1e-3, 1), (1, 1e-22), (1, 1e20)])
def test_float32_pca_matches_float64_svd(noise, scale):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(1500, 5)) @ rng.normal(size=(5, 140))
    X = (scale * (signal + noise * rng.normal(size=signal.shape) + 100)).astype(np.float32)
    singular = np.linalg.svd(X - X.mean(axis=0, dtype=np.float64), compute_uv=False)
    np.testing.assert_allclose(rachel.PCA(10).fit(X).singular_values_, singular[:10], rtol=1e-6)


def test_sparse_sgd_reaches_the_objective_of_sklearn():
    X, rng = TfidfTransformer().fit_transform(make_documents(15_000, 40_000)), np.random.default_rng(0)
    y = X @ rng.normal(size=X.shape[1])
    y = np.sign(y - np.median(y))

    def compute_objective(model):
        model.fit(X, y)
        return np.maximum(1 - y * model.decision_function(X), 0).mean() + model.alpha / 2 * np.sum(model.coef_**2)

    actual, expected = (compute_objective(m.SGDClassifier(random_state=0)) for m in (rachel, linear_model))
    assert actual < 1.004 * expected
