import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import cluster, decomposition, linear_model, svm
from sklearn.datasets import make_blobs, make_classification, make_regression

import rachel


def count_correct_digits(actual, exact):
    return -np.log10(np.max(np.abs(np.subtract(actual, exact)) / np.abs(exact)) + 1e-17)


def solve_exact_least_squares(X, y):
    """The normal equations in rational arithmetic. The intercept comes first."""
    rows = np.array(
        [
            [Fraction(1), *map(Fraction, row), Fraction(target)]
            for row, target in zip(X.tolist(), y.tolist(), strict=True)
        ]
    )
    system = rows[:, :-1].T @ rows
    for index in range(len(system)):
        system[index] /= system[index, index]
        others = np.arange(len(system)) != index
        system[others] -= np.outer(system[others, index], system[index])
    return system[:, -1].astype(float)


@pytest.mark.parametrize(
    ("name", "degree", "expected_digits"),
    [("Norris", 1, 12), ("NoInt1", 1, 14), ("Longley", 1, 12), ("Wampler1", 5, 14), ("Filip", 10, 7)],
)
def test_nist_certified_coefficients(shared_data, name, degree, expected_digits):
    text = (shared_data / "nist" / f"{name}.dat").read_text()
    certified, data = (
        [float(value) for value in re.findall(r"^\s+B\d+\s+(\S+)", text, re.M)],
        np.loadtxt(text.splitlines()[60:]),
    )
    X = data[:, 1:] if degree == 1 else data[:, 1:] ** np.arange(1, degree + 1)
    model = rachel.LinearRegression(fit_intercept=name != "NoInt1").fit(X, data[:, 0])
    assert count_correct_digits([model.intercept_, *model.coef_][-len(certified) :], certified) >= expected_digits


@pytest.mark.parametrize("noise", [0, 1e3, 1e5, 1e7])
def test_polynomial_matches_rational_arithmetic(noise):
    X = np.arange(21.0)[:, None] ** np.arange(1, 6)
    y = 1 + X.sum(axis=1) + np.round(np.random.default_rng(0).normal(0, noise, 21))
    model = rachel.LinearRegression().fit(X, y)
    assert count_correct_digits([model.intercept_, *model.coef_], solve_exact_least_squares(X, y)) >= 13


def test_rent_example_coefficients():
    areas, rents = np.array([[40.0], [65], [80], [81], [100], [120]]), [500, 620, 855, 910, 1100, 1250]
    line, curve = (rachel.LinearRegression().fit(areas ** np.arange(1, degree + 1), rents) for degree in (1, 5))
    assert count_correct_digits([line.intercept_, *line.coef_], [58.78926702, 10.04581152]) > 9
    exact = [-201202.532468, 14413.7184232, -394.629839327, 5.20499215368, -0.0331906676657, 8.21303696304e-5]
    assert count_correct_digits([curve.intercept_, *curve.coef_], exact) > 10.5


@given(st.integers(0, 999), st.sampled_from([np.float32, np.float64]), st.sampled_from([0, 1e3, 1e6]))
def test_large_offsets_and_scales(seed, dtype, offset):
    rng, scales = np.random.default_rng(seed), np.array([1e-6, 1, 1e6])
    X = ((rng.normal(size=(30, 3)) + offset) * scales).astype(dtype)
    y = rng.normal(size=30)
    model = rachel.LinearRegression().fit(X, y)
    assert count_correct_digits([model.intercept_, *model.coef_], solve_exact_least_squares(X, y)) >= 11
    singular = np.linalg.svd((X - X.mean(axis=0, dtype=float))[:, ::-1], compute_uv=False)
    np.testing.assert_allclose(rachel.PCA().fit(X).singular_values_, singular, rtol=1e-6)


@pytest.mark.parametrize("rows", [5, 60, 5000])
def test_rank_deficient_minimum_norm(rows):
    rng = np.random.default_rng(0)
    base = rng.normal(size=(rows, 3))
    X, y = (
        np.c_[base, 100 * base[:, 0] + base[:, 1], np.full(rows, 0.1), np.eye(3)[rng.integers(3, size=rows)]],
        rng.normal(size=rows),
    )
    expected = np.linalg.pinv(X - X.mean(axis=0), rcond=1e-11) @ (y - y.mean())
    np.testing.assert_allclose(rachel.LinearRegression().fit(X, y).coef_, expected, atol=1e-9)


