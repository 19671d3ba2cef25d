"""Attributes, method calls and constructors of dataclasses, named tuples, enums and the game itself."""

import dataclasses
import enum
import inspect
from collections import deque
from functools import cached_property
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numba import types

from rachel.rl.compiler.emitter import Emitter, Value, as_bool, as_int, implements, reject_operands
from rachel.rl.compiler.errors import UnsupportedError
from rachel.rl.compiler.operations.arrays import get_array_attribute
from rachel.rl.compiler.operations.constants import create_constant
from rachel.rl.compiler.operations.conversions import convert
from rachel.rl.compiler.operations.sequences import (
    as_mapping,
    create_list,
    get_element,
    get_record_class,
    has_constant_keys,
    is_fixed_tuple,
    set_field,
)
from rachel.rl.compiler.prelude import containers
from rachel.rl.compiler.prelude.arrays import ArrayMethods
from rachel.rl.compiler.type_inference import MAPPINGS, get_field_names
from rachel.rl.compiler.value_types import (
    I1,
    INT,
    NEVER,
    ArrayType,
    EnumType,
    ListType,
    NumpyScalarType,
    ObjectType,
    RecordType,
    StaticType,
    get_number_type,
    is_named_tuple,
    try_unify,
)

_MISSING = dataclasses.MISSING


def _get_owner(value: Value) -> Any:
    """Return the Python object on which a value's attributes and methods are looked up."""
    if isinstance(value.type, ObjectType | StaticType):
        return value.type.owner if isinstance(value.type, ObjectType) else value.type.value
    cls = getattr(value.type, "cls", None)
    return cls if isinstance(cls, enum.EnumType) or get_field_names(cls) is not None else _MISSING


def get_attribute(emitter: Emitter, value: Value, name: str) -> Value:
    value = emitter.unwrap(value)
    owner = _get_owner(value)
    if name not in ("keys", "values") and isinstance(
        method := getattr(_get_builtin_methods(value, name), name, None), FunctionType
    ):
        return emitter.create_struct(method, self=as_mapping(emitter, value))
    if isinstance(value.type, RecordType) and name in value.type.fields and not has_constant_keys(value):
        return emitter.get_field(value, name)
    if isinstance(value.type, ArrayType) and (result := get_array_attribute(emitter, value, name)):
        return result
    member = _MISSING if owner is _MISSING else inspect.getattr_static(owner, name, _MISSING)
    if isinstance(value.type, EnumType) and all(hasattr(each, name) for each in value.type.members):
        if value.type.is_integer and name == "value":
            return as_int(value.ir)
        table = create_constant(emitter, [getattr(each, name) for each in value.type.members])
        index = (
            emitter.call("find_index", create_constant(emitter, value.type.members), value)
            if value.type.is_integer
            else value
        )
        return get_element(emitter, table, index)
    is_instance = not isinstance(value.type, StaticType) or not isinstance(owner, type | ModuleType)
    if is_instance and isinstance(member, property):
        return emitter.call(member.fget, value)
    if is_instance and isinstance(member, FunctionType) and name not in _get_instance_attributes(value):
        return emitter.create_struct(member, self=value)
    is_computed = isinstance(member, cached_property) and isinstance(owner, type)
    if is_computed or (member is _MISSING and not (isinstance(owner, ModuleType) and hasattr(owner, name))):
        raise reject_operands(f"the attribute {name!r}", value)
    return create_constant(emitter, getattr(owner, name))


def _get_instance_attributes(value: Value) -> Any:
    return getattr(_get_owner(value), "__dict__", ()) if isinstance(value.type, ObjectType | StaticType) else ()


def set_attribute(emitter: Emitter, target: Value, value: Value, name: str) -> Value:
    if isinstance(target.type, ObjectType):
        raise UnsupportedError(f"the rules assign the game's attribute {name!r}; keep whatever changes in the state")
    return set_field(emitter, emitter.unwrap(target), name, value)


def call_method(emitter: Emitter, receiver: Value, /, *arguments: Value, name_: str, **keywords: Value) -> Value:
    receiver = emitter.unwrap(receiver)
    cls = get_record_class(receiver)
    if is_named_tuple(cls) and name_ == "_replace":
        return _replace_fields(emitter, receiver, **keywords)
    if methods := _get_builtin_methods(receiver, name_):
        if method := getattr(methods, name_, None):
            return emitter.call(method, as_mapping(emitter, receiver), *arguments, **keywords)
        raise reject_operands(f"the method {name_}()", receiver)
    member = inspect.getattr_static(_get_owner(receiver), name_, None)
    if isinstance(receiver.type, EnumType) and isinstance(member, FunctionType):
        return emitter.call(member, receiver, *arguments, **keywords)
    return call_value(emitter, get_attribute(emitter, receiver, name_), *arguments, **keywords)


def _get_builtin_methods(receiver: Value, name: str) -> type | None:
    if isinstance(receiver.type, ListType):
        methods: dict[type, type] = {
            list: containers.ListMethods,
            deque: containers.DequeMethods,
            set: containers.SetMethods,
        }
        return methods.get(receiver.type.cls, containers.TupleMethods)
    if is_fixed_tuple(receiver) and getattr(get_record_class(receiver) or tuple, name, None) in (
        tuple.count,
        tuple.index,
    ):
        return containers.TupleMethods
    if get_record_class(receiver) in MAPPINGS or has_constant_keys(receiver):
        return containers.DictMethods
    if isinstance(receiver.type, ArrayType):
        return ArrayMethods
    return containers.IntegerMethods if receiver.type == INT else None


