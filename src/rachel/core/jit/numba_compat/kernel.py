"""Kernels, and their calling convention."""

import dis
import operator
import uuid
from collections.abc import Callable, Sequence
from functools import reduce
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext as TargetContext
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.typing import Signature
from numba.core.typing.templates import AttributeTemplate
from numba.cpython.builtins import do_minmax
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from rachel.core.jit.numba_compat.libraries import KernelLibrary, UnoptimizedLibrary
from rachel.core.jit.numba_compat.pipeline import (
    InlineFunction,
    KernelPipeline,
    MinimalPipeline,
    create_forwarding_function,
    drop_literals,
    emit_call,
    get_typing_context,
    run_pipeline,
)


class TupleReference(types.Type):
    """A NamedTuple as kernels see it: a pointer to its fields. Numba would pass each field of each array separately."""

    def __init__(self, tuple_type: types.BaseNamedTuple) -> None:
        self.tuple_type = tuple_type
        super().__init__(f"{tuple_type.instance_class.__name__}&{tuple_type._code}")

    @property
    def key(self) -> types.Type:
        return self.tuple_type


def _to_reference_type(numba_type: types.Type) -> types.Type:
    return TupleReference(numba_type) if isinstance(numba_type, types.BaseNamedTuple) else numba_type


@register_model(TupleReference)
class _TupleReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: TupleReference) -> None:
        pointer = ir.PointerType(manager.lookup(reference.tuple_type).get_value_type())
        pointer.tuple_size = cpu_target.target_context.get_abi_sizeof(pointer.pointee)
        super().__init__(manager, reference, pointer)


@infer_getattr
class _TupleReferenceAttributes(AttributeTemplate):
    key = TupleReference

    def generic_resolve(self, reference: TupleReference, name: str) -> types.Type | None:
        field_types = dict(zip(reference.tuple_type.fields, reference.tuple_type, strict=True))
        return _to_reference_type(field_types[name]) if name in field_types else None


@lower_getattr_generic(TupleReference)
def _load_field(
    context: TargetContext, builder: ir.IRBuilder, reference: TupleReference, pointer: ir.Value, name: str
) -> ir.Value:
    index = reference.tuple_type.fields.index(name)
    address = cgutils.gep_inbounds(builder, pointer, 0, index)
    return address if isinstance(reference.tuple_type[index], types.BaseNamedTuple) else builder.load(address)


@unbox(TupleReference)
def _unbox_fields(reference: TupleReference, value: ir.Value, c: Any) -> NativeValue:
    def unbox_into(numba_type: types.Type, item: ir.Value, address: ir.Value) -> ir.Value:
        """Return whether it failed."""
        if isinstance(numba_type, types.Array):
            status = c.pyapi.numba_array_adaptor(item, c.builder.bitcast(address, c.pyapi.voidptr))
            return cgutils.is_not_null(c.builder, status)
        if not isinstance(numba_type, types.BaseNamedTuple):
            native = c.unbox(numba_type, item)
            c.builder.store(native.value, address)
            return native.is_error
        failures = [
            unbox_into(field, c.pyapi.tuple_getitem(item, index), cgutils.gep_inbounds(c.builder, address, 0, index))
            for index, field in enumerate(numba_type)
        ]
        return reduce(c.builder.or_, failures)

    pointer = cgutils.alloca_once(c.builder, c.context.get_value_type(reference.tuple_type))
    is_error = unbox_into(reference.tuple_type, value, pointer)
    with cgutils.if_unlikely(c.builder, is_error):
        c.pyapi.err_set_string("PyExc_TypeError", f"A field of {reference} has changed its type.")
    return NativeValue(pointer, is_error=is_error)


class _Extremum(InlineFunction):
    """`min` or `max` of numbers. Numba's own compiles a function for each combination of types."""

    def infer_return_type(self, argument_types: tuple[types.Type, ...]) -> types.Type:
        return get_typing_context().unify_types(*argument_types)

    def emit(
        self, context: TargetContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        return do_minmax(
            context, builder, signature.args, arguments, operator.lt if self.name == "min" else operator.gt
        )


_BUILTINS = {name: _Extremum(name) for name in ("min", "max")}


class Callee(InlineFunction):
    """A kernel as compiled code calls it: unoptimized IR, which each entry point links and optimizes."""

    def __init__(self, function: Callable[..., object], options: dict[str, object]) -> None:
        super().__init__(f"{function.__module__}.{function.__qualname__} at {id(self)}")
        self.function, self.options = function, options | {"nrt": False}
        self._results: dict[tuple[types.Type, ...], CompileResult] = {}

    def compile(self, argument_types: Sequence[types.Type]) -> CompileResult:
        signature = tuple(_to_reference_type(drop_literals(argument_type)) for argument_type in argument_types)
        if signature not in self._results:
            function = FunctionType(self.function.__code__, self.function.__globals__ | _BUILTINS)
            result = self._results[signature] = run_pipeline(
                function, signature, UnoptimizedLibrary, KernelPipeline, self.options
            )
            has_loop = any(instruction.opname == "JUMP_BACKWARD" for instruction in dis.get_instructions(function))
            if has_loop and not result.fndesc.inline:  # LLVM would optimize it again in each caller, for no gain
                result.library.get_function(result.fndesc.mangled_name).add_function_attribute("noinline")
        return self._results[signature]

    def infer_return_type(self, argument_types: tuple[types.Type, ...]) -> types.Type:
        return self.compile(argument_types).signature.return_type

    def emit(
        self, context: TargetContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        values = [
            cgutils.alloca_once_value(builder, value) if isinstance(value_type, types.BaseNamedTuple) else value
            for value, value_type in zip(arguments, signature.args, strict=True)
        ]
        return emit_call(context, builder, self.compile(signature.args), values, lambda: None)


class Kernel(CPUDispatcher):
    """Compiles lazily. A call from Python compiles an entry point, or loads it; `load` and `save` take a signature."""

    def __init__(
        self,
        function: Callable[..., object],
        options: dict[str, object],
        load: Callable[[Sequence[types.Type]], CompileResult | None],
        save: Callable[[Sequence[types.Type], CompileResult], None],
    ) -> None:
        super().__init__(function, targetoptions={"nopython": True})
        self.callee = Callee(function, options)
        self._cache.load_overload = lambda signature, context: load(signature)
        self._cache.save_overload = save
        self._compiler.compile = self._compile_entry_point

    @property
    def _numba_type_(self) -> Callee:
        return self.callee

    def _compile_entry_point(self, argument_types: tuple[types.Type, ...], return_type: None) -> CompileResult:
        name = f"{self.__name__}_{uuid.uuid4().hex}"  # machine code from the cache shares the process's symbol table
        entry_point = create_forwarding_function(name, self.callee, len(argument_types))
        references = tuple(map(_to_reference_type, argument_types))
        result = run_pipeline(entry_point, references, KernelLibrary, MinimalPipeline, {"nrt": False})
        return result._replace(signature=result.signature.replace(args=argument_types))
