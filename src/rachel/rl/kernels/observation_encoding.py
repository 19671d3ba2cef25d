"""The forward pass from observations to outputs, and the backward pass from their gradients to the weights.

Numeric values are standardized and categorical ones are one-hot encoded. Where an observation consists of
interchangeable slots, one network is applied to each slot, with the input [slot, mean of slots, slot · mean, shared
values]. Equal slots have equal outputs, so each distinct slot takes one network row.

A sample's outputs are those of each slot in order, and then the global outputs, which are means over the slots.
Without slots, all values are shared, and a sample takes one network row.
"""

import math
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.nn.network import Network, backward, forward

CLIP = 10.0  # standardized values are clipped to ±CLIP
_MAX_SLOT_COMPARISONS = 16
COUNT, MEAN, SQUARED_DEVIATIONS, NON_BINARY_COUNT = range(4)  # rows of `Normalizer.moments`


class Normalizer(NamedTuple):
    """Each array has a column for each value of one slot, and then for each shared value."""

    categories: Array  # the category count, or 0 for a numeric value
    shift: Array
    scale: Array
    moments: Array


class Workspace(NamedTuple):
    """Preallocated arrays for the forward and backward passes over a batch of samples."""

    network: Network
    inputs: Array  # (network rows, inputs + 1)
    flat_inputs: Array
    normalizer: Normalizer
    slot_count: int
    slot_size: int  # observation values per slot
    slot_inputs: int  # network inputs that encode them
    slot_outputs: int
    sample_indices: Array  # (samples + 1,): rows of the observation array to evaluate
    row_offsets: Array  # (samples + 1,): each sample's first network row
    slot_rows: Array  # (samples, slot_count): each slot's network row
    row_slots: Array  # (network rows + 1,): the first slot that maps to each row
    row_weights: Array  # (network rows + 1,): the fraction of the sample's slots that map to each row
    outputs: Array  # (samples, outputs). Without slots, these two are the network's own arrays
    output_gradients: Array


@inline_kernel
def update_moments(workspace: Workspace, observation: Array) -> None:
    """Add an observation to the moments by Welford's method. The first slot represents all slots."""
    moments, shared_offset = workspace.normalizer.moments, max(workspace.slot_count - 1, 0) * workspace.slot_size
    for i in range(moments.shape[1]):
        value = observation[i if i < workspace.slot_size else i + shared_offset]
        moments[COUNT, i] += 1
        deviation = value - moments[MEAN, i]
        moments[MEAN, i] += deviation / moments[COUNT, i]
        moments[SQUARED_DEVIATIONS, i] += deviation * (value - moments[MEAN, i])
        moments[NON_BINARY_COUNT, i] += (value != 0) & (value != 1)


@kernel
def update_normalizer(normalizer: Normalizer) -> None:
    """shift = mean, scale = 1 / std. A binary value gets scale 2, so that a rare one stays small."""
    moments = normalizer.moments
    for i in range(moments.shape[1]):
        mean, std = moments[MEAN, i], math.sqrt(moments[SQUARED_DEVIATIONS, i] / max(moments[COUNT, i], 1))
        divisor = 0.5 if moments[NON_BINARY_COUNT, i] == 0 else std if std > 0 else abs(mean)
        normalizer.shift[i], normalizer.scale[i] = mean, 1 / max(divisor, 1e-30)


@inline_kernel
def _encode_values(normalizer: Normalizer, first_column: int, values: Array, inputs: Array, input_count: int) -> None:
    shift, scale, clip = normalizer.shift[first_column:], normalizer.scale[first_column:], np.float32(CLIP)
    if input_count == values.size:
        for i in range(values.size):
            inputs[i] = min(max((values[i] - shift[i]) * scale[i], -clip), clip)
        return
    for i in range(input_count):
        inputs[i] = 0
    offset = 0
    for i in range(values.size):
        categories = normalizer.categories[first_column + i]
        if categories == 0:
            inputs[offset] = min(max((values[i] - shift[i]) * scale[i], -clip), clip)
        else:
            inputs[offset + min(max(int(values[i]), 0), categories - 1)] = 1
        offset += max(categories, 1)


