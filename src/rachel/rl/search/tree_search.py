"""Searching a batch of states. The batch is split into fixed shards, so results do not depend on the thread count."""

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rachel.core.chance import ERROR_CODE, RNG_STATE
from rachel.core.jit import Array, bind, get_entry_point
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.jit.threads import map_on_threads
from rachel.core.random import derive_seed
from rachel.errors import RachelError, TrainingError
from rachel.games.chance import Chance
from rachel.games.observations import ObservationMismatchError
from rachel.rl.compiler.runner import GameRunner, LayoutChangedError, to_hashable, wrap_rules_error
from rachel.rl.compiler.state_layout import RowStore, StateLayout, Store
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels import mcts_tree
from rachel.rl.kernels.mcts import SearchResults, SelectionRule, advance_search, write_results
from rachel.rl.kernels.mcts_tree import Tree, Wave
from rachel.rl.search.game_profile import GameProfile, get_game_profile
from rachel.rl.search.simulation import LeafOptions, simulate_wave

MAX_SIMULATIONS = 10_000_000
_MAX_PARALLEL_PATHS = 32
_MAX_CONSIDERED_ACTIONS = 16  # at the root of a Gumbel search
_MAX_SHARD_TREES = 96
_SHARD_SIMULATIONS = 4096  # a shard has as many trees as make about this many simulations
_MAX_SHARD_BYTES = 2**33  # of address space. Only the nodes and edges that a search creates use memory
_MAX_ROLLOUT_STEPS, _MIN_ROLLOUT_DISCOUNT = 1000, 0.05

type LeafEvaluator = Callable[[Wave], Callable[[], object]]  # returns a function that writes `logits` and `values`


@dataclass(frozen=True)
class SearchOptions:
    """`SelectionRule` describes the numbers. Without `bind_evaluator`, random rollouts evaluate the leaves."""

    num_simulations: int
    gamma: float
    exploration: float
    first_play_penalty: float
    bind_evaluator: LeafEvaluator | None = None
    uses_gumbel: bool = False
    q_scale: float = 1.0


def get_default_gamma(players: int) -> float:
    """A single player's returns often tie without a discount, which prefers the shorter episode."""
    return 0.99 if players == 1 else 1.0


