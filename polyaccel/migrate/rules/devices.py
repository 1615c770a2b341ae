"""Names of devices: "cuda", f"cuda:{i}", `torch.device("cuda")` and bare numbers.

A string changes only where it is known to be a device. One that is kept in a variable stays a
string, with an index only if it had one, since the program may compare it or take it apart.
"""

from __future__ import annotations

import ast
import re
from enum import Enum, auto

from polyaccel.migrate.names import last_name
from polyaccel.migrate.project import KIND
from polyaccel.migrate.rewriter import Rewriter, by_name, rule
from polyaccel.migrate.rules.predicates import HOST, is_one_of_several, is_too_early, read_test

DEVICE_WORD = re.compile(r"(?i)(^|_)(device|dev|map_location)(_?(type|name|str))?$")
_NUMBER_WORD = re.compile(r"(?i)(^|_)(rank|(gpu|device)_?(id|idx|index))$")
_NAME = re.compile(rf"{KIND}(?::(0|[1-9][0-9]*))?")
_TENSOR_METHOD = re.compile(rf"to|to_empty|new_\w+|{KIND}")
_TAKES_DEVICE_FIRST = re.compile(
    rf"torch\.(Generator|set_default_device|{KIND}\.(set_device|synchronize|\w*mem\w*|get_device\w*))"
)


class Use(Enum):
    """What the program does with a value that names a device."""

    AT_ONCE = auto()  # torch takes it, in any form.
    KEPT = auto()  # It is stored, or is a parameter that needs a string.


def _outermost(node: ast.AST, file: Rewriter) -> ast.AST:
    """The expression of which the node is one possible value."""
    parent = file.source.parents[node]
    is_arm = isinstance(parent, ast.IfExp) and node is not parent.test
    is_default = isinstance(parent, ast.BoolOp) and isinstance(parent.op, ast.Or)
    return _outermost(parent, file) if is_arm or is_default else node


def label_of(node: ast.AST, file: Rewriter) -> str:
    """The variable, parameter, key or option that the value is given to."""
    node = _outermost(node, file)
    match parent := file.source.parents[node]:
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
            bases = getattr(file.names.scope(parent), "bases", [])
            return "" if any("Enum" in last_name(base) for base in bases) else last_name(target)
        case ast.arguments():
            positional = [*parent.posonlyargs, *parent.args]
            pairs = [
                *zip(positional[::-1], parent.defaults[::-1], strict=False),
                *zip(parent.kwonlyargs, parent.kw_defaults, strict=True),
            ]
            return next(name.arg for name, default in pairs if default is node)
        case ast.keyword(arg="default"):
            call = file.source.parents[parent]
            flags = [getattr(each, "value", None) for each in getattr(call, "args", [])]
            option = max((flag for flag in flags if isinstance(flag, str)), key=len, default="")
            return option.strip("-").replace("-", "_")
        case ast.keyword(arg=str(name)):
            return name
        case ast.Dict(keys=keys, values=values) if node in values:
            return str(getattr(keys[values.index(node)], "value", ""))
        case ast.Return():
            return str(getattr(file.names.scope(parent), "name", ""))
    return ""


def _is_usual_choice(node: ast.AST, file: Rewriter) -> bool:
    """`"cuda" if torch.cuda.is_available() else "cpu"`, which can only be about a device."""
    if not isinstance(node, ast.IfExp) or not read_test(node.test, file):
        return False
    return getattr(node.orelse, "value", None) == HOST or _is_usual_choice(node.orelse, file)


def _use_as_argument(
    node: ast.AST, call: ast.Call, keyword: str | None, file: Rewriter
) -> Use | None:
    function, method = file.names.called(call), last_name(call.func)
    is_torch = function.startswith("torch.")
    is_method = isinstance(call.func, ast.Attribute) and not function
    is_first = node in call.args[:1]
    if function == "torch.device":
        is_compared = isinstance(file.source.parents[call], ast.Compare)
        return None if is_compared or len(call.args + call.keywords) > 1 else Use.KEPT
    if is_method and _TENSOR_METHOD.fullmatch(method):
        return Use.AT_ONCE if keyword == "device" or (is_first and method[:3] != "new") else None
    if is_torch and (keyword in ("device", "map_location") or node in call.args[1:2]):
        return Use.AT_ONCE if keyword or function == "torch.load" else None
    if is_first and _TAKES_DEVICE_FIRST.fullmatch(function):
        return Use.KEPT if function == "torch.set_default_device" else Use.AT_ONCE
    package = function.partition(".")[0]
    if function and not is_torch and package and package not in file.project.modules:
        return None  # Another library may know no device but CUDA.
    is_named = keyword and DEVICE_WORD.search(label_of(node, file))
    return Use.KEPT if is_named or _is_usual_choice(node, file) else None


def use_of(node: ast.AST, file: Rewriter) -> Use | None:
    """How the value is used, if that shows it to be one of torch's devices."""
    node = _outermost(node, file)
    parent = file.source.parents[node]
    if isinstance(parent, ast.keyword):
        call = file.source.parents[parent]
        return (
            _use_as_argument(node, call, parent.arg, file) if isinstance(call, ast.Call) else None
        )
    if isinstance(parent, ast.Call):
        return _use_as_argument(node, parent, None, file)
    if DEVICE_WORD.search(label_of(node, file)) or _is_usual_choice(node, file):
        return Use.KEPT
    match parent:
        case ast.Assign(targets=[ast.Name() as target]):
            uses = file.names.uses(target)
            passed = [u for u in uses if isinstance(file.source.parents[u], ast.Call | ast.keyword)]
            if uses == passed and any(use_of(each, file) for each in uses):
                return Use.KEPT
    return None


