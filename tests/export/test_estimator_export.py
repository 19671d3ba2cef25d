import numpy as np
import pytest
from export.onnx_runner import run_onnx
from sklearn.datasets import make_classification

import rachel

X, CLASSES = make_classification(300, 6, n_informative=4, n_classes=3, random_state=0)
X = 10 * X + 100
TARGETS, TEXT_LABELS = X[:, :2] ** 2 / 100, np.array(["x", "y", "z"])[CLASSES]


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (rachel.LinearRegression(), TARGETS[:, 0]),
        (rachel.Ridge(), TARGETS),
        (rachel.SGDRegressor(), TARGETS[:, 0]),
        (rachel.MLPRegressor(activation="tanh"), TARGETS),
        (rachel.MLPRegressor("poisson", 9, "logistic"), TARGETS[:, 0]),
        (rachel.LogisticRegression(), TEXT_LABELS),
        (rachel.LogisticRegression(), CLASSES > 0),
        (rachel.SGDClassifier(), CLASSES),
        (rachel.SGDClassifier("log_loss"), TEXT_LABELS),
        (rachel.MLPClassifier(), TEXT_LABELS),
        (rachel.MLPClassifier(), CLASSES % 2),
        (rachel.MLPClassifier(), (X[:, :3] > 100).astype(int)),
        (rachel.PCA(3, whiten=True), None),
        (rachel.KMeans(5), None),
    ],
)
def test_estimator_onnx_matches_predict(model, y, tmp_path):
    rows = np.float32(np.random.default_rng(1).normal(100, 15, (200, 6)))
    model.set_params(**{"random_state": 0} if "random_state" in model.get_params() else {})
    outputs = run_onnx(model.fit(X, y), tmp_path, rows)
    expected = model.predict(rows) if hasattr(model, "predict") else model.transform(rows)
    assert outputs[0].shape == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(outputs[0], expected, rtol=1e-4, atol=1e-4)
    else:
        assert outputs[0].tolist() == expected.tolist()
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(outputs[1], model.predict_proba(rows), atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("offset", "std"), [(1.7e9, 100), (1.7e9, 1e7), (1e4, 0.01)])
@pytest.mark.parametrize("name", ["Ridge", "SGDRegressor", "MLPRegressor", "PCA", "KMeans"])
def test_large_offset_exports_float64_input(name, offset, std, tmp_path):
    noise = np.random.default_rng(0).normal(size=(60, 2))
    rows = noise * [std, 1] + [offset, 0]
    getattr(rachel, name)(random_state=0).fit(rows, noise.sum(axis=1)).save(tmp_path / "model")
    model = rachel.load(tmp_path / "model")
    expected = model.transform(rows) if name == "PCA" else model.predict(rows)
    np.testing.assert_allclose(run_onnx(model, tmp_path, rows)[0], expected, atol=1e-5)
