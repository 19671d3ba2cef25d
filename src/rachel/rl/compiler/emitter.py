"""Building blocks for the operations that rules are lowered to: typed LLVM values, checks, branches and memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from llvmlite import ir
from numba import types

from rachel.core.jit.numba_compat import (
    CompileResult,
    TargetContext,
    cgutils,
    emit_call,
    emit_raise,
    get_first_argument,
)
from rachel.games import observation_schema
from rachel.rl.compiler.errors import FallbackError, Location, UnsupportedError
from rachel.rl.compiler.type_inference import TypeRegistry
from rachel.rl.compiler.value_types import BOOL, I1, I32, I64, INT, NEVER, NONE, POINTER, RecordType, describe_type

ARENA_BYTES = 1 << 26  # for the objects of one step. Untouched pages cost no memory
ARENA_HEADER_BYTES = 64  # the first word is the offset of the next allocation
READ_ONLY = -1  # the first word of a constant record. In other mutable records it is the last traversal's number
STRINGS_BY_HASH: dict[int, str] = {}
_type_sizes: dict[str, int] = {}


def hash_string(text: str) -> int:
    """Return the 63-bit integer that stands for `text` in compiled code, and register it for decoding."""
    code = observation_schema.hash_string(text)
    STRINGS_BY_HASH[code] = text
    return code


class Value(NamedTuple):
    type: Any
    ir: Any

    @property
    def label(self) -> str:
        return describe_type(self.type)


class Program(Protocol):
    """What operations need from the translator."""

    registry: TypeRegistry

    def call_function(self, emitter: Emitter, function: Any, *arguments: Value, **keywords: Value) -> Value: ...

    def is_user_code(self, value: object) -> bool: ...


class Emitter:
    """Emits one operation. With `is_dry_run` the code is discarded, and only the result's type is used."""

    def __init__(
        self,
        program: Program,
        context: TargetContext,
        builder: ir.IRBuilder,
        location: Location | None,
        is_dry_run: bool = False,
    ) -> None:
        self.program, self.context, self.builder = program, context, builder
        self.location, self.is_dry_run = location, is_dry_run
        self.arena = POINTER(None) if is_dry_run else get_first_argument(context, builder)

    def call(self, function: Any, *arguments: Value, **keywords: Value) -> Value:
        """Call a Python function, or a function of the prelude by name. It is compiled for the argument types."""
        return self.program.call_function(self, function, *arguments, **keywords)

    def call_compiled(self, callee: CompileResult, arguments: Sequence[ir.Value], failure: str | None = None) -> Value:
        """With `failure`, an exception from the callee is replaced by one with that reason and this location."""
        result_type = callee.signature.return_type
        if self.is_dry_run:
            return self.create_zero(result_type)

        def on_error() -> None:
            if failure and self.location:
                self.fail(failure)

        return Value(result_type, emit_call(self.context, self.builder, callee, list(arguments), on_error))

    def require(self, condition: ir.Value, reason: str) -> None:
        """Leave compiled code with a FallbackError unless `condition` holds."""
        if not self.is_dry_run:
            with cgutils.if_unlikely(self.builder, self.builder.not_(condition)):
                emit_raise(self.context, self.builder, FallbackError, (reason, self.location))

    def fail(self, reason: str) -> Value:
        self.require(I1(0), reason)
        return self.create_zero(NEVER)

    def get_ir_type(self, value_type: types.Type) -> ir.Type:
        return self.context.get_value_type(value_type)

    def create_zero(self, value_type: types.Type) -> Value:
        return Value(value_type, self.get_ir_type(value_type)(None))

    def create_none(self) -> Value:
        return self.create_zero(NONE)

    def compare(self, left: ir.Value, operator: str, right: ir.Value | int) -> ir.Value:
        """Compare two signed integers, of which `right` may be a Python int."""
        return self.builder.icmp_signed(operator, left, I64(right) if isinstance(right, int) else right)

    def create_variable(self, initial: ir.Value) -> ir.Value:
        return cgutils.alloca_once_value(self.builder, initial)

    @contextmanager
    def loop(self, count: ir.Value) -> Iterator[ir.Value]:
        with cgutils.for_range(self.builder, count) as iteration:
            yield iteration.index

    def allocate(self, byte_count: ir.Value) -> ir.Value:
        """Return a pointer to uninitialized memory that is valid until the arena is reset."""
        builder = self.builder
        cursor = builder.bitcast(self.arena, I64.as_pointer())
        start = builder.load(cursor)
        has_capacity = builder.icmp_unsigned("<", byte_count, builder.sub(I64(ARENA_BYTES - 8), start))
        self.require(has_capacity, f"one step allocates more than {ARENA_BYTES >> 20} MiB")
        builder.store(builder.add(start, builder.and_(builder.add(byte_count, I64(7)), I64(-8))), cursor)
        return builder.gep(self.arena, [start], inbounds=True)

    def get_size(self, ir_type: ir.Type) -> ir.Value:
        if (name := str(ir_type)) not in _type_sizes:
            _type_sizes[name] = self.context.get_abi_sizeof(ir_type)
        return I64(_type_sizes[name])

    def get_address(
        self, pointer: ir.Value, ir_type: ir.Type, index: ir.Value | int = 0, field: int | None = None
    ) -> ir.Value:
        """Return the address of `pointer[index]`, or of one of its fields, for items of `ir_type`."""
        path = [I64(index) if isinstance(index, int) else index, *([] if field is None else [I32(field)])]
        return self.builder.gep(self.builder.bitcast(pointer, ir_type.as_pointer()), path, inbounds=True)

    def copy_memory(self, target: ir.Value, source: ir.Value, byte_count: ir.Value) -> None:
        cgutils.raw_memmove(self.builder, target, source, byte_count, 1)

    def clear_memory(self, target: ir.Value, byte_count: ir.Value) -> None:
        cgutils.memset(self.builder, target, byte_count, 0)

    def pack(self, value_type: types.Type, items: Sequence[ir.Value]) -> Value:
        """Build a value that is held as a struct or an array."""
        result = self.get_ir_type(value_type)(None)
        for index, item in enumerate(items):
            result = self.builder.insert_value(result, item, index)
        return Value(value_type, result)

    def create_tuple(self, *items: Value) -> Value:
        return self.pack(types.BaseTuple.from_types([item.type for item in items]), [item.ir for item in items])

    def get_record_struct(self, record_type: RecordType) -> ir.LiteralStructType:
        return ir.LiteralStructType([I64, *map(self.get_ir_type, record_type.fields.values())])

    def create_record(
        self, record_type: RecordType, fields: Sequence[ir.Value], memory: ir.Value | None = None
    ) -> Value:
        if not record_type.is_mutable:
            return self.pack(record_type, fields)
        struct = self.get_record_struct(record_type)
        pointer = self.allocate(self.get_size(struct)) if memory is None else self.builder.bitcast(memory, POINTER)
        for index, field in enumerate([I64(0), *fields]):
            self.builder.store(field, self.get_address(pointer, struct, field=index))
        return Value(record_type, pointer)

    def create_struct(self, cls: object, /, **fields: Value) -> Value:
        record_type = RecordType(cls, {name: field.type for name, field in fields.items()})
        return self.create_record(record_type, [field.ir for field in fields.values()])

    def get_field_address(self, record: Value, name: str) -> ir.Value:
        index = 1 + list(record.type.fields).index(name)
        return self.get_address(record.ir, self.get_record_struct(record.type), field=index)

    def get_field(self, record: Value, name: str) -> Value:
        field_type = record.type.fields[name]
        if record.type.is_mutable:
            return Value(field_type, self.builder.load(self.get_field_address(record, name)))
        return Value(field_type, self.builder.extract_value(record.ir, list(record.type.fields).index(name)))

    def get_fields(self, value: Value) -> list[Value]:
        """Return the items of a fixed-length tuple, or the fields of a record."""
        if isinstance(value.type, RecordType):
            return [self.get_field(value, name) for name in value.type.fields]
        return [Value(item, self.builder.extract_value(value.ir, index)) for index, item in enumerate(value.type)]

    def split_optional(self, value: Value) -> tuple[ir.Value, Value]:
        """Return whether `value` is not None, and the value in that case."""
        if isinstance(value.type, types.Optional):
            content, is_present = (self.builder.extract_value(value.ir, index) for index in range(2))
            return is_present, Value(value.type.type, content)
        return (I1(0), self.create_zero(NEVER)) if value.type == NONE else (I1(1), value)

    def unwrap(self, value: Value) -> Value:
        """Return the content of an optional value, for an operation that raises TypeError on None."""
        is_present, content = self.split_optional(value)
        if content is not value:
            self.require(is_present, "a value is None")
        return content


class UnreachableError(Exception):
    """An operand has the type NEVER, so the operation cannot run."""


def reject_operands(description: str, *operands: Value, advice: str = "") -> Exception:
    """Return the exception for an operation that does not compile for these operand types."""
    if any(operand.type == NEVER for operand in operands):
        return UnreachableError()
    labels = " and ".join(operand.label for operand in operands)
    advice = advice or "write it with numbers, lists and loops"
    return UnsupportedError(f"{description} does not compile{f' for {labels}' if labels else ''}; {advice}")


def as_bool(condition: ir.Value) -> Value:
    return Value(BOOL, condition)


def as_int(integer: ir.Value | int) -> Value:
    return Value(INT, I64(integer) if isinstance(integer, int) else integer)


type Operation = Callable[..., Value]
OPERATIONS: dict[Any, Operation] = {}  # by the Python function that each one implements


def implements[Function: Operation](*functions: object) -> Callable[[Function], Function]:
    """Register an operation, which takes an Emitter and Values, as the compiled form of Python functions."""

    def register(operation: Function) -> Function:
        OPERATIONS.update(dict.fromkeys(functions or [operation], operation))
        return operation

    return register
