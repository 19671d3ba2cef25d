"""Code paths that divide their work among threads."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import rachel
from rachel.estimators.neural import parallel

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def fit_network(X, y, sample_weight=None, **options):
    settings = {"batch_size": 101, "max_iter": 3, "early_stopping": False, "alpha": 0.5, "dtype": "float64"}
    return rachel.MLPClassifier((40, 9), random_state=0, **settings, **options).fit(X, y, sample_weight)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return rng.normal(size=(990, 20)), rng.integers(3, size=990), rng.uniform(0.5, 2, 990)


@pytest.mark.parametrize("options", [{}, {"solver": "sgd", "activation": "tanh"}])
def test_parallel_descent_matches_serial_descent(monkeypatch, data, options):
    expected = fit_network(*data, **options)
    monkeypatch.setattr(parallel, "_MIN_BATCH_COST", 0)
    actual = fit_network(*data, **options)
    np.testing.assert_allclose(actual.loss_curve_, expected.loss_curve_, rtol=1e-9)
    np.testing.assert_allclose(actual.predict_proba(data[0]), expected.predict_proba(data[0]), atol=1e-9)


def test_parallel_descent_is_independent_of_the_thread_count(monkeypatch, data):
    monkeypatch.setattr(parallel, "_MIN_BATCH_COST", 0)
    monkeypatch.setattr(parallel, "_CHUNK_COST", 500_000)
    weights = []
    for thread_count in 1, 2:
        with threadpool_limits(thread_count):
            weights.append(fit_network(*data, dropout=0.2).coefs_[0])
    np.testing.assert_array_equal(*weights)


def test_parallel_descent_rejects_nan(monkeypatch, data):
    monkeypatch.setattr(parallel, "_MIN_BATCH_COST", 0)
    X, y, _ = data
    network = fit_network(X, y)
    X[-1, 3] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        network.partial_fit(X, y)


def test_sums_are_independent_of_the_thread_count():
    X, components = np.random.default_rng(0).normal(size=(20_000, 40)), []
    for thread_count in 1, 2:
        with threadpool_limits(thread_count):
            components.append(rachel.PCA().fit(X).components_)
    np.testing.assert_array_equal(*components)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_kmeans_rejects_a_non_finite_value_outside_its_sample(value):
    X = np.random.default_rng(0).normal(size=(20_000, 3))
    model = rachel.KMeans(4, max_iter=2, random_state=0).fit(X)
    X[1, 2] = value
    for method in model.fit, model.predict, model.transform:
        with pytest.raises(ValueError, match=r"NaN|infinity"):
            method(X)
