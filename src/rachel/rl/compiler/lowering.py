"""Rewriting a function's expressions as calls of operations, so that Numba sees no Python operator or container.

`statements.py` extends this class with statements. Each operation is a global of the rewritten function.
"""

import ast
import builtins
import enum
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import chain, combinations, pairwise, product
from types import ModuleType
from typing import Any

import numpy as np

from rachel.rl.compiler import objects
from rachel.rl.compiler.emitter import Emitter, Operation, Value
from rachel.rl.compiler.errors import Location, UnsupportedError
from rachel.rl.compiler.operations import operators, sequences
from rachel.rl.compiler.operations.constants import create_constant
from rachel.rl.compiler.prelude.builtins import transpose_rows

type CallSiteFactory = Callable[[Operation, dict[str, Any], Sequence[str], Location], object]

UNKNOWN = object()
OPERATOR_NAMES: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.MatMult: "matmul"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_ITERATORS = enumerate, zip, reversed, map, filter, chain, combinations, pairwise, product
_CONSUMERS = sum, min, max, any, all, list, tuple, set, frozenset, dict, sorted, deque, Counter
_ADVICE = {
    ast.JoinedStr: "an f-string does not compile; build text in show(), not in the rules",
    ast.Try: "try does not compile; test the condition with if",
    ast.Import: "an import inside a function does not compile; move it to the top of the file",
    ast.ImportFrom: "an import inside a function does not compile; move it to the top of the file",
    ast.Yield: "a generator function does not compile; return a list",
    ast.Global: "global does not compile; keep whatever changes in the state",
    ast.Nonlocal: "nonlocal does not compile; return the new value",
    ast.Lambda: "a lambda compiles only as an argument; use def",
    ast.GeneratorExp: "a stored generator does not compile; use a list comprehension",
}


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


