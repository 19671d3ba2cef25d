"""PopArt value normalization (van Hasselt and others 2016): value = offset + scale · network output."""

import math

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.nn.network import UNIT_COUNT, WEIGHT_OFFSET

OFFSET, SCALE, _MEAN, _MEAN_SQUARE, _UPDATES = range(5)  # indices into a `popart` array


def create_popart() -> Array:
    return np.array([0.0, 1.0, 0.0, 0.0, 0.0])


@inline_kernel  # strict floating point: the statistics are saved, and must not depend on compiler reordering
def update_popart_statistics(popart: Array, targets: Array, rate: float) -> tuple[float, float]:
    """Move offset and scale towards the targets' mean and std. Return the correction for `preserve_outputs`."""
    total, sum_squares = 0.0, 0.0
    for i in range(targets.size):
        total, sum_squares = total + targets[i], sum_squares + targets[i] * targets[i]
    if sum_squares == 0 and popart[_UPDATES] == 0:  # the scale is undefined until the first nonzero reward
        return 1.0, 0.0
    popart[_UPDATES] += 1
    rate = max(rate, 1 / popart[_UPDATES])
    popart[_MEAN] += rate * (total / targets.size - popart[_MEAN])
    popart[_MEAN_SQUARE] += rate * (sum_squares / targets.size - popart[_MEAN_SQUARE])
    offset = popart[_MEAN]
    scale = math.sqrt(max(popart[_MEAN_SQUARE] - offset * offset, 0.0) + 1e-4 * offset * offset + 1e-60)
    correction = popart[SCALE] / scale, (popart[OFFSET] - offset) / scale
    popart[OFFSET], popart[SCALE] = offset, scale
    return correction


@kernel
def preserve_outputs(layout: Array, weights: Array, correction: tuple[float, float]) -> None:
    """Multiply the last layer by correction[0], and add correction[1] to the bias of the state value."""
    last_layer, factor = weights[layout[-1, WEIGHT_OFFSET] :], np.float32(correction[0])
    for i in range((layout[-2, UNIT_COUNT] + 1) * layout[-1, UNIT_COUNT]):
        last_layer[i] *= factor
    weights[-1] += correction[1]
