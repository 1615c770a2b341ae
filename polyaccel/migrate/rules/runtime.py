"""The calls of `torch.cuda` and its kin: seeding, memory, waiting, and choosing a device."""

from __future__ import annotations

import ast
import re

from polyaccel.migrate.project import KIND
from polyaccel.migrate.rewriter import Rewriter, by_name, rule
from polyaccel.migrate.rules.devices import label_of
from polyaccel.migrate.rules.predicates import is_one_of_several, is_too_early

_CALL = re.compile(rf"torch\.{KIND}\.(?:memory\.|random\.)?(\w+)")
# The gap takes the device. What a device does not report is None, where CUDA gave a number.
_QUERIES = {
    "synchronize": "synchronize({})",
    "empty_cache": "empty_cache({})",
    "memory_allocated": "memory_stats({}).allocated or 0",
    "max_memory_allocated": "memory_stats({}).peak or 0",
    "memory_reserved": "memory_stats({}).reserved or 0",
    "memory_cached": "memory_stats({}).reserved or 0",
    "mem_get_info": "memory_stats({}).free, {pa}.memory_stats({}).total",
    "get_device_name": "device_info({}).name",
    "current_device": "get_backend({}).index",
}
_COUNTS_RANKS = re.compile(r"nprocs|world_size")


def _function(node: ast.AST, file: Rewriter) -> str:
    found = _CALL.fullmatch(file.names.called(node))
    return found[1] if found else ""


@rule("runtime", ast.Call, ast.Attribute)
def query(node: ast.expr, file: Rewriter) -> str | None:
    if isinstance(node, ast.Attribute):
        is_properties = _function(node.value, file) == "get_device_properties"
        form = f"device_info({{}}).{node.attr}" if node.attr in ("name", "total_memory") else None
        call, form = node.value, form if is_properties else None
    else:
        call, form = node, _QUERIES.get(_function(node, file))
    given = by_name(call, "device") if form and isinstance(call, ast.Call) else None
    if form is None or given is None:
        return None
    if form.startswith("empty_cache") and is_too_early(node, file):
        return None
    device = "".join(map(file.text, given.values()))
    text = f"{file.pa}.{form.format(device, device, pa=file.pa)}"
    return f"({text})" if "," in form else text


@rule("runtime", ast.Call)
def seed(node: ast.Call, file: Rewriter) -> str | None:
    """Only the device is seeded. `set_seed` would seed Python, NumPy and the CPU too."""
    if _function(node, file) not in ("manual_seed", "manual_seed_all") or is_too_early(node, file):
        return None
    given = by_name(node, "seed")
    function = f"{file.pa}.get_backend().row.seed"
    return file.call(node, function, [file.text(given["seed"])]) if given else None


@rule("runtime", ast.Call)
def set_device(node: ast.Call, file: Rewriter) -> str | None:
    given = by_name(node, "device") if _function(node, file) == "set_device" else None
    if not given or isinstance(given["device"], ast.UnaryOp):  # torch ignores a negative one.
        return None
    device = file.text(given["device"])
    device = file.device("") if device == file.kind else device  # A kind alone would choose anew.
    return file.call(node, f"{file.pa}.set_backend", [file.string("torch"), device])


@rule("runtime", ast.Call)
def count(node: ast.Call, file: Rewriter) -> str | None:
    """On the CPU it stays 0, unless it is a number of ranks, of which 0 would do nothing."""
    if _function(node, file) != "device_count" or is_too_early(node, file):
        return None
    if is_one_of_several(node, file):
        return None
    total = f"{file.pa}.device_count()"
    if _COUNTS_RANKS.search(label_of(node, file).lower()):
        return total
    return f"{total} if {file.on_accelerator()} else 0"
