"""Running the step loop on one game: compiled while that gives Python's results, and otherwise in plain Python."""

import enum
import logging
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from rachel.core.jit import Array
from rachel.core.jit.cache import compute_hash
from rachel.core.validation import validate_int
from rachel.errors import RachelError, RulesError
from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.observations import ObservationEncoder
from rachel.games.sampling import get_sample_size, iter_sample_states
from rachel.rl.compiler.dependencies import Dependencies, is_library_file, is_rachel_file
from rachel.rl.compiler.emitter import hash_string
from rachel.rl.compiler.errors import FallbackError, UnsupportedError
from rachel.rl.compiler.state_layout import ROW_OVERFLOW_REASON, ObjectStore, RowStore, StateLayout, Store, encode_state
from rachel.rl.compiler.step_loop import EpisodeState, step_games
from rachel.rl.compiler.translator import Translator
from rachel.rl.compiler.type_inference import TypeRegistry
from rachel.rl.kernels.step_buffers import StepBuffers, create_step_buffers

log = logging.getLogger("rachel")
NO_LIMIT = 2**62
_RULE_NAMES = "start", "move", "_observe_as", "legal", "turn", "cut_off", "actions", "players"
_MAX_ROW_SIZE = 1 << 20


class LayoutChangedError(Exception):
    """The runner has widened its rows or fallen back to Python, so stores and bound functions must be rebuilt."""


