"""The process group's engine, and the devices of `DistributedDataParallel`."""

from __future__ import annotations

import ast
import re

from polyaccel.migrate.rewriter import Rewriter, rule
from polyaccel.migrate.rules.devices import label_of
from polyaccel.migrate.rules.predicates import is_too_early

ENGINE = re.compile(r"(torch\.distributed\.Backend\.)?(nccl|hccl|cncl|mccl|xccl|NCCL|HCCL|XCCL)")


@rule("engine", ast.Constant, ast.Attribute)
def engine(node: ast.expr, file: Rewriter) -> str | None:
    name = node.value if isinstance(node, ast.Constant) else file.names.resolve(node)
    if not isinstance(name, str) or not ENGINE.fullmatch(name) or is_too_early(node, file):
        return None
    call = next((each for each in file.source.ancestors(node) if isinstance(each, ast.Call)), None)
    function = file.names.called(call) if call else ""
    if function and not function.startswith("torch.") and function[0] != ".":
        return None
    value: ast.AST = node
    while isinstance(file.source.parents[value], ast.IfExp):
        value = file.source.parents[value]
    is_first = call and function.endswith(".init_process_group") and value in call.args[:1]
    if is_first or label_of(node, file).lower().endswith("backend"):
        return f"{file.pa}.get_backend().row.collectives"
    return None


def is_ddp_device(node: ast.AST, file: Rewriter) -> bool:
    """Whether the node is the `device_ids` or the `output_device` of torch's wrapper."""
    keyword = file.source.parents.get(node)
    if not isinstance(keyword, ast.keyword) or keyword.arg not in ("device_ids", "output_device"):
        return False
    function = file.names.called(file.source.parents[keyword])
    return function.startswith("torch.") and function.endswith(".DistributedDataParallel")


@rule("ddp-devices", ast.List, ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Call)
def ddp_devices(node: ast.expr, file: Rewriter) -> str | None:
    """A number means CUDA there, and a model on the CPU must be given none."""
    if not is_ddp_device(node, file):
        return None
    call = file.source.parents[file.source.parents[node]]
    options = {keyword.arg: keyword.value for keyword in getattr(call, "keywords", ())}
    match options.get("device_ids"):
        case ast.List(elts=[index]) as devices if not isinstance(index, ast.Starred):
            if node is not devices and ast.dump(node) != ast.dump(index):
                return None
            if file.names.called(index) == "polyaccel.get_device":
                return None
            device = file.device(file.text(index))
            new = f"[{device}]" if node is devices else device
            return f"{new} if {file.on_accelerator()} else None"
    return None
