"""The paper's card game (section 3.5): discard and draw until all suits in the hand match."""

import random
from dataclasses import replace

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rachel.core.validation import validate_int
from rachel.games.cards_optimum import MAX_SOLVED_HAND, compute_optimal_turns
from rachel.games.chance import Chance
from rachel.games.game import EpisodeFormatter, Game, Optimum, Slots
from rachel.games.scene import Cell, Hand, Scene

SUITS = ("clubs", "diamonds", "hearts", "spades")
RANKS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "jack", "queen", "king", "ace")
_RANK_SYMBOLS = dict(zip(RANKS, [*map(str, range(2, 11)), *"JQKA"], strict=True))
_SUIT_SYMBOLS, _SUIT_COLORS = "♣♦♥♠", ("green", "blue", "red", "black")
_RULES = (
    "Goal: hold one suit only, in the fewest turns. In each turn you discard a card and draw one. "
    "Suits are compared after the draw, so even a hand that is dealt with matching suits takes a turn."
)

type Suits = NDArray[np.int64]


class Cards(Game):
    """The state is the suit in each slot, the action is the slot to discard, and a win is worth 1."""

    step_name = "turn"

    def __init__(self, hand: int = 4) -> None:
        validate_int("hand", hand, 1, 10_000)
        self.hand = hand
        self.actions = hand
        self.observations = spaces.Box(0, 1, (4 * hand,), np.float32)
        self.slots = Slots(hand)

    def start(self, chance: Chance) -> Suits:
        suits = np.empty(self.hand, np.int64)
        for slot in range(self.hand):
            suits[slot] = chance.integer(4)
        return suits

    def move(self, suits: Suits, action: int, chance: Chance) -> tuple[Suits, float, bool]:
        suits[action] = chance.integer(4)
        match_count = 0
        for suit in suits:
            match_count += suit == suits[0]
        won = match_count == self.hand
        return suits, 1.0 if won else 0.0, won

    def observe(self, suits: Suits) -> NDArray[np.float32]:
        one_hot = np.zeros(4 * self.hand, np.float32)
        for slot in range(self.hand):
            one_hot[4 * slot + suits[slot]] = 1
        return one_hot

    def easier(self) -> list[Game]:
        hands = [3]
        while hands[-1] < self.hand:
            hands.append(hands[-1] + max(1, hands[-1] // 3))
        return [Cards(hand) for hand in hands[:-1]]

    def optimum(self) -> Optimum | None:
        return Optimum(1.0, compute_optimal_turns(self.hand)) if self.hand <= MAX_SOLVED_HAND else None

    def show(self, suits: Suits) -> str:
        return ", ".join(SUITS[suit] for suit in suits)

    def get_scene(self, suits: Suits, player: int) -> Scene:
        cards = [
            Cell(f"{_SUIT_SYMBOLS[suit]}\ufe0e", slot, _SUIT_COLORS[suit], label=SUITS[suit])
            for slot, suit in enumerate(suits)
        ]
        return [_RULES, Hand(cards, "Click a card to discard it")]

    def name_action(self, suits: Suits, action: int) -> str:
        return f"discard card {action + 1}"

    def create_formatter(self, seed: int) -> EpisodeFormatter:
        return CardsFormatter(self, seed)


class CardsFormatter(EpisodeFormatter):
    """Gives each card a rank. No rule depends on ranks, so the state leaves them out."""

    game: Cards

    def __init__(self, game: Cards, seed: int) -> None:
        super().__init__(game)
        self.random = random.Random(seed)
        self.ranks = self.random.choices(RANKS, k=game.hand)

    def _format_card(self, suits: Suits, slot: int) -> str:
        return f"{self.ranks[slot]} of {SUITS[suits[slot]]}"

    def show(self, state: Suits, player: int | None = None) -> str:
        return "Hand: " + ", ".join(self._format_card(state, slot) for slot in range(len(state)))

    def get_scene(self, state: Suits, player: int) -> Scene:
        scene = self.game.get_scene(state, player)
        if type(self.game).get_scene is not Cards.get_scene:
            return scene
        return [self._add_ranks(part) if isinstance(part, Hand) else part for part in scene]

    def _add_ranks(self, hand: Hand) -> Hand:
        cards = [
            replace(card, text=f"{_RANK_SYMBOLS[rank]}\n{card.text}", label=f"Discard the {rank} of {card.label}")
            for card, rank in zip(hand.cards, self.ranks, strict=True)
            if isinstance(card, Cell)
        ]
        return replace(hand, cards=cards)

    def name_action(self, state: Suits, action: int) -> str:
        return f"discard the {self._format_card(state, action)}"

    def format_transition(self, state: Suits, action: int, next_state: Suits) -> str:
        discard = self.name_action(state, action)
        self.ranks[action] = self.random.choice(RANKS)
        return f"{discard}, draw the {self._format_card(next_state, action)}"
