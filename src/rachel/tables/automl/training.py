"""From tuned candidates to a predictor that is fitted on all rows, and its held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rachel.tables.automl import encoding
from rachel.tables.automl.arrays import Array, Dataset
from rachel.tables.automl.candidates import BLEND, LINEAR, NETWORK, POLYNOMIAL, TREES, Candidate, fit_candidate
from rachel.tables.automl.conformal import Calibration
from rachel.tables.automl.ensemble import EnsembleSelector
from rachel.tables.automl.predictor import Member, Predictor, SufficientStatistics, decide
from rachel.tables.automl.scores import Scores, compute_test_scores
from rachel.tables.automl.search import SMALL_TABLE_ROWS, Search, Trial, map_in_threads
from rachel.tables.automl.splitting import TIME

_SMALL_TABLE_NETWORK_SEEDS = 2
_MAX_STATISTICS_FEATURES = 1000  # unless a linear member needs them
# Widens an interval. The folds share training rows, so their errors are correlated, which resampling does not show.
_CROSS_VALIDATION_FACTOR = 1.25
_REFIT_GAIN = 0.1  # fraction of the generalization gap that 25% more training rows are allowed to close


@dataclass
class Experiment:
    """The result of one search under one split."""

    search: Search
    best_trial: Trial
    predictor: Predictor | None  # fitted on all rows
    test_predictors: list[tuple[Predictor, Array]]  # each with the rows that it was not trained on
    test_rows: Array
    outputs: Array  # for `test_rows`
    predicted: Array

    def compute_scores(self, labels: Sequence[str]) -> Scores:
        """The saved predictor has more training rows than the tested one, so the intervals extend towards the gain."""
        problem, rows, trial = self.search.problem, self.test_rows, self.best_trial
        clusters = self.search.split.clusters[rows]
        has_clusters = len(np.unique(clusters)) < len(rows)
        scores = compute_test_scores(
            self.outputs,
            self.predicted,
            problem.y[rows],
            labels,
            problem.get_weights(rows),
            clusters if has_clusters else None,
        )
        if self.search.split.is_cross_validated:
            for key in ("accuracy",) if labels else ("r2", "rmse", "mae"):
                bounds = scores[key] + _CROSS_VALIDATION_FACTOR * (np.array(scores[f"{key}_interval"]) - scores[key])
                limits = -np.inf if key == "r2" else 0, 1 if key in ("r2", "accuracy") else np.inf
                scores[f"{key}_interval"] = np.clip(bounds, *limits).tolist()
        gap = max(trial.training_score - trial.validation_score, 0) / max(1 - trial.validation_score, 1e-12)
        error_factor = 1 - _REFIT_GAIN * min(gap, 1)
        interval = scores["accuracy_interval" if labels else "r2_interval"]
        interval[1] = 1 - (1 - interval[1]) * error_factor
        # Scores vary between periods by more than resampling one period shows.
        if self.search.split.kind == TIME and np.isfinite(interval).all():
            period_scores = self.search.score_folds(trial)
            interval[:] = min(interval[0], *period_scores), max(interval[1], *period_scores)
        for key in () if labels else ("rmse_interval", "mae_interval"):
            scores[key][0] *= error_factor**0.5
        return scores

    def compute_baseline_scores(self, labels: Sequence[str]) -> Scores:
        """Score the prediction of the mean, or of the class frequencies."""
        problem, rows, training_rows = self.search.problem, self.test_rows, self.search.split.development
        y, weights = problem.y[training_rows], problem.get_weights(training_rows)
        if labels:
            counts = np.bincount(y, weights, len(labels))
            output = counts / counts.sum()
        else:
            output = np.array([np.average(y, weights=weights)])
        outputs = np.tile(output, (len(rows), 1))
        return compute_test_scores(outputs, decide(outputs), problem.y[rows], labels, problem.get_weights(rows))


def run_experiment(search: Search, may_blend: bool, fits_all_rows: bool = True) -> Experiment:
    """Select among the search's trials, predict the test rows, and fit the selection on all rows."""
    problem, split, rows = search.problem, search.split, search.validation_rows
    trials, simple_indices = _get_eligible_trials(search.trials)
    outputs = np.array([trial.outputs for trial in trials])
    weights = np.ones(len(rows)) if problem.weights is None else problem.weights[rows]

    def select(mask: Array) -> tuple[Array, Array | None]:
        selector = EnsembleSelector(outputs[:, mask], problem.y[rows][mask], weights[mask], problem.metric)
        blend = selector.select(simple_indices, may_blend)
        return blend, selector.select_class_weights(blend)

    blend, class_weights = select(np.ones(len(rows), bool))
    selected = [(trial, float(weight)) for trial, weight in zip(trials, blend, strict=True) if weight]
    selected.sort(key=lambda pair: -pair[1])
    best_trial = _blend_trials(search, selected)
    row_sets = [np.arange(len(problem.y))] if fits_all_rows else []
    if not split.is_cross_validated:
        row_sets.append(split.development)
    predictors = _fit_predictors(search, best_trial.candidate, row_sets, fits_all_rows)
    if split.is_cross_validated:
        # Each fold is predicted by a blend that was selected on the other folds.
        test_rows, test_predictors, output_blocks, predicted_blocks = rows[search.is_held_out], [], [], []
        for index, fold in enumerate(search.folds):
            is_other_fold = search.fold_indices != index
            is_held_out = search.is_held_out & ~is_other_fold
            fold_blend, fold_class_weights = select(is_other_fold) if is_other_fold.any() else (blend, class_weights)
            output_blocks.append(np.tensordot(fold_blend, outputs[:, is_held_out], 1))
            predicted_blocks.append(decide(output_blocks[-1], fold_class_weights))
            members = [Member(trial.models[index], trial.candidate.basis, weight) for trial, weight in selected]
            predictor = replace(fold.predictor, encoder=fold.get_encoder(best_trial.candidate.degree), members=members)
            test_predictors.append((predictor, rows[is_held_out]))
        test_outputs, predicted = np.vstack(output_blocks), np.concatenate(predicted_blocks)
    else:
        test_rows, predictor = split.test, predictors[-1]
        matrix = predictor.encoder.transform(problem.values[test_rows])
        test_outputs = predictor.compute_outputs(matrix, problem.class_count)
        test_predictors, predicted = [(predictor, test_rows)], decide(test_outputs, class_weights)
    final = predictors[0] if fits_all_rows else None
    if final:
        final.class_weights = class_weights
    if final and not problem.class_count:
        pairs = [(predicted, problem.y[test_rows])]
        if split.kind == TIME:  # errors vary between periods, so several periods calibrate better than one
            pairs.append((best_trial.outputs[:, 0], problem.y[rows]))
        final.calibration = Calibration.fit(*np.hstack(pairs))
    return Experiment(search, best_trial, final, test_predictors, test_rows, test_outputs, predicted)


