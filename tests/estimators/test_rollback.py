import sys

import numpy as np
import pytest
from estimators.saved_estimators import CASES, fit_case

from rachel.core.serialization.model_file import to_bytes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
TRAINING_FUNCTIONS = {"_solve_tall", "_minimize", "_decompose_covariance", "_run_lloyd", "run_epoch", "fit_full_batch"}


def interrupt_after_training(function, *arguments):
    """Raise KeyboardInterrupt inside `function` when the first training routine returns."""

    def profile(frame, event, _):
        if event == "return" and frame.f_code.co_name in TRAINING_FUNCTIONS:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        with pytest.raises(KeyboardInterrupt):
            function(*arguments)
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("name", CASES)
def test_interrupted_training_restores_model(name):
    estimator, (_, X, y) = fit_case(name), CASES[name]
    calls = [(estimator.partial_fit, X)] if hasattr(estimator, "partial_fit") else []
    if not getattr(estimator, "warm_start", False):
        calls.append((estimator.fit, np.asarray(X)[:, :2]))
    for method, rows in calls:
        expected = to_bytes(estimator)
        interrupt_after_training(method, rows, y)
        assert to_bytes(estimator) == expected
    if hasattr(estimator, "warm_start"):
        expected = to_bytes(estimator.set_params(warm_start=True))
        interrupt_after_training(estimator.fit, X, y)
        assert to_bytes(estimator) == expected


@pytest.mark.parametrize("name", ["MLPClassifier", "SGDClassifier_partial"])
def test_interrupted_partial_fit_removes_new_class(name):
    estimator, X = fit_case(name), CASES[name][1]
    expected = to_bytes(estimator)
    interrupt_after_training(estimator.partial_fit, X[:2], ["new", "x"])
    assert to_bytes(estimator) == expected