def test_small_singular_value_is_kept():
    rng = np.random.default_rng(0)
    first, residual = rng.normal(size=(2, 500))
    X = np.c_[first, first + 1e-10 * residual]
    assert rachel.LinearRegression().fit(X, residual).score(X, residual) > 0.999


@pytest.mark.parametrize("shape", [(200, 8), (20, 50), (3000, 150)])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"alpha": np.array([0.1, 30])}, {"positive": True}])
def test_ridge_matches_sklearn(shape, options):
    X, y = make_regression(*shape, n_targets=2, noise=9, bias=5, random_state=0)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    actual, expected = (
        implementation(tol=1e-14, **options).fit(X + 3, y, weights)
        for implementation in (rachel.Ridge, linear_model.Ridge)
    )
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=0.05 if "positive" in options else 1e-7)


def test_sparse_ridge_matches_dense():
    X = sparse.random_array((400, 900), density=0.02, rng=0, format="csr")
    y = np.random.default_rng(0).normal(size=400)
    np.testing.assert_allclose(
        rachel.Ridge(tol=1e-10).fit(X, y).coef_, linear_model.Ridge().fit(X.toarray(), y).coef_, atol=1e-7
    )


@pytest.mark.parametrize(("rows", "features", "classes"), [(300, 6, 2), (300, 6, 4), (30_000, 10, 2), (900, 120, 6)])
@pytest.mark.parametrize("options", [{}, {"alpha": 100, "class_weight": "balanced"}, {"fit_intercept": False}])
def test_logistic_regression_matches_sklearn(rows, features, classes, options):
    X, y = make_classification(rows, features, n_informative=4, n_classes=classes, flip_y=0.1, random_state=0)
    X = X * np.geomspace(0.01, 100, features) + 2
    expected = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **options).fit(X, y)
    for convert in np.array, sparse.csr_array:
        actual = rachel.LogisticRegression(**options).fit(convert(X), y)
        np.testing.assert_allclose(
            actual.predict_proba(X), expected.predict_proba(X), atol=2e-4 if convert is np.array else 5e-3
        )
        np.testing.assert_allclose(actual.coef_, expected.coef_, atol=2e-3 if convert is np.array else 2e-2)


def test_sgd_converges_to_closed_form():
    X, y = make_regression(2000, 5, noise=20, bias=300, random_state=0)
    X = X * [0.01, 1, 1, 10, 1000] + 7
    actual, exact = (
        rachel.SGDRegressor(alpha=0.01, tol=None, max_iter=200, random_state=0).fit(X, y),
        linear_model.Ridge(0.01 * 2000).fit(X, y),
    )
    assert np.abs(actual.predict(X) - exact.predict(X)).mean() < 0.005 * y.std()
    np.testing.assert_allclose(X @ actual.coef_ + actual.intercept_, actual.predict(X))

    X, y = make_classification(2000, 5, flip_y=0.1, random_state=0)
    for loss, reference in (
        ("log_loss", linear_model.LogisticRegression(alpha=20)),
        ("hinge", svm.SVC(C=0.05, kernel="linear")),
    ):
        actual = rachel.SGDClassifier(loss, alpha=0.01, tol=None, max_iter=200, random_state=0).fit(X, y)
        np.testing.assert_allclose(actual.coef_, reference.fit(X, y).coef_, atol=0.03)


def test_perceptron_matches_sklearn():
    X, y = make_classification(100, 4, random_state=0)
    options = {"loss": "perceptron", "learning_rate": "constant", "eta0": 1, "penalty": None, "shuffle": False}
    actual, expected = rachel.SGDClassifier(scale=False, **options), linear_model.SGDClassifier(**options)
    np.testing.assert_allclose(*(model.partial_fit(X, y, [0, 1]).coef_ for model in (actual, expected)))


