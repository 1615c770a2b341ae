"""A chain of tests for devices, whose arms differ only by device, becomes one arm.

The accelerators' arms must be the same once they are rewritten. If that arm also does on the CPU
what the CPU's arm did, the tests go. Otherwise one test for any accelerator stays.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyaccel.migrate import layout
from polyaccel.migrate.findings import Status
from polyaccel.migrate.rewriter import Rewriter, rule
from polyaccel.migrate.rules.on_host import OnHost
from polyaccel.migrate.rules.predicates import HOST, DeviceTest, read_test, scope_knows_cuda
from polyaccel.migrate.source import Edit, parse, parse_expression

Arm = Sequence[Any]  # Statements, or one expression.


@dataclass
class _Chain:
    """The arm that the accelerators share, and the CPU's.

    Attributes:
        kinds: The accelerators that take the shared arm.
        is_whole: No accelerator that the program knows takes the CPU's arm.
    """

    shared: Arm
    host: Arm
    kinds: set[str]
    is_whole: bool


def _links(node: ast.If | ast.IfExp, file: Rewriter) -> tuple[list[tuple[DeviceTest, Arm]], Arm]:
    """Each device test with its arm, and what runs if none holds."""
    links: list[tuple[DeviceTest, Arm]] = []
    rest: Arm = [node]
    while len(rest) == 1 and isinstance(link := rest[0], type(node)):
        assert isinstance(link, ast.If | ast.IfExp)
        if (test := read_test(link.test, file)) is None:
            break
        links.append((test, link.body if isinstance(link.body, list) else [link.body]))
        rest = link.orelse if isinstance(link.orelse, list) else [link.orelse]
    return links, rest


def _new_text(arm: Arm, file: Rewriter) -> str:
    source = file.source
    return file.between(source.start(arm[0]), source.end(arm[-1]), arm, keep=False) if arm else ""


def _rewritten(arm: Arm, file: Rewriter) -> ast.Module:
    """A tree of the arm's new text."""
    if not arm:
        return ast.Module([], [])
    source, text = file.source, _new_text(arm, file)
    if isinstance(arm[0], ast.expr):
        return ast.Module([ast.Return(parse_expression(text))], [])
    wrapper = parse(f"if 1:\n{source.indent(arm[0]) or ' '}{text}").body[0]
    assert isinstance(wrapper, ast.If)
    return ast.Module(wrapper.body, [])


def _read_chain(node: ast.If | ast.IfExp, file: Rewriter) -> _Chain | None:
    links, rest = _links(node, file)
    kinds = {kind for test, _ in links for kind in test.kinds} - {HOST}
    starts = [arm[0] for arm in (rest, *(arm for _, arm in links)) if arm]
    if not kinds or any(getattr(each, "decorator_list", None) for each in starts):
        return None
    if any(test.is_vega for test, _ in links):
        kinds |= {"cuda", "npu"}
    taken = {
        kind: next((arm for test, arm in links if kind in test.true_on), rest)
        for kind in sorted({*kinds, HOST}, key=lambda kind: (kind != "cuda", kind))
    }
    host = taken.pop(HOST)
    own = {kind: arm for kind, arm in taken.items() if arm is not host}
    try:
        texts = {_new_text(arm, file): arm for arm in own.values()}
        forms = {ast.dump(_rewritten(arm, file)) for arm in texts.values() if len(texts) > 1}
        _rewritten(next(iter(texts.values()), []), file)
        _rewritten(host, file)
    except SyntaxError:  # An arm is an `elif` about something else, or has a notebook's magic.
        return None
    shared = next(iter(own.values()), [])
    if len(forms) > 1 or not shared:
        return None
    return _Chain(shared, host, set(own), own.keys() == kinds)


def _on_host(arm: Arm, chain: _Chain, node: ast.AST, file: Rewriter) -> ast.Module:
    # If some accelerator took the CPU's arm, then `.cpu()` was a deliberate detour for the others.
    is_plain = chain.is_whole and "cuda" in chain.kinds
    pa = file.names.name_of("polyaccel", node) or file.new_names["polyaccel"]
    tree: ast.Module = OnHost(pa, drop_cpu_calls=is_plain).visit(_rewritten(arm, file))
    return tree


