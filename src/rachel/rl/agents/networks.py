"""The base of NeuralQ and PPO: network shapes, input normalization, and weight sharing across slots."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rachel.core.jit import Array
from rachel.core.nn.network import (
    ACTIVATIONS,
    allocate_aligned,
    count_weights,
    create_inputs,
    create_network,
    create_weights,
    get_layer_matrices,
)
from rachel.core.nn.optimizers import Optimizer
from rachel.core.serialization.model_file import restore_arrays, validate_array
from rachel.core.validation import validate_choice, validate_int
from rachel.errors import RachelError
from rachel.games.game import Slots
from rachel.rl.agents.base import Agent
from rachel.rl.envs.spaces import ActionCodec, ObservationCodec, Spaces
from rachel.rl.kernels.observation_encoding import Normalizer, Workspace
from rachel.rl.kernels.popart import create_popart
from rachel.rl.kernels.trajectory_buffer import TrajectoryBuffer
from rachel.rl.training.interfaces import IndexBounds, StateDict

MAX_WEIGHTS = 50_000_000


def validate_layers(hidden: tuple[int, ...] | int | None, activation: str) -> tuple[int, ...] | None:
    """Return `hidden` as a tuple of layer sizes."""
    validate_choice("activation", activation, ACTIVATIONS)
    if hidden is None:
        return None
    sizes = tuple(hidden) if isinstance(hidden, list | tuple) else (hidden,)
    for size in sizes:
        validate_int("Each layer size in hidden", size)
    return sizes


class NetworkSpec:
    """The shape of an agent's networks, and the normalizer of their inputs."""

    def __init__(self, spaces: Spaces, use_slots: bool, hidden: tuple[int, ...], activation: str) -> None:
        self.hidden, self.activation, self.slots = hidden, activation, spaces.slots if use_slots else None
        size = spaces.observation.size
        slot_count, self.slot_actions, shared_size = self.slots or (0, 0, size)
        self.slot_size = (size - shared_size) // max(slot_count, 1)
        self.global_actions = spaces.action.count - slot_count * self.slot_actions + spaces.action.continuous_dim
        categories = spaces.observation.categories[np.r_[: self.slot_size, size - shared_size : size]]
        input_counts = np.maximum(categories, 1)
        self.slot_inputs = int(input_counts[: self.slot_size].sum())
        self.input_count = 2 * self.slot_inputs + int(input_counts.sum())
        if count_weights(self.get_layer_sizes(self.slot_actions + self.global_actions + 1)) > MAX_WEIGHTS:
            raise RachelError(
                f"A network of {self.input_count:,} inputs and layers {hidden} has more than {MAX_WEIGHTS:,} weights."
            )
        identity = np.zeros(len(categories), np.float32), np.ones(len(categories), np.float32)
        self.normalizer = Normalizer(categories, *identity, np.zeros((4, len(categories))))

    def get_layer_sizes(self, outputs: int) -> tuple[int, ...]:
        return self.input_count, *self.hidden, outputs

    def get_slot_count(self, spaces: Spaces) -> int:
        return (spaces.observation.size - self.slots.shared) // self.slot_size if self.slots else 0

    def get_slot_layout(self) -> tuple[int, int, int, list[int]]:
        """Return what must be equal for two specs to share weights."""
        return self.slot_size, self.slot_actions, self.global_actions, self.normalizer.categories.tolist()

    def get_normalizer_arrays(self) -> dict[str, Array]:
        return {"shift": self.normalizer.shift, "scale": self.normalizer.scale, "moments": self.normalizer.moments}

    def create_weights(self, outputs: int, rng: np.random.Generator, zero_last_layer: bool = True) -> Array:
        """With a zero last layer, all actions start equal, whatever the scale of the rewards."""
        weights = copy_aligned(create_weights(self.get_layer_sizes(outputs), self.activation, rng))
        if zero_last_layer:
            get_layer_matrices(self.get_layer_sizes(outputs), weights)[-1][:] = 0
        return weights

    def load_weights(self, stored: object, outputs: int, extra_count: int = 0) -> Array:
        count = count_weights(self.get_layer_sizes(outputs)) + extra_count
        return copy_aligned(validate_array(stored, "weights", (count,), np.float32))

    def create_workspace(self, spaces: Spaces, samples: int, slot_outputs: int, global_outputs: int) -> Workspace:
        slot_count = self.get_slot_count(spaces)
        rows = samples * max(slot_count, 1)
        network = create_network(self.get_layer_sizes(slot_outputs + global_outputs), self.activation, rows)
        inputs, outputs, gradients = create_inputs(rows, self.input_count), network.outputs, network.output_gradients
        if slot_count:
            outputs, gradients = np.zeros((2, samples, slot_count * slot_outputs + global_outputs), np.float32)
        sizes = slot_count, self.slot_size, self.slot_inputs, slot_outputs
        indices = [np.zeros(shape, np.int64) for shape in (samples + 1, samples + 1, (samples, slot_count), rows + 1)]
        arrays: list[Array] = [*indices, np.zeros(rows + 1, np.float32), outputs, gradients]
        return Workspace(network, inputs, inputs.ravel(), self.normalizer, *sizes, *arrays)


