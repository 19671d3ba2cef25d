"""Resolving a game, env, constructor or id into an `EnvFactory`."""

import json
import math
import weakref
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from rachel.core.validation import construct_from_options, format_suggestion, get_options, validate_int
from rachel.errors import RachelError
from rachel.games import BUILT_IN_GAMES, Game, make_builtin_game
from rachel.games.observations import ObservationEncoder, ObservationMismatchError
from rachel.games.openspiel import OPENSPIEL_PREFIX, OpenSpielGame, is_openspiel_game, load_openspiel_game
from rachel.rl.compiler.runner import GameRunner, wrap_rules_error
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.envs.gymnasium_batch import GymnasiumBatch
from rachel.rl.envs.loader import load_from_file, split_reference
from rachel.rl.envs.pettingzoo_batch import (
    PettingZooBatch,
    convert_to_aec,
    find_pettingzoo_id,
    get_pettingzoo_registry,
    get_pettingzoo_spaces,
    is_pettingzoo,
    make_pettingzoo_env,
)
from rachel.rl.envs.spaces import ActionCodec, ObservationCodec, Spaces
from rachel.rl.envs.vector_batch import VectorBatch

_MAX_WIDENINGS = 8
_MAX_BATCH_VALUES = 1 << 18  # limits num_envs for large observations, so that a batch fits the CPU cache


