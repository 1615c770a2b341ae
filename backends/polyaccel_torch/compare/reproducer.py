"""Writes a script that repeats one call of an op, and needs only torch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

_LOAD = """
if not hasattr(torch, DEVICE):
    importlib.import_module({requires!r})  # It registers the device.
"""
_START = """\
# {title!r}
# Exits with 1 while the device gets this call wrong. Its data is in the .pt file beside it.
import importlib
import sys
from math import inf, nan
from pathlib import Path

import torch

DEVICE = {device!r}
{load}
saved = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)


def run(device):
    # Each tensor has the strides and the offset that it had in the program.
    t = [
        memory.to(device if on_device else "cpu", copy=True).as_strided(*layout)
        for memory, layout, on_device in saved["tensors"]
    ]
    arguments = {{{arguments}
    }}
    result = torch.ops.{overload}(**arguments)
    outputs = []
    for value in [*(arguments[name] for name in {written!r}), result]:
        outputs += value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    return outputs, t

"""
_CHECK_VALUES = """
got = torch.as_tensor(run(DEVICE)[0][{output}]).cpu()
expected, allowed = saved["expected"], saved["allowed"]
got = (torch.view_as_real(got) if got.is_complex() else got).to(expected.dtype)
same = (got == expected) | (got.isnan() & expected.isnan())
error = (got.double() - expected.double()).abs().nan_to_num(inf, inf)
if not expected.is_floating_point():
    error = error.clamp_min(1)
share = torch.where(same | (error > 0) & allowed.isinf(), 0, error / allowed).flatten()
worst = share.argmax()
print(f"element {{worst}} is {{got.flatten()[worst]}}, and should be {{expected.flatten()[worst]}}")
is_wrong = bool(share.max() > 1 or share.square().mean().sqrt() > {average!r})
print("WRONG" if is_wrong else "right")
sys.exit(int(is_wrong))
"""
_CHECK_FORM = """
(got, inputs), (expected, host_inputs) = run(DEVICE), run("cpu")
for one, other in zip(got, expected):
    if isinstance(other, torch.Tensor):
        assert one.shape == other.shape, f"The shape is {one.shape}, not {other.shape}."
assert got[0].dtype == expected[0].dtype, f"The dtype is {got[0].dtype}, not {expected[0].dtype}."
for one, other in zip(inputs, host_inputs):
    if not any(one is output for output in got):
        torch.testing.assert_close(one.cpu(), other, equal_nan=True, msg="An input was changed.")
print("right")
"""


class SavedCall(NamedTuple):
    """An op, its arguments on the device and as they were on the host, and those that it writes."""

    overload: Any
    given: dict[str, Any]
    copies: dict[str, Any]
    written: Sequence[str]


def _laid_out(tensor: torch.Tensor, copy: torch.Tensor) -> tuple[Any, ...]:
    """Memory that holds `copy`'s values in `tensor`'s layout, since a kernel may fail on that."""
    if tensor.shape != copy.shape:  # An `out=` that the op has resized.
        return copy.flatten().clone(), (list(copy.shape), copy.contiguous().stride(), 0), True
    shape, strides, offset = list(tensor.shape), tensor.stride(), int(tensor.storage_offset()) % 64
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = copy.new_zeros(offset + max(last, 0) + 1)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    memory.as_strided(shape, strides, offset)[once] = copy[once]
    return memory, (shape, strides, offset), tensor.device.type != "cpu"


def write(
    script: Path,
    title: str,
    call: SavedCall,
    device: str,
    requires: str | None,
    check: dict[str, Any] | None,
) -> None:
    """Write the script, and the tensors beside it."""
    tensors: list[tuple[Any, ...]] = []
    numbers: dict[int, int] = {}

    def source(value: Any, copy: Any) -> str:
        if isinstance(value, torch.Tensor):
            if numbers.setdefault(id(value), len(tensors)) == len(tensors):
                tensors.append(_laid_out(value, copy))
            return f"t[{numbers[id(value)]}]"
        if isinstance(value, list | tuple):
            return f"[{', '.join(itertools.starmap(source, zip(value, copy, strict=True)))}]"
        if isinstance(value, torch.Generator):
            return "None"
        return "device" if isinstance(value, torch.device) else repr(value)

    arguments = "".join(
        f"\n        {name!r}: {source(value, call.copies[name])},"
        for name, value in call.given.items()
    )
    text = _START.format(
        title=title,
        device=device,
        load=_LOAD.format(requires=requires) if requires else "",
        arguments=arguments,
        overload=call.overload,
        written=[name for name in call.written if name in call.given],
    )
    saved: dict[str, Any] = {"tensors": tensors}
    if check:
        saved |= {name: torch.from_numpy(np.array(check[name])) for name in ("expected", "allowed")}
    with script.with_suffix(".pt").open("wb") as file:
        torch.save(saved, file)
    script.write_text(text + (_CHECK_VALUES.format(**check) if check else _CHECK_FORM), "utf-8")
