"""What importing and selecting cost, each sample in a new interpreter."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import OURS, Result, Settings, Target

_IMPORT = """
import sys, time
start = time.perf_counter()
module = __import__(sys.argv[1])
print(time.perf_counter() - start)
assert module.__version__
"""
_SELECT = """
import sys, time
start = time.perf_counter()
import torch
imported = time.perf_counter()
import polyaccel
backend = polyaccel.set_backend("torch", sys.argv[1])
print([imported - start, time.perf_counter() - imported])
assert isinstance(backend.device, torch.device)
"""


def _run(code: str, argument: str):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # Or it would time the compiler.
    return json.loads(subprocess.check_output([sys.executable, "-c", code, argument], env=env))


def cases(settings: Settings) -> Iterator[Result]:
    rounds = range(1 if settings.quick else 9)
    _run(_SELECT, settings.device)  # Writes the bytecode caches, as an install does.
    ours, numpy = zip(*((_run(_IMPORT, OURS), _run(_IMPORT, "numpy")) for _ in rounds), strict=True)
    yield Result(
        "`import polyaccel`",
        {OURS: ours, "`import numpy`": numpy},
        [Target(["`import numpy`"], 1, "no slower")],
    )
    torch, ours = zip(*(_run(_SELECT, settings.device) for _ in rounds), strict=True)
    yield Result(
        "import and `set_backend`, after torch",
        {OURS: ours, "`import torch`": torch},
        [Target(["`import torch`"], 1 / 0.03, "under 3%")],
    )