class EnvFactory:
    """Creates batches of an env.

    `env_spec` is the name and options that a model file stores. `make` creates further instances; without it,
    every batch shares `env`.
    """

    def __init__(
        self, env: Any, make: Callable[[], object] | None = None, env_spec: dict[str, Any] | None = None
    ) -> None:
        env = OpenSpielGame(env) if is_openspiel_game(env) else _unwrap_game(env) or convert_to_aec(env)
        self.env, self.make = env, make
        self.game: Game | None = env._turn_based if isinstance(env, Game) else None
        self._outliers: list[object] | None = []  # observations that did not fit. None once an agent fixes the encoding
        self._set_spaces(_get_spaces(self.game or env))
        if make and not self.game:  # the caller has no reference with which to close it
            weakref.finalize(self, env.close)
        self.env_spec = env_spec or _get_env_spec(env)
        spec = getattr(env, "spec", None)
        self.name: str = spec.id if spec and not self.game else type(getattr(env, "unwrapped", env)).__name__
        if is_pettingzoo(env):  # most of its classes are called raw_env
            self.name = getattr(env, "metadata", {}).get("name", self.name)
        if isinstance(env, OpenSpielGame):
            self.name = env.env_id
        threshold = getattr(spec, "reward_threshold", None)
        self.reward_threshold: float = -math.inf if threshold is None else threshold
        self.replay_hint = "The same seed replays it."

    def _set_spaces(self, spaces: Spaces) -> None:
        codec = spaces.observation
        self.spaces = replace(spaces, slots=None) if codec.encoder.is_wide else spaces
        self.runner = GameRunner(self.game, codec.encoder, codec.size) if self.game else None

    def adopt_encoding(self, spaces: Spaces) -> None:
        """Encode observations as a trained agent expects, if this env's observations fit that encoding."""
        self._outliers, codec, expected = None, self.spaces.observation, spaces.observation
        if codec.encoder.get_layout() == expected.encoder.get_layout():
            return
        if self.game is None or self.game.observations is not None:
            adopted = ObservationCodec(codec.space, ObservationEncoder(None, expected.encoder.is_wide))
        else:
            adopted, rows = expected, np.zeros((1, expected.size), np.float32)
            try:
                for observation in self.game._observation_samples:
                    expected.encoder.write(rows, 0, observation)
            except ValueError:
                return  # the agent reports that the spaces differ
        self._set_spaces(replace(self.spaces, observation=adopted))

    def run_with_widening[Result](self, operation: Callable[[], Result]) -> Result:
        """Run `operation`. If a game's observation does not fit the inferred encoding, widen that and run it again."""
        while True:
            try:
                return operation()
            except ObservationMismatchError as error:
                if self.game is None or self._outliers is None or len(self._outliers) == _MAX_WIDENINGS:
                    raise
                self._outliers.append(deepcopy(error.observation))
                space, encoder = self.spaces.observation.space, ObservationEncoder(is_wide=True)
                if self.game.observations is None:
                    try:
                        encoder = ObservationEncoder.from_samples(self.game._observation_samples + self._outliers)
                    except TypeError as cause:
                        raise wrap_rules_error(self.name, cause, "observing") from error
                    space = encoder.create_space()
                self._set_spaces(replace(self.spaces, observation=ObservationCodec(space, encoder)))

    @property
    def compiled(self) -> bool:
        """Whether the env is a game whose rules compiled."""
        return self.runner is not None and self.runner.compiled

    @property
    def shares_env(self) -> bool:
        """Whether all batches share one env, so that stepping one invalidates the others."""
        return self.game is None and (self.make is None or isinstance(self.env, VectorEnv))

    def get_num_envs(self, requested: int) -> int:
        if isinstance(self.env, VectorEnv):
            return self.env.num_envs
        return 1 if self.shares_env else max(1, min(requested, _MAX_BATCH_VALUES // self.spaces.observation.size))

    def create_batch(
        self, num_envs: int, seed: int, max_steps: int | None = None, episodes: int | None = None
    ) -> EnvBatch:
        """Create a batch of at most `num_envs` envs. Call its `restart` before stepping it."""
        num_envs, settings = self.get_num_envs(num_envs), (seed, max_steps, episodes)
        if self.runner:
            batch = GameBatch(self.runner, self.spaces, num_envs, *settings)
            batch.replay_hint = self.replay_hint
            return batch
        if isinstance(self.env, VectorEnv):
            return VectorBatch(self.env, self.spaces, *settings)
        envs = [convert_to_aec(self.make()) for _ in range(num_envs)] if self.make else [self.env]
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            raise RachelError("The function returns the same env each time. Make a new one, or pass the env itself.")
        batch_class = PettingZooBatch if is_pettingzoo(self.env) else GymnasiumBatch
        return batch_class(envs, self.make is not None, self.spaces, *settings)


def resolve_env(env: object, options: dict[str, Any] | None = None) -> EnvFactory:
    """`env` is a game, an env, a vector env, a function or class that makes one, or a name."""
    options = options or {}
    if isinstance(env, EnvFactory):
        return env
    if isinstance(env, str):
        if env.lower() in BUILT_IN_GAMES:
            return EnvFactory(make_builtin_game(env.lower(), **options))
        if env.startswith(OPENSPIEL_PREFIX):
            return EnvFactory(load_openspiel_game(env, options))
        if reference := split_reference(env):
            return resolve_env(load_from_file(*reference), options)
        return _resolve_id(env, options)
    if callable(env) and not is_pettingzoo(env):
        make = partial(construct_from_options, env, options)
        return EnvFactory(make(), make)
    if options:
        raise RachelError("Options need a class or a function to apply to, not an env that is already made.")
    return EnvFactory(env)


def make_from_spec(env_spec: dict[str, Any] | None) -> EnvFactory:
    """Make the env that a model file names. Only an exact registered id is accepted, so it cannot cause an import."""
    name = env_spec["name"] if env_spec else ""
    if env_spec and name.startswith(OPENSPIEL_PREFIX):
        return EnvFactory(load_openspiel_game(name, env_spec["options"], allow_files=False))
    if not env_spec or not (name in BUILT_IN_GAMES or name in gymnasium.registry or name in get_pettingzoo_registry()):
        raise RachelError(
            "This agent was not trained on a built-in game or a registered id, so name its env: "
            "--env path/to/file.py:Name"
        )
    return resolve_env(env_spec["name"], env_spec["options"])


def _resolve_id(name: str, options: dict[str, Any]) -> EnvFactory:
    """Look `name` up in Gymnasium's registry, then in PettingZoo's. The spec gets the full id, with its version."""
    make: Callable[[], Any] = partial(_make_gymnasium_env, name, options)
    try:
        env = make()
        env_id = env.spec.id if env.spec else name
    except gymnasium.error.UnregisteredEnv as error:
        if (env_id := find_pettingzoo_id(name)) is None:
            suggestion = format_suggestion(name, [*BUILT_IN_GAMES, *gymnasium.registry, *get_pettingzoo_registry()])
            raise RachelError(
                f"There is no game or Gymnasium id {name!r}, and no PettingZoo id. {suggestion}"
            ) from error
        make = partial(make_pettingzoo_env, env_id, options)
        env = make()
    return EnvFactory(env, make, None if _unwrap_game(env) else {"name": env_id, "options": options})


def _make_gymnasium_env(name: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(name, **{"disable_env_checker": True, **options})
    except gymnasium.error.UnregisteredEnv:
        raise
    except (gymnasium.error.Error, ImportError, TypeError, KeyError) as error:
        raise RachelError(f"Cannot make {name}: {error}") from error


def _unwrap_game(env: Any) -> Game | None:
    """Return the game inside `gymnasium.make`'s default wrappers, which do not alter its behavior."""
    while type(env) in (OrderEnforcing, PassiveEnvChecker):
        env = env.env
    return env if isinstance(env, Game) else None


def _get_spaces(env: Any) -> Spaces:
    if is_pettingzoo(env):
        return get_pettingzoo_spaces(env)
    if _count_wrapped_players(env) > 1:
        raise RachelError("Gymnasium's wrappers and vector envs know one player only. Pass the game itself.")
    if isinstance(env, VectorEnv):
        return Spaces(ObservationCodec(env.single_observation_space), ActionCodec(env.single_action_space))
    if not isinstance(env, gymnasium.Env):
        raise RachelError(f"Expected a rachel.Game, a Gymnasium or PettingZoo env, or a name, not {env!r}.")
    if not isinstance(env, Game):
        return Spaces(ObservationCodec(env.observation_space), ActionCodec(env.action_space))
    action_codec, name = ActionCodec(env.action_space), type(env._definition).__name__
    validate_int(f"{name}.players", env.players, 1, 64)
    try:
        space, encoder = env.observation_space, env._encoder if env.observations is None else None
    except RachelError:
        raise
    except Exception as error:
        raise wrap_rules_error(name, error, "starting a game") from error
    return Spaces(ObservationCodec(space, encoder), action_codec, env.players, env.slots)


def _count_wrapped_players(env: object) -> int:
    """Return the player count of a game inside a wrapper or a vector env, and otherwise 1."""
    inner: Any = getattr(env, "unwrapped", None)
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):  # its games may live in other processes
        are_games = all(inner.call("has_wrapper_attr", "get_solver_variant"))
        return max(inner.get_attr("players")) if are_games else 1
    return inner.players if isinstance(inner, Game) and inner is not env else 1


def _get_env_spec(env: object) -> dict[str, Any] | None:
    if isinstance(env, OpenSpielGame):
        return {"name": env.env_id, "options": {}}
    for name, class_name in BUILT_IN_GAMES.items():
        if type(env).__name__ == class_name and type(env).__module__.startswith("rachel.games."):
            return {"name": name, "options": get_options(env)}
    spec = getattr(env, "spec", None)
    if not isinstance(spec, EnvSpec) or spec.additional_wrappers or isinstance(env, VectorEnv):
        return None
    options = {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
    if spec.max_episode_steps:
        options["max_episode_steps"] = spec.max_episode_steps
    elif spec.id in gymnasium.registry and gymnasium.registry[spec.id].max_episode_steps:
        options["max_episode_steps"] = -1  # disables the registered limit
    try:
        return {"name": spec.id, "options": json.loads(json.dumps(options))}
    except TypeError:
        return None
