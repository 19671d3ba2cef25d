"""Counting the actions and decisions of a batch of games, and hashing each game's history."""

from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, kernel
from rachel.core.random import mix_bits
from rachel.rl.kernels.step_buffers import SKIPPED, EpisodeStatistics, StepBuffers


class GameRecords(NamedTuple):
    # For each env, about the step being played
    episodes: Array  # the index of its game
    legal: Array  # (num_envs, actions)
    is_choice: Array  # whether several actions are legal
    is_counted: Array  # whether the decision counts in `offered_counts` and `chosen_counts`
    observation_hashes: Array
    observation_bits: Array  # a uint32 view of the batch's observations
    hash_weights: Array  # uint32 (observation_size,)
    # For each game
    choices: Array
    hashes: Array  # uint64
    # For each cluster of envs. Env i is in cluster i % clusters
    step_counts: Array  # (clusters, 1)
    legal_counts: Array  # (clusters, actions), as are the next two
    offered_counts: Array
    chosen_counts: Array


@kernel
def begin_step(records: GameRecords, buffers: StepBuffers, statistics: EpisodeStatistics) -> None:
    """Keep what a step overwrites. Each decision with several legal actions counts, unless the caller clears it."""
    num_envs, action_count = buffers.legal.shape
    for env_index in range(num_envs):
        legal_count, observation_hash = 0, np.uint64(0)
        if buffers.active[env_index]:
            for action in range(action_count):
                records.legal[env_index, action] = buffers.legal[env_index, action]
                legal_count += buffers.legal[env_index, action]
            for column in range(records.hash_weights.size):
                observation_hash += records.observation_bits[env_index, column] * records.hash_weights[column]
        records.episodes[env_index] = statistics.finished[env_index] * num_envs + env_index
        records.is_choice[env_index] = records.is_counted[env_index] = legal_count > 1
        records.observation_hashes[env_index] = observation_hash


@kernel
def record_step(records: GameRecords, buffers: StepBuffers) -> None:
    """Add the step that was played since `begin_step`."""
    for env_index in range(len(records.episodes)):
        episode = records.episodes[env_index]
        if buffers.outcome[env_index] >= SKIPPED or episode >= len(records.choices):
            continue
        cluster, is_counted = env_index % len(records.step_counts), records.is_counted[env_index]
        records.choices[episode] += records.is_choice[env_index]
        step_hash = records.observation_hashes[env_index] + np.uint64(buffers.actions[env_index] + 1)
        records.hashes[episode] = mix_bits(records.hashes[episode] + step_hash)
        records.step_counts[cluster, 0] += 1
        for action in range(records.legal.shape[1]):
            records.legal_counts[cluster, action] += records.legal[env_index, action]
            records.offered_counts[cluster, action] += records.legal[env_index, action] & is_counted
        records.chosen_counts[cluster, buffers.actions[env_index]] += is_counted
