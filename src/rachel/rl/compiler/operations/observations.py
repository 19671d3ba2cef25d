"""The compiled form of `write_numbers` and `ObservationEncoder.write`. `games/observations.py` describes a row."""

import dataclasses
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from rachel.games import observation_schema as schemas
from rachel.games.observations import DIGEST_MULTIPLIER, MAX_EXACT_FLOAT32, ObservationEncoder, write_numbers
from rachel.rl.compiler.emitter import Emitter, Value, as_int, hash_string, implements, reject_operands
from rachel.rl.compiler.operations import sequences
from rachel.rl.compiler.operations.arrays import Array
from rachel.rl.compiler.operations.constants import create_constant
from rachel.rl.compiler.operations.conversions import call_float_intrinsic, to_float, to_integer
from rachel.rl.compiler.value_types import (
    F64,
    FLOAT,
    I1,
    I64,
    NEVER,
    STRING,
    ArrayType,
    EnumType,
    ListType,
    get_number_type,
)

_F32 = ir.FloatType()
_MISMATCH_REASON = "an observation or a reward does not have the expected form"


class _RowWriter:
    """Writes numbers to consecutive columns of one row. With `is_wide`, each also has two residual columns."""

    def __init__(self, emitter: Emitter, rows: Value, index: Value, is_wide: bool = False) -> None:
        self.emitter, self.builder, self.is_wide = emitter, emitter.builder, is_wide
        self.row = Array(emitter, sequences.get_item(emitter, rows, index))
        self.column_count = self.builder.udiv(self.row.size, I64(3)) if is_wide else self.row.size
        self.position, self.digest = emitter.create_variable(I64(0)), emitter.create_variable(I64(0))

    def reserve(self, count: ir.Value) -> ir.Value:
        position = self.builder.load(self.position)
        end = self.builder.add(position, count)
        self.emitter.require(self.builder.icmp_unsigned("<=", end, self.column_count), _MISMATCH_REASON)
        self.builder.store(end, self.position)
        return position

    def finish(self) -> Value:
        self.emitter.require(
            self.emitter.compare(self.builder.load(self.position), "==", self.column_count), _MISMATCH_REASON
        )
        return self.emitter.create_none()

    def store(self, column: ir.Value, number: Value, is_exact: bool = False) -> None:
        """`is_exact` means that float32 holds every value of `number`, so that it needs no check."""
        emitter, builder = self.emitter, self.builder
        if self.row.type.dtype != np.float32 or (is_exact and not self.is_wide):
            return self.row.store(self.row.get_flat_address(column), number)
        if get_number_type(number.type) == FLOAT:
            upper, lower = number.ir, F64(0)
        else:  # two halves, each exact in a float64
            integer = to_integer(emitter, number)
            upper, lower = (builder.sitofp(builder.and_(integer, I64(mask)), F64) for mask in (-(2**32), 2**32 - 1))
        if not self.is_wide and get_number_type(number.type) != FLOAT:
            is_small = builder.icmp_unsigned(
                "<=", builder.add(integer, I64(MAX_EXACT_FLOAT32)), I64(2 * MAX_EXACT_FLOAT32)
            )
            with builder.if_then(builder.not_(is_small), likely=False):
                self._store_parts(column, upper, lower)
            return builder.store(builder.sitofp(integer, _F32), self.row.get_flat_address(column))
        return self._store_parts(column, upper, lower)

    def _store_parts(self, column: ir.Value, upper: ir.Value, lower: ir.Value) -> None:
        emitter, builder = self.emitter, self.builder
        number = builder.fadd(upper, lower)
        parts = [builder.fptrunc(number, _F32)]
        residual = builder.fadd(builder.fsub(upper, builder.fpext(parts[0], F64)), lower)
        is_large = builder.fcmp_ordered(">", call_float_intrinsic(emitter, "fabs", number), F64(MAX_EXACT_FLOAT32))
        is_integer = builder.fcmp_ordered("==", call_float_intrinsic(emitter, "trunc", number), number)
        residual = builder.select(builder.and_(is_large, is_integer), residual, F64(0))
        if self.is_wide:
            parts.append(builder.fptrunc(residual, _F32))
            parts.append(builder.fptrunc(builder.fsub(residual, builder.fpext(parts[1], F64)), _F32))
        else:
            emitter.require(builder.fcmp_unordered("==", residual, F64(0)), _MISMATCH_REASON)
        for index, part in enumerate(parts):
            builder.store(
                part, self.row.get_flat_address(builder.add(column, builder.mul(self.column_count, I64(index))))
            )

    def append(self, number: Value) -> None:
        self.store(self.reserve(I64(1)), number)

    def add_to_digest(self, number: Value) -> None:
        builder = self.builder
        bits = builder.bitcast(builder.fadd(to_float(self.emitter, number), F64(0)), I64)
        digest = builder.mul(builder.add(builder.xor(builder.load(self.digest), bits), I64(1)), I64(DIGEST_MULTIPLIER))
        builder.store(builder.xor(digest, builder.lshr(digest, I64(29))), self.digest)

    def write_flat(self, value: Value) -> None:
        """Write the numbers within `value`, as `flatten_numbers` orders them."""
        emitter, value = self.emitter, self.emitter.unwrap(value)
        if get_number_type(value.type):
            self.append(value)
        elif isinstance(value.type, ArrayType | ListType):
            is_array = isinstance(value.type, ArrayType)
            is_exact = is_array and np.can_cast(value.type.dtype, np.float32)
            items = emitter.create_struct(np.flatiter, array=value) if is_array else sequences.iterate(emitter, value)
            length = sequences.get_length(emitter, items).ir
            first_column = self.reserve(length) if get_number_type(value.type.item) else None
            with emitter.loop(length) as index:
                item = sequences.get_element(emitter, items, as_int(index))
                if first_column is None:
                    self.write_flat(item)
                else:
                    self.store(self.builder.add(first_column, index), item, is_exact)
        elif sequences.has_constant_keys(value):
            for key in sorted(value.type.fields):
                self.write_flat(emitter.get_field(value, key))
        elif sequences.is_fixed_tuple(value) or dataclasses.is_dataclass(sequences.get_record_class(value)):
            for field in emitter.get_fields(value):
                self.write_flat(field)
        elif value.type != NEVER:
            raise reject_operands(
                "an observation or a reward", value, advice="return lists, or a dict with string keys"
            )

    def write_node(self, node: schemas.Node, value: Value, append: Callable[[Value], None]) -> None:
        """Write `value` as `node.encode` does."""
        emitter, builder = self.emitter, self.builder
        if isinstance(node, schemas.Optional):
            is_present, content = emitter.split_optional(value)
            append(as_int(builder.zext(is_present, I64)))
            with builder.if_else(is_present) as (if_present, if_absent):
                with if_present:
                    self.write_node(node.content, content, append)
                with if_absent:
                    self._write_zeros(I64(len(node.content.get_categories())), append)
            return
        value = emitter.unwrap(value)
        match node:
            case _ if value.type == NEVER:
                pass
            case schemas.Number() if get_number_type(value.type):
                append(value)
            case schemas.Number():  # the placeholder for a list that was always empty, or a value always None
                emitter.fail(_MISMATCH_REASON)
            case schemas.Category():
                self._write_category(node, value, append)
            case schemas.Fields():
                if not dataclasses.is_dataclass(sequences.get_record_class(value)):
                    emitter.require(
                        emitter.compare(sequences.get_length(emitter, value).ir, "==", len(node.keys)), _MISMATCH_REASON
                    )
                for key, field in zip(node.keys, node.fields, strict=True):
                    self.write_node(field, self._get_field(value, key), append)
            case schemas.Items():
                self._write_items(node, sequences.iterate(emitter, value), append)

    def _get_field(self, value: Value, key: int | str) -> Value:
        if dataclasses.is_dataclass(sequences.get_record_class(value)):
            return self.emitter.get_field(value, str(key))
        return sequences.get_item(self.emitter, value, create_constant(self.emitter, key), key)

    def _write_zeros(self, count: ir.Value, append: Callable[[Value], None]) -> None:
        with self.emitter.loop(count):
            append(as_int(0))

    def _write_category(self, node: schemas.Category, value: Value, append: Callable[[Value], None]) -> None:
        emitter, builder = self.emitter, self.builder
        if isinstance(value.type, EnumType):
            codes = {member.name: code for member, code in zip(value.type.members, value.type.codes, strict=True)}
        elif value.type == STRING:
            codes = {name: hash_string(name) for name in node.names}
        else:
            raise reject_operands("a category in an observation", value, advice="return an enum member")
        category = I64(0)
        for index, name in enumerate(node.names, 1):
            is_match = emitter.compare(value.ir, "==", codes[name]) if name in codes else I1(0)
            category = builder.select(is_match, I64(index), category)
        append(as_int(category))
        with builder.if_then(emitter.compare(category, "==", 0), likely=False):
            emitter.require(I1(node.is_open and value.type == STRING), _MISMATCH_REASON)
            self.add_to_digest(as_int(builder.lshr(value.ir, I64(11))))

    def _write_items(self, node: schemas.Items, items: Value, append: Callable[[Value], None]) -> None:
        emitter, builder = self.emitter, self.builder
        length = sequences.get_length(emitter, items).ir
        if not node.is_variable:
            emitter.require(emitter.compare(length, "==", node.capacity), _MISMATCH_REASON)

        def write_item(index: ir.Value, sink: Callable[[Value], None]) -> None:
            if node.is_variable:
                sink(as_int(1))
            self.write_node(node.item, sequences.get_element(emitter, items, as_int(index)), sink)

        count = builder.select(emitter.compare(length, "<", node.capacity), length, I64(node.capacity))
        with emitter.loop(count) as index:
            write_item(index, append)
        if node.is_variable:
            self._write_zeros(
                builder.mul(builder.sub(I64(node.capacity), count), I64(1 + len(node.item.get_categories()))), append
            )
            with emitter.loop(builder.sub(length, count)) as index:
                write_item(builder.add(index, count), self.add_to_digest)


@implements(write_numbers)
def _write_numbers(emitter: Emitter, rows: Value, index: Value, value: Value) -> Value:
    writer = _RowWriter(emitter, rows, index)
    writer.write_flat(value)
    return writer.finish()


@implements(ObservationEncoder.write)
def _write_observation(emitter: Emitter, encoder: Value, rows: Value, index: Value, observation: Value) -> Value:
    owner: ObservationEncoder = encoder.type.owner
    writer, builder = _RowWriter(emitter, rows, index, owner.is_wide), emitter.builder
    if owner.schema is None or not owner.is_structured:
        writer.write_flat(observation)
        return writer.finish()
    writer.write_node(owner.schema, observation, writer.append)
    for shift in (16, 40) if owner.schema.may_overflow() else ():
        bits = builder.and_(builder.lshr(builder.load(writer.digest), I64(shift)), I64(MAX_EXACT_FLOAT32 - 1))
        writer.append(Value(FLOAT, builder.fdiv(builder.sitofp(bits, F64), F64(MAX_EXACT_FLOAT32))))
    return writer.finish()
