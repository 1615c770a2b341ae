"""The legacy tensor types, such as `torch.cuda.FloatTensor`."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from polyaccel.migrate.project import KIND
from polyaccel.migrate.rewriter import Rewriter, rule
from polyaccel.migrate.rules.predicates import read_test

DTYPES = {
    "BFloat16Tensor": "bfloat16",
    "BoolTensor": "bool",
    "ByteTensor": "uint8",
    "CharTensor": "int8",
    "DoubleTensor": "float64",
    "FloatTensor": "float32",
    "HalfTensor": "float16",
    "IntTensor": "int32",
    "LongTensor": "int64",
    "ShortTensor": "int16",
}
_TYPE = re.compile(rf"torch\.{KIND}\.({'|'.join(DTYPES)})")


class _LegacyType(NamedTuple):
    """A type's name; and the flag, if there is one, without which it is the CPU's."""

    name: str
    flag: ast.Name | None = None


def _written_type(node: ast.AST, file: Rewriter) -> _LegacyType | None:
    """`torch.cuda.FloatTensor`, alone or as `... if cuda else torch.FloatTensor`."""
    if not isinstance(node, ast.IfExp):
        text = node.value if isinstance(node, ast.Constant) else file.names.resolve(node)
        return _LegacyType(found[1]) if (found := _TYPE.fullmatch(str(text))) else None
    chosen = _written_type(node.body, file)
    other = file.names.resolve(node.orelse)
    if other == "torch.Tensor" and "set_default_" not in file.source.text:
        other = "torch.FloatTensor"
    if not chosen or chosen.flag or other != f"torch.{chosen.name}":
        return None
    if test := read_test(node.test, file):
        return chosen if test.true_on == test.kinds != {"cpu"} else None
    is_flag = isinstance(node.test, ast.Name) and len(file.names.bindings(node.test.id, node)) == 1
    return chosen._replace(flag=node.test) if isinstance(node.test, ast.Name) and is_flag else None


def _is_rewritable_use(use: ast.Name, flag: ast.Name | None, file: Rewriter) -> bool:
    bindings = file.names.bindings
    if flag and bindings(flag.id, use) is not bindings(flag.id, flag):
        return False
    match call := file.source.parents[use]:
        case ast.Call(func=function, keywords=[]) if function is use:
            return file.is_open(call)
        case ast.Call(func=ast.Attribute(attr="type"), args=[_], keywords=[]):
            return file.is_open(call)
    return False


def _aliased_type(value: ast.AST, file: Rewriter) -> _LegacyType | None:
    """The type in `Tensor = <type>`, if every use of that name can be rewritten with it."""
    match file.source.parents[value]:
        case ast.Assign(targets=[ast.Name() as target]) if not isinstance(value, ast.Constant):
            found, scope = _written_type(value, file), file.names.scope(target)
        case _:
            return None
    if not found or isinstance(scope, ast.ClassDef) or not file.is_open(value):
        return None
    if scope is file.source.tree and file.project.may_export(file.module, target.id):
        return None
    if len(file.names.bindings(target.id, target)) > 1:
        return None
    uses = file.names.uses(target)
    return found if uses and all(_is_rewritable_use(u, found.flag, file) for u in uses) else None


def _type_of(node: ast.expr, file: Rewriter) -> _LegacyType | None:
    value = file.names.value(node)
    return _written_type(node, file) if value is node else _aliased_type(value, file)


def _device(legacy: _LegacyType, file: Rewriter) -> str:
    if legacy.flag is None:
        return file.device()
    return f"{file.device()} if {legacy.flag.id} else {file.string('cpu')}"


def _are_sizes(arguments: list[ast.expr]) -> bool:
    if any(isinstance(each, ast.Starred) for each in arguments):
        return False
    return len(arguments) > 1 or [type(getattr(a, "value", None)) for a in arguments] == [int]


@rule("tensor-type", ast.Attribute, ast.Name, ast.IfExp)
def alias(node: ast.expr, file: Rewriter) -> str | None:
    """The name now holds the CPU's type, and each use of it says the device."""
    legacy = _aliased_type(node, file)
    return f"{file.torch}.{legacy.name}" if legacy else None


@rule("tensor-type", ast.Call)
def constructor(node: ast.Call, file: Rewriter) -> str | None:
    legacy = _type_of(node.func, file)
    if legacy is None or node.keywords:
        return None
    arguments, device = [file.text(each) for each in node.args], _device(legacy, file)
    is_alias = file.names.value(node.func) is not node.func
    if _are_sizes(node.args) and not is_alias:
        options = [f"dtype={file.torch}.{DTYPES[legacy.name]}", f"device={device}"]
        return file.call(node, f"{file.torch}.empty", [*arguments, *options])
    function = file.source.of(node.func) if is_alias else f"{file.torch}.{legacy.name}"
    return f"{file.call(node, function, arguments)}.to({device})"


@rule("tensor-type", ast.Call)
def cast(node: ast.Call, file: Rewriter) -> str | None:
    """`x.type(torch.cuda.FloatTensor)`."""
    match node:
        case ast.Call(func=ast.Attribute(attr="type"), args=[argument], keywords=[]):
            if legacy := _type_of(argument, file):
                dtype = f"{file.torch}.{DTYPES[legacy.name]}"
                return file.method(node, "to", [_device(legacy, file), dtype])
    return None
