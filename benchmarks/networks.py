"""An Adam step, in float32 unless a row says otherwise, on the same network and batch, with shuffling."""

from itertools import pairwise

import jax
import numpy as np
import optax
import torch
from scipy.linalg.blas import sgemm
from sklearn import neural_network

import rachel
from benchmarks.harness import format_duration, measure_seconds, print_row


def measure_estimator_epoch(model_class, X, Y, hidden, activation, batch, epochs, **options) -> float:
    model = model_class(
        hidden_layer_sizes=hidden,
        activation=activation,
        batch_size=batch,
        max_iter=epochs,
        tol=0,
        n_iter_no_change=epochs,
        **options,
    )
    return measure_seconds(lambda: model.fit(X, Y), 2) / model.n_iter_


def measure_torch_epoch(X, Y, hidden, activation, batch) -> float:
    sizes, X, Y = [X.shape[1], *hidden], torch.from_numpy(X), torch.from_numpy(Y)
    layers = [
        layer
        for fan_in, fan_out in zip(sizes, hidden, strict=False)
        for layer in (torch.nn.Linear(fan_in, fan_out), torch.nn.Tanh() if activation == "tanh" else torch.nn.ReLU())
    ]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(sizes[-1], Y.shape[1]))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run_epoch() -> None:
        for rows in torch.randperm(len(X)).split(batch):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(X[rows]), Y[rows]).backward()
            optimizer.step()

    return measure_seconds(run_epoch, 2)


def measure_jax_epoch(X, Y, hidden, activation, batch) -> float:
    sizes, rng, adam = [X.shape[1], *hidden, Y.shape[1]], np.random.default_rng(0), optax.adam(1e-3)
    weights = [
        (np.float32(rng.normal(0, fan_in**-0.5, (fan_in, fan_out))), np.zeros(fan_out, np.float32))
        for fan_in, fan_out in pairwise(sizes)
    ]

    def compute_loss(weights, x, y):
        for matrix, bias in weights[:-1]:
            x = getattr(jax.nn, activation)(x @ matrix + bias)
        return ((x @ weights[-1][0] + weights[-1][1] - y) ** 2).mean()

    @jax.jit
    def run_epoch(weights, X, Y, order):
        def apply_update(state, rows):
            updates, moments = adam.update(jax.grad(compute_loss)(state[0], X[rows], Y[rows]), state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        return jax.lax.scan(apply_update, (weights, adam.init(weights)), order)[0]

    device_inputs = jax.device_put((weights, X, Y))
    return measure_seconds(
        lambda: jax.block_until_ready(run_epoch(*device_inputs, rng.permutation(len(X)).reshape(-1, batch))), 3
    )


def benchmark_network(sizes: tuple[int, ...], activation: str, batch: int, batches: int, epochs: int) -> None:
    rng, square = np.random.default_rng(0), np.ones((1500, 1500), np.float32, order="F")
    X = rng.normal(size=(batch * batches, sizes[0])).astype(np.float32)
    workload = X, np.tanh(X[:, : sizes[-1]] + X[:, -sizes[-1] :]), sizes[1:-1], activation, batch
    rachel_time = (
        measure_estimator_epoch(
            rachel.MLPRegressor, *workload, epochs, learning_rate="constant", learning_rate_init=1e-3
        )
        / batches
    )
    peer_times = {
        "scikit-learn": measure_estimator_epoch(neural_network.MLPRegressor, *workload, 2),
        "PyTorch": measure_torch_epoch(*workload),
        "JAX": measure_jax_epoch(*workload),
    }
    products = np.multiply(sizes[:-1], sizes[1:])
    blas_time = batch * (3 * products.sum() - products[0]) * measure_seconds(lambda: sgemm(1, square, square)) / 1500**3
    name = f"A step of {'-'.join(map(str, sizes))}, {activation}, batch {batch}"
    print_row(
        name,
        rachel_time,
        {peer: epoch_time / batches for peer, epoch_time in peer_times.items()},
        f"{blas_time / rachel_time:.0%} of the BLAS limit, {format_duration(blas_time)}",
    )


def benchmark_float64() -> None:
    X = np.random.default_rng(0).normal(size=(12_800, 100))
    workload = X, X.argmax(axis=1), (128, 128), "relu", 128
    rachel_time = (
        measure_estimator_epoch(rachel.MLPClassifier, *workload, 10, learning_rate="constant", dtype="float64") / 100
    )
    peer_time = measure_estimator_epoch(neural_network.MLPClassifier, *workload, 2) / 100
    print_row("A step of 100-128-128-100, softmax, float64, batch 128", rachel_time, {"scikit-learn": peer_time})


if __name__ == "__main__":
    benchmark_network((16, 50, 50, 4), "relu", 32, 1000, 20)
    benchmark_network((784, 256, 128, 10), "relu", 128, 100, 10)
    benchmark_network((30, *[96] * 8, 2), "tanh", 64, 300, 5)
    benchmark_network((200, 1024, 1024, 100), "relu", 256, 20, 3)
    benchmark_float64()
