"""Assigning consecutive indices to distinct rows and states."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import DTypeLike

from rachel.core.jit import Array
from rachel.rl.compiler.runner import GameRunner, to_hashable
from rachel.rl.kernels.hashing import create_row_index, ensure_capacity, index_rows


class RowIndexer:
    """Assigns consecutive indices to distinct rows."""

    def __init__(self, row_size: int, dtype: DTypeLike) -> None:
        self.index = create_row_index(row_size, dtype, 64)

    def __len__(self) -> int:
        return int(self.index.size[0])

    def __getitem__(self, indices: slice) -> Array:
        return self.index.keys[indices]

    def intern(self, rows: Array) -> Array:
        self.index, indices = ensure_capacity(self.index, len(rows)), np.empty(len(rows), np.int32)
        index_rows(self.index, rows, indices, True)
        return indices

    @property
    def nbytes(self) -> int:
        return 2 * self[: len(self)].nbytes  # resizing copies the keys


class ObjectIndexer:
    """Assigns consecutive indices to the distinct states of an uncompiled game."""

    nbytes = 0  # not measured

    def __init__(self) -> None:
        self.indices: dict[Hashable, int] = {}
        self.states: list[object] = []

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, indices: slice) -> Array:
        return np.fromiter(self.states[indices], object)

    def intern(self, states: Array) -> Array:
        indices = np.empty(len(states), np.int32)
        for position, state in enumerate(states):
            indices[position] = self.indices.setdefault(to_hashable(state), len(self.states))
            if indices[position] == len(self.states):
                self.states.append(state)
        return indices


def create_state_indexer(runner: GameRunner) -> RowIndexer | ObjectIndexer:
    return RowIndexer(runner.layout.row_size, np.int64) if runner.layout else ObjectIndexer()
