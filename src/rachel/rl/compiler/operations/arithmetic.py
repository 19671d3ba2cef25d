"""Python's arithmetic on 64-bit numbers. A result that int64, float64 or a NumPy dtype would alter is not returned.

An int that shares a variable with a float is held as a float. That is exact below 2**53, so float operations
leave compiled code from there up.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from llvmlite import ir

from rachel.core.jit.numba_compat import cgutils
from rachel.rl.compiler.emitter import OPERATIONS, Emitter, Value, as_bool, as_int, implements, reject_operands
from rachel.rl.compiler.operations.conversions import (
    MAX_EXACT_INTEGER,
    PRECISION_REASON,
    call_float_intrinsic,
    to_float,
    to_integer,
    truncate_float,
)
from rachel.rl.compiler.value_types import BOOL, F64, FLOAT, I1, I64, INT, NumpyScalarType, get_number_type

_OVERFLOW_REASON = "an integer exceeds 64 bits"
_ZERO_REASON = "a division by zero"


def apply_arithmetic(emitter: Emitter, name: str, left: Value, right: Value) -> Value:
    """`name` is a function of the operator module, or "float_pow" for a power whose exponent may be negative."""
    number_types = get_number_type(left.type), get_number_type(right.type)
    if FLOAT in number_types or name in ("truediv", "float_pow"):
        result = Value(FLOAT, _apply_to_floats(emitter, name, left, right))
    else:
        result = as_int(_apply_to_integers(emitter, name, to_integer(emitter, left), to_integer(emitter, right)))
    if (dtype := _get_result_dtype(left, right)) is None:
        is_logical = name in ("and_", "or_", "xor") and number_types == (BOOL, BOOL)
        return as_bool(emitter.builder.trunc(result.ir, I1)) if is_logical else result
    if name == "truediv" and dtype.kind != "f":
        dtype = np.dtype(float)
    if (name == "float_pow" and dtype.kind != "f") or (
        dtype.kind == "b" and name not in ("add", "mul", "and_", "or_", "xor")
    ):
        return emitter.fail(f"this operator differs for numpy.{dtype}; apply int() to the operands")
    for value in left, right, result:
        require_representable(emitter, value, dtype)
    return Value(NumpyScalarType(dtype), result.ir)


def _get_result_dtype(*operands: Value) -> np.dtype | None:
    """Return NumPy's result type, or None if no operand is a NumPy scalar. Python numbers do not widen it."""
    if not any(isinstance(operand.type, NumpyScalarType) for operand in operands):
        return None
    examples = {BOOL: False, INT: 0, FLOAT: 0.0}
    return np.result_type(*(getattr(each.type, "dtype", examples[get_number_type(each.type)]) for each in operands))


def require_representable(emitter: Emitter, value: Value, dtype: np.dtype) -> None:
    builder, reason = emitter.builder, f"NumPy's {dtype} changes a number; apply int() or float() to array elements"
    if dtype == np.float32:
        number = to_float(emitter, value)
        rounded = builder.fpext(builder.fptrunc(number, ir.FloatType()), F64)
        emitter.require(builder.fcmp_unordered("==", rounded, number), reason)
    elif dtype.itemsize < 8:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        offset = builder.sub(to_integer(emitter, value), I64(low))
        emitter.require(builder.icmp_unsigned("<=", offset, I64(high - low)), reason)