def _is_one_arm(chain: _Chain, node: ast.AST, file: Rewriter) -> bool:
    written = ast.dump(_rewritten(chain.host, file))
    if written == ast.dump(_rewritten(chain.shared, file)):
        return True
    if "cuda" not in chain.kinds and (not chain.is_whole or scope_knows_cuda(node, file)):
        return False  # CUDA takes the CPU's arm, and must go on doing what that does.
    if "get_device" in written and not chain.is_whole:
        return False  # That arm moves things for the accelerators that take it.
    shared, host = (_on_host(arm, chain, node, file) for arm in (chain.shared, chain.host))
    if ast.dump(shared) == ast.dump(host):
        return True
    is_missing = not chain.host and chain.is_whole and len(chain.kinds) > 1
    return is_missing and all(_is_needed_next(each, node, file) for each in shared.body)


def _is_needed_next(statement: ast.stmt, node: ast.AST, file: Rewriter) -> bool:
    """Whether it gives a variable its only value, without which the CPU's path fails anyway."""
    match statement, node:
        case ast.Assign(targets=[ast.Name(id=name)]), ast.If() as chain:
            inside = set(ast.walk(chain))
            plain = [s for s in file.source.after(chain) if not hasattr(s, "body")]
            is_read = any(getattr(part, "id", "") == name for s in plain for part in ast.walk(s))
            return is_read and inside.issuperset(file.names.bindings(name, chain))
    return False


def _can_merge(chain: _Chain, file: Rewriter) -> bool:
    """Whether several accelerators' arms can become one for any accelerator."""
    notes = file.outcome_of_all(chain.shared).notes
    is_neutral = bool(notes) and all(note.status is Status.REWRITTEN for note in notes)
    return chain.is_whole and chain.kinds > {"cuda"} and is_neutral


@rule("branch", ast.IfExp)
def collapse_expression(node: ast.IfExp, file: Rewriter) -> str | None:
    if (chain := _read_chain(node, file)) is None:
        return None
    if _is_one_arm(chain, node, file):
        return file.text(chain.shared[0])
    if not _can_merge(chain, file):
        return None
    shared, host = file.operand(chain.shared[0]), file.text(chain.host[0])
    return f"{shared} if {file.on_accelerator()} else {host}"


def _body(arm: Arm, file: Rewriter) -> tuple[str, bool]:
    """The arm's new text to the end of its last line, and whether it is an indented block."""
    source, is_block = file.source, file.source.indent(arm[0]) is not None
    start = source.line_start(arm[0].lineno) if is_block else source.start(arm[0])
    return file.between(start, source.line_end(arm[-1].end_lineno), arm), is_block


@rule("branch", ast.If)
def collapse_statement(node: ast.If, file: Rewriter) -> Edit | None:
    if (chain := _read_chain(node, file)) is None:
        return None
    source = file.source
    indent, newline = source.indent(node) or "", source.newline(node.lineno)
    is_elif = source.of(node).startswith("elif")

    def clause(header: str, arm: Arm) -> str:
        text, is_block = _body(arm, file)
        return f"{header}:{newline if is_block else ' '}{text}"

    if _is_one_arm(chain, node, file):
        if is_elif:
            new = clause("else", chain.shared)
        else:
            text, is_block = _body(chain.shared, file)
            new = layout.reindent(text, indent, newline).removeprefix(indent) if is_block else text
    elif _can_merge(chain, file):
        new = clause(f"{'elif' if is_elif else 'if'} {file.on_accelerator()}", chain.shared)
        new += f"{newline}{indent}{clause('else', chain.host)}" if chain.host else ""
    else:
        return None
    edit = Edit(source.start(node), source.line_end(node.end_lineno or 0), new)
    return file.with_comments_above(edit, node)
