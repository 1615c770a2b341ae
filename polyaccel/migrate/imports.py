"""Adding the imports that a rewrite needs, and removing those that it left unused."""

from __future__ import annotations

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator

from polyaccel.migrate import layout
from polyaccel.migrate.findings import Note, Status
from polyaccel.migrate.names import bound_name
from polyaccel.migrate.rewriter import Outcome, Rewriter
from polyaccel.migrate.source import Edit, comments_in

# Selecting a device imports these, so a program need not.
PLUGINS = ("torch_npu", "torch_mlu", "torch_musa")
_NAME_OR_COMMENT = re.compile(r"""(?<![\w."'])(\w+)|^\s*#.*""", re.MULTILINE)
_MAY_QUOTE_NAMES = {ast.Assign, ast.AugAssign, ast.AnnAssign, ast.arg, ast.FunctionDef}


def _is_unused(alias: ast.alias, file: Rewriter, result: Outcome, read: set[str]) -> bool:
    name, full = bound_name(alias), file.names.imported(alias)
    if name in read or file.source.is_silenced(alias.lineno):
        return False
    if full in PLUGINS:
        source, kind = file.source, full.removeprefix("torch_")
        left = {note.line for note in result.notes if note.status is not Status.REWRITTEN}
        lines = (
            source.text[source.line_start(n) : source.line_end(n)] for n in left - {alias.lineno}
        )
        is_plain = source.parents[source.statement(alias)] is source.tree
        return is_plain and not any(kind in line for line in lines)
    if name not in file.names.loads:
        return False
    if name == "torch" or full == "torch":  # Being imported is what makes it polyaccel's choice.
        return "has_other_framework" not in file.project.traits
    is_global = file.names.scope(alias) is file.source.tree
    return not (is_global and {name, "*"} & file.project.exports.get(file.module, set()))


def _removal(statement: ast.stmt, is_last: bool, file: Rewriter) -> Edit:
    """Take a statement out. Its comments stay, and so does something in its block."""
    source, last = file.source, statement.end_lineno or 0
    start, end = source.start(statement), source.end(statement)
    indent, newline = source.indent(statement), source.newline(last)
    rest = source.text[end : source.line_end(last)].strip()
    if is_last or indent is None or rest.startswith(";"):
        return Edit(start, end, "pass")
    comments = comments_in(source.text, start, source.line_end(last))
    kept = [f"{indent}{each[0]}{newline}" for each in comments if "noqa" not in each[0]]
    return Edit(source.line_start(statement.lineno), source.line_start(last + 1), "".join(kept))


def _names_still_read(file: Rewriter, result: Outcome) -> set[str]:
    """The imported names that the rewritten file reads."""
    source, edits = file.source, sorted(result.edits)
    read = {name for edit in edits for name in _NAME_OR_COMMENT.findall(edit.new)}

    def is_replaced(use: ast.Name) -> bool:
        index = bisect_right(edits, source.start(use), key=lambda edit: edit.start)
        return index > 0 and source.start(use) < edits[index - 1].end

    for name in map(bound_name, file.names.aliases):
        if not all(map(is_replaced, file.names.loads.get(name, ()))):
            read.add(name)
    for node in source.parents:
        if type(node) in _MAY_QUOTE_NAMES:
            read.update(_names_in_strings(node))
    return read


def remove_unused(file: Rewriter, result: Outcome) -> None:
    """Add to `result` the removal of each import that the rewritten file no longer reads."""
    read = _names_still_read(file, result)
    source, removed = file.source, set()
    for statement in dict.fromkeys(source.statement(alias) for alias in file.names.aliases):
        assert isinstance(statement, ast.Import | ast.ImportFrom)
        unused = [a for a in statement.names if _is_unused(a, file, result, read)]
        start, end = source.start(statement), source.end(statement)
        if not unused or isinstance(source.parents[statement], ast.Try):  # It may be a probe.
            continue
        if any(edit.start <= start < edit.end for edit in result.edits):
            continue
        if len(unused) < len(statement.names):
            positions = [statement.names.index(alias) for alias in unused]
            edit = Edit(start, end, layout.without_aliases(source.of(statement), positions))
            if source.indent(statement) is not None:
                edit = file.with_comments_above(edit, statement)
        else:
            removed.add(statement)
            is_last = removed.issuperset(source.block(statement))
            edit = _removal(
                statement, is_last and source.parents[statement] is not source.tree, file
            )
        stale = {note for alias in unused for note in file.outcome(alias).notes}
        result.notes = [note for note in result.notes if note not in stale]
        result.notes.append(Note("import", unused[0].lineno))
        result.edits.append(edit)


def _names_in_strings(node: ast.AST) -> Iterator[str]:
    """The names in a quoted annotation, or in `__all__`."""
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    is_all = getattr(targets[0], "id", "") == "__all__"
    holder = node if is_all else getattr(node, "annotation", getattr(node, "returns", None))
    for part in ast.walk(holder) if holder else ():
        if isinstance(part, ast.Constant) and isinstance(part.value, str):
            yield from re.findall(r"\w+", part.value)


def add_needed(file: Rewriter, result: Outcome, first: int) -> None:
    """Import what the edits need, after the last import that precedes the offset `first`."""
    source = file.source
    earlier = [each for each in source.tree.body if source.end(each) <= first]
    user = source.tree.body[len(earlier)]
    line = (getattr(user, "decorator_list", None) or [user])[0].lineno
    for statement in earlier[::-1]:  # Statements that share the line with it.
        line = statement.lineno if statement.end_lineno == line else line
    imports = [
        each
        for each, following in zip(earlier, source.tree.body[1:], strict=False)
        if isinstance(each, ast.Import | ast.ImportFrom) and following.lineno != each.end_lineno
    ]
    names = {module: file.new_names[module] for module in sorted(result.imports, reverse=True)}
    new = [f"import {m}" + ("" if name == m else f" as {name}") for m, name in names.items()]
    if imports:
        line, last = imports[-1].lineno, imports[-1].end_lineno or 0
        end = source.line_end(last)
        if not any(edit.start < end < edit.end for edit in result.edits):  # That import stays.
            result.edits.append(Edit(end, end, "".join(source.newline(last) + n for n in new)))
            return
    start = source.line_start(line)
    result.edits.append(Edit(start, start, "".join(n + source.newline(line) for n in new)))
