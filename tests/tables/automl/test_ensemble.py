import numpy as np
import pandas as pd
import pytest

import rachel
from rachel.tables.automl.ensemble import EnsembleSelector


def create_selector(*errors):
    y = np.random.default_rng(0).normal(size=400)
    return EnsembleSelector((y + np.array(errors))[:, :, None], y, np.ones(400), "r2")


def test_independent_errors_are_blended():
    first, second, third = np.random.default_rng(1).normal(size=(3, 400))
    assert create_selector(first, 9 * third, second).select([]) == pytest.approx([0.5, 0, 0.5], abs=0.13)
    assert create_selector(first, 0 * first, second).select([]).tolist() == [0, 1, 0]


def test_simple_model_loses_only_to_significant_gain():
    first, second = np.random.default_rng(1).normal(size=(2, 400))
    similar = second * 0.98 * np.sqrt(np.mean(first**2) / np.mean(second**2))
    assert create_selector(first, similar).select([0], may_blend=False).tolist() == [1, 0]
    assert create_selector(first, 0.7 * second).select([0], may_blend=False).tolist() == [0, 1]


@pytest.mark.parametrize(("probability", "expected"), [(0.97, [1, 0]), (0.7, [0, 1])])
def test_sharper_probabilities_need_large_gain(probability, expected):
    y = np.arange(400) % 2
    outputs = np.array([abs(np.eye(2)[y] - 1 + each) for each in (probability, 0.99)])
    assert EnsembleSelector(outputs, y, np.ones(400), "log_loss").select([0]).tolist() == expected


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("row_count", "degree"), [(6, 1), (9, 1), (12, 2), (20, 3)])
def test_exact_polynomial_is_recovered(row_count, degree, seed):
    X = pd.DataFrame({"x": np.random.default_rng(seed).uniform(-3, 3, row_count)})
    model = rachel.TableRegressor().fit(X, y := 2 * X.x**degree + 1)
    assert (model.report_["model"]["degree"], model.report_["model"]["blended"]) == (degree, [])
    np.testing.assert_allclose(model.predict(X), y, atol=0.05)


def test_default_search_finds_steps_in_skewed_column():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(3000, 3)), columns=["income", "b", "c"])
    y = np.floor(1.5 * X.income) % 2 + 0.1 * rng.normal(size=3000)
    X["income"] = np.exp(3 * X.income)
    model = rachel.TableRegressor().fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > 0.8
    assert next(iter(model.report_["importance"])) == "income"
