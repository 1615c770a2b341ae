"""With `--device`: the lines that need something that this device lacks."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from polyaccel.migrate.findings import Note
from polyaccel.migrate.names import last_name
from polyaccel.migrate.rewriter import Rewriter
from polyaccel.migrate.source import line_of
from polyaccel.plugin import DeviceSpec

# For each capability: the attributes of torch, and the methods of a tensor, that need it.
_NEEDS = {
    "float64": ("float64|double|DoubleTensor", "double"),
    "int64": ("int64|long|LongTensor", "long"),
    "complex": (r"complex\d*|cfloat|cdouble|view_as_complex|polar|fft", "cfloat|cdouble"),
    "sparse": (r"sparse\w*|spmm", r"to_sparse\w*"),
    "bf16": ("bfloat16|BFloat16Tensor", "bfloat16"),
    "fp16": ("float16|half|HalfTensor", "half"),
    "dynamic_shapes": ("nonzero|masked_select|unique|argwhere", "nonzero|masked_select"),
    "compile": ("compile", "(?!)"),
}


@dataclass(frozen=True)
class Gaps:
    """What a row says that its device cannot do. Plain data, which a worker can be sent."""

    kind: str
    lacks: frozenset[str]
    host_ops: frozenset[str]
    compiler: str | None

    @classmethod
    def of(cls, row: DeviceSpec) -> Gaps:
        ops = (re.sub(r"^aten(::|\.)|\.\w+$", "", name).strip("_") for name in row.host_ops)
        return cls(row.kind, frozenset(row.lacks), frozenset(ops), row.compiler)

    @property
    def words(self) -> str:
        """A pattern for the lines that may need one of these things."""
        needs = ["|".join(_NEEDS[name]) for name in sorted(self.lacks & _NEEDS.keys())]
        return "|".join(["compile|from_numpy", *needs, *map(re.escape, sorted(self.host_ops))])

    def find(self, file: Rewriter) -> Iterator[Note]:
        for node in file.source.parents:
            if isinstance(node, ast.Attribute | ast.Name) and (text := self._gap(node, file)):
                yield Note("lacks", line_of(node), (text,))

    def _gap(self, node: ast.Attribute | ast.Name, file: Rewriter) -> str | None:
        name, call = file.names.resolve(node), file.source.parents[node]
        is_called = isinstance(call, ast.Call) and call.func is node
        is_torch = name.startswith("torch.")
        if not is_torch and (name or isinstance(node, ast.Name) or not is_called):
            return None
        word = name.rpartition(".")[2] if is_torch else last_name(node)
        for capability in sorted(self.lacks & _NEEDS.keys()):
            if re.fullmatch(_NEEDS[capability][0 if is_torch else 1], word):
                return (
                    f"{self.kind} lacks {capability}. If this runs on the device, branch on "
                    f'polyaccel.supports("{capability}"), or use polyaccel.run_on_host.'
                )
        is_moved = last_name(file.source.parents.get(call)) == "to"
        if name == "torch.from_numpy" and is_moved and "float64" in self.lacks:
            return f"{self.kind} lacks float64, NumPy's default. polyaccel.to_device narrows it."
        if is_called and word.strip("_") in self.host_ops:
            return f"{self.kind} runs {word} on the host, which is slow in a training loop."
        is_chosen = any(keyword.arg == "backend" for keyword in getattr(call, "keywords", ()))
        if name == "torch.compile" and self.compiler not in (None, "inductor") and not is_chosen:
            return (
                f"{self.kind} compiles with {self.compiler}. Pass "
                "backend=polyaccel.get_backend().row.compiler."
            )
        return None
