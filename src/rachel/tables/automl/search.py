"""Tuning of linear, polynomial, network and tree models on validation rows."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from sklearn.exceptions import ConvergenceWarning

from rachel.core.jit.threads import map_on_threads
from rachel.core.validation import format_suggestion, validate_choice
from rachel.errors import RachelError
from rachel.tables.automl import encoding
from rachel.tables.automl.arrays import Array, Dataset
from rachel.tables.automl.candidates import (
    KINDS,
    LINEAR,
    NETWORK,
    POLYNOMIAL,
    TREES,
    Candidate,
    fit_candidate,
    fit_trees,
    get_parameter_names,
)
from rachel.tables.automl.encoding import IDENTITY, MAX_FEATURES, MAX_MATRIX_VALUES, ROBUST, ROBUST_SPLINE, Encoder
from rachel.tables.automl.predictor import Model, Predictor, compute_model_outputs
from rachel.tables.automl.scores import (
    CLASSIFICATION,
    REGRESSION,
    compute_loss_and_score,
    compute_row_losses,
)
from rachel.tables.automl.splitting import RANDOM, Split
from rachel.tables.automl.trees import BoostedTrees
from rachel.tables.schema.columns import Column

SMALL_TABLE_ROWS = 5000
_MAX_TUNING_ROWS = 20_000
_MAX_SCORED_TRAINING_ROWS = 1000
_MAX_OUTPUT_VALUES = 2_000_000  # of one model on one validation set
_MAX_POLYNOMIAL_WEIGHTS = 400  # unless a polynomial is requested
_MAX_LOSS_RATIO = 1.15  # to the best loss on the first fold, for a candidate to continue
_MAX_LOSS_RATIO_OF_KIND = 1.6  # for the best candidate of each kind
_MIN_TREE_ROWS = 50
_MAX_TREE_CLASSES = 10  # on a large table, because each class needs its own trees


@dataclass
class Problem:
    columns: list[Column]
    values: pl.DataFrame
    y: Array
    weights: Array | None  # with mean 1
    class_count: int  # 0 for regression
    metric: str
    seed: int
    detrended_column: str | None = None

    @property
    def task(self) -> str:
        return CLASSIFICATION if self.class_count else REGRESSION

    def get_weights(self, rows: Array) -> Array | None:
        return None if self.weights is None else self.weights[rows]

    def create_predictor(self, rows: Array) -> tuple[Predictor, Array]:
        """Return a predictor without members whose encoder is fitted on `rows`, and the feature matrix of `rows`."""
        values, y = self.values[rows], self.y[rows]
        encoder = Encoder.fit(self.columns, values, self.detrended_column)
        target_range = None if self.class_count else (float(y.min()), float(y.max()))
        return Predictor(encoder, [], target_range), encoder.transform(values)


class Trial(NamedTuple):
    """The cost is the mean squared error or the log loss. The score is R² or the accuracy."""

    candidate: Candidate
    training_cost: float
    validation_cost: float
    training_score: float
    validation_score: float
    loss: float  # on the validation rows, by the metric
    training_outputs: Array  # for a sample of each fold's training rows
    outputs: Array  # for the validation rows of all folds
    models: list[Model]  # one for each fold


def suppress_convergence_warnings() -> warnings.catch_warnings[None]:
    """The validation score already shows whether a fit converged far enough."""
    return warnings.catch_warnings(action="ignore", category=ConvergenceWarning)


def map_in_threads[Job, Result](function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    with suppress_convergence_warnings():
        return [function(jobs[0])] if len(jobs) == 1 else map_on_threads(function, jobs)  # one job may use all threads


class Fold:
    """A training set and its validation set, both encoded with the statistics of the training set."""

    def __init__(self, problem: Problem, training_rows: Array, validation_rows: Array) -> None:
        self.problem, self.training_rows, self.validation_rows = problem, training_rows, validation_rows
        self.scored_rows = slice(None, None, -(-len(training_rows) // _MAX_SCORED_TRAINING_ROWS))
        self.predictor, matrix = problem.create_predictor(training_rows)
        self.predictor.encoder = self.predictor.encoder.with_spline_bins(matrix)
        self.matrices = matrix, self.predictor.encoder.transform(problem.values[validation_rows])
        self._cache: dict[str, tuple[int, list[Dataset]]] = {}  # the latest degree of each basis

    def get_encoder(self, degree: int) -> Encoder:
        return self.predictor.encoder.with_degree(degree, self.matrices[0]) if degree > 1 else self.predictor.encoder

    def get_datasets(self, candidate: Candidate) -> list[Dataset]:
        """Return the training set and the validation set in the candidate's basis."""
        if candidate.basis not in self._cache or self._cache[candidate.basis][0] != candidate.degree:
            encoder, problem = self.get_encoder(candidate.degree), self.problem
            datasets = [
                Dataset(encoder.expand(matrix, candidate.basis), problem.y[rows], problem.get_weights(rows))
                for matrix, rows in zip(self.matrices, (self.training_rows, self.validation_rows), strict=True)
            ]
            self._cache[candidate.basis] = candidate.degree, datasets
        return self._cache[candidate.basis][1]


