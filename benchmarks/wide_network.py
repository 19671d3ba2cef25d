"""The wide network of `networks`, for a run on two cores."""

from benchmarks.networks import benchmark_network

benchmark_network((784, 256, 128, 10), "relu", 128, 100, 10)
