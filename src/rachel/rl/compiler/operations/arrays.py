"""NumPy arrays: creation, basic indexing and element-wise loops. Elements go through the checked scalar operations."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import DTypeLike

from rachel.rl.compiler.emitter import Emitter, Value, as_int, implements, reject_operands
from rachel.rl.compiler.operations.arithmetic import require_representable
from rachel.rl.compiler.operations.conversions import to_float, to_integer, truncate_float
from rachel.rl.compiler.value_types import F64, FLOAT, I1, I64, NONE, ArrayType, StaticType, get_number_type


class Array:
    """The parts of an array value. Strides are in bytes."""

    def __init__(self, emitter: Emitter, value: Value) -> None:
        if not isinstance(value.type, ArrayType):
            raise reject_operands("this NumPy operation", value, advice="convert it with numpy.array")
        self.emitter, self.value, self.type, builder = emitter, value, value.type, emitter.builder
        self.data, shape, strides, self.is_writable = (builder.extract_value(value.ir, index) for index in range(4))
        self.shape = [builder.extract_value(shape, axis) for axis in range(self.type.ndim)]
        self.strides = [builder.extract_value(strides, axis) for axis in range(self.type.ndim)]
        if self.type.is_contiguous:  # constant strides let loops vectorize
            self.strides = _compute_strides(emitter, self.type.dtype, self.shape)
        self.size = reduce(builder.mul, self.shape)
        self.element_type = get_element_type(self.type.dtype)

    def get_flat_address(self, index: ir.Value) -> ir.Value:
        builder, offset = self.emitter.builder, I64(0)
        if self.type.is_contiguous:
            return self.emitter.get_address(self.data, self.element_type, index)
        for length, stride in zip(self.shape[:0:-1], self.strides[:0:-1], strict=True):
            offset, index = (
                builder.add(offset, builder.mul(builder.urem(index, length), stride)),
                builder.udiv(index, length),
            )
        return builder.gep(self.data, [builder.add(offset, builder.mul(index, self.strides[0]))])

    def load(self, address: ir.Value) -> Value:
        builder = self.emitter.builder
        element = builder.load(builder.bitcast(address, self.element_type.as_pointer()))
        kind = self.type.dtype.kind
        widen = builder.fpext if kind == "f" else builder.sext if kind == "i" else builder.zext
        return Value(self.type.item, widen(element, F64 if kind == "f" else I64))

    def store(self, address: ir.Value, value: Value) -> None:
        """Store as NumPy's item assignment does: floats are truncated or rounded to the dtype."""
        emitter, builder, dtype = self.emitter, self.emitter.builder, self.type.dtype
        value = emitter.unwrap(value)
        if dtype.kind == "f":
            element = builder.fptrunc(to_float(emitter, value), self.element_type)
        elif dtype.kind == "b":
            element = builder.zext(builder.fcmp_unordered("!=", to_float(emitter, value), F64(0)), self.element_type)
        else:
            is_float = get_number_type(value.type) == FLOAT
            integer = truncate_float(emitter, value.ir) if is_float else to_integer(emitter, value)
            require_representable(emitter, as_int(integer), dtype)
            element = builder.trunc(integer, self.element_type)
        builder.store(element, builder.bitcast(address, self.element_type.as_pointer()))

    def require_writable(self) -> None:
        self.emitter.require(self.is_writable, "the rules change an array that is not part of the state; copy it first")

    def create_view(
        self, data: ir.Value, shape: Sequence[ir.Value], strides: Sequence[ir.Value], is_contiguous: bool
    ) -> Value:
        view_type = ArrayType(self.type.dtype, len(shape), is_contiguous)
        return pack_array(self.emitter, view_type, data, shape, strides, self.is_writable)

    def require_shape(self, shape: Sequence[ir.Value]) -> None:
        if len(shape) != self.type.ndim:
            raise reject_operands("broadcasting", self.value, advice="use arrays of equal shape, or a loop")
        for length, expected in zip(self.shape, shape, strict=True):
            self.emitter.require(self.emitter.compare(length, "==", expected), "two arrays differ in shape")


def get_element_type(dtype: np.dtype) -> ir.Type:
    return {np.dtype(np.float32): ir.FloatType(), np.dtype(float): F64}.get(dtype) or ir.IntType(8 * dtype.itemsize)


def _compute_strides(emitter: Emitter, dtype: np.dtype, shape: Sequence[ir.Value]) -> list[ir.Value]:
    return [reduce(emitter.builder.mul, shape[axis + 1 :], I64(dtype.itemsize)) for axis in range(len(shape))]


def pack_array(
    emitter: Emitter,
    array_type: ArrayType,
    data: ir.Value,
    shape: Sequence[ir.Value],
    strides: Sequence[ir.Value],
    is_writable: ir.Value,
) -> Value:
    shape_value, strides_value = (emitter.create_tuple(*map(as_int, part)).ir for part in (shape, strides))
    return emitter.pack(array_type, [data, shape_value, strides_value, is_writable])


def allocate_array(emitter: Emitter, dtype: np.dtype, shape: Sequence[ir.Value], is_zeroed: bool = False) -> Array:
    builder, byte_count = emitter.builder, I64(dtype.itemsize)
    for length in shape:
        byte_count = builder.mul(byte_count, length)
        emitter.require(
            builder.icmp_unsigned("<", builder.or_(byte_count, length), I64(2**31)), "an array is too large"
        )
    data = emitter.allocate(byte_count)
    if is_zeroed:
        emitter.clear_memory(data, byte_count)
    strides = _compute_strides(emitter, dtype, shape)
    return Array(emitter, pack_array(emitter, ArrayType(dtype, len(shape)), data, shape, strides, I1(1)))


