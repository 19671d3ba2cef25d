"""Policies derived from others. None reads more than the policy that it wraps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rachel.core.random import derive_seed
from rachel.rl.analysis.sampling import get_episode_indices
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.policies import Policy, RandomPolicy
from rachel.rl.kernels.step_buffers import StepBuffers


class RotatingPolicy(NamedTuple):
    """In game k, `policy` takes seat k % players, and `opponent` takes the others."""

    policy: Policy
    opponent: Policy

    @property
    def policies(self) -> Sequence[Policy]:
        return self.policy, self.opponent

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        select = _bind_switch((self.opponent, self.policy), batch, buffers, seed)
        return lambda: select(buffers.player == get_episode_indices(batch) % batch.spaces.players)


class EpsilonPolicy(NamedTuple):
    """Plays a random legal action with probability `epsilon`."""

    policy: Policy
    epsilon: float

    @property
    def policies(self) -> Sequence[Policy]:
        return (self.policy,)

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        select, rng = _bind_switch((self.policy, RandomPolicy()), batch, buffers, seed), np.random.default_rng(seed)
        return lambda: select(rng.random(len(batch)) < self.epsilon)


class OverridePolicy(NamedTuple):
    """If `is_forced`, plays `action` whenever it is legal. Otherwise replaces it by another legal one at random."""

    policy: Policy
    action: int
    is_forced: bool

    @property
    def policies(self) -> Sequence[Policy]:
        return (self.policy,)

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        select, rng = self.policy.bind(batch, buffers, derive_seed(seed)), np.random.default_rng(seed)

        def select_actions() -> None:
            select()
            if self.is_forced:
                buffers.actions[buffers.active & buffers.legal[:, self.action]] = self.action
                return
            rows = buffers.active & (buffers.actions == self.action)
            scores = buffers.legal[rows] * rng.uniform(1, 2, buffers.legal[rows].shape)
            scores[:, self.action] = 0.5  # it remains if no other action is legal
            buffers.actions[rows] = scores.argmax(axis=1)

        return select_actions


def _bind_switch(
    policies: Sequence[Policy], batch: EnvBatch, buffers: StepBuffers, seed: int
) -> Callable[[np.ndarray], None]:
    """Return a function that takes each env's index into `policies`, and writes the actions."""
    own_buffers = buffers._replace(active=np.zeros_like(buffers.active), actions=np.zeros_like(buffers.actions))
    selectors = [policy.bind(batch, own_buffers, derive_seed(seed, index)) for index, policy in enumerate(policies)]

    def select_actions(policy_indices: np.ndarray) -> None:
        for index, selector in enumerate(selectors):
            if np.logical_and(buffers.active, policy_indices == index, out=own_buffers.active).any():
                selector()
                np.copyto(buffers.actions, own_buffers.actions, where=own_buffers.active)

    return select_actions
