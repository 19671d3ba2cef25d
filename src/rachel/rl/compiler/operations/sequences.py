"""Lengths, iteration and subscripts for lists, tuples, ranges, arrays, dicts and iterators."""

import enum
from collections import deque
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rachel.rl.compiler.emitter import READ_ONLY, Emitter, Value, as_int, implements, reject_operands
from rachel.rl.compiler.operations import lists
from rachel.rl.compiler.operations.arrays import Array, fill_array
from rachel.rl.compiler.operations.constants import create_constant
from rachel.rl.compiler.operations.conversions import convert, to_integer
from rachel.rl.compiler.type_inference import MAPPINGS, create_mapping_type
from rachel.rl.compiler.value_types import (
    I64,
    NEVER,
    NONE,
    ArrayType,
    ListType,
    RecordType,
    StaticType,
    is_named_tuple,
    try_unify,
    unify,
)


def get_record_class(value: Value) -> Any:
    return value.type.cls if isinstance(value.type, RecordType) else None


def is_fixed_tuple(value: Value) -> bool:
    return isinstance(value.type, types.BaseTuple) or is_named_tuple(get_record_class(value))


def has_constant_keys(value: Value) -> bool:
    return isinstance(get_record_class(value), tuple)


@implements()
def iterate(emitter: Emitter, iterable: Value, is_ordered: bool = True) -> Value:
    """Return a value that `get_length` and `get_element` accept."""
    iterable = emitter.unwrap(iterable)
    cls = get_record_class(iterable)
    if isinstance(iterable.type, StaticType) and isinstance(iterable.type.value, enum.EnumType):
        return create_constant(emitter, list(iterable.type.value))
    if cls in MAPPINGS or has_constant_keys(iterable):
        return emitter.get_field(iterable, "keys") if cls in MAPPINGS else create_constant(emitter, list(cls))
    if isinstance(iterable.type, ListType) and iterable.type.cls in (set, frozenset) and is_ordered:
        raise reject_operands("iteration", iterable, advice="its order is arbitrary, so iterate over sorted(...)")
    is_iterator = cls in (range, enumerate, zip, reversed, np.flatiter)
    if not (is_iterator or is_fixed_tuple(iterable) or isinstance(iterable.type, ListType | ArrayType)):
        raise reject_operands("iteration", iterable, advice="use a list or a tuple")
    return iterable


@implements()
def iterate_unordered(emitter: Emitter, iterable: Value, key: Value | None = None) -> Value:
    """Iterate for a result that does not depend on the order, so that a set is accepted. With a `key`, ties do."""
    iterable = iterate(emitter, iterable, is_ordered=key is not None and key.type != NONE)
    is_set = isinstance(iterable.type, ListType) and iterable.type.cls in (set, frozenset)
    return Value(ListType(iterable.type.item, tuple), iterable.ir) if is_set else iterable


@implements(len)
def get_length(emitter: Emitter, container: Value) -> Value:
    value, builder = iterate_unordered(emitter, container), emitter.builder
    if isinstance(value.type, ListType):
        return as_int(lists.get_list_length(emitter, value))
    if isinstance(value.type, ArrayType):
        return as_int(Array(emitter, value).shape[0])
    fields, cls = emitter.get_fields(value), get_record_class(value)
    if cls is np.flatiter:
        return as_int(Array(emitter, fields[0]).size)
    if cls is zip or cls is enumerate:
        lengths = [get_length(emitter, field).ir for field in (fields if cls is zip else fields[:1])]
        return as_int(reduce(lambda a, b: builder.select(emitter.compare(a, "<", b), a, b), lengths))
    return fields[-1] if cls in (range, reversed) else as_int(len(fields))


