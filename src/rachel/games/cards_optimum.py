"""The card game's optimum, by value iteration over how many cards of each suit are held."""

from functools import cache

import numpy as np

MAX_SOLVED_HAND = 60  # the sweeps grow with the fourth power of the hand


@cache
def compute_optimal_turns(hand: int) -> float:
    """Return the expected turn count of optimal play."""
    suit_counts = [
        (a, b, c, hand - a - b - c)
        for a in range(hand + 1)
        for b in range(min(a, hand - a) + 1)
        for c in range(min(b, hand - a - b) + 1)
        if hand - a - b - c <= c
    ]
    indices = {counts: index for index, counts in enumerate(suit_counts)}

    def get_next_index(counts: tuple[int, ...], discarded: int, drawn: int) -> int:
        result = list(counts)
        result[discarded if counts[discarded] else 0] -= 1  # an absent suit stands for the most frequent
        result[drawn] += 1
        return indices[tuple(sorted(result, reverse=True))]  # type: ignore[index]

    next_indices = np.array(
        [[[get_next_index(s, discarded, drawn) for drawn in range(4)] for discarded in range(4)] for s in suit_counts]
    )
    is_nonterminal = next_indices != indices[hand, 0, 0, 0]
    turns = np.zeros(len(suit_counts))
    while True:
        updated = 1 + (turns[next_indices] * is_nonterminal).mean(axis=2).min(axis=1)
        if np.abs(updated - turns).max() < 1e-12:
            break
        turns = updated

    distribution = {(0, 0, 0, 0): 1.0}
    for _ in range(hand):
        next_distribution: dict[tuple[int, ...], float] = {}
        for counts, probability in distribution.items():
            for suit in range(4):
                next_counts = tuple(sorted((n + (index == suit) for index, n in enumerate(counts)), reverse=True))
                next_distribution[next_counts] = next_distribution.get(next_counts, 0.0) + probability / 4
        distribution = next_distribution  # type: ignore[assignment]
    return float(sum(probability * turns[indices[counts]] for counts, probability in distribution.items()))
