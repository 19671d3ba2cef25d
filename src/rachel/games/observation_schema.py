"""The structure of a game's observations, inferred from samples: how each value maps to a row of numbers."""

import dataclasses
import enum
import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

_MAX_STRING_CATEGORIES = 64  # more distinct strings than this are encoded character by character
_MAX_POSITIONAL_ITEMS = 64  # of a sequence whose items differ in type
_NUMBERS = int, float, np.number, np.bool_
_SEQUENCES = list, tuple, deque, set, frozenset, np.ndarray, range


class SchemaMismatchError(ValueError):
    """A value does not have the structure that the schema describes."""


@cache
def hash_string(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8]) >> 1


class Node:
    def encode(self, value: Any, row: list[Any], overflow: list[Any]) -> None:
        """Append the numbers of `value` to `row`, and whatever the schema has no column for to `overflow`."""
        raise NotImplementedError

    def decode(self, numbers: Iterator[Any]) -> Any:
        raise NotImplementedError

    def get_categories(self) -> list[int]:
        """Return each column's category count, or 0 for a number."""
        raise NotImplementedError

    def is_numeric(self) -> bool:
        """Return whether the row is just the value's numbers, as `flatten_numbers` orders them."""
        return False

    def may_overflow(self) -> bool:
        return False

    def to_state(self) -> list[Any]:
        raise NotImplementedError


@dataclass(frozen=True)
class Number(Node):
    cls: type = field(default=float, compare=False)

    def encode(self, value: Any, row: list[Any], overflow: list[Any]) -> None:
        if not isinstance(value, _NUMBERS):
            raise SchemaMismatchError(f"expected a number, got {value!r}")
        row.append(value)

    def decode(self, numbers: Iterator[Any]) -> Any:
        number = next(numbers)
        return self.cls(number) if self.cls(number) == number else number

    def get_categories(self) -> list[int]:
        return [0]

    def is_numeric(self) -> bool:
        return True

    def to_state(self) -> list[Any]:
        return ["number"]


@dataclass(frozen=True)
class Category(Node):
    """An enum member, or with `is_open` a string. Category 0 is an absent value, or a string not in `names`."""

    names: tuple[str, ...]
    is_open: bool
    members: tuple[object, ...] = field(default=(), compare=False, repr=False)

    def encode(self, value: Any, row: list[Any], overflow: list[Any]) -> None:
        if type(value) is int and value in self.members:  # equal to a member of an IntEnum
            value = self.members[self.members.index(value)]
        name = value.name if isinstance(value, enum.Enum) else value
        if not isinstance(name, str) or not (self.is_open or name in self.names):
            raise SchemaMismatchError(f"expected one of {', '.join(self.names)}, got {value!r}")
        row.append(self.names.index(name) + 1 if name in self.names else 0)
        if name not in self.names:
            overflow.append(hash_string(name) >> 11)

    def decode(self, numbers: Iterator[Any]) -> Any:
        return ("?", *(self.members or self.names))[int(next(numbers))]

    def get_categories(self) -> list[int]:
        return [len(self.names) + 1]

    def may_overflow(self) -> bool:
        return self.is_open

    def to_state(self) -> list[Any]:
        return ["category", list(self.names), self.is_open]


@dataclass(frozen=True)
class Optional(Node):
    """A flag, and then the content or zeros."""

    content: Node

    def encode(self, value: Any, row: list[Any], overflow: list[Any]) -> None:
        row.append(int(value is not None))
        if value is None:
            row += [0] * len(self.content.get_categories())
        else:
            self.content.encode(value, row, overflow)

    def decode(self, numbers: Iterator[Any]) -> Any:
        is_present, content = next(numbers), self.content.decode(numbers)
        return content if is_present else None

    def get_categories(self) -> list[int]:
        return [0, *self.content.get_categories()]

    def may_overflow(self) -> bool:
        return self.content.may_overflow()

    def to_state(self) -> list[Any]:
        return ["optional", self.content.to_state()]


