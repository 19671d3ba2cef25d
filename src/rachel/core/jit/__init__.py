"""Decorators that compile kernels, and low-overhead calls to them.

Kernels are compiled without Numba's memory runtime, so they cannot allocate and a slice costs no reference
count. They release the GIL and preserve NaN and infinity. A NamedTuple argument is passed by reference, so a kernel
reads its fields by name. Only a kernel that Python calls is optimized and cached, together with all its callees.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
from numpy.typing import NDArray

from rachel.core.jit.cache import hash_module_sources, load_compiled, save_compiled
from rachel.core.jit.numba_compat import Kernel
from rachel.core.jit.numba_compat import get_entry_point as get_entry_point
from rachel.errors import RachelError

Array = NDArray[Any]

_REASSOCIATE = {"contract", "reassoc", "nsz"}  # lets sums vectorize; full fastmath would drop NaN checks


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that Python or another kernel calls."""
    return _create_kernel(function, fastmath=_REASSOCIATE)


def strict_fp_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a kernel whose floating-point operations keep their order, as compensated sums need."""
    return _create_kernel(function, fastmath=False)


def inline_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a kernel that is always inlined. Its floating-point operations keep their order."""
    return _create_kernel(function, fastmath=False, forceinline=True)


def bind(compiled: Callable[..., Any], *arguments: object) -> Callable[[], Any]:
    """Fix all arguments of a kernel. Values that change between calls are passed in arrays."""
    return partial(get_entry_point(compiled, *arguments), *arguments)


def _create_kernel[Function: Callable[..., object]](function: Function, **options: object) -> Function:
    if numba.config.DISABLE_JIT:
        raise RachelError(
            "Rachel's kernels cannot run with Numba's compiler turned off, so unset NUMBA_DISABLE_JIT. "
            "To step through a game's rules in a debugger, give its class `compiled = False`."
        )

    def get_key(signature: Sequence[object]) -> str:
        module = function.__module__
        return f"{module}.{function.__qualname__} {hash_module_sources(module)} {[*map(str, signature)]}"

    return Kernel(
        function,
        options,
        lambda signature: load_compiled(get_key(signature)),
        lambda signature, result: save_compiled(get_key(signature), result),
    )
