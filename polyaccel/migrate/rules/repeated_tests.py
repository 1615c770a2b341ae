"""One of vega's tests, asked again where the same test has just answered it."""

from __future__ import annotations

import ast

from polyaccel.migrate.rewriter import Rewriter, rule
from polyaccel.migrate.rules.predicates import read_test


def _premises(node: ast.AST, file: Rewriter) -> list[tuple[ast.expr, bool]]:
    """The tests that have run whenever the node does, each with its answer."""
    found: list[tuple[ast.expr, bool]] = []
    for parent in file.source.ancestors(node):
        if isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            break
        if isinstance(parent, ast.If) and node is not parent.test:
            found.append((parent.test, node in parent.body))
        elif isinstance(parent, ast.IfExp) and node is not parent.test:
            found.append((parent.test, node is parent.body))
        elif isinstance(parent, ast.BoolOp) and isinstance(node, ast.expr):
            earlier = parent.values[: parent.values.index(node)]
            found += [(value, isinstance(parent.op, ast.And)) for value in earlier]
        node = parent
    return found


def _known_answer(node: ast.AST, file: Rewriter) -> bool | None:
    test = read_test(node, file)
    if test is None or not test.is_vega:
        return None
    for premise, holds in _premises(node, file):
        if (known := read_test(premise, file)) and known.is_vega and known.kinds == test.kinds:
            possible = (known if holds else known.negated()).true_on
            if possible <= test.true_on or possible.isdisjoint(test.true_on):
                return possible <= test.true_on
    return None


@rule("repeated-test", ast.Call, ast.BoolOp, ast.IfExp)
def fold(node: ast.expr, file: Rewriter) -> str | None:
    if isinstance(node, ast.IfExp):
        answer = _known_answer(node.test, file)
        return None if answer is None else file.text(node.body if answer else node.orelse)
    if isinstance(node, ast.BoolOp):
        first, *rest = node.values
        is_idle = _known_answer(first, file) is isinstance(node.op, ast.And)
        return file.text(rest[0]) if is_idle and len(rest) == 1 else None
    answer = _known_answer(node, file)
    return None if answer is None else str(answer)
