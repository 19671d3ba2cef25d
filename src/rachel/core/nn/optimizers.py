"""Gradient descent with momentum, and Adam, on flat arrays."""

import math
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import cast_like
from rachel.core.nn.network import UNIT_COUNT, allocate_aligned

DESCENT, NESTEROV, ADAM = range(3)
_MIN_MOMENT = 1e-30  # smaller moments are flushed to 0, because subnormal arithmetic is slow
_MIN_WEIGHT = 1e-15  # smaller weights are flushed to 0, because their products are subnormal


class Optimizer(NamedTuple):
    method: int
    momentum: float  # Adam's β₁
    beta2: float
    epsilon: float
    gradient: Array  # the caller fills it before each step
    velocity: Array  # Adam's first moment
    squares: Array  # Adam's second moment
    steps: Array  # shape (1,)


def create_optimizer(
    weights: Array, method: int = ADAM, momentum: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8
) -> Optimizer:
    gradient, velocity, squares = (allocate_aligned(weights.size, weights.dtype) for _ in range(3))
    settings = method, float(momentum), float(beta2), float(epsilon)
    return Optimizer(*settings, gradient, velocity, squares, np.zeros(1, np.int64))


@inline_kernel
def _apply_momentum_step(optimizer: Optimizer, weights: Array, span: slice, rate: float, decay: float) -> None:
    """v ← momentum · v - rate · g, then w ← w + v. Nesterov's form is w ← w + momentum · v - rate · g."""
    values, gradient, velocity = weights[span], optimizer.gradient[span], optimizer.velocity[span]
    momentum = cast_like(values, optimizer.momentum)
    step, weight_decay = cast_like(values, rate), cast_like(values, decay)
    for i in range(values.size):
        update = step * (gradient[i] + weight_decay * values[i])
        updated = momentum * velocity[i] - update
        velocity[i] = cast_like(values, 0) if abs(updated) < cast_like(values, _MIN_MOMENT) else updated
        values[i] += momentum * updated - update if optimizer.method == NESTEROV else updated


@inline_kernel
def _apply_adam_step(optimizer: Optimizer, weights: Array, span: slice, rate: float, decay: float) -> None:
    """w ← w - rate · m / (√v + ε) (Kingma and Ba 2015). `rate` includes the bias correction, as in their section 2."""
    values, gradient = weights[span], optimizer.gradient[span]
    velocity, squares = optimizer.velocity[span], optimizer.squares[span]
    step = cast_like(values, rate)
    weight_decay, epsilon = cast_like(values, decay), cast_like(values, optimizer.epsilon)
    rate1, rate2 = cast_like(values, 1 - optimizer.momentum), cast_like(values, 1 - optimizer.beta2)
    zero, min_moment = cast_like(values, 0), cast_like(values, _MIN_MOMENT)
    for i in range(values.size):
        total_gradient = gradient[i] + weight_decay * values[i]
        mean = velocity[i] + rate1 * (total_gradient - velocity[i])
        square = squares[i] + rate2 * (total_gradient * total_gradient - squares[i])
        updated = values[i] - step * mean / (math.sqrt(square) + epsilon)
        velocity[i] = zero if abs(mean) < min_moment else mean
        squares[i] = zero if square < min_moment else square
        values[i] = zero if abs(updated) < cast_like(values, _MIN_WEIGHT) else updated


@kernel
def correct_bias(optimizer: Optimizer, rate: float, step_count: int) -> float:
    """Return the `rate` of step number `step_count`, with Adam's correction for moments that start at 0."""
    if optimizer.method != ADAM:
        return rate
    count = np.float64(step_count)
    return rate * math.sqrt(1 - optimizer.beta2**count) / (1 - optimizer.momentum**count)


@kernel
def update_weight_range(optimizer: Optimizer, weights: Array, start: int, end: int, rate: float, decay: float) -> None:
    """Update weights[start:end] by `optimizer.gradient` + decay · weights. `rate` is from `correct_bias`."""
    if optimizer.method == ADAM:
        _apply_adam_step(optimizer, weights, slice(start, end), rate, decay)
    else:
        _apply_momentum_step(optimizer, weights, slice(start, end), rate, decay)


@kernel
def apply_optimizer_step(optimizer: Optimizer, layout: Array, weights: Array, rate: float, decay: float) -> None:
    """Update `weights` by `optimizer.gradient` plus the gradient of decay / 2 · Σw², excluding the biases."""
    optimizer.steps[0] += 1
    rate = correct_bias(optimizer, rate, optimizer.steps[0])
    start, segment_count = 0, 2 * (len(layout) - 1) if decay > 0 else 1
    for segment in range(segment_count):  # each layer's weights, and then its biases
        previous, current = layout[segment // 2], layout[segment // 2 + 1]
        size = current[UNIT_COUNT] * (1 if segment % 2 else previous[UNIT_COUNT])
        end = weights.size if segment == segment_count - 1 else start + size
        update_weight_range(optimizer, weights, start, end, rate, 0.0 if segment % 2 else decay)
        start = end


@kernel
def clip_gradient(gradient: Array, limit: float) -> None:
    """Scale `gradient` to an L2 norm of at most `limit`."""
    squares = cast_like(gradient, 0)
    for i in range(gradient.size):
        squares += gradient[i] * gradient[i]
    if squares > limit * limit:
        factor = cast_like(gradient, limit / math.sqrt(squares))
        for i in range(gradient.size):
            gradient[i] *= factor
