"""A notebook's code cells as one Python text, and edits of that text as edits of the JSON."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from polyaccel.migrate.source import NEWLINE, Edit, apply, parse

_MAGIC = re.compile(
    r"^[ \t]*(?:[\w, ]+=[ \t]*)?(?P<command>(?:!(?!=)|%[%a-z]|\?)(?:\\\n|.)*|[\w.]+\?+$)",
    re.MULTILINE,
)
_OTHER_LANGUAGE = re.compile(r"\s*%%(?!(time|timeit|capture|prun)\b)")
_SPACE = re.compile(r"[\s,:]*")


class _Cell(NamedTuple):
    """A code cell: its number among all cells, and where its source lies in the JSON."""

    number: int
    code: str
    start: int
    end: int


def _members(text: str, start: int) -> Iterator[tuple[object, int, int]]:
    """The values in the JSON array at `start`, or an object's keys and values in turn."""
    decoder, position = json.JSONDecoder(), start + 1
    while True:
        space = _SPACE.match(text, position)
        position = space.end() if space else position
        if text[position] in "]}":
            return
        value, end = decoder.raw_decode(text, position)
        yield value, position, end
        position = end


def _field(text: str, start: int, key: str) -> tuple[object, int, int]:
    members = list(_members(text, start))
    return next(
        value for name, value in zip(members[::2], members[1::2], strict=True) if name[0] == key
    )


def _masked(code: str) -> str:
    """The cell as Python of the same length. Each of IPython's commands becomes a 0."""

    def blank(text: str) -> str:
        return "0" + re.sub(r"[^\r\n]", " ", text[1:]) if text.strip() else text

    if _OTHER_LANGUAGE.match(code):
        return re.sub(r"[^\r\n]", " ", code)
    try:
        parse(code)
    except SyntaxError:
        return _MAGIC.sub(lambda m: m[0].removesuffix(m["command"]) + blank(m["command"]), code)
    return code


class Notebook:
    """The code cells of a Jupyter notebook.

    Attributes:
        code: The cells, each followed by a line end.
        python: The same, with what is not Python blanked out.
        broken: For each cell that does not parse, its error and that line of `code`.

    Raises:
        ValueError: The text is not a notebook.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        try:
            self._cells = list(self._read_cells())
        except (KeyError, TypeError, AttributeError, StopIteration, RuntimeError):
            raise ValueError("it is not a notebook of format 4") from None
        self.code = self.python = ""
        self.broken: list[tuple[SyntaxError, int]] = []
        self._offsets: list[int] = []
        self._lines: list[int] = []
        line = 1
        for cell in self._cells:
            self._offsets.append(len(self.code))
            self._lines.append(line)
            python = _masked(cell.code)
            try:
                parse(python)
            except SyntaxError as error:
                self.broken.append((error, line + (error.lineno or 1) - 1))
                python = re.sub(r"[^\r\n]", " ", python)
            self.code += f"{cell.code}\n"
            self.python += f"{python}\n"
            line += len(NEWLINE.findall(f"{cell.code}\n"))

    def _read_cells(self) -> Iterator[_Cell]:
        metadata = json.loads(self._text).get("metadata", {})
        if metadata.get("kernelspec", {}).get("language", "python").lower() != "python":
            return
        cells = _field(self._text, self._text.index("{"), "cells")[1]
        for number, (cell, start, _) in enumerate(_members(self._text, cells), 1):
            if isinstance(cell, dict) and cell["cell_type"] == "code":
                _, first, last = _field(self._text, start, "source")
                yield _Cell(number, "".join(cell["source"]), first, last)

    def locate(self, line: int) -> tuple[int, int]:
        """The cell, and the line within it, of a line of `code`."""
        index = bisect_right(self._lines, line) - 1
        return self._cells[index].number, line - self._lines[index] + 1

    def json_edits(self, edits: Sequence[Edit]) -> list[Edit]:
        """Edits of the file that make these edits of `code`. Only the cells' sources change."""
        by_cell: dict[int, list[Edit]] = {}
        for edit in edits:
            by_cell.setdefault(bisect_right(self._offsets, edit.start) - 1, []).append(edit)
        result = []
        for index, own in by_cell.items():
            cell, start = self._cells[index], self._offsets[index]
            code = apply(self.code, own, start, start + len(cell.code) + 1).removesuffix("\n")
            result.append(Edit(cell.start, cell.end, self._as_json(code, cell)))
        return result

    def _as_json(self, code: str, cell: _Cell) -> str:
        """The code, in the form and the spacing that the cell's source has."""
        text, is_ascii = self._text, self._text[cell.start : cell.end].isascii()
        if text[cell.start] != "[":
            return json.dumps(code, ensure_ascii=is_ascii)
        old = list(_members(text, cell.start))
        spelling = {value: text[start:end] for value, start, end in old}
        before, after = text[cell.start + 1 : old[0][1]], text[old[-1][2] : cell.end - 1]
        comma = text[old[0][2] : old[1][1]] if len(old) > 1 else f",{before}"
        lines = re.findall(r".*\n|.+", code)
        new = [spelling.get(line) or json.dumps(line, ensure_ascii=is_ascii) for line in lines]
        return f"[{before}{comma.join(new)}{after}]" if new else "[]"
