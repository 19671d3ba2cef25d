"""Rewriting a function's statements as assignments to names, `if` and `while`, over lowered expressions."""

import ast
import dis
from functools import cache
from types import FunctionType
from typing import Any

from rachel.rl.compiler import objects
from rachel.rl.compiler.emitter import Emitter, Value, as_int
from rachel.rl.compiler.errors import UnsupportedError
from rachel.rl.compiler.lowering import OPERATOR_NAMES, CallSiteFactory, load
from rachel.rl.compiler.operations import operators, sequences
from rachel.rl.compiler.patterns import PatternLowering, split_sequence
from rachel.rl.compiler.scopes import (
    BindingTracker,
    create_unbound,
    find_bound_names,
    find_free_names,
    get_parameter_names,
    walk_scope,
)
from rachel.rl.compiler.source import find_function_node, iter_code_objects
from rachel.rl.compiler.value_types import I64

_INSERTING_METHODS = "append", "appendleft", "add", "insert", "extend"


def lower_function(function: FunctionType, create_site: CallSiteFactory) -> FunctionType:
    """Return `function` in the form that Numba compiles. Its parameters are an arena, and then the original ones."""
    code = function.__code__
    if not (definition := vars(function).get("definition")):  # a nested function brings its own
        node = find_function_node(function)
        names = {name for part in iter_code_objects(code) for name in part.co_names} & function.__globals__.keys()
        scope = {name: eval(name, function.__globals__) for name in names} | _read_closure(function)
        body = node.body if isinstance(node, ast.FunctionDef) else [ast.Return(node.body, lineno=node.lineno)]
        definition = get_parameter_names(node.args), body, scope, node.lineno
    return _FunctionLowering(code.co_filename, create_site, *definition).build(code.co_name)


def _read_closure(function: FunctionType) -> dict[str, Any]:
    try:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return {name: cell.cell_contents for name, cell in cells}
    except ValueError:
        raise UnsupportedError(f"{function.__name__} reads a variable that has no value") from None


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


