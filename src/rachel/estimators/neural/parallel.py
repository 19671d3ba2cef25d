"""The division of a wide network's training steps into tasks for threads."""

import time
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.jit.blas import get_thread_limit
from rachel.core.jit.threads import map_on_threads
from rachel.core.nn.network import ACTIVATION_OFFSET, STRIDE, create_inputs
from rachel.core.random import random_bits
from rachel.estimators.chunking import Matrix
from rachel.estimators.kernels.descent import DescentState, Objective
from rachel.estimators.kernels.parallel_descent import NON_FINITE, Tasks, run_tasks
from rachel.estimators.neural.batching import BatchLoader, Dataset, NetworkParameters, NonFiniteError

_MIN_BATCH_COST = 8_000_000  # multiplications of a forward pass
_CHUNK_COST = 1_000_000_000  # the same, for one call of `train_chunk`
_MIN_SHARD_ROWS = 48  # each shard reads all weights
_TILES_PER_SHARD = 4


class ParallelDescent:
    """Trains on chunks of up to `capacity` dense rows."""

    @staticmethod
    def is_applicable(params: NetworkParameters, X: Matrix, batch_size: int) -> bool:
        is_large = params.weights.size * batch_size >= _MIN_BATCH_COST and batch_size >= 16
        return is_large and type(X) is np.ndarray and len(params.sizes) > 2

    def __init__(self, params: NetworkParameters, objective: Objective, state: DescentState) -> None:
        self.params, self.objective, self.state, batch_size = params, objective, state, state.batch_size
        self.capacity = batch_size * max(_CHUNK_COST // (params.weights.size * batch_size), 1)
        self.loader = BatchLoader(params, True, self.capacity, batch_size, state.dropout > 0)  # no inputs of its own
        self.inputs = create_inputs(batch_size, params.sizes[0], params.weights.dtype)
        shard_count = 1 << max((batch_size // _MIN_SHARD_ROWS).bit_length() - 1, 1)
        self.shard_size, network = -(-batch_size // shard_count), self.loader.network
        self.layouts, self.transposed = (
            np.stack([network.layout] * shard_count),
            np.stack([network.transposed] * shard_count),
        )
        self.layouts[:, :, ACTIVATION_OFFSET] += np.outer(
            np.arange(shard_count) * self.shard_size, network.layout[:, STRIDE]
        )
        self.tiles = _create_tiles(params.sizes, params.weights.size // (_TILES_PER_SHARD * shard_count))

    def train_chunk(self, data: Dataset, indices: Array, first_rate: float, last_rate: float) -> float:
        """Do what `descent.train_block` does, for the rows `indices`, which must have positive weights."""
        params, state, loader = self.params, self.state, self.loader
        loader.load_targets(data, indices)
        starts = np.arange(0, len(indices), state.batch_size)
        shape = len(starts), len(self.layouts)
        tasks = Tasks(
            data=data.X,
            x_shift=params.x_shift,
            x_scale=params.x_scale,
            row_indices=indices,
            inputs=self.inputs,
            flat_inputs=self.inputs.ravel(),
            shard_size=self.shard_size,
            layouts=self.layouts,
            transposed=self.transposed,
            tiles=self.tiles,
            rates=first_rate + (last_rate - first_rate) * starts / len(indices),
            batch_weights=np.add.reduceat(loader.block.weights[: len(indices)], starts, dtype=np.float64),
            rng_states=self._draw_seeds((*shape, 1)),
            losses=np.zeros(shape),
            counters=np.zeros(3, np.int64),
        )
        run = bind(run_tasks, loader.network, params.weights, loader.block, self.objective, state, tasks)
        map_on_threads(_run_until_done, [run] * min(get_thread_limit(), len(self.tiles)))
        state.optimizer.steps[0] += len(starts)
        if tasks.counters[NON_FINITE]:
            raise NonFiniteError
        return float(tasks.losses.sum())

    def _draw_seeds(self, shape: tuple[int, ...]) -> Array:
        if not self.state.dropout:
            return np.zeros(shape, np.int64)
        return np.random.default_rng(random_bits(self.state.rng_state)).integers(2**63, size=shape)


def _create_tiles(sizes: tuple[int, ...], tile_size: int) -> Array:
    """Return `Tasks.tiles`, of about `tile_size` weights each. The smallest come last, where they balance the load."""
    tiles: list[tuple[int, int, int]] = []
    for layer, (fan_in, unit_count) in enumerate(pairwise(sizes), 1):
        count = min(max(round((fan_in + 1) * unit_count / tile_size), 1), fan_in + 1)
        tiles += [(layer, i * (fan_in + 1) // count, (i + 1) * (fan_in + 1) // count) for i in range(count)]
    return np.array(sorted(tiles, key=lambda tile: (tile[1] - tile[2]) * sizes[tile[0]]), np.int64)


def _run_until_done(run: Callable[[], bool]) -> None:
    while not run():
        time.sleep(1e-5)  # frees the core for a thread that was preempted in a task
