"""Compiled evaluation of decision trees. `BoostedTrees` describes the arrays."""

import numpy as np

from rachel.core.jit import Array, strict_fp_kernel
from rachel.core.jit.threads import map_on_threads

_BLOCK_ROWS = 512
_MIN_THREADED_WORK = 10_000_000  # rows × nodes


@strict_fp_kernel
def add_leaf_values(
    columns: Array, features: Array, values: Array, children: Array, trees: Array, nodes: Array, sums: Array
) -> None:
    """sums[output, row] += values[leaf(tree, row)] for each tree.

    `columns` is (features, rows), `sums` (outputs, rows), and `nodes` (rows,) a workspace. A parent precedes its
    children, so one pass over a tree's splits moves every row to its leaf, in loops that vectorize.
    """
    for tree in range(len(trees)):
        root, end = trees[tree, 0], trees[tree + 1, 0] if tree + 1 < len(trees) else np.uint32(len(values))
        for row in range(len(nodes)):
            nodes[row] = root
        for node in range(root, end):
            parent = np.uint32(node)
            left, right = np.uint32(children[node, 0] - parent), np.uint32(children[node, 1] - parent)
            if left:  # a leaf is its own child
                column, threshold = columns[features[node]], values[node]
                for row in range(len(nodes)):  # an assignment would become a masked store, which is slow on AMD
                    nodes[row] += np.uint32(nodes[row] == parent) * (right if column[row] > threshold else left)
        output = sums[trees[tree, 1]]
        for row in range(len(nodes)):
            output[row] += values[nodes[row]]


def sum_leaf_values(
    X: Array, features: Array, values: Array, children: Array, trees: Array, output_count: int
) -> Array:
    """Return the sums of the trees' leaf values, (rows, output_count)."""
    sums = np.empty((len(X), output_count))

    def process_block(start: int) -> None:
        columns = np.array(X[start : start + _BLOCK_ROWS].T, np.float64, order="C")
        nodes, block_sums = np.empty(columns.shape[1], np.uint32), np.zeros((output_count, columns.shape[1]))
        add_leaf_values(columns, features, values, children, trees, nodes, block_sums)
        sums[start : start + _BLOCK_ROWS] = block_sums.T

    starts = range(0, len(X), _BLOCK_ROWS)
    if len(starts) > 1 and len(X) * len(values) >= _MIN_THREADED_WORK:
        map_on_threads(process_block, starts)
    else:
        for start in starts:
            process_block(start)
    return sums
