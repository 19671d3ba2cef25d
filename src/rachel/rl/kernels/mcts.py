"""Selection and backup for Monte Carlo tree search.

Selection is PUCT (Silver and others 2017) over the edges that are not proven. In self-play the root uses sequential
halving with Gumbel noise instead (Danihelka and others 2022). A backup recomputes each value on the path from its
children, so a node may have several parents, and a proof replaces the estimates below it.
"""

import math
from typing import NamedTuple

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import copy
from rachel.core.random import uniform
from rachel.rl.kernels.mcts_tree import (
    ACTION,
    CHILD,
    END_EDGE,
    ENUMERATED,
    FIRST_EDGE,
    FIRST_OUTCOME,
    KIND,
    LEAF_COUNT,
    MAX_DEPTH,
    NEXT_OUTCOME,
    NONE,
    OK,
    PATH_LENGTH,
    PENDING_VISITS,
    PLAYER,
    PROOF_LENGTH,
    REQUEST_COUNT,
    REQUESTED_ACTION,
    RESULT_KIND,
    SAMPLE_COUNT,
    SAMPLED,
    SOURCE_NODE,
    STATUS,
    TREE_COUNT,
    UNEXPANDED,
    VISITS,
    Tree,
    Wave,
    initialize_leaves,
    is_win,
)

_VISIT_OFFSET = 50  # c_visit in Gumbel search's σ(q) = (c_visit + max visits) · c_scale · q
_GREEDY_VISIT_RATIO = 16  # a greedy search plays no action with under 1/16 of the most visits
_CONFIRMATION_DIVISOR = 16  # a search that proves a win stops after 1/16 of its simulations
_MIN_SPREAD = 1e-3  # a fraction of the value range
_SIMULATIONS_PER_PARALLEL_PATH = 12  # a tree gets one path in each wave for this many finished simulations
_VIRTUAL_LOSS = 0.3  # of each pending visit, as a fraction of the value range


class SelectionRule(NamedTuple):
    """`exploration` and `first_play_penalty` are fractions of the value range."""

    num_simulations: int
    max_parallel_paths: int  # in one tree
    exploration: float
    first_play_penalty: float  # an unvisited edge's Q-value is its node's value minus this
    q_scale: float  # c_scale
    halving_schedule: Array  # (considered actions + 1, num_simulations): the visits of the root edge to select
    gumbel_logits: Array  # (trees, actions), by position among the root's edges. Both are empty for PUCT


class SearchResults(NamedTuple):
    actions: Array  # (trees,)
    policies: Array  # (trees, actions): softmax(logits + σ(completed Q-values))
    values: Array  # (trees, players): the Q-values' mean under that policy
    action_values: Array  # (trees, players): the Q-values of the selected action
    estimates: Array  # (trees, players): the root's value before the search
    is_expectation: Array  # (trees,): whether `action_values` is mainly a mean of estimates over enumerated outcomes


@inline_kernel
def _get_value_range(tree: Tree, root: int, player: int) -> float:
    if tree.win_value < math.inf:
        return 2 * tree.win_value
    spread = tree.value_ranges[root, player, 1] - tree.value_ranges[root, player, 0]
    return spread if spread > 0 else 1.0


@inline_kernel
def _select_puct_edge(tree: Tree, rule: SelectionRule, root: int, node: int) -> int:
    """argmax Q + exploration · prior · √N / (1 + n), or NONE if every edge is proven or is being expanded."""
    player, edges = tree.nodes[node, PLAYER], tree.edges
    value_range = _get_value_range(tree, root, player)
    bonus = rule.exploration * value_range * math.sqrt(tree.nodes[node, VISITS])
    first_play_value = tree.values[node, player] - rule.first_play_penalty * value_range
    best, max_score = NONE, -math.inf
    for edge in range(tree.nodes[node, FIRST_EDGE], tree.nodes[node, END_EDGE]):
        pending, is_expanded = edges[edge, PENDING_VISITS], edges[edge, KIND] != UNEXPANDED
        score = tree.q_values[edge, player] if is_expanded else first_play_value
        score += (bonus * tree.priors[edge] - _VIRTUAL_LOSS * value_range * pending) / (
            1 + edges[edge, VISITS] + pending
        )
        is_better = (score > max_score) & (edges[edge, PROOF_LENGTH] == 0) & (is_expanded | (pending == 0))
        best, max_score = (edge, score) if is_better else (best, max_score)
    return best


@inline_kernel
def _get_max_visits(tree: Tree, root: int) -> int:
    max_visits = 0
    for edge in range(tree.nodes[root, FIRST_EDGE], tree.nodes[root, END_EDGE]):
        max_visits = max(max_visits, tree.edges[edge, VISITS])
    return max_visits


