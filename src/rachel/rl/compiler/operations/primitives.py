"""Operations that only the prelude calls."""

import copy
from collections import Counter, deque
from functools import partial

import numpy as np
from numba import types

from rachel.rl.compiler.emitter import Emitter, Value, as_int, implements, reject_operands
from rachel.rl.compiler.operations import arrays, lists
from rachel.rl.compiler.operations.conversions import (
    branch,
    call_float_intrinsic,
    to_float,
    to_integer,
)
from rachel.rl.compiler.operations.operators import test_truth
from rachel.rl.compiler.operations.sequences import (
    as_mapping,
    create_list,
    get_element,
    get_length,
    get_record_class,
    has_constant_keys,
    is_fixed_tuple,
    iterate,
    relabel_list,
)
from rachel.rl.compiler.type_inference import MAPPINGS
from rachel.rl.compiler.value_types import (
    FLOAT,
    I1,
    I64,
    NONE,
    ArrayType,
    ListType,
    ObjectType,
    RecordType,
    StaticType,
    get_number_type,
)


@implements(list)
def create_list_from(emitter: Emitter, iterable: Value | None = None) -> Value:
    if iterable is None:
        return create_list(emitter)
    sequence = iterate(emitter, iterable)
    if is_fixed_tuple(sequence):
        return create_list(emitter, *emitter.get_fields(sequence))
    with emitter.builder.if_then(I1(0)):  # only for the item type
        item_type = get_element(emitter, sequence, as_int(0)).type
    length = get_length(emitter, sequence).ir
    items = lists.allocate_list(emitter, ListType(item_type), length)
    with emitter.loop(length) as index:
        emitter.builder.store(
            get_element(emitter, sequence, as_int(index)).ir, lists.get_item_address(emitter, items, index)
        )
    return items


@implements(tuple)
def _create_tuple(emitter: Emitter, iterable: Value | None = None) -> Value:
    return relabel_list(create_list_from(emitter, iterable), tuple)


@implements()
def as_set(emitter: Emitter, items: Value) -> Value:
    return relabel_list(items, set)


@implements()
def as_frozen_set(emitter: Emitter, items: Value) -> Value:
    return relabel_list(items, frozenset)


@implements()
def get_pairs(emitter: Emitter, source: Value) -> Value:
    """Return the key-value pairs of a mapping, or `source` itself if it is a sequence of pairs."""
    is_mapping = get_record_class(source) in MAPPINGS or has_constant_keys(source)
    return emitter.call("list_items", as_mapping(emitter, source)) if is_mapping else source


@implements()
def as_deque(emitter: Emitter, items: Value, max_length: Value) -> Value:
    lists.write_header(emitter, items, lists.MAX_LENGTH, to_integer(emitter, max_length))
    return relabel_list(items, deque)


@implements()
def get_max_length(emitter: Emitter, items: Value) -> Value:
    return as_int(lists.read_header(emitter, items, lists.MAX_LENGTH))


@implements()
def as_dict(emitter: Emitter, keys: Value, values: Value) -> Value:
    return emitter.create_struct(dict, keys=keys, values=values)


@implements()
def as_counter(emitter: Emitter, keys: Value, values: Value) -> Value:
    return emitter.create_struct(Counter, keys=keys, values=values)


@implements()
def get_missing_value(emitter: Emitter, mapping: Value) -> Value:
    return as_int(0) if mapping.type.cls is Counter else emitter.fail("a key is missing")


@implements()
def get_rounding_error(emitter: Emitter, left: Value, right: Value, total: Value) -> Value:
    """Return (left + right) - total exactly if these are Python floats, and otherwise 0."""
    if total.type != FLOAT:
        return emitter.create_zero(FLOAT)
    builder, numbers = emitter.builder, (to_float(emitter, left), to_float(emitter, right))
    is_larger = builder.fcmp_ordered(">=", *(call_float_intrinsic(emitter, "fabs", number) for number in numbers))
    larger, smaller = builder.select(is_larger, *numbers), builder.select(is_larger, *numbers[::-1])
    return Value(FLOAT, builder.fadd(builder.fsub(larger, total.ir), smaller))


@implements()
def add_compensation(emitter: Emitter, total: Value, compensation: Value) -> Value:
    if total.type != FLOAT:
        return total
    is_number = emitter.builder.fcmp_ordered("ord", compensation.ir, compensation.ir)
    return Value(FLOAT, emitter.builder.select(is_number, emitter.builder.fadd(total.ir, compensation.ir), total.ir))


@implements()
def apply_key(emitter: Emitter, key: Value, item: Value) -> Value:
    return item if key.type == NONE else emitter.call("call_function", key, item)


@implements()
def get_default(emitter: Emitter, default: Value) -> Value:
    """The ellipsis stands for an omitted default."""
    return emitter.fail("a sequence is empty") if default.type == StaticType(...) else default


@implements()
def choose_by_length(emitter: Emitter, arguments: Value) -> Value:
    """Return the iterable of `min` and `max`: their only argument, or the tuple of all of them."""
    fields = emitter.get_fields(arguments)
    return fields[0] if len(fields) == 1 else arguments


@implements(copy.deepcopy)
def _copy_deeply(emitter: Emitter, value: Value) -> Value:
    begin_traversal(emitter)
    return _copy(emitter, value, is_deep=True)


