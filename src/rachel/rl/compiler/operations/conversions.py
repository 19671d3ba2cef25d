"""Conversions between compiled types. Each preserves the Python value, or leaves compiled code."""

import zlib
from collections.abc import Callable, Sequence
from typing import cast

from llvmlite import ir
from numba import types
from numba.extending import lower_cast

from rachel.core.jit.numba_compat import TargetContext
from rachel.rl.compiler.emitter import Emitter, Program, Value, reject_operands
from rachel.rl.compiler.operations import lists
from rachel.rl.compiler.value_types import (
    BOOL,
    F64,
    FLOAT,
    I1,
    I64,
    INT,
    NEVER,
    NONE,
    TRUTH,
    ArrayType,
    EnumType,
    ListType,
    NumpyScalarType,
    RecordType,
    RulesType,
    describe_type,
    get_number_type,
    unify,
)

MAX_EXACT_INTEGER = 2**53  # in a float64
PRECISION_REASON = "a number from 2**53 up is used with floats, which round it"


def to_integer(emitter: Emitter, value: Value) -> ir.Value:
    """Return the int64 of a value that Python accepts as an index."""
    value = emitter.unwrap(value)
    if get_number_type(value.type) not in (BOOL, INT):
        raise reject_operands("an index or a count", value, advice="keep it an int, or apply int()")
    return emitter.builder.zext(value.ir, I64) if value.type == BOOL else value.ir


def to_float(emitter: Emitter, value: Value) -> ir.Value:
    value, builder = emitter.unwrap(value), emitter.builder
    if get_number_type(value.type) == FLOAT:
        return value.ir
    integer = to_integer(emitter, value)
    if get_number_type(value.type) == BOOL:  # unlike the conversion of an int64, this vectorizes on AVX2
        return builder.uitofp(emitter.compare(integer, "!=", 0), F64)
    is_exact = builder.icmp_unsigned("<=", builder.add(integer, I64(MAX_EXACT_INTEGER)), I64(2 * MAX_EXACT_INTEGER))
    emitter.require(is_exact, PRECISION_REASON)
    return builder.sitofp(integer, F64)


def call_float_intrinsic(emitter: Emitter, name: str, number: ir.Value) -> ir.Value:
    return emitter.builder.call(emitter.builder.module.declare_intrinsic(f"llvm.{name}", [F64]), [number])


def truncate_float(emitter: Emitter, number: ir.Value) -> ir.Value:
    magnitude = call_float_intrinsic(emitter, "fabs", number)
    emitter.require(emitter.builder.fcmp_ordered("<", magnitude, F64(MAX_EXACT_INTEGER)), PRECISION_REASON)
    return emitter.builder.fptosi(number, I64)


def convert(emitter: Emitter, value: Value, target: types.Type) -> Value:
    """Return `value` as `target`. A value that `target` cannot hold leaves compiled code."""
    if value.type == target:
        return value
    if value.type == NEVER:
        return emitter.create_zero(target)
    if isinstance(target, types.Optional):
        is_present, content = emitter.split_optional(value)
        converted = branch(
            emitter, is_present, lambda: convert(emitter, content, target.type), lambda: emitter.create_zero(NEVER)
        )
        return emitter.pack(target, [convert(emitter, converted, target.type).ir, is_present])
    reason = f"a value that was {describe_type(target)} becomes {value.label}; annotate it, or start with that type"
    if isinstance(value.type, types.Optional):
        is_present, content = emitter.split_optional(value)
        emitter.require(emitter.builder.not_(is_present) if target == NONE else is_present, reason)
        return emitter.create_none() if target == NONE else convert(emitter, content, target)
    result = _convert_content(emitter, value, target, reason)
    if result is None:
        emitter.fail(reason)
    return emitter.create_zero(target) if result is None else Value(target, result)


def _convert_content(emitter: Emitter, value: Value, target: types.Type, reason: str) -> ir.Value:
    source = value.type
    if source == BOOL and target == TRUTH:
        return emitter.builder.zext(value.ir, I64)
    if get_number_type(source) and get_number_type(target):
        return _convert_number(emitter, value, target, reason)
    if isinstance(source, ArrayType) and isinstance(target, ArrayType):
        if (source.dtype, source.ndim) != (target.dtype, target.ndim):
            return None
        return value.ir if source.is_contiguous or not target.is_contiguous else None
    if isinstance(source, ListType) and isinstance(target, ListType):
        return _convert_list(emitter, value, target, reason) if target.cls in (source.cls, Sequence) else None
    if isinstance(source, types.BaseTuple) and isinstance(target, ListType) and target.cls in (tuple, Sequence):
        items = [convert(emitter, item, target.item).ir for item in emitter.get_fields(value)]
        return lists.build_list(emitter, target, items).ir
    if isinstance(source, ListType) and source.cls is tuple and isinstance(target, types.BaseTuple):
        emitter.require(emitter.compare(lists.get_list_length(emitter, value), "==", len(target)), reason)
        return _pack_fields(emitter, [lists.load_item(emitter, value, I64(i)) for i in range(len(target))], target)
    if isinstance(source, types.BaseTuple) and isinstance(target, types.BaseTuple):
        return _pack_fields(emitter, emitter.get_fields(value), target) if len(source) == len(target) else None
    if isinstance(source, RecordType) and isinstance(target, RecordType) and source.cls == target.cls:
        return (
            None if source.is_mutable or target.is_mutable else _pack_fields(emitter, emitter.get_fields(value), target)
        )
    return None


