"""The graph of a game's reachable states, and building its sparse MDP from outcomes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rachel.core.jit import Array, get_entry_point
from rachel.errors import UnsolvableError
from rachel.rl.compiler.step_loop import ROOT
from rachel.rl.kernels import state_graph as kernels
from rachel.rl.kernels.bellman import SparseMDP
from rachel.rl.kernels.hashing import RowIndex
from rachel.rl.kernels.state_graph import GraphArrays, OutcomeArrays
from rachel.rl.solvers.constant_sum import CompetitiveRewardCheck, is_return_policy_independent

_STATE_FIELDS = "pair_ends", "last_transitions"
_PAIR_FIELDS = "actions", "rewards", "reward_sums", "termination_probabilities", "transition_ends"
_TRANSITION_FIELDS = "next_states", "probabilities"
# The peak bytes for each of these while solving, including the graph itself
_STATE_BYTES, _PAIR_BYTES, _TRANSITION_BYTES = 110, 40, 12


@dataclass
class StateGraph:
    """All reachable states. With two players, `mdp.rewards` is half the first's reward minus half the second's."""

    mdp: SparseMDP
    initial_distribution: Array  # (states,)
    actions: Array  # (pairs,)
    observations: RowIndex  # the distinct observations
    observation_indices: Array  # (states,)
    # The sum of two players' rewards: one number if it is paid only at termination, and otherwise one for each pair
    reward_sums: float | Array = 0.0

    def compute_reward_sums(self) -> Array:
        sums = self.reward_sums
        return sums if isinstance(sums, np.ndarray) else sums * self.mdp.termination_probabilities


class GraphBuilder:
    """Merges outcomes by state-action pair. ROOT's outcomes come first. A pair may span several calls."""

    def __init__(self, name: str, player_count: int) -> None:
        self.name, self.player_count, self._reward_check = name, player_count, CompetitiveRewardCheck()
        self.counts = np.zeros(kernels.MAX_PAIR_OUTCOMES + 1, np.int64)
        self.counts[kernels.PAIRS], self.counts[kernels.STATE] = 1, ROOT
        indices = dict.fromkeys((*_STATE_FIELDS, "actions", "transition_ends", "next_states"), np.zeros(0, np.int32))
        floats = {name: np.zeros(0) for name in (*_PAIR_FIELDS, *_TRANSITION_FIELDS) if name not in indices}
        self._arrays = GraphArrays(self.counts, np.zeros((player_count + 1, 3)), np.zeros((0, 3)), **indices, **floats)
        self._append: Callable[..., None] | None = None

    @property
    def solving_bytes(self) -> int:
        """An estimate of the memory that solving takes, apart from the states' and observations' rows."""
        state_count, pair_count, transition_count = self.counts[[kernels.STATE, kernels.PAIRS, kernels.TRANSITIONS]]
        return int(_STATE_BYTES * state_count + _PAIR_BYTES * pair_count + _TRANSITION_BYTES * transition_count)

    def reserve(self, state_count: int, outcome_count: int) -> None:
        """Ensure capacity for `state_count` states in all, and for `outcome_count` more outcomes."""
        self._check_logged_rewards()
        if len(self._arrays.reward_rows) < outcome_count:
            self._arrays = self._arrays._replace(reward_rows=np.zeros((outcome_count, 3)))
        for names, size in (
            (_STATE_FIELDS, state_count),
            (_PAIR_FIELDS, self.counts[kernels.PAIRS] + outcome_count),
            (_TRANSITION_FIELDS, self.counts[kernels.TRANSITIONS] + outcome_count),
        ):
            for name in names:  # one at a time, so that only one array has two copies
                if len(array := getattr(self._arrays, name)) < size:
                    resized = np.zeros(2 * size, array.dtype)
                    if name != "reward_sums" or self.player_count == 2:  # untouched pages take no memory
                        resized[: len(array)] = array
                    self._arrays = self._arrays._replace(**{name: resized})

    def add_outcomes(self, outcomes: OutcomeArrays, count: int, first_state: int) -> None:
        """Call `reserve` first. The arrays must be contiguous, and of the same types in every call."""
        self._append = self._append or get_entry_point(kernels.append_outcomes, self._arrays, outcomes, 0, 0)
        self._append(self._arrays, outcomes, count, first_state)

    def build_graph(self, players: Array, observations: RowIndex, observation_indices: Array) -> StateGraph:
        """Raise UnsolvableError if the game has two players and is not constant-sum."""
        self._check_logged_rewards()
        arrays, pairs = self._arrays, slice(1, self.counts[kernels.PAIRS])
        root_size, transition_count = arrays.transition_ends[0], self.counts[kernels.TRANSITIONS]
        if not np.isfinite(arrays.rewards[pairs]).all():
            raise UnsolvableError("A reward is NaN or infinite.")
        arrays.transition_ends[: pairs.stop] -= root_size
        mdp = SparseMDP(
            pair_offsets=np.insert(arrays.pair_ends[: len(players)], 0, 0),
            signs=1 - 2 * players.astype(np.int8),
            rewards=arrays.rewards[pairs],
            termination_probabilities=arrays.termination_probabilities[pairs],
            allowed=np.ones(pairs.stop - 1, bool),
            transition_offsets=arrays.transition_ends[: pairs.stop],
            next_states=arrays.next_states[root_size:transition_count],
            probabilities=arrays.probabilities[root_size:transition_count],
        )
        initial_distribution = np.zeros(len(players))
        initial_distribution[arrays.next_states[:root_size]] = arrays.probabilities[:root_size]
        reward_sums = self._get_reward_sums(mdp._replace(rewards=arrays.reward_sums[pairs]))
        return StateGraph(
            mdp, initial_distribution, arrays.actions[pairs], observations, observation_indices, reward_sums
        )

    def _get_reward_sums(self, sum_mdp: SparseMDP) -> float | Array:
        if (total := self._reward_check.terminal_sum) is not None:
            return total
        if not sum_mdp.rewards.any():
            return 0.0
        if not self._reward_check.passed and not is_return_policy_independent(sum_mdp):
            raise UnsolvableError(
                f"{self.name} is not zero-sum or constant-sum: the sum of the two players' returns depends on "
                "their actions, so it has no minimax value."
            )
        return sum_mdp.rewards

    def _check_logged_rewards(self) -> None:
        if row_count := self.counts[kernels.REWARD_ROWS]:
            rows = self._arrays.reward_rows[:row_count]
            self._reward_check.update(rows[:, :2], rows[:, 2] > 0)
            self.counts[kernels.REWARD_ROWS] = 0
