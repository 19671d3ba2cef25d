"""From a Python function to LLVM IR, by the few passes of Numba that kernels and lowered rules need."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import bytecode, cgutils, compiler, interpreter, lowering, typed_passes, untyped_passes
from numba.core.base import BaseContext as TargetContext
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.imputils import fix_returning_optional
from numba.core.ir import Var
from numba.core.registry import cpu_target
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import (
    models,
    register_model,
    typeof_impl,
)

from rachel.core.jit.numba_compat.libraries import ProgramLibrary, UnoptimizedLibrary

_SIZE, _DATA, _SHAPE, _STRIDES = 2, 4, 5, 6  # fields of the struct that represents an array


def drop_literals(numba_type: types.Type) -> types.Type:
    if isinstance(numba_type, types.Tuple | types.UniTuple):
        return types.BaseTuple.from_types([drop_literals(item) for item in numba_type])
    return types.unliteral(numba_type)


def get_typing_context() -> TypingContext:
    return cpu_target.typing_context


def get_target_context() -> TargetContext:
    return cpu_target.target_context


class InlineFunction(types.Callable, types.Dummy):
    """A function that compiled code calls as a global. Subclasses infer its return type and emit its code in line."""

    def __init_subclass__(cls) -> None:
        register_model(cls)(models.OpaqueModel)

    def infer_return_type(self, argument_types: tuple[types.Type, ...]) -> types.Type:
        raise NotImplementedError

    def emit(
        self, context: TargetContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        raise NotImplementedError

    def get_call_type(self, context: TypingContext, arguments: Sequence[types.Type], keywords: object) -> Signature:
        argument_types = tuple(map(drop_literals, arguments))
        if not cpu_target.target_context._defns[self].versions:
            cpu_target.target_context.insert_func_defn([(self.emit, self, (types.VarArg(types.Any),))])
        return self.infer_return_type(argument_types)(*argument_types)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Signature) -> InlineFunction:
        return self


typeof_impl.register(InlineFunction)(lambda function, context: function)


class _Interpreter(interpreter.Interpreter):
    def _remove_unused_temporaries(self) -> None:
        """Keep them all. Numba removes the value of `f(name := g())`, which the call still uses."""


class _ArrayLowering(lowering.Lower):
    """Indexes C-contiguous arrays with a fifth of the IR that Numba emits, which copies each array to the stack."""

    def lower_getitem(self, result_type: types.Type, expression: object, *arguments: Any) -> ir.Value:
        array, index, signature = arguments
        if (address := self._emit_address(array, index)) is None:
            return super().lower_getitem(result_type, expression, *arguments)
        builder, value, item_type = self.builder, self.loadvar(array.name), signature.return_type
        if not isinstance(item_type, types.Array):
            return self.context.cast(
                builder, self.context.unpack_value(builder, item_type, address), item_type, result_type
            )
        shape, strides = (
            cgutils.unpack_tuple(builder, builder.extract_value(value, field))[-item_type.ndim :]
            for field in (_SHAPE, _STRIDES)
        )
        fields = [builder.extract_value(value, field) for field in range(_DATA)]
        fields[_SIZE] = reduce(builder.mul, shape)
        view = cgutils.pack_struct(
            builder, [*fields, address, *(cgutils.pack_array(builder, each) for each in (shape, strides))]
        )
        return self.context.cast(builder, view, item_type, result_type)

    def lower_setitem(self, array: Var, index: Var, value: Var, signature: Signature) -> None:
        array_type, index_type = self.typeof(array.name), self.typeof(index.name)
        is_element = getattr(array_type, "ndim", 0) == getattr(index_type, "count", 1)
        if not is_element or (address := self._emit_address(array, index)) is None:
            return super().lower_setitem(array, index, value, signature)
        item = self.context.cast(self.builder, self.loadvar(value.name), self.typeof(value.name), array_type.dtype)
        return self.context.pack_value(self.builder, array_type.dtype, item, address)

    def _emit_address(self, array: Var, index: Var) -> ir.Value | None:
        """Return the address of `array[index]`, or None unless `index` consists of integers."""
        builder, array_type, index_type = self.builder, self.typeof(array.name), self.typeof(index.name)
        is_tuple = isinstance(index_type, types.BaseTuple)
        index_types = list(index_type) if is_tuple else [index_type]
        is_contiguous = isinstance(array_type, types.Array) and array_type.layout == "C" and array_type.aligned
        if (
            numba.config.BOUNDSCHECK
            or not is_contiguous
            or not all(isinstance(each, types.Integer) for each in index_types)
        ):
            return None
        value, offset = self.loadvar(array.name), None
        indices = cgutils.unpack_tuple(builder, self.loadvar(index.name)) if is_tuple else [self.loadvar(index.name)]
        for axis in range(array_type.ndim):
            length = builder.extract_value(value, [_SHAPE, axis])
            offset = offset and builder.mul(offset, length)
            if axis < len(indices):
                term = self.context.cast(builder, indices[axis], index_types[axis], types.intp)
                if index_types[axis].signed:
                    term = builder.select(cgutils.is_neg_int(builder, term), builder.add(term, length), term)
                offset = builder.add(offset, term) if offset else term
        return builder.gep(builder.extract_value(value, _DATA), [offset])


@register_pass(mutates_CFG=True, analysis_only=False)
class _LoweringPass(typed_passes.BaseNativeLowering):
    _name, lowering_class = "rachel_lowering", _ArrayLowering


class MinimalPipeline(compiler.CompilerBase):
    """The passes needed by code that consists of assignments, branches and calls of `InlineFunction`s."""

    untyped_pass_names: tuple[str, ...] = "IRProcessing", "ReconstructSSA"

    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("minimal")
        for name in self.untyped_pass_names:
            manager.add_pass(getattr(untyped_passes, name), name)
        # Nothing is reference-counted, so the pass that inserts `del` statements is omitted.
        for each in (
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            _LoweringPass,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(each, each.name())
        manager.finalize()
        return [manager]


class KernelPipeline(MinimalPipeline):
    """Adds constant subscripts of tuples. Kernels have no closures, generators or array expressions."""

    untyped_pass_names = "IRProcessing", "GenericRewrites", "ReconstructSSA"


def compile_function(
    function: Callable[..., object], argument_types: tuple[types.Type, ...], is_entry_point: bool
) -> CompileResult:
    """Compile an entry point for Python to call without the GIL, or a callee for `emit_call`."""
    library_class = ProgramLibrary if is_entry_point else UnoptimizedLibrary
    return run_pipeline(function, argument_types, library_class, MinimalPipeline, {"nrt": not is_entry_point})


def run_pipeline(
    function: Callable[..., object],
    argument_types: tuple[types.Type, ...],
    library_class: type[JITCodeLibrary],
    pipeline_class: type[compiler.CompilerBase],
    options: dict[str, object],
) -> CompileResult:
    flags, is_entry_point = compiler.Flags(), library_class is not UnoptimizedLibrary
    for name, value in options.items():
        setattr(flags, name, value)
    flags.no_cfunc_wrapper, flags.error_model, flags.release_gil = True, "numpy", is_entry_point
    flags.no_compile = flags.no_cpython_wrapper = not is_entry_point
    typing_context, context = cpu_target.typing_context, cpu_target.target_context
    with global_compiler_lock, _pause_garbage_collection():
        library = library_class(context.codegen(), function.__name__)
        library.enable_object_caching()
        identity = bytecode.FunctionIdentity.from_function(function)
        pipeline = pipeline_class(typing_context, context, library, argument_types, None, flags, {})
        return pipeline.compile_ir(_Interpreter(identity).interpret(bytecode.ByteCode(identity)))


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Compilation creates millions of objects that stay alive, and scanning them takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def emit_call(
    context: TargetContext,
    builder: ir.IRBuilder,
    callee: CompileResult,
    arguments: list[ir.Value],
    on_error: Callable[[], None],
) -> ir.Value:
    """Call `callee`. If it raises, `on_error` may emit another exception; otherwise the callee's own propagates."""
    context.add_linking_libs([callee.library])
    status, result = context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        on_error()
        context.call_conv.return_status_propagate(builder, status)
    return fix_returning_optional(context, builder, callee.signature, status, result)


def emit_raise(
    context: TargetContext, builder: ir.IRBuilder, exception: type[Exception], arguments: tuple[object, ...]
) -> None:
    context.call_conv.return_user_exc(builder, exception, arguments)


def get_first_argument(context: TargetContext, builder: ir.IRBuilder) -> ir.Value:
    return context.call_conv.get_arguments(builder.function)[0]


def create_forwarding_function(name: str, target: InlineFunction, argument_count: int) -> FunctionType:
    parameters = ", ".join(f"a{index}" for index in range(argument_count))
    namespace: dict[str, Any] = {"__name__": __name__, "target": target}
    exec(f"def {name}({parameters}): return target({parameters})", namespace)
    return namespace[name]