class _FunctionLowering(PatternLowering):
    def __init__(
        self,
        path: str,
        create_site: CallSiteFactory,
        parameters: list[str],
        body: list[ast.stmt],
        scope: dict[str, Any],
        line: int,
    ) -> None:
        super().__init__(scope, find_bound_names(body) | set(parameters), path, create_site)
        self.parameters, self.body, self.line = parameters, body, line
        self.nested_functions = {node.name: node for node in walk_scope(body) if isinstance(node, ast.FunctionDef)}
        self.output: list[ast.stmt] = []
        self._lift = cache(self._create_lifted_function)

    def build(self, name: str) -> FunctionType:
        first_line, body = self.line, self._lower_block(self.body)
        function = self._define(name, ["_arena_", *self.parameters], body, first_line)
        # CPython checks each read of a variable that may be unbound. Numba does not.
        steps = dis.get_instructions(function)
        if unbound := sorted({step.argval for step in steps if step.opname == "LOAD_FAST_CHECK"}):
            body = [BindingTracker(self, unbound).visit(statement) for statement in body]
            for variable in unbound:
                body[:0] = (
                    _assign(variable, self.call(create_unbound)),
                    _assign(f"{variable}_is_bound_", ast.Constant(False)),
                )
            function = self._define(name, ["_arena_", *self.parameters], body, first_line)
        return function

    def _define(
        self, name: str, parameters: list[str] | ast.arguments, body: list[ast.stmt], line: int
    ) -> FunctionType:
        if isinstance(parameters, list):
            parameters = ast.arguments(args=[ast.arg(parameter) for parameter in parameters])
        node = ast.FunctionDef(name.strip("<>"), parameters, body, lineno=line, col_offset=0)
        module = ast.fix_missing_locations(ast.Module([node]))
        each: Any
        for each in ast.walk(module):
            if hasattr(each, "lineno"):
                each.end_lineno, each.col_offset, each.end_col_offset = each.lineno, 0, 0
        namespace = self.globals | {"__name__": __name__}
        definitions: dict[str, FunctionType] = {}
        exec(compile(module, self.path, "exec"), namespace, definitions)
        return definitions[node.name]

    def load_self(self) -> ast.expr:
        return load(self.parameters[0])

    def load_local(self, name: str) -> ast.expr:
        """A nested function captures its variables where it is used, so that it sees their current values."""
        if node := self.nested_functions.get(name):
            if node.decorator_list or name in find_free_names([], node.body):
                raise self.reject(node, f"the nested function {name} is recursive or decorated; use a loop")
            return self.lift_function(node, node.args, node.body)
        return load(name)

    def lift_function(self, node: ast.AST, parameters: ast.arguments | None, body: list[ast.stmt]) -> ast.expr:
        parameter_names = get_parameter_names(parameters) if parameters else []
        if parameters and (parameters.defaults or len(parameter_names) != len(parameters.args)):
            raise self.reject(node, "a nested function compiles only with plain parameters; make it a method")
        captured = find_free_names(parameter_names, body) & self.local_names
        if parameters is None:
            shadowed = find_bound_names(body) & find_free_names([], [node.generators[0].iter])  # type: ignore[attr-defined]
            if any(isinstance(each, ast.NamedExpr) for each in ast.walk(node)):
                raise self.reject(node, ":= does not compile in a comprehension; use a for loop")
            captured |= shadowed & self.local_names
        names = sorted(captured)
        function = self._lift(node, (*names, *parameter_names), tuple(body))
        return self.call(_create_closure, *map(self.load_local, names), function=function)

    def _create_lifted_function(
        self, node: ast.AST, parameters: tuple[str, ...], body: tuple[ast.stmt, ...]
    ) -> FunctionType:
        function = self._define(getattr(node, "name", "nested"), list(parameters), [ast.Pass()], self.line)
        function.definition = list(parameters), list(body), self.scope, self.line  # type: ignore[attr-defined]
        return function

    def _emit(self, statement: ast.stmt | ast.expr) -> None:
        statement = ast.Expr(statement) if isinstance(statement, ast.expr) else statement
        statement.lineno = self.line
        self.output.append(statement)

    def _save(self, value: ast.expr) -> ast.expr:
        """Evaluate a lowered expression now."""
        self._emit(_assign(name := self.create_name(), value))
        self.local_names.add(name)
        return load(name)

    def _lower_block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        outer, self.output = self.output, []
        for statement in statements:
            self.line = getattr(statement, "lineno", self.line)
            self._lower_statement(statement)
        block, self.output = self.output, outer
        return block or [ast.Pass()]

    def _lower_statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.FunctionDef() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Break() | ast.Continue():
                self._emit(type(node)())
            case ast.Return(value):
                self._emit(ast.Return(value and self.lower(value)))
            case ast.Raise():
                self._emit(ast.Return(self.call(Emitter.fail, reason="the rules raise an exception")))
            case ast.Assert(test):
                self._lower_statement(ast.If(ast.UnaryOp(ast.Not(), test), [ast.Raise()], []))
            case ast.Expr(ast.Call(ast.Attribute(receiver, name), [*others, item], [])) if name in _INSERTING_METHODS:
                self._lower_insertion(node.value, receiver, name, others, item)
            case ast.Expr(value):
                self._emit(self.lower(value))
            case ast.Assign(targets, value):
                result = self._save(self.lower(value))
                for target in targets:
                    self._bind(target, result)
            case ast.AnnAssign(target, value=ast.expr() as value):
                self._bind(target, self._save(self.lower(value)))
            case ast.AugAssign(target, operator, value):
                target, name = self._freeze(target), OPERATOR_NAMES[type(operator)]
                operands = self.lower(target), self.lower(value)
                self._bind(
                    target, self._save(self.call(operators.apply_operator, *operands, name=name, is_in_place=True))
                )
            case ast.Delete([ast.Subscript(container, key)]):
                self._emit(self.call(_delete_item, self.lower(container), self.lower(key)))
            case ast.If(test, body, otherwise):
                self._emit(ast.If(self.lower_test(test), self._lower_block(body), self._lower_block(otherwise)))
            case ast.While(test, body, otherwise):
                is_endless = self.resolve_constant(test) is True
                condition = ast.Constant(True) if is_endless else self.lower_test(test)
                self._emit(ast.While(condition, self._lower_block(body), self._lower_block(otherwise)))
            case ast.For():
                self._lower_loop(node)
            case ast.Match(subject, cases):
                self._lower_cases(self._save(self.lower(subject)), cases)
            case _:
                raise self.reject(node)

    def _lower_loop(self, node: ast.For) -> None:
        sequence = self._save(self.call(sequences.iterate, self.lower_iterable(node.iter)))
        index = self._save(ast.Constant(0))
        outer, self.output = self.output, []
        item = self._save(self.call(sequences.get_element, sequence, index))
        self._emit(_assign(index.id, self.call(_increment, index)))  # type: ignore[attr-defined]
        self._bind(node.target, item)
        header, self.output = self.output, outer
        test = self.call(operators.test_truth, self.call(_has_element, sequence, index))
        self._emit(ast.While(test, header + self._lower_block(node.body), self._lower_block(node.orelse)))

    def _freeze(self, target: ast.expr) -> ast.expr:
        """Evaluate the owner and the keys of a target once, in order. Keep a chain of subscripts of a local name."""
        match target:
            case ast.Subscript(container, key):
                container = self._freeze(container) if self._get_root(container) else self._save(self.lower(container))
                is_constant = self.get_constant_key(key) is not None
                return ast.Subscript(container, key if is_constant else self._save(self.lower(key)))
            case ast.Attribute(owner, name):
                return ast.Attribute(self._save(self.lower(owner)), name)
        return target

    def _get_root(self, node: ast.expr) -> str | None:
        while isinstance(node, ast.Subscript):
            node = node.value
        return node.id if isinstance(node, ast.Name) and node.id in self.local_names else None

    def _widen(self, target: ast.expr, value: ast.expr) -> None:
        """Let a local list or dict take the type of a value that is about to be stored in it, at any depth."""
        root, keys = self._get_root(target), list[ast.expr]()
        while isinstance(target, ast.Subscript):
            keys.insert(0, self.lower(target.slice))
            target = target.value
        if root and not root.startswith("_temporary_"):
            self._emit(_assign(root, self.call(sequences.widen_container, load(root), value, *keys)))

    def _lower_insertion(
        self, call: ast.expr, receiver: ast.expr, name: str, others: list[ast.expr], item: ast.expr
    ) -> None:
        if not self._get_root(receiver):
            return self._emit(self.lower(call))
        receiver, others = self._freeze(receiver), [self._save(self.lower(other)) for other in others]
        if name == "extend":
            item = self._save(self.call_builtin(list, self._lower_argument(item, True)))
        else:
            item = self._save(self.lower(item))
        self._widen(
            ast.Subscript(receiver, ast.Constant(0)), self.call(_create_example, item) if name == "extend" else item
        )
        return self._emit(self.call(objects.call_method, self.lower(receiver), *others, item, name_=name))

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        """Assign `value`, which is a name."""
        match target:
            case ast.Name(name):
                if name in self.nested_functions:
                    raise self.reject(target, f"{name} is both a function and a variable; rename one")
                self._emit(_assign(name, value))
            case ast.Attribute(owner, name):
                self._emit(self.call(objects.set_attribute, self.lower(owner), value, name=name))
            case ast.Subscript():
                target = self._freeze(target)
                assert isinstance(target, ast.Subscript)
                self._widen(target, value)
                operands = self.lower(target.value), self.lower(target.slice), value
                self._emit(self.call(sequences.set_item, *operands, constant_key=self.get_constant_key(target.slice)))
            case ast.Tuple(targets) | ast.List(targets):
                is_starred = [isinstance(each, ast.Starred) for each in targets]
                if any(is_starred):
                    value = self._save(self.call_builtin(list, value))
                else:
                    value = self._save(self.call(sequences.unpack_sequence, value, count=len(targets)))
                if any(is_starred):
                    self._lower_statement(ast.Assert(self.compare_length(value, is_starred)))
                items = [self._save(self.lower(item)) for item in split_sequence(value, is_starred)]
                for each, item in zip(targets, items, strict=True):
                    self._bind(each.value if isinstance(each, ast.Starred) else each, item)

    def _lower_cases(self, subject: ast.expr, cases: list[ast.match_case]) -> None:
        chain: list[ast.stmt] = []
        for case in reversed(cases):
            test = self.convert_pattern(subject, case.pattern)
            is_irrefutable = isinstance(case.pattern, ast.MatchAs) and not case.pattern.pattern and not case.guard
            if is_irrefutable:
                chain = [ast.Expr(test), *case.body]
            else:
                test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
                chain = [ast.If(test, case.body, chain, lineno=case.pattern.lineno)]
        self.output += self._lower_block(chain)


def _create_closure(emitter: Emitter, *captured: Value, function: FunctionType) -> Value:
    return emitter.create_struct(function, **{f"f{index}": value for index, value in enumerate(captured)})


def _create_example(emitter: Emitter, items: Value) -> Value:
    """Return an uninitialized value of a list's item type."""
    return emitter.create_zero(items.type.item)


def _increment(emitter: Emitter, index: Value) -> Value:
    return as_int(emitter.builder.add(index.ir, I64(1), flags=["nsw"]))


def _has_element(emitter: Emitter, sequence: Value, index: Value) -> Value:
    return operators.compare_values(emitter, index, sequences.get_length(emitter, sequence), "<")


def _delete_item(emitter: Emitter, items: Value, key: Value) -> Value:
    if sequences.get_record_class(key) is not slice:
        return objects.call_method(emitter, items, key, name_="pop")
    return emitter.call(
        "delete_items", items, sequences.resolve_slice(emitter, key, sequences.get_length(emitter, items))
    )
