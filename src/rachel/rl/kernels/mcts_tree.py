"""The arrays of a batch of search trees, and the kernels that add nodes to them.

All trees share one pool of nodes, and tree i's root is node i. A node has an edge for each legal action, and an edge
has a linked list of chance outcomes. Equal states at equal depth share a node, so a tree is an acyclic graph. Values
have one entry for each player.
"""

import math
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import copy, exp
from rachel.core.random import mix_bits, uniform

MAX_DEPTH = 128
NONE = -1  # a missing index. An outcome without a child ends the episode
TOLERANCE = 1e-9  # relative, in comparisons with `Tree.win_value`
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# Columns of `nodes` and `edges`. PROOF_LENGTH is 0 until the value is exact, and then the steps to the episode's end.
VISITS, PROOF_LENGTH = range(2)
TREE, DEPTH, PLAYER, FIRST_EDGE, END_EDGE = range(2, 7)
ACTION, KIND, PENDING_VISITS, FIRST_OUTCOME, SAMPLE_COUNT = range(2, 7)
CHILD, NEXT_OUTCOME = range(1, 3)  # columns of `outcomes`, after VISITS
UNEXPANDED, ENUMERATED, SAMPLED = range(3)  # values of KIND. A move without chance is ENUMERATED, with one outcome
# Columns of `Wave.requests`.
PATH_LENGTH, SOURCE_NODE, REQUESTED_ACTION, RESULT_KIND, RESULT_COUNT = range(5)
# Indices into `counts`, which a tree and its wave share. LEAF_COUNT is NONE until the requests are linked.
TREE_COUNT, NODE_COUNT, EDGE_COUNT, OUTCOME_COUNT, REQUEST_COUNT, LEAF_COUNT, STATUS = range(7)
OK, WIN_VALUE_EXCEEDED, NON_FINITE_REWARD = range(3)  # values of STATUS


class Tree(NamedTuple):
    gamma: float
    win_value: float  # the highest possible return, or infinity if that is unknown
    centers_rewards: bool  # whether the players' mean is subtracted from each reward
    is_greedy: bool  # whether a node's value follows its best edge, rather than the mean of its edges
    counts: Array
    rng_state: Array
    simulation_counts: Array  # (trees,)
    value_ranges: Array  # (trees, players, 2): the lowest and highest Q-value so far
    buckets: Array  # an open-addressing hash table of nodes. The length is a power of two
    keys: Array  # (nodes, key_size): equal for equal states
    nodes: Array  # (nodes, 8)
    estimates: Array  # (nodes, players): from the network or a rollout
    values: Array  # (nodes, players)
    edges: Array  # (edges, 8)
    priors: Array  # (edges,)
    q_values: Array  # (edges, players)
    outcomes: Array  # (outcomes, 3)
    outcome_weights: Array  # (outcomes,): a probability, or a count of samples
    outcome_rewards: Array  # (outcomes, players)


class Wave(NamedTuple):
    """The simulations in progress. Request i's outcomes are the rows from i · max_outcomes on."""

    max_outcomes: int  # a move with more outcomes is sampled
    counts: Array
    paths: Array  # (requests, MAX_DEPTH, 2): the node and the edge of each step
    requests: Array  # (requests, 5)
    # For each outcome
    keys: Array
    probabilities: Array
    rewards: Array
    terminated: Array
    # For each leaf, which is a new node
    leaf_nodes: Array
    leaf_outcomes: Array
    observations: Array
    legal: Array
    players: Array
    winning_actions: Array  # an action that wins at once, or NONE
    logits: Array
    values: Array


@inline_kernel
def center_values(tree: Tree, values: Array) -> None:
    mean = 0.0
    for player in range(values.size if tree.centers_rewards else 0):
        mean += values[player] / values.size
    for player in range(values.size):
        values[player] -= mean


@inline_kernel
def is_win(tree: Tree, value: float) -> bool:
    return value >= tree.win_value * (1 - TOLERANCE)


@inline_kernel
def _validate_rewards(tree: Tree, rewards: Array, terminated: bool) -> None:
    """Set STATUS if `rewards` are not finite, or disprove that `win_value` bounds the return."""
    limit = tree.win_value * (1 + TOLERANCE if terminated else TOLERANCE)
    for reward in rewards:
        if not abs(reward) < 1e30:
            tree.counts[STATUS] = NON_FINITE_REWARD
        elif reward > limit:
            tree.counts[STATUS] = max(tree.counts[STATUS], WIN_VALUE_EXCEEDED)


@inline_kernel
def _add_node(tree: Tree, wave: Wave, tree_index: int, depth: int, row: int) -> int:
    node, leaf = tree.counts[NODE_COUNT], tree.counts[LEAF_COUNT]
    tree.counts[NODE_COUNT], tree.counts[LEAF_COUNT] = node + 1, leaf + 1
    tree.nodes[node, TREE], tree.nodes[node, DEPTH] = tree_index, depth
    wave.leaf_nodes[leaf], wave.leaf_outcomes[leaf] = node, row
    return node


@kernel
def reset_trees(tree: Tree, wave: Wave, tree_count: int) -> None:
    """Discard all nodes, and make the roots the wave's leaves. The caller stores their states."""
    for i in range(tree.counts.size):
        tree.counts[i] = 0
    for bucket in range(tree.buckets.size):
        tree.buckets[bucket] = NONE
    tree.counts[TREE_COUNT] = tree_count
    for root in range(tree_count):
        _add_node(tree, wave, root, 0, root)
        tree.simulation_counts[root] = 0
        for player in range(tree.values.shape[1]):
            tree.value_ranges[root, player, 0], tree.value_ranges[root, player, 1] = math.inf, -math.inf


