"""Cross products of centered columns, and least-squares residuals in double-double precision."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rachel.core.jit import Array, inline_kernel, kernel, strict_fp_kernel
from rachel.core.jit.blas import add_gram_matrix, multiply

_MAX_PANELED_COLUMNS, _PANEL_SIZE = 128, 32  # BLAS has its fastest code for narrow panels


@kernel
def add_products(
    data: Array, targets: Array, weights: Array, origin: Array, transform: Array, scratch: Array, products: Array
) -> None:
    """Add BᵀB to the lower triangle of `products`, where B = √weights · ([data, targets] - origin, 1).

    B is first multiplied by `transform` (flat), unless that is empty. `scratch` is (2, block rows · columns).
    Products of two different targets may be omitted.
    """
    features, columns = data.shape[1], len(products)
    capacity = scratch.shape[1] // columns
    for start in range(0, len(data), capacity):
        rows, block = min(capacity, len(data) - start), scratch[0]
        for row in range(rows):
            values, outputs, block_row = data[start + row], targets[start + row], block[row * columns :]
            sqrt_weight = math.sqrt(weights[start + row])
            for j in range(features):
                block_row[j] = (values[j] - origin[j]) * sqrt_weight
            for j in range(outputs.size):
                block_row[features + j] = (outputs[j] - origin[features + j]) * sqrt_weight
            block_row[columns - 1] = sqrt_weight
        if transform.size:
            shape = rows, columns, columns
            multiply((False, False), shape, block, columns, transform, columns, 0.0, scratch[1], columns)
            block = scratch[1]
        if columns > _MAX_PANELED_COLUMNS:
            gram_size = columns if targets.shape[1] <= 1 else features
            add_gram_matrix(rows, gram_size, block, columns, products[0], columns)
            for first, end, count in (
                (gram_size, columns - 1, gram_size),
                (max(gram_size, columns - 1), columns, columns),
            ):
                if end > first:
                    shape, target = (end - first, count, rows), products[first]
                    multiply((True, False), shape, block[first:], columns, block, columns, 1.0, target, columns)
        for first in range(0, columns if columns <= _MAX_PANELED_COLUMNS else 0, _PANEL_SIZE):
            end = min(first + _PANEL_SIZE, columns)
            shape = end - first, end, rows
            multiply((True, False), shape, block[first:], columns, block, columns, 1.0, products[first], columns)


@intrinsic
def _fused_multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a · b + c with one rounding."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real = ir.DoubleType()
        function = builder.module.declare_intrinsic("llvm.fma", [real], ir.FunctionType(real, [real] * 3))
        return builder.call(function, arguments)

    return types.float64(types.float64, types.float64, types.float64), generate


@inline_kernel
def _two_sum(a: float, b: float) -> tuple[float, float]:
    """Return the rounded sum and its rounding error (Knuth)."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


@inline_kernel
def _add_product(high: float, low: float, a: float, b: float) -> tuple[float, float]:
    """Return (high + low) + a · b as a high and a low part (Ogita, Rump and Oishi 2005)."""
    product = a * b
    high, error = _two_sum(high, product)
    return high, low + (error + _fused_multiply_add(a, b, -product))


@strict_fp_kernel
def add_residual_products(
    data: Array, target: Array, weights: Array, origin: Array, solution: Array, scratch: Array, sums: Array
) -> None:
    """Add (Σ w r (x - origin), Σ w r) to `sums`, where r = target - x · solution[:-1] - solution[-1].

    `sums` is (2, features + 1) and `scratch` is (2, block rows). Their rows are the high and low parts.
    """
    features, high, low = data.shape[1], scratch[0], scratch[1]
    for start in range(0, len(data), high.size):
        rows = min(high.size, len(data) - start)
        for i in range(rows):
            high[i], low[i] = _two_sum(1.0 * target[start + i], -float(solution[features]))
        for j in range(features):
            for i in range(rows):
                high[i], low[i] = _add_product(high[i], low[i], 1.0 * data[start + i, j], -solution[j])
        for i in range(rows):
            values, weight = data[start + i], weights[start + i]
            residual, residual_error = _two_sum(high[i], low[i])
            residual, residual_error = _add_product(0.0, weight * residual_error, weight, residual)
            for j in range(features):
                centered, error = _two_sum(1.0 * values[j], -origin[j])
                correction = sums[1, j] + (centered * residual_error + error * residual)
                sums[0, j], sums[1, j] = _add_product(sums[0, j], correction, centered, residual)
            correction = sums[1, features] + residual_error
            sums[0, features], sums[1, features] = _add_product(sums[0, features], correction, 1.0, residual)