@inline_kernel
def _get_completed_q(tree: Tree, root: int, edge: int, player: int) -> float:
    return tree.q_values[edge, player] if tree.edges[edge, VISITS] else tree.values[root, player]


@inline_kernel
def _get_q_weight(tree: Tree, rule: SelectionRule, root: int) -> float:
    """σ(q) / q. It divides q by the geometric mean of the value range and of the spread of the root's Q-values."""
    player, low, high = tree.nodes[root, PLAYER], math.inf, -math.inf
    for edge in range(tree.nodes[root, FIRST_EDGE], tree.nodes[root, END_EDGE]):
        value = _get_completed_q(tree, root, edge, player)
        low, high = min(low, value), max(high, value)
    value_range = _get_value_range(tree, root, player)
    spread = max(high - low, _MIN_SPREAD * value_range)
    return (_VISIT_OFFSET + _get_max_visits(tree, root)) * rule.q_scale / math.sqrt(value_range * spread)


@inline_kernel
def _select_gumbel_edge(tree: Tree, rule: SelectionRule, root: int, visits: int) -> int:
    """argmax gumbel + logit + σ(q), among the root's edges that have `visits` visits."""
    first, player, q_weight = tree.nodes[root, FIRST_EDGE], tree.nodes[root, PLAYER], _get_q_weight(tree, rule, root)
    best, max_score = first, -math.inf
    for edge in range(first, tree.nodes[root, END_EDGE]):
        score = rule.gumbel_logits[root, edge - first] + q_weight * _get_completed_q(tree, root, edge, player)
        if tree.edges[edge, VISITS] == visits and score > max_score:
            best, max_score = edge, score
    return best


@inline_kernel
def _select_halving_edge(tree: Tree, rule: SelectionRule, root: int) -> int:
    first, end, simulation = tree.nodes[root, FIRST_EDGE], tree.nodes[root, END_EDGE], tree.simulation_counts[root]
    for edge in range(first, end if simulation == 0 else first):
        noise = -math.log(-math.log(max(uniform(tree.rng_state), 1e-300)))
        rule.gumbel_logits[root, edge - first] = math.log(tree.priors[edge]) + noise
    considered_count = min(end - first, len(rule.halving_schedule) - 1)
    return _select_gumbel_edge(tree, rule, root, rule.halving_schedule[considered_count, simulation])


@inline_kernel
def _select_child(tree: Tree, edge: int) -> int:
    """Return the unproven child whose visits lag its weight the most, or NONE. This stratifies the chance."""
    outcome, best, max_score = tree.edges[edge, FIRST_OUTCOME], NONE, -1.0
    if tree.outcomes[outcome, NEXT_OUTCOME] == NONE and tree.edges[edge, KIND] == ENUMERATED:
        child = tree.outcomes[outcome, CHILD]
        return NONE if child == NONE or tree.nodes[child, PROOF_LENGTH] else child
    while outcome != NONE:
        child = tree.outcomes[outcome, CHILD]
        score = tree.outcome_weights[outcome] / (0.5 + tree.outcomes[outcome, VISITS])
        if child != NONE and tree.nodes[child, PROOF_LENGTH] == 0 and score > max_score:
            best, max_score = outcome, score
        outcome = tree.outcomes[outcome, NEXT_OUTCOME]
    if best == NONE:
        return NONE
    tree.outcomes[best, VISITS] += 1
    return tree.outcomes[best, CHILD]


@inline_kernel
def _select_path(tree: Tree, rule: SelectionRule, root: int, path: Array, request: Array) -> bool:
    """Descend from `root`, and fill `request`. Return False if the path ends at a node without a selectable edge."""
    node, length, edge = root, 0, 0
    request[SOURCE_NODE] = NONE
    while node != NONE and length < MAX_DEPTH:
        if length == 0 and rule.gumbel_logits.size:
            edge = _select_halving_edge(tree, rule, root)
        else:
            edge = _select_puct_edge(tree, rule, root, node)
        if edge == NONE:
            break
        path[length, 0], path[length, 1], length = node, edge, length + 1
        tree.edges[edge, PENDING_VISITS] += 1
        kind = tree.edges[edge, KIND]
        # Progressive widening: a sampled edge with n visits has about 2 n^0.75 samples.
        is_widened = kind == SAMPLED and tree.edges[edge, SAMPLE_COUNT] <= 2 * tree.edges[edge, VISITS] ** 0.75
        child = NONE if kind == UNEXPANDED or is_widened else _select_child(tree, edge)
        if child == NONE and kind != ENUMERATED:
            tree.edges[edge, SAMPLE_COUNT] += 1
            request[SOURCE_NODE], request[REQUESTED_ACTION], request[RESULT_KIND] = node, tree.edges[edge, ACTION], kind
        node = child
    request[PATH_LENGTH] = length
    return edge != NONE


