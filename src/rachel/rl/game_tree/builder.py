"""Building a game's tree from its rules.

The search is depth first over batches of nodes, so only the states along the current path are in memory. Within a
batch, each distinct state is expanded once, and nodes that differ only in their chance outcomes are merged.
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from rachel.core.jit import Array
from rachel.errors import UnsolvableError
from rachel.games.game import Game
from rachel.rl.compiler.checks import validate_determinism
from rachel.rl.compiler.runner import GameRunner
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.spaces import Spaces
from rachel.rl.game_tree.expansion import Expander, TransitionChunk
from rachel.rl.game_tree.indexers import RowIndexer, create_state_indexer
from rachel.rl.game_tree.probing import MAX_DEPTH, estimate_node_count
from rachel.rl.game_tree.tree import GameTree, Views
from rachel.rl.kernels.cfr import SequenceForm

MAX_NODES_COMPILED, MAX_NODES_PYTHON = 20_000_000, 1_000_000
MAX_BYTES = 1_500_000_000
_MAX_BATCH_NODES = 2**16
_SMALL_TREE_NODES = 50_000  # a rough estimate below this is not refined
# The estimate of the size ignores merging. So a tree that it puts past the limit still gets a fraction of the limit.
_ESTIMATE_MARGIN, _TRIAL_DIVISOR, _MAX_TRIAL_ESTIMATE = 2, 50, 1e15
_BEAM_DIVISOR, _BEAM_MARGIN = 20, 1.2  # the beam lists 1/20 of the limit, and refuses at 1.2 times the limit
_OUTCOMES_PER_BEAM_STATE = 128
_CONSTANT_SUM_TOLERANCE = 1e-9  # relative to the range of returns


class _Nodes(NamedTuple):
    state_indices: Array  # (nodes,)
    sequences: Array  # (nodes, players): each player's last sequence
    returns: Array  # (nodes, players): the rewards so far
    probabilities: Array  # (nodes,): of the chance outcomes so far

    def select(self, indices: Array | slice) -> _Nodes:
        return _Nodes._make(array[indices] if isinstance(indices, slice) else array.take(indices, 0) for array in self)


class _Batch(NamedTuple):
    depth: int  # the steps so far, or -1 for the root
    states: Array | None
    nodes: _Nodes  # sorted by state


_trees: WeakKeyDictionary[EnvFactory, GameTree | str] = WeakKeyDictionary()  # a str says why there is no tree


def build_game_tree(env_factory: EnvFactory) -> GameTree:
    """Return the tree, which is built once for each factory and encoding. Raise UnsolvableError past the limits."""
    tree = _trees.get(env_factory)
    if tree is None or (isinstance(tree, GameTree) and tree.spaces is not env_factory.spaces):
        try:
            tree = env_factory.run_with_widening(lambda: _build_game_tree(env_factory))
        except UnsolvableError as error:
            tree = str(error)
        _trees[env_factory] = tree
    if isinstance(tree, str):
        raise UnsolvableError(tree)
    return tree


def _build_game_tree(env_factory: EnvFactory) -> GameTree:
    if (runner := env_factory.runner) is None:
        raise UnsolvableError(f"{env_factory.name} does not expose its rules. A game tree needs a rachel.Game.")
    estimate = 0.0
    try:
        if estimate_node_count(runner.game, 8, _SMALL_TREE_NODES) > _SMALL_TREE_NODES:
            estimate = estimate_node_count(runner.game, 100, _MAX_TRIAL_ESTIMATE)
    except UnsolvableError:
        raise
    except Exception:
        pass  # building the tree reports an error in the rules
    if estimate == math.inf:
        raise UnsolvableError(f"{runner.name} has chance outcomes that are continuous or too many to list.")
    if estimate > _MAX_TRIAL_ESTIMATE:
        raise _create_size_error(env_factory.name, True, estimate)
    validate_determinism(runner)
    return runner.run_until_stable(lambda: _TreeBuilder(runner, env_factory.spaces, estimate).build())


def _create_size_error(name: str, is_compiled: bool, estimate: float) -> UnsolvableError:
    limit = f"{MAX_NODES_COMPILED:,} nodes" if is_compiled else f"{MAX_NODES_PYTHON:,} nodes of an uncompiled game"
    size = f" Sampled play suggests {estimate:.0e} or more." if estimate else ""
    return UnsolvableError(f"{name} is too large for a game tree, whose limit is {limit}.{size}")


class _TreeBuilder:
    def __init__(self, runner: GameRunner, spaces: Spaces, estimate: float) -> None:
        self.runner, self.spaces, self.expander = runner, spaces, Expander(runner)
        self.node_limit = MAX_NODES_COMPILED if runner.compiled else MAX_NODES_PYTHON
        self.estimate = estimate if estimate > _ESTIMATE_MARGIN * self.node_limit else 0.0
        self.node_limit //= _TRIAL_DIVISOR if self.estimate else 1
        self.node_count, self.sequence_count = 0, spaces.players
        self.stack: list[_Batch] = []
        # A view's key is its player, observation and mask. An information set's is its parent sequence and view.
        self.views = RowIndexer(1 + runner.observation_size + runner.actions, np.float32)
        self.view_states: list[Array] = []  # a state for each view, if decoding a row may not give the observation
        self.information_sets, self.first_sequences = RowIndexer(2, np.int64), np.zeros(0, np.int32)
        # A terminal's key is the players' sequences. Its weights are the payoffs, the probability and the length.
        self.terminals, self.weights = RowIndexer(spaces.players, np.int32), np.zeros((spaces.players + 2, 0))
        # The extremes of each player's return, and of their sum.
        self.minima, self.maxima = np.full(spaces.players + 1, np.inf), np.full(spaces.players + 1, -np.inf)

    def build(self) -> GameTree:
        players = self.spaces.players
        root = _Nodes(
            np.zeros(1, np.int32), np.arange(players, dtype=np.int32)[None], np.zeros((1, players)), np.ones(1)
        )
        self.stack.append(_Batch(-1, None, root))
        while self.stack:
            self._expand_batch(self.stack.pop())
        if not np.isfinite(self.maxima - self.minima).all():
            raise UnsolvableError("A reward is NaN or infinite.")
        return self._create_tree()

    def _expand_batch(self, batch: _Batch) -> None:
        if batch.depth >= MAX_DEPTH:
            raise UnsolvableError(
                f"{self.runner.name} can last more than {MAX_DEPTH:,} steps, the limit of a game tree. Set max_steps."
            )
        game, states, children = self.runner.game, create_state_indexer(self.runner), []
        for chunk in self.expander.expand(batch.states):
            is_final = chunk.terminated | (batch.depth + 1 == game.max_steps)
            if batch.states is not None and type(game._definition).cut_off is not Game.cut_off:
                for index in np.flatnonzero(~is_final).tolist():
                    is_final[index] = game.cut_off(self.expander.next_store.load(index))
            next_indices, is_kept = np.full(len(is_final), -1, np.int32), ~is_final[~chunk.terminated]
            next_indices[~is_final] = states.intern(chunk.next_states if is_kept.all() else chunk.next_states[is_kept])
            nodes = self._create_children(batch, chunk, next_indices)
            self._add_terminals(nodes.select(np.flatnonzero(nodes.state_indices < 0)), batch.depth + 1)
            children.append(nodes.select(np.flatnonzero(nodes.state_indices >= 0)))
            self._enforce_memory_limit(states.nbytes)
        if len(states):
            nodes = _Nodes._make(map(np.concatenate, zip(*children, strict=True)))
            nodes = nodes if len(nodes.probabilities) == len(states) else _merge_nodes(nodes)
            self.stack += self._split_batch(batch.depth + 1, states[: len(states)], nodes)

    def _create_children(self, batch: _Batch, chunk: TransitionChunk, next_indices: Array) -> _Nodes:
        """Pair each outcome with each node of its state."""
        if batch.states is None:
            self._count_nodes(len(next_indices))
            root = batch.nodes.select(np.zeros(len(next_indices), np.int64))
            return root._replace(state_indices=next_indices, probabilities=chunk.probabilities.copy())
        outcomes, first, end = self.expander.outcomes, int(chunk.states[0]), int(chunk.states[-1]) + 1
        offsets = np.searchsorted(batch.nodes.state_indices, np.arange(first, end + 1))
        parents, sources = batch.nodes.select(slice(offsets[0], offsets[-1])), chunk.states - first
        counts = np.diff(offsets)[sources]
        self._count_nodes(int(counts.sum()))
        edges = np.repeat(np.arange(len(counts)), counts)
        parent_indices = np.arange(len(edges)) + (offsets[sources] - offsets[0] - counts.cumsum() + counts)[edges]
        first_sequences = self._intern_information_sets(parents, batch.states, first, end)
        action_ranks = (outcomes.legal[first:end].cumsum(axis=1, dtype=np.int32) - 1)[sources, chunk.actions]
        nodes = parents.select(parent_indices)
        players = outcomes.player[nodes.state_indices]
        nodes.sequences[np.arange(len(edges)), players] = first_sequences[parent_indices] + action_ranks[edges]
        returns = nodes.returns + chunk.rewards.take(edges, 0)
        return _Nodes(next_indices[edges], nodes.sequences, returns, nodes.probabilities * chunk.probabilities[edges])

    def _intern_information_sets(self, nodes: _Nodes, states: Array, first: int, end: int) -> Array:
        """Return the first sequence of each node's information set. The nodes' states are states[first:end]."""
        outcomes, view_count, count = self.expander.outcomes, len(self.views), len(self.information_sets)
        keys = np.empty((end - first, self.views.index.keys.shape[1]), np.float32)
        keys[:, 0], keys[:, -self.runner.actions :] = outcomes.player[first:end], outcomes.legal[first:end]
        np.add(outcomes.observations[first:end], 0, out=keys[:, 1 : -self.runner.actions])  # turns -0 into 0
        if not np.isfinite(keys).all():
            raise UnsolvableError("An observation is NaN or infinite.")
        views = self.views.intern(keys)
        if self.spaces.observation.has_custom_type:
            self.view_states.append(states[first + _find_new_rows(views, view_count)])
        parents = nodes.sequences[np.arange(len(nodes.sequences)), outcomes.player[nodes.state_indices]]
        indices = self.information_sets.intern(
            np.stack([parents, views[nodes.state_indices - first]], 1, dtype=np.int64)
        )
        sizes = outcomes.legal[nodes.state_indices[_find_new_rows(indices, count)]].sum(axis=1)
        self.first_sequences = _ensure_length(self.first_sequences, count + len(sizes))
        self.first_sequences[count : count + len(sizes)] = self.sequence_count + sizes.cumsum() - sizes
        self.sequence_count += int(sizes.sum())
        return self.first_sequences[indices]

    def _add_terminals(self, nodes: _Nodes, length: int) -> None:
        if not len(nodes.sequences):
            return
        indices, returns = self.terminals.intern(nodes.sequences), np.ascontiguousarray(nodes.returns.T)
        self.weights = _ensure_length(self.weights, len(self.terminals))
        for weights, values in zip(self.weights, [*returns, 1.0, float(length)], strict=True):
            np.add.at(weights, indices, nodes.probabilities * values)
        returns = np.vstack([returns, returns.sum(axis=0)])
        self.minima, self.maxima = (
            np.minimum(self.minima, returns.min(axis=1)),
            np.maximum(self.maxima, returns.max(axis=1)),
        )

    def _split_batch(self, depth: int, states: Array, nodes: _Nodes) -> Iterator[_Batch]:
        start, indices = 0, nodes.state_indices
        while start < len(indices):
            first = indices[start]
            end = min(start + _MAX_BATCH_NODES, int(np.searchsorted(indices, first + self.expander.capacity)))
            part = _Nodes._make(array[start:end].copy() for array in nodes)
            part = part._replace(state_indices=part.state_indices - first)
            yield _Batch(depth, states[first : indices[end - 1] + 1].copy(), part)
            start = end

    def _count_nodes(self, count: int) -> None:
        previous_count, self.node_count = self.node_count, self.node_count + count
        can_estimate = not self.estimate and type(self.runner.game._definition).cut_off is Game.cut_off
        if can_estimate and previous_count <= self.node_limit // _TRIAL_DIVISOR < self.node_count:
            estimate = _estimate_by_beam(self.runner, self.node_limit // _BEAM_DIVISOR)
            if estimate > _BEAM_MARGIN * self.node_limit:
                raise _create_size_error(self.runner.name, self.runner.compiled, estimate)
        if self.node_count > self.node_limit:
            raise _create_size_error(self.runner.name, self.runner.compiled, self.estimate)

    def _enforce_memory_limit(self, state_bytes: int) -> None:
        arrays = [*self.view_states, self.weights, *(batch.states for batch in self.stack)]
        indexers = self.views, self.information_sets, self.terminals
        if state_bytes + sum(each.nbytes for each in (*arrays, *indexers) if each is not None) > MAX_BYTES:
            raise UnsolvableError(
                f"{self.runner.name} is too large for a game tree, whose limit is {MAX_BYTES:,} bytes."
            )

    def _create_tree(self) -> GameTree:
        players, actions = self.spaces.players, self.runner.actions
        keys, count = self.views[: len(self.views)], len(self.information_sets)
        views = Views(keys[:, 0].astype(np.int64), keys[:, 1:-actions], keys[:, -actions:] != 0)
        parents, view_indices = self.information_sets[:count].T.astype(np.int32)
        order = np.argsort(views.players[view_indices], kind="stable")
        weights = self.weights[:, : len(self.terminals)]
        form = SequenceForm(
            player_offsets=np.searchsorted(views.players[view_indices[order]], np.arange(players + 1)),
            parents=parents[order],
            first_sequences=self.first_sequences[order],
            action_counts=np.diff(self.first_sequences[:count], append=np.int32(self.sequence_count))[order],
            terminal_sequences=self.terminals[: len(self.terminals)].T.astype(np.uint32, order="C"),
            payoffs=weights[:players].copy(),
        )
        ranges = self.maxima - self.minima
        return GameTree(
            self.spaces,
            form,
            views,
            view_indices[order],
            terminal_probabilities=weights[players].copy(),
            terminal_lengths=weights[players + 1].copy(),
            node_count=self.node_count,
            return_range=float(ranges[:players].max()),
            is_constant_sum=bool(ranges[players] <= _CONSTANT_SUM_TOLERANCE * ranges[:players].max()),
            get_observation=self._create_observation_getter(views),
        )

    def _create_observation_getter(self, views: Views) -> Callable[[int], object]:
        game, codec, store = self.runner.game, self.spaces.observation, self.runner.create_store(0)
        if not codec.has_custom_type:
            return lambda view: codec.decode(views.observations[view])
        store.states = np.concatenate(self.view_states)
        return lambda view: deepcopy(game._observe_as(store.load(view), int(views.players[view])))


def _estimate_by_beam(runner: GameRunner, max_outcomes: int) -> float:
    """Estimate the node count from a random sample of each depth (stochastic enumeration; Rubinstein 2013).

    Unlike single random episodes, the sample reaches the long episodes that hold most nodes. If `max_outcomes` have
    been listed, it returns the count up to that depth.
    """
    expander, rng, states = Expander(runner), np.random.default_rng(0), None
    width = min(max(max_outcomes // _OUTCOMES_PER_BEAM_STATE, 1), expander.capacity)
    total, weight = 0.0, 1.0  # each sampled state stands for `weight` nodes
    for _ in range(min(runner.game.max_steps or MAX_DEPTH, MAX_DEPTH) + 1):
        next_states, edges, terminal_count = create_state_indexer(runner), RowIndexer(3, np.int64), 0
        for chunk in expander.expand(states):
            if (max_outcomes := max_outcomes - len(chunk.states)) < 0:
                return total
            columns = [chunk.states[~chunk.terminated], chunk.actions[~chunk.terminated]]
            edges.intern(np.stack([*columns, next_states.intern(chunk.next_states)], 1, dtype=np.int64))
            terminal_count += int(chunk.terminated.sum())
        total += weight * (len(edges) + terminal_count)
        if not len(edges):
            break
        sample = rng.choice(edges[: len(edges)][:, 2], min(len(edges), width), replace=False)
        states, weight = next_states[: len(next_states)][sample], weight * len(edges) / len(sample)
    return total


def _merge_nodes(nodes: _Nodes) -> _Nodes:
    """Sum the probabilities of nodes that are otherwise equal, and sort the result by state."""
    keys = np.column_stack([nodes.state_indices, nodes.sequences, nodes.returns.view(np.int64)])
    indices = RowIndexer(keys.shape[1], np.int64).intern(keys)
    merged = nodes.select(_find_new_rows(indices, 0))._replace(probabilities=np.bincount(indices, nodes.probabilities))
    return merged.select(np.argsort(merged.state_indices, kind="stable"))


def _find_new_rows(indices: Array, previous_count: int) -> Array:
    """Return the positions at which an indexer that had `previous_count` keys assigned a new index."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(np.r_[previous_count - 1, indices])))


def _ensure_length(array: Array, length: int) -> Array:
    """Return `array`, or a copy padded with zeros if its last axis is shorter than `length`."""
    if length <= array.shape[-1]:
        return array
    padded = np.zeros((*array.shape[:-1], length * 3 // 2), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded
