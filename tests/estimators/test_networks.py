import itertools
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_blobs, make_multilabel_classification
from sklearn.metrics import log_loss

import rachel
from rachel.errors import TrainingError

X = np.random.default_rng(0).uniform(-3, 3, (600, 2))
Y = np.sin(X[:, 0]) + X[:, 1] ** 2 / 4


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs", "cg"])
@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic"])
def test_solvers_fit_unscaled_data(solver, activation):
    model = rachel.MLPRegressor(hidden_layer_sizes=30, solver=solver, activation=activation, random_state=0)
    assert model.fit(1e4 * X + 1e7, 1e-5 * Y).score(1e4 * X + 1e7, 1e-5 * Y) > 0.9


def test_default_classifier_letter_accuracy(shared_data):
    rows = np.loadtxt(shared_data / "tables" / "letter-recognition.data", str, delimiter=",")
    letters, features = rows[:, 0], rows[:, 1:].astype(float)
    assert (
        rachel.MLPClassifier(random_state=0)
        .fit(features[:16_000], letters[:16_000])
        .score(features[16_000:], letters[16_000:])
        > 0.96
    )


def test_coefs_use_data_units():
    model = rachel.MLPRegressor(hidden_layer_sizes=8, random_state=0).fit(X + 50, 100 * Y)
    (first, last), (first_bias, last_bias) = model.coefs_, model.intercepts_
    np.testing.assert_allclose(
        (np.maximum((X + 50) @ first + first_bias, 0) @ last + last_bias)[:, 0], model.predict(X + 50), atol=1e-2
    )


@pytest.mark.parametrize(
    ("loss", "low", "high"),
    [("squared_error", 8, 13), ("absolute_error", -0.5, 0.5), ("huber", 0.5, 4), ("poisson", 8, 13)],
)
def test_robust_losses_limit_outlier_bias(loss, low, high):
    corrupted = Y + 2 + 100 * (np.arange(600) % 10 == 0)
    model = rachel.MLPRegressor(loss, 8, random_state=0).fit(X, corrupted)
    assert low < np.mean(model.predict(X) - Y - 2) < high


def test_multilabel_classification():
    features, labels = make_multilabel_classification(400, random_state=0)
    model = rachel.MLPClassifier(random_state=0).fit(features, labels)
    assert model.predict_proba(features).shape == labels.shape
    assert np.mean(model.predict(features) == labels) > 0.8


def test_balanced_class_weight():
    rng = np.random.default_rng(0)
    labels = rng.random(600) < 0.2
    model = rachel.MLPClassifier(4, class_weight="balanced", random_state=0).fit(0 * X, labels)
    assert model.predict_proba([[0, 0]])[0, 1] == pytest.approx(0.5, abs=0.05)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_dropout_regularizes_only_in_training():
    noise = np.random.default_rng(1).normal(size=(150, 21))
    baseline, dropped = (
        rachel.MLPRegressor(dropout=rate, max_iter=30, random_state=0).fit(noise[:, 1:], noise[:, 0])
        for rate in (0, 0.7)
    )
    assert baseline.score(noise[:, 1:], noise[:, 0]) > 0.95 > dropped.score(noise[:, 1:], noise[:, 0]) > 0.1
    activations = noise[:, 1:]
    for coef, intercept in zip(dropped.coefs_, dropped.intercepts_, strict=True):
        outputs = activations @ coef + intercept
        activations = np.maximum(outputs, 0)
    np.testing.assert_allclose(dropped.predict(noise[:, 1:]), outputs[:, 0], atol=1e-9)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_early_stopping_restores_best_weights(solver):
    features, labels = make_blobs(200, 10, centers=2, cluster_std=9, random_state=0)
    model = rachel.MLPClassifier(solver=solver, early_stopping=True, random_state=0)
    curve = model.fit(features[:100], labels[:100], X_val=features[100:], y_val=labels[100:]).validation_loss_curve_
    assert len(curve) == len(model.loss_curve_) == model.n_iter_ < 200
    assert log_loss(labels[100:], model.predict_proba(features[100:])) == pytest.approx(min(curve))
    assert min(curve) < curve[-1]


