"""How long `polyaccel migrate` takes on 100,000 generated lines, against a plain pass of LibCST.

Every file needs rewriting, and one line in four is part of a rewrite: far more than in real code.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import OURS, Case, Contender, Settings, Target

_HEAD = "import torch\nimport vega\nfrom torch.cuda.amp import autocast\n"
_CLASS = '''

class Block{n}(torch.nn.Module):
    """A layer and its training step."""

    def __init__(self, width={n}, depth=2):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(depth))
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def step(self, x, y, optimizer):
        if vega.is_gpu_device():
            x, y = x.cuda(), y.cuda()
        elif vega.is_npu_device():
            x, y = x.npu(), y.npu()
        with autocast():
            for index, layer in enumerate(self.layers):
                x = x + torch.relu(layer(x)) / (index + {n})
        loss = ((x - y) ** 2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if loss.item() > {n}:
            print(f"a large loss: {{loss.item():.3f}}")
        return {{"loss": loss.item(), "count": len(x)}}
'''
_CLASSES_IN_FILE = 20
_LIBCST = "LibCST: parse, visit and print, one core"
_PLAIN_PASS = """
import pathlib, sys, libcst
files = list(pathlib.Path(sys.argv[1]).glob("*.py"))
keep = libcst.CSTTransformer()
print(len([libcst.parse_module(file.read_bytes()).visit(keep).code for file in files]))
"""


def write_tree(folder: Path, lines: int) -> int:
    """Fill the folder with at least that many lines, and return the number of files."""
    count = lines // (_CLASS.count("\n") * _CLASSES_IN_FILE)
    for file in range(count):
        numbers = range(file * _CLASSES_IN_FILE, (file + 1) * _CLASSES_IN_FILE)
        text = _HEAD + "".join(_CLASS.format(n=n) for n in numbers)
        (folder / f"module{file}.py").write_text(text)
    return count


def cases(settings: Settings) -> Iterator[Case]:
    lines = 2_000 if settings.quick else 100_000
    with tempfile.TemporaryDirectory() as folder:
        files = write_tree(Path(folder), lines)

        def run(*words: str):
            return json.loads(subprocess.check_output([sys.executable, *words, folder]))

        def is_complete(report) -> bool:
            expected = {"rewritten": 5 * _CLASSES_IN_FILE * files + 2 * files}
            return report["counts"] == expected | {"needs-person": 0, "cannot-move": 0}

        yield Case(
            f"`polyaccel migrate` on {lines:,} lines",
            {
                OURS: Contender(lambda: run("-m", "polyaccel", "migrate", "--json"), is_complete),
                _LIBCST: Contender(lambda: run("-c", _PLAIN_PASS), lambda count: count == files),
            },
            [Target([_LIBCST], 1, "no slower")],
            rounds=3,
        )
