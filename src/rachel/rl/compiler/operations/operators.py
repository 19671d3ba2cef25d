"""Truth values, comparisons and operators, dispatched on the types of the operands."""

import dataclasses
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numba import types

from rachel.rl.compiler.emitter import Emitter, Value, as_bool, as_int, hash_string, implements, reject_operands
from rachel.rl.compiler.operations.arithmetic import apply_arithmetic, apply_unary, compare_numbers
from rachel.rl.compiler.operations.arrays import apply_in_float32, fill_array, map_elements
from rachel.rl.compiler.operations.conversions import branch, to_integer
from rachel.rl.compiler.operations.sequences import (
    get_length,
    get_record_class,
    is_fixed_tuple,
    relabel_list,
    remove_items,
    widen_container,
)
from rachel.rl.compiler.value_types import (
    F64,
    FLOAT,
    I1,
    I64,
    NEVER,
    NONE,
    STRING,
    TRUTH,
    ArrayType,
    EnumType,
    ListType,
    NumpyScalarType,
    ObjectType,
    StaticType,
    get_number_type,
)

_SET_OPERATORS = {"or_": (1, 1, 1), "and_": (0, 1, 0), "sub": (1, 0, 0), "xor": (1, 0, 1)}  # flags of combine_sets
TRUE, FALSE = as_bool(I1(1)), as_bool(I1(0))


@implements(bool)
def test_truth(emitter: Emitter, value: Value) -> Value:
    """Unlike other operations, it returns a bool for a value of type NEVER too."""
    if isinstance(value.type, types.Optional):
        is_present, content = emitter.split_optional(value)
        return branch(emitter, is_present, lambda: test_truth(emitter, content), lambda: FALSE)
    if value.type in (NONE, NEVER):
        return FALSE
    if value.type in (types.boolean, TRUTH):
        return as_bool(emitter.builder.trunc(value.ir, I1))
    if number_type := get_number_type(value.type):
        is_float = number_type == FLOAT
        return as_bool(
            emitter.builder.fcmp_unordered("!=", value.ir, F64(0)) if is_float else emitter.compare(value.ir, "!=", 0)
        )
    if value.type == STRING:
        return as_bool(emitter.compare(value.ir, "!=", hash_string("")))
    if _is_string_enum(value) or isinstance(value.type, ArrayType | StaticType | ObjectType):
        raise reject_operands("a truth value", value, advice="compare it explicitly")
    if isinstance(value.type, EnumType) or dataclasses.is_dataclass(get_record_class(value)):
        return TRUE
    return as_bool(emitter.compare(get_length(emitter, value).ir, "!=", 0))


def narrow_false_value(emitter: Emitter, value: Value) -> Value:
    """Return the result of `value and ...` where `value` is false, in a type that a bool can be merged with."""
    content = emitter.split_optional(value)[1]
    if isinstance(content.type, ListType):
        return emitter.create_zero(TRUTH)
    is_always_true = isinstance(content.type, EnumType) and not issubclass(content.type.cls, int | str)
    return emitter.create_none() if is_always_true or dataclasses.is_dataclass(get_record_class(content)) else value


def negate(emitter: Emitter, value: Value) -> Value:
    return as_bool(emitter.builder.not_(test_truth(emitter, value).ir))


def _is_string_enum(value: Value) -> bool:
    return isinstance(value.type, EnumType) and issubclass(value.type.cls, str)


def _get_sequence_class(value: Value) -> Any:
    return tuple if is_fixed_tuple(value) else value.type.cls if isinstance(value.type, ListType) else None


def _are_sets(*values: Value) -> bool:
    return all(_get_sequence_class(value) in (set, frozenset) for value in values)


def _compare_optionals(emitter: Emitter, compare: Any, left: Value, right: Value) -> Value:
    (has_left, left), (has_right, right) = emitter.split_optional(left), emitter.split_optional(right)
    both_none = as_bool(emitter.builder.not_(emitter.builder.or_(has_left, has_right)))
    if NEVER in (left.type, right.type):
        return both_none
    return branch(emitter, emitter.builder.and_(has_left, has_right), lambda: compare(left, right), lambda: both_none)


def _may_be_none(*values: Value) -> bool:
    return any(isinstance(value.type, types.Optional | types.NoneType) for value in values)


def test_identity(emitter: Emitter, left: Value, right: Value) -> Value:
    if _may_be_none(left, right):
        return _compare_optionals(emitter, partial(test_identity, emitter), left, right)
    if all(isinstance(each.type, EnumType) for each in (left, right)) or left.type == right.type == types.boolean:
        return as_bool(emitter.builder.icmp_unsigned("==", left.ir, right.ir)) if left.type == right.type else FALSE
    if left.type == right.type and getattr(left.type, "is_mutable", False):
        return as_bool(emitter.builder.icmp_unsigned("==", left.ir, right.ir))
    raise reject_operands("`is`", left, right, advice="use ==")


