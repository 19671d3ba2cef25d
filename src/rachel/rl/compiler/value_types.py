"""Numba types for the Python values that rules use. None is reference-counted: objects live in an arena."""

import enum
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from rachel.core.jit.numba_compat import get_typing_context
from rachel.rl.compiler.errors import UnsupportedError

BOOL, INT, FLOAT, NONE = types.boolean, types.int64, types.float64, types.none
I1, I32, I64, F64, POINTER = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.DoubleType(), ir.IntType(8).as_pointer()
_serial_numbers = itertools.count()


class RulesType(types.Type):
    """`label` is the type's name in messages. Types with equal `identity` are equal."""

    def __init__(self, label: str, *identity: object) -> None:
        self.label, self.identity = label, identity
        super().__init__(f"{type(self).__name__}{next(_serial_numbers)}")

    @property
    def key(self) -> tuple[object, ...]:
        return self.identity


class NeverType(RulesType):
    """The type of an expression that cannot complete, such as an item of a list that is always empty."""

    def unify(self, context: object, other: types.Type) -> types.Type:
        return other


NEVER = NeverType("nothing")


class TruthType(RulesType):
    """A value of which only the truth is known, such as `items and items[0] > 1`."""

    def unify(self, context: object, other: types.Type) -> types.Type | None:
        return self if types.unliteral(other) == BOOL else None


TRUTH = TruthType("the result of `and`")
STRING = RulesType("str", str)  # held as a hash of its text, so it supports equality only