@inline_kernel
def _find_or_add_node(tree: Tree, wave: Wave, tree_index: int, depth: int, row: int) -> int:
    key, key_hash = wave.keys[row], np.uint64(tree_index * (MAX_DEPTH + 1) + depth)
    for i in range(key.size):
        key_hash = key_hash * _MULTIPLIER + np.uint64(key[i])
    mask = tree.buckets.size - 1
    bucket = np.int64(mix_bits(key_hash) & np.uint64(mask))  # type: ignore[arg-type]
    while tree.buckets[bucket] != NONE:
        node = tree.buckets[bucket]
        if tree.nodes[node, TREE] == tree_index and tree.nodes[node, DEPTH] == depth:
            stored, is_equal = tree.keys[node], True
            for i in range(key.size):
                is_equal &= stored[i] == key[i]
            if is_equal:
                return node
        bucket = (bucket + 1) & mask
    tree.buckets[bucket] = _add_node(tree, wave, tree_index, depth, row)
    copy(key, tree.keys[tree.buckets[bucket]])
    return tree.buckets[bucket]


@inline_kernel
def _add_outcome(tree: Tree, edge: int, child: int, weight: float, rewards: Array) -> None:
    """Outcomes with one child are merged, and their rewards averaged."""
    outcome = tree.edges[edge, FIRST_OUTCOME]
    while outcome != NONE and tree.outcomes[outcome, CHILD] != child:
        outcome = tree.outcomes[outcome, NEXT_OUTCOME]
    if outcome == NONE:
        outcome = tree.counts[OUTCOME_COUNT]
        tree.counts[OUTCOME_COUNT] += 1
        tree.outcomes[outcome, VISITS], tree.outcomes[outcome, CHILD] = 0, child
        tree.outcomes[outcome, NEXT_OUTCOME], tree.edges[edge, FIRST_OUTCOME] = tree.edges[edge, FIRST_OUTCOME], outcome
        tree.outcome_weights[outcome] = weight
        copy(rewards, tree.outcome_rewards[outcome])
    elif weight > 0:
        tree.outcome_weights[outcome] += weight
        means = tree.outcome_rewards[outcome]
        for player in range(rewards.size):
            means[player] += (rewards[player] - means[player]) * weight / tree.outcome_weights[outcome]


@kernel
def link_outcomes(tree: Tree, wave: Wave) -> None:
    """Attach each request's outcomes to its edge. States that are new to the tree become the wave's leaves."""
    tree.counts[LEAF_COUNT] = 0
    for index in range(tree.counts[REQUEST_COUNT]):
        request = wave.requests[index]
        if request[SOURCE_NODE] == NONE:
            continue
        depth, tree_index = request[PATH_LENGTH], tree.nodes[request[SOURCE_NODE], TREE]
        edge = wave.paths[index, depth - 1, 1]
        if tree.edges[edge, KIND] == UNEXPANDED:
            tree.edges[edge, KIND] = request[RESULT_KIND]
        for row in range(index * wave.max_outcomes, index * wave.max_outcomes + request[RESULT_COUNT]):
            center_values(tree, wave.rewards[row])
            _validate_rewards(tree, wave.rewards[row], wave.terminated[row])
            child = NONE if wave.terminated[row] else _find_or_add_node(tree, wave, tree_index, depth, row)
            _add_outcome(tree, edge, child, wave.probabilities[row], wave.rewards[row])


@inline_kernel
def initialize_leaves(tree: Tree, wave: Wave) -> None:
    """Give each leaf its value, and an edge for each legal action with the prior softmax(logits)."""
    for leaf in range(tree.counts[LEAF_COUNT]):
        node, winning_action = wave.leaf_nodes[leaf], wave.winning_actions[leaf]
        legal, logits, values = wave.legal[leaf], wave.logits[leaf], wave.values[leaf]
        center_values(tree, values)
        _validate_rewards(tree, values, True)
        copy(values, tree.estimates[node])
        copy(values, tree.values[node])
        # A root is never proven, because its other actions may show that `win_value` is too low.
        is_proven = winning_action != NONE and tree.nodes[node, DEPTH] > 0
        first = end = tree.counts[EDGE_COUNT]
        max_logit, total = -math.inf, 0.0
        for action in range(0 if is_proven else legal.size):
            if legal[action]:
                for column in range(tree.edges.shape[1]):
                    tree.edges[end, column] = 0
                tree.edges[end, ACTION], tree.edges[end, FIRST_OUTCOME] = action, NONE
                logit = logits[action] if winning_action == NONE else 20.0 if action == winning_action else 0.0
                tree.priors[end] = logit + 1e-4 * uniform(tree.rng_state)  # the noise breaks ties
                max_logit, end = max(max_logit, tree.priors[end]), end + 1
        for edge in range(first, end):
            tree.priors[edge] = exp(np.float32(tree.priors[edge] - max_logit))
            total += tree.priors[edge]
        for edge in range(first, end):
            tree.priors[edge] /= total
        tree.nodes[node, VISITS], tree.nodes[node, PROOF_LENGTH] = 1, 1 if is_proven else 0
        tree.nodes[node, PLAYER], tree.nodes[node, FIRST_EDGE] = wave.players[leaf], first
        tree.nodes[node, END_EDGE] = tree.counts[EDGE_COUNT] = end
