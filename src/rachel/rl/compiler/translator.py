"""Compiling a function of the step loop together with a game's rules, and caching the result.

The numbers and arrays among each argument's attributes are passed on every call, so one compilation serves all
values of a game's numeric options. Everything else that the rules read is a constant, and part of the cache key.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numba import types

from rachel.core.jit import cache
from rachel.core.jit.numba_compat import CompileResult, create_forwarding_function, get_numba_type
from rachel.rl.compiler.dependencies import Dependencies, is_runtime_value
from rachel.rl.compiler.emitter import ARENA_BYTES, ARENA_HEADER_BYTES, Emitter, Value, as_int, implements
from rachel.rl.compiler.errors import SourceError, UnsupportedError
from rachel.rl.compiler.operations import observations, rows  # noqa: F401  # they register operations
from rachel.rl.compiler.operations.arrays import pack_array
from rachel.rl.compiler.operations.constants import infer_constant_type
from rachel.rl.compiler.program import Program
from rachel.rl.compiler.step_loop import release_memory
from rachel.rl.compiler.type_inference import TypeRegistry
from rachel.rl.compiler.value_types import I1, I64, POINTER, ArrayType, ObjectType

_results: dict[str, CompileResult | UnsupportedError] = {}  # by cache key


class Translator:
    """`key` must cover whatever the compiled code depends on, other than `dependencies` and Rachel's own source."""

    def __init__(self, game: object, dependencies: Dependencies, registry: TypeRegistry, key: str) -> None:
        self.game, self.dependencies, self.registry, self.key = game, dependencies, registry, key

    def bind(self, function: Callable[..., int], *arguments: object) -> Callable[[], int]:
        """Return `function(game, *arguments)` as machine code with its own arena, or raise UnsupportedError."""
        owners = self.game, *arguments
        fields = [self._get_runtime_fields(owner) for owner in owners]
        values = [tuple(each.values()) for each in fields]
        signature = tuple(map(get_numba_type, values))
        sources = [cache.hash_module_sources(name) for name in (__name__, function.__module__)]
        key = cache.compute_hash(function.__name__, sources, self.key, [*map(list, fields)], [*map(str, signature)])
        if key not in _results or not self.dependencies.is_complete:
            _results[key] = self._load(key) or self._compile(key, function, owners, fields, signature)
        if isinstance(result := _results[key], UnsupportedError):
            raise result
        arena = np.empty(ARENA_BYTES // 8, np.int64)
        arena[:2] = ARENA_HEADER_BYTES, 0
        call = partial(result.entry_point, arena.ctypes.data, *values)
        call.referents = arena, result  # type: ignore[attr-defined]
        return call

    def _get_runtime_fields(self, owner: Any) -> dict[str, Any]:
        if owner is self.game:
            return {name: getattr(owner, name) for name in self.dependencies.runtime_fields}
        attributes = owner._asdict() if isinstance(owner, tuple) else vars(owner)  # type: ignore[attr-defined]
        return {name: value for name, value in attributes.items() if is_runtime_value(value)}

    def _load(self, key: str) -> CompileResult | UnsupportedError | None:
        if not self.dependencies.is_complete:
            return None
        if failure := cache.read_entry(f"{key} unsupported"):
            reason, location = json.loads(failure)
            return UnsupportedError(reason, location and tuple(location))
        return cache.load_compiled(key, allocates=True)

    def _compile(
        self,
        key: str,
        function: Callable[..., int],
        owners: Sequence[object],
        fields: list[dict[str, Any]],
        signature: Any,
    ) -> CompileResult | UnsupportedError:
        program = Program(self.registry, self.dependencies.is_user_code)
        site = program.create_site(
            _enter, {"function": function, "owners": owners, "fields": fields}, (), (__file__, 0)
        )
        entry_point = create_forwarding_function(f"entry_{key}", site, len(owners) + 1)
        try:
            result = program.compile(entry_point, (types.int64, *signature), is_entry_point=True)
        except SourceError:
            raise
        except UnsupportedError as error:
            if self.dependencies.is_complete:
                cache.write_entry(f"{key} unsupported", json.dumps([error.reason, error.location]).encode())
            return error
        if self.dependencies.is_complete:
            cache.save_compiled(key, result)
        return result


def _enter(
    emitter: Emitter,
    arena: Value,
    *tuples: Value,
    function: Callable[..., int],
    owners: Sequence[object],
    fields: list[dict[str, Any]],
) -> Value:
    """Turn each tuple of attribute values into an object on the stack, and call `function`. The first is the game."""
    emitter.arena, objects = emitter.builder.inttoptr(arena.ir, POINTER), list[Value]()
    for values, owner, examples in zip(tuples, owners, fields, strict=True):
        pairs = zip(emitter.get_fields(values), examples.values(), strict=True)
        imported = [_import_value(emitter, value, example, is_writable=bool(objects)) for value, example in pairs]
        object_type = ObjectType(owner, {name: value.type for name, value in zip(examples, imported, strict=True)})
        memory = emitter.create_variable(emitter.get_record_struct(object_type)(None))
        objects.append(emitter.create_record(object_type, [value.ir for value in imported], memory))
    return as_int(emitter.call(function, *objects).ir)


def _import_value(emitter: Emitter, value: Value, example: Any, is_writable: bool) -> Value:
    if not isinstance(value.type, types.Array):
        return Value(infer_constant_type(emitter, example), value.ir)
    array, builder = emitter.context.make_array(value.type)(emitter.context, emitter.builder, value.ir), emitter.builder
    shape, strides = (
        [builder.extract_value(part, axis) for axis in range(example.ndim)] for part in (array.shape, array.strides)
    )
    array_type = ArrayType(example.dtype, example.ndim, value.type.layout == "C")
    return pack_array(emitter, array_type, builder.bitcast(array.data, POINTER), shape, strides, I1(is_writable))


@implements(release_memory)
def _reset_arena(emitter: Emitter) -> Value:
    emitter.builder.store(I64(ARENA_HEADER_BYTES), emitter.get_address(emitter.arena, I64))
    return emitter.create_none()
