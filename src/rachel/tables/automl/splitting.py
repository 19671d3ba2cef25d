"""Assignment of rows to training, validation and test sets. A unit is a set of rows that is never divided."""

import heapq
import math
from typing import NamedTuple

import numpy as np
import polars as pl

from rachel.tables.automl.arrays import Array

RANDOM, GROUP, TIME = "random", "group", "time"
_FOLD_COUNT = 5
_MIN_HOLDOUT_UNITS = 1500  # with fewer, one holdout set is too noisy
_MAX_CROSS_VALIDATION_ROWS = 5000
_MAX_DISCRETE_VALUES = 12
_MIN_TARGET_COLLISION_PROBABILITY = 0.02  # from which equal rows need not be copies
_TIME_BLOCK_COUNT = 20


class Split(NamedTuple):
    kind: str
    development: Array  # the rows of all folds
    test: Array  # equal to `development` under cross-validation
    folds: list[tuple[Array, Array]]  # training rows and validation rows
    clusters: Array  # for each row, the block of dependent rows that a bootstrap resamples
    is_cross_validated: bool = False
    repeat_rate: float = 0.0  # the probability that a new row equals a training row


def split_units(kind: str, units: Array, classes: Array | None, seed: int) -> Split:
    """Hold out a fifth of the rows at random, or cross-validate a small table. `classes` are stratified."""
    rng, rows = np.random.default_rng(seed), np.arange(len(units))
    is_small = len(np.unique(units)) < _MIN_HOLDOUT_UNITS and len(units) <= _MAX_CROSS_VALIDATION_ROWS
    fold_indices = assign_folds(units, classes, _FOLD_COUNT, rng)
    if is_small:
        folds = [(rows[fold_indices != fold], rows[fold_indices == fold]) for fold in np.unique(fold_indices)]
        return Split(kind, rows, rows, folds, units, is_cross_validated=True)
    is_test = _select_holdout(fold_indices)
    development = rows[~is_test]
    fold_indices = assign_folds(units[development], None if classes is None else classes[development], _FOLD_COUNT, rng)
    is_validation = _select_holdout(fold_indices)
    return Split(kind, development, rows[is_test], [(development[~is_validation], development[is_validation])], units)


def _select_holdout(fold_indices: Array) -> Array:
    """Return the mask of the fold whose size is closest to a fifth of the rows."""
    folds, sizes = np.unique(fold_indices, return_counts=True)
    return fold_indices == folds[np.abs(sizes - len(fold_indices) / _FOLD_COUNT).argmin()]


def assign_folds(units: Array, classes: Array | None, fold_count: int, rng: np.random.Generator) -> Array:
    """Return each row's fold. Each unit goes to the fold with the fewest rows: large units first, then by class."""
    _, first_rows, codes, sizes = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    strata = np.zeros(len(sizes)) if classes is None else classes[first_rows]
    large_sizes = np.where(sizes > max(len(units) / 100, 2 * np.median(sizes)), sizes, 0)
    order = np.lexsort((rng.permutation(len(sizes)), strata, -large_sizes))
    heap, assigned = [(0, fold) for fold in range(fold_count)], []
    for size in sizes[order].tolist():
        row_count, fold = heap[0]
        heapq.heapreplace(heap, (row_count + size, fold))
        assigned.append(fold)
    unit_folds = np.empty(len(sizes), int)
    unit_folds[order] = rng.permutation(fold_count)[assigned]
    return unit_folds[codes]


def estimate_repeat_rate(units: Array) -> float:
    """Return the fraction of rows that have a copy (the Good-Turing estimate), or 0 if they are the majority.

    In that case the table was concatenated with itself, which says nothing about new rows.
    """
    rate = float((np.bincount(units)[units] > 1).mean())
    return rate if rate < 0.5 else 0.0