def get_element(emitter: Emitter, sequence: Value, index: Value) -> Value:
    """Return `sequence[index]` for an index from 0 to below the length, which is not checked."""
    builder, cls = emitter.builder, get_record_class(sequence)
    if isinstance(sequence.type, ListType):
        return lists.load_item(emitter, sequence, index.ir)
    if isinstance(sequence.type, ArrayType):
        return _index_array(emitter, Array(emitter, sequence), [index])[0]
    fields = emitter.get_fields(sequence)
    if cls is range:
        return as_int(builder.add(fields[0].ir, builder.mul(fields[1].ir, index.ir)))
    if cls is enumerate:
        return emitter.create_tuple(as_int(builder.add(fields[1].ir, index.ir)), get_element(emitter, fields[0], index))
    if cls is zip:
        return emitter.create_tuple(*(get_element(emitter, field, index) for field in fields))
    if cls is reversed:
        return get_item(emitter, fields[0], as_int(builder.sub(builder.sub(fields[1].ir, index.ir), I64(1))))
    if cls is np.flatiter:
        array = Array(emitter, fields[0])
        return array.load(array.get_flat_address(index.ir))
    result = emitter.create_zero(unify(field.type for field in fields))
    for position, field in enumerate(fields):
        item = convert(emitter, field, result.type).ir
        result = Value(result.type, builder.select(emitter.compare(index.ir, "==", position), item, result.ir))
    return result


def _resolve_index(emitter: Emitter, index: Value, length: ir.Value) -> ir.Value:
    builder, position = emitter.builder, to_integer(emitter, index)
    position = builder.select(emitter.compare(position, "<", 0), builder.add(position, length), position)
    emitter.require(builder.icmp_unsigned("<", position, length), "an index is out of range")
    return position


@implements()
def resolve_slice(emitter: Emitter, bounds: Value, length: Value) -> Value:
    """Return the range of the indices that a slice selects."""
    return emitter.call("resolve_slice_bounds", *emitter.get_fields(bounds), length)


def _index_array(emitter: Emitter, array: Array, indices: list[Value]) -> tuple[Value, ir.Value]:
    """Return the element or view that ints and slices select, and an element's address."""
    builder, data, is_contiguous = emitter.builder, array.data, array.type.is_contiguous
    shape: list[ir.Value] = []
    strides: list[ir.Value] = []
    is_mask = any(index.type == types.boolean or getattr(index.type, "dtype", None) == np.bool_ for index in indices)
    if len(indices) > array.type.ndim or is_mask:
        raise reject_operands("this index", *indices, advice="index an array with ints and slices")
    for index, length, stride in zip(indices, array.shape, array.strides, strict=False):
        is_contiguous = is_contiguous and not shape
        if get_record_class(index) is slice:
            start, step, count = (
                field.ir for field in emitter.get_fields(resolve_slice(emitter, index, as_int(length)))
            )
            is_contiguous = is_contiguous and index.type.fields["step"] == NONE
            shape.append(count)
            strides.append(builder.mul(stride, step))
        else:
            start = _resolve_index(emitter, index, length)
        data = builder.gep(data, [builder.mul(start, stride)])
    shape, strides = shape + array.shape[len(indices) :], strides + array.strides[len(indices) :]
    return (array.create_view(data, shape, strides, is_contiguous), None) if shape else (array.load(data), data)


def _split_indices(emitter: Emitter, key: Value) -> list[Value]:
    return emitter.get_fields(key) if is_fixed_tuple(key) else [key]


def get_item(emitter: Emitter, container: Value, key: Value, constant_key: object = None) -> Value:
    """`constant_key` is the key's value where it is known at compile time."""
    container = emitter.unwrap(container)
    if has_constant_keys(container) and isinstance(constant_key, str):
        is_present = constant_key in container.type.fields
        return emitter.get_field(container, constant_key) if is_present else emitter.fail("a key is missing")
    if get_record_class(container) in MAPPINGS or has_constant_keys(container):
        return emitter.call("get_dict_item", as_mapping(emitter, container), key)
    if isinstance(container.type, ArrayType):
        return _index_array(emitter, Array(emitter, container), _split_indices(emitter, key))[0]
    if is_fixed_tuple(container) and isinstance(constant_key, int | slice):
        fields = emitter.get_fields(container)
        if isinstance(constant_key, slice):
            return emitter.create_tuple(*fields[constant_key])
        is_in_range = -len(fields) <= constant_key < len(fields)
        return fields[constant_key] if is_in_range else emitter.fail("an index is out of range")
    if isinstance(container.type, StaticType):
        raise reject_operands("a subscript", container)
    container = iterate(emitter, container)
    length = get_length(emitter, container)
    if get_record_class(key) is not slice:
        return get_element(emitter, container, as_int(_resolve_index(emitter, key, length.ir)))
    if getattr(container.type, "cls", None) in (deque, range, np.flatiter):
        raise reject_operands("a slice", container, advice="convert it with list()")
    items = emitter.call("select_items", container, resolve_slice(emitter, key, length))
    return relabel_list(items, container.type.cls if isinstance(container.type, ListType) else tuple)


