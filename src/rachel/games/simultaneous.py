"""Games in which all players choose at once, and their adapter to the turn-based protocol."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rachel.errors import RulesError
from rachel.games.chance import Chance
from rachel.games.game import Game


class SimultaneousGame(Game):
    """Subclass this: set `actions` and `players`, and write `start` and `move`. `max_steps` counts joint moves."""

    players = 2

    def move(self, state: Any, actions: Sequence[int], chance: Chance) -> tuple[Any, Any, bool]:  # type: ignore[override]
        """Return the next state, each player's reward and whether the game is over. `actions` has one per player."""
        raise RulesError(f"{type(self).__name__} needs a method move(self, state, actions, chance).")

    def legal(self, state: Any, player: int, action: int) -> bool:  # type: ignore[override]
        return True

    @cached_property
    def _turn_based(self) -> Game:
        return TurnBasedAdapter(self)


class TurnBasedAdapter(Game):
    """The players choose in turn. The state is the game's own and the pending actions, which no player observes."""

    step_name = "choice"

    def __init__(self, rules: SimultaneousGame) -> None:
        self._rules = rules
        self.actions, self.players, self.observations = rules.actions, rules.players, rules.observations
        self.slots, self.action_names, self.compiled = rules.slots, rules.action_names, rules.compiled
        self.max_steps, self.render_mode = rules.max_steps and rules.max_steps * rules.players, rules.render_mode
        self.perfect_information = False

    @property
    def _definition(self) -> Game:
        return self._rules

    def start(self, chance: Chance) -> Any:
        return self._rules.start(chance), [0][:0]

    def turn(self, state: Any) -> int:
        return len(state[1])

    def legal(self, state: Any, action: int) -> bool:
        return self._rules.legal(state[0], len(state[1]), action)

    def move(self, state: Any, action: int, chance: Chance) -> tuple[Any, Any, bool]:
        pending = [*state[1], action]
        if len(pending) < self.players:
            return (state[0], pending), [0] * self.players, False
        next_state, rewards, terminated = self._rules.move(state[0], tuple(pending), chance)
        return (next_state, pending[:0]), rewards, terminated

    def cut_off(self, state: Any) -> bool:
        return len(state[1]) == 0 and self._rules.cut_off(state[0])

    def observe(self, state: Any, player: int) -> Any:  # type: ignore[override]
        return self._rules._observe_as(state[0], player)

    def show(self, state: Any, player: int | None = None) -> str:
        return self._rules._show_as(state[0], player)

    def name_action(self, state: Any, action: int) -> str:
        return self._rules.name_action(state[0], action)

    def get_warnings(self) -> list[str]:
        return self._rules.get_warnings()

    def easier(self) -> Sequence[Game]:
        return self._rules.easier()