@inline_kernel
def _update_edge(tree: Tree, edge: int) -> None:
    """Q = Σ weight · (reward + γ · V(child)) / Σ weight"""
    q_values, outcome = tree.q_values[edge], tree.edges[edge, FIRST_OUTCOME]
    total_weight, proof_length, is_proven = 0.0, 0, tree.edges[edge, KIND] == ENUMERATED
    for player in range(q_values.size):
        q_values[player] = 0
    while outcome != NONE:
        child, weight = tree.outcomes[outcome, CHILD], tree.outcome_weights[outcome]
        for player in range(q_values.size):
            future = 0.0 if child == NONE else tree.gamma * tree.values[child, player]
            q_values[player] += weight * (tree.outcome_rewards[outcome, player] + future)
        if child != NONE:
            is_proven &= tree.nodes[child, PROOF_LENGTH] > 0
            proof_length = max(proof_length, tree.nodes[child, PROOF_LENGTH])
        total_weight, outcome = total_weight + weight, tree.outcomes[outcome, NEXT_OUTCOME]
    for player in range(q_values.size if total_weight != 1 else 0):
        q_values[player] /= total_weight
    tree.edges[edge, PROOF_LENGTH] = proof_length + 1 if is_proven else 0


@inline_kernel
def _find_best_proven_edge(tree: Tree, node: int) -> tuple[int, bool]:
    """Return it or NONE, and whether all edges are proven. Ties go to the shortest gain and the longest loss."""
    player, best, max_value, all_proven = tree.nodes[node, PLAYER], NONE, -math.inf, True
    for edge in range(tree.nodes[node, FIRST_EDGE], tree.nodes[node, END_EDGE]):
        length, value = tree.edges[edge, PROOF_LENGTH], tree.q_values[edge, player]
        if length == 0:
            all_proven = False
        elif value > max_value or (value == max_value and (length < tree.edges[best, PROOF_LENGTH]) == (value > 0)):
            best, max_value = edge, value
    return best, all_proven


@inline_kernel
def _find_greedy_edge(tree: Tree, node: int, min_visits: int) -> int:
    """Return the unproven edge with the highest Q-value among those with `min_visits` or more, or NONE."""
    player, best, max_value = tree.nodes[node, PLAYER], NONE, -math.inf
    for edge in range(tree.nodes[node, FIRST_EDGE], tree.nodes[node, END_EDGE]):
        is_candidate = tree.edges[edge, VISITS] >= min_visits and tree.edges[edge, PROOF_LENGTH] == 0
        if is_candidate and tree.q_values[edge, player] > max_value:
            best, max_value = edge, tree.q_values[edge, player]
    return best


@inline_kernel
def _update_node(tree: Tree, node: int, is_root: bool) -> None:
    """V = (estimate + Σ n · Q) / (1 + Σ n) over the unproven edges, or the best proven Q if that is higher.

    With `is_greedy`, every visit counts for the best edge. Otherwise exploration lowers the value to the acting player.
    """
    values, has_proven_edge = tree.values[node], False
    greedy_edge = _find_greedy_edge(tree, node, 1) if tree.is_greedy else NONE
    for player in range(values.size):
        total, total_visits = tree.estimates[node, player], 1
        for edge in range(tree.nodes[node, FIRST_EDGE], tree.nodes[node, END_EDGE]):
            is_proven = tree.edges[edge, PROOF_LENGTH] > 0
            visits = 0 if is_proven else tree.edges[edge, VISITS]
            total += visits * tree.q_values[edge if greedy_edge == NONE else greedy_edge, player]
            total_visits += visits
            has_proven_edge |= is_proven
        values[player] = total / total_visits
    if has_proven_edge:
        (best, all_proven), player = _find_best_proven_edge(tree, node), tree.nodes[node, PLAYER]
        is_proven = all_proven or is_win(tree, tree.q_values[best, player])
        if is_proven or tree.q_values[best, player] > values[player]:
            copy(tree.q_values[best], values)
        if is_proven and not is_root:
            tree.nodes[node, PROOF_LENGTH] = tree.edges[best, PROOF_LENGTH]


@inline_kernel
def _back_up_path(tree: Tree, path: Array, length: int) -> None:
    ranges = tree.value_ranges[path[0, 0]]
    for step in range(length - 1, -1, -1):
        node, edge = path[step, 0], path[step, 1]
        tree.edges[edge, PENDING_VISITS] -= 1
        tree.edges[edge, VISITS] += 1
        tree.nodes[node, VISITS] += 1
        if tree.edges[edge, PENDING_VISITS]:  # the wave's last path through this edge updates it
            continue
        _update_edge(tree, edge)
        _update_node(tree, node, step == 0)
        for player in range(0 if tree.win_value < math.inf else len(ranges)):
            value = tree.q_values[edge, player]
            ranges[player, 0], ranges[player, 1] = min(ranges[player, 0], value), max(ranges[player, 1], value)