@pytest.mark.parametrize("shape", [(200, 12), (15, 60)])
@pytest.mark.parametrize("options", [{}, {"n_components": 4, "whiten": True}, {"n_components": 0.8}])
def test_pca_matches_sklearn(shape, options):
    X = np.random.default_rng(0).normal(size=shape) * np.linspace(1, 5, shape[1]) + 100
    actual, expected = rachel.PCA(**options).fit(X), decomposition.PCA(svd_solver="full", **options).fit(X)
    np.testing.assert_allclose(actual.transform(X), expected.transform(X), atol=1e-8)
    np.testing.assert_allclose(actual.explained_variance_ratio_, expected.explained_variance_ratio_, atol=1e-12)
    np.testing.assert_allclose(actual.components_ @ actual.components_.T, np.eye(actual.n_components_), atol=1e-9)
    np.testing.assert_allclose(
        actual.inverse_transform(actual.transform(X)), expected.inverse_transform(expected.transform(X))
    )
    np.testing.assert_allclose(actual.get_covariance(), expected.get_covariance(), atol=1e-8)
    if options:  # with all components of wide data, the covariance is singular
        assert actual.score(X) == pytest.approx(expected.score(X))


def test_sparse_pca_matches_sklearn():
    X = sparse.random_array((1600, 1700), density=0.01, rng=0, format="csr")
    actual, expected = rachel.PCA(3).fit(X), decomposition.PCA(3).fit(X)
    np.testing.assert_allclose(actual.explained_variance_ratio_, expected.explained_variance_ratio_)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array, np.float32])
def test_kmeans_matches_sklearn(convert):
    X, weights = make_blobs(3000, 7, centers=4, cluster_std=4, random_state=0)[0], np.arange(3000) % 3
    actual, expected = (
        implementation(6, init=X[:6], tol=0).fit(convert(X), sample_weight=weights)
        for implementation in (rachel.KMeans, cluster.KMeans)
    )
    np.testing.assert_array_equal(actual.labels_, expected.labels_)
    assert (actual.inertia_, -actual.score(convert(X), sample_weight=weights)) == pytest.approx(
        (expected.inertia_,) * 2, rel=1e-5
    )
    np.testing.assert_allclose(actual.transform(convert(X)), expected.transform(convert(X)), atol=1e-3)


@pytest.mark.parametrize("offset", [np.full(4, 1e5), np.array([0, 0, 1e5, 1e5])])
def test_kmeans_float32_large_offset(offset):
    true_labels = np.arange(400) % 4
    X = np.float32(np.random.default_rng(0).normal(0, 0.1, (400, 2)) + (offset + 5 * np.arange(4))[true_labels, None])
    model = rachel.KMeans(4, n_init=3, random_state=0).fit(X)
    assert len(set(zip(true_labels, model.labels_, model.predict(X), strict=True))) == len(set(model.labels_)) == 4


def test_kmeans_empty_cluster_and_restarts():
    X = make_blobs(600, centers=12, cluster_std=0.3, random_state=0)[0]
    assert len(set(rachel.KMeans(3, init=[X[0], [1e3, 0], [0, 1e3]]).fit(X).labels_)) == 3
    single_run, best_of_30 = (
        rachel.KMeans(12, init="random", n_init=count, random_state=0).fit(X) for count in (1, 30)
    )
    assert best_of_30.inertia_ < single_run.inertia_


@pytest.mark.parametrize("seed", range(12))
def test_kmeans_skips_no_row_that_changes_cluster(seed):
    rng = np.random.default_rng(seed)
    features, clusters = rng.integers(1, 40), rng.integers(1, 20)
    X = (
        rng.normal(size=(3000, features))
        + rng.uniform(0, 4) * rng.normal(size=(7, features))[rng.integers(7, size=3000)]
    )
    centers = X[:clusters]
    for _ in range(15):
        labels = ((X[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)
        centers = np.array([X[labels == cluster].mean(axis=0) for cluster in range(clusters)])
    model = rachel.KMeans(clusters, init=X[:clusters], max_iter=15, tol=0).fit(X)
    np.testing.assert_allclose(model.cluster_centers_, centers, atol=1e-9)
