"""Enumerating every outcome of every legal action of given states, from a game's rules."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rachel.core.chance import CONTINUOUS, ERROR_CODE, MAX_DRAWS
from rachel.core.jit import Array
from rachel.errors import UnsolvableError
from rachel.games.chance import Chance
from rachel.games.observations import ObservationMismatchError
from rachel.rl.compiler.runner import GameRunner, LayoutChangedError, wrap_rules_error
from rachel.rl.compiler.state_layout import RowStore
from rachel.rl.compiler.step_loop import ROOT, Outcomes, enumerate_outcomes

_CHUNK_BYTES = 2**22


class TransitionChunk(NamedTuple):
    """Outcomes, sorted by state and action. The arrays are valid until the next chunk."""

    states: Array  # indices into the expanded states
    actions: Array
    probabilities: Array
    rewards: Array  # (outcomes, players)
    terminated: Array
    next_states: Array  # one for each outcome that is not terminated


class Expander:
    """An array of states holds int64 rows for a compiled game, and objects otherwise.

    It raises LayoutChangedError when that format changes, so create and use it within `runner.run_until_stable`.
    """

    def __init__(self, runner: GameRunner) -> None:
        self.runner, self.chance = runner, Chance(enumerating=True)
        self.capacity = size = 1024
        if runner.layout:
            row_bytes = max(8 * runner.layout.row_size, 4 * runner.observation_size, runner.actions, 64)
            self.capacity = size = max(_CHUNK_BYTES // row_bytes, 16)
        self.store, self.next_store = runner.create_store(size, copying=True), runner.create_store(size)
        buffers = runner.create_step_buffers(size)
        per_state = buffers.observations, buffers.legal, buffers.player
        per_outcome = np.zeros(size, np.int64), buffers.actions, np.zeros(size), buffers.rewards, buffers.active
        self.outcomes = Outcomes(np.zeros(2, np.int64), np.zeros(1, np.int64), *per_state, *per_outcome)
        self.enumerate_chunk = runner.bind(enumerate_outcomes, self.chance, self.store, self.next_store, self.outcomes)

    def expand(self, states: Array | None) -> Iterator[TransitionChunk]:
        """Yield the outcomes of up to `capacity` states, or of ROOT for None. `outcomes` then describes the states."""
        outcomes = self.outcomes
        self.load_states(states)
        while not self.is_finished:
            if count := self.run_rules(self.enumerate_chunk):
                columns = outcomes.state, outcomes.action, outcomes.probability, outcomes.rewards, outcomes.terminated
                next_states = self.next_store.states[:count][~outcomes.terminated[:count]]
                yield TransitionChunk._make([*(column[:count] for column in columns), next_states])

    def load_states(self, states: Array | None) -> None:
        """Then each `enumerate_chunk()`, on any thread, writes `outcomes` and returns their count."""
        cursor, end = self.outcomes.cursor, self.outcomes.end
        if states is None:
            cursor[0], cursor[1], end[0] = ROOT, 0, 0
        else:
            cursor[0], cursor[1], end[0], self.store.states[: len(states)] = 0, 0, len(states), states

    @property
    def is_finished(self) -> bool:
        return self.outcomes.cursor[0] >= self.outcomes.end[0]

    def run_rules(self, get_count: Callable[[], int]) -> int:
        """Call `enumerate_chunk`, or a function that waits for it, and translate its exceptions."""
        try:
            return get_count()
        except Exception as error:
            raise self._translate_error(error) from None

    def _translate_error(self, error: Exception) -> Exception:
        name, error_code, index = self.runner.name, self.chance.chance_state[ERROR_CODE], int(self.outcomes.cursor[0])
        if error_code == CONTINUOUS:
            return UnsolvableError(f"{name} draws a uniform or normal number, so its outcomes cannot be listed.")
        if error_code:
            return UnsolvableError(f"{name} can make more than {MAX_DRAWS:,} draws in one step, too many to list.")
        if isinstance(self.store, RowStore):  # Python either gets it right, or gives a traceback
            self.runner.recover(error, self.store.layout)
            return LayoutChangedError()
        context = "starting a game" if index == ROOT else f"trying the moves of the state {self.store.load(index)!r}"
        return error if isinstance(error, ObservationMismatchError) else wrap_rules_error(name, error, context)
