"""An open-addressing hash table that maps rows of numbers to consecutive indices, in insertion order."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import bits, prefetch_row
from rachel.core.random import mix_bits

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PREFETCH_DISTANCE = 8  # rows


class RowIndex(NamedTuple):
    keys: Array  # (capacity, row_size): row i is the key with index i
    buckets: Array  # a key's index, or -1. The length is a power of two, and at least twice the capacity
    size: Array  # (1,): the number of keys


def create_row_index(row_size: int, dtype: DTypeLike, capacity: int, keys: Array | None = None) -> RowIndex:
    """Return an index of `capacity` rows that holds the distinct rows of `keys`."""
    buckets = np.full(1 << (2 * max(capacity, 1) - 1).bit_length(), -1, np.int32)
    index = RowIndex(np.zeros((capacity, row_size), dtype), buckets, np.zeros(1, np.int64))
    if keys is not None:
        index_rows(index, np.ascontiguousarray(keys), np.empty(len(keys), np.int32), True)
    return index


def ensure_capacity(index: RowIndex, extra_rows: int) -> RowIndex:
    """Return `index`, or a larger copy if `extra_rows` more keys would not fit."""
    count, (capacity, row_size) = int(index.size[0]), index.keys.shape
    if count + extra_rows <= capacity:
        return index
    return create_row_index(row_size, index.keys.dtype, max(2 * capacity, count + extra_rows), index.keys[:count])


@inline_kernel
def _find_first_bucket(index: RowIndex, key: Array) -> int:
    key_hash = np.uint64(0)
    for i in range(key.size):
        key_hash = (key_hash ^ np.uint64(bits(key[i]))) * _MULTIPLIER
        key_hash ^= key_hash >> np.uint64(29)
    return np.int64(mix_bits(key_hash) & np.uint64(index.buckets.size - 1))  # type: ignore[arg-type, return-value]


@inline_kernel
def _probe_buckets(index: RowIndex, key: Array, bucket: int, insert: bool) -> int:
    mask = index.buckets.size - 1
    while index.buckets[bucket] >= 0:
        stored, is_equal = index.keys[index.buckets[bucket]], True
        for i in range(key.size):
            is_equal &= stored[i] == key[i]
        if is_equal:
            return index.buckets[bucket]
        bucket = (bucket + 1) & mask
    row = index.size[0]
    if not insert or row == len(index.keys):
        return -1
    for i in range(key.size):
        index.keys[row, i] = key[i]
    index.buckets[bucket] = row
    index.size[0] += 1
    return row


@inline_kernel
def index_row(index: RowIndex, key: Array, insert: bool) -> int:
    """Return the index of `key`. A new key is inserted if `insert` is set and capacity remains; otherwise -1."""
    return _probe_buckets(index, key, _find_first_bucket(index, key), insert)


@kernel
def index_rows(index: RowIndex, keys: Array, indices: Array, insert: bool) -> None:
    """indices[i] = index_row(keys[i]), for `keys` of shape (count, row_size). It prefetches buckets and keys."""
    for row in range(len(keys)):
        indices[row] = _find_first_bucket(index, keys[row])
    for row in range(len(keys)):
        if row + 2 * _PREFETCH_DISTANCE < len(keys):
            prefetch_row(index.buckets[indices[row + 2 * _PREFETCH_DISTANCE] :][:1])
            prefetch_row(index.keys[max(index.buckets[indices[row + _PREFETCH_DISTANCE]], 0)])
        indices[row] = _probe_buckets(index, keys[row], np.int64(indices[row]), insert)  # type: ignore[arg-type]
