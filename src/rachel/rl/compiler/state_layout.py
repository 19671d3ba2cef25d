"""Where a batch keeps its states: as rows of int64 for compiled rules, and as Python objects otherwise.

A row is the state's values in order. A list starts with its length, and an optional value with a flag. The rest of
the row is zero, so equal states have equal rows. Array shapes are fixed, and are kept apart from the rows.
"""

import math
import struct
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from rachel.rl.compiler.emitter import STRINGS_BY_HASH, hash_string
from rachel.rl.compiler.type_inference import MAPPINGS, get_field_values
from rachel.rl.compiler.value_types import (
    BOOL,
    FLOAT,
    NONE,
    STRING,
    ArrayType,
    EnumType,
    ListType,
    NumpyScalarType,
    RecordType,
    get_number_type,
    is_named_tuple,
)

ROW_OVERFLOW_REASON = "the state outgrows its row"


@dataclass(frozen=True)
class StateLayout:
    state_type: types.Type
    array_shapes: tuple[int, ...]  # the dimensions of each array in the state, end to end
    row_size: int


class ObjectStore:
    """Keeps any states. With `copying`, a loaded state may be changed without effect on the stored one."""

    def __init__(self, capacity: int, copying: bool = False) -> None:
        self.states = np.full(capacity, None, object)
        self.copying = copying

    def load(self, index: int) -> Any:
        return deepcopy(self.states[index]) if self.copying else self.states[index]

    def save(self, index: int, state: object) -> None:
        self.states[index] = state

    def adopt[State](self, state: State) -> State:
        """Return an initial state in the form that `load` gives. `start` may return a list that the game keeps."""
        return deepcopy(state)

    save_start = save


class RowStore:
    """Keeps states of one layout. `operations/rows.py` has the compiled form of its methods."""

    def __init__(self, layout: StateLayout, capacity: int) -> None:
        self.layout = layout
        self.states = np.zeros((capacity, layout.row_size), np.int64)
        self.array_shapes = np.array(layout.array_shapes, np.int64)

    def load(self, index: int) -> Any:
        try:
            return _decode(self.layout.state_type, iter(self.states[index].tolist()), iter(self.layout.array_shapes))
        except StopIteration, RuntimeError:
            raise ValueError(f"row {index} is not a valid state") from None

    def save(self, index: int, state: object) -> None:
        words = encode_state(self.layout.state_type, state, [])
        self.states[index] = words + [0] * (self.layout.row_size - len(words))

    def adopt[State](self, state: State) -> State:
        return state

    def save_start(self, index: int, state: object) -> None:
        self.save(index, state)


type Store = ObjectStore | RowStore


def encode_state(value_type: types.Type, value: Any, array_shapes: list[int]) -> list[int]:
    """Return the words of `value`, and append the shapes of its arrays to `array_shapes`."""
    match value_type:
        case types.Optional():
            return [0] if value is None else [1, *encode_state(value_type.type, value, array_shapes)]
        case EnumType():
            return [value_type.codes[value_type.members.index(value)]]
        case ArrayType():
            array_shapes += value.shape
            words: list[int] = (
                value.astype(float if value.dtype.kind == "f" else np.int64).ravel().view(np.int64).tolist()
            )
            return words
        case ListType():
            header = [len(value), *([-1 if value.maxlen is None else value.maxlen] if value_type.cls is deque else [])]
            return header + [word for item in value for word in encode_state(value_type.item, item, array_shapes)]
        case types.BaseTuple():
            fields = zip(value_type, value, strict=True)
        case RecordType():
            fields = zip(value_type.fields.values(), get_field_values(value, value_type), strict=True)
        case _:
            if get_number_type(value_type) == FLOAT:
                return [*struct.unpack("q", struct.pack("d", value))]
            return [] if value_type == NONE else [hash_string(value) if value_type == STRING else int(value)]
    return [word for field in fields for word in encode_state(*field, array_shapes)]


def _decode(value_type: types.Type, words: Iterator[int], dimensions: Iterator[int]) -> Any:
    match value_type:
        case types.NoneType():
            return None
        case types.Optional():
            return _decode(value_type.type, words, dimensions) if next(words) else None
        case EnumType():
            return value_type.members[value_type.codes.index(next(words))]
        case ArrayType():
            shape = [next(dimensions) for _ in range(value_type.ndim)]
            array = np.fromiter(words, np.int64, math.prod(shape)).reshape(shape)
            return (array.view(float) if value_type.dtype.kind == "f" else array).astype(value_type.dtype)
        case ListType():
            length, max_length = next(words), next(words) if value_type.cls is deque else -1
            items = [_decode(value_type.item, words, dimensions) for _ in range(length)]
            return deque(items, max_length) if max_length >= 0 else value_type.cls(items)
        case types.BaseTuple():
            return tuple(_decode(item, words, dimensions) for item in value_type)
        case RecordType():
            return _build_record(
                value_type.cls, {name: _decode(field, words, dimensions) for name, field in value_type.fields.items()}
            )
    word, number_type = next(words), get_number_type(value_type)
    number = (
        struct.unpack("d", struct.pack("q", word))[0]
        if number_type == FLOAT
        else bool(word)
        if number_type == BOOL
        else word
    )
    if isinstance(value_type, NumpyScalarType) and (scalar := np.array(number).astype(value_type.dtype)[()]) == number:
        return scalar
    return STRINGS_BY_HASH[word] if value_type == STRING else number


def _build_record(cls: Any, fields: dict[str, Any]) -> Any:
    if isinstance(cls, tuple):
        return fields
    if cls in MAPPINGS:
        return cls(dict(zip(*fields.values(), strict=True)))
    if is_named_tuple(cls):
        return cls(**fields)
    record = object.__new__(cls)  # __post_init__ must not run again
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record
