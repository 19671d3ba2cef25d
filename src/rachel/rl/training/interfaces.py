"""What the training loop requires of an agent. To add an algorithm, implement `Trainable` and `Learner`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from rachel.core.jit import Array
from rachel.core.serialization.model_file import restore_arrays
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.policies import Policy
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.action_selection import ExplorationState

type StateDict = dict[str, Any]  # data that a model file can hold: arrays, scalars, lists and dicts
type IndexBounds = dict[str, tuple[int | Array, int | Array]]

INITIAL_EPSILON = 1.0  # at the start of an untrained agent's first round
RESTART_EPSILON = 0.6  # at the start of any other round


class Schedule(NamedTuple):
    """The inputs of a learner's hyperparameter schedules."""

    fraction: float  # of the round, from 0 to 1
    initial_epsilon: float
    stalled: bool = False  # the previous round did not beat the random policy

    def interpolate(self, start: float, end: float, end_fraction: float = 1.0) -> float:
        """Interpolate linearly from `start` to `end`, which is reached at `end_fraction` of the round."""
        return start + (end - start) * min(self.fraction / end_fraction, 1.0)


class Learner(ABC):
    """An algorithm bound to one batch of envs.

    Each step calls `act`, advances the batch and calls `learn`. `learn` is also called after each restart of the batch.
    """

    exploration: ExplorationState
    act: Callable[[], object]

    @abstractmethod
    def learn(self) -> None:
        """Learn from the step in the batch's buffers."""

    @abstractmethod
    def update_schedules(self, schedule: Schedule) -> None:
        """Set the hyperparameters for the next chunk of steps."""

    def finish_round(self) -> None:  # noqa: B027
        """Do any deferred work before the policy is evaluated."""

    @abstractmethod
    def get_index_bounds(self) -> IndexBounds:
        """Return the inclusive bounds of each array of `state_dict` that kernels use as indices."""

    def state_dict(self) -> dict[str, Array]:
        """Return the live arrays that a checkpoint holds besides the agent's parameters."""
        return {
            "epsilon": self.exploration.epsilon,
            "remaining_reward_signals": self.exploration.remaining_reward_signals,
            "last_reward": self.exploration.last_reward,
            "rng_state": self.exploration.rng_state,
            "repeat_counts": self.exploration.repeat_counts,
        }

    def load_state_dict(self, state: dict[str, Array]) -> None:
        for name, (low, high) in self.get_index_bounds().items():
            if (state[name] < low).any() or (state[name] > high).any():
                raise ValueError(f"{name} is out of range")
        restore_arrays(self.state_dict(), state)


class Trainable(Policy, Protocol):
    """`game_defaults` selects the default hyperparameters for a `rachel.Game`, whose steps are inexpensive, over the
    sample-efficient ones for other envs. `expected_steps` is the approximate length of the run."""

    seed: int
    steps: int
    notes: list[str]
    has_masks: bool | None
    can_diverge: bool  # if True, the trainer keeps the last finite parameters
    hidden_information: bool  # if True, it learns a mixed equilibrium strategy

    @property
    def spaces(self) -> Spaces: ...

    def supports(self, spaces: Spaces) -> bool: ...

    def get_default_budget(self, game_defaults: bool, compiled: bool) -> int: ...

    def get_num_envs(self, game_defaults: bool, expected_steps: int) -> int: ...

    def create_learner(self, batch: EnvBatch, game_defaults: bool, expected_steps: int, seed: int) -> Learner: ...

    def get_parameters(self) -> StateDict: ...

    def set_parameters(self, parameters: StateDict) -> None: ...

    def copy_with(self, parameters: StateDict) -> Policy: ...

    def has_finite_weights(self) -> bool: ...
