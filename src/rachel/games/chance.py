"""The object through which a game draws its random numbers."""

from collections.abc import Iterable, MutableSequence, Sequence

import numpy as np

from rachel.core.chance import (
    ENUMERATING,
    RNG_STATE,
    create_chance_state,
    draw_integer,
    draw_poisson,
    draw_real,
    select_branch,
)


class Chance:
    """Rachel passes one to `start` and `move`. A game that makes only discrete draws can be solved exactly.

    These methods are compiled along with the game, so they are written in the same plain Python.
    """

    def __init__(self, seed: int = 0, enumerating: bool = False) -> None:
        self.chance_state = create_chance_state(enumerating)
        self.chance_state[RNG_STATE] = seed
        self.path_probability = np.ones(1)  # when enumerating, the probability of the draws so far

    def integer(self, limit: int) -> int:
        """Return one of 0, 1, ..., limit - 1, each equally likely."""
        if limit < 1 or limit != int(limit):
            raise ValueError(f"chance.integer needs an integer of at least 1, not {limit}")
        return draw_integer(self.chance_state, self.path_probability, int(limit))

    def flip(self, probability: float = 0.5) -> bool:
        """Return True with this probability."""
        return self.choice((1.0 - probability, 1.0 * probability)) == 1

    def choice(self, weights: Sequence[float]) -> int:
        """Return an index into `weights`, with a probability proportional to its weight."""
        total, positive_count = 0.0, 0
        for weight in weights:
            if not weight >= 0:
                raise ValueError(f"a probability or weight is negative or NaN: {weight}")
            total += float(weight)
            positive_count += 1 if weight > 0 else 0
        if positive_count == 0:
            raise ValueError("chance.choice needs a weight above 0")
        enumerating, state = self.chance_state[ENUMERATING] != 0, self.chance_state
        remainder = 1.0 * select_branch(state, positive_count) if enumerating else total * draw_real(state, False)
        selected = 0
        for index in range(len(weights)):
            if weights[index] > 0:
                selected = index
                remainder -= 1.0 if enumerating else float(weights[index])
                if remainder < 0:
                    break
        if enumerating:
            self.path_probability[0] *= float(weights[selected]) / total
        return selected

    def draw[Item](self, items: MutableSequence[Item]) -> Item:
        """Remove a random item from `items`, and return it. Of equal items, the first is removed."""
        if len(items) == 0:
            raise ValueError("chance.draw needs at least one item")
        item = items[self._select_index(items, len(items))]
        items.remove(item)
        return item

    def sample[Item](self, items: Iterable[Item], count: int) -> list[Item]:
        """Return `count` of `items`, without replacement and in random order. `items` is not changed."""
        remaining = list(items)
        if not 0 <= count <= len(remaining):
            raise ValueError(f"chance.sample cannot take {count} of {len(remaining)} items")
        return [remaining.pop(self._select_index(remaining, len(remaining))) for _ in range(count)]

    def shuffle[Item](self, items: MutableSequence[Item]) -> None:
        """Put `items` in a random order, in place."""
        for last in range(len(items) - 1, 0, -1):
            index = self._select_index(items, last + 1)
            items[last], items[index] = items[index], items[last]

    def _select_index[Item](self, items: Sequence[Item], count: int) -> int:
        """Return a random index below `count`. When enumerating, equal items are one outcome."""
        if not self.chance_state[ENUMERATING]:
            return draw_integer(self.chance_state, self.path_probability, count)
        multiplicities = [0.0] * count
        for index in range(count):
            first = 0
            while first < index and items[first] != items[index]:
                first += 1
            multiplicities[first] += 1.0
        return self.choice(multiplicities)

    def poisson(self, mean: float) -> int:
        """Return a Poisson count. The solver omits a tail whose probability is below 1e-12."""
        if not 0 <= mean <= 1e7:
            raise ValueError(f"chance.poisson needs a mean from 0 to 10,000,000, not {mean}")
        return draw_poisson(self.chance_state, self.path_probability, float(mean))

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        """Return a number from `low` up to `high`. A game that uses it cannot be solved exactly."""
        return low + (high - low) * draw_real(self.chance_state, False)

    def normal(self, mean: float = 0.0, deviation: float = 1.0) -> float:
        """Return a normal variate. A game that uses it cannot be solved exactly."""
        return mean + deviation * draw_real(self.chance_state, True)
