"""Autocast and `GradScaler`. On the CPU both stay off, as CUDA's turn themselves off there."""

from __future__ import annotations

import ast
import re

from polyaccel.migrate.project import KIND, KINDS
from polyaccel.migrate.rewriter import Rewriter, by_name, rule
from polyaccel.migrate.rules.predicates import is_too_early

_OWN = re.compile(rf"torch\.{KIND}\.amp\.(?:autocast_mode\.|grad_scaler\.)?(\w+)")
_AUTOCAST = ("torch.autocast", "torch.amp.autocast", "torch.amp.autocast_mode.autocast")
_SCALER = ("torch.GradScaler", "torch.amp.GradScaler", "torch.amp.grad_scaler.GradScaler")
_SCALING = ("init_scale", "growth_factor", "backoff_factor", "growth_interval", "enabled")


def _is_vendors(node: ast.AST, name: str, file: Rewriter) -> bool:
    found = _OWN.fullmatch(file.names.resolve(node))
    return found is not None and found[1] == name


def _is_kind(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and node.value in KINDS


def _as_keywords(given: dict[str, ast.expr], file: Rewriter) -> dict[str, str]:
    return {name: f"{name}={file.text(value)}" for name, value in given.items()}


@rule("amp", ast.Call)
def autocast(node: ast.Call, file: Rewriter) -> str | None:
    if _is_vendors(node.func, "autocast", file):
        given = by_name(node, "enabled", "dtype", "cache_enabled")
        function, defaults = f"{file.torch}.autocast", {"dtype": f"dtype={file.torch}.float16"}
    elif file.names.called(node) in _AUTOCAST:
        given = by_name(node, "device_type", "dtype", "enabled", "cache_enabled")
        function, defaults = file.source.of(node.func), {}
        if given is None or not _is_kind(given.pop("device_type", None)):
            return None
    else:
        return None
    is_decorator = node in getattr(file.source.parents[node], "decorator_list", ())
    if given is None or (is_decorator and is_too_early(node, file)):
        return None
    if getattr(given.get("enabled"), "value", None) is False:
        return file.call(node, function, [file.kind, *_as_keywords(given, file).values()])
    options = _as_keywords(given, file)
    options |= {name: text for name, text in defaults.items() if name not in options}
    asked = given.get("enabled")
    is_always = asked is None or getattr(asked, "value", None) is True
    condition = "" if asked is None or is_always else f"{file.operand(asked)} and "
    options["enabled"] = f"enabled={condition}{file.on_accelerator()}"
    return file.call(node, function, [file.kind, *options.values()])


@rule("amp", ast.Call)
def scaler(node: ast.Call, file: Rewriter) -> str | None:
    """torch's own does not work on every device, so the row makes it."""
    if _is_vendors(node.func, "GradScaler", file):
        given = by_name(node, *_SCALING)
    elif file.names.called(node) in _SCALER:
        given = by_name(node, "device", *_SCALING)
        if given is not None and "device" in given and not _is_kind(given.pop("device")):
            return None
    else:
        return None
    if given is None:
        return None
    function = f"{file.pa}.get_backend().row.grad_scaler"
    return file.call(node, function, list(_as_keywords(given, file).values()))


@rule("amp", ast.Call, ast.Attribute, ast.Name)
def custom_function(node: ast.expr, file: Rewriter) -> str | None:
    """The decorators `custom_fwd` and `custom_bwd`."""
    if node not in getattr(file.source.parents[node], "decorator_list", ()):
        return None
    function = node.func if isinstance(node, ast.Call) else node
    given = by_name(node, "cast_inputs") if isinstance(node, ast.Call) else {}
    for name in ("custom_fwd", "custom_bwd"):
        if given is not None and _is_vendors(function, name, file) and not is_too_early(node, file):
            options = [f"device_type={file.kind}", *_as_keywords(given, file).values()]
            return f"{file.torch}.amp.{name}({', '.join(options)})"
    return None