def _get_eligible_trials(trials: list[Trial]) -> tuple[list[Trial], list[int]]:
    """Return the trials that may be selected, and the indices of the simple ones in order of complexity.

    One polynomial at most can be a member, because all members share an encoder. Lower degrees can still win alone.
    """
    ranked = sorted(trials, key=lambda trial: trial.loss)
    linear = [trial for trial in ranked if trial.candidate.kind == LINEAR]
    # The default penalty comes first: with separable classes, the lowest loss only means extreme probabilities.
    simple = [trial for trial in linear[1:] if trial.candidate.penalty == 1] + linear[:1]
    polynomials = {trial.candidate.degree: trial for trial in reversed(ranked) if trial.candidate.kind == POLYNOMIAL}
    if polynomials:
        best_loss = min(trial.loss for trial in polynomials.values())
        tolerance = 0.02 * best_loss + 1e-9 * polynomials[min(polynomials)].outputs.var()
        simple.append(
            polynomials[min(degree for degree, trial in polynomials.items() if trial.loss <= best_loss + tolerance)]
        )
    return simple + [trial for trial in ranked if trial.candidate.kind in (NETWORK, TREES)], list(range(len(simple)))


def _blend_trials(search: Search, selected: list[tuple[Trial, float]]) -> Trial:
    if len(selected) == 1:
        return selected[0][0]
    members = tuple(replace(trial.candidate, weight=weight) for trial, weight in selected)
    candidate = Candidate(BLEND, degree=max(member.degree for member in members), blended=members)
    training_outputs = np.sum([weight * trial.training_outputs for trial, weight in selected], axis=0)
    outputs = np.sum([weight * trial.outputs for trial, weight in selected], axis=0)
    return search.create_trial(candidate, training_outputs, outputs)


