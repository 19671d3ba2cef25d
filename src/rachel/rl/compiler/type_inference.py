"""Compiled types for Python values, from annotations and from sampled states."""

import dataclasses
import enum
import typing
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from types import FunctionType, NoneType, UnionType
from typing import Any, cast

import numpy as np
from numba import types

from rachel.rl.compiler.errors import UnsupportedError
from rachel.rl.compiler.source import is_handwritten
from rachel.rl.compiler.value_types import (
    BOOL,
    FLOAT,
    INT,
    NEVER,
    NONE,
    STRING,
    ArrayType,
    EnumType,
    ListType,
    NumpyScalarType,
    RecordType,
    is_named_tuple,
    try_unify,
    unify,
)

type Descriptor = Any  # a class, or a tuple of a container class and sets of the descriptors of its contents

MAPPINGS = dict, Counter
_SCALARS = {bool: BOOL, int: INT, float: FLOAT, str: STRING, NoneType: NONE}
_MAX_TUPLE_FIELDS = 32  # a longer tuple compiles as a sequence of one type
_SPECIAL_METHODS = "eq ne lt le gt ge bool len iter contains getitem getattr getattribute setattr new init".split()  # noqa: SIM905


def get_field_names(cls: Any) -> tuple[str, ...] | None:
    """Return the fields of a dataclass or a named tuple, and None for any other class."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return cls._fields if is_named_tuple(cls) else None


def has_string_keys(value: object) -> bool:
    return type(value) is dict and len(value) > 0 and all(type(key) is str for key in value)


class TypeRegistry:
    """The field types of each record class: its annotations, widened to hold every sampled value.

    A record is mutable only if `assigned_names`, the attributes that the rules assign, has one of its fields.
    """

    def __init__(self, assigned_names: Collection[str]) -> None:
        self._assigned_names = assigned_names
        self.sampled_fields: dict[Any, dict[str, set[Descriptor]]] = defaultdict(lambda: defaultdict(set))
        self.has_lists = False  # whether the size of a sampled state can vary
        self._record_types: dict[Any, RecordType | None] = {}

    def add_sample(self, value: Any) -> Descriptor:
        """Record the types of all fields within `value`, and return its descriptor."""
        cls = type(value)
        if cls in _SCALARS or isinstance(value, enum.Enum | np.generic):
            return cls
        if cls is np.ndarray:
            return cls, value.dtype.char, value.ndim
        if cls is tuple and len(value) <= _MAX_TUPLE_FIELDS:
            return tuple, *(frozenset([self.add_sample(item)]) for item in value)
        self.has_lists |= cls in (list, deque, tuple, set, frozenset, *MAPPINGS)
        if cls in (list, deque, tuple, set, frozenset):
            return ListType, cls, frozenset(map(self.add_sample, value))
        if cls in MAPPINGS and not has_string_keys(value):
            return cls, frozenset(map(self.add_sample, value)), frozenset(map(self.add_sample, value.values()))
        key = tuple(value) if cls is dict else cls
        for name in value if cls is dict else get_field_names(cls) or ():
            self.sampled_fields[key][name].add(self.add_sample(value[name] if cls is dict else getattr(value, name)))
        return (RecordType, key) if cls is dict else cls

    def summarize_samples(self, descriptors: Iterable[Descriptor]) -> tuple[list[type], object]:
        """Return the classes among all samples, and a description whose repr is the same in every process."""
        classes: list[type] = []

        def describe(value: Any) -> object:
            if isinstance(value, type):
                classes.append(value)
                return value.__qualname__
            if isinstance(value, set | frozenset):
                return sorted(map(repr, map(describe, value)))
            return [*map(describe, value)] if isinstance(value, tuple) else value

        fields = {
            (cls, name, frozenset(each)) for cls, names in self.sampled_fields.items() for name, each in names.items()
        }
        summary = describe((frozenset(descriptors), fields))
        return sorted(set(classes) - {ListType, RecordType}, key=lambda cls: cls.__qualname__), summary

    def resolve(self, descriptors: Iterable[Descriptor]) -> types.Type:
        """Return one type that holds a value of each descriptor."""
        candidates = [self._resolve_one(descriptor) for descriptor in sorted(descriptors, key=repr)]
        if len({len(candidate) for candidate in candidates if isinstance(candidate, types.BaseTuple)}) > 1:
            candidates.insert(0, ListType(NEVER, tuple))
        return unify(candidates)

    def get_record_type(self, cls: Any) -> RecordType:
        """A field that has neither a usable annotation nor a sample has the type NEVER."""
        if cls not in self._record_types:
            self._record_types[cls] = None
            try:
                names, hints = (cls, {}) if isinstance(cls, tuple) else (validate_class(cls), _get_type_hints(cls))
                fields = {name: self._resolve_field(self.sampled_fields[cls][name], hints.get(name)) for name in names}
            finally:
                del self._record_types[cls]
            self._record_types[cls] = RecordType(cls, fields, self._is_mutable(cls, names))
        if (record_type := self._record_types[cls]) is None:
            raise UnsupportedError(f"{cls.__name__} contains itself; refer to other instances by their index in a list")
        return record_type

    def _is_mutable(self, cls: Any, names: Iterable[str]) -> bool:
        if isinstance(cls, tuple):
            return bool(self.sampled_fields[cls][cls[0]])  # a dict with these keys is part of the state
        is_frozen = is_named_tuple(cls) or cls.__dataclass_params__.frozen
        return not is_frozen and any(name in self._assigned_names for name in names)

    def _resolve_field(self, samples: set[Descriptor], annotation: object) -> types.Type:
        """Python does not enforce annotations, so one that contradicts the samples is ignored."""
        sampled = self.resolve(samples)
        try:
            return try_unify([self.resolve(_describe_annotation(annotation)), sampled]) or sampled
        except UnsupportedError:
            return sampled

    def _resolve_one(self, descriptor: Any) -> types.Type:
        if not isinstance(descriptor, tuple):
            if descriptor in _SCALARS:
                return _SCALARS[descriptor]
            if issubclass(descriptor, np.generic):
                return NumpyScalarType(np.dtype(descriptor))
            return get_enum_type(descriptor) if issubclass(descriptor, enum.Enum) else self.get_record_type(descriptor)
        cls, *contents = descriptor
        if cls is np.ndarray:
            return ArrayType(np.dtype(contents[0]), contents[1])
        if cls is ListType:
            return ListType(self.resolve(contents[1]), contents[0])
        if cls is RecordType:
            return self.get_record_type(contents[0])
        items = [self.resolve(content) for content in contents]
        return types.BaseTuple.from_types(items) if cls is tuple else create_mapping_type(cls, *items)


def create_mapping_type(cls: type, key: types.Type, value: types.Type) -> RecordType:
    return RecordType(cls, {"keys": ListType(key), "values": ListType(value)})


def get_enum_type(cls: type[enum.Enum]) -> EnumType:
    if issubclass(cls, enum.Flag | float | tuple):
        raise UnsupportedError(f"the enum {cls.__name__} does not compile; derive it from Enum, IntEnum or StrEnum")
    _reject_special_methods(cls, [name for name in _SPECIAL_METHODS if name not in ("new", "init")])
    return EnumType(cls)


def validate_class(cls: Any) -> tuple[str, ...]:
    """Return the field names of a class whose instances compile."""
    if (names := get_field_names(cls)) is None:
        advice = "use a dataclass, a named tuple, an enum, a list, a deque or a tuple"
        raise UnsupportedError(f"values of type {cls.__name__} do not compile; {advice}")
    _reject_special_methods(cls, _SPECIAL_METHODS)
    return names


def _reject_special_methods(cls: type, names: Iterable[str]) -> None:
    for name in names:
        if is_handwritten(method := getattr(cls, f"__{name}__", None)):
            code = cast(FunctionType, method).__code__
            reason = f"{cls.__name__}.__{name}__ does not compile; call an ordinary method instead"
            raise UnsupportedError(reason, (code.co_filename, code.co_firstlineno))


def _get_type_hints(cls: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls)
    except NameError, TypeError, AttributeError:  # a forward reference that only a type checker resolves
        return {}


def _describe_annotation(annotation: Any) -> frozenset[Descriptor]:
    """Return no descriptor for an annotation that does not determine a type."""
    if isinstance(annotation, typing.TypeAliasType):
        return _describe_annotation(annotation.__value__)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return frozenset(map(type, arguments))
    contents = [_describe_annotation(argument) for argument in arguments if argument is not Ellipsis]
    if origin is UnionType:
        return frozenset().union(*contents)
    if origin in (list, deque, set, frozenset) or Ellipsis in arguments:
        return frozenset([(ListType, origin, contents[0])] if contents else [])
    if origin in (tuple, dict):
        return frozenset([(origin, *contents)] if contents else [])
    is_known = annotation in _SCALARS or isinstance(annotation, enum.EnumType) or get_field_names(annotation)
    return frozenset([annotation] if origin is None and is_known else [])


def get_field_values(value: Any, record_type: RecordType) -> list[Any]:
    """Return the Python values of a record's fields."""
    if record_type.cls is range:
        return [value.start, value.step, len(value)]
    if record_type.cls in MAPPINGS:
        return [list(value), list(value.values())]
    return [value[name] if isinstance(value, dict) else getattr(value, name) for name in record_type.fields]
