"""The compiled form of `RowStore`'s methods. `state_layout.py` describes a row."""

from collections import deque
from functools import partial

from llvmlite import ir
from numba import types

from rachel.rl.compiler.emitter import Emitter, Value, implements, reject_operands
from rachel.rl.compiler.operations import lists
from rachel.rl.compiler.operations.arrays import Array, allocate_array
from rachel.rl.compiler.operations.conversions import branch, convert, to_integer
from rachel.rl.compiler.operations.primitives import begin_traversal, visit_once
from rachel.rl.compiler.state_layout import ROW_OVERFLOW_REASON, RowStore
from rachel.rl.compiler.value_types import (
    BOOL,
    F64,
    FLOAT,
    I1,
    I64,
    NEVER,
    NONE,
    ArrayType,
    ListType,
    RecordType,
    get_number_type,
)


class _RowCursor:
    def __init__(self, emitter: Emitter, store: Value, index: Value) -> None:
        self.emitter, self.builder = emitter, emitter.builder
        states = Array(emitter, emitter.get_field(store, "states"))
        row_index, self.row_size = to_integer(emitter, index), states.shape[1]
        emitter.require(self.builder.icmp_unsigned("<", row_index, states.shape[0]), "a state's index is out of range")
        self.row = emitter.get_address(states.data, I64, self.builder.mul(row_index, self.row_size))
        self.position = emitter.create_variable(I64(0))
        self.shapes, self.dimension_count = Array(emitter, emitter.get_field(store, "array_shapes")), 0
        self.is_conditional = False  # within a list or an optional value

    def advance(self, count: ir.Value) -> ir.Value:
        """Return the address of the next `count` words."""
        position = self.builder.load(self.position)
        end = self.builder.add(position, count)
        self.emitter.require(self.builder.icmp_unsigned("<=", end, self.row_size), ROW_OVERFLOW_REASON)
        self.builder.store(end, self.position)
        return self.builder.gep(self.row, [position], inbounds=True)

    def read_shape(self, array_type: ArrayType) -> list[ir.Value]:
        if self.is_conditional:
            example = self.emitter.create_zero(array_type)
            raise reject_operands("a state with a list of arrays or an optional array", example, advice="use one array")
        first, self.dimension_count = self.dimension_count, self.dimension_count + array_type.ndim
        return [self.shapes.load(self.shapes.get_flat_address(I64(i))).ir for i in range(first, self.dimension_count)]


class _RowReader(_RowCursor):
    def read_word(self) -> ir.Value:
        return self.builder.load(self.advance(I64(1)))

    def read_nested(self, value_type: types.Type) -> Value:
        was_conditional, self.is_conditional = self.is_conditional, True
        value, self.is_conditional = self.read(value_type), was_conditional
        return value

    def read(self, value_type: types.Type) -> Value:
        emitter, builder = self.emitter, self.builder
        match value_type:
            case types.Optional():
                is_present = emitter.compare(self.read_word(), "!=", 0)
                return branch(emitter, is_present, partial(self.read_nested, value_type.type), emitter.create_none)
            case ArrayType():
                array = allocate_array(emitter, value_type.dtype, self.read_shape(value_type))
                words = self.advance(array.size)
                with emitter.loop(array.size) as index:
                    word = builder.load(builder.gep(words, [index], inbounds=True))
                    is_float = value_type.dtype.kind == "f"
                    narrow = builder.fptrunc if is_float else builder.trunc
                    element = narrow(builder.bitcast(word, F64) if is_float else word, array.element_type)
                    builder.store(element, array.get_flat_address(index))
                return array.value
            case ListType():
                length = self.read_word()
                items = lists.allocate_list(emitter, value_type, length, spare_count=4 if value_type.is_mutable else 0)
                if value_type.cls is deque:
                    lists.write_header(emitter, items, lists.MAX_LENGTH, self.read_word())
                with emitter.loop(length) as index:
                    builder.store(self.read_nested(value_type.item).ir, lists.get_item_address(emitter, items, index))
                return items
            case types.BaseTuple():
                return emitter.create_tuple(*map(self.read, value_type))
            case RecordType():
                return emitter.create_record(value_type, [self.read(field).ir for field in value_type.fields.values()])
        if value_type in (NONE, NEVER):
            return emitter.create_zero(value_type)
        word = self.read_word()
        if get_number_type(value_type) == FLOAT:
            return Value(value_type, builder.bitcast(word, F64))
        return Value(value_type, builder.trunc(word, I1) if value_type == BOOL else word)


