"""Policies that search from the game's state, and `rachel.MCTS`, the one that needs no training."""

import secrets
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rachel.core.random import derive_seed
from rachel.core.validation import validate_float, validate_int
from rachel.errors import RachelError
from rachel.games.game import Game
from rachel.rl.compiler.runner import GameRunner, to_hashable
from rachel.rl.compiler.state_layout import ObjectStore, RowStore, Store, encode_state
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory, resolve_env
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.envs.spaces import Spaces
from rachel.rl.game_tree.information import Information, detect_information
from rachel.rl.kernels.step_buffers import StepBuffers
from rachel.rl.search.tree_search import MAX_SIMULATIONS, SearchOptions, TreeSearch, get_default_gamma

_ROLLOUT_EXPLORATION = 0.35  # times √actions, because the prior is uniform
_UNVISITED_FIRST = -1000.0  # a `first_play_penalty` that tries every action before it repeats one
_information: WeakKeyDictionary[GameRunner, Information] = WeakKeyDictionary()


def validate_searchable(name: str, env: EnvFactory | EnvBatch) -> GameRunner:
    """Return `env`'s runner, or raise if the searcher called `name` has no rules or would read hidden information."""
    runner = env.runner if isinstance(env, EnvFactory | GameBatch) else None
    if runner is None:
        raise RachelError(
            f"{name} simulates moves with a game's rules, so it needs a rachel.Game, not a Gymnasium or PettingZoo "
            "env. NeuralQ and PPO learn without rules."
        )
    if runner not in _information:
        _information[runner] = detect_information(env if isinstance(env, EnvFactory) else EnvFactory(runner.game))
    if (information := _information[runner]).is_hidden:
        alternatives = "CFR or PPO (--agent cfr, --agent ppo)" if runner.game.players > 1 else "NeuralQ or PPO"
        raise RachelError(
            f"{name} searches from the whole state, so it would use what a player cannot see. {runner.name} has "
            f"{information}. Use {alternatives}."
        )
    return runner


class SearchPolicy(ABC):
    """Implements `Policy` by a tree search. A subclass supplies the search's options."""

    name: str

    def __init__(self, simulations: int, seed: int) -> None:
        validate_int("simulations", simulations, 1, MAX_SIMULATIONS)
        self.simulations, self.seed = simulations, seed
        self._cache, self._cache_lock = SimpleNamespace(), threading.Lock()  # the last game's EnvFactory and TreeSearch

    @abstractmethod
    def create_options(self, spaces: Spaces, simulations: int) -> SearchOptions: ...

    def prepare_env(self, env_factory: EnvFactory) -> None:  # noqa: B027
        """Called once for each game that `search_action` receives."""

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        runner = validate_searchable(self.name, batch)
        assert isinstance(batch, GameBatch)
        search = TreeSearch(runner, batch.spaces, self.create_options(batch.spaces, self.simulations), len(batch))
        rng = np.random.default_rng(seed)

        def select_actions() -> None:
            buffers.actions[buffers.active] = buffers.legal[buffers.active].argmax(axis=1)
            env_indices = np.flatnonzero(buffers.active & (buffers.legal.sum(axis=1) > 1))
            results = search.search_states(batch.store, env_indices, int(rng.integers(2**63)))
            buffers.actions[env_indices] = results.actions

        return select_actions

    def search_action(self, game: object, state: object, simulations: int | None = None) -> int:
        """Return the action that a search from `state` prefers. `state` is not changed."""
        simulations = self.simulations if simulations is None else simulations
        validate_int("simulations", simulations, 1, MAX_SIMULATIONS)
        with self._cache_lock:
            return self._search_state(game, state, simulations)

    def _search_state(self, game: object, state: object, simulations: int) -> int:
        cache, signature = self._cache, _get_option_values(game)
        if getattr(cache, "game", self) is not game or cache.signature != signature:
            env_factory = resolve_env(game)
            self.prepare_env(env_factory)
            cache.game, cache.signature, cache.env_factory, cache.search = game, signature, env_factory, None

        def search_state() -> int:
            runner, spaces = validate_searchable(self.name, cache.env_factory), cache.env_factory.spaces
            store, search = _store_state(runner, state), cache.search
            if search is None or search.runner is not runner or search.options.num_simulations != simulations:
                search = cache.search = TreeSearch(runner, spaces, self.create_options(spaces, simulations), 1)
            return int(search.search_states(store, np.zeros(1, np.int64), derive_seed(self.seed)).actions[0])

        was_compiled = cache.env_factory.compiled
        try:
            return int(cache.env_factory.run_with_widening(search_state))
        except RachelError:
            if was_compiled and not cache.env_factory.compiled:  # an invalid state must not slow later searches
                del cache.game
            raise


class MCTS(SearchPolicy):
    """Monte Carlo tree search with random rollouts, for games of perfect information. It needs no training.

    `gamma` defaults to 1 with several players, and to 0.99 with one.
    """

    name = "MCTS"

    def __init__(self, simulations: int = 1000, *, gamma: float | None = None, seed: int | None = None) -> None:
        if gamma is not None:
            validate_float("gamma", gamma, 0, 1, exclusive_minimum=True)
        if seed is not None:
            validate_int("seed", seed, 0)
        super().__init__(simulations, secrets.randbelow(2**31) if seed is None else seed)
        self.gamma = gamma

    def __repr__(self) -> str:
        return f"MCTS(simulations={self.simulations})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(MCTS, self.simulations, gamma=self.gamma, seed=self.seed), ()

    def create_options(self, spaces: Spaces, simulations: int) -> SearchOptions:
        gamma, exploration = self.gamma or get_default_gamma(spaces.players), _ROLLOUT_EXPLORATION
        return SearchOptions(simulations, gamma, exploration * spaces.action.count**0.5, _UNVISITED_FIRST)


def _get_option_values(game: object) -> dict[str, object]:
    """Return the public attributes that differ after a user changes an option of `game`."""
    attributes = vars(game) if isinstance(game, Game) else {}
    return {
        name: to_hashable(value)
        for name, value in attributes.items()
        if name[0] != "_" and isinstance(value, int | float | str | tuple | list | dict | np.ndarray)
    }


def _store_state(runner: GameRunner, state: object) -> Store:
    """Return a store that holds `state`. If no row can represent it exactly, `runner` falls back to Python."""
    if layout := runner.layout:
        with suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error):
            shapes: list[int] = []
            row_size = max(len(encode_state(layout.state_type, state, shapes)), layout.row_size)
            rows = RowStore(replace(layout, row_size=row_size), 1)
            rows.save(0, state)
            if tuple(shapes) == layout.array_shapes and to_hashable(rows.load(0)) == to_hashable(state):
                runner.layout = rows.layout
                return rows
        runner.recover(TypeError("the state to search has other types or shapes than the game's own states"))
    objects = ObjectStore(1)
    objects.save(0, state)
    return objects
