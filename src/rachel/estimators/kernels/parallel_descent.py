"""Mini-batch gradient descent of a wide network, on any number of threads.

A step has two phases of tasks. Each row shard runs the forward pass and propagates its gradients. Then each weight
tile computes its gradient over the whole batch, and applies it while it is in the CPU cache. The tasks are fixed, so
the result does not depend on the threads. A thread claims a task only when the previous phase is complete, so one
that is waiting or has not started delays no other.
"""

from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

from rachel.core.jit import Array, kernel
from rachel.core.nn import network as nn
from rachel.core.nn.network import UNIT_COUNT, WEIGHT_OFFSET, Network
from rachel.core.nn.optimizers import correct_bias, update_weight_range
from rachel.estimators.kernels.descent import (
    Block,
    DescentState,
    Objective,
    compute_loss,
    draw_dropout_mask,
    mark_received_gradient,
)
from rachel.estimators.kernels.rows import gather_rows

CLAIMED, COMPLETED, NON_FINITE = range(3)  # elements of `Tasks.counters`
_MAX_SPINS = 200_000  # about 0.1 ms


class Tasks(NamedTuple):
    """The tasks of the steps over `row_indices`, and the arrays that the threads share."""

    data: Array
    x_shift: Array
    x_scale: Array
    row_indices: Array
    inputs: Array  # (batch_size, features + 1)
    flat_inputs: Array
    shard_size: int  # rows
    layouts: Array  # (shards, layers + 1, 5): `Network.layout`, with activation offsets at the shard's first row
    transposed: Array  # (shards, size): `Network.transposed`
    tiles: Array  # (tiles, 3): a layer, and the first and end row of its matrix
    rates: Array  # (steps,)
    batch_weights: Array  # (steps,)
    rng_states: Array  # (steps, shards, 1), for dropout
    losses: Array  # (steps, shards): Σ weight · loss
    counters: Array


def _get_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def _atomic_load(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_element_pointer(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "acquire", 8, typ=context.get_value_type(types.int64))

    return types.int64(array, types.intp), generate


@intrinsic
def _increment_if_equal(typing: Any, array: Any, index: Any, expected: Any) -> Any:
    """Atomically add 1 to array[index] if it equals `expected`, and return whether it did."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, value = _get_element_pointer(context, builder, signature, arguments), arguments[2]
        return builder.extract_value(builder.cmpxchg(pointer, value, builder.add(value, value.type(1)), "seq_cst"), 1)

    return types.boolean(array, types.intp, types.int64), generate


@kernel
def _run_shard(
    network: Network,
    weights: Array,
    block: Block,
    objective: Objective,
    state: DescentState,
    tasks: Tasks,
    step: int,
    shard: int,
) -> None:
    first_row = shard * tasks.shard_size
    start, outputs = step * state.batch_size + first_row, network.layout[-1, UNIT_COUNT]
    count = min(tasks.shard_size, state.batch_size - first_row, tasks.row_indices.size - start)
    if count <= 0:
        return
    row_indices = tasks.row_indices[start : start + count]
    if not gather_rows(tasks.data, row_indices, tasks.x_shift, tasks.x_scale, tasks.inputs[first_row:]):
        tasks.counters[NON_FINITE] = 1
    shard_network = Network(
        tasks.layouts[shard],
        network.activations,
        network.gradients,
        network.dropout,
        tasks.transposed[shard],
        network.outputs,
        network.output_gradients,
    )
    inputs = tasks.flat_inputs[first_row * tasks.inputs.shape[1] :]
    targets, losses = block.targets[start * outputs :], block.losses[start * outputs :]
    shard_block = Block(inputs, block.indptr, block.columns, block.values, targets, block.weights[start:], losses)
    if state.dropout > 0:
        draw_dropout_mask(shard_network, count, state.dropout, tasks.rng_states[step, shard])
    factor = 1 / tasks.batch_weights[step]
    tasks.losses[step, shard] = compute_loss(shard_network, weights, shard_block, objective, 0, count, factor)
    nn.backward(shard_network, inputs, weights, weights[:0], count)


@kernel
def _update_tile(
    network: Network, weights: Array, objective: Objective, state: DescentState, tasks: Tasks, step: int, tile: int
) -> None:
    layout, optimizer = network.layout, state.optimizer
    layer, first, end = tasks.tiles[tile, 0], tasks.tiles[tile, 1], tasks.tiles[tile, 2]
    row_count = min(state.batch_size, tasks.row_indices.size - step * state.batch_size)
    nn.compute_weight_gradient(network, tasks.flat_inputs, optimizer.gradient, row_count, layer, first, end)
    offset, unit_count, fan_in = layout[layer, WEIGHT_OFFSET], layout[layer, UNIT_COUNT], layout[layer - 1, UNIT_COUNT]
    rate = correct_bias(optimizer, tasks.rates[step], optimizer.steps[0] + step + 1)
    bias_start = offset + min(end, fan_in) * unit_count
    update_weight_range(
        optimizer,
        weights,
        offset + first * unit_count,
        bias_start,
        rate,
        objective.batch_decay / tasks.batch_weights[step],
    )
    if end > fan_in:
        update_weight_range(optimizer, weights, bias_start, bias_start + unit_count, rate, 0.0)
        mark_received_gradient(layout, state, layer)


@kernel
def run_tasks(
    network: Network, weights: Array, block: Block, objective: Objective, state: DescentState, tasks: Tasks
) -> bool:
    """Run tasks, and return True once all are claimed. Return False after a long wait, so that the caller can sleep.

    `block` holds the targets and weights of all `tasks.row_indices`.
    """
    shard_count, counters, spin_count = len(tasks.layouts), tasks.counters, 0
    tasks_per_step = shard_count + len(tasks.tiles)
    while spin_count < _MAX_SPINS:
        task = _atomic_load(counters, CLAIMED)
        if task == tasks_per_step * tasks.rates.size:
            return True
        step, index = task // tasks_per_step, task % tasks_per_step
        phase_start = step * tasks_per_step + (0 if index < shard_count else shard_count)
        while spin_count < _MAX_SPINS and _atomic_load(counters, COMPLETED) < phase_start:
            spin_count += 1
        if spin_count < _MAX_SPINS and _increment_if_equal(counters, CLAIMED, task):
            if index < shard_count:
                _run_shard(network, weights, block, objective, state, tasks, step, index)
            else:
                _update_tile(network, weights, objective, state, tasks, step, index - shard_count)
            while not _increment_if_equal(counters, COMPLETED, _atomic_load(counters, COMPLETED)):
                pass
            spin_count = 0
    return False