def _apply_checked(emitter: Emitter, name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    pair = getattr(emitter.builder, f"s{name}_with_overflow")(left, right)
    emitter.require(emitter.builder.not_(emitter.builder.extract_value(pair, 1)), _OVERFLOW_REASON)
    return emitter.builder.extract_value(pair, 0)


def _apply_to_integers(emitter: Emitter, name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    builder, compare = emitter.builder, emitter.compare
    if name in ("add", "sub", "mul"):
        return _apply_checked(emitter, name, left, right)
    if name in ("and_", "or_", "xor"):
        return getattr(builder, name)(left, right)
    if name in ("floordiv", "mod"):
        emitter.require(compare(right, "!=", 0), _ZERO_REASON)
        emitter.require(builder.or_(compare(right, "!=", -1), compare(left, "!=", -(2**63))), _OVERFLOW_REASON)
        remainder = builder.srem(left, right)
        rounds_down = builder.and_(compare(remainder, "!=", 0), compare(builder.xor(remainder, right), "<", 0))
        if name == "mod":
            return builder.select(rounds_down, builder.add(remainder, right), remainder)
        return builder.sub(builder.sdiv(left, right), builder.zext(rounds_down, I64))
    emitter.require(compare(right, ">=", 0), "an exponent or a shift count is negative; use a float base")
    if name == "pow":
        return emitter.call(_raise_to_power, as_int(left), as_int(right)).ir
    count = builder.select(compare(right, "<", 63), right, I64(63))
    if name == "rshift":
        return builder.ashr(left, count)
    result = builder.shl(left, count)
    is_in_range = builder.or_(compare(right, "<", 64), compare(left, "==", 0))
    emitter.require(builder.and_(is_in_range, compare(builder.ashr(result, count), "==", left)), _OVERFLOW_REASON)
    return result


def _raise_to_power(base: int, exponent: int) -> int:
    result = base if exponent & 1 else 1
    while exponent > 1:
        base, exponent = base * base, exponent >> 1
        result = result * base if exponent & 1 else result
    return result


def _is_imprecise(emitter: Emitter, number: ir.Value) -> ir.Value:
    builder, magnitude = emitter.builder, call_float_intrinsic(emitter, "fabs", number)
    is_large = builder.fcmp_ordered(">=", magnitude, F64(MAX_EXACT_INTEGER))
    return builder.and_(is_large, builder.fcmp_ordered("<", magnitude, F64(math.inf)))


def _apply_to_floats(emitter: Emitter, name: str, left_value: Value, right_value: Value) -> ir.Value:
    builder = emitter.builder
    left, right = to_float(emitter, left_value), to_float(emitter, right_value)
    if name in ("truediv", "floordiv", "mod"):
        emitter.require(builder.fcmp_unordered("!=", right, F64(0)), _ZERO_REASON)
    if instruction := {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.get(name):
        result = getattr(builder, instruction)(left, right)
    elif name in ("pow", "float_pow"):
        result = _call_math_library(emitter, "pow", left, right)
    elif name in ("floordiv", "mod"):
        implementation = emitter.context.get_function(getattr(operator, name), FLOAT(FLOAT, FLOAT))
        result = left if emitter.is_dry_run else implementation(builder, [left, right])
    else:
        raise reject_operands("a bitwise operator", left_value, right_value, advice="keep the operands ints")
    is_imprecise = reduce(builder.or_, [_is_imprecise(emitter, number) for number in (left, right, result)])
    emitter.require(builder.not_(is_imprecise), PRECISION_REASON)
    return result


def _call_math_library(emitter: Emitter, name: str, *arguments: ir.Value) -> ir.Value:
    """Call the C function that CPython calls. CPython raises where the result is not finite."""
    builder = emitter.builder
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(F64, [F64] * len(arguments)), name)
    function.attributes.add("nobuiltin")  # LLVM's replacements, such as exp2 for pow, round differently
    result = builder.call(function, arguments)
    is_finite = builder.fcmp_ordered("<", call_float_intrinsic(emitter, "fabs", result), F64(math.inf))
    emitter.require(is_finite, f"the result of {name} is not a finite real number")
    return result


def compare_numbers(emitter: Emitter, symbol: str, left: Value, right: Value) -> Value:
    builder, dtype = emitter.builder, _get_result_dtype(left, right)
    if FLOAT in (get_number_type(left.type), get_number_type(right.type)):
        numbers = to_float(emitter, left), to_float(emitter, right)
        emitter.require(builder.not_(builder.and_(*(_is_imprecise(emitter, x) for x in numbers))), PRECISION_REASON)
        if dtype == np.float32:
            require_representable(emitter, left, dtype)
            require_representable(emitter, right, dtype)
        result = (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, *numbers)
    else:
        result = emitter.compare(to_integer(emitter, left), symbol, to_integer(emitter, right))
    return as_bool(result) if dtype is None else Value(NumpyScalarType(np.dtype(bool)), builder.zext(result, I64))


def apply_unary(emitter: Emitter, name: str, operand: Value) -> Value:
    """`name` is neg, pos, invert or abs."""
    builder, number_type = emitter.builder, get_number_type(operand.type)
    if number_type is None or (name == "invert" and number_type == FLOAT):
        raise reject_operands(f"the operator {name}", operand)
    if number_type == FLOAT:
        number = call_float_intrinsic(emitter, "fabs", operand.ir) if name == "abs" else operand.ir
        return Value(operand.type, builder.fneg(number) if name == "neg" else number)
    result = integer = to_integer(emitter, operand)
    if name == "invert":
        result = builder.not_(integer)
    elif name != "pos":
        negated = _apply_checked(emitter, "sub", I64(0), integer)
        result = negated if name == "neg" else builder.select(emitter.compare(integer, "<", 0), negated, integer)
    if not isinstance(operand.type, NumpyScalarType):
        return as_int(result)
    require_representable(emitter, as_int(result), operand.type.dtype)
    return Value(operand.type, result)


@implements(float)
def _create_float(emitter: Emitter, number: Value) -> Value:
    return Value(FLOAT, to_float(emitter, number))


def _round_to_integer(intrinsic: str, emitter: Emitter, number: Value) -> Value:
    number = emitter.unwrap(number)
    if get_number_type(number.type) != FLOAT:
        return as_int(to_integer(emitter, number))
    return as_int(truncate_float(emitter, call_float_intrinsic(emitter, intrinsic, number.ir)))


@implements(round)
def _round(emitter: Emitter, number: Value, ndigits: Value | None = None) -> Value:
    number, builder = emitter.unwrap(number), emitter.builder
    if isinstance(number.type, NumpyScalarType) and (ndigits or number.type.dtype == np.bool_):
        return emitter.fail("round() differs for NumPy's numbers; apply float() first")
    if ndigits is None:
        return _round_to_integer("rint", emitter, number)
    digit_count = to_integer(emitter, ndigits)
    emitter.require(builder.icmp_unsigned("<=", digit_count, I64(15)), "round() compiles for 0 to 15 digits")
    if number.type != FLOAT:
        return as_int(to_integer(emitter, number))
    # Python rounds the exact product, so where the rounded one is a tie, the rounding error decides.
    scale = builder.sitofp(emitter.call(_raise_to_power, as_int(10), as_int(digit_count)).ir, F64)
    scaled = builder.fmul(number.ir, scale)
    error = builder.fma(number.ir, scale, builder.fneg(scaled))
    nearest = call_float_intrinsic(emitter, "rint", scaled)
    emitter.require(
        builder.fcmp_ordered("<", call_float_intrinsic(emitter, "fabs", scaled), F64(2**51)), PRECISION_REASON
    )
    excess = builder.fsub(scaled, nearest)
    is_tie = builder.fcmp_ordered("==", call_float_intrinsic(emitter, "fabs", excess), F64(0.5))
    is_beyond = builder.and_(is_tie, builder.fcmp_ordered(">", builder.fmul(error, excess), F64(0)))
    return Value(FLOAT, builder.fdiv(builder.select(is_beyond, builder.fadd(scaled, excess), nearest), scale))


def _apply_math_function(name: str, emitter: Emitter, number: Value) -> Value:
    return Value(FLOAT, _call_math_library(emitter, name, to_float(emitter, number)))


@implements(math.atan2)
def _apply_atan2(emitter: Emitter, y: Value, x: Value) -> Value:
    return Value(FLOAT, _call_math_library(emitter, "atan2", to_float(emitter, y), to_float(emitter, x)))


@implements(int.bit_count)
def _count_bits(emitter: Emitter, number: Value) -> Value:
    return as_int(emitter.builder.ctpop(apply_unary(emitter, "abs", number).ir))


_ROUNDING: dict[Callable[..., int], str] = {
    int: "trunc",
    math.trunc: "trunc",
    math.floor: "floor",
    math.ceil: "ceil",
}
_MATH_FUNCTIONS = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh fabs erf"
OPERATIONS.update({function: partial(_round_to_integer, name) for function, name in _ROUNDING.items()})
OPERATIONS.update({getattr(math, name): partial(_apply_math_function, name) for name in _MATH_FUNCTIONS.split()})
OPERATIONS[np.sqrt] = lambda emitter, number: Value(
    NumpyScalarType(np.dtype(float)), _apply_math_function("sqrt", emitter, _require_wide(emitter, number)).ir
)


def _require_wide(emitter: Emitter, number: Value) -> Value:
    if getattr(number.type, "dtype", np.dtype(float)).itemsize < 8:
        raise reject_operands("numpy.sqrt", number, advice="use math.sqrt")
    return number
