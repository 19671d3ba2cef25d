"""A dense network of any depth: one forward and one backward pass for every estimator and agent.

All weights are in one flat array, so that an optimizer is one loop. Each layer is a matrix with a row for
each input and a last row for the bias. Each layer's input has a constant 1 after its values, so that one
matrix product applies the bias and another computes its gradient. The last layer is linear: a loss applies
its own sigmoid or softmax.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rachel.core.jit import Array, kernel
from rachel.core.jit.blas import multiply
from rachel.core.jit.intrinsics import cast_like, relu, sigmoid, tanh
from rachel.core.jit.tiles import IS_FASTER_THAN_BLAS, transpose

LINEAR, RELU, TANH, SIGMOID = range(4)
ACTIVATIONS = {"linear": LINEAR, "relu": RELU, "tanh": TANH, "sigmoid": SIGMOID}

# The columns of `Network.layout`, which has a row for the input and one for each layer.
UNIT_COUNT, STRIDE, ACTIVATION_OFFSET, WEIGHT_OFFSET, ACTIVATION = range(5)
_CACHE_LINE = 64
# Only A · B has a kernel for small matrices, not A · Bᵀ. Up to this many weights it is faster to transpose B first.
_MAX_TRANSPOSED_WEIGHTS = 16_384 if IS_FASTER_THAN_BLAS else 4096
_STRIDE_MULTIPLE = 8 if IS_FASTER_THAN_BLAS else 16  # float32 values in a vector register


class Network(NamedTuple):
    """The workspace for passes over up to `len(outputs)` rows. The weights are stored separately."""

    layout: Array
    activations: Array  # every layer's output, flat
    gradients: Array  # the loss's gradient with respect to each activation
    dropout: Array  # empty, or a factor for each activation: 0 or 1 / (1 - rate)
    transposed: Array  # buffer for one transposed layer
    outputs: Array  # (rows, sizes[-1]) view of activations
    output_gradients: Array  # (rows, sizes[-1]) view of gradients


def allocate_aligned(size: int, dtype: DTypeLike) -> Array:
    """Return zeros aligned to a cache line, where vector loads are fastest."""
    padded = np.zeros(size * np.dtype(dtype).itemsize + _CACHE_LINE, np.uint8)
    offset = -padded.ctypes.data % _CACHE_LINE
    return padded[offset : offset + padded.size - _CACHE_LINE].view(dtype)


def count_weights(sizes: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))


def get_layer_matrices(sizes: Sequence[int], weights: Array) -> list[Array]:
    """Return each layer as an (inputs + 1, outputs) view of `weights`. The last row is the bias."""
    return [
        weights[count_weights(sizes[: layer + 1]) : count_weights(sizes[: layer + 2])].reshape(-1, outputs)
        for layer, outputs in enumerate(sizes[1:])
    ]


def create_weights(
    sizes: Sequence[int], activation: str, rng: np.random.Generator, dtype: DTypeLike = np.float32
) -> Array:
    """Return Glorot uniform weights (Glorot and Bengio 2010), and zero biases."""
    weights = allocate_aligned(count_weights(sizes), dtype)
    gain = 4.0 if activation == "sigmoid" else 1.0  # the sigmoid's slope at 0 is a quarter of tanh's
    for matrix in get_layer_matrices(sizes, weights):
        bound = gain * np.sqrt(6 / (sum(matrix.shape) - 1))
        matrix[:-1] = rng.uniform(-bound, bound, matrix[:-1].shape)
    return weights


def create_layout(sizes: Sequence[int], activation: str, row_count: int) -> tuple[Array, int]:
    """Return `Network.layout` and the size of `Network.activations`."""
    layout = np.zeros((len(sizes), 5), np.int64)
    end = 0
    for layer, unit_count in enumerate(sizes):
        is_hidden, is_output = 0 < layer < len(sizes) - 1, layer == len(sizes) - 1
        stride = (
            unit_count if is_output else _round_up(unit_count + 1, _STRIDE_MULTIPLE) if is_hidden else unit_count + 1
        )
        code = ACTIVATIONS[activation] if is_hidden else LINEAR
        layout[layer] = unit_count, stride, end, count_weights(sizes[:layer]), code
        end += _round_up(row_count * stride, 16) if layer else 0
    return layout, end


def create_network(
    sizes: Sequence[int], activation: str, row_count: int, dtype: DTypeLike = np.float32, dropout: bool = False
) -> Network:
    layout, end = create_layout(sizes, activation, row_count)
    activations, gradients = allocate_aligned(end, dtype), allocate_aligned(end, dtype)
    outputs, output_gradients = (get_layer_rows(layout, flat, -1, row_count) for flat in (activations, gradients))
    dropout_factors = np.ones(end if dropout else 0, dtype)
    transposed = allocate_aligned(_MAX_TRANSPOSED_WEIGHTS, dtype)
    return Network(layout, activations, gradients, dropout_factors, transposed, outputs, output_gradients)


def create_inputs(row_count: int, unit_count: int, dtype: DTypeLike = np.float32) -> Array:
    """Return a (row_count, unit_count + 1) input buffer whose last column is 1."""
    inputs = allocate_aligned(row_count * (unit_count + 1), dtype).reshape(row_count, unit_count + 1)
    inputs[:, unit_count] = 1
    return inputs


def get_layer_rows(layout: Array, flat: Array, layer: int, row_count: int) -> Array:
    """Return one layer of `activations`, `gradients` or `dropout` as (row_count, stride), including padding."""
    start, stride = layout[layer, ACTIVATION_OFFSET], layout[layer, STRIDE]
    return flat[start : start + row_count * stride].reshape(row_count, stride)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@kernel
def _apply_activation(activation: int, values: Array) -> None:
    if activation == RELU:
        for i in range(values.size):
            values[i] = relu(values[i])
    elif activation == TANH:
        for i in range(values.size):
            values[i] = tanh(values[i])
    elif activation == SIGMOID:
        for i in range(values.size):
            values[i] = sigmoid(values[i])


@kernel
def _apply_activation_derivative(activation: int, values: Array, gradients: Array, dropout: Array) -> None:
    """Multiply `gradients` by the activation's derivative. `values` are its outputs, times `dropout` unless empty."""
    zero, one = cast_like(values, 0), cast_like(values, 1)
    inverse = one  # all kept units have the same factor, and the others' gradients are 0
    for factor in dropout:
        if factor > 0:
            inverse = one / factor
            break
    if activation == RELU:
        for i in range(values.size):
            gradients[i] *= one if values[i] > zero else zero
    elif activation == TANH:
        for i in range(values.size):
            gradients[i] *= one - (inverse * values[i]) * (inverse * values[i])
    elif activation == SIGMOID:
        for i in range(values.size):
            gradients[i] *= inverse * values[i] * (one - inverse * values[i])


