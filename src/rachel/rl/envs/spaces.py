"""An env's action space as kernels read it, and `Spaces`: all that an agent knows about an env."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from rachel.core.jit import Array
from rachel.core.validation import validate_int
from rachel.errors import RachelError
from rachel.games.game import Slots
from rachel.games.observation_schema import restore_schema
from rachel.games.observations import ObservationEncoder
from rachel.rl.envs.observation_codec import MAX_OBSERVATION_SIZE, ObservationCodec, get_categories
from rachel.rl.kernels.step_buffers import StepBuffers, create_step_buffers

MAX_ACTIONS = 100_000
Space = spaces.Space[Any]


class ActionCodec:
    """A discrete action is one number from 0; MultiDiscrete actions are numbered jointly. A continuous
    action is a row of numbers, where -1 and 1 stand for the space's bounds."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.count = self.continuous_dim = 0
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.continuous_dim = math.prod(space.shape)
            low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
            bounded = np.isfinite(low) & np.isfinite(high)
            low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
            self.center, self.radius = (high + low) / 2, (high - low) / 2
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            sizes, self.starts = get_categories(space)
            self.sizes = tuple(np.where(sizes == 0, 2, sizes).tolist())
            self.count = math.prod(self.sizes)
            if not 0 < self.count <= MAX_ACTIONS:
                raise RachelError(f"{space} has {self.count:,} actions, and the limit is {MAX_ACTIONS:,}.")
        else:
            raise RachelError(
                f"No agent can choose actions from {space}. They may be Discrete, MultiDiscrete, MultiBinary "
                "or, for PPO, a Box of floats."
            )

    @cached_property
    def table(self) -> Array:
        """Each discrete action in the env's format, by index."""
        parts = np.stack(np.unravel_index(np.arange(self.count), self.sizes), axis=1) + self.starts
        return parts.astype(self.space.dtype).reshape(self.count, *self.space.shape)

    def decode(self, actions: Array, continuous_actions: Array) -> Array:
        """Return a batch of actions in the env's format."""
        if self.count:
            return self.table[actions]
        scaled = (self.center + self.radius * continuous_actions).reshape(len(continuous_actions), *self.space.shape)
        return np.minimum(np.maximum(scaled, self.space.low), self.space.high).astype(self.space.dtype)

    def encode(self, action: Any, buffers: StepBuffers, env_index: int) -> None:
        try:
            if self.continuous_dim:
                buffers.continuous_actions[env_index] = (np.ravel(action) - self.center) / np.where(
                    self.radius, self.radius, 1
                )
            elif len(self.sizes) == 1 and isinstance(action, int) and 0 <= action - self.starts[0] < self.count:
                buffers.actions[env_index] = action - self.starts[0]
            else:
                buffers.actions[env_index] = np.ravel_multi_index(tuple(np.ravel(action) - self.starts), self.sizes)
        except (ValueError, TypeError) as error:
            raise RachelError(f"The action {action!r} is not in {self.space}.") from error

    def legal(self, mask: Any, rows: int) -> Array:
        """Return masks as (rows, actions). A MultiDiscrete mask may have a part for each of its dimensions."""
        if len(self.sizes) > 1 and isinstance(mask, tuple):
            mask = _concatenate_mask(mask)
        legal = np.atleast_2d(np.asarray(mask) != 0)
        if len(self.sizes) > 1 and legal.shape[-1] == sum(self.sizes):
            joint = np.ones((len(legal), 1), bool)
            for part in np.split(legal, np.cumsum(self.sizes)[:-1], axis=1):
                joint = (joint[:, :, None] & part[:, None, :]).reshape(len(legal), -1)
            legal = joint
        if legal.shape not in ((rows, self.count), (1, self.count)):
            raise RachelError(f"The mask has shape {np.shape(mask)}, but there are {self.count} actions.")
        return np.ascontiguousarray(legal) if len(legal) == rows else np.repeat(legal, rows, axis=0)


def _concatenate_mask(mask: Any) -> Array:
    """The parts of a mask end to end. They nest as deep as the space has axes."""
    if isinstance(mask, tuple):
        return np.concatenate([_concatenate_mask(part) for part in mask], axis=-1)
    return np.atleast_1d(mask)