@implements(copy.copy)
def _copy(emitter: Emitter, value: Value, is_deep: bool = False) -> Value:
    """A deep copy flags each mutable object that it visits, because Python's would preserve shared references."""
    copy_part = partial(_copy, emitter, is_deep=True) if is_deep else lambda part: part
    if isinstance(value.type, types.Optional):
        is_present, content = emitter.split_optional(value)
        return branch(emitter, is_present, lambda: _copy(emitter, content, is_deep), emitter.create_none)
    if isinstance(value.type, ObjectType | StaticType):
        raise reject_operands("a copy", value)
    if isinstance(value.type, ArrayType):
        return arrays.copy_array(emitter, value)
    if is_deep:
        visit_once(emitter, value)
    if isinstance(value.type, ListType):
        length = lists.get_list_length(emitter, value)
        result = lists.allocate_list(emitter, value.type, length)
        lists.write_header(emitter, result, lists.MAX_LENGTH, lists.read_header(emitter, value, lists.MAX_LENGTH))
        with emitter.loop(length) as index:
            item = copy_part(lists.load_item(emitter, value, index))
            emitter.builder.store(item.ir, lists.get_item_address(emitter, result, index))
        return result
    if isinstance(value.type, RecordType):
        copy_field = partial(_copy, emitter, is_deep=is_deep) if value.type.cls in MAPPINGS else copy_part
        return emitter.create_record(value.type, [copy_field(field).ir for field in emitter.get_fields(value)])
    return emitter.create_tuple(*map(copy_part, emitter.get_fields(value))) if is_fixed_tuple(value) else value


def begin_traversal(emitter: Emitter) -> None:
    """Start a new pass of `visit_once`. Its number is the arena's second word."""
    address = emitter.get_address(emitter.arena, I64, 1)
    emitter.builder.store(emitter.builder.add(emitter.builder.load(address), I64(1)), address)


def visit_once(emitter: Emitter, value: Value, allows_constant: bool = True) -> None:
    """Leave compiled code if this traversal has already visited a mutable list or record."""
    if not getattr(value.type, "is_mutable", False):
        return
    builder, is_list = emitter.builder, isinstance(value.type, ListType)
    address = emitter.get_address(value.ir, I64, lists.VISIT_NUMBER if is_list else 0)
    last_visit = builder.load(address)
    is_writable = emitter.compare(lists.read_header(emitter, value, lists.CAPACITY) if is_list else last_visit, ">=", 0)
    if not allows_constant:
        emitter.require(is_writable, f"the state refers to a constant {value.label}; store a copy")
    with builder.if_then(is_writable):
        visit = builder.load(emitter.get_address(emitter.arena, I64, 1))
        emitter.require(
            emitter.compare(last_visit, "!=", visit), f"the state holds one {value.label} twice; store a copy"
        )
        builder.store(visit, address)


@implements(np.array)
def _create_array(emitter: Emitter, data: Value, dtype: Value | None = None) -> Value:
    if isinstance(data.type, ArrayType):
        return arrays.copy_array(emitter, data, dtype)
    rows = create_list_from(emitter, data)
    example, length = emitter.create_zero(rows.type.item), lists.get_list_length(emitter, rows)
    if not get_number_type(example.type):
        return emitter.call("stack_rows", rows, dtype or emitter.create_none())
    if dtype is None or dtype.type == NONE:
        emitter.require(emitter.compare(length, ">", 0), "an empty array has no dtype; pass one")
        if getattr(example.type, "dtype", np.dtype(float)).itemsize < 8:
            raise reject_operands("numpy.array without a dtype", data, advice="pass dtype")
    result = arrays.allocate_array(emitter, arrays.resolve_dtype(dtype, arrays.get_dtype(example)), [length])
    with emitter.loop(length) as index:
        result.store(result.get_flat_address(index), lists.load_item(emitter, rows, index))
    return result.value


@implements()
def get_default_dtype(emitter: Emitter, number: Value, dtype: Value) -> Value:
    """Return `dtype` unless it is None, and otherwise that of a number or an array."""
    default = number.type.dtype if isinstance(number.type, ArrayType) else arrays.get_dtype(number)
    return emitter.create_zero(StaticType(arrays.resolve_dtype(dtype, default).type))


@implements()
def get_sum_dtype(emitter: Emitter, array: Value) -> Value:
    """uint32 stands for uint64: its range checks are stricter."""
    dtype = arrays.Array(emitter, array).type.dtype
    return emitter.create_zero(StaticType({"f": dtype.type, "u": np.uint32}.get(dtype.kind, np.int64)))


@implements(np.where)
def _select_elements(emitter: Emitter, condition: Value, if_true: Value, if_false: Value) -> Value:
    def select(test: Value, first: Value, second: Value) -> Value:
        return branch(emitter, test_truth(emitter, test).ir, lambda: first, lambda: second)

    arrays.Array(emitter, condition)
    examples = [getattr(x.type, "dtype", None) or arrays.get_dtype(x).type(0).item() for x in (if_true, if_false)]
    return arrays.map_elements(emitter, select, condition, if_true, if_false, dtype=np.result_type(*examples))


@implements()
def get_vector(emitter: Emitter, array: Value) -> Value:
    if arrays.Array(emitter, array).type.ndim != 1:
        raise reject_operands("this NumPy function", array, advice="use a one-dimensional array, or a loop")
    return array