@implements()
def set_item(emitter: Emitter, container: Value, key: Value, value: Value, constant_key: Any = None) -> Value:
    container, builder = emitter.unwrap(container), emitter.builder
    if has_constant_keys(container) and constant_key in container.type.fields:
        return set_field(emitter, container, constant_key, value)
    if get_record_class(container) in MAPPINGS:
        return emitter.call("set_dict_item", container, key, value)
    if get_record_class(container) is np.flatiter:
        array = Array(emitter, emitter.get_field(container, "array"))
        array.require_writable()
        array.store(array.get_flat_address(_resolve_index(emitter, key, array.size)), value)
    elif isinstance(container.type, ArrayType):
        array = Array(emitter, container)
        array.require_writable()
        view, address = _index_array(emitter, array, _split_indices(emitter, key))
        if address is None:
            is_sequence = isinstance(value.type, ListType) or is_fixed_tuple(value)
            return fill_array(emitter, view, emitter.call(np.array, value) if is_sequence else value)
        array.store(address, value)
    elif get_record_class(key) is slice:
        return emitter.call("set_slice", container, resolve_slice(emitter, key, get_length(emitter, container)), value)
    else:
        lists.require_writable(emitter, container)
        item = convert(emitter, value, container.type.item)
        index = _resolve_index(emitter, key, lists.get_list_length(emitter, container))
        builder.store(item.ir, lists.get_item_address(emitter, container, index))
    return emitter.create_none()


def set_field(emitter: Emitter, record: Value, name: str, value: Value) -> Value:
    if not isinstance(record.type, RecordType) or not record.type.is_mutable or name not in record.type.fields:
        advice = "keep whatever changes in a field of a dataclass in the state"
        raise reject_operands(f"assigning {name!r}", record, advice=advice)
    flag = emitter.builder.load(emitter.get_address(record.ir, I64))
    emitter.require(emitter.compare(flag, "!=", READ_ONLY), "the rules change an object that is not part of the state")
    emitter.builder.store(convert(emitter, value, record.type.fields[name]).ir, emitter.get_field_address(record, name))
    return emitter.create_none()


def as_mapping(emitter: Emitter, value: Value) -> Value:
    """Return a dict with constant keys as a read-only mapping, whose values have one type."""
    if not has_constant_keys(value):
        return value
    values = relabel_list(create_list(emitter, *emitter.get_fields(value)), tuple)
    return emitter.create_struct(dict, keys=create_constant(emitter, list(value.type.cls)), values=values)


def relabel_list(items: Value, cls: type) -> Value:
    return Value(ListType(items.type.item, cls), items.ir) if items.type != NEVER else items


def create_list(emitter: Emitter, *items: Value) -> Value:
    candidates = [item.type for item in items]
    if len({len(each) for each in candidates if isinstance(each, types.BaseTuple)}) > 1:
        candidates.insert(0, ListType(NEVER, tuple))
    list_type = ListType(unify(candidates))
    return lists.build_list(emitter, list_type, [convert(emitter, item, list_type.item).ir for item in items])


@implements()
def append_item(emitter: Emitter, items: Value, value: Value) -> Value:
    lists.require_writable(emitter, items)
    if items.type.item == NEVER:
        items = convert(emitter, items, ListType(value.type, items.type.cls))
    item, length = convert(emitter, value, items.type.item), lists.get_list_length(emitter, items)
    lists.resize_list(emitter, items, emitter.builder.add(length, I64(1)))
    emitter.builder.store(item.ir, lists.get_item_address(emitter, items, length))
    return emitter.create_none()


