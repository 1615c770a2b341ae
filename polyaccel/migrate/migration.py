"""Migrating one file, and many on all cores."""

from __future__ import annotations

import codecs
import gc
import io
import re
import tokenize
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from libcst import ParserSyntaxError

from polyaccel.base.host import usable_cores
from polyaccel.migrate import files, imports, leftovers
from polyaccel.migrate.diffs import unified_diff
from polyaccel.migrate.findings import Finding, Note, Status
from polyaccel.migrate.gaps import Gaps
from polyaccel.migrate.notebooks import Notebook
from polyaccel.migrate.project import KIND, Project, module_name
from polyaccel.migrate.rewriter import Outcome, Rewriter
from polyaccel.migrate.rules import RULES
from polyaccel.migrate.source import NEWLINE, Edit, Source, apply, compose, parse

_BOM = "\ufeff"
_MAX_PASSES = 8
_SIZE_FOR_WORKERS = 300_000  # Fewer characters are done before the workers have started.
_MAGIC_TIE = re.compile(rf"\b{KIND}\b|_VISIBLE_DEVICES|nvidia-smi|\bnvcc\b")
_UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError, MemoryError, ParserSyntaxError)


@dataclass
class FileResult:
    findings: list[Finding] = field(default_factory=list)
    diff: bytes = b""
    failed: bool = False  # The system refused to read or write the file.


@dataclass
class Migration:
    """The settings of one run.

    Attributes:
        root: What the names in the diff are relative to.
        gaps: Those of the device that the user named.
    """

    root: Path
    project: Project = field(default_factory=Project)
    gaps: Gaps | None = None
    write: bool = False

    def run(self, paths: Sequence[Path]) -> Iterator[FileResult]:
        """Each file's result, in order."""
        size = 0
        for path in paths:
            with suppress(OSError):
                self.project.read(path, text := path.read_text("utf-8", errors="replace"))
                size += len(text)
        workers = min(usable_cores(), len(paths), 16)
        if size < _SIZE_FOR_WORKERS or workers == 1:
            yield from map(self.migrate_file, paths)
            return
        with ProcessPoolExecutor(workers) as pool:
            yield from pool.map(self.migrate_file, paths, chunksize=len(paths) // 64 + 1)

    def migrate_file(self, path: Path) -> FileResult:
        """Never raises for a bad file."""
        if path.suffix.lower() in files.CUDA_SUFFIXES:
            return FileResult([_finding(path, Note("extension", 1))])
        try:
            text, encoding = _read(path)
            with _without_collection():
                edits, findings = self.plan(path, text)
            if not edits:
                return FileResult(findings)
            diff = unified_diff(path.relative_to(self.root).as_posix(), text, edits, encoding)
            if self.write:
                files.replace(path, apply(text, edits).encode(encoding))
        except _UNREADABLE as error:
            note = _unreadable(error, getattr(error, "lineno", 1))
            return FileResult([_finding(path, note)], failed=isinstance(error, OSError))
        return FileResult(findings, diff)

    def plan(self, path: Path, text: str) -> tuple[list[Edit], list[Finding]]:
        """The edits of a file's text, and its findings.

        One rewrite can make room for another, so passes go on until one changes nothing. When the
        file is to be written, what is left is reported by its lines in the new text.
        """
        edits, findings = self._one_pass(path, text)
        if not edits:
            return edits, findings
        for _ in range(_MAX_PASSES):
            try:
                more, left = self._one_pass(path, apply(text, edits))
            except SyntaxError:
                break
            if _count_unreadable(left) > _count_unreadable(findings):  # A notebook's cell.
                break
            if not more:
                done = [each for each in findings if each.status is Status.REWRITTEN]
                return edits, done + left if self.write else findings
            edits = compose(text, edits, more)
        raise ValueError("polyaccel could not make a sound rewrite of it")

    def _one_pass(self, path: Path, text: str) -> tuple[list[Edit], list[Finding]]:
        skipped = len(_BOM) * text.startswith(_BOM)
        code, module = text[skipped:], module_name(path)
        if path.suffix.lower() == ".ipynb":
            notebook = Notebook(code)
            result = self._rewrite(notebook.code, module, notebook.python)
            notes = [*result.notes, *(_unreadable(*each) for each in notebook.broken)]
            findings = [_finding(path, note, *notebook.locate(note.line)) for note in notes]
            edits = notebook.json_edits(result.edits)
        else:
            result = self._rewrite(code, module)
            findings, edits = [_finding(path, note) for note in result.notes], result.edits
        return [Edit(start + skipped, end + skipped, new) for start, end, new in edits], findings

    def _rewrite(self, code: str, module: str, python: str | None = None) -> Outcome:
        """The edits and findings for a text. `python` is that text without a notebook's magics."""
        tree = parse(code if python is None else python)
        words = leftovers.WORDS
        if not words.search(code) and not (self.gaps and re.search(self.gaps.words, code)):
            return Outcome()
        source = Source(code, tree)
        file = Rewriter(source, self.project, module, RULES, words, leftovers.inspect)
        result = file.outcome(tree)
        first = min((edit.start for edit in result.edits), default=0)
        if result.edits or "torch_" in code:
            imports.remove_unused(file, result)
        if result.imports:
            imports.add_needed(file, result, first)
        result.notes += self.gaps.find(file) if self.gaps else ()
        if python is not None:
            pairs = zip(NEWLINE.split(code), NEWLINE.split(python), strict=True)
            for line, (written, masked) in enumerate(pairs, 1):
                if written != masked and _MAGIC_TIE.search(written):
                    result.notes.append(Note("device-name", line))
        first_of_each = {(note.line, note.code): note for note in reversed(result.notes)}
        result.notes = [
            note for key, note in sorted(first_of_each.items()) if not source.is_silenced(key[0])
        ]
        return result


@contextmanager
def _without_collection() -> Iterator[None]:
    """A tree is many small objects, and the collector would search them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read(path: Path) -> tuple[str, str]:
    """The file's text, with any byte order mark and its own line ends; and its encoding."""
    data, encoding = path.read_bytes(), "utf-8"
    if path.suffix.lower() != ".ipynb" and not data.startswith(codecs.BOM_UTF8):
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    text = data.decode(encoding)
    if text.encode(encoding) != data:
        raise ValueError(f"writing it again as {encoding} would change other bytes")
    return text, encoding


def _count_unreadable(findings: list[Finding]) -> int:
    return sum(each.code == "unreadable" for each in findings)


def _unreadable(error: BaseException, line: int | None) -> Note:
    reason = getattr(error, "msg", None) or getattr(error, "strerror", None) or str(error)
    if isinstance(error, RecursionError | MemoryError):
        reason = "its code is nested too deeply"
    return Note("unreadable", line or 1, (f"{reason.rstrip('.')}.",))


def _finding(path: Path, note: Note, cell: int | None = None, line: int | None = None) -> Finding:
    name = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return Finding(str(name), cell, line or note.line, note.code, note.status, note.advice)