class _RowWriter(_RowCursor):
    """A row cannot hold shared references, so a state that has one leaves compiled code."""

    allows_constants = False  # Python copies the first state, but would go on to change a constant in any other
    arrays: tuple[Array, ...] = ()

    def write_word(self, word: ir.Value) -> None:
        self.builder.store(word, self.advance(I64(1)))

    def write_nested(self, value: Value) -> None:
        was_conditional, self.is_conditional = self.is_conditional, True
        self.write(value)
        self.is_conditional = was_conditional

    def write(self, value: Value) -> None:
        emitter, builder = self.emitter, self.builder
        visit_once(emitter, value, self.allows_constants)
        match value.type:
            case types.Optional():
                is_present, content = emitter.split_optional(value)
                self.write_word(builder.zext(is_present, I64))
                with builder.if_then(is_present):
                    self.write_nested(content)
            case ArrayType():
                self._write_array(Array(emitter, value))
            case ListType():
                self.write_word(length := lists.get_list_length(emitter, value))
                if value.type.cls is deque:
                    self.write_word(lists.read_header(emitter, value, lists.MAX_LENGTH))
                with emitter.loop(length) as index:
                    self.write_nested(lists.load_item(emitter, value, index))
            case types.BaseTuple() | RecordType():
                for field in emitter.get_fields(value):
                    self.write(field)
            case _ if value.type not in (NONE, NEVER):
                self.write_word(self._to_word(value))

    def _to_word(self, scalar: Value) -> ir.Value:
        return self.builder.zext(scalar.ir, I64) if scalar.type == BOOL else self.builder.bitcast(scalar.ir, I64)

    def _write_array(self, array: Array) -> None:
        emitter, builder = self.emitter, self.builder
        array.require_shape(self.read_shape(array.type))
        if not self.allows_constants:
            emitter.require(array.is_writable, "the state refers to a constant array; store a copy")
        for other in self.arrays:
            is_before = [
                builder.icmp_unsigned("<=", a.get_flat_address(a.size), b.data)
                for a, b in ((array, other), (other, array))
            ]
            emitter.require(builder.or_(*is_before), "two arrays of the state share memory; store a copy")
        self.arrays += (array,)
        words = self.advance(array.size)
        with emitter.loop(array.size) as index:
            builder.store(
                self._to_word(array.load(array.get_flat_address(index))), builder.gep(words, [index], inbounds=True)
            )


@implements(RowStore.load)
def _load_state(emitter: Emitter, store: Value, index: Value) -> Value:
    return _RowReader(emitter, store, index).read(store.type.owner.layout.state_type)


@implements(RowStore.save)
def _save_state(emitter: Emitter, store: Value, index: Value, state: Value, is_start: bool = False) -> Value:
    """The row is written in the arena first, so that a failure leaves the stored state intact."""
    builder, writer = emitter.builder, _RowWriter(emitter, store, index)
    row, byte_count = builder.bitcast(writer.row, emitter.arena.type), builder.mul(writer.row_size, I64(8))
    state = convert(emitter, state, store.type.owner.layout.state_type)
    scratch = emitter.allocate(byte_count)
    writer.row, writer.allows_constants = builder.bitcast(scratch, I64.as_pointer()), is_start
    begin_traversal(emitter)
    writer.write(state)
    used = builder.mul(builder.load(writer.position), I64(8))
    emitter.copy_memory(row, scratch, used)
    emitter.clear_memory(builder.gep(row, [used]), builder.sub(byte_count, used))
    return emitter.create_none()


implements(RowStore.save_start)(partial(_save_state, is_start=True))


@implements(RowStore.adopt)
def _adopt_state(emitter: Emitter, store: Value, state: Value) -> Value:
    """With the layout's type, an initial state shares the compiled code of `observe` and `legal` with all others."""
    return convert(emitter, state, store.type.owner.layout.state_type)
