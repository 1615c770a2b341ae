"""`polyaccel checkpoint`: show, verify or export a checkpoint, with no framework installed."""

from __future__ import annotations

import argparse
import json
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from polyaccel.checkpoint.export.exporting import ExportTarget, export_source
from polyaccel.checkpoint.export.parts import everything, select_part
from polyaccel.checkpoint.export.writers import WRITERS
from polyaccel.checkpoint.find.attempts import open_source
from polyaccel.checkpoint.foreign import foreign_steps, has_final_model
from polyaccel.checkpoint.format.folders import committed_steps
from polyaccel.checkpoint.format.source import ByRank, LazyTensor, entries, join, named_leaves
from polyaccel.checkpoint.storage.locations import open_storage
from polyaccel.errors import CheckpointError, InvalidValueError, abridged, printable

_SHOWN = 20  # Entries per container.
_NAME_WIDTH = 70


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    show = actions.add_parser("show", help="print the tree, its shapes and sizes, and its origin")
    verify = actions.add_parser("verify", help="check every byte; in a run folder, of every step")
    write = actions.add_parser("export", help="write a plain file, or a Hugging Face folder")
    for action, handler in ((show, _show), (verify, _verify), (write, _export)):
        action.add_argument("path", help="a checkpoint, a run folder, another tool's file or a URL")
        action.add_argument("--step", type=int, help="this step of a run folder")
        action.set_defaults(action=handler)
    write.add_argument("output", help=f"a local folder, or a file: {', '.join(WRITERS)}")
    for action in (show, write):
        action.add_argument("--part", default="", metavar="NAME", help="only this, such as model")
    show.add_argument("--all", action="store_true", help=f"list over {_SHOWN} entries of a part")
    show.add_argument("--json", action="store_true", help="print JSON, for programs")
    write.add_argument("--dtype", help="of the floating tensors, such as bf16")
    write.add_argument("--max-shard-size", metavar="SIZE", help="of a folder's files, such as 5GB")
    write.add_argument("--force", action="store_true", help="replace the output if it exists")


def run(args: argparse.Namespace) -> int:
    try:
        code: int = args.action(args)
    except BrokenPipeError:
        raise
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        raise CheckpointError(f"Cannot read the checkpoint: {error}") from error
    return code


def _printable(text: object) -> str:
    """Names from a file may hold control characters."""
    return printable(text, keep="")


def _size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _tensors(tree: Any) -> dict[LazyTensor, str]:
    """Each distinct tensor, with its first name."""
    found: dict[LazyTensor, str] = {}
    for name, leaf in named_leaves(tree):
        if isinstance(leaf, LazyTensor):
            found.setdefault(leaf, name)
    return found


def _totals(tree: Any) -> tuple[str, str]:
    tensors = _tensors(tree)
    return _count(len(tensors), "tensor"), _size(sum(tensor.nbytes for tensor in tensors))


def _brief(value: object) -> str:
    try:
        return reprlib.repr(value) if isinstance(value, list | tuple | dict) else _cut(repr(value))
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return f"<{type(value).__name__}>"