@dataclass(frozen=True)
class Spaces:
    """All that an agent is told about an env."""

    observation: ObservationCodec
    action: ActionCodec
    players: int = 1
    slots: Slots | None = None

    def __post_init__(self) -> None:
        validate_int("players", self.players, 1, 64)
        if self.slots is None:
            return
        if not isinstance(self.slots, Slots):
            raise RachelError(f"slots must be a rachel.Slots, not {self.slots!r}.")
        count, actions, shared = self.slots
        validate_int("The number of slots", count)
        validate_int("The actions of a slot", actions, 0, self.action.count // count)
        validate_int("The shared values of slots", shared, 0, self.observation.size - count)
        slot_categories = self.observation.categories[: self.observation.size - shared]
        if (
            slot_categories.size % count
            or (slot_categories.reshape(count, -1) != slot_categories[: slot_categories.size // count]).any()
        ):
            raise RachelError(f"The observation's {slot_categories.size} values do not form {count} equal slots.")

    def __str__(self) -> str:
        return f"observations {self.observation} and actions {self.action.space}"

    def create_step_buffers(self, count: int) -> StepBuffers:
        return create_step_buffers(
            count, self.observation.size, self.action.count, self.action.continuous_dim, self.players
        )

    def extract_mask(self, observation: Any) -> Any:
        """The mask of a Dict observation that carries one, as PettingZoo's do."""
        space = self.observation.space
        if not isinstance(space, spaces.Dict) or "action_mask" not in space.spaces:
            return None
        return (
            observation["action_mask"]
            if isinstance(observation, Mapping)
            else [each["action_mask"] for each in observation]
        )

    def is_compatible(self, other: Spaces) -> bool:
        """Whether an agent made for one can act in the other. Bounds of observations may differ."""
        first, second = self.observation, other.observation
        return (
            [(path, leaf.shape) for path, leaf in first.leaves] == [(path, leaf.shape) for path, leaf in second.leaves]
            and np.array_equal(first.categories, second.categories)
            and np.array_equal(first.starts, second.starts)
            and first.encoder.get_layout() == second.encoder.get_layout()
            and _get_comparison_key(self.action.space) == _get_comparison_key(other.action.space)
        )

    def to_state(self) -> dict[str, Any]:
        schema, is_wide = self.observation.encoder.get_layout()
        return {
            "observation": _space_to_state(self.observation.space),
            "observation_schema": schema and schema.to_state(),
            "wide_observations": is_wide,
            "action": _space_to_state(self.action.space),
            "players": self.players,
            "slots": self.slots and list(self.slots),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Spaces:
        schema = state.get("observation_schema") and restore_schema(state["observation_schema"], MAX_OBSERVATION_SIZE)
        encoder = ObservationEncoder(schema or None, bool(state.get("wide_observations")))
        observation = ObservationCodec(_space_from_state(state["observation"]), encoder)
        action = ActionCodec(_space_from_state(state["action"]))
        return cls(observation, action, state["players"], Slots(*state["slots"]) if state["slots"] else None)


def _get_comparison_key(space: Any) -> Any:
    """Gymnasium holds MultiBinary(3) and MultiBinary([3]) to differ, and a file keeps only the shape."""
    return space.shape if isinstance(space, spaces.MultiBinary) else space


def _space_to_state(space: Any) -> list[Any]:
    if isinstance(space, spaces.Tuple):
        return ["Tuple", [_space_to_state(part) for part in space]]
    if isinstance(space, spaces.Dict):
        return ["Dict", [[key, _space_to_state(part)] for key, part in space.items()]]
    if isinstance(space, spaces.Box):
        return ["Box", space.low, space.high]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start), np.dtype(space.dtype).name]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec, space.start]
    return ["MultiBinary", np.zeros(space.shape, np.int8)]


def _space_from_state(state: list[Any]) -> Space:
    match state:
        case ["Tuple", parts]:
            return spaces.Tuple([_space_from_state(part) for part in parts])
        case ["Dict", parts]:
            return spaces.Dict([(key, _space_from_state(part)) for key, part in parts])
        case ["Box", low, high]:
            return spaces.Box(low, high, dtype=low.dtype)
        case ["Discrete", count, start, dtype]:
            return spaces.Discrete(count, start=start, dtype=np.dtype(dtype).type)
        case ["MultiDiscrete", counts, starts]:
            return spaces.MultiDiscrete(counts, dtype=counts.dtype, start=starts)
        case ["MultiBinary", example]:
            return spaces.MultiBinary(example.size if example.ndim == 1 else example.shape)
    raise ValueError("unknown type of space")
