"""Reading a test of which device the machine has, such as `torch.cuda.is_available()`."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from polyaccel.migrate.project import KIND, KINDS
from polyaccel.migrate.rewriter import Rewriter

HOST = "cpu"
_EVERYWHERE = frozenset({*KINDS, HOST})
_AVAILABLE = re.compile(
    rf"torch\.(?:backends\.)?({KIND})\.is_available"
    rf"|(?:transformers|accelerate|mmengine)\.(?:\w+\.)*is_(?:torch_)?({KIND})_available"
)
_VEGA = re.compile(r"(?P<module>.*)\bis_(?P<word>gpu|npu|cpu)_device")


class DeviceTest(NamedTuple):
    """A test that depends on nothing but the kind of device.

    Attributes:
        kinds: Those that it asks about.
        true_on: Those on which it holds.
        is_vega: Its code knows both GPUs and NPUs, so a test for one of them sets them apart.
    """

    kinds: frozenset[str]
    true_on: frozenset[str]
    is_vega: bool = False

    def negated(self) -> DeviceTest:
        return self._replace(true_on=_EVERYWHERE - self.true_on)


def _only(kind: str, is_vega: bool = False) -> DeviceTest:
    return DeviceTest(frozenset({kind}), frozenset({kind}), is_vega)


def _read_call(node: ast.Call, file: Rewriter) -> DeviceTest | None:
    function = file.names.called(node)
    if found := _AVAILABLE.fullmatch(function):
        return _only(found[1] or found[2])
    found = _VEGA.fullmatch(function)
    # polyaccel follows vega's variable. Another function of that name may read anything.
    if found and ("vega" in found["module"] or "has_device_category" in file.project.traits):
        return _only(found["word"].replace("gpu", "cuda"), is_vega=True)
    return None


def _is_precaution(node: ast.expr, file: Rewriter) -> bool:
    """`hasattr(torch, "npu")`, which only lets the test beside it run."""
    match node:
        case ast.Call(func=ast.Name(id="hasattr"), args=[module, ast.Constant(value=kind)]):
            return kind in KINDS and file.names.resolve(module) in ("torch", "torch.backends")
    return False


def read_test(node: ast.AST, file: Rewriter) -> DeviceTest | None:
    """The expression as a `DeviceTest`; None if anything else has a say in it."""
    match node:
        case ast.Call(args=[], keywords=[]):
            return _read_call(node, file)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            test = read_test(operand, file)
            return test and test.negated()
        case ast.Compare(
            left=left, ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(value=True)]
        ):
            test = read_test(left, file)
            return test.negated() if test and isinstance(op, ast.IsNot) else test
        case ast.Compare(left=left, ops=[ast.Gt()], comparators=[ast.Constant(value=0)]):
            found = re.fullmatch(rf"torch\.({KIND})\.device_count", file.names.called(left))
            return _only(found[1]) if found else None
        case ast.BoolOp(op=op, values=values):
            is_and = isinstance(op, ast.And)
            parts = [read_test(v, file) for v in values if not (is_and and _is_precaution(v, file))]
            tests = [part for part in parts if part]
            if tests and len(tests) == len(parts):
                combine = frozenset.intersection if is_and else frozenset.union
                return DeviceTest(
                    frozenset.union(*(test.kinds for test in tests)),
                    combine(*(test.true_on for test in tests)),
                    any(test.is_vega for test in tests),
                )
    return None


def is_too_early(node: ast.AST, file: Rewriter) -> bool:
    """Whether selecting a device here may start the driver before the program is ready for it.

    Under a test for a device it cannot be, since that test has started the driver.
    """
    is_early = file.module in file.project.imported_early
    if not is_early and file.source.start(node) >= file.last_moment_to_start:
        return False
    return not is_under_test(node, file)


def is_under_test(node: ast.AST, file: Rewriter) -> bool:
    """Whether the node lies in a branch that asks which device there is."""
    branches = (n for n in file.source.ancestors(node) if isinstance(n, ast.If | ast.IfExp))
    return any(read_test(part, file) for each in branches for part in ast.walk(each.test))


def is_one_of_several(node: ast.AST, file: Rewriter) -> bool:
    """Whether it names another vendor, in code that also knows CUDA and so means that vendor."""
    if "cuda" in file.source.of(node) + file.names.called(node) or is_under_test(node, file):
        return False
    return scope_knows_cuda(node, file)


def scope_knows_cuda(node: ast.AST, file: Rewriter) -> bool:
    """Whether the code around the node names CUDA, or did before an earlier run."""
    scope = file.names.scope(node)
    text = file.source.text if scope is file.source.tree else file.source.of(scope)
    return "cuda" in text or f"{file.new_names['polyaccel']}." in text
