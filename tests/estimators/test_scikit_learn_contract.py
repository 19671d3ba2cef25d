import pickle
import warnings

import numpy as np
import pytest
from sklearn import cluster, decomposition, linear_model, neural_network
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils import estimator_checks

import rachel

NAMES = ["LinearRegression", "Ridge", "LogisticRegression", "SGDRegressor", "SGDClassifier"]
NAMES += ["MLPRegressor", "MLPClassifier", "PCA", "KMeans"]
SKLEARN_CLASSES = {
    name: getattr(module, name)
    for module in (cluster, decomposition, linear_model, neural_network)
    for name in NAMES
    if hasattr(module, name)
}
# scikit-learn expects the same failures of its own classes: their random draws depend on the row order.
ROW_ORDER_DEPENDENT = {"KMeans", "SGDRegressor", "SGDClassifier"}
WEIGHT_CHECKS = [f"check_sample_weight_equivalence_on_{data}_data" for data in ("dense", "sparse")]


def make_estimator(name):
    estimator = getattr(rachel, name)()
    return estimator.set_params(random_state=0) if "random_state" in estimator.get_params() else estimator


def run_inference(estimator, X):
    return estimator.transform(X) if hasattr(estimator, "transform") else estimator.predict(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_check_estimator(name):
    expected = dict.fromkeys(WEIGHT_CHECKS, "depends on row order") if name in ROW_ORDER_DEPENDENT else {}
    results = estimator_checks.check_estimator(getattr(rachel, name)(), expected_failed_checks=expected, on_fail=None)
    assert len(results) > 40
    assert not {
        result["check_name"]: str(result["exception"])[:400] for result in results if result["status"] == "failed"
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_additional_sklearn_checks(name):
    checks = ["check_dataframe_column_names_consistency"]
    if name in ("PCA", "KMeans"):
        checks += [
            "check_set_output_transform",
            "check_set_output_transform_pandas",
            "check_global_output_transform_pandas",
        ]
        checks += ["check_transformer_get_feature_names_out", "check_transformer_get_feature_names_out_pandas"]
    for check in checks:
        getattr(estimator_checks, check)(name, make_estimator(name))  # raises AssertionError on failure


@pytest.mark.parametrize("name", NAMES)
def test_clone_pickle_and_save_round_trip(name, tmp_path):
    X, y = make_blobs(300, 4, random_state=0)
    y = np.array(["=a", "b", "c"])[y] if is_classifier(make_estimator(name)) else y
    fitted = make_estimator(name).fit(X, y)
    fitted.save(tmp_path / "model")
    for copy in clone(fitted).fit(X, y), pickle.loads(pickle.dumps(fitted)), rachel.load(tmp_path / "model"):
        assert copy.get_params() == fitted.get_params()
        np.testing.assert_array_equal(run_inference(copy, X), run_inference(fitted, X))


@pytest.mark.parametrize("name", NAMES)
def test_pipeline_in_grid_search(name):
    X, y = make_blobs(120, 3, centers=2, random_state=0)
    search = GridSearchCV(
        make_pipeline(PolynomialFeatures(include_bias=False), make_estimator(name)),
        {"polynomialfeatures__degree": [1, 2]},
        cv=2,
    )
    search.fit(X, y)
    if name in ("PCA", "KMeans"):
        reference = clone(search).set_params(
            estimator=make_pipeline(PolynomialFeatures(include_bias=False), SKLEARN_CLASSES[name]())
        )
        reference.set_params(**{f"estimator__{name.lower()}__random_state": 0}).fit(X, y)
        assert search.best_score_ == pytest.approx(reference.best_score_, rel=0.2 if name == "KMeans" else 1e-6)
    else:
        assert search.best_score_ > 0.8


@pytest.mark.parametrize("scheme", [OneVsRestClassifier, OneVsOneClassifier])
@pytest.mark.parametrize("name", ["LogisticRegression", "SGDClassifier", "MLPClassifier"])
def test_multiclass_wrappers(scheme, name):
    X, y = make_blobs(150, 4, centers=4, random_state=1)
    assert cross_val_score(scheme(make_estimator(name)), X, y, cv=2).min() > 0.95


@pytest.mark.parametrize("name", NAMES)
def test_input_formats_are_equivalent_and_unmodified(name):
    import pandas as pd

    rng = np.random.default_rng(0)
    X = rng.integers(0, 9, (300, 5))
    y, weights = (X[:, 0] > X[:, 1]).astype(int), rng.integers(1, 4, 300).astype(float)
    fit_params = {} if name == "PCA" else {"sample_weight": weights}
    expected = run_inference(make_estimator(name).fit(X.astype(float), y, **fit_params), X.astype(float))
    read_only = X.astype(float)
    read_only.flags.writeable = weights.flags.writeable = False
    strided = np.repeat(X.astype(float), 2, axis=1)[:, ::2]
    for data in (X, X.astype(np.uint8), read_only, np.asfortranarray(X, float), strided, X.tolist(), pd.DataFrame(X)):
        np.testing.assert_allclose(
            run_inference(make_estimator(name).fit(data, y, **fit_params), data), expected, atol=1e-4
        )
        np.testing.assert_array_equal(data, X)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_non_finite_input_raises(name, value, message):
    X, y = make_blobs(40_000, 3, centers=2, random_state=0)
    fitted = make_estimator(name).fit(X[:100], y[:100])
    X[31_007, 1] = value
    with pytest.raises(ValueError, match=message):
        run_inference(fitted, X)
    with pytest.raises(ValueError, match=message):
        make_estimator(name).fit(X, y)


@pytest.mark.parametrize("name", NAMES)
def test_failed_fit_keeps_model(name):
    X, y = make_blobs(60, 4, random_state=0)
    model = make_estimator(name).fit(X, y)
    expected = run_inference(model, X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X[:, :2] * np.nan, y)
    np.testing.assert_array_equal(run_inference(model, X), expected)
    with pytest.raises(ValueError, match="expecting 4 features"):
        run_inference(model, X[:, :2])


@pytest.mark.parametrize("wrapper", [CalibratedClassifierCV, OneVsRestClassifier])
def test_hinge_network_in_wrappers(wrapper):
    X, y = make_blobs(60, 4, random_state=1)
    assert wrapper(rachel.MLPClassifier(8, loss="hinge", random_state=0)).fit(X, y).score(X, y) == 1


def test_options_match_sklearn():
    X, y = make_blobs(90, 2, cluster_std=2, random_state=0)
    starts = []
    rachel.KMeans(2, init=lambda X, count, random_state: starts.append(count) or X[:count]).fit(X)
    assert len(starts) == 10

    reference = linear_model.LogisticRegression(alpha=3, tol=1e-8).fit(X, y)
    np.testing.assert_allclose(
        rachel.LogisticRegression(**reference.get_params()).fit(X, y).coef_, reference.coef_, atol=1e-4
    )

    flagged = (make_estimator("MLPClassifier").set_params(early_stopping=flag).fit(X, y) for flag in (True, np.True_))
    np.testing.assert_array_equal(*(model.predict_proba(X) for model in flagged))


def test_warm_start_updates_activation_and_schedule():
    X, y = make_blobs(90, 2, random_state=0)
    network = rachel.MLPRegressor(warm_start=True, random_state=0).fit(X, y).set_params(activation="identity").fit(X, y)
    np.testing.assert_allclose(network.predict((X + X[::-1]) / 2), (network.predict(X) + network.predict(X[::-1])) / 2)
    linear = rachel.SGDRegressor(warm_start=True, learning_rate="invscaling", tol=None, max_iter=2)
    with warnings.catch_warnings(action="ignore"):
        assert linear.fit(X, y).fit(X, y).t_ == 2 * len(X)


def test_small_last_batch_is_dropped():
    X = np.random.default_rng(0).normal(size=(129, 3))
    network = rachel.MLPRegressor(max_iter=9, random_state=0).fit(X, X[:, 0])
    assert network.t_ == 128 * network.n_iter_
    assert network.set_params(learning_rate="constant", tol=1e9, n_iter_no_change=1).fit(X, X[:, 0]).t_ % 129 == 0


def test_logistic_regression_c_is_inverse_alpha():
    X, y = make_blobs(90, 2, cluster_std=4, random_state=0)
    assert rachel.LogisticRegression().get_params().keys() == linear_model.LogisticRegression().get_params().keys()
    for C, alpha in (0.25, 4), (np.inf, 0):
        expected = linear_model.LogisticRegression(alpha=alpha, tol=1e-10).fit(X, y).coef_
        for options in {"C": C}, {"alpha": alpha}:
            np.testing.assert_allclose(rachel.LogisticRegression(**options).fit(X, y).coef_, expected, atol=1e-4)
    with pytest.raises(ValueError, match="not both"):
        rachel.LogisticRegression(C=2, alpha=2).fit(X, y)


@pytest.mark.parametrize("name", NAMES)
def test_every_parameter_is_validated(name):
    X, y = make_blobs(30, 3, random_state=0)
    for parameter in make_estimator(name).get_params():
        with pytest.raises(ValueError, match=f"(?i){parameter}"):
            make_estimator(name).set_params(**{parameter: "nonsense"}).fit(X, y)


def test_pca_rejects_fraction_of_one():
    with pytest.raises(ValueError, match="n_components"):
        rachel.PCA(1.0).fit(np.eye(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("name", NAMES)
def test_output_dtypes_match_sklearn(name, class_count, tmp_path):
    X, y = make_blobs(40, 3, centers=class_count, random_state=0)
    for dtype in np.float32, np.float64:
        X = X.astype(dtype)
        reference = SKLEARN_CLASSES[name](**{"max_iter": 2} if "MLP" in name else {}).fit(X, y)
        make_estimator(name).fit(X, y).save(tmp_path / "model")
        estimator = rachel.load(tmp_path / "model")
        for method in (
            "predict",
            "predict_proba",
            "predict_log_proba",
            "decision_function",
            "transform",
            "score_samples",
        ):
            if hasattr(reference, method):
                assert getattr(estimator, method)(X).dtype == getattr(reference, method)(X).dtype, method
        if name == "KMeans":
            assert estimator.cluster_centers_.dtype == dtype


def test_edited_mlp_weights_take_effect(tmp_path):
    X, y = make_blobs(60, 3, random_state=0)
    X, y = 10 * X + 100, 50 * y
    estimator = rachel.MLPRegressor(hidden_layer_sizes=4, random_state=0).fit(X, y)
    estimator.coefs_[0][1] = 0
    estimator.coefs_[1] = np.arange(4.0)[:, None]
    estimator.intercepts_ = [np.full(4, 0.5), [7.0]]
    expected = np.maximum(X @ estimator.coefs_[0] + 0.5, 0) @ np.arange(4) + 7
    estimator.save(tmp_path / "model")
    for model in rachel.load(tmp_path / "model"), estimator:
        np.testing.assert_allclose(model.predict(X), expected)
    estimator.coefs_[1] *= 0
    np.testing.assert_allclose(estimator.predict(X), 7)
    assert estimator.partial_fit(X, y).coefs_[1].any()


def test_edited_sgd_weights_take_effect():
    X, y = make_blobs(60, 3, random_state=0)
    estimator = rachel.SGDRegressor(random_state=0).fit(X + 9, y)
    estimator.coef_[:], estimator.intercept_ = [1, 2, 3], 4
    np.testing.assert_allclose(estimator.predict(X), X @ [1, 2, 3] + 4)
