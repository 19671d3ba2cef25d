"""Deterministic random play in plain Python, from which state layouts and observation schemas are inferred."""

import random
from collections.abc import Iterator
from copy import deepcopy
from itertools import chain
from typing import Any, Protocol

from rachel.games.chance import Chance

_MIN_STEPS, _MAX_STEPS, _VALUE_BUDGET = 20, 300, 20_000


class Rules(Protocol):
    actions: int

    def start(self, chance: Chance) -> Any: ...
    def move(self, state: Any, action: int, chance: Chance) -> tuple[Any, Any, bool]: ...
    def legal(self, state: Any, action: int) -> bool: ...
    def cut_off(self, state: Any) -> bool: ...


def get_sample_size(values_per_step: int) -> int:
    return max(_MIN_STEPS, min(_MAX_STEPS, _VALUE_BUDGET // max(values_per_step, 1)))


def iter_sample_states(game: Rules) -> Iterator[Any]:
    """Yield the non-terminal states of random episodes. Each is valid only until the next is requested.

    An exception from a move ends the iteration: play reports it later, with a seed that reproduces it.
    """
    chance, generator = Chance(1), random.Random(2)
    state = deepcopy(game.start(chance))
    while True:
        yield state
        try:
            first = int(generator.random() * game.actions)  # the next legal action need not be uniformly random
            action = next(each for each in chain(range(first, game.actions), range(first)) if game.legal(state, each))
            state, _, terminated = game.move(state, action, chance)
            if terminated or game.cut_off(state):
                state = deepcopy(game.start(chance))
        except Exception:
            return
