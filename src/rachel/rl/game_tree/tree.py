"""A game's tree in sequence form, and the exact evaluation of a policy on it.

A view is what the acting player is given: its seat, its observation and its mask. An information set is a player's
whole history of views and own actions, so the tree has perfect recall even if the observation does not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array
from rachel.games.observations import format_observation
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels import cfr as kernels
from rachel.rl.kernels.cfr import PolicyLayout, SequenceForm

_ROUNDING_ERROR = 1e-14  # relative to the range of returns


class Views(NamedTuple):
    players: Array  # (views,)
    observations: Array  # (views, observation_size)
    legal: Array  # (views, actions)


class PolicyGrade(NamedTuple):
    """For a policy that plays every seat."""

    exploitability: float  # NashConv / players: the mean gain of a player who switches to a best response
    returns: Array  # (players,)


@dataclass
class GameTree:
    spaces: Spaces
    form: SequenceForm
    views: Views
    view_indices: Array  # (information_sets,)
    terminal_probabilities: Array  # (terminals,): Σ chance probability
    terminal_lengths: Array  # (terminals,): Σ chance probability · steps
    node_count: int
    return_range: float
    is_constant_sum: bool
    get_observation: Callable[[int], object]  # what `observe` returned for a view

    @property
    def has_perfect_recall(self) -> bool:
        """Whether each view identifies its information set."""
        return len(self.view_indices) == len(self.views.players)

    @cached_property
    def sequence_count(self) -> int:
        return self.spaces.players + int(self.form.action_counts.sum())

    @cached_property
    def view_layout(self) -> PolicyLayout:
        """The layout of a policy that depends on the view alone: `probabilities[views.legal]`."""
        sizes = np.zeros(len(self.views.players), np.int32)
        sizes[self.view_indices] = self.form.action_counts
        starts, order = sizes.cumsum(dtype=np.int32) - sizes, np.argsort(self.views.players, kind="stable")
        offsets = np.searchsorted(self.views.players[order], np.arange(self.spaces.players + 1))
        return PolicyLayout(offsets, starts[order], sizes[order], starts[self.view_indices])

    @cached_property
    def history_layout(self) -> PolicyLayout:
        """The layout of a policy that depends on the information set."""
        starts = self.form.first_sequences - np.int32(self.spaces.players)
        return PolicyLayout(self.form.player_offsets, starts, self.form.action_counts, starts)

    def compute_plans(self, policy: Array, layout: PolicyLayout) -> Array:
        plans = np.zeros(self.sequence_count)
        for player in range(self.spaces.players):
            kernels.compute_plan(self.form, layout, policy, player, plans)
        return plans

    def grade_policy(self, policy: Array, layout: PolicyLayout) -> PolicyGrade:
        plans, values = self.compute_plans(policy, layout), np.zeros(self.sequence_count)
        returns, best_returns = np.zeros((2, self.spaces.players))
        for player, payoffs in enumerate(self.form.payoffs):
            kernels.compute_terminal_values(self.form, payoffs, plans, player, values)
            returns[player] = (values * plans).sum()
            best_returns[player] = kernels.compute_best_response_value(self.form, player, values)
        gain, error = float((best_returns - returns).mean()), _ROUNDING_ERROR * self.return_range
        return PolicyGrade(gain if gain > error else 0.0, np.where(np.abs(returns) > error, returns, 0.0))

    def compute_length(self, policy: Array) -> float:
        """Return the expected number of steps under a policy in `view_layout`."""
        plans, values = self.compute_plans(policy, self.view_layout), np.zeros(self.sequence_count)
        kernels.compute_terminal_values(self.form, self.terminal_lengths, plans, 0, values)
        return float((values * plans).sum())

    def format_history(self, information_set: int) -> str:
        """Return the player's observations and actions, up to the observation of `information_set`."""
        first_sequences, parts = self.form.first_sequences, []
        while True:
            observation = self.get_observation(int(self.view_indices[information_set]))
            parts.append(f"observes {format_observation(observation)}")
            if (sequence := self.form.parents[information_set]) < self.spaces.players:
                return ", ".join(reversed(parts))
            information_set = int(np.where(first_sequences <= sequence, first_sequences, -1).argmax())
            actions = np.flatnonzero(self.views.legal[self.view_indices[information_set]])
            parts.append(f"plays {actions[sequence - first_sequences[information_set]]}")