def _cut(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."


class _Line(NamedTuple):
    name: str
    what: str
    size: str = ""


class _Outline:
    def __init__(self, tree: Any, limit: int | None) -> None:
        self._first_names = _tensors(tree)
        self._limit = limit

    def lines(self, node: Any, label: str, name: str, indent: str) -> Iterator[_Line]:
        if isinstance(node, LazyTensor):
            first = self._first_names[node]
            size = _size(node.nbytes) if first == name else f"tied to {first}"
            yield _Line(indent + label, f"{node.dtype.name} {list(node.shape)}", size)
        elif not node or entries(node) is None:
            yield _Line(indent + label, _brief(node))
        elif not _tensors(node):
            if isinstance(node, list | tuple) and all(entries(item) is None for item in node):
                yield _Line(indent + label, _brief(node))
                return
            yield _Line(indent + label + _kind(node), "")
            yield from self.children(node, name, indent + "  ")
        else:
            yield _Line(indent + label + _kind(node), *_totals(node))
            yield from self.children(node, name, indent + "  ")

    def children(self, node: Any, name: str, indent: str) -> Iterator[_Line]:
        children = list(entries(node) or ())
        for key, child in children[: self._limit]:
            yield from self.lines(child, str(key), join(name, key), indent)
        if self._limit is not None and len(children) > self._limit:
            yield _Line(f"{indent}... {len(children) - self._limit:,} more", "(--all lists them)")


def _kind(node: object) -> str:
    return " (per rank)" if isinstance(node, ByRank) else ""


def _steps(path: str) -> list[int]:
    root = open_storage(path)
    return committed_steps(root) or foreign_steps(root)


def _show(args: argparse.Namespace) -> int:
    with open_source(args.path, args.step) as source:
        tree = select_part(source, args.part) if args.part else everything(source)
        about = {**source.info, "path": source.location}
    if steps := _steps(args.path):
        about["steps"] = steps
    if args.json:
        print(json.dumps(about | _listing(tree), indent=2, default=str))
        return 0
    about = {"path": about.pop("path"), **about, "contents": ", ".join(_totals(tree))}
    width = max(map(len, about))
    for key, value in about.items():
        if value is not None:
            text = ", ".join(map(str, value)) if isinstance(value, list) else value
            print(_printable(f"{key.replace('_', ' '):{width}}  {text}"))
    print()
    outline = _Outline(tree, None if args.all else _SHOWN)
    bare = entries(tree) is None
    found = outline.lines(tree, args.part, "", "") if bare else outline.children(tree, "", "")
    lines = [_Line(*map(_printable, line)) for line in found]
    names = min(_NAME_WIDTH, max((len(line.name) for line in lines), default=0))
    whats = max((len(line.what) for line in lines if line.size), default=0)
    for line in lines:
        print(f"{line.name:{names}}  {line.what:{whats}}  {line.size:>8}".rstrip())
    return 0


def _listing(tree: Any) -> dict[str, object]:
    tensors, values = {}, {}
    for name, leaf in named_leaves(tree):
        if isinstance(leaf, LazyTensor):
            tensors[name] = {"dtype": leaf.dtype.name, "shape": leaf.shape, "bytes": leaf.nbytes}
        else:
            # Strict JSON has no inf or NaN, and its readers round large integers.
            exact = type(leaf) in (int, float) and abs(leaf) < 2**53
            values[name] = leaf if exact or isinstance(leaf, str | bool | None) else _brief(leaf)
    return {"tensors": tensors, "values": values}


def _verify(args: argparse.Namespace) -> int:
    steps: list[int | None] = [*_steps(args.path)] if args.step is None else []
    root = open_storage(args.path)
    if steps and not committed_steps(root) and has_final_model(root):
        steps.append(None)
    failures = 0
    for step in steps or [args.step]:
        try:
            with open_source(args.path, step) as source:
                source.verify()
                note = "" if source.info.get("checksums", True) else _NO_CHECKSUMS
                totals = ", ".join(_totals(everything(source)))
                print(_printable(f"ok      {source.location}: {totals}{note}"))
        except CheckpointError as error:
            if not steps:
                raise
            failures += 1
            print(_printable(f"FAILED  {error}"))
    return 1 if failures else 0


_NO_CHECKSUMS = " (sizes only: this file has no checksums, so a changed value would not show)"


def _export(args: argparse.Namespace) -> int:
    output = ExportTarget.parse(args.output, args.dtype, args.max_shard_size)
    if (taken := output.would_replace()) and not args.force:
        raise InvalidValueError(f"{taken} exists. Pass --force to replace it.")
    with open_source(args.path, args.step) as source:
        tensors, nbytes, left_out = export_source(source, args.part, output)
    print(_printable(f"Wrote {output.path}: {_count(tensors, 'tensor')}, {_size(nbytes)}."))
    if left_out:
        names = abridged(left_out, 5)
        print(_printable(f"Left out {_count(len(left_out), 'value')} that it cannot hold: {names}"))
    return 0
