"""Incremental training of a fitted table model, without its earlier rows."""

import numpy as np
import polars as pl

from rachel.estimators.linear.covariance import compute_scaled_eigendecomposition
from rachel.estimators.linear.least_squares import Ridge
from rachel.estimators.linear.logistic import LogisticRegression
from rachel.tables.automl.arrays import Array, Dataset
from rachel.tables.automl.dense import DenseModel
from rachel.tables.automl.encoding import POLYNOMIAL
from rachel.tables.automl.fitted import FittedTable
from rachel.tables.automl.predictor import Member, Model, Predictor, SufficientStatistics, compute_model_outputs
from rachel.tables.automl.search import suppress_convergence_warnings
from rachel.tables.automl.trees import BoostedTrees

_PSEUDO_SAMPLE_PAIRS = 1000
_MAX_UPDATE_ROUNDS = 100
_MIN_BOOSTING_ROWS = 20


def update_batch(model: FittedTable, values: pl.DataFrame) -> None:
    """Train `model` in place on rows that have a target. Its encoders and its calibration stay as they are."""
    y, labels = model.encode_targets(values[model.target.name])
    with suppress_convergence_warnings():
        for predictor in model.predictors:
            _update_predictor(predictor, values, y, len(labels))
    model.labels = labels
    if model.scope and model.scope.coefficients:
        times = np.r_[model.scope.keys, model.scope.compute_times(values)]
        model.scope = model.scope._replace(keys=[float(np.nanmin(times)), float(np.nanmax(times))])


def _update_predictor(predictor: Predictor, values: pl.DataFrame, y: Array, class_count: int) -> None:
    """A network continues its gradient descent. Other members also train on pseudo-samples of the earlier rows.

    Those have the earlier rows' mean and covariance, which makes linear regression exact. Classifiers and trees label
    them with their own outputs, which is an approximation.
    """
    encoder, statistics = predictor.encoder, predictor.statistics
    encoder.extend_range(values)
    matrix = encoder.transform(values)
    samples = _make_pseudo_samples(statistics) if statistics else np.zeros((0, matrix.shape[1]))
    sample_weights = np.full(len(samples), statistics.row_count / len(samples) if statistics else 0.0)
    for index, (model, basis, weight) in enumerate(predictor.members):
        data = Dataset(encoder.expand(matrix, basis), y, np.ones(len(y)))
        if isinstance(model, BoostedTrees):
            features = encoder.expand(samples[:, : matrix.shape[1]], basis)
            _continue_boosting(model, data, _label_samples(model, features, sample_weights, class_count), class_count)
            continue
        estimator = model.load_estimator()
        if isinstance(estimator, Ridge | LogisticRegression):
            earlier = Dataset(samples[:, : model.n_features_in_], samples[:, -1], sample_weights)
            if class_count:
                earlier = _label_samples(model, earlier.features, sample_weights, class_count)
            estimator.fit(*_concatenate(earlier, data))
        else:
            estimator.partial_fit(data.features, y)
        predictor.members[index] = Member(DenseModel.from_estimator(estimator), basis, weight)
    if statistics:
        data = Dataset(encoder.expand(matrix, POLYNOMIAL), y)
        predictor.statistics = statistics.merge(SufficientStatistics.compute(data, not class_count))
    if predictor.target_range:
        low, high = predictor.target_range
        predictor.target_range = min(low, float(y.min())), max(high, float(y.max()))
    if (weights := predictor.class_weights) is not None:
        predictor.class_weights = np.pad(weights, (0, class_count - len(weights)), "median")


def _continue_boosting(trees: BoostedTrees, data: Dataset, earlier: Dataset, class_count: int) -> None:
    """Add as many rounds as lower the loss on a held-out fifth of the new rows, which may be none."""
    trees.add_classes(class_count or 1)
    if len(data.y) < _MIN_BOOSTING_ROWS:
        return
    tree_count = len(trees.trees)
    is_held_out = np.random.default_rng(0).permutation(len(data.y)) % 5 == 0
    training, validation = (Dataset(data.features[m], data.y[m], np.ones(m.sum())) for m in (~is_held_out, is_held_out))
    round_count = trees.boost(_concatenate(earlier, training), _MAX_UPDATE_ROUNDS, 0, validation)
    trees.truncate(tree_count)
    if round_count:
        trees.boost(_concatenate(earlier, data), round_count, 0)


def _concatenate(first: Dataset, second: Dataset) -> Dataset:
    return Dataset(*(np.r_[one, other] for one, other in zip(first, second, strict=True)))


def _label_samples(model: Model, features: Array, weights: Array, class_count: int) -> Dataset:
    """A sample is repeated for each class that is not negligible, weighted by its probability."""
    outputs = compute_model_outputs(model, features, class_count)
    if not class_count:
        return Dataset(features, outputs[:, 0], weights)
    rows, classes = np.nonzero(outputs > np.minimum(1e-3, outputs.max(axis=0, initial=0) / 2))
    return Dataset(features[rows], classes, weights[rows] * outputs[rows, classes])


def _make_pseudo_samples(statistics: SufficientStatistics) -> Array:
    """Return rows whose mean and covariance equal those of `statistics`."""
    scale, variances, axes = compute_scaled_eigendecomposition(statistics.products / statistics.row_count)
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(max(_PSEUDO_SAMPLE_PAIRS, len(axes)), len(axes))))[0]
    offsets = basis * np.sqrt(len(basis)) * np.sqrt(np.maximum(variances, 0)) @ axes.T * scale
    return statistics.mean + np.vstack([offsets, -offsets])