def call_super(
    emitter: Emitter, base: Value, receiver: Value, /, *arguments: Value, name_: str, **keywords: Value
) -> Value:
    owner = _get_owner(receiver)
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    for cls in classes[classes.index(base.type.value) + 1 :] if base.type.value in classes else ():
        if isinstance(method := vars(cls).get(name_), FunctionType):
            return emitter.call(method, receiver, *arguments, **keywords)
        if isinstance(method, staticmethod):
            return emitter.call(method.__func__, *arguments, **keywords)
    raise reject_operands(f"super().{name_}()", receiver)


def call_value(emitter: Emitter, callee: Value, /, *arguments: Value, **keywords: Value) -> Value:
    callee = emitter.unwrap(callee)
    if isinstance(closure := get_record_class(callee), FunctionType):
        return emitter.call(closure, *emitter.get_fields(callee), *arguments, **keywords)
    if not isinstance(callee.type, StaticType):
        raise reject_operands("a call", callee)
    function = callee.type.value
    if isinstance(function, MethodType) and emitter.program.is_user_code(function.__func__):
        return emitter.call(function.__func__, create_constant(emitter, function.__self__), *arguments, **keywords)
    if isinstance(function, enum.EnumType) and len(arguments) == 1:
        members = create_constant(emitter, list(function))
        if arguments[0].type == members.type.item:
            return arguments[0]
        values = create_constant(emitter, [member.value for member in members.type.item.members])
        return get_element(emitter, members, emitter.call("get_index", values, *arguments))
    if isinstance(function, type) and get_field_names(function) is not None:
        return _construct(emitter, function, arguments, keywords)
    if isinstance(function, type) and issubclass(function, np.generic) and len(arguments) == 1:
        return _create_numpy_scalar(emitter, np.dtype(function), arguments[0])
    return emitter.call(function, *arguments, **keywords)


def _create_numpy_scalar(emitter: Emitter, dtype: np.dtype, number: Value) -> Value:
    if not get_number_type(number.type):
        raise reject_operands(f"numpy.{dtype}", number)
    return emitter.call("cast_number", number, emitter.create_zero(StaticType(NumpyScalarType(dtype).dtype.type)))


def _construct(emitter: Emitter, cls: Any, arguments: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
    try:
        bound_arguments = inspect.signature(cls).bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise UnsupportedError(f"{cls.__name__}(): {error}") from None
    names = emitter.program.registry.get_record_type(cls).fields
    if not bound_arguments.keys() <= names.keys():
        raise UnsupportedError(f"{cls.__name__} has an InitVar; use a static method that builds the instance")
    record = create_record(
        emitter, cls, {name: bound_arguments.get(name) or _create_default(emitter, cls, name) for name in names}
    )
    if hasattr(cls, "__post_init__"):
        emitter.call(cls.__post_init__, record)
    return record


def _create_default(emitter: Emitter, cls: Any, name: str) -> Value:
    if is_named_tuple(cls):
        return create_constant(emitter, cls._field_defaults[name])
    field = cls.__dataclass_fields__[name]
    if field.default_factory is not _MISSING:
        return call_value(emitter, create_constant(emitter, field.default_factory))
    if field.default is _MISSING:
        raise UnsupportedError(f"{cls.__name__}.{name} has no initial value; give it a default")
    return create_constant(emitter, field.default)


def create_record(emitter: Emitter, cls: Any, fields: dict[str, Value]) -> Value:
    """A field has its declared type. One that is not fully declared, or that is immutable, also fits its value."""
    declared = emitter.program.registry.get_record_type(cls)
    field_types = {}
    for name, value in fields.items():
        field_type = declared.fields[name]
        if not declared.is_mutable or _is_incomplete(field_type):
            field_type = try_unify([field_type, value.type]) or value.type
        field_types[name] = field_type
    values = [convert(emitter, value, field_types[name]).ir for name, value in fields.items()]
    return emitter.create_record(RecordType(cls, field_types, declared.is_mutable), values)


def _is_incomplete(value_type: types.Type) -> bool:
    return _is_incomplete(value_type.item) if isinstance(value_type, ListType) else value_type == NEVER


@implements(dataclasses.replace)
def _replace_fields(emitter: Emitter, record: Value, /, **changes: Value) -> Value:
    cls = get_record_class(record := emitter.unwrap(record))
    if get_field_names(cls) is None:
        raise reject_operands("replace()", record)
    names = cls._fields if is_named_tuple(cls) else [field.name for field in dataclasses.fields(cls) if field.init]
    return _construct(emitter, cls, (), {name: emitter.get_field(record, name) for name in names} | changes)


def create_dict(emitter: Emitter, *items: Value, keys: tuple[str, ...] | None = None) -> Value:
    """`items` are the values for constant string `keys`, and otherwise keys and values in alternation."""
    if keys:
        return create_record(emitter, keys, dict(zip(keys, items, strict=True)))
    return emitter.call("build_dict", create_list(emitter, *items[::2]), create_list(emitter, *items[1::2]))


@implements(isinstance)
def test_instance(emitter: Emitter, value: Value, cls: Value) -> Value:
    is_present, content = emitter.split_optional(value)
    if content.type == NEVER:
        return as_bool(I1(0))
    actual = getattr(content.type, "cls", None)
    if not isinstance(cls.type, StaticType) or not (isinstance(actual, enum.EnumType) or get_field_names(actual)):
        raise reject_operands("isinstance()", value, advice="keep each variable to one type")
    return as_bool(is_present if issubclass(actual, cls.type.value) else I1(0))  # type: ignore[arg-type]