@inline_kernel
def _is_win_confirmed(tree: Tree, rule: SelectionRule, root: int) -> bool:
    """Whether a win is proven, and the root's other edges have had some simulations in which to exceed it."""
    edge_count = tree.nodes[root, END_EDGE] - tree.nodes[root, FIRST_EDGE]
    if tree.simulation_counts[root] < max(rule.num_simulations // _CONFIRMATION_DIVISOR, 2 * edge_count):
        return False
    edge = _find_best_proven_edge(tree, root)[0]
    return edge != NONE and is_win(tree, tree.q_values[edge, tree.nodes[root, PLAYER]])


@kernel
def advance_search(tree: Tree, wave: Wave, rule: SelectionRule) -> int:
    """Back up the evaluated wave, and select the next one. Return its request count, which is 0 at the end."""
    initialize_leaves(tree, wave)
    if tree.counts[STATUS] != OK:
        return 0
    for index in range(tree.counts[REQUEST_COUNT]):
        _back_up_path(tree, wave.paths[index], wave.requests[index, PATH_LENGTH])
    count = 0
    for root in range(tree.counts[TREE_COUNT]):
        finished = tree.simulation_counts[root]
        if not rule.gumbel_logits.size and _is_win_confirmed(tree, rule, root):
            continue
        path_count = min(1 + finished // _SIMULATIONS_PER_PARALLEL_PATH, rule.max_parallel_paths)
        for _ in range(min(path_count, rule.num_simulations - finished)):
            is_complete = _select_path(tree, rule, root, wave.paths[count], wave.requests[count])
            if wave.requests[count, PATH_LENGTH] == 0:
                break
            tree.simulation_counts[root] += 1
            count += 1
            if not is_complete:
                break
    tree.counts[REQUEST_COUNT], tree.counts[LEAF_COUNT] = count, NONE
    return count


@inline_kernel
def _select_final_edge(tree: Tree, rule: SelectionRule, root: int) -> int:
    """The most visited unproven edge, or the winner of sequential halving, unless a proven edge is better."""
    player, best, edges, q_values = tree.nodes[root, PLAYER], NONE, tree.edges, tree.q_values
    if rule.gumbel_logits.size:
        best = _select_gumbel_edge(tree, rule, root, _get_max_visits(tree, root))
    else:
        max_key = -1, 0.0
        for edge in range(tree.nodes[root, FIRST_EDGE], tree.nodes[root, END_EDGE]):
            key = edges[edge, VISITS] + 0, _get_completed_q(tree, root, edge, player)
            if edges[edge, PROOF_LENGTH] == 0 and key > max_key:
                best, max_key = edge, key
        if tree.is_greedy and max_key[0] > 0:
            best = _find_greedy_edge(tree, root, 1 + max_key[0] // _GREEDY_VISIT_RATIO)
    proven = _find_best_proven_edge(tree, root)[0]
    if proven == NONE:
        return best
    if best == NONE or is_win(tree, q_values[proven, player]):
        return proven
    return proven if q_values[proven, player] > _get_completed_q(tree, root, best, player) else best


@kernel
def write_results(tree: Tree, rule: SelectionRule, results: SearchResults) -> None:
    for root in range(tree.counts[TREE_COUNT]):
        edges = range(tree.nodes[root, FIRST_EDGE], tree.nodes[root, END_EDGE])
        player, policy, q_weight = tree.nodes[root, PLAYER], results.policies[root], _get_q_weight(tree, rule, root)
        for action in range(policy.size):
            policy[action] = 0
        max_value, total = -math.inf, 0.0
        for edge in edges:
            max_value = max(max_value, _get_completed_q(tree, root, edge, player))
        for edge in edges:
            weight = tree.priors[edge] * math.exp(q_weight * (_get_completed_q(tree, root, edge, player) - max_value))
            policy[tree.edges[edge, ACTION]], total = weight, total + weight
        for action in range(policy.size):
            policy[action] /= total
        selected = _select_final_edge(tree, rule, root)
        results.actions[root] = tree.edges[selected, ACTION]
        outcome, outcome_count = tree.edges[selected, FIRST_OUTCOME], 0
        while outcome != NONE and tree.edges[selected, KIND] == ENUMERATED:
            outcome, outcome_count = tree.outcomes[outcome, NEXT_OUTCOME], outcome_count + 1
        results.is_expectation[root] = 2 * tree.edges[selected, VISITS] <= outcome_count
        copy(tree.estimates[root], results.estimates[root])
        for each in range(tree.values.shape[1]):
            results.action_values[root, each], mean = _get_completed_q(tree, root, selected, each), 0.0
            for edge in edges:
                mean += policy[tree.edges[edge, ACTION]] * _get_completed_q(tree, root, edge, each)
            results.values[root, each] = mean
