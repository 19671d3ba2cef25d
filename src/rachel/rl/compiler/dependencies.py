"""Everything that Python code depends on: functions, classes, modules, constants and attributes.

The walk is over live objects, not files. So its hash changes with any edit that could change the result, whether in
a file, an imported module or a notebook cell.
"""

import dataclasses
import dis
import enum
import hashlib
import inspect
import pickle
import random
import sys
import sysconfig
import typing
from collections import deque
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

import rachel
from rachel.core.jit.cache import compute_hash, hash_module_sources
from rachel.core.jit.numba_compat import Dispatcher
from rachel.rl.compiler.errors import Location
from rachel.rl.compiler.source import is_handwritten, iter_code_objects

_PACKAGE_DIRECTORY = Path(rachel.__file__).parent
_MISSING = object()
_RANDOM_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


@cache
def is_rachel_file(path: str) -> bool:
    return Path(path).is_relative_to(_PACKAGE_DIRECTORY)


@cache
def is_library_file(path: str) -> bool:
    in_standard_library = path.startswith("<frozen") or Path(path).is_relative_to(sysconfig.get_path("stdlib"))
    return in_standard_library or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _get_module_name(definition: Any) -> str:
    return definition.__name__ if isinstance(definition, ModuleType) else getattr(definition, "__module__", None) or ""


def is_library(definition: Any, game_package: str = "") -> bool:
    """Return whether a function, class or module is installed, judged by its file and not by its name.

    Rachel's code counts as the user's, and so does `game_package`, the package that defines the game.
    """
    module_name = _get_module_name(definition)
    if module_name.partition(".")[0] in ("rachel", game_package or "rachel"):
        return False
    if isinstance(definition, FunctionType):
        return is_library_file(definition.__code__.co_filename)
    module = definition if isinstance(definition, ModuleType) else sys.modules.get(module_name)
    if module is None or (
        isinstance(definition, type) and getattr(module, definition.__name__, None) is not definition
    ):
        return module_name == "builtins" or not isinstance(definition, type)
    path = getattr(module, "__file__", None)
    return is_library_file(path) if path else module_name in sys.builtin_module_names


def is_runtime_value(value: object) -> bool:
    """Return whether an attribute is passed to compiled code on each call, so that it needs no recompilation."""
    if type(value) is np.ndarray:
        return value.ndim > 0 and value.dtype.kind in "biuf" and value.dtype.isnative and value.dtype != np.float16
    return type(value) in (bool, float, np.int64, np.float64) or (type(value) is int and abs(value) < 2**63)


class _CodeSummary(NamedTuple):
    global_names: list[str]
    names: frozenset[str]
    assigned_attributes: frozenset[str]
    imports: frozenset[str]


@lru_cache(maxsize=4096)
def _summarize_code(code: CodeType) -> _CodeSummary:
    steps = [step for part in iter_code_objects(code) for step in dis.get_instructions(part)]
    global_names, assigned, imports = (
        frozenset(step.argval for step in steps if step.opname == opname)
        for opname in ("LOAD_GLOBAL", "STORE_ATTR", "IMPORT_NAME")
    )
    names = frozenset(name for part in iter_code_objects(code) for name in part.co_names)
    return _CodeSummary(sorted(global_names), names, assigned, imports)