def _fit_predictors(search: Search, candidate: Candidate, row_sets: list[Array], has_final: bool) -> list[Predictor]:
    """Fit the candidate on each set of rows, concurrently. If `has_final`, the first predictor can be updated."""
    problem = search.problem
    predictors: list[Predictor] = []
    jobs: list[tuple[Predictor, Candidate, Dataset, int]] = []
    tuning_row_count = np.mean([len(fold.training_rows) for fold in search.folds])
    for rows in row_sets:
        predictor, matrix = problem.create_predictor(rows)
        bases = {member.basis for member in candidate.members}
        if candidate.degree > 1:
            predictor.encoder = predictor.encoder.with_degree(candidate.degree, matrix)
        if encoding.ROBUST_SPLINE in bases:
            predictor.encoder = predictor.encoder.with_spline_bins(matrix)
        kinds = {member.kind for member in candidate.members}
        has_statistics = (
            has_final
            and not predictors
            and bool(kinds & {LINEAR, POLYNOMIAL} or (TREES in kinds and matrix.shape[1] <= _MAX_STATISTICS_FEATURES))
        )
        datasets = {
            basis: Dataset(predictor.encoder.expand(matrix, basis), problem.y[rows], problem.get_weights(rows))
            for basis in bases | {encoding.POLYNOMIAL}
        }
        if has_statistics:
            predictor.statistics = SufficientStatistics.compute(datasets[encoding.POLYNOMIAL], not problem.class_count)
        for member in candidate.members:
            if member.kind == TREES and "n_estimators" not in search.parameters and search.split.kind != TIME:
                factor = min((len(rows) / tuning_row_count) ** 0.5, 2)  # more rows support more rounds
                round_count = round(member.parameters["n_estimators"] * factor)
                member = replace(member, parameters=member.parameters | {"n_estimators": round_count})
            if member.kind == TREES and len(problem.y) <= SMALL_TABLE_ROWS and not search.parameters:
                # Half the step size lowers the variance, and costs little on a small table.
                rounds, rate = member.parameters["n_estimators"], member.parameters["learning_rate"]
                member = replace(
                    member, parameters=member.parameters | {"n_estimators": 2 * rounds, "learning_rate": rate / 2}
                )
            is_averaged = member.kind == NETWORK and len(problem.y) <= SMALL_TABLE_ROWS
            seed_count = _SMALL_TABLE_NETWORK_SEEDS if is_averaged else 1
            member = replace(member, weight=member.weight / seed_count)
            jobs += [(predictor, member, datasets[member.basis], problem.seed + offset) for offset in range(seed_count)]
        predictors.append(predictor)
    jobs.sort(key=lambda job: job[1].kind != TREES)  # the slowest start first
    models = map_in_threads(lambda job: fit_candidate(job[1], job[2], problem.class_count, job[3] % 2**32), jobs)
    for (predictor, member, _, _), model in zip(jobs, models, strict=True):
        predictor.members.append(Member(model, member.basis, member.weight))
    return predictors
