"""Rewriting the patterns of `match` as conditions."""

import ast

from rachel.rl.compiler.lowering import ExpressionLowering, load
from rachel.rl.compiler.operations import operators


class PatternLowering(ExpressionLowering):
    def _refer(self, value: object) -> ast.expr:
        """Return an unlowered expression for a Python object."""
        self.scope = self.scope | {(name := self.create_name()): value}
        return load(name)

    def compare_length(self, sequence: ast.expr, is_starred: list[bool]) -> ast.expr:
        symbol = ast.GtE() if any(is_starred) else ast.Eq()
        return ast.Compare(
            ast.Call(self._refer(len), [sequence], []), [symbol], [ast.Constant(is_starred.count(False))]
        )

    def convert_pattern(self, subject: ast.expr, pattern: ast.pattern) -> ast.expr:
        """Return an unlowered condition that also binds the pattern's names."""
        tests: list[ast.expr] = [ast.Constant(True)]
        match pattern:
            case ast.MatchValue(value):
                return ast.Compare(subject, [ast.Eq()], [value])
            case ast.MatchSingleton(value):
                return ast.Compare(subject, [ast.Is()], [ast.Constant(value)])
            case ast.MatchOr(alternatives):
                return ast.BoolOp(ast.Or(), [self.convert_pattern(subject, each) for each in alternatives])
            case ast.MatchAs(_, name) | ast.MatchStar(name):
                if inner := getattr(pattern, "pattern", None):
                    tests.append(self.convert_pattern(subject, inner))
                if name:
                    value = (
                        ast.Call(self._refer(list), [subject], []) if isinstance(pattern, ast.MatchStar) else subject
                    )
                    tests.append(ast.Tuple([ast.NamedExpr(ast.Name(name, ast.Store()), value)]))
            case ast.MatchSequence(patterns):
                is_starred = [isinstance(each, ast.MatchStar) for each in patterns]
                tests += (
                    ast.Call(self._refer(operators.is_sequence), [subject], []),
                    self.compare_length(subject, is_starred),
                )
                tests += map(self.convert_pattern, split_sequence(subject, is_starred), patterns, strict=True)
            case ast.MatchClass(cls, patterns, names, keyword_patterns):
                names = [*getattr(self.resolve_constant(cls), "__match_args__", ())[: len(patterns)], *names]
                if len(names) != len(patterns) + len(keyword_patterns):
                    raise self.reject(
                        pattern, "this class pattern does not compile; match a dataclass or a named tuple"
                    )
                tests.append(ast.Call(self._refer(isinstance), [subject, cls], []))
                fields = [ast.Attribute(subject, name) for name in names]
                tests += map(self.convert_pattern, fields, [*patterns, *keyword_patterns], strict=True)
            case _:
                raise self.reject(pattern, "a mapping pattern does not compile; use if")
        return ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0]


def split_sequence(sequence: ast.expr, is_starred: list[bool]) -> list[ast.expr]:
    count, star = len(is_starred), is_starred.index(True) if any(is_starred) else len(is_starred)
    keys: list[ast.expr] = [ast.Constant(index if index < star else index - count) for index in range(count)]
    if star < count:
        keys[star] = ast.Slice(ast.Constant(star), ast.Constant(star + 1 - count or None))
    return [ast.Subscript(sequence, key) for key in keys]
