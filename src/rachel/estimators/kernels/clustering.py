"""Kernels of k-means. `data` is (rows, features), and `sums` is (clusters, features + 1): Σ w x, then Σ w."""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.blas import multiply
from rachel.core.jit.intrinsics import cast_like, copy, prefetch_row
from rachel.core.jit.numba_compat import cgutils
from rachel.core.jit.tiles import emit_broadcast, transpose

RANKED_ROWS = 16  # rows in one vector. A block's capacity is a multiple of this
_PREFETCH_DISTANCE, _MIN_PREFETCHED_FEATURES = 8, 16  # the distance is in rows


class Centers(NamedTuple):
    exact: Array  # float64 (clusters, features)
    columns: Array  # exact.T, padded with zero columns and flattened, in the data's dtype
    half_squared_norms: Array  # in the data's dtype
    rounding_tolerance: float  # a score's rounding error is at most this times (the row's norm + max_norm)
    max_norm: float
    margin_losses: Array  # (clusters,): how far each center has moved, plus the farthest that any has


@kernel
def _compute_squared_distance(values: Array, center: Array) -> float:
    total = 0.0
    for j in range(values.size):
        total += (values[j] - center[j]) * (values[j] - center[j])
    return total


@kernel
def compute_assigned_distances(data: Array, centers: Array, labels: Array, distances: Array) -> None:
    """distances[row] = |data[row] - centers[labels[row]]|²"""
    for row in range(len(data)):
        distances[row] = _compute_squared_distance(data[row], centers[labels[row]])


@kernel
def compute_candidate_distances(
    data: Array, candidates: Array, nearest: Array, first: int, end: int, distances: Array
) -> None:
    """distances[c, row] = min(nearest[row], |data[row] - candidates[c]|²), for rows `first` to `end`."""
    for row in range(first, end):
        values = data[row]
        for c in range(len(candidates)):
            total, candidate = cast_like(values, 0), candidates[c]
            for j in range(values.size):
                total += (values[j] - candidate[j]) * (values[j] - candidate[j])
            distances[c, row] = min(nearest[row], total)