def _formatted_index(node: ast.AST) -> ast.expr | None:
    """The `i` of f"cuda:{i}", however that string is put together."""
    match node:
        case (
            ast.JoinedStr(
                values=[ast.Constant(value=text), ast.FormattedValue(value=index, format_spec=None)]
            )
            | ast.BinOp(left=ast.Constant(value=text), op=ast.Add(), right=index)
        ):
            gap = ""
        case ast.BinOp(left=ast.Constant(value=text), op=ast.Mod(), right=index):
            gap = "%[dis]"
        case ast.Call(
            func=ast.Attribute(value=ast.Constant(value=text), attr="format"), args=[index]
        ):
            gap = r"\{0?(:d)?\}"
        case _:
            return None
    if isinstance(index, ast.Tuple | ast.Starred) or not re.fullmatch(f"{KIND}:{gap}", str(text)):
        return None
    return index


def _as_integer(index: ast.expr, file: Rewriter) -> str:
    match index, file.names.value(index):
        case ast.Call(func=ast.Name(id="str"), args=[inner]), _:
            return _as_integer(inner, file)
        case _, ast.Constant(value=int()) | ast.Call(func=ast.Name(id="int")):
            return file.text(index)
    return f"int({file.text(index)})"


def _may_keep(node: ast.AST, file: Rewriter) -> bool:
    """Whether the selected device may be stored in place of this name."""
    branches = [n for n in file.source.ancestors(node) if isinstance(n, ast.If | ast.IfExp)]
    if branches and is_one_of_several(node, file):
        return False
    if isinstance(choice := file.source.parents[node], ast.IfExp):
        words = [getattr(arm, "value", None) for arm in (choice.body, choice.orelse)]
        if any(isinstance(w, str) and not re.match(f"{KIND}|{HOST}|meta", w) for w in words):
            return False  # The other choice shows that it is no device.
    return "torch" in file.source.text and not is_too_early(node, file)


@rule("device", ast.Constant, ast.JoinedStr, ast.BinOp, ast.Call)
def device_name(node: ast.expr, file: Rewriter) -> str | None:
    index = None
    if isinstance(node, ast.Constant):
        if not isinstance(node.value, str) or not (found := _NAME.fullmatch(node.value)):
            return None
        index = found[1]
    elif formatted := _formatted_index(node):
        if isinstance(node, ast.JoinedStr) and node.lineno != node.end_lineno:
            return None  # Python 3.11 may misplace its parts.
        index = _as_integer(formatted, file)
    else:
        return None
    use = use_of(node, file)
    if use is Use.AT_ONCE:
        return file.device(index)
    if use is None or not _may_keep(node, file):
        return None
    if index is None:
        return file.kind
    is_wrapped = file.names.called(file.source.parents[_outermost(node, file)]) == "torch.device"
    return file.device(index) if is_wrapped else f"str({file.device(index)})"


@rule("device", ast.Call)
def device_object(node: ast.Call, file: Rewriter) -> str | None:
    """`torch.device(...)`, where the new text is a device already."""
    given = by_name(node, "type", "index") if file.names.called(node) == "torch.device" else None
    if not given or "type" not in given or isinstance(file.source.parents[node], ast.Compare):
        return None
    kind = given["type"]
    if "index" in given or isinstance(getattr(kind, "value", None), int) or _is_number(kind):
        if "index" in given and not re.fullmatch(KIND, str(getattr(kind, "value", ""))):
            return None
        is_safe = use_of(node, file) is Use.AT_ONCE or _may_keep(node, file)
        return file.device(file.text(given.get("index", kind))) if is_safe else None
    if not file.has_rewrite([kind]):
        return None
    text = file.text(kind)
    if text == file.kind:
        return file.device() if use_of(node, file) is Use.AT_ONCE else None
    is_device = re.fullmatch(rf"{file.pa}\.get_device\(((?! if ).)*\)", text)
    return text if is_device else None


def _is_number(node: ast.AST) -> bool:
    """Whether it may be a device's number. If it is a device, `get_device` gives it back."""
    if isinstance(node, ast.Constant):
        return type(node.value) is int
    return bool(_NUMBER_WORD.search(last_name(node)))


@rule("device", ast.Constant, ast.Name, ast.Attribute, ast.Call)
def device_number(node: ast.expr, file: Rewriter) -> str | None:
    """`x.to(0)` and `x.to(rank)`, where a number means CUDA; and a call that gives the device."""
    function = file.names.called(node)
    is_current = re.fullmatch(
        rf"torch\.{KIND}\.current_device|(.*\.)?vega\..*get_devices", function
    )
    value = file.names.value(node)
    is_number = (
        _is_number(node) or _is_number(value) or "current_device" in file.names.called(value)
    )
    if not (is_current or is_number) or use_of(node, file) is not Use.AT_ONCE:
        return None
    if is_current:
        return file.device()
    outer = next(each for each in file.source.ancestors(node) if isinstance(each, ast.Call))
    if re.search(rf"(^|\.){KIND}(\.|$)", file.names.called(outer) or last_name(outer.func)):
        return None  # The rule for that call passes the number on.
    return file.device(file.source.of(node))
