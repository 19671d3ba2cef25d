"""Between an env's observations and the float32 rows that kernels read."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from rachel.core.jit import Array
from rachel.errors import RachelError
from rachel.games.observation_schema import Fields, SchemaMismatchError
from rachel.games.observations import MAX_EXACT_FLOAT32, ObservationEncoder, compute_residuals, get_subspaces

MAX_OBSERVATION_SIZE = 1_000_000
_LEAF_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
type KeyPath = tuple[Any, ...]


class ObservationCodec:
    """A row is an observation's numbers in order, with each category counted from 0, as `encoder` lays them out.

    By default the row is wide if the space has integers that float32 would round.
    """

    def __init__(self, space: spaces.Space[Any], encoder: ObservationEncoder | None = None) -> None:
        self.space, self.leaves = space, _find_leaves(space, ())
        self.value_count = sum(math.prod(leaf.shape) for _, leaf in self.leaves)
        if not 0 < self.value_count <= MAX_OBSERVATION_SIZE:
            raise RachelError(
                f"An observation may have 1 to {MAX_OBSERVATION_SIZE:,} values, not {self.value_count:,}."
            )
        self.encoder = encoder or ObservationEncoder(is_wide=any(_has_large_integers(leaf) for _, leaf in self.leaves))
        self.size = self.value_count * (3 if self.encoder.is_wide else 1)
        # For each column: its category count, or 0 for a number; and its first category.
        self.categories, self.starts = np.zeros(self.size, np.int64), np.zeros(self.size, np.int64)
        counts, starts = map(np.concatenate, zip(*(get_categories(leaf) for _, leaf in self.leaves), strict=True))
        if self.encoder.is_structured:
            counts = np.array(self.encoder.get_categories(), np.int64)
        if len(counts) != self.value_count or counts.min() < 0:
            raise ValueError("the observation schema does not match the observation space")
        is_category = counts <= MAX_EXACT_FLOAT32
        self.categories[: len(counts)], self.starts[: len(counts)] = counts * is_category, starts * is_category
        self.checked_categories = self.categories if self.categories.any() else self.categories[:0]
        is_single_array = len(self.leaves) == 1 and not self.leaves[0][0]
        self._is_identity = is_single_array and not self.starts.any() and not self.encoder.is_wide

    @property
    def state_count(self) -> int | None:
        """The number of distinct observations, if all their values are categories."""
        return math.prod(self.categories.tolist()) or None

    def encode(self, observation: Any) -> tuple[Array, bool]:
        """Return one observation or a batch as rows, and whether it was a batch."""
        try:
            if self.encoder.is_structured and not isinstance(observation, np.ndarray):
                return self._encode_values(observation)
            try:
                return self._encode_arrays(observation)
            except ValueError, TypeError:  # a game's dataclass, dict or nested lists of numbers
                if not isinstance(self.space, spaces.Box) or (
                    isinstance(observation, np.ndarray) and observation.size != self.value_count
                ):
                    raise
                return self._encode_values(observation)
        except RachelError:
            raise
        except (ValueError, TypeError, LookupError) as error:
            raise RachelError(f"The observation does not fit {self}: {error}") from error

    def __str__(self) -> str:
        return f"of {self.value_count:,} encoded values" if self.encoder.is_structured else str(self.space)

    def _encode_values(self, observation: Any) -> tuple[Array, bool]:
        """Encode what a game's `observe` returns, or a list of such values."""
        try:
            numbers, is_batch = [self._encode_value(observation)], False
        except SchemaMismatchError as error:
            try:
                numbers, is_batch = [self._encode_value(each) for each in observation], True
            except SchemaMismatchError, TypeError:
                raise error from None
        return self._to_rows(
            np.array(numbers, object if self.encoder.is_wide else np.float32).reshape(-1, self.value_count)
        ), is_batch

    def _encode_value(self, observation: object) -> list[Any]:
        if len(numbers := self.encoder.encode(observation)) != self.value_count:
            raise SchemaMismatchError(f"it has {len(numbers)} values, not {self.value_count}")
        return numbers

    def _encode_arrays(self, observation: Any) -> tuple[Array, bool]:
        if self._is_identity:
            values, is_batch = _reshape_leaf(np.asarray(observation, np.float32), self.leaves[0][1])
            return values if values.flags.carray else values.copy(), is_batch
        if self._is_list_of_observations(observation):
            return np.concatenate([self.encode(each)[0] for each in observation]), True
        dtype = object if self.encoder.is_wide else np.float64  # Python's integers are exact
        parts = [_reshape_leaf(np.asarray(_get_part(observation, path), dtype), leaf) for path, leaf in self.leaves]
        values = np.concatenate([values for values, _ in parts], axis=1)
        return self._to_rows(values - self.starts[: self.value_count].astype(dtype)), parts[0][1]

    def _to_rows(self, values: Array) -> Array:
        rows = np.zeros((len(values), self.size), np.float32)
        rows[:, : self.value_count] = values
        if self.encoder.is_wide:
            for index in np.flatnonzero((np.abs(rows) >= MAX_EXACT_FLOAT32).any(axis=1)):
                rows[index, self.value_count :] = compute_residuals(values[index])
        return rows

    def create_writer(self, rows: Array) -> Callable[[int, Any], None]:
        """Return the fastest function that copies one observation into a row of `rows`."""
        if self._is_identity:
            return rows.reshape(len(rows), *self.leaves[0][1].shape).__setitem__
        if self.encoder.is_wide:
            return lambda index, observation: rows.__setitem__(index, self.encode(observation)[0][0])
        targets, offset = [], 0
        for path, leaf in self.leaves:
            start, size = getattr(leaf, "start", 0), math.prod(leaf.shape)
            targets.append(
                (
                    path,
                    rows[:, offset : offset + size].reshape(len(rows), *leaf.shape),
                    start if np.any(start) else None,
                )
            )
            offset += size

        def write_observation(index: int, observation: Any) -> None:
            for path, target, start in targets:
                value = _get_part(observation, path)
                target[index] = value if start is None else value - start

        return write_observation

    def get_numbers(self, row: Array) -> list[Any]:
        """Return the exact numbers that a row stands for."""
        numbers = (row + self.starts).tolist()
        terms = zip(
            *(numbers[start : start + self.value_count] for start in range(0, self.size, self.value_count)), strict=True
        )
        return [sum(map(int, parts)) if any(parts[1:]) else parts[0] for parts in terms]

    @property
    def has_custom_type(self) -> bool:
        """Whether a game's observation is more than numbers in tuples, lists and arrays."""
        schema = self.encoder.schema
        return self.encoder.is_structured or (isinstance(schema, Fields) and not isinstance(schema.keys[0], int))

    def decode(self, row: Array) -> Any:
        """Return the observation that a row stands for."""
        numbers = iter(self.get_numbers(row))
        if self.encoder.schema and self.has_custom_type:
            return self.encoder.schema.decode(numbers)

        def decode_space(space: Any) -> Any:
            if subspaces := get_subspaces(space):
                parts = {key: decode_space(subspace) for key, subspace in subspaces.items()}
                return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
            values = [next(numbers) for _ in range(math.prod(space.shape))]
            if self.encoder.is_wide and all(value % 1 == 0 for value in values) and space.dtype.kind == "f":
                return np.array([*map(int, values)]).reshape(space.shape)
            return (
                int(values[0])
                if isinstance(space, spaces.Discrete)
                else np.array(values, space.dtype).reshape(space.shape)
            )

        return decode_space(self.space)

    def _is_list_of_observations(self, value: Any) -> bool:
        if isinstance(self.space, spaces.Dict):
            return isinstance(value, list | tuple)
        if isinstance(value, np.ndarray):
            return isinstance(self.space, spaces.Tuple) and value.ndim == 2 and self.value_count == len(self.space)
        return isinstance(self.space, spaces.Tuple) and isinstance(value, list) and isinstance(value[0], tuple)


