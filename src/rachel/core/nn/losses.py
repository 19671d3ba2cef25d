"""Loss functions and their gradients with respect to the network's linear outputs z.

`margin` is Huber's δ, or the ε of the epsilon-insensitive loss. Class targets t are 0 or 1.
"""

import math

from rachel.core.jit import Array, kernel
from rachel.core.jit.intrinsics import cast_like, exp

SQUARED, ABSOLUTE, HUBER, POISSON, HINGE, PERCEPTRON, LOG, SOFTMAX = range(8)


@kernel
def _compute_elementwise_loss(loss: int, margin: float, z: Array, t: Array, gradients: Array, losses: Array) -> None:
    """Fill `losses` and `gradients` for each element of `z`. All arrays are flat."""
    zero, half, one, threshold = cast_like(z, 0), cast_like(z, 0.5), cast_like(z, 1), cast_like(z, margin)
    if loss == SQUARED:  # (z - t)² / 2
        for i in range(z.size):
            gradients[i] = z[i] - t[i]
            losses[i] = half * gradients[i] * gradients[i]
    elif loss == ABSOLUTE:  # max(|z - t| - margin, 0)
        for i in range(z.size):
            losses[i] = max(abs(z[i] - t[i]) - threshold, zero)
            gradients[i] = math.copysign(one, z[i] - t[i]) if losses[i] > zero else zero
    elif loss == HUBER:  # squared up to the margin, and absolute beyond it
        for i in range(z.size):
            gradients[i] = min(max(z[i] - t[i], -threshold), threshold)
            losses[i] = gradients[i] * (z[i] - t[i] - half * gradients[i])
    elif loss == POISSON:  # exp(z) - t z
        for i in range(z.size):
            gradients[i] = exp(z[i]) - t[i]
            losses[i] = gradients[i] + t[i] - t[i] * z[i]
    elif loss == LOG:  # log(1 + exp(z)) - t z, completed by _finish_log_loss from exp(-|z|) in `gradients`
        for i in range(z.size):
            gradients[i] = exp(-abs(z[i]))
            losses[i] = max(z[i], zero) - t[i] * z[i]
    else:  # max(1 - s z, 0) for the hinge and max(-s z, 0) for the perceptron, where s is ±1
        min_margin = one if loss == HINGE else zero
        for i in range(z.size):
            sign = t[i] + t[i] - one
            losses[i] = max(min_margin - sign * z[i], zero)
            gradients[i] = -sign if sign * z[i] <= min_margin else zero


@kernel
def _finish_log_loss(z: Array, t: Array, weights: Array, gradients: Array) -> float:
    """Return Σ weight · log(1 + exp(-|z|)), with one logarithm per run of equal weights, and fill `gradients`."""
    output_count, one = z.size // weights.size, cast_like(z, 1)
    total, product = 0.0, 1.0
    for row in range(weights.size):
        for i in range(row * output_count, (row + 1) * output_count):
            product *= 1.0 + gradients[i]
            if product > 1e300:
                total, product = total + weights[row] * math.log(product), 1.0
        if row + 1 == weights.size or weights[row + 1] != weights[row]:
            total, product = total + weights[row] * math.log(product), 1.0
    for i in range(z.size):
        gradients[i] = (one if z[i] > 0 else gradients[i]) / (one + gradients[i]) - t[i]
    return total


@kernel
def _compute_softmax_loss(z: Array, t: Array, weights: Array, gradients: Array) -> float:
    """Return Σ weight · (log Σ exp(z) - Σ t z) over the rows, and fill `gradients` with softmax(z) - t."""
    class_count, total = z.size // weights.size, 0.0
    for row in range(weights.size):
        scores, targets, shifted = z[row * class_count :], t[row * class_count :], gradients[row * class_count :]
        max_score, target_score = scores[0], cast_like(z, 0)
        for j in range(class_count):
            max_score = scores[j] if scores[j] > max_score else max_score
        for j in range(class_count):
            shifted[j] = scores[j] - max_score
            target_score += targets[j] * shifted[j]
        total -= weights[row] * target_score
    for i in range(z.size):  # a single loop vectorizes for any class count
        gradients[i] = exp(gradients[i])
    for row in range(weights.size):
        targets, probabilities, normalizer = t[row * class_count :], gradients[row * class_count :], cast_like(z, 0)
        for j in range(class_count):
            normalizer += probabilities[j]
        total, inverse = total + weights[row] * math.log(normalizer), cast_like(z, 1) / normalizer
        for j in range(class_count):
            probabilities[j] = inverse * probabilities[j] - targets[j]
    return total


@kernel
def compute_loss_and_gradient(
    loss: int, margin: float, z: Array, t: Array, weights: Array, factor: float, gradients: Array, losses: Array
) -> float:
    """Return Σ weight · loss over the rows, and fill `gradients` with `factor` times its gradient.

    `weights` is (rows,). The other arrays are (rows, outputs), flattened. `losses` is scratch space.
    """
    output_count, total = z.size // weights.size, 0.0
    if loss == SOFTMAX:
        total = _compute_softmax_loss(z, t, weights, gradients)
    else:
        _compute_elementwise_loss(loss, margin, z, t, gradients, losses)
        total = _finish_log_loss(z, t, weights, gradients) if loss == LOG else 0.0
        if output_count == 1:
            for row in range(weights.size):
                total += weights[row] * losses[row]
        for row in range(weights.size if output_count > 1 else 0):
            for i in range(row * output_count, (row + 1) * output_count):
                total += weights[row] * losses[i]
    if output_count == 1:
        for row in range(weights.size):
            gradients[row] *= cast_like(z, factor) * weights[row]
    for row in range(weights.size if output_count > 1 else 0):
        row_gradients, scale = gradients[row * output_count :], cast_like(z, factor) * weights[row]
        for j in range(output_count):
            row_gradients[j] *= scale
    return total
