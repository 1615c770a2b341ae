"""A test for CUDA that cannot go away becomes a test for any accelerator, where that is safe.

It is safe if what the test guards is about placement, and nothing in it still needs CUDA.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from polyaccel.migrate.findings import Note, Status
from polyaccel.migrate.names import last_name
from polyaccel.migrate.project import KIND, KINDS
from polyaccel.migrate.rewriter import Rewriter, rule
from polyaccel.migrate.rules.devices import DEVICE_WORD, label_of
from polyaccel.migrate.rules.predicates import HOST, is_too_early, read_test
from polyaccel.migrate.source import line_of

CAPABILITY_WORDS = {
    "bf16": r"bf16|bfloat16",
    "fp16": r"fp16|\bfloat16|\bhalf\b|HalfTensor",
    "float64": r"float64|\.double\b|DoubleTensor",
    "pinned_memory": r"pin_memory",
    "streams": r"\bStream\b|_stream\b",
    "compile": r"\.compile\(",
    "sparse": r"\.sparse|to_sparse",
    "parallel_input": r"num_parallel_calls",
    "dynamic_shapes": r"nonzero|masked_select|boolean_mask|gather_nd",
}
_MESSAGE = re.compile(r"print|warn|warning|info|debug|error|exit|log")
# These run on any device, if not as well as they might.
_HARMLESS = {"device-branch", "capability", "data-parallel", "sync-batchnorm", "lacks"}
_SETTINGS = {"self", "cls", "args", "opt", "opts", "config", "cfg"}


def kind_compared(node: ast.AST) -> tuple[str, ast.expr] | None:
    """The kind and the subject of `device == "cuda"`, `"cuda" in device` or `x.is_cuda`."""
    match node:
        case ast.Attribute(value=subject, attr=name, ctx=ast.Load()) if name.startswith("is_"):
            is_tensor = name[3:] in KINDS and last_name(subject) not in _SETTINGS
            return (name[3:], subject) if is_tensor else None
        case (
            ast.Compare(
                left=subject, ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant(value=kind)]
            )
            | ast.Compare(
                left=ast.Constant(value=kind), ops=[ast.In() | ast.NotIn()], comparators=[subject]
            )
            | ast.Call(
                func=ast.Attribute(value=subject, attr="startswith"),
                args=[ast.Constant(value=kind)],
            )
        ) if kind in KINDS and re.search(r"(?i)dev(ice)?(_?type)?\b", ast.unparse(subject)):
            return str(kind), subject
    return None


def _reads_tensor(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) or last_name(getattr(node, "left", None)) == "type"


def _whole_test(node: ast.AST, file: Rewriter) -> tuple[ast.AST, list[ast.AST]]:
    """The truth value of which the node is a part, and the operands that run only after it."""
    later: list[ast.AST] = []
    while True:
        match parent := file.source.parents[node]:
            case ast.BoolOp(values=values):
                later += [
                    value for value in values if file.source.start(value) > file.source.start(node)
                ]
            case ast.UnaryOp(op=ast.Not()) | ast.Call(func=ast.Name(id="bool")):
                pass
            case ast.IfExp(body=ast.Constant(value=bool()), orelse=ast.Constant(value=bool())):
                pass
            case _:
                return node, later
        node = parent


def _arms(test: ast.AST, file: Rewriter) -> list[ast.AST] | None:
    """The code whose running depends on a truth value; None if it is no branch's test."""
    match branch := file.source.parents[test]:
        case ast.IfExp() if test is branch.test:
            return [branch.body, branch.orelse]
        case ast.If():
            arms = (branch.body, branch.orelse)
            leaves = any(isinstance(s, ast.Return | ast.Continue) for arm in arms for s in arm)
            return [*branch.body, *branch.orelse, *(file.source.after(branch) if leaves else [])]
    return None


def _tests_of_chain(test: ast.AST, file: Rewriter) -> Iterator[ast.AST]:
    """The test, and those of the `if` and `elif`s that it belongs with."""
    yield test
    branch = file.source.parents[test]
    if not isinstance(branch, ast.If | ast.IfExp):
        return
    upper: ast.AST = branch
    while getattr(parent := file.source.parents[upper], "orelse", None) in (upper, [upper]):
        upper = parent
    while isinstance(upper, ast.If | ast.IfExp):
        yield upper.test
        rest = upper.orelse if isinstance(upper.orelse, list) else [upper.orelse]
        if len(rest) != 1:
            break
        upper = rest[0]


def _sets_another_kind_apart(node: ast.AST, test: ast.AST, file: Rewriter) -> bool:
    own, in_test = set(ast.walk(node)), set(ast.walk(test))
    for part in (part for each in _tests_of_chain(test, file) for part in ast.walk(each)):
        asked, compared = read_test(part, file), kind_compared(part)
        kinds = asked.kinds if asked else {compared[0]} if compared else set()
        # Arms that an earlier run merged were several kinds'.
        is_merged = file.names.called(part) == "polyaccel.get_device" and part not in in_test
        if is_merged or (part not in own and kinds - {"cuda", HOST}):
            return True
    return False


def _only_talks(statement: ast.AST) -> bool:
    """Whether it only says something, or stops the program."""
    match statement:
        case ast.Raise() | ast.Pass():
            return True
        case ast.Expr(value=ast.Call(func=function)):
            return bool(_MESSAGE.fullmatch(last_name(function)))
        case ast.If(body=body, orelse=orelse):
            return all(map(_only_talks, body + orelse))
    return False