def _pack_fields(emitter: Emitter, fields: list[Value], target: types.Type) -> ir.Value:
    field_types = target.fields.values() if isinstance(target, RecordType) else target
    return emitter.pack(target, [convert(emitter, *pair).ir for pair in zip(fields, field_types, strict=True)]).ir


def _convert_number(emitter: Emitter, value: Value, target: types.Type, reason: str) -> ir.Value:
    builder = emitter.builder
    is_numpy = isinstance(value.type, NumpyScalarType)
    if isinstance(target, EnumType) or (is_numpy and value.type.unify(None, target) != target):
        return None  # the result would lose the identity of an enum member, or NumPy's arithmetic
    if get_number_type(target) == FLOAT:
        return to_float(emitter, value)
    if get_number_type(value.type) == FLOAT:
        integer = truncate_float(emitter, value.ir)
        emitter.require(builder.fcmp_ordered("==", builder.sitofp(integer, F64), value.ir), reason)
    else:
        integer = to_integer(emitter, value)
    if get_number_type(target) == BOOL:
        emitter.require(builder.icmp_unsigned("<=", integer, I64(1)), reason)
    return builder.trunc(integer, I1) if target == BOOL else integer


def _convert_list(emitter: Emitter, items: Value, target: ListType, reason: str) -> ir.Value:
    """A list that started empty takes its item type in place. Any other is copied, and the original invalidated."""
    builder = emitter.builder
    if items.type.item == target.item:
        return items.ir
    capacity = lists.read_header(emitter, items, lists.CAPACITY)
    is_writable = emitter.compare(capacity, ">=", 0)
    if items.type.item == NEVER:
        tag, old_tag = I64(1 + zlib.crc32(target.item.name.encode())), lists.read_header(emitter, items, lists.ITEM_TAG)
        emitter.require(builder.or_(emitter.compare(old_tag, "==", 0), emitter.compare(old_tag, "==", tag)), reason)
        with builder.if_then(is_writable):
            lists.write_header(emitter, items, lists.ITEM_TAG, tag)
        return items.ir
    length = lists.get_list_length(emitter, items)
    result = lists.allocate_list(emitter, target, length)
    with emitter.loop(length) as index:
        item = convert(emitter, lists.load_item(emitter, items, index), target.item)
        builder.store(item.ir, lists.get_item_address(emitter, result, index))
    lists.write_header(emitter, result, lists.CAPACITY, builder.select(is_writable, length, capacity))
    lists.write_header(emitter, result, lists.MAX_LENGTH, lists.read_header(emitter, items, lists.MAX_LENGTH))
    if items.type.cls not in (tuple, frozenset):
        with builder.if_then(is_writable):
            lists.write_header(emitter, items, lists.LENGTH, I64(-1))
    return result.ir


def branch(emitter: Emitter, condition: ir.Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    """Emit `if_true() if condition else if_false()`, in the type that holds both."""
    builder = emitter.builder
    if isinstance(condition, ir.Constant):
        return if_true() if condition.constant else if_false()
    *blocks, merge_block = [builder.append_basic_block() for _ in range(3)]
    builder.cbranch(condition, *blocks)
    results = []
    for block, emit in zip(blocks, (if_true, if_false), strict=True):
        builder.position_at_end(block)
        results.append((emit(), builder.block))
    result_type = unify(result.type for result, _ in results)
    builder.position_at_end(merge_block)
    phi = builder.phi(emitter.get_ir_type(result_type))
    for result, block in results:
        builder.position_at_end(block)
        converted = convert(emitter, result, result_type)
        phi.add_incoming(converted.ir, builder.block)
        builder.branch(merge_block)
    builder.position_at_end(merge_block)
    return Value(result_type, phi)


@lower_cast(RulesType, types.Type)
@lower_cast(types.Type, RulesType)
@lower_cast(RulesType, RulesType)
@lower_cast(RulesType, types.Optional)
@lower_cast(types.Optional, RulesType)
def _cast_implicitly(
    context: TargetContext, builder: ir.IRBuilder, source: types.Type, target: types.Type, value: ir.Value
) -> ir.Value:
    """Numba calls this where branches merge. Conversions call no function, so they need no program."""
    emitter = Emitter(cast(Program, None), context, builder, None)
    return convert(emitter, Value(types.unliteral(source), value), target).ir
