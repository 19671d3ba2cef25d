"""The only package that uses Numba's internals. They are the reason why Numba's minor version is pinned."""

import pickle
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba._dispatcher import compute_fingerprint
from numba.core import cgutils, serialize
from numba.core.base import BaseContext as TargetContext
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaError, TypingError
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing import Signature

from rachel.core.jit.numba_compat.kernel import Kernel
from rachel.core.jit.numba_compat.pipeline import (
    InlineFunction,
    compile_function,
    create_forwarding_function,
    emit_call,
    emit_raise,
    get_first_argument,
    get_target_context,
    get_typing_context,
)

__all__ = [
    "CompileResult",
    "Dispatcher",
    "InlineFunction",
    "Kernel",
    "NumbaError",
    "Signature",
    "TargetContext",
    "TypingError",
    "cgutils",
    "compile_function",
    "create_forwarding_function",
    "deserialize_result",
    "emit_call",
    "emit_raise",
    "get_entry_point",
    "get_first_argument",
    "get_numba_type",
    "get_target_context",
    "get_target_description",
    "get_typing_context",
    "serialize_result",
]

_numba_types: dict[tuple[type, bytes], types.Type] = {}


def get_numba_type(value: object) -> types.Type:
    """Return `numba.typeof(value)`, which is slow for tuples of arrays, memoized by Numba's type fingerprint."""
    try:
        key = type(value), compute_fingerprint(value)
    except NotImplementedError, ValueError:
        return numba.typeof(value)
    if key not in _numba_types:
        _numba_types[key] = numba.typeof(value)
    return _numba_types[key]


def get_entry_point(kernel: Dispatcher, *examples: object) -> Callable[..., Any]:
    """Return the specialization of `kernel` for the types of `examples`. It checks no types, which saves 1-3 µs."""
    signature = tuple(map(get_numba_type, examples))
    overload = kernel.overloads.get(signature)
    return overload.entry_point if overload else kernel.compile(signature)


def get_target_description() -> tuple[object, ...]:
    """Return the processor and the settings that compiled code depends on."""
    # The thread count changes no code, and differs in joblib's workers.
    names = [name for name in vars(numba.config) if name[0].isupper() and not name.endswith("NUM_THREADS")]
    settings = [(name, getattr(numba.config, name)) for name in sorted(names)]
    return cpu_target.target_context.codegen().magic_tuple(), settings, numba.__version__


def serialize_result(result: CompileResult) -> bytes | None:
    """Return None for machine code that holds addresses which are valid in this process only."""
    return None if result.library.has_dynamic_globals else serialize.dumps(result._reduce())


def deserialize_result(payload: bytes, allocates: bool) -> CompileResult:
    if allocates:
        rtsys.initialize(cpu_target.target_context)
    with global_compiler_lock:
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))