class NetworkAgent(Agent):
    """With slots, the weights are independent of the slot count, so the agent can play any size of the game."""

    can_diverge = True
    hidden: tuple[int, ...] | None
    slots: bool
    network_spec: NetworkSpec
    weights: Array
    popart: Array

    def _create_network_spec(self, spaces: Spaces, hidden: tuple[int, ...] | None, activation: str) -> None:
        if hidden is None:
            hidden = (32, 32) if self.slots and spaces.slots else (128, 128) if spaces.players > 1 else (64, 64)
        self.network_spec, self.popart = NetworkSpec(spaces, self.slots, hidden, activation), create_popart()
        self._spaces_by_slot_count: dict[int, Spaces] = {}
        self._clear_policy_cache()

    def get_parameters(self) -> StateDict:
        spec = self.network_spec
        layers = {"hidden": spec.hidden, "activation": spec.activation}
        return layers | {"scaling": spec.get_normalizer_arrays(), "weights": self.weights, "popart": self.popart}

    def set_parameters(self, parameters: StateDict) -> None:
        """Load all but the weights, whose shapes the subclass knows."""
        activation = parameters["activation"]
        self._create_network_spec(self.spaces, validate_layers(parameters["hidden"], activation), activation)
        restore_arrays(self.network_spec.get_normalizer_arrays(), parameters["scaling"])
        restore_arrays({"popart": self.popart}, parameters)

    def describe(self) -> str:
        spec = self.network_spec
        sharing = f", shared across {spec.get_slot_count(self.spaces)} slots" if spec.slots else ""
        return f"a network with {'-'.join(map(str, spec.hidden)) or 'no'} hidden units{sharing}"

    def supports(self, spaces: Spaces) -> bool:
        spec = self.network_spec
        if spec.slots is None or spaces.slots is None or self.spaces.is_compatible(spaces):
            return self.spaces.is_compatible(spaces)
        return spec.get_slot_layout() == NetworkSpec(spaces, True, spec.hidden, spec.activation).get_slot_layout()

    def _infer_spaces(self, observation: Any) -> Spaces:
        """An observation of another length implies another slot count."""
        spaces, spec = self.spaces, self.network_spec
        if spec.slots is None or len(spaces.observation.space.shape or ()) != 1 or np.ndim(observation) == 0:
            return spaces
        size = np.shape(observation)[-1]
        count, remainder = divmod(size - spec.slots.shared, spec.slot_size)
        if size == spaces.observation.size or remainder or count < 1:
            return spaces
        if count not in self._spaces_by_slot_count:
            slot_categories, shared_categories = np.split(spec.normalizer.categories, [spec.slot_size])
            categories = np.r_[np.tile(slot_categories, count), shared_categories]
            space = (
                gym_spaces.MultiDiscrete(categories) if categories.any() else gym_spaces.Box(-np.inf, np.inf, (size,))
            )
            action = ActionCodec(gym_spaces.Discrete(count * spec.slot_actions + spec.global_actions))
            self._spaces_by_slot_count[count] = replace(
                spaces, observation=ObservationCodec(space), action=action, slots=Slots(count, *spec.slots[1:])
            )
        return self._spaces_by_slot_count[count]


def copy_aligned(weights: Array) -> Array:
    result = allocate_aligned(weights.size, np.float32)
    result[:] = weights
    return result


def get_optimizer_arrays(prefix: str, optimizer: Optimizer) -> dict[str, Array]:
    return {
        f"{prefix}.first_moment": optimizer.velocity,
        f"{prefix}.second_moment": optimizer.squares,
        f"{prefix}.steps": optimizer.steps,
    }


def get_buffer_arrays(buffer: TrajectoryBuffer) -> dict[str, Array]:
    return {
        "buffer.write_counts": buffer.write_counts,
        "buffer.head_rows": buffer.head_rows,
        "buffer.observations": buffer.observations,
        "buffer.legal": buffer.legal,
        "buffer.player": buffer.player,
        "buffer.actions": buffer.actions,
        "buffer.continuous_actions": buffer.continuous_actions,
        "buffer.rewards": buffer.rewards,
        "buffer.outcome": buffer.outcome,
    }


def get_buffer_bounds(buffer: TrajectoryBuffer, max_write_count: int) -> IndexBounds:
    first_rows = np.arange(len(buffer.head_rows)) * buffer.capacity
    return {
        "buffer.write_counts": (0, max_write_count),
        "buffer.head_rows": (first_rows, first_rows + min(max_write_count, buffer.capacity - 1)),
        "buffer.player": (0, buffer.rewards.shape[1] - 1),
        "buffer.actions": (0, max(buffer.legal.shape[1] - 1, 0)),
    }