def resolve_dtype(dtype: Value | None, default: DTypeLike) -> np.dtype:
    if dtype is None or dtype.type == NONE:
        return np.dtype(default)
    if not isinstance(dtype.type, StaticType):
        raise reject_operands("a dtype", dtype, advice="write it as numpy.int64")
    return np.dtype(dtype.type.value)


def get_shape_lengths(emitter: Emitter, shape: Value) -> list[ir.Value]:
    lengths = emitter.get_fields(shape) if isinstance(shape.type, types.BaseTuple) else [shape]
    return [to_integer(emitter, length) for length in lengths]


@implements(np.zeros, np.empty)
def _create_zeros(emitter: Emitter, shape: Value, dtype: Value | None = None) -> Value:
    return allocate_array(emitter, resolve_dtype(dtype, float), get_shape_lengths(emitter, shape), True).value


def map_elements(
    emitter: Emitter, function: Callable[..., Value], *operands: Value, dtype: np.dtype | None = None
) -> Value:
    """Apply `function` to the elements of arrays of one shape. An operand that is no array is a scalar."""
    arrays = {i: Array(emitter, operand) for i, operand in enumerate(operands) if isinstance(operand.type, ArrayType)}
    first, *others = arrays.values()
    for array in others:
        array.require_shape(first.shape)

    def compute(index: ir.Value) -> Value:
        elements = {i: array.load(array.get_flat_address(index)) for i, array in arrays.items()}
        return function(*(elements.get(i, operand) for i, operand in enumerate(operands)))

    if dtype is None:
        with emitter.builder.if_then(I1(0)):  # only for the result's type
            dtype = get_dtype(compute(I64(0)))
    result = allocate_array(emitter, dtype, first.shape)
    with emitter.loop(first.size) as index:
        result.store(result.get_flat_address(index), compute(index))
    return result.value


def get_dtype(number: Value) -> np.dtype:
    if (number_type := get_number_type(number.type)) is None:
        raise reject_operands("an array", number, advice="fill it with numbers")
    return getattr(number.type, "dtype", None) or np.dtype(str(number_type))


@implements()
def copy_array(emitter: Emitter, array: Value, dtype: Value | None = None) -> Value:
    dtype_value = resolve_dtype(dtype, Array(emitter, array).type.dtype)
    return map_elements(emitter, lambda element: element, array, dtype=dtype_value)


@implements()
def fill_array(emitter: Emitter, target: Value, source: Value) -> Value:
    """Assign a scalar, or an array of the same shape that may overlap `target`."""
    array = Array(emitter, target)
    array.require_writable()
    values = Array(emitter, copy_array(emitter, source)) if isinstance(source.type, ArrayType) else None
    if values:
        values.require_shape(array.shape)
    with emitter.loop(array.size) as index:
        array.store(array.get_flat_address(index), values.load(values.get_flat_address(index)) if values else source)
    return emitter.create_none()


@implements()
@implements(np.reshape)
def reshape_array(emitter: Emitter, source: Value, *shape: Value) -> Value:
    array, builder = Array(emitter, source), emitter.builder
    if not array.type.is_contiguous:
        raise reject_operands("reshaping a strided view", source, advice="call copy() first")
    lengths = [length for part in shape for length in get_shape_lengths(emitter, part)]
    for length in lengths:
        emitter.require(
            builder.icmp_unsigned("<", builder.add(length, I64(1)), I64(2 ** (62 // len(lengths)))), "bad shape"
        )
    known_size = reduce(builder.mul, [builder.select(emitter.compare(x, ">", 0), x, I64(1)) for x in lengths])
    lengths = [builder.select(emitter.compare(x, "<", 0), builder.udiv(array.size, known_size), x) for x in lengths]
    emitter.require(emitter.compare(reduce(builder.mul, lengths), "==", array.size), "reshape changes the size")
    return array.create_view(array.data, lengths, _compute_strides(emitter, array.type.dtype, lengths), True)


def get_array_attribute(emitter: Emitter, value: Value, name: str) -> Value | None:
    array = Array(emitter, value)
    match name:
        case "size":
            return as_int(array.size)
        case "ndim":
            return as_int(array.type.ndim)
        case "shape":
            return emitter.create_tuple(*map(as_int, array.shape))
        case "dtype":
            return emitter.create_zero(StaticType(array.type.dtype.type))
        case "flat":
            return emitter.create_struct(np.flatiter, array=value)
        case "T":
            return array.create_view(array.data, array.shape[::-1], array.strides[::-1], False)
    return None


def apply_in_float32(emitter: Emitter, name: str, left: Value, right: Value) -> Value:
    """Apply +, -, * or / as NumPy does for a float32 array, which first rounds a Python number to float32."""
    operands = [emitter.builder.fptrunc(to_float(emitter, value), ir.FloatType()) for value in (left, right)]
    result = emitter.builder.fpext(getattr(emitter.builder, f"f{name.removeprefix('true')}")(*operands), F64)
    is_finite = emitter.builder.fcmp_ordered("<", emitter.builder.fmul(result, result), F64(math.inf))
    emitter.require(is_finite, "the result of an array operation is not finite")
    return Value(FLOAT, result)
