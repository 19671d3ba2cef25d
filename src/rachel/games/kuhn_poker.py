"""Kuhn poker (Kuhn 1950): three cards, an ante of 1, and at most one bet of 1."""

from dataclasses import dataclass
from enum import IntEnum

from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.scene import Cell, Hand, Scene


class Card(IntEnum):
    JACK = 0
    QUEEN = 1
    KING = 2

    def to_cell(self) -> Cell:
        return Cell(self.name[0], label=self.name.lower())


class Action(IntEnum):
    PASS = 0
    BET = 1


@dataclass
class State:
    hands: list[Card]
    history: list[Action]


class KuhnPoker(Game):
    """After a bet, a pass folds and a bet calls."""

    players = 2
    actions = 2
    action_names = "pass", "bet"

    def __init__(self) -> None:
        """The game has no options."""

    def start(self, chance: Chance) -> State:
        deck = list(Card)
        return State([chance.draw(deck), chance.draw(deck)], [])

    def turn(self, state: State) -> int:
        return len(state.history) % 2

    def observe(self, state: State, player: int) -> dict[str, object]:  # type: ignore[override]
        return {"card": state.hands[player], "history": state.history}

    def move(self, state: State, action: int, chance: Chance) -> tuple[State, list[int], bool]:
        player, is_facing_bet = self.turn(state), Action.BET in state.history
        state.history.append(Action(action))
        if not is_facing_bet and (player == 0 or action == Action.BET):
            return state, [0, 0], False
        if is_facing_bet and action == Action.PASS:
            payoff = -1 if player == 0 else 1
        else:
            payoff = (2 if is_facing_bet else 1) * (1 if state.hands[0] > state.hands[1] else -1)
        return state, [payoff, -payoff], True

    def show(self, state: State, player: int) -> str:  # type: ignore[override]
        history = ", ".join(action.name.lower() for action in state.history)
        return f"Card: {state.hands[player].name.lower()}. Betting: {history or 'none'}."

    def get_scene(self, state: State, player: int) -> Scene:
        history = ", ".join(action.name.lower() for action in state.history)
        return [
            "The deck is J, Q and K, and the higher card wins. After a bet, a pass folds and a bet calls.",
            Hand([None], "Opponent"),
            f"Pot: {2 + state.history.count(Action.BET)}. Betting: {history or 'none'}.",
            Hand([state.hands[player].to_cell()], "Your card"),
        ]
