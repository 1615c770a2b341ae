"""A Python text with its syntax tree, and edits to it."""

from __future__ import annotations

import ast
import re
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

NEWLINE = re.compile(r"\r\n|\n|\r")
_STRING_OR_COMMENT = re.compile(
    r"""(?P<comment>\#[^\r\n]*)
      | (?P<long>'''|\"\"\") (?:\\.|[^\\])*? (?P=long)
      | (?P<short>['"]) (?:\\\r\n|\\.|[^\\\r\n])*? (?P=short)""",
    re.VERBOSE | re.DOTALL,
)
# All but the operators and the marks for load and store, which are shared objects.
_NODES = {
    kind
    for kind in vars(ast).values()
    if isinstance(kind, type) and issubclass(kind, ast.AST)
    if kind._fields or issubclass(kind, ast.stmt)
}
_SILENCER = re.compile(r"#\s*polyaccel:\s*ignore\b")


class Edit(NamedTuple):
    """Replace `text[start:end]` with `new`."""

    start: int
    end: int
    new: str


def apply(text: str, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> str:
    """`text[start:end]` after the edits, which lie within it and do not overlap."""
    parts = []
    for edit in sorted(edits):
        parts += [text[start : edit.start], edit.new]
        start = edit.end
    return "".join([*parts, text[start:end]])


def compose(text: str, first: Iterable[Edit], second: Iterable[Edit]) -> list[Edit]:
    """Edits of `text` that do what `first` does, and then what `second` does to that result."""
    middle = apply(text, first := sorted(first))
    # Each edit's place in the middle text, with what it added to that text's length.
    places: list[tuple[int, int, int, list[Edit]]] = [(e.start, e.end, 0, [e]) for e in second]
    shift = 0
    for start, end, new in first:
        places.append((start + shift, start + shift + len(new), len(new) - end + start, []))
        shift += places[-1][2]
    groups: list[tuple[int, int, int, list[Edit]]] = []
    for start, end, growth, edits in sorted(places):
        if groups and start <= groups[-1][1]:
            start, reach, earlier_growth, earlier = groups.pop()
            end, growth, edits = max(end, reach), growth + earlier_growth, earlier + edits
        groups.append((start, end, growth, edits))
    result, shift = [], 0
    for start, end, growth, edits in groups:
        result.append(Edit(start - shift, end - shift - growth, apply(middle, edits, start, end)))
        shift += growth
    return result


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Such as for an invalid escape in a string.
        return ast.parse(text)


def parse_expression(text: str) -> ast.expr:
    statement = parse(f"({text}\n)").body[0]
    assert isinstance(statement, ast.Expr)
    return statement.value


def comments_in(text: str, start: int = 0, end: int | None = None) -> Iterator[re.Match[str]]:
    """The comments of a stretch of code that begins outside any string."""
    found = _STRING_OR_COMMENT.finditer(text, start, len(text) if end is None else end)
    return (match for match in found if match["comment"])


def line_of(node: Any) -> int:
    """The line to report. In a chain of calls over several lines, it is that of the last name."""
    if isinstance(node, ast.Call):
        node = node.func
    return int((node.end_lineno or 0) if isinstance(node, ast.Attribute) else node.lineno)


def _parents_in(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    """Every node under the root, with its parent. This is far quicker than `ast.walk`."""
    parents, pending = {}, [tree]
    for node in pending:
        for name in node._fields:
            value = getattr(node, name)
            for child in value if type(value) is list else (value,):
                if type(child) in _NODES:
                    parents[child] = node
                    pending.append(child)
    return parents


class Source:
    """A text, and where each node of its tree lies in it."""

    def __init__(self, text: str, tree: ast.Module) -> None:
        self.text = text
        self.tree = tree
        self._starts = [0, *(match.end() for match in NEWLINE.finditer(text)), len(text)]
        self._is_ascii = text.isascii()
        self.quote = "'" if text.count("'") > text.count('"') - 3 * text.count('"""') else '"'
        self.parents = _parents_in(tree)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def statement(self, node: ast.AST) -> ast.stmt:
        """The innermost statement that is or holds the node."""
        return next(each for each in (node, *self.ancestors(node)) if isinstance(each, ast.stmt))

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """The statements among which this one stands."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def after(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self.block(statement)
        return block[block.index(statement) + 1 :]

    def line_at(self, offset: int) -> int:
        return bisect_right(self._starts, offset, hi=len(self._starts) - 1)

    def line_start(self, line: int) -> int:
        return self._starts[min(line, len(self._starts)) - 1]

    def line_end(self, line: int) -> int:
        """Where the line's own characters end."""
        return self.line_start(line) + len(self._line(line).rstrip("\r\n"))

    def newline(self, line: int) -> str:
        """The line's ending, or the one before it for a last line that has none."""
        found = NEWLINE.search(self._line(line)) or NEWLINE.search(self._line(max(line - 1, 1)))
        return found[0] if found else "\n"

    def _line(self, line: int) -> str:
        return self.text[self.line_start(line) : self.line_start(line + 1)]

    def _offset(self, line: int, column: int) -> int:
        if not self._is_ascii:  # The parser counts UTF-8 bytes.
            column = len(self._line(line).encode()[:column].decode(errors="ignore"))
        return self.line_start(line) + column

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def of(self, node: ast.AST) -> str:
        return self.text[self.start(node) : self.end(node)]

    def indent(self, statement: ast.stmt) -> str | None:
        """The statement's indentation; None if something precedes it on its line."""
        before = self.text[self.line_start(statement.lineno) : self.start(statement)]
        return None if before.strip() else before

    @cached_property
    def _silenced(self) -> list[int]:
        if not _SILENCER.search(self.text):
            return []
        comments = comments_in(self.text)
        return [self.line_at(each.start()) for each in comments if _SILENCER.search(each[0])]

    def is_silenced(self, first: int, last: int | None = None) -> bool:
        """Whether a comment silences one of these lines."""
        return any_between(self._silenced, first, last or first)


def any_between(lines: list[int], first: int, last: int) -> bool:
    """Whether sorted `lines` has one from `first` to `last`."""
    index = bisect_left(lines, first)
    return index < len(lines) and lines[index] <= last
