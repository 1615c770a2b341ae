"""What `compare` costs beside the plain step of a small transformer, and its memory over steps.

Without an accelerator the device is simnpu, whose kernels are the host's. Where their results are
equal there is little to judge, so it is also timed with kernels that round in their own way.
"""

from __future__ import annotations

from collections.abc import Iterator

import psutil
import torch

import polyaccel as pa
from benchmarks.harness import OURS, Case, Contender, Result, Settings, Target

_PLAIN = "the plain step"


def _training_step(device: torch.device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(512, 128),
        torch.nn.TransformerEncoder(layer, 2),
        torch.nn.Linear(128, 512),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(512, (8, 64)).to(device)

    def step():
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _is_clean(report) -> bool:
    return report.compared > 100 and not report.differences


def _memory(step, steps: int) -> Result:
    """The process's memory in the first and the last quarter of one long comparison."""
    sizes = []
    with pa.compare() as report:
        for _ in range(steps):
            step()
            sizes.append(psutil.Process().memory_info().rss)
    assert _is_clean(report)
    return Result(
        f"memory late in {steps} compared steps",
        {OURS: sizes[-steps // 4 :], "early in them": sizes[: steps // 4]},
        [Target(["early in them"], 1 / 1.02, "within 2%")],
        "bytes",
    )


def cases(settings: Settings) -> Iterator[Case | Result]:
    is_simulated = settings.device == "cpu"
    step = _training_step(
        pa.set_backend("torch", "simnpu" if is_simulated else settings.device).device
    )
    kernels = (
        {", simnpu": False, ", simnpu with its own rounding": True} if is_simulated else {"": None}
    )
    for label, own_rounding in kernels.items():
        if is_simulated:
            torch.simnpu.settings.own_rounding = own_rounding
        yield Case(
            f"a transformer's step under `compare`{label}",
            {
                OURS: Contender(lambda: pa.compare(step), _is_clean),
                _PLAIN: Contender(step, lambda loss: 0 < loss < 10),
            },
            [Target([_PLAIN], 1 / 5, "within 5x")],
            wait=pa.synchronize,
        )
    yield _memory(step, 4 if settings.quick else 100)
