"""What rewritten code comes to when the CPU is selected. Two arms are compared by it."""

from __future__ import annotations

import ast
import re

from polyaccel.migrate.names import last_name
from polyaccel.migrate.rules.tensor_types import DTYPES

_CPU = "'cpu'"
_LEGACY = {dtype: name for name, dtype in DTYPES.items()}


class OnHost(ast.NodeTransformer):
    """Turns the selected device into "cpu", and drops each move and call that then does nothing.

    Args:
        pa: polyaccel's name in the code.
        drop_cpu_calls: Drop `.cpu()` too.
    """

    def __init__(self, pa: str, drop_cpu_calls: bool) -> None:
        self._pa = pa
        self._drop_cpu_calls = drop_cpu_calls
        # An index that is computed may fail, or be missing, where the program expects no device.
        self._device = re.compile(
            rf"{pa}\.get_device\(\d*\)|{_CPU}\.type|(str|\w+\.device)\({_CPU}\)"
        )
        self._idle = re.compile(
            rf"{pa}\.(synchronize|empty_cache)\(\)|{pa}\.get_backend\(\)\.row\.seed\([\w.]+\)"
            rf"|{pa}\.set_backend\('torch', (\d+|{_CPU})\)|[\w.]+"
        )

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        text = ast.unparse(node) if node.attr in ("type", "collectives") else ""
        if text == f"{self._pa}.get_backend().row.collectives":
            return ast.Constant("gloo")
        return ast.Constant("cpu") if self._device.fullmatch(text) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        names_device = last_name(node.func) in ("get_device", "device", "str")
        if names_device and self._device.fullmatch(ast.unparse(node)):
            return ast.Constant("cpu")
        function = node.func
        if not isinstance(function, ast.Attribute):
            return node
        if ast.unparse(function) == f"{self._pa}.to_device":
            return node.args[0]
        is_factory = ast.unparse(function).startswith("torch.") or function.attr.startswith("new_")
        if is_factory or function.attr == "to":
            node.keywords = [k for k in node.keywords if ast.unparse(k) != f"device={_CPU}"]
        if function.attr == "to":
            node.args = [each for each in node.args if ast.unparse(each) != _CPU]
            node.keywords = [each for each in node.keywords if each.arg != "non_blocking"]
        is_move = function.attr == "to" or (function.attr == "cpu" and self._drop_cpu_calls)
        if is_move and not node.args and not node.keywords:
            return function.value
        match function.attr, node.keywords:
            case "empty", [ast.keyword(arg="dtype", value=ast.Attribute(attr=dtype))]:
                if dtype in _LEGACY:
                    function.attr, node.keywords = _LEGACY[dtype], []
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        self.generic_visit(node)
        return None if list(map(ast.unparse, node.targets)) == [ast.unparse(node.value)] else node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        self.generic_visit(node)
        return None if self._idle.fullmatch(ast.unparse(node)) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        return None