@kernel
def forward(network: Network, inputs: Array, weights: Array, row_count: int) -> None:
    """Fill `network.outputs[:row_count]`. `inputs` is (row_count, sizes[0] + 1), flattened; its last column is 1.

    If `inputs` is empty, the caller has written the first layer's pre-activations, as for sparse data.
    """
    layout, activations = network.layout, network.activations
    for layer in range(1, len(layout)):
        previous, current = layout[layer - 1], layout[layer]
        start, unit_count, stride = current[ACTIVATION_OFFSET], current[UNIT_COUNT], current[STRIDE]
        values, matrix = activations[start : start + row_count * stride], weights[current[WEIGHT_OFFSET] :]
        layer_inputs = activations[previous[ACTIVATION_OFFSET] :] if layer > 1 else inputs
        if layer_inputs.size:
            shape = row_count, unit_count, previous[UNIT_COUNT] + 1
            multiply((False, False), shape, layer_inputs, previous[STRIDE], matrix, unit_count, 0.0, values, stride)
        if layer < len(layout) - 1:
            _apply_activation(current[ACTIVATION], values)
            factors = network.dropout[start : start + values.size]
            for i in range(factors.size):
                values[i] *= factors[i]
            for row in range(row_count):
                values[row * stride + unit_count] = 1


@kernel
def compute_weight_gradient(
    network: Network, inputs: Array, gradient: Array, row_count: int, layer: int, first: int, end: int
) -> None:
    """Fill rows `first` to `end` of a layer's matrix in `gradient`: the layer's inputsᵀ · its `network.gradients`."""
    previous, current = network.layout[layer - 1], network.layout[layer]
    values = network.activations[previous[ACTIVATION_OFFSET] :] if layer > 1 else inputs
    upstream, unit_count = network.gradients[current[ACTIVATION_OFFSET] :], current[UNIT_COUNT]
    shape, target = (end - first, unit_count, row_count), gradient[current[WEIGHT_OFFSET] + first * unit_count :]
    multiply((True, False), shape, values[first:], previous[STRIDE], upstream, current[STRIDE], 0.0, target, unit_count)


@kernel
def backward(network: Network, inputs: Array, weights: Array, gradient: Array, row_count: int) -> None:
    """Fill `gradient`, shaped like `weights`, from `network.output_gradients[:row_count]`, after `forward`.

    If `inputs` is empty, the caller computes the first layer's gradient. If `gradient` is empty, only
    `network.gradients` is filled.
    """
    layout, activations, gradients = network.layout, network.activations, network.gradients
    for layer in range(len(layout) - 1, 0, -1):
        previous, current = layout[layer - 1], layout[layer]
        start, fan_in = previous[ACTIVATION_OFFSET], previous[UNIT_COUNT]
        stride, unit_count = previous[STRIDE], current[UNIT_COUNT]
        values = activations[start : start + row_count * stride]
        upstream, matrix = gradients[current[ACTIVATION_OFFSET] :], weights[current[WEIGHT_OFFSET] :]
        if gradient.size and (layer > 1 or inputs.size):
            compute_weight_gradient(network, inputs, gradient, row_count, layer, 0, fan_in + 1)
        if layer == 1:
            break
        downstream = gradients[start : start + values.size]
        is_small = fan_in * unit_count <= _MAX_TRANSPOSED_WEIGHTS and row_count >= 8
        if is_small:
            transpose(fan_in, unit_count, matrix, unit_count, network.transposed, fan_in)
        right, right_stride = (network.transposed, fan_in) if is_small else (matrix, unit_count)
        shape = row_count, fan_in, unit_count
        multiply((False, not is_small), shape, upstream, current[STRIDE], right, right_stride, 0.0, downstream, stride)
        factors = network.dropout[start : start + values.size]
        for i in range(factors.size):
            downstream[i] *= factors[i]
        _apply_activation_derivative(previous[ACTIVATION], values, downstream, factors)


@kernel
def add_weight_decay(layout: Array, weights: Array, gradient: Array, decay: float) -> float:
    """Add the gradient of decay / 2 · Σw², excluding the biases, and return that penalty."""
    penalty, factor = 0.0, cast_like(weights, decay)
    for layer in range(1, len(layout)):
        start = layout[layer, WEIGHT_OFFSET]
        end = start + layout[layer - 1, UNIT_COUNT] * layout[layer, UNIT_COUNT]
        values, layer_gradient, squares = weights[start:end], gradient[start:end], cast_like(weights, 0)
        for i in range(values.size):
            layer_gradient[i] += factor * values[i]
            squares += values[i] * values[i]
        penalty += 0.5 * decay * squares
    return penalty
