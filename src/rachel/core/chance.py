"""The kernels behind a game's `Chance`: random draws, or a depth-first enumeration of every sequence of draws."""

import math

import numpy as np

from rachel.core import random
from rachel.core.jit import Array, kernel

MAX_DRAWS = 4096  # in one step, when enumerating
# The elements of `chance_state`. Two follow for each draw: the selected outcome, and the outcome count.
RNG_STATE, ENUMERATING, POSITION, LENGTH, ERROR_CODE, _DRAWS = range(6)
CONTINUOUS, TOO_MANY_DRAWS = 1, 2  # why outcomes cannot be listed


def create_chance_state(enumerating: bool = False) -> Array:
    chance_state = np.zeros(_DRAWS + (2 * MAX_DRAWS if enumerating else 0), np.int64)
    chance_state[ENUMERATING] = enumerating
    return chance_state


@kernel
def select_branch(chance_state: Array, outcome_count: int) -> int:
    """Return the next draw's outcome, below `outcome_count`, in this replay of the step."""
    if chance_state[POSITION] == MAX_DRAWS:
        chance_state[ERROR_CODE] = TOO_MANY_DRAWS
        raise OverflowError("too many draws in one step")
    offset = _DRAWS + 2 * chance_state[POSITION]
    if chance_state[POSITION] == chance_state[LENGTH]:
        chance_state[offset], chance_state[offset + 1] = 0, outcome_count
        chance_state[LENGTH] += 1
    chance_state[POSITION] += 1
    return chance_state[offset]


@kernel
def advance_enumeration(chance_state: Array) -> bool:
    """Advance to the next sequence of draws. After the last, reset the enumeration and return False."""
    chance_state[POSITION] = 0
    while chance_state[LENGTH] > 0:
        offset = _DRAWS + 2 * (chance_state[LENGTH] - 1)
        chance_state[offset] += 1
        if chance_state[offset] < chance_state[offset + 1]:
            return True
        chance_state[LENGTH] -= 1
    return False


@kernel
def draw_integer(chance_state: Array, path_probability: Array, limit: int) -> int:
    if chance_state[ENUMERATING]:
        path_probability[0] /= limit
        return select_branch(chance_state, limit)
    return random.sample_index(chance_state, limit)


@kernel
def draw_real(chance_state: Array, normal: bool) -> float:
    if chance_state[ENUMERATING]:
        chance_state[ERROR_CODE] = CONTINUOUS
        raise OverflowError("a continuous draw has no list of outcomes")
    return random.normal(chance_state) if normal else random.uniform(chance_state)


@kernel
def draw_poisson(chance_state: Array, path_probability: Array, mean: float) -> int:
    """Enumeration stops at mean + 8 √mean + 12. The probability of more is below 1e-12."""
    if mean == 0:
        return 0
    if chance_state[ENUMERATING]:
        count = select_branch(chance_state, int(mean + 8 * math.sqrt(mean)) + 13)
        path_probability[0] *= math.exp(count * math.log(mean) - mean - math.lgamma(count + 1.0))
        return count
    total = 0
    while mean > 0:  # Poisson counts add up, and exp(-mean) must not underflow
        part = min(mean, 500.0)
        mean -= part
        remainder, count, mass = random.uniform(chance_state), 0, math.exp(-part)
        while remainder >= mass > 0:
            remainder -= mass
            count += 1
            mass *= part / count
        total += count
    return total


@kernel
def derive_episode_seed(seed: int, episode: int) -> int:
    """Return the episode's own generator state, so that two policies get the same draws."""
    return np.int64(random.mix_bits(seed ^ np.int64(random.mix_bits(episode + 1))))  # type: ignore
