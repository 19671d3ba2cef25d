"""Products and transposes of small matrices, in tiles that fit the AVX2 registers.

OpenBLAS has kernels for small matrices only with AVX-512. With AVX2 it first packs both operands and has slow code
for edges, which takes two to four times as long on a small network's layers. A matrix is a flat array that starts
at its first value, and a stride in values.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rachel.core.jit import Array, kernel
from rachel.core.jit.numba_compat import cgutils, get_target_context

_CPU_FEATURES = get_target_context().codegen().magic_tuple()[2].split(",")
IS_FASTER_THAN_BLAS = "+avx2" in _CPU_FEATURES and "+avx512f" not in _CPU_FEATURES
_VECTOR_BYTES = 32
_TILE_ROWS = 6  # times two vectors: 12 of the 16 registers hold sums
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _get_vector_type(context: Any, array_type: Any) -> Any:
    return ir.VectorType(context.get_value_type(array_type.dtype), 8 * _VECTOR_BYTES // array_type.dtype.bitwidth)


def _emit_shuffle(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(indices))(indices))


def emit_broadcast(builder: Any, value: Any, vector_size: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, vector_size)(None), value, _INT32(0))
    return _emit_shuffle(builder, vector, vector, [0] * vector_size)


def _emit_address(builder: Any, data: Any, offset: Any, vector_type: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _create_tile_product(is_edge: bool) -> Any:
    """An intrinsic for _TILE_ROWS rows of `multiply_tiles`: two vectors of columns, or one masked vector."""

    @intrinsic
    def multiply_tile(typing: Any, arrays: Any, integers: Any, masks_stores: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            a, b, c = (
                context.make_array(array_type)(context, builder, array).data
                for array_type, array in zip(arrays, cgutils.unpack_tuple(builder, arguments[0]), strict=True)
            )
            row, column, m, n, k, a_stride, a_step, b_stride, c_stride = cgutils.unpack_tuple(builder, arguments[1])
            vector = _get_vector_type(context, arrays[0])
            vector_size, suffix, alignment = vector.count, f"v{vector.count}f{arrays[0].dtype.bitwidth}", _INT32(1)
            remaining = emit_broadcast(builder, builder.trunc(builder.sub(n, column), _INT32), vector_size)
            mask = builder.icmp_signed("<", remaining.type(list(range(vector_size))), remaining)
            last_row = builder.sub(m, _INT64(1))  # rows beyond it repeat it
            rows = [builder.add(row, _INT64(i)) for i in range(_TILE_ROWS)]
            rows = [builder.select(builder.icmp_signed("<", i, m), i, last_row) for i in rows]
            columns = [builder.add(column, _INT64(j * vector_size)) for j in range(1 if is_edge else 2)]
            sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in columns] for _ in rows]
            with cgutils.for_range(builder, k) as loop:
                b_row, a_column = (
                    builder.gep(x, [builder.mul(loop.index, s)]) for x, s in ((b, b_stride), (a, a_step))
                )
                b_values = [
                    _emit_call(builder, f"llvm.masked.load.{suffix}.p0", vector, address, alignment, mask, vector(None))
                    if is_edge
                    else builder.load(address, align=1)
                    for address in [_emit_address(builder, b_row, j, vector) for j in columns]
                ]
                for i, row_sums in zip(rows, sums, strict=True):
                    a_value = builder.load(builder.gep(a_column, [builder.mul(i, a_stride)]))
                    a_values = emit_broadcast(builder, a_value, vector_size)
                    for values, total in zip(b_values, row_sums, strict=True):
                        terms = a_values, values, builder.load(total)
                        builder.store(_emit_call(builder, f"llvm.fmuladd.{suffix}", vector, *terms), total)
            results = [
                (builder.load(total), _emit_address(builder, c, builder.add(builder.mul(i, c_stride), j), vector))
                for i, row_sums in zip(rows, sums, strict=True)
                for j, total in zip(columns, row_sums, strict=True)
            ]
            with builder.if_else(arguments[2]) as (masked, unmasked):
                with masked:
                    for result in results if is_edge else ():
                        _emit_call(builder, f"llvm.masked.store.{suffix}.p0", ir.VoidType(), *result, alignment, mask)
                with unmasked:
                    for result in results:
                        builder.store(*result, align=1)

        return types.void(arrays, types.UniTuple(types.int64, 9), types.boolean), generate

    return multiply_tile


_multiply_full_tile, _multiply_edge_tile = _create_tile_product(False), _create_tile_product(True)


@kernel
def multiply_tiles(
    shape: tuple[int, int, int], a: Array, a_stride: int, a_step: int, b: Array, b_stride: int, c: Array, c_stride: int
) -> None:
    """c[i · c_stride + j] = Σₚ a[i · a_stride + p · a_step] · b[p · b_stride + j], for i < m, j < n and p < k.

    `shape` is (m, n, k).
    """
    (m, n, k), vector_size, column = shape, _VECTOR_BYTES // c.itemsize, 0
    while column < n:
        is_full = n - column > vector_size and n >= 2 * vector_size
        width = 2 * vector_size if is_full else vector_size
        column = min(column, max(n - width, 0))  # the last tile overlaps the previous one
        for row in range(0, m, _TILE_ROWS):
            integers = row, column, m, n, k, a_stride, a_step, b_stride, c_stride
            if is_full:
                _multiply_full_tile((a, b, c), integers, False)
            else:  # a masked store is slow, and not needed if the excess values fall on rows that are written later
                can_overrun = c_stride == n and (row + _TILE_ROWS) * n + vector_size <= m * n
                _multiply_edge_tile((a, b, c), integers, n < vector_size and not can_overrun)
        column += width


@intrinsic
def _transpose_tile(typing: Any, source: Any, target: Any, integers: Any) -> Any:
    """Transpose a square of one vector's width, by swapping the off-diagonal blocks of each size."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source_data, target_data = (
            context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in range(2)
        )
        row, column, source_stride, target_stride = cgutils.unpack_tuple(builder, arguments[2])
        vector = _get_vector_type(context, source)
        vector_size = vector.count

        def get_addresses(data: Any, first_row: Any, stride: Any, first_column: Any) -> list[Any]:
            starts = [builder.mul(builder.add(first_row, _INT64(i)), stride) for i in range(vector_size)]
            return [_emit_address(builder, data, builder.add(start, first_column), vector) for start in starts]

        rows = [builder.load(address, align=1) for address in get_addresses(source_data, row, source_stride, column)]
        for size in (2**power for power in range(vector_size.bit_length() - 1)):
            low = [j - size + vector_size if j & size else j for j in range(vector_size)]
            high = [index + size for index in low]
            rows = [
                _emit_shuffle(builder, rows[i & ~size], rows[i | size], high if i & size else low)
                for i in range(vector_size)
            ]
        for values, address in zip(rows, get_addresses(target_data, column, target_stride, row), strict=True):
            builder.store(values, address, align=1)

    return types.void(source, target, types.UniTuple(types.int64, 4)), generate


@kernel
def transpose(rows: int, columns: int, source: Array, source_stride: int, target: Array, target_stride: int) -> None:
    """target[j · target_stride + i] = source[i · source_stride + j], for i < rows and j < columns."""
    vector_size = _VECTOR_BYTES // target.itemsize
    if min(rows, columns) < vector_size:
        for j in range(columns):
            for i in range(rows):
                target[np.uint64(j * target_stride + i)] = source[np.uint64(i * source_stride + j)]
        return
    for i in range(0, rows, vector_size):
        for j in range(0, columns, vector_size):  # the last tiles overlap the previous ones
            _transpose_tile(
                source,
                target,
                (min(i, rows - vector_size), min(j, columns - vector_size), source_stride, target_stride),
            )
