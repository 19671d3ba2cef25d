"""From what `observe` returns to one float32 row.

A row holds the columns of the schema, and then two columns of a 48-bit digest of whatever overflowed it, if anything
can. A wide row is three times as long: its second and third parts hold what rounding to float32 took from each
integer beyond 2**24. So distinct observations have distinct rows.
"""

import dataclasses
import math
import re
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rachel.errors import RachelError, RulesError
from rachel.games.observation_schema import Node, SchemaMismatchError, infer_schema

MAX_EXACT_FLOAT32 = 2**24
DIGEST_MULTIPLIER = 0x2545F4914F6CDD1D
_WIDE_THRESHOLD = 2**22  # sampled integers from here up suggest that larger ones will come


class ObservationMismatchError(RulesError):
    """An observation does not fit an encoder that was inferred from other samples. A wider encoder may hold it."""

    def __init__(self, message: str, observation: object = None) -> None:
        super().__init__(message)
        self.observation = observation


class _RoundingError(SchemaMismatchError):
    """A row that is not wide would round an integer."""


@dataclass(frozen=True)
class ObservationEncoder:
    """Without a schema, an observation is its numbers in order."""

    schema: Node | None = None
    is_wide: bool = False

    @classmethod
    def from_samples(cls, samples: Sequence[object]) -> ObservationEncoder:
        numbers: set[float] = set()
        schema = infer_schema(samples, numbers)
        return cls(schema, any(abs(number) >= _WIDE_THRESHOLD and number % 1 == 0 for number in numbers))

    @cached_property
    def is_structured(self) -> bool:
        return self.schema is not None and not self.schema.is_numeric()

    def get_layout(self) -> tuple[Node | None, bool]:
        """Return what determines a row. A numeric schema does not: it only records Python types."""
        return self.schema if self.is_structured else None, self.is_wide

    def create_space(self) -> spaces.Box:
        """Return the space of `encode`'s result."""
        dtype: Any = np.float64 if self.is_wide else np.float32
        largest = float(np.finfo(np.float32).max)
        return spaces.Box(-largest, largest, (len(self.get_categories()),), dtype)

    def get_categories(self) -> list[int]:
        """Return the category count of each of `encode`'s numbers, or 0 for a plain number."""
        assert self.schema is not None
        return self.schema.get_categories() + ([0, 0] if self.schema.may_overflow() else [])

    def encode(self, observation: object) -> list[Any]:
        """Return the observation's numbers, before any rounding."""
        if self.schema is None or not self.is_structured:
            return flatten_numbers(observation)
        numbers: list[Any] = []
        overflow: list[Any] = []
        self.schema.encode(observation, numbers, overflow)
        digest = 0
        for number in overflow:
            digest = ((digest ^ struct.unpack("Q", struct.pack("d", number + 0.0))[0]) + 1) * DIGEST_MULTIPLIER % 2**64
            digest ^= digest >> 29
        shifts = (16, 40) if self.schema.may_overflow() else ()
        return numbers + [(digest >> shift) % MAX_EXACT_FLOAT32 / MAX_EXACT_FLOAT32 for shift in shifts]

    def write(self, rows: NDArray[np.float32], index: int, observation: object) -> None:
        column_count = rows.shape[1] // 3 if self.is_wide else rows.shape[1]
        try:
            numbers = self.encode(observation)
            if len(numbers) != column_count:
                raise SchemaMismatchError(f"it has the wrong number of values: {len(numbers)}, not {column_count}")
            is_small = max(numbers) <= MAX_EXACT_FLOAT32 and min(numbers) >= -MAX_EXACT_FLOAT32
            rows[index, :column_count] = numbers
            if self.is_wide:
                rows[index, column_count:] = compute_residuals(numbers)
            elif not is_small and any(compute_residuals(numbers)):
                raise _RoundingError(f"it has an integer beyond {MAX_EXACT_FLOAT32:,}, which float32 rounds")
        except SchemaMismatchError as error:
            if self.schema is None and not isinstance(error, _RoundingError):  # the game declares its observations
                raise ValueError(f"the observation {observation!r} does not fit `observations`: {error}") from None
            message = f"The observation {observation!r} differs from those of earlier play: {error}."
            raise ObservationMismatchError(message, observation) from None


def compute_residuals(numbers: Sequence[Any]) -> list[float]:
    """Return the second and the third float32 term of each number, end to end. Only large integers have any."""
    second, third = [0.0] * len(numbers), [0.0] * len(numbers)
    for index, number in enumerate(numbers):
        if MAX_EXACT_FLOAT32 < abs(number) < 2**127 and number == int(number):
            residual = int(number) - int(np.float32(float(number)))
            second[index] = float(np.float32(float(residual)))
            third[index] = float(np.float32(float(residual - int(second[index]))))
            if int(second[index]) + int(third[index]) != residual:
                raise RachelError(
                    f"An observation holds {number}, but its integers may have at most 72 bits. Split it."
                )
    return second + third


def write_numbers(rows: NDArray[Any], index: int, value: object) -> None:
    numbers = flatten_numbers(value)
    if len(numbers) != rows.shape[1]:
        raise ValueError(f"move() returns {len(numbers)} rewards, but needs one for each player: {rows.shape[1]}")
    rows[index] = numbers


def flatten_numbers(value: Any) -> list[Any]:
    """Return the numbers within tuples, lists, arrays and dataclasses, in order. A dict's go by sorted key."""
    if isinstance(value, int | float | np.number | np.bool_):
        return [value]
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if isinstance(value, tuple | list | deque | range):
        if set(map(type, value)) <= {bool, int, float}:
            return list(value)
        return [number for item in value for number in flatten_numbers(item)]
    if isinstance(value, dict):
        return flatten_numbers([value[key] for key in sorted(value)])
    if dataclasses.is_dataclass(value):
        return flatten_numbers([getattr(value, field.name) for field in dataclasses.fields(value)])
    raise SchemaMismatchError(f"expected a number, got {value!r}")


def format_observation(observation: object) -> str:
    """Return `str(observation)`, with each enum member as its name."""
    return re.sub(r"<\w+\.(\w+): [^<>]*>", r"\1", str(observation))


def get_subspaces(space: spaces.Space[Any]) -> dict[Any, spaces.Space[Any]]:
    """Return the parts of a Tuple or Dict space by key. Any other space has none."""
    return dict(
        space.items() if isinstance(space, spaces.Dict) else enumerate(space) if isinstance(space, spaces.Tuple) else ()
    )


def count_values(space: spaces.Space[Any]) -> int:
    return sum(map(count_values, get_subspaces(space).values())) or math.prod(space.shape or ())


def unflatten_observation(numbers: Any, space: spaces.Space[Any]) -> Any:
    """Return a row of numbers in the form that `space` describes."""
    if len(numbers) != count_values(space):
        raise RulesError(f"observe() gave {len(numbers)} numbers, but {space} has {count_values(space)}.")
    if not (subspaces := get_subspaces(space)):
        return np.array(numbers, space.dtype).reshape(space.shape or ())[()]
    parts, end = {}, 0
    for key, subspace in subspaces.items():
        start, end = end, end + count_values(subspace)
        parts[key] = unflatten_observation(numbers[start:end], subspace)
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
