"""`x.cuda()`, `x.npu()` and their kin.

They become `x.to(device)`, which on CUDA is the very same call. `to_device` is not: it would cut
a parameter from the graph, and copy a batch object that moves in place.
"""

from __future__ import annotations

import ast
import re

from polyaccel.migrate.names import last_name
from polyaccel.migrate.project import KINDS
from polyaccel.migrate.rewriter import Rewriter, by_name, rule

_TORCH_LOOKALIKES = {"paddle", "oneflow", "jittor", "megengine"}


def receiver_of_move(node: ast.AST) -> ast.expr | None:
    """The `x` of `x.cuda(...)`."""
    match node:
        case ast.Call(func=ast.Attribute(value=receiver, attr=name)) if name in KINDS:
            return receiver
    return None


def _is_made_by_torch(node: ast.expr, file: Rewriter) -> bool:
    node = file.names.value(node)
    while isinstance(node, ast.Call) and not file.names.called(node):
        if not isinstance(node.func, ast.Attribute):
            return False
        node = node.func.value
    return file.names.called(node).startswith("torch.") and file.names.called(node) != "torch.load"


def _may_be_another_class(file: Rewriter) -> bool:
    """Whether the file can see a class whose `cuda` method is not torch's."""
    words = {file.module}
    for alias in file.names.aliases:
        words.update(file.names.imported(alias).split("."))
    movers = file.project.own_movers
    return not words.isdisjoint({*movers, *movers.values(), *_TORCH_LOOKALIKES})


def _is_torch_value(receiver: ast.expr, file: Rewriter) -> bool:
    if file.names.resolve(receiver).startswith("torch"):  # As in torch.Tensor.cuda(x).
        return False
    if isinstance(receiver, ast.Name) and any(
        isinstance(binding, ast.alias | ast.ClassDef)
        for binding in file.names.bindings(receiver.id, receiver)
    ):
        return False
    called = receiver.func if isinstance(receiver, ast.Call) else receiver
    in_loader = any(
        isinstance(outer, ast.keyword) and outer.arg == "map_location"
        for outer in file.source.ancestors(receiver)
    )
    if in_loader or last_name(called).endswith("storage"):  # Its `to` has another signature.
        return False
    return not _may_be_another_class(file) or _is_made_by_torch(receiver, file)


@rule("move", ast.Call)
def move(node: ast.Call, file: Rewriter) -> str | None:
    receiver = receiver_of_move(node)
    if receiver is None or not _is_torch_value(receiver, file):
        return None
    given = by_name(node, "device", "non_blocking", "memory_format")
    if given is None or isinstance(getattr(given.get("device"), "value", None), bool):
        return None
    index = given.pop("device", None)
    is_current = index is None or (isinstance(index, ast.Constant) and index.value is None)
    device = file.device(None if index is None or is_current else file.text(index))
    options = [f"{name}={file.operand(value)}" for name, value in given.items()]
    return file.method(node, "to", [device, *options])


@rule("move", ast.Call)
def array_move(node: ast.Call, file: Rewriter) -> str | None:
    """NumPy's float64 is seldom a choice, so an array goes by `to_device`, which narrows it."""
    if not isinstance(node.func, ast.Attribute) or node.keywords:
        return None
    receiver, made = node.func.value, file.names.value(node.func.value)
    if file.names.called(made) != "torch.from_numpy":
        return None
    if re.search("float64|double", file.source.of(made)):
        return None
    is_named = node.func.attr == "to" and len(node.args) == 1 and file.has_rewrite(node.args)
    is_current = file.text(node.args[0]) == file.device() if is_named else not node.args
    if not is_current or not (is_named or receiver_of_move(node)):
        return None
    kind = [file.kind] if file.device() == file.kind else []
    return f"{file.pa}.to_device({', '.join([file.text(receiver), *kind])})"


@rule("move", ast.Lambda)
def storage_function(node: ast.Lambda, file: Rewriter) -> str | None:
    """`map_location=lambda storage, location: storage.cuda(i)` means that device."""
    match file.source.parents[node], node.args.args, node.body:
        case ast.keyword(arg="map_location"), [storage, location], ast.Call() as call:
            given = by_name(call, "device")
            if given is None or last_name(receiver_of_move(call)) != storage.arg:
                return None
            if "device" not in given:
                return file.device()
            if {storage.arg, location.arg}.isdisjoint(map(last_name, ast.walk(given["device"]))):
                return file.device(file.text(given["device"]))
    return None