@dataclass(frozen=True)
class Fields(Node):
    """A dataclass, a dict with fixed string keys in sorted order, or a sequence whose keys are its indices."""

    keys: tuple[int | str, ...]
    fields: tuple[Node, ...]
    cls: Any = field(default=None, compare=False, repr=False)

    def encode(self, value: Any, row: list[Any], overflow: list[Any]) -> None:
        try:
            items: Any = _get_dataclass_fields(value) if dataclasses.is_dataclass(value) else value
            values = [items[key] for key in self.keys] if len(items) == len(self.keys) else None
        except TypeError, LookupError:
            values = None
        if values is None:
            raise SchemaMismatchError(f"expected the fields {list(self.keys)}, got {value!r}")
        for node, item in zip(self.fields, values, strict=True):
            node.encode(item, row, overflow)

    def decode(self, numbers: Iterator[Any]) -> Any:
        items = {key: node.decode(numbers) for key, node in zip(self.keys, self.fields, strict=True)}
        if dataclasses.is_dataclass(self.cls):
            record = object.__new__(self.cls)  # type: ignore[arg-type]
            for name, item in items.items():
                object.__setattr__(record, str(name), item)
            return record
        return _create_sequence(self.cls or tuple, [*items.values()]) if 0 in items and self.cls is not dict else items

    def get_categories(self) -> list[int]:
        return [count for node in self.fields for count in node.get_categories()]

    def is_numeric(self) -> bool:
        return all(node.is_numeric() for node in self.fields)

    def may_overflow(self) -> bool:
        return any(node.may_overflow() for node in self.fields)

    def to_state(self) -> list[Any]:
        return ["fields", list(self.keys), [node.to_state() for node in self.fields]]


@dataclass(frozen=True)
class Items(Node):
    """`capacity` items of one type. If `is_variable`, each has a flag first, and further items overflow."""

    item: Node
    capacity: int
    is_variable: bool
    cls: Any = field(default=list, compare=False, repr=False)

    def encode(self, value: Any, row: list[Any], overflow: list[Any]) -> None:
        items = _get_items(value) if isinstance(value, (*_SEQUENCES, str, dict)) else None
        if items is None or not (self.is_variable or len(items) == self.capacity):
            raise SchemaMismatchError(f"expected a sequence of {self.capacity} items, got {value!r}")
        for index, item in enumerate(items):
            target = row if index < self.capacity else overflow
            target += [1] if self.is_variable else []
            self.item.encode(item, target, overflow)
        if self.is_variable:
            row += [0] * ((self.capacity - len(items)) * (1 + len(self.item.get_categories())))

    def decode(self, numbers: Iterator[Any]) -> Any:
        slots = [(not self.is_variable or next(numbers), self.item.decode(numbers)) for _ in range(self.capacity)]
        return _create_sequence(self.cls, [item for is_present, item in slots if is_present])

    def get_categories(self) -> list[int]:
        return ([0, *self.item.get_categories()] if self.is_variable else self.item.get_categories()) * self.capacity

    def is_numeric(self) -> bool:
        return not self.is_variable and self.cls not in (dict, set, frozenset) and self.item.is_numeric()

    def may_overflow(self) -> bool:
        return self.is_variable or self.item.may_overflow()

    def to_state(self) -> list[Any]:
        return ["items", self.item.to_state(), self.capacity, self.is_variable]


def _get_dataclass_fields(value: Any) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}


def _get_items(value: Any) -> Sequence[Any]:
    """Sets and dicts are sorted, so that equal ones have equal rows."""
    if isinstance(value, set | frozenset | dict):
        return sorted(value.items() if isinstance(value, dict) else value, key=repr)
    return value.tolist() if isinstance(value, np.ndarray) else value


def _create_sequence(cls: Any, items: list[Any]) -> Any:
    if cls is str:
        return "".join(items)
    return (
        np.array(items)
        if cls is np.ndarray
        else cls(*items)
        if hasattr(cls, "_fields")
        else items
        if cls is range
        else cls(items)
    )


