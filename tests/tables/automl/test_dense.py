import numpy as np
import pytest

import rachel
from rachel.tables.automl.dense import DenseModel
from rachel.tables.automl.predictor import compute_model_outputs

X = np.random.default_rng(0).normal(3, 2, size=(60, 3))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("estimator", "class_count"),
    [
        (rachel.Ridge(), 0),
        (rachel.LogisticRegression(), 2),
        (rachel.LogisticRegression(), 3),
        (rachel.MLPRegressor(max_iter=3, random_state=0, activation="tanh"), 0),
        (rachel.MLPRegressor(max_iter=3, random_state=0, loss="poisson"), 0),
        (rachel.MLPClassifier(max_iter=3, random_state=0, activation="logistic"), 2),
        (rachel.MLPClassifier(max_iter=3, random_state=0, activation="identity"), 3),
    ],
)
def test_matrices_reproduce_estimator(estimator, class_count):
    estimator.fit(X, np.digitize(X[:, 0], [2, 4][: class_count - 1]) if class_count else X[:, 0] ** 2)
    model = DenseModel.from_state(DenseModel.from_estimator(estimator).to_state())
    expected = estimator.predict_proba(X) if class_count else estimator.predict(X)[:, None]
    np.testing.assert_allclose(compute_model_outputs(model, X, class_count), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(model.load_estimator().predict(X), estimator.predict(X))


def test_mismatched_estimator_is_rejected():
    state, other = (DenseModel.from_estimator(rachel.Ridge().fit(X[:, :size], X[:, 0])).to_state() for size in (2, 3))
    with pytest.raises(rachel.RachelError, match="does not match its layers"):
        DenseModel.from_state(state | {"estimator": other["estimator"]}).load_estimator()
