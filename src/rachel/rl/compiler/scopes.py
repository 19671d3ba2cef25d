"""Which names a function binds and reads, and checks for those that may be unbound."""

import ast
from collections.abc import Iterator
from typing import Any

from rachel.rl.compiler.emitter import Emitter, Value
from rachel.rl.compiler.lowering import ExpressionLowering, load
from rachel.rl.compiler.value_types import NEVER

_SCOPES = ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def get_parameter_names(parameters: ast.arguments) -> list[str]:
    named = [*parameters.posonlyargs, *parameters.args, parameters.vararg, *parameters.kwonlyargs, parameters.kwarg]
    return [parameter.arg for parameter in named if parameter]


def walk_scope(nodes: list[Any]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from walk_scope(list(ast.iter_child_nodes(node)))


def find_bound_names(body: list[ast.stmt]) -> set[str]:
    names = set()
    for node in walk_scope(body):
        match node:
            case (
                ast.Name(name, ast.Store())
                | ast.FunctionDef(name)
                | ast.MatchAs(_, str(name))
                | ast.MatchStar(str(name))
            ):
                names.add(name)
    return names


def find_free_names(parameters: list[str], body: list[Any]) -> set[str]:
    names = {node.id for node in walk_scope(body) if isinstance(node, ast.Name)}
    for node in walk_scope(body):
        if isinstance(node, _SCOPES):
            inner_parameters = get_parameter_names(node.args) if isinstance(node, ast.FunctionDef | ast.Lambda) else []
            names |= find_free_names(inner_parameters, list(ast.iter_child_nodes(node)))
    return names - find_bound_names(body) - set(parameters)


class BindingTracker(ast.NodeTransformer):
    """Gives each variable that may be unbound a flag, which assignments set and reads check."""

    def __init__(self, lowering: ExpressionLowering, names: list[str]) -> None:
        self.lowering, self.names = lowering, names

    def _set_flag(self, name: str, value: ast.expr) -> ast.expr:
        flag = ast.NamedExpr(ast.Name(f"{name}_is_bound_", ast.Store()), ast.Constant(True))
        return self.lowering.call(_require_bound, self.visit(value), flag) if name in self.names else self.visit(value)

    def visit_Assign(self, node: Any) -> ast.AST:
        node.value = self._set_flag(node.targets[0].id, node.value)
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        return ast.NamedExpr(node.target, self._set_flag(node.target.id, node.value))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_tracked = node.id in self.names
        return self.lowering.call(_require_bound, node, load(f"{node.id}_is_bound_")) if is_tracked else node


def create_unbound(emitter: Emitter) -> Value:
    return emitter.create_zero(NEVER)


def _require_bound(emitter: Emitter, value: Value, is_bound: Value) -> Value:
    emitter.require(is_bound.ir, "a variable is read before it is assigned")
    return value