def infer_schema(samples: Sequence[Any], numbers: set[float]) -> Node:
    """Return the schema of values that all occur at one position of an observation. Add their numbers to `numbers`."""
    values, classes = samples, set(map(type, samples))
    if type(None) in classes:
        return Optional(infer_schema([sample for sample in samples if sample is not None], numbers))
    if np.ndarray in classes:
        values = [sample[()] if isinstance(sample, np.ndarray) and not sample.ndim else sample for sample in samples]
        classes = set(map(type, values))
    cls: Any = min(classes, key=repr, default=int)
    if len(classes) == 1 and issubclass(cls, enum.Enum) and not issubclass(cls, enum.Flag):
        return Category(tuple(member.name for member in cls), False, tuple(cls))
    if all(issubclass(each, _NUMBERS) for each in classes):
        numbers.update(values)
        is_float = any(issubclass(each, float | np.floating) for each in classes)
        return Number(float if is_float else bool if classes <= {bool, np.bool_} else int)
    if classes == {str} and (len(set(values)) <= _MAX_STRING_CATEGORIES or max(map(len, values)) == 1):
        return Category(tuple(sorted(set(values))), True)
    if len(classes) == 1 and dataclasses.is_dataclass(cls):
        names = tuple(_get_dataclass_fields(values[0]))
        return Fields(names, tuple(infer_schema([*map(attrgetter(name), values)], numbers) for name in names), cls)
    if all(issubclass(each, dict) for each in classes):
        if (
            len({frozenset(value) for value in values}) == 1
            and values[0]
            and all(type(key) in (str, int) for key in values[0])
        ):
            keys = tuple(sorted(values[0]))
            return Fields(keys, tuple(infer_schema([value[key] for value in values], numbers) for key in keys), dict)
        return _infer_items(values, dict, numbers)
    if classes == {str} or all(issubclass(each, _SEQUENCES) for each in classes):
        return _infer_items(values, cls, numbers)
    class_names = sorted(each.__name__ for each in classes)
    raise TypeError(
        f"observe() returns {' and '.join(class_names)} in one position. Use numbers, strings, enums and None, within "
        "dataclasses, dicts, lists and tuples"
    )


def _infer_items(values: Sequence[Any], cls: Any, numbers: set[float]) -> Node:
    sequences = [_get_items(value) for value in values]
    lengths = {len(sequence) for sequence in sequences}
    is_variable = len(lengths) > 1 or lengths == {0} or cls in (dict, set, frozenset, str)
    if not is_variable and max(lengths) <= _MAX_POSITIONAL_ITEMS:
        columns = list(zip(*sequences, strict=True))
        column_classes = {
            frozenset(float if each in (bool, int) else each for each in set(map(type, column)) - {type(None)})
            for column in columns
        }
        if issubclass(cls, tuple) or len(column_classes - {frozenset()}) > 1:
            return Fields(tuple(range(len(columns))), tuple(infer_schema(column, numbers) for column in columns), cls)
    capacity = 1 << (max(lengths) + max(lengths) // 4).bit_length() if is_variable else max(lengths)
    return Items(infer_schema([*chain.from_iterable(sequences)], numbers), capacity, is_variable, cls)


def restore_schema(state: Any, max_size: int) -> Node:
    """Rebuild a schema from `to_state`. `max_size` bounds its column count before any list is built."""
    match state:
        case ["number"]:
            return Number()
        case ["category", names, is_open]:
            return Category(tuple(map(str, names)), bool(is_open))
        case ["optional", content]:
            return Optional(restore_schema(content, max_size))
        case ["fields", keys, fields] if len(keys) == len(fields):
            return Fields(tuple(keys), tuple(restore_schema(each, max_size) for each in fields))
        case ["items", item, int(capacity), is_variable] if 0 < capacity <= max_size:
            return Items(restore_schema(item, max_size // capacity), capacity, bool(is_variable))
    raise ValueError("the observation schema is invalid")
