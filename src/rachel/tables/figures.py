"""Report figures for fitted table models, clusterings and principal components."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from rachel.estimators.pca import PCA
from rachel.reports import plots
from rachel.tables.automl.candidates import LINEAR, NETWORK, POLYNOMIAL, TREES, Candidate, get_estimator_class
from rachel.tables.automl.dense import DenseModel
from rachel.tables.automl.pipeline import FitResult
from rachel.tables.automl.predictor import compute_model_outputs
from rachel.tables.automl.scores import compute_loss_and_score
from rachel.tables.automl.search import Search, Trial
from rachel.tables.automl.unsupervised import Clustering, Components

_LEARNING_RATES = 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1
_CURVE_EPOCHS = 30


def plot_fit(result: FitResult) -> Iterator[Figure]:
    experiment, labels = result.experiment, result.model.label_texts
    search = experiment.search
    actual = search.problem.y[experiment.test_rows]
    if labels:
        yield plots.confusion_matrix(actual, experiment.predicted, labels)
    else:
        yield plots.predicted_against_actual(actual, experiment.predicted, result.model.target.name)
    yield plots.importance(result.report["importance"], "log-likelihood" if labels else "R²")

    def plot_costs(name: str, trials: Mapping[float, Trial]) -> Iterator[Figure]:
        if len(trials) > 1:
            training = [trial.training_cost for trial in trials.values()]
            validation = [trial.validation_cost for trial in trials.values()]
            cost_name = "log loss" if labels else "mean squared error"
            yield plots.cost_against(name, list(trials), training, validation, cost_name)

    ranked = sorted(search.trials, key=lambda trial: trial.loss)
    candidates = [*experiment.best_trial.candidate.members, *(trial.candidate for trial in ranked)]
    if penalized := next((candidate for candidate in candidates if candidate.kind != TREES), None):
        yield from plot_costs("regularization", _get_penalty_trials(search, penalized))
    by_degree: dict[float, Trial] = {
        trial.candidate.degree: trial for trial in reversed(ranked) if trial.candidate.kind in (LINEAR, POLYNOMIAL)
    }
    yield from plot_costs("degree", by_degree)
    if network := next((candidate for candidate in candidates if candidate.kind == NETWORK), None):
        if network.parameters.get("solver", "adam") in ("adam", "sgd"):
            yield plots.training_curves(*compute_training_curves(search, network))
        parameters = network.parameters | {"learning_rate": "constant", "max_iter": 5, "early_stopping": False}
        probes = [replace(network, parameters=parameters | {"learning_rate_init": rate}) for rate in _LEARNING_RATES]
        trials = dict(zip(_LEARNING_RATES, search.run_trials(probes), strict=True))
        yield from plot_costs("learning rate, after 5 epochs", trials)


def _get_penalty_trials(search: Search, candidate: Candidate) -> dict[float, Trial]:
    """Return the trials that differ from `candidate` in the penalty only. A network gets two more for its curve."""
    trials = [trial for trial in search.trials if trial.candidate.family == candidate.family]
    if candidate.kind == NETWORK and candidate.penalty:
        penalties = [float(f"{candidate.penalty * factor:.3g}") for factor in (1 / 30, 30)]
        trials += search.run_trials(
            [replace(candidate, parameters=candidate.parameters | {"alpha": a}) for a in penalties]
        )
    return {float(trial.candidate.penalty): trial for trial in trials if trial.candidate.penalty}


def compute_training_curves(search: Search, candidate: Candidate) -> list[list[float]]:
    """Return a network's loss, without its penalty, after each epoch on the first fold's two sets of rows."""
    problem, datasets, losses = search.problem, search.folds[0].get_datasets(candidate), []
    network = get_estimator_class(NETWORK, problem.class_count > 0)(
        **{"random_state": problem.seed} | candidate.parameters
    )
    for _ in range(min(network.max_iter, _CURVE_EPOCHS)):
        network.partial_fit(datasets[0].features, datasets[0].y, sample_weight=datasets[0].weights)
        for features, y, weights in datasets:
            outputs = compute_model_outputs(DenseModel.from_estimator(network), features, problem.class_count)
            losses.append(compute_loss_and_score(outputs, y, problem.task, weights)[0])
    return np.reshape(losses, (-1, 2)).T.tolist()


def plot_clustering(result: Clustering) -> Iterator[Figure]:
    yield plots.scatter(PCA(min(2, result.matrix.shape[1])).fit_transform(result.matrix), result.labels)
    yield plots.silhouettes(result.silhouettes)


def plot_components(result: Components) -> Iterator[Figure]:
    yield plots.explained_variance(result.pca.explained_variance_ratio_.tolist())
    yield plots.scatter(result.scores)
