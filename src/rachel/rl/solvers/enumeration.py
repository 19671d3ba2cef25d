"""Building a game's state graph from its rules, by breadth-first search.

Worker threads run compiled rules on batches of the frontier. The calling thread merges the batches in order, so the
states' indices do not depend on the thread count.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from rachel.core.jit import get_entry_point
from rachel.core.jit.blas import get_thread_limit
from rachel.errors import UnsolvableError
from rachel.rl.compiler.checks import validate_determinism
from rachel.rl.compiler.runner import GameRunner
from rachel.rl.game_tree.expansion import Expander
from rachel.rl.game_tree.indexers import RowIndexer, create_state_indexer
from rachel.rl.kernels.hashing import ensure_capacity
from rachel.rl.kernels.state_graph import MAX_PAIR_OUTCOMES, OutcomeArrays, index_next_states
from rachel.rl.solvers.size_probe import count_sampled_states
from rachel.rl.solvers.state_graph import GraphBuilder, StateGraph
from rachel.rl.solvers.timeout import check_deadline

type ProgressCallback = Callable[[str], object]  # receives a description of the current phase

_BATCH_OUTCOMES = 16_384  # the target for one batch of states
_RESERVED_OUTCOMES = 1024  # limits are checked at least this many outcomes apart
_PROBE_OUTCOMES = 20_000  # after this many, an uncompiled game's size is probed
_MAX_THREADS = 4  # merging is serial, so more would wait


class TooLargeError(UnsolvableError):
    """The game exceeds one of its `Limits`."""


class Limits(NamedTuple):
    states: int
    outcomes: int  # of all steps together, before equal ones are merged
    step_outcomes: int
    memory: int  # bytes, estimated for enumerating and solving
    batches: int  # each distance from the initial states takes at least one


class SizeLimits(NamedTuple):
    compiled: Limits
    uncompiled: Limits
    advice: str = ""  # ends the error message


LIMITS = SizeLimits(
    Limits(25_000_000, 300_000_000, 2**21, 7_000_000_000, 1_000_000),
    Limits(100_000, 1_000_000, 2**17, 2**30, 100_000),
)
REPORT_LIMITS = SizeLimits(
    Limits(50_000, 3_000_000, 2**16, 60_000_000, 50_000),
    Limits(10_000, 50_000, 2**12, 60_000_000, 10_000),
    " That limit keeps a report quick: rachel solve has higher ones.",
)
_LIMIT_NAMES = "states", "outcomes in all", "outcomes of one step", "bytes of states and transitions", "steps of depth"


def enumerate_states(runner: GameRunner, limits: SizeLimits, on_progress: ProgressCallback | None = None) -> StateGraph:
    """Raise UnsolvableError if the game exceeds `limits`, or has two players and is not constant-sum."""
    return runner.run_until_stable(lambda: _Enumeration(runner, limits, on_progress).build_graph())


class _Worker:
    """An Expander, and the batch of states that it holds."""

    def __init__(self, runner: GameRunner) -> None:
        self.expander = Expander(runner)
        outcomes, next_states = self.expander.outcomes, np.zeros(self.expander.capacity, np.int32)
        self.outcomes = OutcomeArrays(
            outcomes.state, outcomes.action, outcomes.probability, outcomes.rewards, outcomes.terminated, next_states
        )
        self.first_state = self.state_count = 0
        self.first_chunk: Future[int] | None = None


class _Enumeration:
    def __init__(self, runner: GameRunner, limits: SizeLimits, on_progress: ProgressCallback | None) -> None:
        validate_determinism(runner)
        self.runner, self.limits, self.on_progress = runner, limits, on_progress
        self.builder, self.states = GraphBuilder(runner.name, runner.game.players), create_state_indexer(runner)
        self.observations = RowIndexer(runner.observation_size, np.float32)
        self.idle_workers = [worker := _Worker(runner)]
        # Observations are buffered, so that a narrow frontier costs few calls.
        self.buffered_observations = np.zeros_like(worker.expander.outcomes.observations)
        self.buffered_players, self.buffered_count = np.zeros(worker.expander.capacity, np.int8), 0
        self.observation_indices, self.players = [np.zeros(0, np.int32)], [np.zeros(0, np.int8)]
        self.state_count = self.expanded_count = self.outcome_count = self.reserved_count = self.batch_count = 0
        self.sampled_state_count: int | None = None
        if isinstance(self.states, RowIndexer):
            arrays = worker.expander.next_store.states, worker.outcomes.terminated, worker.outcomes.next_states
            self.index_next_states = get_entry_point(index_next_states, self.states.index, *arrays, 0)

    def build_graph(self) -> StateGraph:
        self.idle_workers[0].expander.load_states(None)
        self._merge_batch(self.idle_workers[0])
        is_large = self.runner.compiled and self.limits.compiled.states > REPORT_LIMITS.compiled.states
        thread_count = min(get_thread_limit(), _MAX_THREADS) if is_large else 1
        with ThreadPoolExecutor(thread_count) as executor:
            self._expand_frontier(executor, 2 * thread_count - 1)
        self._flush_observations()
        self._enforce_limits()
        del self.states
        players, observation_indices = np.concatenate(self.players), np.concatenate(self.observation_indices)
        return self.builder.build_graph(players, self.observations.index, observation_indices)

    def _expand_frontier(self, executor: ThreadPoolExecutor, max_pending: int) -> None:
        pending, start, capacity = deque[_Worker](), 0, len(self.buffered_players)
        target_outcomes, batch_size = min(_BATCH_OUTCOMES, capacity * 3 // 4), 1
        while pending or start < self.state_count:
            frontier_size = self.state_count - start
            if pending and (len(pending) == max_pending or frontier_size < batch_size):
                worker, previous_count = pending.popleft(), self.outcome_count
                self._merge_batch(worker)
                batch_size = max(target_outcomes * worker.state_count // (self.outcome_count - previous_count), 1)
                self.idle_workers.append(worker)
                continue
            worker = self.idle_workers.pop() if self.idle_workers else _Worker(self.runner)
            worker.first_state, worker.state_count = start, min(frontier_size, batch_size)
            worker.expander.load_states(self.states[start : (start := start + worker.state_count)])
            is_parallel = max_pending > 1 and (pending or frontier_size >= 2 * batch_size > 2)
            worker.first_chunk = executor.submit(worker.expander.enumerate_chunk) if is_parallel else None
            pending.append(worker)

    def _merge_batch(self, worker: _Worker) -> None:
        expander = worker.expander
        if worker.first_chunk:
            self._merge_chunk(worker, expander.run_rules(worker.first_chunk.result))
        while not expander.is_finished:
            self._merge_chunk(worker, expander.run_rules(expander.enumerate_chunk))
        if self.buffered_count + worker.state_count > len(self.buffered_players):
            self._flush_observations()
        rows = slice(self.buffered_count, self.buffered_count + worker.state_count)
        self.buffered_observations[rows] = expander.outcomes.observations[: worker.state_count]
        self.buffered_players[rows] = expander.outcomes.player[: worker.state_count]
        self.buffered_count, self.batch_count = rows.stop, self.batch_count + 1
        self.expanded_count += worker.state_count

    def _merge_chunk(self, worker: _Worker, count: int) -> None:
        if self.outcome_count + count > self.reserved_count:
            self._reserve(max(count, _RESERVED_OUTCOMES))
        outcomes, rows = worker.outcomes, worker.expander.next_store.states
        if isinstance(self.states, RowIndexer):
            arguments = self.states.index, rows, outcomes.terminated, outcomes.next_states, count
            self.state_count = self.index_next_states(*arguments)
        else:
            indices = self.states.intern(rows[:count][~outcomes.terminated[:count]])
            outcomes.next_states[: len(indices)], self.state_count = indices, len(self.states)
        self.builder.add_outcomes(outcomes, count, worker.first_state)
        self.outcome_count += count

    def _reserve(self, outcome_count: int) -> None:
        if not self.runner.compiled and self.sampled_state_count is None and self.outcome_count > _PROBE_OUTCOMES:
            self.sampled_state_count = count_sampled_states(self.runner.game, self.limits.uncompiled.states)
        self._enforce_limits()
        check_deadline()
        if self.on_progress:
            self.on_progress(f"enumerating states, {self.expanded_count:,} expanded of {self.state_count:,} found")
        self.builder.reserve(self.state_count + outcome_count, outcome_count)
        if isinstance(self.states, RowIndexer):
            self.states.index = ensure_capacity(self.states.index, outcome_count)
        self.reserved_count = self.outcome_count + outcome_count

    def _flush_observations(self) -> None:
        self.observation_indices.append(self.observations.intern(self.buffered_observations[: self.buffered_count]))
        self.players.append(self.buffered_players[: self.buffered_count].copy())
        self.buffered_count = 0

    def _enforce_limits(self) -> None:
        runner, limits, solving_bytes = self.runner, self.limits, self.builder.solving_bytes
        # The states' rows are freed before the solver allocates its arrays, which are about half of `solving_bytes`.
        memory = max(solving_bytes, solving_bytes // 2 + self.states.nbytes) + self.observations.nbytes
        step_outcomes = self.builder.counts[MAX_PAIR_OUTCOMES]
        usage = (
            max(self.state_count, self.sampled_state_count or 0),
            self.outcome_count,
            step_outcomes,
            memory,
            self.batch_count,
        )
        applicable, suffix = (
            (limits.compiled, "") if runner.compiled else (limits.uncompiled, " for an uncompiled game")
        )
        for name, limit, amount in zip(_LIMIT_NAMES, applicable, usage, strict=True):
            if amount > limit:
                raise TooLargeError(
                    f"{runner.name} is too large to solve: it has more than {limit:,} {name}, the limit{suffix}."
                    + limits.advice
                )