def test_dead_unit_count_reinitialization_and_removal():
    options = {"hidden_layer_sizes": (32, 32), "learning_rate_init": 0.15, "random_state": 0}
    without_revival, revived = (rachel.MLPRegressor(revive=revive, **options).fit(X, Y) for revive in (False, True))
    dead, before = without_revival.count_dead_units(X), without_revival.predict(X)
    assert sum(dead) > sum(revived.count_dead_units(X))
    assert revived.n_revived_ > 0 == without_revival.n_revived_
    assert [len(bias) for bias in without_revival.remove_dead_units(X).intercepts_] == [32 - dead[0], 32 - dead[1], 1]
    np.testing.assert_allclose(without_revival.predict(X), before, atol=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator_class", [rachel.MLPClassifier, rachel.SGDClassifier])
def test_fit_calls_in_any_order(estimator_class):
    features, labels = make_blobs(300, centers=3, cluster_std=0.3, random_state=0)
    calls = [
        lambda model: model.set_params(warm_start=False, early_stopping=False).fit(features, labels),
        lambda model: model.set_params(warm_start=True).fit(features, labels),
        lambda model: model.set_params(early_stopping=True).fit(features, labels),
        lambda model: model.partial_fit(sparse.csr_array(features), labels),
    ]
    for order in itertools.permutations(calls, 3):
        model = estimator_class(max_iter=12, random_state=0)
        for call in order:
            call(model)
        assert model.score(features, labels) > 0.95


@pytest.mark.parametrize("estimator_class", [rachel.MLPClassifier, rachel.SGDClassifier])
def test_partial_fit_adds_classes(estimator_class, tmp_path):
    features, class_indices = make_blobs(
        1500, centers=[[0, 0], [900, 0], [0, 900], [900, 900]], cluster_std=80, random_state=0
    )
    labels, model = np.array(["m", "zebra", "a", "newer"])[class_indices], estimator_class(random_state=0)
    for index in np.flatnonzero((class_indices < 2) | (np.arange(1500) > 400)):
        model.partial_fit(features[index : index + 1], labels[index : index + 1])
    assert model.classes_.tolist() == ["a", "m", "newer", "zebra"]
    assert model.score(features, labels) > 0.95

    model.save(tmp_path / "model")
    continued = [
        model.partial_fit(features, labels)._network.params.weights
        for model in (model, rachel.load(tmp_path / "model"))
    ]
    np.testing.assert_array_equal(*continued)
    with pytest.raises(ValueError, match="not in"):
        estimator_class().partial_fit(features[:1], ["m"], classes=["m", "a"]).partial_fit(features[:1], ["zebra"])


def test_scaling_is_fixed_by_first_batch():
    model = rachel.SGDRegressor().partial_fit(X, Y)
    scale = model._network.params.x_scale.copy()
    np.testing.assert_array_equal(model.partial_fit(5 * X, Y)._network.params.x_scale, scale)


def test_failed_training_keeps_model():
    model = rachel.MLPRegressor(random_state=0).fit(X, Y)
    before, corrupted = model.predict(X), np.vstack([X, [[np.nan, 0]]])
    for train in model.fit, model.partial_fit:
        with pytest.raises(ValueError, match="NaN"):
            train(corrupted, np.append(Y, 0))
    for train in model.set_params(solver="sgd", learning_rate_init=1e4).fit, model.partial_fit:
        with pytest.raises(TrainingError, match="diverged"):
            train(X, Y)
    np.testing.assert_array_equal(model.predict(X), before)


def test_fit_does_not_copy_data():
    rng = np.random.default_rng(0)
    wide, model = rng.normal(size=(20_000, 200)), rachel.MLPRegressor(hidden_layer_sizes=8, max_iter=3)
    model.fit(wide[:500], wide[:500, 0])
    tracemalloc.start()
    model.fit(wide, wide[:, 0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < wide.nbytes / 8


def test_verbose_prints_loss(capsys):
    rachel.MLPRegressor(verbose=True, max_iter=30).fit(X, Y)
    assert "loss" in capsys.readouterr().err