@intrinsic
def _rank_scores(typing: Any, scratch: Any, half_squared_norms: Any, first_row: Any) -> Any:
    """For RANKED_ROWS columns of `scratch`, rank the scores scratch[3 + c] - half_squared_norms[c].

    scratch[:3] receives the best score, its c, and the second-best score.
    A Numba loop would not keep them in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table, norms = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(2))
        vector, stride = (
            ir.VectorType(context.get_value_type(scratch.dtype), RANKED_ROWS),
            builder.extract_value(table.shape, 1),
        )

        def get_address(row: Any) -> Any:
            address = builder.gep(table.data, [builder.add(builder.mul(row, stride), arguments[2])])
            return builder.bitcast(address, vector.as_pointer())

        initial_values = -math.inf, 0.0, -math.inf
        ranking = [cgutils.alloca_once_value(builder, vector([value] * RANKED_ROWS)) for value in initial_values]
        with cgutils.for_range(builder, norms.nitems) as loop:
            best, best_cluster, second = map(builder.load, ranking)
            norm = emit_broadcast(builder, builder.load(builder.gep(norms.data, [loop.index])), RANKED_ROWS)
            cluster = emit_broadcast(builder, builder.sitofp(loop.index, vector.element), RANKED_ROWS)
            score = builder.fsub(builder.load(get_address(builder.add(loop.index, stride.type(3))), align=1), norm)
            is_better = builder.fcmp_ordered(">", score, best)
            lower = builder.select(is_better, best, score)
            builder.store(builder.select(is_better, score, best), ranking[0])
            builder.store(builder.select(is_better, cluster, best_cluster), ranking[1])
            builder.store(builder.select(builder.fcmp_ordered(">", lower, second), lower, second), ranking[2])
        for row, values in enumerate(ranking):
            builder.store(builder.load(values), get_address(stride.type(row)), align=1)

    return types.void(scratch, half_squared_norms, types.intp), generate


class Block(NamedTuple):
    """Scratch arrays for one block of rows."""

    row_indices: Array  # (capacity,)
    rows: Array  # (capacity · features,)
    products: Array  # (capacity · padded clusters,)
    scores: Array  # (3 + clusters, capacity): the ranking, and then the products transposed
    transposed_products: Array  # scores[3:], flattened


@kernel
def _select_rows(margins: Array, start: int, row_indices: Array) -> tuple[int, int]:
    """Write the next rows from `start` on whose margin is not positive. Return their count and the end of the scan.

    Where most rows qualify, take them all, so that they need not be copied.
    """
    count, end = 0, start
    while end < len(margins) and count < len(row_indices):
        row_indices[count] = end
        count, end = count + (not margins[np.uint64(end)] > 0), end + 1
    if 2 * count < end - start:
        return count, end
    count = min(len(row_indices), len(margins) - start)
    for i in range(count):
        row_indices[i] = start + i
    return count, start + count


@kernel
def assign_labels(
    data: Array,
    flat: Array,
    weights: Array,
    centers: Centers,
    block: Block,
    labels: Array,
    squared_norms: Array,
    margins: Array,
    sums: Array,
) -> int:
    """Set `labels` to the nearest centers, and update `margins` and `sums` unless they are empty.

    Return the count of changed labels, or -1 if a distance is not finite. The nearest center maximizes
    x · c - |c|² / 2. Near ties are resolved by float64 distances. A label of -1 means unassigned, and `flat` is `data`
    flattened. A row's margin is at most its distance to the second-nearest center minus that to the nearest. While it
    is positive, the row is skipped (Hamerly 2010).
    """
    (clusters, features), scores, changed_count, end = centers.exact.shape, block.scores, 0, 0
    best, best_cluster, second, stride = scores[0], scores[1], scores[2], centers.columns.size // features
    for i in range(margins.size):
        margins[i] -= centers.margin_losses[np.uint64(max(labels[i], 0))]
    while end < len(data):
        start, count, squares = end, min(scores.shape[1], len(data) - end), cast_like(flat, 0)
        count, end = _select_rows(margins, start, block.row_indices) if margins.size else (count, start + count)
        if count == 0:
            break
        is_contiguous = count == end - start
        rows = flat[start * features : end * features] if is_contiguous else block.rows[: count * features]
        for i in range(0 if is_contiguous else count):
            prefetch_row(data[block.row_indices[min(i + _PREFETCH_DISTANCE, count - 1)]])
            copy(data[block.row_indices[i]], block.rows[i * features :])
        multiply(
            (False, False),
            (count, stride, features),
            rows,
            features,
            centers.columns,
            stride,
            0.0,
            block.products,
            stride,
        )
        for i in range(rows.size):
            squares += rows[i] * rows[i]
        # The block's norm bounds each row's. If it is not finite, every row counts as a near tie.
        tolerance = centers.rounding_tolerance * (math.sqrt(squares) + centers.max_norm)
        transpose(count, clusters, block.products, stride, block.transposed_products, scores.shape[1])
        for first in range(0, count, RANKED_ROWS):
            _rank_scores(scores, centers.half_squared_norms, first)
        for i in range(np.uint64(count)):  # unsigned, which avoids the checks for negative indices
            row = np.uint64(start + np.int64(i) if is_contiguous else block.row_indices[i])
            if is_contiguous and features >= _MIN_PREFETCHED_FEATURES:
                prefetch_row(data[min(int(np.int64(row)) + count, len(data) - 1)])
            if margins.size:  # d₂ - d₁ ≥ (d₂² - d₁²) / 2d₂
                squared_distance = squared_norms[row] - 2 * (second[i] - tolerance)
                margins[row] = (best[i] - second[i] - tolerance) / math.sqrt(squared_distance)
            label, old_label = int(best_cluster[i]), int(labels[row])
            if not best[i] - second[i] > tolerance:
                nearest = math.inf
                for c in range(clusters):
                    if not best[i] - (scores[3 + c, i] - centers.half_squared_norms[c]) > tolerance:
                        distance = _compute_squared_distance(data[row], centers.exact[c])
                        label, nearest = (c, distance) if distance < nearest else (label, nearest)
                if nearest == math.inf:
                    return -1
            if label != old_label:
                labels[row], changed_count = label, changed_count + 1
                if sums.size:
                    _add_row(sums[label], data[row], weights[row])
                    if old_label >= 0:
                        _add_row(sums[old_label], data[row], -weights[row])
    return changed_count


@kernel
def compute_sparse_norms(indptr: Array, values: Array, norms: Array) -> None:
    for row in range(norms.size):
        total = 0.0
        for value in values[indptr[row] : indptr[row + 1]]:
            total += np.float64(value) ** 2
        norms[row] = math.sqrt(total)


@kernel
def move_sparse_rows(data: tuple[Array, Array, Array], weights: Array, old: Array, new: Array, sums: Array) -> None:
    """Update `sums` for each CSR row whose label differs between `old` and `new`."""
    indptr, columns, values = data
    for row in range(new.size):
        for label, weight in (new[row], weights[row]), (old[row], -weights[row]):
            if old[row] != new[row] and label >= 0:
                sums[label, -1] += weight
                for index in range(indptr[row], indptr[row + 1]):
                    sums[label, columns[index]] += weight * values[index]


@inline_kernel
def _add_row(totals: Array, values: Array, weight: float) -> None:
    for j in range(values.size):
        totals[j] += weight * values[j]
    totals[values.size] += weight
