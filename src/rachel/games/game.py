"""The game protocol. A game is its rules and nothing else; all that plays it is derived from them."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from rachel.core.validation import format_suggestion, validate_choice, validate_int
from rachel.errors import RachelError, RulesError
from rachel.games.chance import Chance
from rachel.games.observations import (
    ObservationEncoder,
    flatten_numbers,
    unflatten_observation,
)
from rachel.games.sampling import get_sample_size, iter_sample_states

_INHERITED_OPTIONS = "max_steps", "players", "compiled", "perfect_information"
_STRUCTURED_SAMPLE_FACTOR = 5  # rare strings and long lists need more samples than numbers do


class Slots(NamedTuple):
    """Declares that the observation is a row of interchangeable slots, such as the cards of a hand.

    The observation is `count` slots of equal length, then `shared` values that belong to no slot. The first
    `count * actions` actions belong to the slots, slot after slot. Any further ones concern the whole row.
    """

    count: int  # type: ignore[assignment]
    actions: int = 1
    shared: int = 0


class Optimum(NamedTuple):
    """The expected return and number of steps of the best play, without discount."""

    value: float
    length: float


class _CurrentState:
    """The state of the episode that `reset` began. Unlike a property, it lets a subclass assign `self.state`."""

    def __get__(self, game: Game | None, cls: type) -> Any:
        return self if game is None else game._get_episode().state


class Game(gymnasium.Env[Any, Any]):
    """Subclass this: set `actions`, and write `start` and `move`. The rest is optional.

    All that changes during play belongs in the state, and all chance must come from `chance`. Every game
    is also a Gymnasium env.
    """

    actions: int  # they are numbered from 0
    players: int = 1
    # What `observe` returns: n for a number below n, a tuple of such limits, or a Gymnasium space.
    # If None, the structure is inferred from random play.
    observations: Any = None
    max_steps: int | None = None  # a time limit. Learning bootstraps from the truncated state
    slots: Slots | None = None
    action_names: Sequence[str] | None = None
    step_name = "step"  # what summaries call a step
    perfect_information: bool | None = None  # None lets Rachel work it out
    compiled = True  # False runs the rules as plain Python, for a debugger

    metadata = {"render_modes": ["ansi"], "render_fps": 5}  # noqa: RUF012

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        cls._observe_as = Game._observe_with_player if accepts_player(cls, "observe") else Game._observe_as  # type: ignore[method-assign]

    def __init__(self, *, render_mode: str | None = None, **options: Any) -> None:
        """In a subclass with no constructor, each class attribute is an option."""
        if render_mode is not None:
            validate_choice("render_mode", render_mode, self.metadata["render_modes"])
            self.render_mode = render_mode
        known = [name for name in dir(type(self)) if name not in dir(Game) or name in _INHERITED_OPTIONS]
        for name, value in options.items():
            if name not in known:
                public = [each for each in known if each[0] != "_" and not callable(getattr(type(self), each))]
                raise RachelError(f"{type(self).__name__} has no option {name!r}. {format_suggestion(name, public)}")
            setattr(self, name, value)

    # The rules

    def start(self, chance: Chance) -> Any:
        """Return the initial state."""
        raise RulesError(f"{type(self).__name__} needs a method start(self, chance).")

    def move(self, state: Any, action: int, chance: Chance) -> tuple[Any, Any, bool]:
        """Return the next state, the reward (one for each player, if several) and whether the game is over.

        It may change `state` in place and return it.
        """
        raise RulesError(f"{type(self).__name__} needs a method move(self, state, action, chance).")

    def observe(self, state: Any) -> Any:
        """Return what the acting player can see. A subclass may take `(state, player)` to give any player's view."""
        return state

    def legal(self, state: Any, action: int) -> bool:
        return True

    def turn(self, state: Any) -> int:
        """Return the acting player's index, counting from 0."""
        return 0

    def cut_off(self, state: Any) -> bool:
        """Return whether the episode is truncated here, as at a time limit."""
        return False

    # Text output

    def show(self, state: Any) -> str:
        """Return the state as text. A subclass may take `(state, player)` to show only that player's view."""
        return str(state)

    def name_action(self, state: Any, action: int) -> str:
        return self.action_names[action] if self.action_names else f"action {action}"

    def create_formatter(self, seed: int) -> EpisodeFormatter:
        return EpisodeFormatter(self)

    def get_warnings(self) -> list[str]:
        """Return warnings about this game's options."""
        return []

    # For learning

    def easier(self) -> Sequence[Game]:
        """Return a curriculum: easier versions of this game, easiest first."""
        return ()

    # For evaluation. Learning never calls these

    def optimum(self) -> Optimum | None:
        """Return the optimal result, for a game that knows it but may be too large for the solver."""
        return None

    def get_solver_variant(self) -> Game:
        """Return the game to solve, with the same observations and actions."""
        return self

    # Uniform access for the rest of Rachel. The underscores keep these names clear of a subclass's own

    def _observe_as(self, state: Any, player: int) -> Any:
        """Return `player`'s observation. If `observe` takes no player, `player` must be the acting one."""
        return self.observe(state)

    def _observe_with_player(self, state: Any, player: int) -> Any:
        return self.observe(state, player)  # type: ignore[call-arg]

    def _show_as(self, state: Any, player: int | None) -> str:
        """Return the text for `player`, or with None for a spectator."""
        if not accepts_player(type(self), "show"):
            return self.show(state)
        return self.show(state, self._get_viewer(state) if player is None else player)  # type: ignore[call-arg]

    def _get_viewer(self, state: Any) -> int:
        return self.turn(state) if self._turn_based is self else 0

    @property
    def _turn_based(self) -> Game:
        """The turn-based form of this game, which is what Rachel plays."""
        return self

    @property
    def _definition(self) -> Game:
        """The game that the user wrote."""
        return self

    @cached_property
    def _observation_samples(self) -> list[Any]:
        players = range(self.players) if accepts_player(type(self), "observe") else None
        observations = (
            deepcopy(self._observe_as(state, player))
            for state in iter_sample_states(self)
            for player in players or [self.turn(state)]
        )
        samples = [next(observations)]
        count = get_sample_size(len(ObservationEncoder.from_samples(samples).get_categories())) * len(players or [0])
        with suppress(Exception):  # play reports an error in the rules, with a seed that reproduces it
            samples += islice(observations, count)
            if ObservationEncoder.from_samples(samples).is_structured:
                samples += islice(observations, count * _STRUCTURED_SAMPLE_FACTOR)
        return samples

    @cached_property
    def _encoder(self) -> ObservationEncoder:
        is_declared = self.observations is not None
        return ObservationEncoder() if is_declared else ObservationEncoder.from_samples(self._observation_samples)

    # The Gymnasium env

    @cached_property
    def action_space(self) -> spaces.Discrete[Any]:  # type: ignore[override]
        validate_int(f"{type(self).__name__}.actions", getattr(self, "actions", None))
        return spaces.Discrete(self.actions)

    @cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        if isinstance(self.observations, spaces.Space):
            return _sort_subspaces(self.observations, f"{type(self).__name__}.observations")
        if self.observations is None:
            return self._turn_based._encoder.create_space()
        for limit in np.ravel(self.observations).tolist():
            validate_int(f"{type(self).__name__}.observations", limit)
        if np.ndim(self.observations) == 0:
            return spaces.Discrete(self.observations)
        return spaces.MultiDiscrete(self.observations)

    state = _CurrentState()

    def _get_episode(self) -> _Episode:
        if "_episode" not in vars(self):
            raise gymnasium.error.ResetNeeded("Call reset first.")
        return self._episode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        chance = Chance(int(self.np_random.integers(2**63)))
        self._episode = _Episode(deepcopy(self._turn_based.start(chance)), chance)
        return self._update_observation(), self._get_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Play `action` for the acting player, and return that player's reward. An illegal action truncates."""
        rules, episode, action = self._turn_based, self._get_episode(), int(action)
        if episode.terminated:
            raise gymnasium.error.ResetNeeded("The episode has terminated. Call reset.")
        if not 0 <= action < self.actions:
            raise RachelError(f"There is no action {action}: they run from 0 to {self.actions - 1}.")
        player, rewards = rules.turn(episode.state), [0.0] * self.players
        if is_legal := rules.legal(episode.state, action):  # Gymnasium's tools ignore the mask, so this cannot raise
            episode.state, reward, episode.terminated = rules.move(episode.state, action, episode.chance)
            rewards = flatten_numbers(reward)
        episode.steps += 1
        is_cut_off = not is_legal or episode.steps == rules.max_steps
        truncated = not episode.terminated and bool(is_cut_off or rules.cut_off(episode.state))
        info = self._get_info() | ({"rewards": tuple(rewards)} if self.players > 1 else {})
        info |= {} if is_legal else {"illegal_action": True}
        return self._update_observation(), float(rewards[player]), bool(episode.terminated), truncated, info

    def render(self) -> Any:
        return self._turn_based._show_as(self._get_episode().state, None) if self.render_mode == "ansi" else None

    def action_masks(self) -> Any:
        rules, state = self._turn_based, self._get_episode().state
        return np.array([bool(rules.legal(state, action)) for action in range(self.actions)], np.int8)

    def _update_observation(self) -> Any:
        """A terminal state need not have an observation, and then repeats the previous one."""
        rules, episode = self._turn_based, self._episode
        with suppress(*([Exception] if episode.terminated else [])):
            observation = rules._observe_as(episode.state, rules.turn(episode.state))
            episode.observation = unflatten_observation(rules._encoder.encode(observation), self.observation_space)
        return episode.observation

    def _get_info(self) -> dict[str, Any]:
        rules, episode, info = self._turn_based, self._episode, {}
        if type(rules).legal is not Game.legal:
            info["action_mask"] = np.ones(self.actions, np.int8) if episode.terminated else self.action_masks()
        return info | ({"player": rules.turn(episode.state)} if self.players > 1 else {})