def compare_values(emitter: Emitter, left: Value, right: Value, symbol: str) -> Value:
    is_equality = symbol in ("==", "!=")
    if not is_equality:
        left, right = emitter.unwrap(left), emitter.unwrap(right)
    if get_number_type(left.type) and get_number_type(right.type):
        return compare_numbers(emitter, symbol, left, right)
    if isinstance(left.type, ArrayType) or isinstance(right.type, ArrayType):
        if not all(isinstance(x.type, ArrayType) or get_number_type(x.type) for x in (left, right)):
            raise reject_operands(symbol, left, right, advice="compare arrays with numbers or arrays")
        return map_elements(emitter, partial(compare_numbers, emitter, symbol), left, right)
    if symbol == "!=":
        return negate(emitter, compare_values(emitter, left, right, "=="))
    if _may_be_none(left, right):
        return _compare_optionals(emitter, partial(compare_values, emitter, symbol="=="), left, right)
    classes = _get_sequence_class(left), _get_sequence_class(right)
    if is_fixed_tuple(left) and is_fixed_tuple(right):
        return _compare_fields(emitter, emitter.get_fields(left), emitter.get_fields(right), symbol)
    if classes[0] is classes[1] and classes[0] in (list, tuple, deque):
        difference = emitter.call("find_difference", left, right)
        return emitter.call(_SEQUENCE_COMPARISONS[symbol], left, right, difference)
    if _are_sets(left, right) and symbol in ("==", "<=", ">="):
        is_subset = emitter.call("is_subset", *((right, left) if symbol == ">=" else (left, right)))
        has_same_length = emitter.compare(get_length(emitter, left).ir, symbol, get_length(emitter, right).ir)
        return as_bool(emitter.builder.and_(is_subset.ir, has_same_length))
    cls = get_record_class(left)
    if dataclasses.is_dataclass(cls) and cls is get_record_class(right):
        options = cls.__dataclass_params__  # type: ignore[union-attr]
        if options.eq if is_equality else options.order:
            names = [field.name for field in dataclasses.fields(cls) if field.compare]
            first, second = ([emitter.get_field(record, name) for name in names] for record in (left, right))
            return _compare_fields(emitter, first, second, symbol)
    elif is_equality:
        if left.type == right.type and (left.type == STRING or isinstance(left.type, EnumType)):
            return as_bool(emitter.compare(left.ir, "==", right.ir))
        categories = _get_equality_category(left), _get_equality_category(right)
        if None not in categories and categories[0] != categories[1]:
            return FALSE
    raise reject_operands(symbol, left, right)


_SEQUENCE_COMPARISONS = {
    "==": "is_equal_at",
    "<": "is_less_at",
    "<=": "is_not_greater_at",
    ">": "is_greater_at",
    ">=": "is_not_less_at",
}


def _get_equality_category(value: Value) -> Any:
    """Values of different categories are never equal. None means that this is not known."""
    if get_number_type(value.type):
        return None if isinstance(value.type, NumpyScalarType) else float  # NumPy compares with each item of a list
    if _are_sets(value):
        return set
    if value.type == STRING or _is_string_enum(value):
        return str
    if isinstance(value.type, EnumType) or dataclasses.is_dataclass(get_record_class(value)):
        return value.type.cls
    return None if _get_sequence_class(value) is Sequence else _get_sequence_class(value)


def _compare_fields(emitter: Emitter, left: list[Value], right: list[Value], symbol: str) -> Value:
    """Compare lexicographically, as tuples do."""
    if not left or not right:
        return as_bool(emitter.compare(I64(len(left)), symbol, len(right)))
    is_equal = test_truth(emitter, compare_values(emitter, left[0], right[0], "=="))
    return branch(
        emitter,
        is_equal.ir,
        lambda: _compare_fields(emitter, left[1:], right[1:], symbol),
        lambda: FALSE if symbol == "==" else compare_values(emitter, left[0], right[0], symbol),
    )