def select_kinds(problem: Problem, kind: str | None, degree: int | None, parameters: Mapping[str, Any]) -> list[str]:
    """Return the kinds of model that the user's choices allow."""
    if kind is not None:
        validate_choice("model", kind := str(kind).lower(), KINDS)
    if degree is not None and kind not in (None, POLYNOMIAL) and (degree, kind) != (1, LINEAR):
        raise RachelError(f"A degree applies to a polynomial, not to the model {kind!r}.")
    kinds = [LINEAR] if degree == 1 else [POLYNOMIAL] if degree else [kind] if kind else list(KINDS)
    names = {kind: get_parameter_names(kind, problem.class_count > 0) for kind in kinds}
    for name, value in parameters.items():
        # For a network, learning_rate names a schedule.
        kinds = [kind for kind in kinds if name in names[kind]]
        if name == "learning_rate" and len(kinds) > 1:
            kinds = [NETWORK if isinstance(value, str) else TREES]
        if not kinds:
            raise RachelError(f"The model has no parameter {name!r}. {format_suggestion(name, chain(*names.values()))}")
    is_large = len(problem.y) > SMALL_TABLE_ROWS
    if len(kinds) == len(KINDS) and (
        len(problem.y) < _MIN_TREE_ROWS or problem.class_count > _MAX_TREE_CLASSES * (1 if is_large else 3)
    ):
        kinds.remove(TREES)
    return kinds


