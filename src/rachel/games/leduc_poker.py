"""Leduc poker (Southey and others 2005): two cards of each of three ranks, an ante of 1, and two betting rounds."""

from dataclasses import dataclass
from enum import IntEnum

from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.kuhn_poker import Card
from rachel.games.scene import Hand, Scene

_MAX_RAISES = 2  # in each round


class Action(IntEnum):
    FOLD = 0
    CALL = 1
    RAISE = 2


@dataclass
class State:
    deck: list[Card]
    hands: list[Card]
    board: Card | None  # the public card, which is dealt after the first round
    stakes: list[int]
    rounds: list[list[Action]]


class LeducPoker(Game):
    """A raise is 2 in the first round and 4 in the second. A pair with the board wins, and then the higher card."""

    players = 2
    actions = 3
    action_names = "fold", "call", "raise"

    def __init__(self) -> None:
        """The game has no options."""

    def start(self, chance: Chance) -> State:
        deck = [card for card in Card for _ in range(2)]
        hands = [chance.draw(deck), chance.draw(deck)]
        return State(deck, hands, None, [1, 1], [[]])

    def turn(self, state: State) -> int:
        return len(state.rounds[-1]) % 2

    def legal(self, state: State, action: int) -> bool:
        if action == Action.FOLD:
            return state.stakes[0] != state.stakes[1]
        return action == Action.CALL or state.rounds[-1].count(Action.RAISE) < _MAX_RAISES

    def observe(self, state: State, player: int) -> dict[str, object]:  # type: ignore[override]
        return {"card": state.hands[player], "board": state.board, "rounds": state.rounds}

    def move(self, state: State, action: int, chance: Chance) -> tuple[State, list[int], bool]:
        player = self.turn(state)
        state.rounds[-1].append(Action(action))
        if action == Action.FOLD:
            return state, self._compute_payoffs(state, 1 - player), True
        state.stakes[player] = max(state.stakes) + (2 * len(state.rounds) if action == Action.RAISE else 0)
        if action == Action.RAISE or len(state.rounds[-1]) == 1:
            return state, [0, 0], False
        if state.board is None:
            state.board = chance.draw(state.deck)
            state.rounds.append([])
            return state, [0, 0], False
        first, second = [(card == state.board, card) for card in state.hands]
        return state, [0, 0] if first == second else self._compute_payoffs(state, 0 if first > second else 1), True

    def _compute_payoffs(self, state: State, winner: int) -> list[int]:
        amount = state.stakes[1 - winner]
        return [amount if player == winner else -amount for player in range(2)]

    def show(self, state: State, player: int) -> str:  # type: ignore[override]
        board = "none" if state.board is None else state.board.name.lower()
        return f"Card: {state.hands[player].name.lower()}. Board: {board}. {self._format_betting(state)}"

    def get_scene(self, state: State, player: int) -> Scene:
        return [
            "The deck has two each of J, Q and K. A pair with the board wins, and then the higher card.",
            Hand([None if state.board is None else state.board.to_cell()], "Board"),
            self._format_betting(state),
            Hand([state.hands[player].to_cell()], "Your card"),
        ]

    def _format_betting(self, state: State) -> str:
        rounds = " / ".join(", ".join(action.name.lower() for action in each) or "none" for each in state.rounds)
        return f"Pot: {sum(state.stakes)}. Betting: {rounds}."