class _Episode:
    def __init__(self, state: Any, chance: Chance) -> None:
        self.state, self.chance, self.steps, self.terminated = state, chance, 0, False
        self.observation: Any = None


class EpisodeFormatter:
    """Formats one episode as text. A game's own formatter may keep details that no rule depends on."""

    def __init__(self, game: Game) -> None:
        self.game = game

    def show(self, state: Any, player: int | None = None) -> str:
        return self.game._show_as(state, player)

    def name_action(self, state: Any, action: int) -> str:
        return self.game.name_action(state, action)

    def format_transition(self, state: Any, action: int, next_state: Any) -> str:
        """Called once for each move, in order."""
        return self.name_action(state, action)


def accepts_player(cls: type, method_name: str) -> bool:
    """Return whether a method takes `(state, player)`. An optional second parameter counts only under that name."""
    parameters = list(inspect.signature(getattr(cls, method_name)).parameters.values())
    is_static = isinstance(inspect.getattr_static(cls, method_name), staticmethod | classmethod)
    return any(
        each.kind is each.POSITIONAL_OR_KEYWORD and (each.default is each.empty or each.name == "player")
        for each in parameters[1 if is_static else 2 :][:1]
    )


def _sort_subspaces(space: spaces.Space[Any], name: str) -> spaces.Space[Any]:
    """Agents receive `flatten_numbers` of an observation, so the space must list its parts in that order."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _sort_subspaces(space[key], name)) for key in sorted(space.keys())])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_sort_subspaces(part, name) for part in space)
    if np.any(getattr(space, "start", 0)):
        raise RachelError(f"{name} has {space}, but a game's categories count from 0. Subtract the start in observe().")
    return space
