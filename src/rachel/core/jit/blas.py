"""Matrix products inside kernels, by SciPy's BLAS, and control of its threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic
from threadpoolctl import ThreadpoolController

from rachel.core.jit import Array, kernel
from rachel.core.jit.numba_compat import cgutils
from rachel.core.jit.tiles import IS_FASTER_THAN_BLAS, multiply_tiles

_UPPER = np.uint8(ord("U"))
_MAX_TILED_VALUES = 40_000  # of B, which tiles read in place, so that it must stay in the CPU cache

# Kernels refer to these by name, not by address, so their machine code can be cached.
for _routine in ("sgemm", "dgemm", "sgemv", "dgemv", "ssyrk", "dsyrk"):
    _address = get_cython_function_address("scipy.linalg.cython_blas", _routine)
    llvmlite.binding.add_symbol(f"rachel_{_routine}", _address)


def _create_blas_intrinsic(routine: str) -> Any:
    """An intrinsic that calls a BLAS routine with a tuple of arguments, in the precision of its last array.

    A bool stands for a transpose flag, a uint8 for any other letter, a float for a scalar, and an array for its
    first value's address.
    """

    @intrinsic
    def call(typing: Any, arguments: Any) -> Any:
        dtype = [argument_type for argument_type in arguments if isinstance(argument_type, types.Array)][-1].dtype
        if any(isinstance(argument_type, types.Array) and argument_type.dtype != dtype for argument_type in arguments):
            return None

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            pointers = []
            for argument_type, value in zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True):
                if isinstance(argument_type, types.Array):
                    pointers.append(context.make_array(argument_type)(context, builder, value).data)
                    continue
                if isinstance(argument_type, types.Boolean):
                    value = builder.select(value, *(ir.Constant(ir.IntType(8), ord(code)) for code in "TN"))
                elif argument_type != types.uint8:
                    value = context.cast(
                        builder, value, argument_type, dtype if isinstance(argument_type, types.Float) else types.int32
                    )
                pointers.append(cgutils.alloca_once_value(builder, value))
            function = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
            name = f"rachel_{'s' if dtype == types.float32 else 'd'}{routine}"
            builder.call(cgutils.get_or_insert_function(builder.module, function, name), pointers)

        return types.void(arguments), generate

    return call


_gemm, _gemv, _syrk = _create_blas_intrinsic("gemm"), _create_blas_intrinsic("gemv"), _create_blas_intrinsic("syrk")


@kernel
def multiply(
    transposes: tuple[bool, bool],
    shape: tuple[int, int, int],
    a: Array,
    a_stride: int,
    b: Array,
    b_stride: int,
    beta: float,
    c: Array,
    c_stride: int,
) -> None:
    """C (m × n) = A (m × k) · B (k × n) + beta · C, where `shape` is (m, n, k) and all are stored row by row.

    `a`, `b` and `c` start at each matrix's first value, and a stride is the distance between its rows.
    `transposes` says whether A and B are stored transposed. Fortran sees each one transposed, so it
    computes Cᵀ = Bᵀ · Aᵀ.
    """
    (transpose_a, transpose_b), (m, n, k) = transposes, shape
    if IS_FASTER_THAN_BLAS and not transpose_b and beta == 0 and min(m, n) > 1 and k * b_stride <= _MAX_TILED_VALUES:
        row_stride, column_stride = (1, a_stride) if transpose_a else (a_stride, 1)
        multiply_tiles(shape, a, row_stride, column_stride, b, b_stride, c, c_stride)
    elif n == 1:
        stored_shape = (m, k) if transpose_a else (k, m)
        _gemv(
            (
                not transpose_a,
                stored_shape[0],
                stored_shape[1],
                1.0,
                a,
                a_stride,
                b,
                1 if transpose_b else b_stride,
                beta,
                c,
                c_stride,
            )
        )
    elif m == 1:
        stored_shape = (k, n) if transpose_b else (n, k)
        _gemv(
            (
                transpose_b,
                stored_shape[0],
                stored_shape[1],
                1.0,
                b,
                b_stride,
                a,
                a_stride if transpose_a else 1,
                beta,
                c,
                1,
            )
        )
    else:
        _gemm((transpose_b, transpose_a, n, m, k, 1.0, b, b_stride, a, a_stride, beta, c, c_stride))


@kernel
def add_gram_matrix(rows: int, columns: int, a: Array, a_stride: int, c: Array, c_stride: int) -> None:
    """Add AᵀA to the lower triangle of C, which is Fortran's upper one."""
    _syrk((_UPPER, False, columns, rows, 1.0, a, a_stride, 1.0, c, c_stride))


@cache
def _get_blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _ThreadLimit:
    """BLAS has one setting for the whole process: the first thread in lowers it, the last out restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entry_count = 0
        self.original_counts: list[int] = []


_limit = _ThreadLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_limit, "lock", threading.Lock()))


def get_thread_limit() -> int:
    """Return the size of Rachel's thread pools: the user's BLAS thread limit, and at most the usable CPU count."""
    with _limit.lock:
        counts = _limit.original_counts if _limit.entry_count else _get_thread_counts()
    limit = min(counts, default=1)
    return min(limit, _count_usable_cpus()) if limit > 1 else 1


@cache
def _count_usable_cpus() -> int:
    """Return the CPU count that the affinity mask and a container's quota allow. BLAS ignores the quota."""
    from joblib import cpu_count  # the import takes 60 ms

    return int(cpu_count())


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread. Its threads spin while they wait, and its rounding depends on their count."""
    with _limit.lock:
        if _limit.entry_count == 0:
            _limit.original_counts = _get_thread_counts()
            _set_thread_counts([1] * len(_limit.original_counts))
        _limit.entry_count += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.entry_count -= 1
            if _limit.entry_count == 0:
                _set_thread_counts(_limit.original_counts)


def _get_thread_counts() -> list[int]:
    return [library.num_threads for library in _get_blas_libraries().lib_controllers]


def _set_thread_counts(counts: list[int]) -> None:
    for library, count in zip(_get_blas_libraries().lib_controllers, counts, strict=True):
        library.set_num_threads(count)