class ExpressionLowering:
    def __init__(self, scope: dict[str, Any], local_names: set[str], path: str, create_site: CallSiteFactory) -> None:
        """`scope` has the values of the function's global and free variables."""
        self.scope, self.local_names, self.path, self.create_site = scope, local_names, path, create_site
        self.globals: dict[str, object] = {}
        self.line = 0
        self._name_count = 0

    def lift_function(self, node: ast.AST, parameters: ast.arguments | None, body: list[ast.stmt]) -> ast.expr:
        """Return a closure: a separate function, with the local variables that `body` reads."""
        raise NotImplementedError

    def create_name(self) -> str:
        self._name_count += 1
        return f"_temporary_{self._name_count}_"

    def reject(self, node: ast.AST, reason: str = "") -> UnsupportedError:
        default = f"{type(node).__name__} does not compile; use assignments, if, for and while"
        return UnsupportedError(reason or _ADVICE.get(type(node), default), (self.path, self.line))

    def call(
        self, operation: Operation, *arguments: ast.expr, keywords_: Sequence[str] = (), **constants: Any
    ) -> ast.expr:
        """The last arguments are passed by the names in `keywords_`."""
        name = self.create_name()
        self.globals[name] = self.create_site(operation, constants, keywords_, (self.path, self.line))
        return ast.Call(load(name), list(arguments), [])

    def create_constant(self, value: object) -> ast.expr:
        if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
            return ast.Constant(value)  # type: ignore[arg-type]
        return self.call(create_constant, value=value)

    def resolve_constant(self, node: ast.expr | None) -> Any:
        """Return the value of a literal, a global, or an attribute of a module or an enum. Otherwise UNKNOWN."""
        match node:
            case None | ast.Constant():
                return node and node.value
            case ast.Name(name) if name not in self.local_names:
                return self.scope[name] if name in self.scope else getattr(builtins, name, UNKNOWN)
            case ast.Attribute(owner, name) if isinstance(
                base := self.resolve_constant(owner), ModuleType | enum.EnumType
            ):
                return getattr(base, name, UNKNOWN)
            case ast.UnaryOp(ast.USub(), operand) if type(number := self.resolve_constant(operand)) in (int, float):
                return -number
            case ast.Slice():
                bounds = [self.resolve_constant(bound) for bound in (node.lower, node.upper, node.step)]
                return slice(*bounds) if all(bound is None or isinstance(bound, int) for bound in bounds) else UNKNOWN
        return UNKNOWN

    def get_constant_key(self, node: ast.expr) -> object:
        key = self.resolve_constant(node)
        return key if isinstance(key, int | str | slice) else None

    def lower_test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            return ast.BoolOp(node.op, [self.lower_test(value) for value in node.values])
        return self.call(operators.test_truth, self.lower(node))

    def lower_iterable(self, node: ast.expr) -> ast.expr:
        """Lower a value that is iterated over once, at once. Only there do iterators and constant strings compile."""
        if isinstance(text := self.resolve_constant(node), str):
            return self.create_constant(list(text))
        return self._lower_call(node) if isinstance(node, ast.Call) else self.lower(node)

    def lower(self, node: ast.expr) -> ast.expr:
        self.line = getattr(node, "lineno", self.line)
        if not isinstance(node, ast.Slice) and (value := self.resolve_constant(node)) is not UNKNOWN:
            return self.create_constant(value)
        match node:
            case ast.Name(name):
                if name not in self.local_names:
                    raise self.reject(node, f"the name {name!r} is not defined")
                return self.load_local(name)
            case ast.NamedExpr(target, value):
                return ast.NamedExpr(ast.Name(target.id, ast.Store()), self.lower(value))
            case ast.Attribute(owner, name):
                return self.call(objects.get_attribute, self.lower(owner), name=name)
            case ast.Subscript(container, key):
                is_text = isinstance(self.resolve_constant(container), str) and not isinstance(key, ast.Slice)
                operands = self.lower_iterable(container) if is_text else self.lower(container), self.lower(key)
                return self.call(sequences.get_item, *operands, constant_key=self.get_constant_key(key))
            case ast.Slice():
                bounds = [self.lower(bound or ast.Constant(None)) for bound in (node.lower, node.upper, node.step)]
                return self.call(_create_slice, *bounds)
            case ast.BinOp(left, operator, right):
                is_reciprocal = isinstance(operator, ast.Pow) and isinstance(getattr(right, "op", None), ast.USub)
                name = "float_pow" if is_reciprocal else OPERATOR_NAMES[type(operator)]
                return self.call(operators.apply_operator, self.lower(left), self.lower(right), name=name)
            case ast.UnaryOp(ast.Not(), operand):
                return self.call(operators.negate, self.lower_test(operand))
            case ast.UnaryOp(operator, operand):
                return self.call(
                    operators.apply_unary_operator, self.lower(operand), name=OPERATOR_NAMES[type(operator)]
                )
            case ast.BoolOp(operator, [first, *others]):
                rest = others[0] if len(others) == 1 else ast.BoolOp(operator, others)
                return self._short_circuit(operator, self.lower(first), self.lower(rest))
            case ast.Compare():
                return self._lower_comparison(self.lower(node.left), node.ops, node.comparators)
            case ast.IfExp(test, if_true, if_false):
                return ast.IfExp(self.lower_test(test), self.lower(if_true), self.lower(if_false))
            case ast.Call(function) if any(self.resolve_constant(function) is each for each in _ITERATORS):
                raise self.reject(node, "a stored iterator does not compile; wrap it in list()")
            case ast.Call():
                return self._lower_call(node)
        return self._lower_display(node)

    def load_local(self, name: str) -> ast.expr:
        return load(name)

    def _short_circuit(self, operator: ast.boolop, first: ast.expr, rest: ast.expr) -> ast.expr:
        name = self.create_name()
        test = self.call(operators.test_truth, ast.NamedExpr(ast.Name(name, ast.Store()), first))
        if isinstance(operator, ast.Or):
            return ast.IfExp(test, self.call(Emitter.unwrap, load(name)), rest)
        return ast.IfExp(test, rest, self.call(operators.narrow_false_value, load(name)))

    def _lower_comparison(self, left: ast.expr, symbols: list[ast.cmpop], operands: list[ast.expr]) -> ast.expr:
        name, symbol, right = self.create_name(), symbols[0], self.lower(operands[0])
        if len(symbols) > 1:
            right = ast.NamedExpr(ast.Name(name, ast.Store()), right)
        if type(symbol) in _COMPARISONS:
            result = self.call(operators.compare_values, left, right, symbol=_COMPARISONS[type(symbol)])
        else:
            is_identity = isinstance(symbol, ast.Is | ast.IsNot)
            result = self.call(operators.test_identity if is_identity else operators.test_membership, left, right)
            result = self.call(operators.negate, result) if isinstance(symbol, ast.IsNot | ast.NotIn) else result
        if len(symbols) == 1:
            return result
        return self._short_circuit(ast.And(), result, self._lower_comparison(load(name), symbols[1:], operands[1:]))

    def _lower_display(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Tuple(items) | ast.List(items) if not any(isinstance(item, ast.Starred) for item in items):
                create = Emitter.create_tuple if isinstance(node, ast.Tuple) else sequences.create_list
                return self.call(create, *map(self.lower, items))
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                parts = [
                    self.call_builtin(list, self._lower_argument(item.value, True))
                    if isinstance(item, ast.Starred)
                    else self.call(sequences.create_list, self.lower(item))
                    for item in items
                ]
                result = parts[0]
                for part in parts[1:]:
                    result = self.call(operators.apply_operator, result, part, name="add")
                return self.call_builtin({ast.Tuple: tuple, ast.Set: set}.get(type(node), list), result)
            case ast.Dict(keys, values) if None not in keys:
                names = tuple(self.resolve_constant(key) for key in keys)
                if names and all(type(name) is str for name in names) and len(set(names)) == len(names):
                    return self.call(objects.create_dict, *map(self.lower, values), keys=names)
                pairs = zip(keys, values, strict=True)
                return self.call(objects.create_dict, *(self.lower(item) for pair in pairs for item in pair))  # type: ignore[arg-type]
            case ast.ListComp(item, loops):
                return self._lower_comprehension(node, loops, item)
            case ast.SetComp(item, loops):
                return self.call_builtin(set, self._lower_comprehension(node, loops, item))
            case ast.DictComp(key, value, loops):
                return self.call_builtin(
                    dict, self._lower_comprehension(node, loops, ast.Tuple([key, value], ast.Load()))
                )
        raise self.reject(node)

    def call_builtin(self, function: object, *arguments: ast.expr) -> ast.expr:
        return self.call(objects.call_value, self.create_constant(function), *arguments)

    def _lower_comprehension(self, node: ast.expr, loops: list[ast.comprehension], item: ast.expr) -> ast.expr:
        name = "_comprehension_"
        append = ast.Expr(ast.Call(ast.Attribute(load(name), "append", ast.Load()), [item], []))
        initialize = ast.Assign([ast.Name(name, ast.Store())], ast.List([], ast.Load()))
        return self._run_loops(node, [initialize, _nest_loops(loops, append), ast.Return(load(name))])

    def _run_loops(self, node: ast.expr, body: list[ast.stmt]) -> ast.expr:
        return self.call(objects.call_value, self.lift_function(node, None, body))

    def _lower_search(self, function: Any, generator: ast.GeneratorExp, defaults: list[ast.expr]) -> ast.expr:
        """Lower `any`, `all` or `next` of a generator expression, which stop at the first match."""
        result: ast.stmt = ast.Return(generator.elt)
        otherwise: ast.stmt = ast.Return(defaults[0]) if defaults else ast.Raise()
        if function is not next:
            test = generator.elt if function is any else ast.UnaryOp(ast.Not(), generator.elt)
            result = ast.If(test, [ast.Return(ast.Constant(function is any))], [])
            otherwise = ast.Return(ast.Constant(function is all))
        return self._run_loops(generator, [_nest_loops(generator.generators, result), otherwise])

    def _lower_call(self, node: ast.Call) -> ast.expr:
        function = self.resolve_constant(node.func)
        match node.args:
            case [ast.GeneratorExp() as generator, *defaults] if any(function is each for each in (any, all, next)):
                return self._lower_search(function, generator, defaults)
            case [ast.Starred(rows)] if function is zip:
                return self.call_builtin(transpose_rows, self.lower(rows))
        if any(keyword.arg is None for keyword in node.keywords):
            raise self.reject(node, "a ** argument does not compile; pass the values one by one")
        consumes = getattr(node.func, "attr", "") == "extend" or any(
            function is each for each in _CONSUMERS + _ITERATORS
        )
        arguments = [
            self._lower_argument(argument, consumes and (len(node.args) == 1 or function not in (min, max)))
            for argument in node.args
        ]
        arguments += [self._lower_argument(keyword.value, False, keyword.arg) for keyword in node.keywords]
        keywords = [str(keyword.arg) for keyword in node.keywords]
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super"), []), name) if "__class__" in self.scope:
                base = self.create_constant(self.scope["__class__"])
                return self.call(objects.call_super, base, self.load_self(), *arguments, keywords_=keywords, name_=name)
            case ast.Attribute(receiver, name) if function is UNKNOWN:
                return self.call(objects.call_method, self.lower(receiver), *arguments, keywords_=keywords, name_=name)
        return self.call(objects.call_value, self.lower(node.func), *arguments, keywords_=keywords)

    def load_self(self) -> ast.expr:
        raise NotImplementedError

    def _lower_argument(self, node: ast.expr, is_consumed: bool, keyword: str | None = None) -> ast.expr:
        if isinstance(node, ast.Starred):
            return self.call(sequences.mark_starred, self.lower(node.value))
        if isinstance(node, ast.Lambda):
            return self.lift_function(node, node.args, [ast.Return(node.body)])
        if keyword == "dtype" and isinstance(name := self.resolve_constant(node), str):
            return self.create_constant(np.dtype(name).type)
        if is_consumed and isinstance(node, ast.GeneratorExp):
            return self._lower_comprehension(node, node.generators, node.elt)
        return self.lower_iterable(node) if is_consumed else self.lower(node)


def _nest_loops(loops: list[ast.comprehension], statement: ast.stmt) -> ast.stmt:
    for loop in reversed(loops):
        for condition in reversed(loop.ifs):
            statement = ast.If(condition, [statement], [])
        statement = ast.For(loop.target, loop.iter, [statement], [])
    return statement


def _create_slice(emitter: Emitter, start: Value, stop: Value, step: Value) -> Value:
    return emitter.create_struct(slice, start=start, stop=stop, step=step)
