import numpy as np
import pytest
from helpers import compute_numerical_gradient
from scipy import sparse, special

from rachel.core.nn import losses
from rachel.core.nn.network import ACTIVATIONS, create_weights, get_layer_matrices
from rachel.core.nn.optimizers import ADAM, DESCENT, NESTEROV, apply_optimizer_step, create_optimizer
from rachel.estimators.kernels import descent
from rachel.estimators.neural.batching import (
    BatchLoader,
    Dataset,
    FullBatchEvaluator,
    NetworkParameters,
    to_row_indexable,
)

ACTIVATION_FUNCTIONS = {
    "linear": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "sigmoid": special.expit,
}
LOSSES = {
    losses.SQUARED: lambda z, t: (z - t) ** 2 / 2,
    losses.ABSOLUTE: lambda z, t: np.maximum(np.abs(z - t) - 0.3, 0),
    losses.HUBER: lambda z, t: special.huber(0.3, z - t),
    losses.POISSON: lambda z, t: np.exp(z) - t * z,
    losses.HINGE: lambda z, t: np.maximum(1 - (2 * t - 1) * z, 0),
    losses.PERCEPTRON: lambda z, t: np.maximum(-(2 * t - 1) * z, 0),
    losses.LOG: lambda z, t: np.logaddexp(0, z) - t * z,
    losses.SOFTMAX: lambda z, t: -t * special.log_softmax(z, axis=1),
}


def create_parameters(sizes, activation, dtype=np.float64):
    random = np.random.default_rng(0)
    weights = create_weights(sizes, "tanh", random, dtype)
    weights += random.normal(0, 0.1, weights.size).astype(dtype)
    return NetworkParameters(
        sizes, activation, weights, np.zeros(sizes[0]), np.ones(sizes[0]), np.zeros(sizes[-1]), np.ones(sizes[-1])
    )


def compute_reference_outputs(parameters, X):
    *hidden, last = get_layer_matrices(parameters.sizes, parameters.weights)
    for matrix in hidden:
        X = ACTIVATION_FUNCTIONS[parameters.activation](X @ matrix[:-1] + matrix[-1])
    return X @ last[:-1] + last[-1]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("sizes", "rows", "convert"),
    [((3, 5, 4, 3), 11, np.array), ((3, 1, 2, 1), 1, np.array), ((3, 4, 1), 9, sparse.csr_array)],
)
def test_gradient_matches_central_differences(activation, loss, sizes, rows, convert):
    random, parameters = np.random.default_rng(1), create_parameters(sizes, activation)
    X, weights = random.normal(size=(rows, 3)), random.uniform(0.5, 2, rows)
    targets = np.eye(sizes[-1])[random.integers(sizes[-1], size=rows)]

    def objective():
        penalty = sum((matrix[:-1] ** 2).sum() for matrix in get_layer_matrices(sizes, parameters.weights))
        return (
            weights @ LOSSES[loss](compute_reference_outputs(parameters, X), targets).sum(axis=1) + 0.35 * penalty
        ) / weights.sum()

    evaluator = FullBatchEvaluator(
        parameters, Dataset(to_row_indexable(convert(X)), to_row_indexable(targets), weights)
    )
    value, gradient = evaluator.compute_value_and_gradient(
        descent.Objective(loss, 0.3, 0.7, np.zeros(0)), parameters.weights
    )
    assert value == pytest.approx(objective(), rel=1e-12)
    np.testing.assert_allclose(gradient, compute_numerical_gradient(objective, parameters.weights), atol=1e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradient_under_dropout(activation):
    random, parameters = np.random.default_rng(2), create_parameters((3, 6, 5, 2), activation)
    loader, objective = (
        BatchLoader(parameters, False, 9, dropout=True),
        descent.Objective(losses.SQUARED, 0.0, 0.0, np.zeros(0)),
    )
    loader.load_rows(
        Dataset(to_row_indexable(random.normal(size=(9, 3))), to_row_indexable(random.normal(size=(9, 2)))),
        np.arange(9),
    )
    loader.network.dropout[:] = 2 * random.integers(2, size=loader.network.dropout.size)
    expected = compute_numerical_gradient(
        lambda: loader.call_kernel(descent.compute_loss, parameters.weights, objective, 0, 9, 1.0), parameters.weights
    )
    loader.call_kernel(descent.compute_loss, parameters.weights, objective, 0, 9, 1.0)
    loader.call_kernel(descent.compute_gradient, parameters.weights, 0, 9, gradient := np.zeros_like(expected))
    np.testing.assert_allclose(gradient, expected, atol=1e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(7, 70, 90, 5), (300, 17, 1)])
def test_float32_outputs_match_numpy(activation, sizes):
    parameters = create_parameters(sizes, activation, np.float32)
    X = np.random.default_rng(3).normal(size=(300, sizes[0])) * np.geomspace(1e-3, 1e4, 300)[:, None]
    expected = compute_reference_outputs(parameters, X)
    scale = np.maximum(np.abs(expected).max(axis=1, keepdims=True), 1)
    np.testing.assert_allclose(
        FullBatchEvaluator(parameters, Dataset(to_row_indexable(X))).compute_outputs() / scale,
        expected / scale,
        atol=2e-3,
    )


@pytest.mark.parametrize(
    ("method", "expected"), [(DESCENT, [0.8, 0.52]), (NESTEROV, [0.62, 0.268]), (ADAM, [0.9, 0.80678204])]
)
def test_optimizer_steps_match_hand_calculation(method, expected):
    weights = np.ones(1)
    optimizer = create_optimizer(weights, method)
    for gradient, expected_weight in zip((2.0, 1.0), expected, strict=True):
        optimizer.gradient[0] = gradient
        apply_optimizer_step(optimizer, np.ones((2, 5), np.int64), weights, 0.1, 0.0)
        assert weights[0] == pytest.approx(expected_weight, abs=1e-6)


def test_weight_decay_excludes_biases():
    parameters = create_parameters((3, 4, 2), "relu")
    initial_weights = parameters.weights.copy()
    apply_optimizer_step(
        create_optimizer(initial_weights, DESCENT),
        BatchLoader(parameters, False, 1).network.layout,
        parameters.weights,
        0.5,
        0.2,
    )
    for factors in get_layer_matrices(parameters.sizes, parameters.weights / initial_weights):
        np.testing.assert_allclose(factors[:-1], 0.9)
        np.testing.assert_allclose(factors[-1], 1)
