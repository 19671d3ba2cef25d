"""Scalar functions that vectorize. Numba's own `exp` calls the C library once for each value."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rachel.core.jit import inline_kernel

_TANH_NUMERATOR = 1.0, 0.133839797, 0.00349899539, 2.06612514e-05, 1.34198066e-08
_TANH_DENOMINATOR = 1.0, 0.467173012, 0.0258902038, 0.000329103726, 7.80472308e-07


@intrinsic
def cast_like(typing: Any, example: Any, value: Any) -> Any:
    """Return `value` in the type of `example`, an array or a number. It keeps float32 loops in float32."""
    target_type = getattr(example, "dtype", example)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[1], signature.args[1], target_type)

    return target_type(example, value), generate


def _invert_negative_bits(builder: Any, bits: Any) -> Any:
    sign = builder.ashr(bits, bits.type(bits.type.width - 1))
    return builder.xor(bits, builder.lshr(sign, bits.type(1)))


@intrinsic
def _to_ordered_integer(typing: Any, x: Any) -> Any:
    """Return an integer that is ordered as `x` is. A maximum vectorizes on integers, and not on floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _invert_negative_bits(builder, builder.bitcast(arguments[0], ir.IntType(x.bitwidth)))

    return types.Integer.from_bitwidth(x.bitwidth)(x), generate


@intrinsic
def _from_ordered_integer(typing: Any, integer: Any) -> Any:
    float_type = types.float32 if integer.bitwidth == 32 else types.float64

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(_invert_negative_bits(builder, arguments[0]), context.get_value_type(float_type))

    return float_type(integer), generate


@inline_kernel
def compute_masked_max(values: Any, allowed: Any) -> Any:
    """Return max(values[allowed]), or -inf if none is allowed. Both have shape (n,)."""
    maximum = minimum = _to_ordered_integer(cast_like(values, -math.inf))
    for i in range(allowed.size):
        rank = _to_ordered_integer(values[i])
        maximum = max(maximum, rank if allowed[i] else minimum)
    return _from_ordered_integer(maximum)


def _emit_multiply_add(builder: Any, value: Any, *terms: Any) -> Any:
    """Emit value · terms[0] + terms[1] as an LLVM intrinsic, which the caller's fastmath flags cannot reorder."""
    function = builder.module.declare_intrinsic(
        "llvm.fmuladd", [value.type], ir.FunctionType(value.type, [value.type] * 3)
    )
    return builder.call(function, [value, *(value.type(term) if isinstance(term, float) else term for term in terms)])


def _emit_polynomial(builder: Any, value: Any, coefficients: Sequence[float]) -> Any:
    """Emit Σ coefficients[i] · valueⁱ."""
    total = value.type(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _emit_multiply_add(builder, total, value, coefficient)
    return total


def _emit_clamp(builder: Any, value: Any, limit: float) -> Any:
    value = builder.select(builder.fcmp_ordered(">", value, value.type(limit)), value.type(limit), value)
    return builder.select(builder.fcmp_ordered("<", value, value.type(-limit)), value.type(-limit), value)


def _emit_exp(builder: Any, value: Any) -> Any:
    float_type, is_float32 = value.type, value.type == ir.FloatType()
    width, fraction_bits, bias, limit, degree = (32, 23, 127, 80.0, 7) if is_float32 else (64, 52, 1023, 700.0, 13)
    ln2_high = 0.693359375  # few bits, so that k · ln2_high is exact
    ln2_low = -2.121944400546905827679e-4
    rounder = 1.5 * 2.0**fraction_bits + bias  # adding it leaves k + bias in the low bits
    value, integer = _emit_clamp(builder, value, limit), ir.IntType(width)
    shifted = builder.bitcast(_emit_multiply_add(builder, value, 1 / math.log(2), rounder), integer)
    exponent = builder.and_(shifted, integer(2 * bias + 1))
    k = builder.sitofp(builder.trunc(builder.sub(exponent, integer(bias)), ir.IntType(32)), float_type)
    r = _emit_multiply_add(builder, k, -ln2_low, _emit_multiply_add(builder, k, -ln2_high, value))
    series = _emit_polynomial(builder, r, [1 / math.factorial(power) for power in range(degree + 1)])
    return builder.fmul(series, builder.bitcast(builder.shl(exponent, integer(fraction_bits)), float_type))


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    """eˣ = 2ᵏ · eʳ with |r| ≤ ln(2) / 2, and a Taylor series for eʳ. Good to two units in the last place.

    `x` is clamped so that the result is neither infinite nor subnormal. NaN stays NaN.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_exp(builder, arguments[0])

    return (x(x), generate) if isinstance(x, types.Float) else None


@inline_kernel
def sigmoid(x: Any) -> Any:
    one = cast_like(x, 1)
    return one / (one + exp(-x))


@intrinsic
def tanh(typing: Any, x: Any) -> Any:
    """(e²ˣ - 1) / (e²ˣ + 1). In float32, x · P(x²) / Q(x²): a minimax fit on [-9, 9] with relative error 2e-8."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        if x == types.float64:
            exponential = _emit_exp(builder, builder.fadd(value, value))
            return builder.fdiv(builder.fsub(exponential, value.type(1)), builder.fadd(exponential, value.type(1)))
        value = _emit_clamp(builder, value, 9.0)
        square = builder.fmul(value, value)
        numerator = builder.fmul(value, _emit_polynomial(builder, square, _TANH_NUMERATOR))
        return builder.fdiv(numerator, _emit_polynomial(builder, square, _TANH_DENOMINATOR))

    return (x(x), generate) if isinstance(x, types.Float) else None


@intrinsic
def relu(typing: Any, x: Any) -> Any:
    """max(x, 0), where NaN stays NaN. In place, LLVM compiles a plain conditional to a masked store, which is slow."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        float_type = arguments[0].type
        maximum = builder.module.declare_intrinsic(
            "llvm.maximum", [float_type], ir.FunctionType(float_type, [float_type] * 2)
        )
        return builder.call(maximum, [arguments[0], float_type(0)])

    return x(x), generate


@intrinsic
def bits(typing: Any, x: Any) -> Any:
    """Return a number's bits as an int64, for hashing. Both zeros give 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not isinstance(x, types.Float):
            return context.cast(builder, arguments[0], x, types.int64)
        as_float64 = context.cast(builder, arguments[0], x, types.float64)
        integer = ir.IntType(64)
        is_zero = builder.fcmp_ordered("==", as_float64, as_float64.type(0))
        return builder.select(is_zero, integer(0), builder.bitcast(as_float64, integer))

    return types.int64(x), generate


@inline_kernel
def copy(source: Any, target: Any) -> None:
    """target[:] = source, for rows of equal length. Numba's own slice assignment is slow to compile."""
    for i in range(source.size):
        target[i] = source[i]


@intrinsic
def _prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Prefetch one byte of an array into the CPU cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, integer = context.make_array(array)(context, builder, arguments[0]).data, ir.IntType(32)
        pointer = ir.IntType(8).as_pointer()
        function = builder.module.declare_intrinsic(
            "llvm.prefetch.p0", fnty=ir.FunctionType(ir.VoidType(), [pointer, *[integer] * 3])
        )
        builder.call(
            function,
            [builder.gep(builder.bitcast(address, pointer), [arguments[1]]), integer(0), integer(2), integer(1)],
        )

    return types.void(array, types.intp), generate


@inline_kernel
def prefetch_row(row: Any) -> None:
    for offset in range(0, row.nbytes, 64):
        _prefetch(row, offset)
