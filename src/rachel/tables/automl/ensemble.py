"""Selection of a model or a blend from validation outputs, and of a classifier's decision rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rachel.tables.automl.arrays import Array
from rachel.tables.automl.scores import METRICS, REGRESSION, compute_decision_scores, compute_row_losses

_SELECTION_STEPS = 8
_MIN_RELATIVE_GAIN = 0.005
_DECISIVE_RELATIVE_GAIN = 0.6
_LARGE_LOG_LOSS_GAIN = 0.03
_Z_THRESHOLD = 1.0


@dataclass
class EnsembleSelector:
    """A blend is a vector with a weight for each model."""

    outputs: Array  # (models, rows, outputs)
    y: Array
    row_weights: Array
    metric: str

    def select(self, simple_models: Sequence[int], may_blend: bool = True) -> Array:
        """Return the simplest blend that no later one improves significantly.

        The order is `simple_models`, then the greedy blend of all models, or the best one unless `may_blend`.
        """
        identity = np.eye(len(self.outputs))
        blends = [*identity[list(simple_models)], self.select_greedily(_SELECTION_STEPS if may_blend else 1)]
        selected = blends[0]
        for blend in blends[1:]:
            if self._is_better(blend, selected):
                selected = blend
        return selected

    def select_greedily(self, step_count: int) -> Array:
        """Forward selection with replacement (Caruana and others, 2004)."""
        counts, total = np.zeros(len(self.outputs)), np.zeros(self.outputs.shape[1:])
        for step in range(1, step_count + 1):
            losses = [self._compute_losses((total + outputs) / step).sum() for outputs in self.outputs]
            best = np.argmin(losses)
            counts[best] += 1
            total += self.outputs[best]
        return counts / step_count

    def blend_outputs(self, blend: Array) -> Array:
        return np.tensordot(blend, self.outputs, 1)

    def select_class_weights(self, blend: Array) -> Array | None:
        """Return w such that argmax(w * probabilities) maximizes the metric, or None for a metric without a threshold.

        Two classes get any ratio of weights. More get frequency ** -exponent.
        """
        if self.metric not in ("accuracy", "balanced_accuracy", "f1"):
            return None
        probabilities, class_count = self.blend_outputs(blend), self.outputs.shape[2]
        if class_count == 2:
            log_weights = np.outer(np.linspace(-8, 8, 161), [0, 1])
        else:
            counts = np.bincount(self.y, self.row_weights, class_count) + 1
            log_weights = np.outer(np.linspace(-0.5, 1.5, 41), np.log(counts.max() / counts))
        scores = [
            compute_decision_scores((probabilities * weights).argmax(axis=1), self.y, self.row_weights, class_count)
            for weights in np.exp(log_weights)
        ]
        # A moving average reduces the noise of the step function. Ties go to equal weights.
        padded = np.pad(np.nan_to_num([score[self.metric] for score in scores]), 4, "edge")
        smoothed = np.convolve(padded, np.full(9, 1 / 9), "valid") - 1e-9 * np.abs(log_weights).sum(axis=1)
        return np.exp(log_weights[smoothed.argmax()])

    def _compute_losses(self, outputs: Array) -> Array:
        return self.row_weights * compute_row_losses(outputs, self.y, self.metric)

    def _is_better(self, blend: Array, other: Array) -> bool:
        outputs, other_outputs = self.blend_outputs(blend), self.blend_outputs(other)
        other_losses = self._compute_losses(other_outputs)
        gains = other_losses - self._compute_losses(outputs)
        is_regression = self.metric in METRICS[REGRESSION]
        if gains.mean() <= max(_MIN_RELATIVE_GAIN * other_losses.mean(), 1e-12 * self.y.var() if is_regression else 0):
            return False
        # Few rows make no gain significant, but a loss that nearly vanishes needs no test.
        if not _is_significant(gains) and gains.mean() < _DECISIVE_RELATIVE_GAIN * other_losses.mean():
            return False
        if is_regression or gains.mean() > _LARGE_LOG_LOSS_GAIN or other_losses.mean() > 0.1:
            return True
        # With separable classes, more extreme probabilities lower the log loss without classifying more rows.
        is_correct, other_is_correct = (each.argmax(axis=1) == self.y for each in (outputs, other_outputs))
        return self.metric == "auc" or _is_significant(is_correct.astype(float) - other_is_correct)


def _is_significant(gains: Array) -> bool:
    """One outlier inflates the standard error, so the gains are also tested with the largest 1% capped."""
    capped = np.minimum(gains, np.quantile(gains, 0.99))
    return any(values.mean() > _Z_THRESHOLD * values.std() / len(values) ** 0.5 for values in (gains, capped))
