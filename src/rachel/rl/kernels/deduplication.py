"""Evaluating a network once for each distinct observation of a batch. Outputs and gradients are unchanged."""

from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, kernel
from rachel.core.jit.intrinsics import copy
from rachel.rl.kernels.hashing import RowIndex, create_row_index, index_row
from rachel.rl.kernels.observation_encoding import Workspace, backpropagate, compute_outputs, encode_observations

_DISTINCT_INDEX, _SAMPLE_INDEX = range(2)  # rows of `Deduplicator.indices`


class Deduplicator(NamedTuple):
    """With a capacity of 0 samples it is disabled, and every sample is evaluated."""

    distinct: RowIndex  # of the last encoded batch, in order of first occurrence
    indices: Array  # (2, samples): each sample's index in `distinct`, and a copy of `sample_indices`


def create_deduplicator(observation_size: int, samples: int) -> Deduplicator:
    return Deduplicator(create_row_index(observation_size, np.float32, samples), np.zeros((2, samples), np.int64))


@kernel
def encode_distinct(deduplicator: Deduplicator, workspace: Workspace, observations: Array, count: int) -> None:
    """Write the network inputs for the distinct rows of observations[sample_indices[:count]]."""
    distinct, indices, sample_indices = deduplicator.distinct, deduplicator.indices, workspace.sample_indices
    deduplicated_count = count if indices.size else 0
    distinct.size[0] = count - deduplicated_count
    for bucket in range(distinct.buckets.size):
        distinct.buckets[bucket] = -1
    for i in range(deduplicated_count):
        index = index_row(distinct, observations[sample_indices[i]], True)
        indices[_DISTINCT_INDEX, i], indices[_SAMPLE_INDEX, i] = index, sample_indices[i]
        sample_indices[index] = sample_indices[i]  # index <= i, so no unread entry is overwritten
    encode_observations(workspace, observations, distinct.size[0])
    for i in range(deduplicated_count):
        sample_indices[i] = indices[_SAMPLE_INDEX, i]


@kernel
def compute_sample_outputs(deduplicator: Deduplicator, workspace: Workspace, weights: Array, count: int) -> None:
    """Write `outputs[:count]`, one row for each sample that `encode_distinct` last received."""
    distinct_count = deduplicator.distinct.size[0]
    compute_outputs(workspace, weights, distinct_count)
    for i in range(count - 1 if distinct_count < count else 0, 0, -1):  # descending, so that sources are intact
        copy(workspace.outputs[deduplicator.indices[_DISTINCT_INDEX, i]], workspace.outputs[i])


@kernel
def backpropagate_samples(
    deduplicator: Deduplicator, workspace: Workspace, weights: Array, weight_gradient: Array, count: int
) -> None:
    """Write `weight_gradient` from `output_gradients[:count]`, which are summed in place by distinct observation."""
    gradients, distinct_count, seen_count = workspace.output_gradients, deduplicator.distinct.size[0], 0
    for i in range(count if distinct_count < count else 0):
        index = deduplicator.indices[_DISTINCT_INDEX, i]
        for j in range(gradients.shape[1]):
            gradients[index, j] = gradients[i, j] if index == seen_count else gradients[index, j] + gradients[i, j]
        seen_count = max(seen_count, index + 1)
    backpropagate(workspace, weights, weight_gradient, distinct_count)