class Search:
    def __init__(self, problem: Problem, split: Split, parameters: Mapping[str, Any]) -> None:
        """`parameters` are fixed in every candidate."""
        self.problem, self.split, self.parameters = problem, split, dict(parameters)
        self.row_count, self.output_count = len(split.development), max(problem.class_count - 1, 1)
        rng = np.random.default_rng(problem.seed)

        def sample_rows(rows: Array, limit: int) -> Array:
            return rows if len(rows) <= limit else np.sort(rng.choice(rows, limit, replace=False))

        validation_limit = min(_MAX_TUNING_ROWS, _MAX_OUTPUT_VALUES // self.output_count)
        # Tuning also validates on training rows, as often as new rows repeat one. Scores never include those.
        self.folds, masks = [], []
        for training, validation in split.folds:
            training, validation = sample_rows(training, _MAX_TUNING_ROWS), sample_rows(validation, validation_limit)
            repeats = sample_rows(training, round(len(validation) * split.repeat_rate / (1 - split.repeat_rate)))
            self.folds.append(Fold(problem, training, np.r_[validation, repeats]))
            masks.append(np.arange(len(validation) + len(repeats)) < len(validation))
        self.is_held_out = np.concatenate(masks)  # for each of `validation_rows`
        self.fold_indices = np.repeat(np.arange(len(masks)), [len(mask) for mask in masks])
        self.training_rows = np.concatenate([fold.training_rows[fold.scored_rows] for fold in self.folds])
        self.validation_rows = np.concatenate([fold.validation_rows for fold in self.folds])
        self.trials: list[Trial] = []

    def tune(self, kinds: Sequence[str], degree: int | None, report: Callable[[str], None]) -> None:
        if LINEAR in kinds:
            report("linear models")
            self._tune_penalty(Candidate(LINEAR), (1.0, 0.01))
        previous_loss = np.inf
        for each_degree in self._get_degrees(degree, list(kinds) == [POLYNOMIAL]) if POLYNOMIAL in kinds else ():
            report(f"polynomials of degree {each_degree}")
            loss = self._tune_penalty(Candidate(POLYNOMIAL, {}, encoding.POLYNOMIAL, each_degree), (10.0, 0.1))
            if loss > 1.2 * previous_loss:
                break
            previous_loss = loss
        candidates = self._create_trees() if TREES in kinds else []
        candidates += self._create_networks() if NETWORK in kinds else []
        if candidates:
            report(" and ".join(name for kind, name in ((TREES, "trees"), (NETWORK, "networks")) if kind in kinds))
            self.trials += self._race(candidates)

    def _get_degrees(self, requested: int | None, is_required: bool) -> list[int]:
        encoder, row_count = self.folds[0].predictor.encoder, len(self.folds[0].training_rows)
        total_rows = len(self.problem.y)
        if requested or is_required:
            term_count = encoder.count_terms(requested or 2)
            if term_count > MAX_FEATURES // 4 or term_count * total_rows > MAX_MATRIX_VALUES:
                raise RachelError(
                    f"A polynomial of degree {requested or 2} would have {term_count:,} terms, which is too many."
                )
        max_terms = min(_MAX_POLYNOMIAL_WEIGHTS // self.output_count, MAX_MATRIX_VALUES // 4 // total_rows)
        max_terms = min(max_terms, 1_500_000 // row_count, 2 * row_count)
        degrees = [degree for degree in range(2, min(8, row_count)) if 0 < encoder.count_terms(degree) <= max_terms]
        return [requested] if requested else degrees or ([2] if is_required else [])

    def _tune_penalty(self, template: Candidate, initial: tuple[float, float]) -> float:
        """Search the penalty in steps of a factor 100, then 10 on a small table. Return the lowest loss."""
        name = "C" if "C" in self.parameters else "alpha"  # C is the inverse of alpha, and they exclude each other
        min_penalty = 1e-3 if self.problem.class_count else 1e-10
        losses: dict[float, float] = {}

        def evaluate(*penalties: float) -> float:
            penalties = tuple(float(f"{penalty:.3g}") for penalty in penalties)
            settings = [{name: penalty} | self.parameters for penalty in penalties]
            trials = self.run_trials([replace(template, parameters=parameters) for parameters in settings])
            self.trials += trials
            losses.update(zip(penalties, (trial.loss for trial in trials), strict=True))
            return min(losses, key=losses.__getitem__)

        best = evaluate(*initial[: 1 if name in self.parameters else 2])
        previous_loss = max(losses.values())
        while previous_loss > 1.002 * max(losses[best], 1e-30) and best in (min(losses), max(losses)):
            if not min_penalty <= (penalty := best * 100 if best == max(losses) else best / 100) <= 1e5:
                break
            previous_loss, best = losses[best], evaluate(penalty)
        if len(losses) > 1 and self.row_count < SMALL_TABLE_ROWS:
            evaluate(best / 10, best * 10)
        return min(losses.values())

    def _create_networks(self) -> list[Candidate]:
        unit_count = 128 if self.output_count > 3 else 64
        defaults: dict[str, Any] = {"hidden_layer_sizes": (unit_count, unit_count)}
        if self.problem.metric == "mae":
            defaults["loss"] = "absolute_error"
        spline_basis = ROBUST_SPLINE if self.folds[0].predictor.encoder.bin_features else ROBUST
        settings: list[tuple[str, dict[str, Any]]] = [(spline_basis, {"alpha": 0.03})]
        settings.append((ROBUST, {"alpha": 0.03, "beta_2": 0.95}))
        if self.split.kind != RANDOM:  # a network's own early stopping holds out random rows, so it would memorize
            settings += [(basis, {"alpha": 0.1, "max_iter": 12}) for basis in (spline_basis, ROBUST)]
            del settings[0]
        elif self.row_count <= SMALL_TABLE_ROWS:
            settings.append((spline_basis, {"alpha": 1.0, "beta_2": 0.95}))
            settings.append((IDENTITY, {"alpha": 0.01, "activation": "tanh"}))
        else:
            settings.append((IDENTITY, {"alpha": 0.001}))
        candidates = [Candidate(NETWORK, defaults | options | self.parameters, basis) for basis, options in settings]
        return [candidate for index, candidate in enumerate(candidates) if candidate not in candidates[:index]]

    def _create_trees(self) -> list[Candidate]:
        defaults: dict[str, Any] = {"learning_rate": 0.1, "feature_fraction_bynode": 0.4}
        if self.problem.metric == "mae":
            defaults["objective"] = "l1"
        deep: dict[str, Any] = {"num_leaves": 63, "min_data_in_leaf": 5, "lambda_l2": 3.0}
        if self.row_count <= SMALL_TABLE_ROWS:
            defaults["max_bin"] = 63
            deep |= {"min_data_in_leaf": 2, "lambda_l2": 1.0, "feature_fraction_bynode": 0.2}
        shallow = {"num_leaves": 6, "min_data_in_leaf": 10 if self.row_count > 200 else 3}
        settings = [deep, shallow] if self.output_count <= 3 else [deep | {"num_leaves": 31, "learning_rate": 0.2}]
        return [Candidate(TREES, defaults | options | self.parameters, encoding.ROUNDED) for options in settings]

    def _race(self, candidates: list[Candidate]) -> list[Trial]:
        """Fit each candidate on the first fold, and on the others unless its loss there is far from the best."""
        fold, problem = self.folds[0], self.problem
        results = self._fit(candidates, [fold])

        def compute_loss(outputs: Array) -> float:
            losses = compute_row_losses(outputs, problem.y[fold.validation_rows], problem.metric)
            return float(np.average(losses, weights=problem.get_weights(fold.validation_rows)))

        losses = [
            compute_loss(self._predict(fold, result[0][0], fold.get_datasets(candidate)[1].features))
            for candidate, result in zip(candidates, results, strict=True)
        ]
        best_loss = min(losses + [compute_loss(trial.outputs[: len(fold.validation_rows)]) for trial in self.trials])
        kept: list[int] = []
        kinds = set()
        for index in np.argsort(losses):
            ratio = _MAX_LOSS_RATIO if candidates[index].kind in kinds else _MAX_LOSS_RATIO_OF_KIND
            if not kept or len(self.folds) == 1 or losses[index] <= ratio * best_loss:
                kept.append(int(index))
            kinds.add(candidates[index].kind)
        candidates, results = [candidates[index] for index in sorted(kept)], [results[index] for index in sorted(kept)]
        others = self._fit(candidates, self.folds[1:])
        return self._create_trials(candidates, [first + rest for first, rest in zip(results, others, strict=True)])

    def run_trials(self, candidates: list[Candidate]) -> list[Trial]:
        return self._create_trials(candidates, self._fit(candidates, self.folds))

    def _fit(self, candidates: list[Candidate], folds: list[Fold]) -> list[list[tuple[Model, int]]]:
        """Return the model and, for trees, its best number of rounds, for each candidate and fold."""
        class_count, seed = self.problem.class_count, self.problem.seed

        def fit(job: tuple[Candidate, list[Dataset]]) -> tuple[Model, int]:
            candidate, (training, validation) = job
            if candidate.kind == TREES:
                return fit_trees(candidate, training, class_count, seed, validation)
            return fit_candidate(candidate, training, class_count, seed), 0

        jobs = [(candidate, fold.get_datasets(candidate)) for candidate, fold in product(candidates, folds)]
        results = iter(map_in_threads(fit, jobs))
        return [[next(results) for _ in folds] for _ in candidates]

    def _predict(self, fold: Fold, model: Model, matrix: Array) -> Array:
        return fold.predictor.clip_outputs(compute_model_outputs(model, matrix, self.problem.class_count))

    def _create_trials(self, candidates: list[Candidate], results: list[list[tuple[Model, int]]]) -> list[Trial]:
        trials = []
        for candidate, fold_results in zip(candidates, results, strict=True):
            models, best_rounds = zip(*fold_results, strict=True)
            if candidate.kind == TREES:  # each fold's own best round would make its validation loss optimistic
                round_count = round(float(np.mean(best_rounds)))
                candidate = replace(candidate, parameters=candidate.parameters | {"n_estimators": round_count})
                for model in models:
                    assert isinstance(model, BoostedTrees)
                    model.truncate(round_count * model.trees_per_round)
            training_outputs, outputs = [], []
            for fold, model in zip(self.folds, models, strict=True):
                training, validation = fold.get_datasets(candidate)
                training_outputs.append(self._predict(fold, model, training.features[fold.scored_rows]))
                outputs.append(self._predict(fold, model, validation.features))
            trials.append(self.create_trial(candidate, np.vstack(training_outputs), np.vstack(outputs), models))
        return trials

    def create_trial(
        self, candidate: Candidate, training_outputs: Array, outputs: Array, models: Sequence[Model] = ()
    ) -> Trial:
        problem, rows = self.problem, self.validation_rows
        training_cost, training_score = self._score(training_outputs, self.training_rows)
        cost, score = self._score(outputs[self.is_held_out], rows[self.is_held_out])
        row_losses = compute_row_losses(outputs, problem.y[rows], problem.metric)
        loss = float(np.average(row_losses, weights=problem.get_weights(rows)))
        costs_and_scores = training_cost, cost, training_score, score, loss
        return Trial(candidate, *costs_and_scores, training_outputs, outputs, list(models))

    def score_folds(self, trial: Trial) -> list[float]:
        masks = (self.fold_indices == index for index in range(len(self.folds)))
        return [self._score(trial.outputs[mask], self.validation_rows[mask])[1] for mask in masks]

    def _score(self, outputs: Array, rows: Array) -> tuple[float, float]:
        problem, y, weights = self.problem, self.problem.y[rows], self.problem.get_weights(rows)
        cost, score = compute_loss_and_score(outputs, y, problem.task, weights)
        if problem.class_count:
            return cost, score
        variance = float(np.average((y - np.average(y, weights=weights)) ** 2, weights=weights))
        return cost, 1 - cost / (variance or float(problem.y.var()))