class Dependencies:
    """Walks from `root` through the attributes in `names`, and then through all that the code found there mentions.

    With `names` None it walks every attribute of the user's classes and objects. Otherwise the numbers and arrays
    of `root` are `runtime_fields`, and only their types are hashed.
    """

    def __init__(self, root: object, names: Iterable[str] | None = None, extra_roots: Iterable[object] = ()) -> None:
        self._root, self._is_selective = root, names is not None
        self.package = _get_module_name(type(root)).partition(".")[0] if names is not None else ""
        self.names, self.assigned_attributes = {*(names or ()), "__post_init__"}, set[str]()
        self.runtime_fields: list[str] = []
        self.strings: set[str] = set()
        self.random_use: tuple[str, Location | None] | None = None  # a random source other than `chance`
        self.is_complete = True  # False if the hash misses something that compiled code depends on
        self._indices: dict[int, tuple[int, object]] = {}
        self._owners: list[tuple[Any, set[str]]] = []  # with the attributes that have been visited
        self._location: Location | None = None
        parts = [self._describe(root), *map(self._describe, extra_roots)]
        while pending := [
            (owner, name) for owner, visited in self._owners for name in self._take_new_names(owner, visited)
        ]:
            parts += [
                (self._indices[id(owner)][0], name, self._describe_attribute(owner, name)) for owner, name in pending
            ]
        self.hash = compute_hash(parts)

    def is_user_code(self, definition: object) -> bool:
        return not is_library(definition, self.package)

    def _take_new_names(self, owner: Any, visited: set[str]) -> list[str]:
        names = set(getattr(owner, "__dict__", ())) | set(dir(type(owner)) if owner is self._root else ())
        if self._is_selective or isinstance(owner, ModuleType):
            names &= self.names
        else:
            names = {
                name for name in names if not name.startswith(("__", "_abc")) or callable(getattr(owner, name, None))
            }
        names -= visited
        visited |= names
        return sorted(names)

    def _describe_attribute(self, owner: Any, name: str) -> object:
        value, self._location = inspect.getattr_static(owner, name, _MISSING), None
        if owner is self._root and self._is_selective:
            if name == "np_random":
                self.random_use = "self.np_random", None
            if isinstance(value, cached_property) and not is_rachel_file(value.func.__code__.co_filename):
                value = getattr(owner, name)
            if is_runtime_value(value):
                self.runtime_fields.append(name)
                return type(value).__name__
        return self._describe(value)

    def _describe(self, value: Any) -> object:
        if type(value) is str:
            self.strings.add(value)
        if type(value) in (type(None), bool, int, float, complex, str, bytes, range, slice, type(...)):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
            return type(value).__name__, value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, set | frozenset):
            return sorted(repr(self._describe(item)) for item in sorted(value, key=repr))
        if id(value) in self._indices:
            return "index", self._indices[id(value)][0]
        self._indices[id(value)] = len(self._indices), value  # the reference keeps the id from being reused
        if isinstance(value, list | tuple | deque | dict) and not isinstance(value, enum.Enum):
            items = [part for item in value.items() for part in item] if isinstance(value, dict) else value
            return self._describe(type(value)), getattr(value, "maxlen", None), [*map(self._describe, items)]
        if isinstance(value, CodeType):
            location = (value.co_filename, value.co_firstlineno, value.co_linetable) if self._is_selective else ()
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_freevars
            constants = [*map(self._describe, value.co_consts)]
            return value.co_code, value.co_exceptiontable, value.co_names, signature, location, constants
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> object:
        if isinstance(getattr(value, "__self__", value) if callable(value) else value, _RANDOM_GENERATORS):
            self.random_use = self.random_use or (getattr(value, "__name__", "a random generator"), self._location)
            return "random generator"
        if isinstance(value, Dispatcher):
            if is_rachel_file(value.py_func.__code__.co_filename):
                return value.__name__, hash_module_sources(value.__module__)
            self.is_complete = False  # it froze its globals when it was first compiled
            return self._describe(value.py_func)
        if isinstance(value, property | cached_property | staticmethod | classmethod | MethodType | partial):
            parts = [
                getattr(value, name, None) for name in ("fget", "func", "__func__", "__self__", "args", "keywords")
            ]
            return type(value).__name__, [*map(self._describe, parts)]
        if isinstance(value, type | FunctionType | ModuleType):
            if not self.is_user_code(value) or (
                not self._is_selective and _get_module_name(value).startswith("rachel.")
            ):
                package = sys.modules.get(_get_module_name(value).partition(".")[0])
                return (
                    _get_module_name(value),
                    getattr(value, "__qualname__", ""),
                    str(getattr(package, "__version__", "")),
                )
            if isinstance(value, FunctionType):
                return self._describe_function(value)
            self._owners.append((value, set()))
            return self._describe_class(value) if isinstance(value, type) else "module"
        if isinstance(value, enum.Enum):
            return self._describe(type(value)), self._describe(value.name)
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
            return self._describe(type(value)), [*map(self._describe, fields)]
        if value is self._root or self.is_user_code(type(value)) or hasattr(value, "__wrapped__"):
            self._owners.append((value, set()))
            self.is_complete &= hasattr(value, "__dict__")
            return self._describe(type(value)), self._describe(getattr(value, "__wrapped__", None))
        return self._describe_library_object(value)

    def _describe_library_object(self, value: Any) -> object:
        if not self._is_selective and hasattr(value, "unwrapped") and hasattr(value, "__dict__"):  # an env or a wrapper
            self._owners.append((value, set()))
            return self._describe(type(value))
        if hasattr(value, "sample") and hasattr(value, "contains"):  # a space, whose random state does not count
            return repr(value)
        try:
            return hashlib.sha256(pickle.dumps(value)).hexdigest()
        except pickle.PicklingError, TypeError, AttributeError:  # a handle or a descriptor
            return type(value).__qualname__

    def _describe_class(self, cls: type) -> object:
        parts: list[object] = [
            cls.__name__,
            cls.__bases__,
            getattr(cls, "_fields", None),
            getattr(cls, "_field_defaults", None),
        ]
        parts += [name for name, member in vars(cls).items() if name.startswith("__") and is_handwritten(member)]
        if isinstance(cls, enum.EnumType):
            members: dict[str, enum.Enum] = dict(cls.__members__)
            attributes = [{k: v for k, v in vars(member).items() if k[0] != "_"} for member in members.values()]
            parts += [list(members), [member.value for member in members.values()], attributes]
        elif dataclasses.is_dataclass(cls):
            parts += [repr(cls.__dataclass_params__)]  # type: ignore[attr-defined]
            for field in dataclasses.fields(cls):
                defaults = [each for each in (field.default, field.default_factory) if each is not dataclasses.MISSING]
                parts.append((field.name, field.init, field.compare, field.kw_only, defaults))
        if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
            try:
                parts += [_expand_annotation(hint) for hint in typing.get_type_hints(cls).values()]
            except NameError, TypeError, AttributeError:
                parts.append(None)
        return self._describe(parts)

    def _describe_function(self, function: FunctionType) -> object:
        code = function.__code__
        summary = _summarize_code(code)
        self.names |= summary.names
        self.assigned_attributes |= summary.assigned_attributes
        # Unlike a subscript of the globals, eval resolves a lazy import.
        scope = [
            (name, eval(name, function.__globals__)) for name in summary.global_names if name in function.__globals__
        ]
        cells = [_read_cell(cell) for cell in function.__closure__ or ()]
        location = code.co_filename, code.co_firstlineno
        if not is_rachel_file(code.co_filename) and (
            name := _find_random_module(summary, [*dict(scope).values(), *cells])
        ):
            self.random_use = self.random_use or (name, location)
        descriptions = []
        for part in code, function.__defaults__, function.__kwdefaults__, cells, *scope:
            self._location = location
            descriptions.append(self._describe(part))
        return descriptions, [_read_module_source(name) for name in sorted(summary.imports)]


def _read_cell(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _expand_annotation(annotation: Any) -> object:
    if isinstance(annotation, typing.TypeAliasType):
        return _expand_annotation(annotation.__value__)
    return [typing.get_origin(annotation) or annotation, *map(_expand_annotation, typing.get_args(annotation))]


def _find_random_module(summary: _CodeSummary, values: list[object]) -> str | None:
    """Return "random" or "numpy.random" if the code uses that module's global generator."""
    modules = [value for value in values if isinstance(value, ModuleType)]
    modules += [sys.modules[name] for name in summary.imports if name in sys.modules]
    modules += [np.random] if np in modules and "random" in summary.names else []
    if summary.names & {"Random", "default_rng", "RandomState"}:
        return None  # a generator seeded from the state is deterministic, and `validate_determinism` finds any other
    return next((module.__name__ for module in (random, np.random) if module in modules), None)


def _read_module_source(name: str) -> bytes:
    """Return the source of a user's module that a function imports as it runs."""
    spec = find_spec(name.partition(".")[0]) if name else None
    is_user_module = spec and spec.origin and spec.has_location and not is_library_file(spec.origin)
    return Path(spec.origin).read_bytes() if is_user_module else b""  # type: ignore[union-attr, arg-type]
