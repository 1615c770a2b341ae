"""A unified diff, made from the edits. Searching for them again would take quadratic time."""

from __future__ import annotations

import difflib
import itertools
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

from polyaccel.migrate.source import Edit, apply

_LINE = re.compile(r"[^\n]*\n|[^\n]+")  # To git, only a line feed ends a line.


class _KnownChanges(difflib.SequenceMatcher[str]):
    """Compares only the lines that the edits touch. `old` and `new` are all the lines."""

    def __init__(self, text: str, edits: Sequence[Edit]) -> None:
        super().__init__()
        self.old: list[str] = _LINE.findall(text)
        self.new: list[str] = []
        self._codes: list[Any] = []
        starts = [0, *itertools.accumulate(map(len, self.old))]
        spans: list[tuple[int, int, list[Edit]]] = []
        for edit in sorted(edits):
            first, last = (min(bisect_right(starts, at), len(self.old)) for at in edit[:2])
            if spans and first - 1 <= spans[-1][1]:
                spans[-1][2].append(edit)
                spans[-1] = (spans[-1][0], last, spans[-1][2])
            else:
                spans.append((first - 1, last, [edit]))
        done = 0
        for first, last, own in spans:
            self._add("equal", done, first, self.old[done:first])
            new = _LINE.findall(apply(text, own, starts[first], starts[last]))
            matcher = difflib.SequenceMatcher(None, self.old[first:last], new)
            whole = [("replace", 0, last - first, 0, len(new))]
            for tag, a, b, c, d in matcher.get_opcodes() if len(new) < 500 else whole:
                self._add(tag, first + a, first + b, new[c:d])
            done = last
        self._add("equal", done, len(self.old), self.old[done:])

    def _add(self, tag: str, first: int, last: int, lines: list[str]) -> None:
        start = len(self.new)
        self.new += lines
        if self._codes and self._codes[-1][0] == tag == "equal":
            _, first, _, start, _ = self._codes.pop()
        if last > first or lines:
            self._codes.append((tag, first, last, start, len(self.new)))

    def get_opcodes(self) -> list[Any]:
        return self._codes


def _hunks(changes: _KnownChanges) -> Iterator[str]:
    for group in changes.get_grouped_opcodes():
        (_, a, _, c, _), (_, _, b, _, d) = group[0], group[-1]
        yield f"@@ -{a + (b > a)},{b - a} +{c + (d > c)},{d - c} @@\n"
        for tag, a, b, c, d in group:
            lines = [(" " if tag == "equal" else "-") + line for line in changes.old[a:b]]
            lines += [f"+{line}" for line in changes.new[c:d] if tag != "equal"]
            for line in lines:
                yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _header(mark: str, path: str) -> bytes:
    name = os.fsencode(path)
    if re.search(rb'[\x00-\x1f"\\\x7f]', name):
        name = b'"%s"' % re.sub(rb"[^ !#-\[\]-~]", lambda found: b"\\%03o" % found[0][0], name)
    return b"%s %s%s\n" % (mark.encode(), name, b"\t" * (b" " in name))


def unified_diff(path: str, text: str, edits: Sequence[Edit], encoding: str) -> bytes:
    """The diff that `git apply` takes, with the file's lines in the file's own encoding."""
    body = "".join(_hunks(_KnownChanges(text, edits))).encode(encoding)
    return _header("---", f"a/{path}") + _header("+++", f"b/{path}") + body
