"""Random numbers for kernels: SplitMix64 (Steele, Lea and Flood 2014), whose state is an int64 array of shape (1,)."""

import math

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel

_STEP = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)


def derive_seed(*seeds: int) -> int:
    """Return one well-mixed 63-bit seed from several integers."""
    return int(np.random.SeedSequence(seeds).generate_state(1, np.uint64)[0]) >> 1


def create_rng_state(*seeds: int) -> Array:
    return np.array([derive_seed(*seeds)], np.int64)


@inline_kernel
def mix_bits(value: int) -> np.uint64:
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * _MIX_1
    bits = (bits ^ (bits >> np.uint64(27))) * _MIX_2
    return bits ^ (bits >> np.uint64(31))


@inline_kernel
def random_bits(rng_state: Array) -> np.uint64:
    rng_state[0] = np.int64(np.uint64(rng_state[0]) + _STEP)
    return mix_bits(rng_state[0])


@inline_kernel
def uniform(rng_state: Array) -> float:
    """Return a number in [0, 1)."""
    return np.int64(random_bits(rng_state) >> np.uint64(11)) * 2.0**-53


@inline_kernel
def sample_index(rng_state: Array, limit: int) -> int:
    """Return an integer in [0, limit)."""
    return np.int64(uniform(rng_state) * limit)  # type: ignore[return-value]


@inline_kernel
def normal(rng_state: Array) -> float:
    """Return a standard normal number, by the Box-Muller transform."""
    return math.sqrt(-2.0 * math.log(1.0 - uniform(rng_state))) * math.cos(2.0 * math.pi * uniform(rng_state))


@kernel
def shuffle(rng_state: Array, values: Array) -> None:
    for last in range(values.size - 1, 0, -1):
        other = sample_index(rng_state, last + 1)
        values[last], values[other] = values[other], values[last]
