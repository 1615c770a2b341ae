"""Changes that must keep a piece of code's layout and comments. LibCST makes them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import libcst as cst


def argument_list(old: str, arguments: Sequence[str]) -> str:
    """The parenthesised `arguments`, with the line breaks and comments of the `old` list."""
    plain = f"({', '.join(arguments)})"
    if not arguments or len(old.splitlines()) == 1:
        return plain
    module = cst.parse_module(f"f{old}")
    before = _call_in(module)
    if not before.args:
        return plain
    new = _call_in(cst.parse_module(f"f{plain}", module.config_for_parsing)).args
    *inner, last = before.args
    # New arguments stand first, so the old commas, which carry the comments, go to the last ones.
    extra = cst.Comma(whitespace_after=_without_comments(before.whitespace_before_args))
    commas = [*[extra] * len(new), *(each.comma for each in inner), last.comma][-len(new) :]
    laid = [each.with_changes(comma=comma) for each, comma in zip(new, commas, strict=True)]
    laid[-1] = laid[-1].with_changes(whitespace_after_arg=last.whitespace_after_arg)
    return module.code_for_node(before.with_changes(args=laid)).removeprefix("f")


def _call_in(module: cst.Module) -> cst.Call:
    line = cst.ensure_type(module.body[0], cst.SimpleStatementLine)
    return cst.ensure_type(cst.ensure_type(line.body[0], cst.Expr).value, cst.Call)


def _without_comments(
    space: cst.BaseParenthesizableWhitespace,
) -> cst.BaseParenthesizableWhitespace:
    if not isinstance(space, cst.ParenthesizedWhitespace):
        return cst.SimpleWhitespace(" ")
    return space.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())


def reindent(block: str, indent: str, newline: str) -> str:
    """An indented block at another indentation. The insides of its strings do not move."""
    if len(block.splitlines()) == 1:
        return indent + block.lstrip()
    header = f"if 1:{newline}"
    module = cst.parse_module(header + block + newline)
    wrapper = cst.ensure_type(module.body[0], cst.If)
    body = wrapper.body.with_changes(indent=indent) if indent else None
    statements = [wrapper.with_changes(body=body)] if body else wrapper.body.body
    code = module.with_changes(body=statements, has_trailing_newline=True).code
    return code.removeprefix(header if indent else "").removesuffix(newline)


def without_aliases(statement: str, positions: Collection[int]) -> str:
    """An import statement without the names at these positions. At least one must stay."""
    module = cst.parse_module(statement)
    node = cst.ensure_type(module.body[0], cst.SimpleStatementLine).body[0]
    assert isinstance(node, cst.Import | cst.ImportFrom) and isinstance(node.names, Sequence)
    kept = [alias for index, alias in enumerate(node.names) if index not in positions]
    kept[-1] = kept[-1].with_changes(comma=node.names[-1].comma)
    return module.code_for_node(node.with_changes(names=kept))