class TreeSearch:
    """Owns the trees, and reuses them between calls. One thread at a time may call it."""

    def __init__(self, runner: GameRunner, spaces: Spaces, options: SearchOptions, max_states: int) -> None:
        self.runner, self.spaces, self.options = runner, spaces, options
        self.profile = get_game_profile(runner, spaces)
        self.shard_size = max(min(_SHARD_SIMULATIONS // options.num_simulations, _MAX_SHARD_TREES, max_states), 1)
        self._idle_shards: list[_Shard] = []
        self._bind_lock = threading.Lock()  # `runner.bind` is not thread-safe
        runner.run_until_stable(self._prepare_shards)  # compiles now, so that no caller's timer includes it

    def search_states(
        self, store: Store, indices: Array, seed: int, side_task: Callable[[], object] | None = None
    ) -> SearchResults:
        """Search from `store`'s states at `indices`. `side_task` runs once, on the same threads."""
        count, results = len(indices), create_results(self.spaces, len(indices))
        side_tasks = [side_task] if side_task else []

        def search_shards() -> None:
            self._prepare_shards()
            states, layout = self.runner.convert_states(store, indices), self.runner.layout
            spans = [slice(start, start + self.shard_size) for start in range(0, count, self.shard_size)]
            tasks: list[Callable[[], object]] = [side_tasks.pop()] if side_tasks else []
            tasks += [partial(self._search_shard, states, results, span, seed) for span in spans]
            try:
                if layout:
                    map_on_threads(lambda task: task(), tasks)
                else:  # plain Python holds the GIL
                    for task in tasks:
                        task()
            except _RulesFailure as failure:
                raise self._translate_error(failure.args[0], layout) from None

        with limit_blas_threads():
            self.runner.run_until_stable(search_shards)
        return results

    def _prepare_shards(self) -> None:
        if not self._idle_shards or self._idle_shards[0].layout != self.runner.layout:
            self._idle_shards = [self._create_shard(self.profile)]

    def _create_shard(self, profile: GameProfile) -> _Shard:
        with self._bind_lock:
            return _Shard(self.runner, self.spaces, self.options, profile, self.shard_size)

    def _search_shard(self, states: Array, results: SearchResults, span: slice, seed: int) -> None:
        try:
            pooled = self._idle_shards.pop()
        except IndexError:
            pooled = self._create_shard(self.profile)
        shard, outputs = pooled, SearchResults._make(array[span] for array in results)
        while corrected_profile := shard.search_states(states[span], outputs, derive_seed(seed, span.start)):
            shard = self._create_shard(corrected_profile)
        self._idle_shards.append(pooled)

    def _translate_error(self, error: Exception, layout: StateLayout | None) -> Exception:
        if layout is not None:  # Python either gets it right, or gives a traceback
            self.runner.recover(error, layout)
            return LayoutChangedError()
        if isinstance(error, ObservationMismatchError):
            return error
        return wrap_rules_error(self.runner.name, error, "searching")


class _RulesFailure(Exception):
    """Carries an exception of the rules from a worker thread to the caller, which alone may change the runner."""


class _Shard:
    """The trees of up to `tree_count` states, which advance together in waves of simulations."""

    def __init__(
        self, runner: GameRunner, spaces: Spaces, options: SearchOptions, profile: GameProfile, tree_count: int
    ) -> None:
        self.layout, self.profile = runner.layout, profile
        self.rule = _create_selection_rule(options, tree_count, runner.actions)
        request_count = tree_count * self.rule.max_parallel_paths
        node_count = tree_count * (1 + options.num_simulations * profile.max_outcomes)
        node_bytes = 8 * (self.layout.row_size if self.layout else 1) + (40 + 8 * spaces.players) * (runner.actions + 2)
        if node_count * node_bytes > _MAX_SHARD_BYTES:
            raise RachelError(
                f"simulations={options.num_simulations:,} may need {node_count * node_bytes / 2**30:.0f} GiB for "
                f"{runner.name}'s search tree, and the limit is {_MAX_SHARD_BYTES // 2**30} GiB. Use fewer."
            )
        self.nodes = runner.create_store(node_count, copying=True)
        self.outcomes = runner.create_store(request_count * profile.max_outcomes)
        tree = self.tree = _create_tree(spaces, options, profile, tree_count, _get_keys(self.nodes))
        wave = self.wave = _create_wave(spaces, tree.counts, profile.max_outcomes, _get_keys(self.outcomes))
        self.chance, self.enumerator = Chance(), Chance(enumerating=True)
        rollout_steps = 0 if options.bind_evaluator else _get_rollout_steps(options.gamma, runner.game.max_steps)
        arguments = self.chance, self.enumerator, self.nodes, self.outcomes, wave
        leaf_options = LeafOptions(tree.gamma, tree.win_value, rollout_steps)
        self._expand_edges = self._inspect_leaves = runner.bind(simulate_wave, *arguments, leaf_options)
        self._evaluate_leaves = options.bind_evaluator(wave) if options.bind_evaluator else lambda: None
        self._reset_trees = get_entry_point(mcts_tree.reset_trees, tree, wave, 0)
        self._link_outcomes = bind(mcts_tree.link_outcomes, tree, wave)
        self._advance_search = bind(advance_search, tree, wave, self.rule)
        self._write_results = get_entry_point(write_results, tree, self.rule, create_results(spaces, 1))

    def search_states(self, states: Array, results: SearchResults, seed: int) -> GameProfile | None:
        """Fill `results`. If the search disproves the profile, return a corrected one instead."""
        tree, state_ids = self.tree, dict[Hashable, int]()
        tree.rng_state[0], self.chance.chance_state[RNG_STATE] = seed, seed ^ 0x5555_5555_5555_5555
        self.enumerator.chance_state[ERROR_CODE], self.nodes.states[: len(states)] = 0, states
        self._reset_trees(tree, self.wave, len(states))
        try:
            while True:
                self._inspect_leaves()
                self._evaluate_leaves()
                if not self._advance_search():
                    break
                self._expand_edges()
                if self.layout:
                    self._link_outcomes()
                else:
                    self._link_objects(state_ids)
        except Exception as error:
            if self.enumerator.chance_state[ERROR_CODE]:  # a draw cannot be enumerated
                return replace(self.profile, max_outcomes=1)
            raise _RulesFailure(error) from error
        if tree.counts[mcts_tree.STATUS] == mcts_tree.NON_FINITE_REWARD:
            raise TrainingError("The search met a reward or a value that is NaN or infinite.")
        if tree.counts[mcts_tree.STATUS] == mcts_tree.WIN_VALUE_EXCEEDED:
            return replace(self.profile, win_value=math.inf)
        self._write_results(tree, self.rule, results)
        return None

    def _link_objects(self, state_ids: dict[Hashable, int]) -> None:
        """`link_outcomes` for uncompiled states, whose keys are their indices in `state_ids`."""
        wave, states = self.wave, self.outcomes.states
        for index, request in enumerate(wave.requests[: wave.counts[mcts_tree.REQUEST_COUNT]].tolist()):
            count = 0 if request[mcts_tree.SOURCE_NODE] == mcts_tree.NONE else request[mcts_tree.RESULT_COUNT]
            for row in range(index * wave.max_outcomes, index * wave.max_outcomes + count):
                if not wave.terminated[row]:
                    wave.keys[row] = state_ids.setdefault(to_hashable(states[row]), len(state_ids))
        self._link_outcomes()
        leaves = slice(wave.counts[mcts_tree.LEAF_COUNT])
        self.nodes.states[wave.leaf_nodes[leaves]] = states[wave.leaf_outcomes[leaves]]


def create_results(spaces: Spaces, count: int) -> SearchResults:
    values, action_values, estimates = np.zeros((3, count, spaces.players))
    policies = np.zeros((count, spaces.action.count), np.float32)
    return SearchResults(np.zeros(count, np.int64), policies, values, action_values, estimates, np.zeros(count, bool))


def _get_keys(store: Store) -> Array:
    return store.states if isinstance(store, RowStore) else np.zeros((len(store.states), 1), np.int64)


def _get_rollout_steps(gamma: float, max_steps: int | None) -> int:
    horizon = math.ceil(math.log(_MIN_ROLLOUT_DISCOUNT, gamma)) if gamma < 1 else _MAX_ROLLOUT_STEPS
    return int(min(horizon, _MAX_ROLLOUT_STEPS, max_steps or _MAX_ROLLOUT_STEPS))


def create_halving_schedule(action_count: int, num_simulations: int) -> list[int]:
    """Return, for each simulation of sequential halving, the visit count that the selected action has before it."""
    schedule, visits, phase_count = list[int](), 0, max(math.ceil(math.log2(action_count)), 1)
    while len(schedule) < num_simulations:
        for _ in range(max(num_simulations // (phase_count * action_count), 1)):
            schedule += [visits] * action_count
            visits += 1
        action_count = min(action_count, max(action_count // 2, 2))
    return schedule[:num_simulations]


def _create_selection_rule(options: SearchOptions, tree_count: int, action_count: int) -> SelectionRule:
    counts = range(_MAX_CONSIDERED_ACTIONS + 1 if options.uses_gumbel else 0)
    schedules = [create_halving_schedule(max(count, 1), options.num_simulations) for count in counts]
    return SelectionRule(
        num_simulations=int(options.num_simulations),
        max_parallel_paths=1 if options.uses_gumbel else _MAX_PARALLEL_PATHS,
        exploration=float(options.exploration),
        first_play_penalty=float(options.first_play_penalty),
        q_scale=float(options.q_scale),
        halving_schedule=np.array(schedules, np.int64).reshape(len(counts), options.num_simulations),
        gumbel_logits=np.zeros((tree_count if options.uses_gumbel else 0, action_count)),
    )


def _create_tree(spaces: Spaces, options: SearchOptions, profile: GameProfile, tree_count: int, keys: Array) -> Tree:
    node_count, edge_count, players = len(keys), len(keys) * spaces.action.count, spaces.players
    return Tree(
        gamma=float(options.gamma),
        win_value=profile.win_value if options.gamma == 1 else math.inf,
        centers_rewards=profile.is_constant_sum,
        # A network's expectation over enumerated outcomes has too little noise to need averaging. In self-play,
        # the maximum's bias would accumulate in the value targets.
        is_greedy=options.bind_evaluator is not None and not options.uses_gumbel and profile.max_outcomes > 1,
        counts=np.zeros(mcts_tree.STATUS + 1, np.int64),
        rng_state=np.zeros(1, np.int64),
        simulation_counts=np.zeros(tree_count, np.int64),
        value_ranges=np.zeros((tree_count, players, 2)),
        buckets=np.zeros(1 << (2 * node_count).bit_length(), np.int32),
        keys=keys,
        nodes=np.zeros((node_count, 8), np.int32),
        estimates=np.zeros((node_count, players)),
        values=np.zeros((node_count, players)),
        edges=np.zeros((edge_count, 8), np.int32),
        priors=np.zeros(edge_count),
        q_values=np.zeros((edge_count, players)),
        outcomes=np.zeros((node_count, 3), np.int32),
        outcome_weights=np.zeros(node_count),
        outcome_rewards=np.zeros((node_count, players)),
    )


def _create_wave(spaces: Spaces, counts: Array, max_outcomes: int, keys: Array) -> Wave:
    row_count, request_count = len(keys), len(keys) // max_outcomes
    return Wave(
        max_outcomes=max_outcomes,
        counts=counts,
        paths=np.zeros((request_count, mcts_tree.MAX_DEPTH, 2), np.int32),
        requests=np.zeros((request_count, 5), np.int64),
        keys=keys,
        probabilities=np.zeros(row_count),
        rewards=np.zeros((row_count, spaces.players)),
        terminated=np.zeros(row_count, bool),
        leaf_nodes=np.zeros(row_count, np.int64),
        leaf_outcomes=np.zeros(row_count, np.int64),
        observations=np.zeros((row_count, spaces.observation.size), np.float32),
        legal=np.zeros((row_count, spaces.action.count), bool),
        players=np.zeros(row_count, np.int64),
        winning_actions=np.zeros(row_count, np.int64),
        logits=np.zeros((row_count, spaces.action.count), np.float32),
        values=np.zeros((row_count, spaces.players)),
    )
