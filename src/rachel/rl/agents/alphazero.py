"""AlphaZero (Silver and others 2018), with Gumbel search in self-play (Danihelka and others 2022)."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_bool, validate_float, validate_int, validate_optional_int
from rachel.errors import RachelError
from rachel.rl.agents.alphazero_learner import SelfPlayLearner, SelfPlaySettings
from rachel.rl.agents.inference import BoundPolicy
from rachel.rl.agents.networks import NetworkAgent, validate_layers
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels import alphazero as kernels
from rachel.rl.kernels.action_selection import ExplorationState
from rachel.rl.kernels.mcts_tree import Wave
from rachel.rl.kernels.step_buffers import StepBuffers
from rachel.rl.search.game_profile import get_game_profile
from rachel.rl.search.mcts import SearchPolicy, validate_searchable
from rachel.rl.search.tree_search import MAX_SIMULATIONS, SearchOptions, get_default_gamma
from rachel.rl.training.interfaces import Learner, StateDict

_EXPLORATION, _FIRST_PLAY_PENALTY, _Q_SCALE = 0.75, 0.1, 0.2
_STEPS_PER_SECOND_COMPILED, _STEPS_PER_SECOND_PYTHON = 25_000, 300  # only to size a run with a budget in seconds
_MIN_BATCH_STEPS, _MIN_ENVS, _MAX_ENVS = 1000, 8, 768
_TRAINING_LEAVES = 16  # for each move in self-play. A simulation adds a leaf for each enumerated outcome
_MAX_PIECE_CODE, _MIN_BOARD_CELLS = 3, 9
_MANUAL_LOOP_ERROR = "AlphaZero learns by searching with a game's rules, so it has no manual loop. Use learn(game)."


class AlphaZero(NetworkAgent):
    """A network that guides a tree search, and learns from that search in self-play. It needs perfect information.

    `act` is the network alone. `search_action` and `rachel.evaluate` search with `simulations`. `gamma` defaults to 1
    with several players, and to 0.99 with one. docs/search.md describes every option.
    """

    command_name = "alphazero"
    has_stochastic_policy = True
    _search_policy: SearchPolicy | None

    def __init__(
        self,
        *,
        simulations: int = 10_000,
        training_simulations: int | None = None,
        gamma: float | None = None,
        hidden: tuple[int, ...] | int | None = None,
        activation: str = "relu",
        slots: bool = True,
        learning_rate: float = 2e-3,
        batch_size: int = 256,
        replay_ratio: float = 8.0,
        td_lambda: float = 0.8,
        envs: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(1.0 if gamma is None else gamma, seed, envs)
        self.hidden, self.activation = validate_layers(hidden, activation), activation
        validate_int("simulations", simulations, 1, MAX_SIMULATIONS)
        validate_optional_int("training_simulations", training_simulations, 2, 10_000)
        validate_bool("slots", slots)
        validate_float("learning_rate", learning_rate, 0, exclusive_minimum=True)
        validate_int("batch_size", batch_size, 2, 65_536)
        validate_float("replay_ratio", replay_ratio, 0, 1000, exclusive_minimum=True)
        validate_float("td_lambda", td_lambda, 0, 1)
        self.gamma = gamma  # type: ignore[assignment]
        self.simulations, self.training_simulations, self.slots = simulations, training_simulations, slots
        self.learning_rate, self.batch_size = learning_rate, batch_size
        self.replay_ratio, self.td_lambda = replay_ratio, td_lambda
        self._is_game_compiled = True

    def search_action(self, game: object, state: object, simulations: int | None = None) -> int:
        """Return the action that a search from `state` prefers. `state` is not changed."""
        policy = self._search_policy = self._search_policy or self.create_search_policy()
        return policy.search_action(game, state, self.simulations if simulations is None else simulations)

    def create_search_policy(self, simulations: int | None = None) -> SearchPolicy:
        """Return this agent as a policy that searches. The agent's own `bind` plays the network alone."""
        return _NetworkSearch(self, self.simulations if simulations is None else simulations)

    def create_search_options(self, spaces: Spaces, simulations: int, weights: Array, gumbel: bool) -> SearchOptions:
        def bind_evaluator(wave: Wave) -> Callable[[], object]:
            return bind(kernels.evaluate_leaves, self._create_model(spaces, len(wave.legal), weights), wave)

        gamma = self.gamma or get_default_gamma(spaces.players)
        return SearchOptions(simulations, gamma, _EXPLORATION, _FIRST_PLAY_PENALTY, bind_evaluator, gumbel, _Q_SCALE)

    def _clear_policy_cache(self) -> None:
        super()._clear_policy_cache()
        self._search_policy = None

    def prepare(self, env: object, steps: int | None = None) -> Self:
        raise RachelError(_MANUAL_LOOP_ERROR)

    def validate_env(self, env_factory: EnvFactory) -> None:
        runner = validate_searchable("AlphaZero", env_factory)
        self._is_game_compiled = runner.compiled
        if self._spaces is None:
            observations = get_game_profile(runner, env_factory.spaces).observations
            self._input_categories = _infer_categories(env_factory.spaces, observations)

    def supports(self, spaces: Spaces) -> bool:
        return spaces.players == self.spaces.players and super().supports(spaces)

    def get_output_count(self) -> int:
        return self.network_spec.slot_actions + self.network_spec.global_actions + self.spaces.players

    def _create_network_spec(self, spaces: Spaces, hidden: tuple[int, ...] | None, activation: str) -> None:
        codec = copy(spaces.observation)
        codec.categories = codec.categories if spaces.slots else self._input_categories
        super()._create_network_spec(replace(spaces, observation=codec), hidden, activation)

    def _initialize_parameters(self, spaces: Spaces) -> None:
        default_hidden = (64, 64) if self.slots and spaces.slots else (256, 128)
        self._create_network_spec(spaces, default_hidden if self.hidden is None else self.hidden, self.activation)
        spec, self.value_head = self.network_spec, np.array([1.0, 0.0])
        output_count = spec.slot_actions + spec.global_actions + spaces.players
        self.weights = spec.create_weights(output_count, np.random.default_rng(self.seed))

    def get_parameters(self) -> StateDict:
        return super().get_parameters() | {"value_head": self.value_head, "categories": self._input_categories}

    def set_parameters(self, parameters: StateDict) -> None:
        self._input_categories = validate_array(parameters["categories"], "categories", (None,), np.int64).copy()
        limits = np.maximum(self.spaces.observation.categories, _MAX_PIECE_CODE + 1)
        if not self.spaces.slots and not np.array_equal(self._input_categories, self._input_categories.clip(0, limits)):
            raise ValueError("categories is out of range")
        super().set_parameters(parameters)
        self.weights = self.network_spec.load_weights(parameters["weights"], self.get_output_count())
        self.value_head = validate_array(parameters["value_head"], "value_head", (2,), np.float64).copy()
        validate_float("value_head[0]", self.value_head[kernels.VALUE_SCALE], 0, exclusive_minimum=True)

    def has_finite_weights(self) -> bool:
        return bool(np.isfinite(self.weights).all())

    def _create_model(self, spaces: Spaces, samples: int, weights: Array) -> kernels.Model:
        spec = self.network_spec
        workspace = spec.create_workspace(spaces, samples, spec.slot_actions, spec.global_actions + spaces.players)
        return kernels.Model(workspace, weights, self.value_head)

    def _bind_policy(
        self, spaces: Spaces, buffers: StepBuffers, exploration: ExplorationState, explore: bool, masked: bool
    ) -> BoundPolicy:
        model = self._create_model(spaces, len(buffers.actions), self.weights)
        probabilities = np.zeros(buffers.legal.shape, np.float32)
        select = bind(kernels.select_actions, model, buffers, probabilities, exploration.rng_state, explore)
        return BoundPolicy(buffers, exploration, select, lambda: probabilities)

    def get_default_budget(self, game_defaults: bool, compiled: bool) -> int:
        return 30_000 if compiled else 1000

    def _get_expected_steps(self, expected_steps: int) -> int:
        rate = _STEPS_PER_SECOND_COMPILED if self._is_game_compiled else _STEPS_PER_SECOND_PYTHON
        return int(rate * seconds) if (seconds := self.budget[1]) else expected_steps

    def get_num_envs(self, game_defaults: bool, expected_steps: int) -> int:
        return self.envs or min(max(self._get_expected_steps(expected_steps) // _MIN_BATCH_STEPS, _MIN_ENVS), _MAX_ENVS)

    def create_learner(self, batch: EnvBatch, game_defaults: bool, expected_steps: int, seed: int) -> Learner:
        if not isinstance(batch, GameBatch):
            raise RachelError(_MANUAL_LOOP_ERROR)
        model = self._create_model(batch.spaces, self.batch_size, self.weights)
        profile = get_game_profile(batch.runner, batch.spaces)
        min_simulations = min(max(batch.spaces.action.count, 2), _TRAINING_LEAVES)
        simulations = self.training_simulations or max(_TRAINING_LEAVES // profile.max_outcomes, min_simulations)
        if not model.workspace.normalizer.moments.any():  # the first run fixes the scales of inputs and values
            kernels.fit_normalizer(model.workspace, profile.observations)
            self.value_head[:] = (profile.win_value, 1) if profile.win_value < np.inf else (profile.return_scale, 0)
        settings = SelfPlaySettings(
            self.learning_rate, self.replay_ratio, self.td_lambda, self._get_expected_steps(expected_steps), seed
        )
        return SelfPlayLearner(
            batch,
            model,
            lambda weights: self.create_search_options(batch.spaces, simulations, weights, True),
            settings,
        )


def _infer_categories(spaces: Spaces, observations: Array) -> Array:
    """Return each column's category count. If most columns are a board's piece codes, they are one-hot encoded."""
    categories = spaces.observation.categories.astype(np.int64)
    is_code = (categories == 0) & np.isin(observations, range(_MAX_PIECE_CODE + 1)).all(axis=0)
    max_codes = observations.max(axis=0)[is_code]
    if np.count_nonzero(max_codes > 1) >= max(_MIN_BOARD_CELLS, len(categories) / 2):
        categories[is_code] = max_codes.max() + 1
    return categories


class _NetworkSearch(SearchPolicy):
    name = "AlphaZero"

    def __init__(self, agent: AlphaZero, simulations: int) -> None:
        super().__init__(simulations, agent.seed)
        self.agent, self.spaces = agent, agent.spaces

    def prepare_env(self, env_factory: EnvFactory) -> None:
        env_factory.adopt_encoding(self.spaces)

    def create_options(self, spaces: Spaces, simulations: int) -> SearchOptions:
        self.agent.validate_spaces(spaces)
        return self.agent.create_search_options(spaces, simulations, self.agent.weights, False)
