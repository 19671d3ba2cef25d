"""Compiling a function and its callees: each is lowered to calls of operations, and Numba infers their types."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from rachel.core.jit import numba_compat
from rachel.core.jit.numba_compat import (
    CompileResult,
    Dispatcher,
    InlineFunction,
    Kernel,
    NumbaError,
    Signature,
    TargetContext,
    TypingError,
)
from rachel.rl.compiler import prelude, statements
from rachel.rl.compiler.dependencies import is_rachel_file
from rachel.rl.compiler.emitter import OPERATIONS, Emitter, Operation, UnreachableError, Value, reject_operands
from rachel.rl.compiler.errors import Location, UnsupportedError
from rachel.rl.compiler.operations.arrays import Array
from rachel.rl.compiler.operations.constants import create_constant
from rachel.rl.compiler.operations.conversions import to_float, to_integer
from rachel.rl.compiler.operations.operators import test_truth
from rachel.rl.compiler.operations.sequences import expand_argument, widen_container
from rachel.rl.compiler.prelude import arrays, builtins, containers
from rachel.rl.compiler.type_inference import TypeRegistry
from rachel.rl.compiler.value_types import BOOL, FLOAT, I64, INT, NEVER, NONE, ArrayType, get_number_type

_PRELUDE_FUNCTIONS = vars(arrays) | vars(builtins) | vars(containers)
_MAX_CALL_DEPTH = 40
_ACCEPT_NEVER = test_truth, widen_container
_UNREACHABLE_REASON = "a list that was created empty is read before its item type is known"


class CallSite(InlineFunction):
    """One call of an operation. Its return type is found by emitting it into a scratch function."""

    def __init__(
        self,
        program: Program,
        operation: Operation,
        constants: dict[str, Any],
        keywords: Sequence[str],
        location: Location,
    ) -> None:
        super().__init__(f"CallSite{id(self)}")
        self.program, self.operation, self.constants, self.keywords = program, operation, constants, keywords
        self.location = None if is_rachel_file(location[0]) else location
        self._results: dict[tuple[types.Type, ...], types.Type | UnsupportedError] = {}

    def infer_return_type(self, argument_types: tuple[types.Type, ...]) -> types.Type:
        if argument_types not in self._results:
            self._results[argument_types] = self._run_dry(argument_types)
        result = self._results[argument_types]
        # Numba retries as it widens types, so only a call site's last failure counts.
        self.program.failures[-1].pop(self, None)
        if isinstance(result, UnsupportedError):
            self.program.failures[-1][self] = type(result)(result.reason, result.location or self.location)
            raise TypingError(result.reason)
        return result

    def _run_dry(self, argument_types: tuple[types.Type, ...]) -> types.Type | UnsupportedError:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
        builder = ir.IRBuilder(function.append_basic_block())
        emitter = Emitter(self.program, numba_compat.get_target_context(), builder, self.location, is_dry_run=True)
        arguments = [emitter.create_zero(argument_type) for argument_type in argument_types]
        arguments = [Value(each.type, builder.load(emitter.create_variable(each.ir))) for each in arguments]
        try:
            return self._apply(emitter, arguments).type
        except UnsupportedError as error:
            return error
        except (AttributeError, TypeError, ValueError, LookupError) as error:  # an operation got unexpected types
            failure = reject_operands("this expression", *arguments)
            failure.__cause__ = error
            return failure if isinstance(failure, UnsupportedError) else NEVER

    def emit(
        self, context: TargetContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        emitter = Emitter(self.program, context, builder, self.location)
        return self._apply(emitter, list(map(Value, signature.args, arguments, strict=True))).ir

    def _apply(self, emitter: Emitter, arguments: list[Value]) -> Value:
        if self.operation not in _ACCEPT_NEVER and any(argument.type == NEVER for argument in arguments):
            return emitter.fail(_UNREACHABLE_REASON)
        arguments = [item for argument in arguments for item in expand_argument(emitter, argument)]
        split = len(arguments) - len(self.keywords)
        keywords = dict(zip(self.keywords, arguments[split:], strict=True))
        try:
            return self.operation(emitter, *arguments[:split], **keywords, **self.constants)
        except UnreachableError:
            return emitter.fail(_UNREACHABLE_REASON)


class Program:
    """The functions that one entry point reaches, each compiled once for each set of argument types."""

    def __init__(self, registry: TypeRegistry, is_user_code: Callable[[object], bool]) -> None:
        self.registry, self.is_user_code = registry, is_user_code
        self.failures: list[dict[CallSite, UnsupportedError]] = []  # for each function that is being compiled
        self._lowered: dict[FunctionType, FunctionType] = {}
        self._compiled: dict[tuple[FunctionType, tuple[types.Type, ...]], CompileResult | UnsupportedError] = {}

    def create_site(
        self, operation: Operation, constants: dict[str, Any], keywords: Sequence[str], location: Location
    ) -> CallSite:
        return CallSite(self, operation, constants, keywords, location)

    def call_function(self, emitter: Emitter, function: Any, *arguments: Value, **keywords: Value) -> Value:
        name = getattr(function, "__name__", type(function).__name__)
        if isinstance(function, str):
            function, name = _PRELUDE_FUNCTIONS[function], "an operation on a list or a dict"
        if isinstance(function, Dispatcher) and not keywords:
            return _call_dispatcher(emitter, function, arguments)
        if not callable(function):
            raise UnsupportedError(f"{name} is not callable")
        function = prelude.REPLACEMENTS.get(function, function)
        if operation := OPERATIONS.get(function):
            _bind_arguments(operation, name, emitter, *arguments, **keywords)
            return operation(emitter, *arguments, **keywords)
        if not isinstance(function, FunctionType) or not (
            self.is_user_code(function) or hasattr(function, "definition")
        ):
            advice = (
                "remove it, or set compiled = False" if function is print else "write it with numbers, lists and loops"
            )
            raise UnsupportedError(f"{name}() does not compile; {advice}")
        bound = _bind_arguments(function, name, *arguments, **keywords)
        values = [_get_argument(emitter, bound, parameter) for parameter in bound.signature.parameters.values()]
        callee = self._compile_callee(function, tuple(value.type for value in values))
        failure = f"{name} cannot give Python's result here" if is_rachel_file(function.__code__.co_filename) else None
        return emitter.call_compiled(callee, [emitter.arena, *(value.ir for value in values)], failure)

    def _compile_callee(self, function: FunctionType, argument_types: tuple[types.Type, ...]) -> CompileResult:
        key = function, argument_types
        if key not in self._compiled:
            self._compiled[key] = recursion = UnsupportedError(f"{function.__name__} is recursive; use a loop")
            try:
                if len(self.failures) > _MAX_CALL_DEPTH:
                    raise recursion
                if function not in self._lowered:
                    self._lowered[function] = statements.lower_function(function, self.create_site)
                self._compiled[key] = self.compile(self._lowered[function], (types.voidptr, *argument_types), False)
            except UnsupportedError as error:
                is_internal = error.location and is_rachel_file(error.location[0])
                self._compiled[key] = type(error)(error.reason) if is_internal else error
        if isinstance(result := self._compiled[key], UnsupportedError):
            raise result
        return result

    def compile(
        self, function: FunctionType, argument_types: tuple[types.Type, ...], is_entry_point: bool
    ) -> CompileResult:
        self.failures.append({})
        try:
            return numba_compat.compile_function(function, argument_types, is_entry_point)
        except NumbaError as error:
            if failures := self.failures[-1]:
                raise next(iter(failures.values())) from None
            path, line = (
                function.__code__.co_filename,
                error.loc.line if error.loc else function.__code__.co_firstlineno,
            )
            reason = "a variable or a result has two types; keep to one type, or that type and None"
            raise UnsupportedError(reason, None if is_rachel_file(path) else (path, line)) from error
        finally:
            self.failures.pop()


def _bind_arguments(function: Any, name: str, /, *arguments: object, **keywords: object) -> inspect.BoundArguments:
    try:
        return inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError(f"{name}() does not compile with these arguments ({error}); use a loop") from None


def _get_argument(emitter: Emitter, bound: inspect.BoundArguments, parameter: inspect.Parameter) -> Value:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return emitter.create_tuple(*bound.arguments.get(parameter.name, ()))
    if parameter.kind is parameter.VAR_KEYWORD:
        raise UnsupportedError(f"the parameter **{parameter.name} does not compile; name each parameter")
    return bound.arguments.get(parameter.name) or create_constant(emitter, parameter.default)


def _call_dispatcher(emitter: Emitter, dispatcher: Dispatcher, arguments: Sequence[Value]) -> Value:
    """Call a function that Numba compiles itself. It takes numbers and arrays, and returns a number or None."""
    values = [_to_numba_value(emitter, emitter.unwrap(argument)) for argument in arguments]
    signature = tuple(value.type for value in values)
    try:
        callee = dispatcher.callee.compile(signature) if isinstance(dispatcher, Kernel) else None
        if callee is None:
            dispatcher.compile(signature)
            callee = dispatcher.overloads[signature]
    except (NumbaError, RuntimeError) as error:
        raise UnsupportedError(f"Numba cannot compile {dispatcher.__name__}; remove its decorator") from error
    result = emitter.call_compiled(callee, [value.ir for value in values])
    if types.unliteral(result.type) not in (BOOL, INT, FLOAT, NONE):
        raise UnsupportedError(f"{dispatcher.__name__} returns {result.type}; remove its Numba decorator")
    return Value(types.unliteral(result.type), result.ir)


def _to_numba_value(emitter: Emitter, value: Value) -> Value:
    if not isinstance(value.type, ArrayType):
        if get_number_type(value.type) is None or getattr(value.type, "dtype", np.dtype(int)).itemsize < 8:
            raise reject_operands("calling a Numba function", value, advice="remove its decorator")
        if value.type == BOOL:
            return value
        is_float = get_number_type(value.type) == FLOAT
        return Value(FLOAT, to_float(emitter, value)) if is_float else Value(INT, to_integer(emitter, value))
    array, context, builder = Array(emitter, value), emitter.context, emitter.builder
    array_type = types.Array(from_dtype(array.type.dtype), array.type.ndim, "C" if array.type.is_contiguous else "A")
    result = context.make_array(array_type)(context, builder)
    data = builder.bitcast(array.data, array.element_type.as_pointer())
    itemsize = I64(array.type.dtype.itemsize)
    context.populate_array(result, data=data, shape=array.shape, strides=array.strides, itemsize=itemsize, meminfo=None)
    return Value(array_type, result._getvalue())
