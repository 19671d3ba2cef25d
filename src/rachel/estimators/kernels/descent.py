"""A network's loss and gradient over a block of rows, and mini-batch gradient descent on a block."""

import math
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import cast_like
from rachel.core.nn import network as nn
from rachel.core.nn.losses import compute_loss_and_gradient
from rachel.core.nn.network import ACTIVATION_OFFSET, STRIDE, UNIT_COUNT, WEIGHT_OFFSET, Network
from rachel.core.nn.optimizers import Optimizer, apply_optimizer_step
from rachel.core.random import mix_bits, random_bits

_MIN_INNER_LOOP_UNITS = 12  # with fewer units, the loop over a sparse row's values is the inner one


class Block(NamedTuple):
    """Standardized rows, flattened. Sparse rows leave `inputs` empty, and use the three CSR arrays."""

    inputs: Array
    indptr: Array
    columns: Array
    values: Array
    targets: Array
    weights: Array
    losses: Array  # scratch


class Objective(NamedTuple):
    """The mean loss, plus an L2 penalty that excludes the biases."""

    loss: int
    margin: float
    batch_decay: float  # scikit-learn's MLP divides its alpha by the weight of the batch
    per_weight_decay: Array  # empty, or a decay for each weight of the first layer, excluding biases
    intercept: bool = True  # False keeps the last layer's biases at 0


class DescentState(NamedTuple):
    batch_size: int
    dropout: float
    optimizer: Optimizer
    rng_state: Array
    received_gradient: Array  # shaped like the weights. Set at a unit's bias when its gradient is nonzero


@inline_kernel
def _get_row_span(block: Block, row: int) -> tuple[np.uint64, np.uint64]:
    """Return a sparse row's range in `block.values`. Unsigned indices avoid Numba's check for negative ones."""
    return np.uint64(block.indptr[row]), np.uint64(block.indptr[row + 1])


@kernel
def compute_outputs(network: Network, weights: Array, block: Block, start: int, row_count: int) -> None:
    """Fill `network.outputs[:row_count]` for the block's rows from `start`."""
    layout = network.layout
    unit_count, stride, bias = (
        layout[1, UNIT_COUNT],
        layout[1, STRIDE],
        weights[layout[0, UNIT_COUNT] * layout[1, UNIT_COUNT] :],
    )
    for row in range(0 if block.inputs.size else row_count):
        sums = network.activations[layout[1, ACTIVATION_OFFSET] + row * stride :]
        first, end = _get_row_span(block, start + row)
        for j in range(unit_count):
            total = bias[j]
            for index in range(first, end if unit_count < _MIN_INNER_LOOP_UNITS else first):
                total += block.values[index] * weights[np.uint64(block.columns[index] * unit_count + j)]
            sums[j] = total
        for index in range(first, first if unit_count < _MIN_INNER_LOOP_UNITS else end):
            input_row, value = weights[block.columns[index] * unit_count :], block.values[index]
            for j in range(unit_count):
                sums[j] += value * input_row[j]
    nn.forward(network, block.inputs[start * layout[0, STRIDE] :], weights, row_count)


@kernel
def compute_loss(
    network: Network, weights: Array, block: Block, objective: Objective, start: int, row_count: int, factor: float
) -> float:
    """Return Σ weight · loss over the rows, and write `factor` times its gradient to `network.output_gradients`."""
    compute_outputs(network, weights, block, start, row_count)
    index, outputs = network.layout[-1, ACTIVATION_OFFSET], network.layout[-1, UNIT_COUNT]
    z, w = network.activations[index : index + row_count * outputs], block.weights[start : start + row_count]
    t, gradients = block.targets[start * outputs :], network.gradients[index:]
    return compute_loss_and_gradient(objective.loss, objective.margin, z, t, w, factor, gradients, block.losses)


