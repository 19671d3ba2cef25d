"""NumPy functions and array methods."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rachel.core.jit import Array
from rachel.rl.compiler.operations.arrays import copy_array, fill_array, reshape_array
from rachel.rl.compiler.operations.primitives import (
    get_default_dtype,
    get_sum_dtype,
    get_vector,
)
from rachel.rl.compiler.prelude import replaces
from rachel.rl.compiler.prelude.containers import get_index


def cast_number(number: float, dtype: type) -> object:
    return np.full(1, number, dtype)[0]


def stack_rows(rows: list[Any], dtype: type | None) -> Array:
    first = np.array(rows[0], dtype)
    result = np.zeros((len(rows),) + first.shape, first.dtype)  # noqa: RUF005
    for index, row in enumerate(rows):
        result[index] = row
    return result


@replaces(np.full)
def create_full(shape: Any, fill_value: float, dtype: type | None = None) -> Array:
    result = np.zeros(shape, get_default_dtype(fill_value, dtype))
    fill_array(result, fill_value)
    return result


@replaces(np.ones)
def create_ones(shape: Any, dtype: type | None = None) -> Array:
    return np.full(shape, 1.0, dtype)


@replaces(np.zeros_like, np.empty_like)
def create_zeros_like(array: Array, dtype: type | None = None) -> Array:
    return np.zeros(array.shape, get_default_dtype(array, dtype))


@replaces(np.arange)
def create_integers(start: int, stop: int | None = None, step: int = 1, dtype: type | None = None) -> Array:
    return np.array(range(start) if stop is None else range(start, stop, step), get_default_dtype(0, dtype))


@replaces(np.concatenate)
def concatenate_arrays(parts: Sequence[Array]) -> Array:
    return np.array([element for part in parts for element in get_vector(part)], parts[0].dtype)


@replaces(np.roll)
def roll_array(array: Array, shift: int) -> Array:
    return np.array([array.flat[(index - shift) % array.size] for index in range(array.size)], array.dtype).reshape(
        array.shape
    )


@replaces(np.flatnonzero)
def find_nonzero(array: Array) -> Array:
    return np.array([index for index, element in enumerate(array.flat) if element], np.int64)


@replaces(np.count_nonzero)
def count_nonzero(array: Array) -> int:
    return np.int64(len(find_nonzero(array)))


class ArrayMethods:
    copy, fill, reshape = copy_array, fill_array, reshape_array

    def astype(self, dtype: type) -> Array:
        return copy_array(self, dtype)

    @replaces(np.ravel)
    def ravel(self) -> Array:
        return self.reshape(-1)

    def flatten(self) -> Array:
        return self.copy().reshape(-1)

    @replaces(np.any)
    def any(self) -> bool:
        return np.bool(any(self.flat))

    @replaces(np.all)
    def all(self) -> bool:
        return np.bool(all(self.flat))

    @replaces(np.sum)
    def sum(self) -> float:
        """From 8 elements up NumPy adds pairwise, which equals a plain loop only for integers."""
        total = cast_number(0, get_sum_dtype(self))
        for element in self.flat:
            assert self.size < 8 or element == int(element)
            total += element
        return total

    @replaces(np.max)
    def max(self) -> float:
        return self.flat[self.argmax()]

    @replaces(np.min)
    def min(self) -> float:
        return self.flat[self.argmin()]

    @replaces(np.argmax)
    def argmax(self) -> int:
        assert all(element == element for element in self.flat)
        return np.int64(get_index(self.flat, max(self.flat)))

    @replaces(np.argmin)
    def argmin(self) -> int:
        assert all(element == element for element in self.flat)
        return np.int64(get_index(self.flat, min(self.flat)))
