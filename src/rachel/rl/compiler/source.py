"""Finding a function's syntax tree, and verifying that it is the code that runs."""

import ast
import dis
import enum
import inspect
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType

from rachel.rl.compiler.errors import SourceError

type FunctionNode = ast.FunctionDef | ast.Lambda


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def is_handwritten(method: object) -> bool:
    """Return False for a method that `dataclass`, `NamedTuple` or `Enum` supplies."""
    code = getattr(getattr(method, "__func__", method), "__code__", None)
    if code is None or code.co_filename == enum.__file__:
        return False
    return code.co_filename != "<string>" or not code.co_qualname.startswith(("__create_fn__", "<lambda>"))


def find_function_node(function: FunctionType) -> FunctionNode:
    code = function.__code__
    location = code.co_filename, code.co_firstlineno
    try:
        tree, compiled = _parse("".join(inspect.findsource(function)[0]))
    except OSError, SyntaxError:
        raise SourceError(f"the source code of {code.co_name} is not available; save it in a file", location) from None
    candidates = [each for each in compiled if (each.co_name, each.co_firstlineno) == (code.co_name, location[1])]
    if _describe_code(code) not in map(_describe_code, candidates):
        raise SourceError(f"the file was edited after {code.co_name} was loaded; load it again", location)
    if code.co_name != "<lambda>":
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
        return next(
            node
            for node in functions
            if (node.decorator_list[0] if node.decorator_list else node).lineno == location[1]
        )
    spans = [(line, column) for line, _, column, end in code.co_positions() if end]
    lambdas = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda) and node.lineno == location[1]]
    return [node for node in lambdas if all(_contains(node.body, span) for span in spans)][-1]


def _contains(node: ast.expr, position: tuple[int | None, int | None]) -> bool:
    return (node.lineno, node.col_offset) <= position <= (node.end_lineno, node.end_col_offset)


@lru_cache(maxsize=32)
def _parse(source: str) -> tuple[ast.Module, list[CodeType]]:
    with warnings.catch_warnings(action="ignore"):  # importing the file has already shown them
        tree = ast.parse(source)
        return tree, list(
            iter_code_objects(compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True))
        )


def _describe_code(code: CodeType) -> list[object]:
    """Omit what differs when a notebook compiles one statement at a time: NULL pushes, and so jump offsets."""
    return [
        (step.opname, None if step.jump_target is not None else _describe_argument(step.argval))
        for step in dis.get_instructions(code)
        if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")
    ]


def _describe_argument(argument: object) -> object:
    if isinstance(argument, CodeType):
        return _describe_code(argument)
    return argument if isinstance(argument, frozenset) else repr(argument)