def split_by_time(ranks: Array) -> Split:
    """Test on the latest fifth of the rows, and validate on rows later than the training rows.

    `ranks` numbers the distinct times from 0, and needs at least three of them.
    """
    cumulative_counts = np.cumsum(np.bincount(ranks))

    def find_boundary(fraction: float, end: int, lowest: int = 1) -> int:
        """Return the rank in [lowest, end) before which `fraction` of the rows with rank < `end` lie."""
        distances = np.abs(cumulative_counts[lowest - 1 : end - 1] - fraction * cumulative_counts[end - 1])
        return lowest + int(distances.argmin())

    test_start = find_boundary(0.8, len(cumulative_counts), lowest=2)
    fractions = (0.8, 0.6, 0.4) if 40 <= len(ranks) <= _MAX_CROSS_VALIDATION_ROWS else (0.8,)
    starts = sorted({find_boundary(fraction, test_start) for fraction in fractions}, reverse=True)
    folds = [
        (np.flatnonzero(ranks < start), np.flatnonzero((ranks >= start) & (ranks < end)))
        for start, end in zip(starts, [test_start, *starts], strict=False)
    ]
    positions = np.argsort(np.argsort(ranks, kind="stable"))
    blocks = positions * (_FOLD_COUNT * _TIME_BLOCK_COUNT) // len(ranks)
    return Split(TIME, np.flatnonzero(ranks < test_start), np.flatnonzero(ranks >= test_start), folds, blocks)


def find_duplicate_units(inputs: pl.DataFrame, y: Array) -> tuple[Array, int]:
    """Return a unit for each row that keeps copies together, and the number of rows that repeat an earlier one.

    Rows that repeat by chance, as new rows will, get separate units. If the target has few values, rows with equal
    inputs share a unit: otherwise training would keep only those of a test row's matches that have another target.
    """
    input_codes, separate = factorize_rows(inputs), np.arange(len(y))
    units = factorize_rows(pl.DataFrame({"inputs": input_codes, "target": y}))
    duplicate_count = len(y) - int(units.max()) - 1
    target_counts = np.unique(y, return_counts=True)[1]
    if not duplicate_count or _must_repeat(inputs, len(target_counts)):
        return separate, duplicate_count
    if ((target_counts / len(y)) ** 2).sum() >= _MIN_TARGET_COLLISION_PROBABILITY:
        distinct_targets = np.bincount(input_codes[np.unique(units, return_index=True)[1]])
        if (distinct_targets[input_codes] > 1).mean() > 0.5:  # copies never disagree
            return separate, duplicate_count
        if len(distinct_targets) >= _FOLD_COUNT:
            units = input_codes
    # A block far larger than the others is a frequent combination of values, such as all defaults.
    sizes = np.bincount(units)
    is_frequent = sizes[units] > max(len(y) / 100, 10 * np.median(sizes))
    return np.where(is_frequent, len(y) + separate, units), duplicate_count


def _must_repeat(inputs: pl.DataFrame, target_value_count: int) -> bool:
    """Return whether all columns are discrete, and there are more rows than combinations of their values."""
    number_counts = [target_value_count, *(column.n_unique() for column in inputs if column.dtype != pl.String)]
    label_counts = [column.n_unique() for column in inputs if column.dtype == pl.String]
    # Many labels may be names, in a table that was concatenated with itself.
    factor = 5 if max(label_counts, default=0) > _MAX_DISCRETE_VALUES else 1
    combination_count = math.prod(number_counts + label_counts)
    return max(number_counts) <= _MAX_DISCRETE_VALUES and factor * combination_count <= inputs.height


def factorize_rows(values: pl.DataFrame) -> Array:
    """Return the same integer for equal rows, numbered in order of first appearance."""
    keys = [pl.nth(index + 1) for index in range(values.width)]
    first_rows = values.with_row_index("\0index").select(pl.nth(0).first().over(keys))
    return np.unique(first_rows.to_series().to_numpy(), return_inverse=True)[1]