class GameRunner:
    """`fallback_reason` says why the rules run as plain Python, if they do. That can begin in mid-run."""

    def __init__(self, game: Game, encoder: ObservationEncoder, observation_size: int) -> None:
        self.game, self.encoder, self.observation_size = game, encoder, observation_size
        self.name, self.actions = type(game._definition).__name__, int(game.action_space.n)
        if game.max_steps is not None:
            validate_int(f"{self.name}.max_steps", game.max_steps)
        self.fallback_reason: str | None = None
        self.layout_key = ""  # identifies the meaning of a row
        self._is_fallback_logged = False
        self._translator: Translator

    @cached_property
    def layout(self) -> StateLayout | None:
        """The rows of compiled states, or None for plain Python. The first access compiles the rules."""
        if not self.game.compiled:
            self._reject_random_modules(Dependencies(self.game, _RULE_NAMES))
            return None
        try:
            layout = self._infer_layout()
            arguments = Chance(), RowStore(layout, 1), self.create_step_buffers(1), create_episode_state(1, 0)
            self._translator.bind(step_games, self.encoder, *arguments)
        except UnsupportedError as error:
            self.fallback_reason = str(FallbackError(error.reason, error.location or self._locate_rules()))
            self.log_fallback()
            return None
        return layout

    @property
    def compiled(self) -> bool:
        return self.layout is not None

    def create_step_buffers(self, num_envs: int) -> StepBuffers:
        return create_step_buffers(num_envs, self.observation_size, self.actions, 0, self.game.players)

    def create_store(self, capacity: int, copying: bool = False) -> Store:
        return RowStore(self.layout, capacity) if self.layout else ObjectStore(capacity, copying)

    def bind(self, function: Callable[..., int], *arguments: object) -> Callable[[], int]:
        """Return `function(game, encoder, *arguments)`, compiled if the game is. Pass its exceptions to `recover`."""
        if not self.compiled:
            return partial(function, self.game, self.encoder, *arguments)
        try:
            return self._translator.bind(function, self.encoder, *arguments)
        except UnsupportedError as error:
            self.recover(error)
            raise LayoutChangedError from error

    def recover(self, error: Exception, failed_layout: StateLayout | None = None) -> None:
        """After an exception from compiled code, widen the rows if they overflowed, and otherwise fall back.

        Repeating the step in Python shows whether the rules are at fault. If they are not, call `log_fallback`.
        """
        if self.layout is None or (failed_layout or self.layout) != self.layout:
            return
        if (
            isinstance(error, FallbackError)
            and error.reason == ROW_OVERFLOW_REASON
            and self.layout.row_size < _MAX_ROW_SIZE
        ):
            self.layout = replace(self.layout, row_size=self.layout.row_size * 3 // 2 + 4)
            return
        reason, location = (error.reason, error.location) if isinstance(error, FallbackError) else (str(error), None)
        self.layout, self.fallback_reason = None, str(FallbackError(reason, location or self._locate_rules()))

    def log_fallback(self) -> None:
        if self.fallback_reason and not self._is_fallback_logged:
            log.warning("%s runs uncompiled, and so more slowly: %s", self.name, self.fallback_reason)
            self._is_fallback_logged = True

    def run_until_stable[Result](self, operation: Callable[[], Result]) -> Result:
        """Repeat `operation`, which builds its own stores, for as long as it raises LayoutChangedError."""
        while True:
            try:
                result = operation()
            except LayoutChangedError:
                continue
            self.log_fallback()
            return result

    def convert_states(self, store: Store, indices: Array) -> Array:
        """Return some of a store's states in the format of `create_store`, which may have changed since."""
        if isinstance(store, ObjectStore):
            return store.states[indices]
        if self.layout is None:
            return np.fromiter(map(store.load, indices.tolist()), object, len(indices))
        padding = self.layout.row_size - store.layout.row_size
        return np.pad(store.states[indices], ((0, 0), (0, padding))) if padding else store.states[indices]

    def _infer_layout(self) -> StateLayout:
        game, assigned_names = self.game, set[str]()
        registry, sample_size = TypeRegistry(assigned_names), get_sample_size(self.observation_size + self.actions)
        try:
            descriptors = {registry.add_sample(state) for state in islice(iter_sample_states(game), sample_size)}
        except RecursionError:
            raise UnsupportedError("the state refers to itself; use indices into a list") from None
        except Exception as error:
            raise wrap_rules_error(self.name, error, "starting a game") from error
        classes, samples = registry.summarize_samples(descriptors)
        dependencies = Dependencies(game, _RULE_NAMES, classes)
        self._reject_random_modules(dependencies)
        assigned_names |= dependencies.assigned_attributes
        state_type, row_sizes, shapes = registry.resolve(descriptors), set(), set()
        for state in islice(iter_sample_states(game), sample_size if registry.has_lists else 3):
            array_shapes: list[int] = []
            row_sizes.add(len(encode_state(state_type, state, array_shapes)))
            shapes.add(tuple(array_shapes))
        for text in dependencies.strings:
            hash_string(text)
        self.layout_key = compute_hash(samples, max(shapes))
        key = compute_hash(dependencies.hash, samples, self.encoder.get_layout())
        self._translator = Translator(game, dependencies, registry, key)
        spare_size = max(row_sizes) // 8 + 4 if len(row_sizes) > 1 else 0
        return StateLayout(state_type, max(shapes), max(max(row_sizes) + spare_size, 1))

    def _reject_random_modules(self, dependencies: Dependencies) -> None:
        if use := dependencies.random_use:
            source = FallbackError(f"{self.name}'s rules use {use[0]}", use[1])
            raise RulesError(
                f"{source}, which ignores the seed and which the solver cannot enumerate. All chance must come from "
                "`chance`: use chance.integer, flip, choice, draw, sample or shuffle."
            )

    def _locate_rules(self) -> tuple[str, int] | None:
        code = getattr(type(self.game._definition).start, "__code__", None)
        return code and (code.co_filename, code.co_firstlineno)


def wrap_rules_error(name: str, error: Exception, context: str, replay_hint: str = "") -> RulesError:
    """Return an error that points to the game's own line, where there is one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_rachel_file(frame.filename)]
    frames = [frame for frame in frames if frame.filename != "<string>" or frame.name != "__init__"]
    user_frames = [frame for frame in frames if not is_library_file(frame.filename)]
    user_frames = user_frames or [
        frame for frame in frames if frame.name in (*_RULE_NAMES, "observe")
    ]  # an installed game
    location = "".join(f"\n  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in user_frames[-1:])
    cause = str(error) if isinstance(error, RachelError) else f"{type(error).__name__}: {error}"
    if not user_frames and "unpack" in str(error):
        cause = "move() must return three values: the state, the reward, and whether the game is over"
    return RulesError(f"{name}'s rules failed while {context}: {cause}{location}\n{replay_hint}".rstrip())


def create_episode_state(
    num_envs: int, seed: int, max_steps: int | None = None, episodes: int | None = None
) -> EpisodeState:
    limits = int(max_steps or NO_LIMIT), int(NO_LIMIT if episodes is None else episodes)
    per_env = np.zeros(num_envs, np.int64), np.arange(num_envs), np.full(num_envs, -1)
    return EpisodeState(int(seed), *limits, *per_env, np.zeros(1, np.int64))


def to_hashable(state: Any) -> Any:
    """Return a value that is equal for equal states, whatever they consist of."""
    if isinstance(state, str | bytes | int | float | type | enum.Enum) or state is None:
        return state
    if isinstance(state, np.ndarray):
        return state.shape, tuple(map(to_hashable, state.ravel().tolist()))
    if isinstance(state, dict):
        return tuple((key, to_hashable(value)) for key, value in state.items())
    if isinstance(state, set | frozenset):
        return frozenset(state)
    if hasattr(state, "__iter__"):
        return tuple(map(to_hashable, state))
    names = getattr(state, "__dict__", None) or getattr(state, "__slots__", None)
    return state if names is None else (type(state), to_hashable({name: getattr(state, name) for name in names}))