class StaticType(RulesType):
    """A function, class, module or other object that is known at compile time."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(getattr(value, "__name__", type(value).__name__), id(value))


class EnumType(RulesType):
    """A member is held as its value if the enum derives from int, and otherwise as its index."""

    def __init__(self, cls: type[enum.Enum]) -> None:
        self.cls, self.members, self.is_integer = cls, list(cls), issubclass(cls, int)
        self.codes = [member.value for member in cls] if self.is_integer else list(range(len(cls)))
        super().__init__(cls.__name__, cls)

    def unify(self, context: Any, other: types.Type) -> types.Type | None:
        is_number = isinstance(other, types.Number | types.Boolean) or getattr(other, "is_integer", False)
        return context.unify_pairs(INT, other) if self.is_integer and is_number else None


class NumpyScalarType(RulesType):
    """A number that may be a NumPy scalar. It is held in 64 bits, and arithmetic checks that `dtype` agrees."""

    def __init__(self, dtype: np.dtype) -> None:
        if dtype.kind not in "biuf" or dtype in (np.uint64, np.float16, np.longdouble):
            raise UnsupportedError(f"the dtype {dtype} does not compile; use int64 or float64")
        self.dtype, self.python_type = dtype, {"b": BOOL, "f": FLOAT}.get(dtype.kind, INT)
        super().__init__(f"numpy.{dtype}", dtype)

    def unify(self, context: object, other: types.Type) -> types.Type | None:
        """Keep the narrower dtype, whose checks imply those of the wider one."""
        other = types.unliteral(other)
        if isinstance(other, NumpyScalarType):
            dtype = other.dtype
        elif other in (BOOL, INT, FLOAT) or (isinstance(other, EnumType) and other.is_integer):
            dtype = np.dtype({BOOL: bool, FLOAT: float}.get(other, int))
        else:
            return None
        rank = {"b": 0, "i": 1, "u": 1, "f": 2}
        first, second = sorted((self.dtype, dtype), key=lambda each: (-rank[each.kind], each.itemsize))
        is_comparable = rank[first.kind] != rank[second.kind] or np.can_cast(first, second)
        return NumpyScalarType(first) if is_comparable else None


class ListType(RulesType):
    """A pointer to a growable buffer. `cls` is list, deque, set, frozenset, tuple, or Sequence for a list or tuple."""

    def __init__(self, item: types.Type, cls: type = list) -> None:
        self.item, self.cls, self.is_mutable = item, cls, cls in (list, deque, set)
        super().__init__(f"{cls.__name__}[{describe_type(item)}]", item, cls)

    def unify(self, context: object, other: types.Type) -> types.Type | None:
        if not isinstance(other, ListType | types.BaseTuple):
            return None
        cls, items = (other.cls, [other.item]) if isinstance(other, ListType) else (tuple, list(other))
        item = try_unify([self.item, *items])
        if item is None or (cls != self.cls and not {cls, self.cls} <= {list, tuple, Sequence}):
            return None
        return ListType(item, cls if cls == self.cls else Sequence)


class RecordType(RulesType):
    """Named fields: a pointer if mutable, and otherwise held by value.

    `cls` is a dataclass, a named tuple, the tuple of keys of a dict with constant string keys, a mapping class
    (fields `keys` and `values`), an iterator class such as range, or a function with its captured variables.
    """

    def __init__(self, cls: Any, fields: dict[str, types.Type], is_mutable: bool = False) -> None:
        self.cls, self.fields, self.is_mutable = cls, fields, is_mutable
        super().__init__(getattr(cls, "__name__", "dict"), cls, tuple(fields.items()), is_mutable)

    def unify(self, context: object, other: types.Type) -> types.Type | None:
        if not isinstance(other, RecordType) or other.cls != self.cls or self.is_mutable or other.is_mutable:
            return None
        fields = {name: try_unify([field, other.fields.get(name, NEVER)]) for name, field in self.fields.items()}
        return None if None in fields.values() or list(fields) != list(other.fields) else RecordType(self.cls, fields)


class ObjectType(RecordType):
    """An argument of an entry point. Its numbers and arrays are fields; its other attributes are constants."""

    def __init__(self, owner: object, fields: dict[str, types.Type]) -> None:
        super().__init__(type(owner), fields, is_mutable=True)
        self.owner, self.identity = owner, (*self.identity, id(owner))


class ArrayType(RulesType):
    def __init__(self, dtype: np.dtype, ndim: int, is_contiguous: bool = True) -> None:
        self.item, self.dtype, self.ndim, self.is_contiguous = NumpyScalarType(dtype), dtype, ndim, is_contiguous
        super().__init__(f"{ndim}-dimensional {dtype} array", dtype, ndim, is_contiguous)

    def unify(self, context: object, other: types.Type) -> types.Type | None:
        is_compatible = isinstance(other, ArrayType) and (other.dtype, other.ndim) == (self.dtype, self.ndim)
        return ArrayType(self.dtype, self.ndim, False) if is_compatible else None


def _create_model(manager: Any, value_type: RulesType) -> Any:
    match value_type:
        case ArrayType():
            dimensions = types.UniTuple(INT, value_type.ndim)
            members = [("data", types.voidptr), ("shape", dimensions), ("strides", dimensions), ("is_writable", BOOL)]
            return models.StructModel(manager, value_type, members)
        case RecordType(is_mutable=False):
            fields = [*value_type.fields.values()] or [BOOL]
            return models.StructModel(manager, value_type, [(f"f{index}", item) for index, item in enumerate(fields)])
        case RecordType() | ListType():
            return models.PrimitiveModel(manager, value_type, POINTER)
    is_float = isinstance(value_type, NumpyScalarType) and value_type.python_type == FLOAT
    return models.PrimitiveModel(manager, value_type, F64 if is_float else I64)


for _class in RulesType, RecordType, *RulesType.__subclasses__(), ObjectType:
    register_model(_class)(_create_model)


def try_unify(candidates: Iterable[types.Type]) -> types.Type | None:
    result = NEVER
    for candidate in candidates:
        result = result if candidate == NEVER else get_typing_context().unify_pairs(result, candidate)
        if result is None:
            return None
    return result


def unify(candidates: Iterable[types.Type]) -> types.Type:
    distinct = list(dict.fromkeys(candidates))
    if (result := try_unify(distinct)) is None:
        labels = " and ".join(sorted(map(describe_type, distinct))[:4])
        raise UnsupportedError(f"one value or container holds both {labels}; keep to one type, or that type and None")
    return result


def describe_type(value_type: types.Type) -> str:
    if isinstance(value_type, types.Optional):
        return f"{describe_type(value_type.type)} | None"
    if isinstance(value_type, types.BaseTuple):
        return f"tuple[{', '.join(map(describe_type, value_type))}]"
    if isinstance(value_type, RulesType):
        return value_type.label
    return {BOOL: "bool", INT: "int", FLOAT: "float", NONE: "None"}.get(types.unliteral(value_type), str(value_type))


def is_named_tuple(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def get_number_type(value_type: types.Type) -> types.Type | None:
    """Return BOOL, INT or FLOAT for a type that takes part in arithmetic."""
    if isinstance(value_type, NumpyScalarType):
        return value_type.python_type
    if isinstance(value_type, EnumType):
        return INT if value_type.is_integer else None
    return value_type if value_type in (BOOL, INT, FLOAT) else None
