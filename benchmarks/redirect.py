"""A CUDA script's step under the redirect, beside the same step written for the device.

The redirect patches a whole process, so each contender has its own, and they take turns.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import polyaccel as pa
from benchmarks.harness import OURS, Result, Settings, Target

NATIVE = "written for the device"
_STEPS = """
import sys, time, torch
{prelude}
torch.manual_seed(0)
layers = torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.Adam(model.parameters())
x, y = torch.randn(32, 64), torch.randint(10, (32,))
for line in sys.stdin:
    start = time.perf_counter()
    for _ in range(int(line)):
        loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    loss = loss.item()
    print((time.perf_counter() - start) / int(line), loss, flush=True)
"""
_START = "import torch\n{prelude}\ntorch.ones(1).to(device)\n"


def _commands(folder: Path, name: str, program: str, kind: str) -> dict[str, list[str]]:
    requires = pa.set_backend("torch", kind).row.requires or "torch"
    preludes = {
        OURS: "device = torch.device('cuda')",
        NATIVE: f"import {requires}\ndevice = torch.device({kind!r})",
    }
    commands = {}
    for at, (contender, prelude) in enumerate(preludes.items()):
        script = folder / f"{name}{at}.py"
        script.write_text(program.format(prelude=prelude))
        runner = ["-m", "polyaccel.redirect"] if contender == OURS else []
        commands[contender] = [sys.executable, *runner, str(script)]
    return commands


def _steps(commands: dict[str, list[str]], env: dict[str, str], quick: bool) -> Result:
    samples: dict[str, list[float]] = {name: [] for name in commands}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        # Two processes of one program differ by a few percent, so each has several.
        workers = [
            (name, stack.enter_context(subprocess.Popen(command, env=env, **pipes)))
            for _ in range(1 if quick else 3)
            for name, command in commands.items()
        ]
        for turn in range(3 if quick else 40):
            losses = set()
            for name, worker in workers[:: 1 if turn % 2 else -1]:
                worker.stdin.write("5\n" if quick else "50\n")
                seconds, loss = worker.stdout.readline().split()
                losses.add(loss)
                samples[name] += [float(seconds)] * (turn > 0)  # The first turn warms up.
            assert len(losses) == 1, f"The contenders' losses differ: {losses}"
    return Result("redirect, a small step", samples, [Target([NATIVE], 1 / 1.03, "within 3%")])


def _start_up(commands: dict[str, list[str]], env: dict[str, str], quick: bool) -> Result:
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(1 if quick else 9):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, env=env, check=True, capture_output=True)
            samples[name].append(time.perf_counter() - start)
    native = statistics.median(samples[NATIVE])
    target = Target([NATIVE], native / (native + 0.2), "adds under 0.2 s")
    return Result("redirect, start-up", samples, [target])


def cases(settings: Settings) -> Iterator[Result]:
    env = {**os.environ, "POLYACCEL_DEVICE": settings.device}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield _steps(_commands(folder, "steps", _STEPS, settings.device), env, settings.quick)
        yield _start_up(_commands(folder, "start", _START, settings.device), env, settings.quick)