@kernel
def compute_gradient(
    network: Network, weights: Array, block: Block, start: int, row_count: int, gradient: Array
) -> None:
    """Fill `gradient`, shaped like `weights`, after `compute_loss` on the same rows."""
    layout = network.layout
    nn.backward(network, block.inputs[start * layout[0, STRIDE] :], weights, gradient, row_count)
    if block.inputs.size:
        return
    unit_count, bias = layout[1, UNIT_COUNT], gradient[layout[0, UNIT_COUNT] * layout[1, UNIT_COUNT] :]
    for i in range((layout[0, UNIT_COUNT] + 1) * unit_count):
        gradient[i] = 0
    for row in range(row_count):
        gradients = network.gradients[layout[1, ACTIVATION_OFFSET] + row * layout[1, STRIDE] :]
        first, end = _get_row_span(block, start + row)
        for j in range(unit_count):
            output_gradient = gradients[j]
            bias[j] += output_gradient
            for index in range(first, end if (unit_count < _MIN_INNER_LOOP_UNITS) & (output_gradient != 0) else first):
                gradient[np.uint64(block.columns[index] * unit_count + j)] += block.values[index] * output_gradient
        for index in range(first, first if unit_count < _MIN_INNER_LOOP_UNITS else end):
            input_row, value = gradient[block.columns[index] * unit_count :], block.values[index]
            for j in range(unit_count):
                input_row[j] += value * gradients[j]


@kernel
def add_penalty(layout: Array, weights: Array, objective: Objective, batch_weight: float, gradient: Array) -> float:
    """Add the penalty's gradient, and return the penalty. Without an intercept, zero the output biases' gradient."""
    penalty = 0.0
    for j in range(0 if objective.intercept else layout[-1, UNIT_COUNT]):
        gradient[-1 - j] = 0
    if objective.batch_decay > 0:
        penalty = nn.add_weight_decay(layout, weights, gradient, objective.batch_decay / batch_weight)
    decays = objective.per_weight_decay
    for i in range(decays.size):
        gradient[i] += decays[i] * weights[i]
        penalty += 0.5 * decays[i] * weights[i] * weights[i]
    return penalty


@kernel
def draw_dropout_mask(network: Network, row_count: int, rate: float, rng_state: Array) -> None:
    layout, keep_factor = network.layout, cast_like(network.dropout, 1 / (1 - rate))
    threshold = np.uint64(rate * 2.0**64)
    for layer in range(1, len(layout) - 1):
        factors, salt = network.dropout[layout[layer, ACTIVATION_OFFSET] :], random_bits(rng_state)
        row_size = layout[layer, UNIT_COUNT] // 16 * 16 + 16  # random numbers per row; the stride depends on the CPU
        for row in range(row_count):
            row_factors, row_salt = factors[row * layout[layer, STRIDE] :], salt + np.uint64(row * row_size)
            for j in range(layout[layer, STRIDE]):
                is_kept = mix_bits(row_salt + np.uint64(j)) >= threshold  # type: ignore[arg-type]
                row_factors[j] = keep_factor if is_kept else 0


@kernel
def mark_received_gradient(layout: Array, state: DescentState, layer: int) -> None:
    bias = layout[layer, WEIGHT_OFFSET] + layout[layer - 1, UNIT_COUNT] * layout[layer, UNIT_COUNT]
    received, bias_gradient = state.received_gradient[bias:], state.optimizer.gradient[bias:]
    for j in range(layout[layer, UNIT_COUNT]):
        received[j] |= bias_gradient[j] != 0


@kernel
def train_block(
    network: Network,
    weights: Array,
    block: Block,
    objective: Objective,
    state: DescentState,
    row_count: int,
    first_rate: float,
    last_rate: float,
) -> float:
    """Take one step per mini-batch, interpolating the learning rate from `first_rate` to `last_rate`.

    Return Σ batch weight · objective, excluding the penalty of `batch_decay`.
    """
    layout, gradient, total = network.layout, state.optimizer.gradient, 0.0
    # The optimizer applies batch_decay, which saves a pass over the weights.
    penalty = Objective(objective.loss, objective.margin, 0.0, objective.per_weight_decay, objective.intercept)
    for start in range(0, row_count, state.batch_size):
        count, batch_weight = min(state.batch_size, row_count - start), 0.0
        for weight in block.weights[start : start + count]:
            batch_weight += weight
        if batch_weight == 0:
            continue
        if state.dropout > 0:
            draw_dropout_mask(network, count, state.dropout, state.rng_state)
        total += compute_loss(network, weights, block, objective, start, count, 1 / batch_weight)
        if not math.isfinite(total):
            break
        compute_gradient(network, weights, block, start, count, gradient)
        for layer in range(1, len(layout) - 1):
            mark_received_gradient(layout, state, layer)
        total += batch_weight * add_penalty(layout, weights, penalty, batch_weight, gradient)
        rate = first_rate + (last_rate - first_rate) * start / row_count
        apply_optimizer_step(state.optimizer, layout, weights, rate, objective.batch_decay / batch_weight)
    return total