def _find_leaves(space: spaces.Space[Any], path: KeyPath) -> list[tuple[KeyPath, Any]]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return [leaf for key, part in get_subspaces(space).items() for leaf in _find_leaves(part, (*path, key))]
    if not isinstance(space, _LEAF_SPACES):
        raise RachelError(
            f"No agent can read observations of the type {type(space).__name__}. They may be Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Tuple or Dict of those."
        )
    return [(path, space)]


def get_categories(space: Any) -> tuple[Array, Array]:
    """Return each value's category count and first category. Both are 0 for a number."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.array(counts, np.int64).ravel(), np.array(space.start, np.int64).ravel()
    return np.zeros(math.prod(space.shape), np.int64), np.zeros(math.prod(space.shape), np.int64)


def _has_large_integers(space: Any) -> bool:
    if isinstance(space, spaces.Box):
        return (
            space.dtype.kind in "iu"
            and max(-int(space.low.min(initial=0)), int(space.high.max(initial=0))) > MAX_EXACT_FLOAT32
        )
    return bool(get_categories(space)[0].max(initial=0) > MAX_EXACT_FLOAT32)


def _get_part(observation: Any, path: KeyPath) -> Any:
    for key in path:
        observation = observation[key]
    return observation


def _reshape_leaf(values: Array, space: Any) -> tuple[Array, bool]:
    """Return (observations, values), and whether `values` was a batch."""
    is_single = values.shape == space.shape or (values.ndim == 0 and space.shape == (1,))
    if not is_single and (values.ndim == 0 or values.shape[1:] != space.shape):
        raise ValueError(f"its shape is {values.shape}, not {space.shape} or (batch, *{space.shape})")
    return values.reshape(1 if is_single else len(values), math.prod(space.shape)), not is_single