@inline_kernel
def _deduplicate_slots(workspace: Workspace, observation: Array, sample: int, start: int) -> int:
    """Assign a network row to each distinct slot, from row `start` on. Return the next free row."""
    size, end, slot_weight = workspace.slot_size, start, np.float32(1 / workspace.slot_count)
    for slot in range(workspace.slot_count):
        values, slot_row = observation[slot * size :], end
        workspace.row_slots[end], workspace.row_weights[end] = slot, 0
        for row in range(start, min(end, start + _MAX_SLOT_COMPARISONS)):
            other_values, is_equal = observation[workspace.row_slots[row] * size :], True
            for i in range(size):
                is_equal &= other_values[i] == values[i]
            slot_row = row if is_equal else slot_row
        workspace.slot_rows[sample, slot] = slot_row
        workspace.row_weights[slot_row] += slot_weight
        end += slot_row == end
    return end


@kernel
def encode_observations(workspace: Workspace, observations: Array, count: int) -> None:
    """Write the network inputs for observations[sample_indices[:count]]."""
    inputs, slot_size, slot_inputs, end = workspace.inputs, workspace.slot_size, workspace.slot_inputs, 0
    shared_inputs = inputs.shape[1] - 1 - 3 * slot_inputs
    if workspace.slot_count == 0:  # the common case, in a loop that is simple enough to hoist its setup
        for sample in range(count):
            observation, workspace.row_offsets[sample] = observations[workspace.sample_indices[sample]], sample
            _encode_values(workspace.normalizer, 0, observation, inputs[sample], shared_inputs)
        workspace.row_offsets[count] = count
        return
    for sample in range(count):
        observation, start = observations[workspace.sample_indices[sample]], end
        workspace.row_offsets[sample] = start
        end = _deduplicate_slots(workspace, observation, sample, start)
        for row in range(start, end):
            if shared_inputs:
                shared = observation[workspace.slot_count * slot_size :]
                _encode_values(workspace.normalizer, slot_size, shared, inputs[row, 3 * slot_inputs :], shared_inputs)
            offset = workspace.row_slots[row] * slot_size
            _encode_values(workspace.normalizer, 0, observation[offset : offset + slot_size], inputs[row], slot_inputs)
        for i in range(slot_inputs):
            mean = np.float32(0)
            for row in range(start, end):
                mean += workspace.row_weights[row] * inputs[row, i]
            for row in range(start, end):
                inputs[row, slot_inputs + i], inputs[row, 2 * slot_inputs + i] = mean, mean * inputs[row, i]
    workspace.row_offsets[count] = end


@kernel
def compute_outputs(workspace: Workspace, weights: Array, count: int) -> None:
    """Write `outputs` for the `count` observations that were last encoded."""
    forward(workspace.network, workspace.flat_inputs, weights, workspace.row_offsets[count])
    row_outputs, per_slot = workspace.network.outputs, workspace.slot_outputs
    for sample in range(count if workspace.slot_count else 0):
        outputs = workspace.outputs[sample]
        for j in range(per_slot):
            for slot in range(workspace.slot_count):
                outputs[slot * per_slot + j] = row_outputs[workspace.slot_rows[sample, slot], j]
        for j in range(per_slot, row_outputs.shape[1]):
            mean = np.float32(0)
            for row in range(workspace.row_offsets[sample], workspace.row_offsets[sample + 1]):
                mean += workspace.row_weights[row] * row_outputs[row, j]
            outputs[(workspace.slot_count - 1) * per_slot + j] = mean


@kernel
def backpropagate(workspace: Workspace, weights: Array, weight_gradient: Array, count: int) -> None:
    """Write `weight_gradient` from `output_gradients[:count]`."""
    row_gradients, per_slot = workspace.network.output_gradients, workspace.slot_outputs
    for sample in range(count if workspace.slot_count else 0):
        gradients, offset = workspace.output_gradients[sample], (workspace.slot_count - 1) * per_slot
        for row in range(workspace.row_offsets[sample], workspace.row_offsets[sample + 1]):
            for j in range(row_gradients.shape[1]):
                row_gradients[row, j] = workspace.row_weights[row] * gradients[offset + j] if j >= per_slot else 0
        for j in range(per_slot):
            for slot in range(workspace.slot_count):
                row_gradients[workspace.slot_rows[sample, slot], j] += gradients[slot * per_slot + j]
    backward(workspace.network, workspace.flat_inputs, weights, weight_gradient, workspace.row_offsets[count])