def _stops(statement: ast.AST) -> bool:
    called = getattr(getattr(statement, "value", None), "func", None)
    return isinstance(statement, ast.Raise) or last_name(called) == "exit"


def _is_placement(part: ast.AST, asks_machine: bool) -> bool:
    match part:
        case ast.Call(func=ast.Attribute(attr="to" | "get_device" | "to_device")):
            return True
        case ast.Assign(targets=[target], value=value) if DEVICE_WORD.search(last_name(target)):
            return asks_machine and f"'{HOST}'" in ast.unparse(value)
    return False


def _still_needs_cuda(nodes: Sequence[ast.AST], file: Rewriter) -> bool:
    notes = file.outcome_of_all(nodes).notes
    return any(n.status is not Status.REWRITTEN and n.code not in _HARMLESS for n in notes)


def _guarded_by_flag(test: ast.AST, file: Rewriter) -> list[ast.AST]:
    """The code that `flag = <test>` guards in this file."""
    guarded: list[ast.AST] = []
    match file.source.parents[test]:
        case ast.Assign(targets=[ast.Name() as flag]):
            for use in file.names.uses(flag):
                whole, later = _whole_test(use, file)
                branch = file.source.parents[whole]  # An expression may be rewritten as a whole.
                arms = [branch] if isinstance(branch, ast.IfExp) else _arms(whole, file)
                guarded += later + (arms or [])
    return guarded


def capability_asked(node: ast.AST, file: Rewriter) -> str | None:
    """The capability that the code under a test mentions."""
    test, later = _whole_test(node, file)
    arms = _arms(test, file)
    text = " ".join([label_of(test, file), *map(file.source.of, later + (arms or []))])
    return next((name for name, words in CAPABILITY_WORDS.items() if re.search(words, text)), None)


def _is_safe(node: ast.AST, file: Rewriter) -> bool:
    test, later = _whole_test(node, file)
    statement, arms = file.source.statement(node), _arms(test, file)
    if isinstance(statement, ast.FunctionDef | ast.ClassDef) and statement.lineno > line_of(node):
        return False  # A decorator, which may skip a test that needs CUDA.
    if capability_asked(node, file) or _sets_another_kind_apart(node, test, file):
        return False
    if _still_needs_cuda(later + (arms or _guarded_by_flag(test, file)), file):
        return False
    if arms is None or all(map(_only_talks, arms)):
        guards_kernel = _reads_tensor(node) and "has_kernels" in file.project.traits
        return not guards_kernel and "fused" not in label_of(test, file)
    asks_machine = read_test(node, file) is not None
    if asks_machine and any(map(_stops, arms)):
        return True
    parts = (part for arm in arms for part in ast.walk(arm))
    return file.has_rewrite(arms) or any(_is_placement(part, asks_machine) for part in parts)


def _neutral_form(node: ast.expr, file: Rewriter) -> str | None:
    if test := read_test(node, file):
        kinds = test.kinds - {HOST}
        holds = HOST not in test.true_on
        if kinds < ({"cuda", "npu"} if test.is_vega else {"cuda"}) or "cuda" not in kinds:
            return None
        is_uniform = all((kind in test.true_on) is holds for kind in kinds)
        return file.on_accelerator(holds) if is_uniform else None
    compared = kind_compared(node)
    if compared is None or compared[0] != "cuda":
        return None
    subject, host = file.operand(compared[1]), file.string(HOST)
    elsewhere = f"({host}, {file.string('meta')})"
    if isinstance(node, ast.Attribute):
        is_own = "has_own_is_cuda" in file.project.traits
        return None if is_own else f"{subject}.device.type not in {elsewhere}"
    if not isinstance(node, ast.Compare):
        return f"{subject}.startswith({file.kind}) and {file.on_accelerator()}"
    holds = isinstance(node.ops[0], ast.Eq | ast.In)
    if _reads_tensor(node):
        return f"{subject} {'not in' if holds else 'in'} {elsewhere}"
    if "torch" not in file.source.text or is_too_early(node, file):
        return None
    is_equality = isinstance(node.ops[0], ast.Eq | ast.NotEq)
    text = (
        f"{subject} == {file.on_accelerator()}"
        if is_equality
        else f"{host} != {file.kind} in {subject}"
    )
    return text if holds else f"not ({text})"


@rule("condition", ast.Call, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Attribute)
def any_accelerator(node: ast.expr, file: Rewriter) -> str | None:
    new = _neutral_form(node, file)
    if new is None:
        return None
    if label_of(node, file) == "pin_memory" and new == file.on_accelerator():
        return f"{file.pa}.supports({file.string('pinned_memory')})"
    return new if _is_safe(node, file) else None


_OTHER_PREDICATE = re.compile(rf"(is|has)_(torch_)?(gpu|{KIND})(_device|_available)?")


def describe_test(node: ast.AST, file: Rewriter) -> Note | None:
    """The finding for a test of the device's kind that stays."""
    test = read_test(node, file)
    is_other = isinstance(node, ast.Call) and _OTHER_PREDICATE.fullmatch(last_name(node.func))
    if not (is_other or kind_compared(node) or (test and test.kinds != {HOST})):
        return None
    capability = capability_asked(node, file)
    if capability is None:
        return Note("device-branch", line_of(node))
    return Note("capability", line_of(node), (capability,))