def test_membership(emitter: Emitter, item: Value, container: Value) -> Value:
    container = emitter.unwrap(container)
    if is_fixed_tuple(container):
        fields = emitter.get_fields(container)
        if not fields:
            return FALSE
        is_equal = test_truth(emitter, compare_values(emitter, fields[0], item, "=="))
        return branch(
            emitter,
            is_equal.ir,
            lambda: TRUE,
            lambda: test_membership(emitter, item, emitter.create_tuple(*fields[1:])),
        )
    if isinstance(container.type, StaticType):
        raise reject_operands("`in`", item, container)
    if isinstance(container.type, ArrayType):
        container = emitter.create_struct(np.flatiter, array=container)
    is_integer_range = get_record_class(container) is range and item.type == types.int64
    return emitter.call("is_in_range" if is_integer_range else "contains_item", container, item)


def apply_operator(emitter: Emitter, left: Value, right: Value, name: str, is_in_place: bool = False) -> Value:
    left, right = emitter.unwrap(left), emitter.unwrap(right)
    is_numeric = [bool(get_number_type(x.type)) or isinstance(x.type, ArrayType) for x in (left, right)]
    if all(is_numeric):
        if not isinstance(left.type, ArrayType) and not isinstance(right.type, ArrayType):
            return apply_arithmetic(emitter, name, left, right)
        return _apply_to_arrays(emitter, left, right, name, is_in_place)
    left_class, right_class = _get_sequence_class(left), _get_sequence_class(right)
    if _are_sets(left, right) and name in _SET_OPERATORS:
        items = emitter.call("combine_sets", left, right, *(as_bool(I1(flag)) for flag in _SET_OPERATORS[name]))
        if not is_in_place or left_class is frozenset:
            return relabel_list(items, left_class)
        left = widen_container(emitter, left, emitter.create_zero(items.type.item), items)
        remove_items(emitter, left, as_int(0), get_length(emitter, left))
        emitter.call("extend_list", left, items)
        return left
    if name == "add" and is_in_place and left_class in (list, deque):
        items = emitter.call(list, right)
        left = widen_container(emitter, left, emitter.create_zero(items.type.item), items)
        emitter.call("extend_list" if left_class is list else "extend_deque", left, items)
        return left
    if name == "add" and is_fixed_tuple(left) and is_fixed_tuple(right):
        return emitter.create_tuple(*emitter.get_fields(left), *emitter.get_fields(right))
    if name == "add" and left_class is right_class and left_class in (list, tuple):
        return relabel_list(emitter.call("concatenate_items", left, right), left_class)
    items, count = (left, right) if left_class else (right, left)
    is_repeatable = _get_sequence_class(items) in (list, tuple) and count.type in (types.int64, types.boolean)
    if name == "mul" and is_repeatable and not (is_in_place and left_class is list):
        repeated = emitter.call("repeat_items", items, Value(types.int64, to_integer(emitter, count)))
        return relabel_list(repeated, _get_sequence_class(items))
    advice = "keep a list of enum members or numbers instead of building a string" if left.type == STRING else ""
    raise reject_operands(f"the operator {name.strip('_')}", left, right, advice=advice)


def _apply_to_arrays(emitter: Emitter, left: Value, right: Value, name: str, is_in_place: bool) -> Value:
    dtypes = {getattr(operand.type, "dtype", None) for operand in (left, right)} - {None}
    has_numpy_scalar = any(isinstance(operand.type, NumpyScalarType) for operand in (left, right))
    if dtypes == {np.dtype(np.float32)} and name in ("add", "sub", "mul", "truediv") and not has_numpy_scalar:
        result = map_elements(emitter, partial(apply_in_float32, emitter, name), left, right, dtype=dtypes.pop())
    else:
        result = map_elements(emitter, partial(apply_arithmetic, emitter, name), left, right)
    if not is_in_place or not isinstance(left.type, ArrayType):
        return result
    if not np.can_cast(result.type.dtype, left.type.dtype, "same_kind"):
        return emitter.fail("an in-place operator changes an array's dtype")
    fill_array(emitter, left, result)
    return left


def apply_unary_operator(emitter: Emitter, operand: Value, name: str) -> Value:
    operand = emitter.unwrap(operand)
    if not isinstance(operand.type, ArrayType):
        return apply_unary(emitter, name, operand)
    if name == "invert" and operand.type.dtype.kind == "b":
        return map_elements(emitter, partial(negate, emitter), operand)
    return map_elements(emitter, partial(apply_unary, emitter, name), operand)


@implements(abs)
def _get_absolute_value(emitter: Emitter, number: Value) -> Value:
    return apply_unary_operator(emitter, number, "abs")


@implements()
def is_sequence(emitter: Emitter, value: Value) -> Value:
    """Return whether a sequence pattern can match `value`."""
    is_present, content = emitter.split_optional(value)
    return as_bool(is_present) if _get_sequence_class(content) not in (None, set, frozenset) else FALSE