@implements()
def remove_items(emitter: Emitter, items: Value, start: Value, count: Value) -> Value:
    """Delete `items[start : start + count]`, which must lie within the list."""
    builder = emitter.builder
    lists.require_writable(emitter, items)
    length, end = lists.get_list_length(emitter, items), builder.add(start.ir, count.ir)
    byte_count = builder.mul(builder.sub(length, end), lists.get_item_size(emitter, items))
    with builder.if_then(emitter.compare(end, "<", length)):
        target, source = (lists.get_item_address(emitter, items, index) for index in (start.ir, end))
        emitter.copy_memory(target, source, byte_count)
    lists.write_header(emitter, items, lists.LENGTH, builder.sub(length, count.ir))
    return emitter.create_none()


def widen_container(emitter: Emitter, container: Value, value: Value, *keys: Value) -> Value:
    """Return `container` with an item type that also holds `value`, which is about to be stored at `keys`."""
    return convert(emitter, container, _widen_type(container.type, value.type, [key.type for key in keys]))


def _widen_type(container: types.Type, value: types.Type, keys: list[types.Type]) -> types.Type:
    if not keys:
        return try_unify([container, value]) or container
    if isinstance(container, ListType) and getattr(keys[0], "cls", None) is not slice:
        return ListType(_widen_type(container.item, value, keys[1:]), container.cls)
    if isinstance(container, RecordType) and container.cls in MAPPINGS:
        key, item = (field.item for field in container.fields.values())
        return create_mapping_type(container.cls, _widen_type(key, keys[0], []), _widen_type(item, value, keys[1:]))
    return container


def unpack_sequence(emitter: Emitter, sequence: Value, count: int) -> Value:
    sequence = iterate(emitter, sequence)
    emitter.require(
        emitter.compare(get_length(emitter, sequence).ir, "==", count), "unpacking gets the wrong number of values"
    )
    return sequence


def mark_starred(emitter: Emitter, items: Value) -> Value:
    if not is_fixed_tuple(items := emitter.unwrap(items)):
        raise reject_operands("a * argument", items, advice="unpack it into variables first")
    return emitter.create_struct(mark_starred.__name__, items=items)


def expand_argument(emitter: Emitter, argument: Value) -> list[Value]:
    is_starred = get_record_class(argument) == mark_starred.__name__
    return emitter.get_fields(emitter.get_field(argument, "items")) if is_starred else [argument]


@implements()
def create_range(emitter: Emitter, start: Value, step: Value, length: Value) -> Value:
    start, step, length = (as_int(to_integer(emitter, value)) for value in (start, step, length))
    return emitter.create_struct(range, start=start, step=step, length=length)


@implements(range)
def _create_range(emitter: Emitter, *bounds: Value) -> Value:
    if not 1 <= len(bounds) <= 3:
        raise reject_operands("range", *bounds)
    start, stop, *step = (
        as_int(to_integer(emitter, x)) for x in ((as_int(0), *bounds) if len(bounds) == 1 else bounds)
    )
    if step:
        return emitter.call("create_stepped_range", start, stop, *step)
    builder = emitter.builder
    length = builder.select(emitter.compare(start.ir, "<", stop.ir), builder.sub(stop.ir, start.ir), I64(0))
    emitter.require(emitter.compare(length, ">=", 0), "a range is too long")
    return create_range(emitter, start, as_int(1), as_int(length))


@implements(enumerate)
def _enumerate(emitter: Emitter, iterable: Value, start: Value | None = None) -> Value:
    first_index = as_int(to_integer(emitter, start) if start else 0)
    return emitter.create_struct(enumerate, iterable=iterate(emitter, iterable), start=first_index)


@implements(zip)
def _zip(emitter: Emitter, *iterables: Value, strict: Value | None = None) -> Value:
    first_length, *lengths = (get_length(emitter, iterable).ir for iterable in iterables)
    is_strict = emitter.compare(to_integer(emitter, strict or as_int(0)), "!=", 0)
    for length in lengths:
        is_valid = emitter.builder.or_(emitter.compare(length, "==", first_length), emitter.builder.not_(is_strict))
        emitter.require(is_valid, "zip gets iterables of different lengths")
    return emitter.create_struct(zip, **{f"f{i}": iterate(emitter, each) for i, each in enumerate(iterables)})


@implements(reversed)
def _reverse(emitter: Emitter, sequence: Value) -> Value:
    return emitter.create_struct(reversed, sequence=iterate(emitter, sequence), length=get_length(emitter, sequence))
