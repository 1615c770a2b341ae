"""`to_device` beside accelerate and Fabric."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar
from unittest import mock

import torch
from accelerate.utils import send_to_device
from lightning_fabric.utilities.apply_func import move_data_to_device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import polyaccel
from benchmarks.harness import OURS, Case, Contender, Result, Settings, Target
from polyaccel.plugin import DeviceSpec, register_device
from polyaccel_torch import upload


def _batch(size: int, device: torch.device) -> dict:
    def some(count: int) -> list[torch.Tensor]:
        return [torch.rand(size, device=device) for _ in range(count)]

    inputs = dict(zip(("ids", "mask", "types", "positions"), some(4), strict=True))
    return {"inputs": inputs, "levels": some(4), "pair": tuple(some(2)), "targets": some(2)}


def _checker(batch, device: torch.device):
    expected, structure = tree_flatten(batch)

    def check(result) -> None:
        leaves, found = tree_flatten(result)
        assert found == structure
        for leaf, original in zip(leaves, expected, strict=True):
            assert leaf.device == device
            assert torch.equal(leaf.cpu(), original.cpu())

    return check


def _beside_peers(batch, device: torch.device, non_blocking: bool = False) -> dict[str, Contender]:
    calls = {
        OURS: lambda: polyaccel.to_device(batch, non_blocking=non_blocking),
        "accelerate": lambda: send_to_device(batch, device, non_blocking=non_blocking),
        "Fabric": lambda: move_data_to_device(batch, device),
    }
    return {name: Contender(call, _checker(batch, device)) for name, call in calls.items()}


def cases(settings: Settings) -> Iterator[Case | Result]:
    backend = polyaccel.set_backend("torch", settings.device)
    device = backend.device
    target = [Target(["accelerate", "Fabric"], 4, "4x")]
    for name, batch, targets in (
        ("12 tensors in place", _batch(64, device), target),
        ("the same, 10x the size", _batch(640, device), []),
        ("the same, 10x the leaves", [_batch(64, device) for _ in range(10)], []),
    ):
        yield Case(f"`to_device`, {name}", _beside_peers(batch, device), targets, 41, 200)
    if not backend.row.is_host and backend.supports("pinned_memory"):
        yield from _upload_cases(device, settings)
        yield from _crossing_cases(backend.kind, settings)
    else:
        yield from _host_cost_cases()


def _small_batches() -> dict[str, dict]:
    def batch(shapes) -> dict:
        return {f"feature{index}": torch.rand(shape) for index, shape in enumerate(shapes)}

    return {
        "100 small host tensors": batch([256] * 100),
        "100 small host tensors of many shapes": batch((2, n) for n in range(1, 101)),
        "3 small host tensors": batch([256] * 3),
    }


@dataclass(frozen=True, kw_only=True, eq=False)
class _NoDevice(DeviceSpec):
    """torch's meta device, where a copy costs the host its dispatch and nothing else."""

    framework: ClassVar[str] = "torch"

    def count(self) -> int:
        return 1

    def native(self, index: int) -> torch.device:
        return torch.device("meta")


class _CountCopies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._to_copy.default
        return op(*args, **(kwargs or {}))


def _host_cost_cases() -> Iterator[Case | Result]:
    """What sending a batch costs the host, without the driver's time for each copy."""
    register_device(_NoDevice(kind="meta", priority=None))
    device = polyaccel.set_backend("torch", "meta").device
    target = [Target(["accelerate"], 1, "under the peer's")]
    with mock.patch.object(upload, "_staging", lambda n, dtype: torch.empty(n, dtype=dtype)):
        for name, batch in _small_batches().items():

            def check(sent, batch=batch) -> bool:
                return all(sent[k].is_meta and sent[k].shape == batch[k].shape for k in batch)

            calls = {
                OURS: partial(polyaccel.to_device, batch, non_blocking=True),
                "accelerate": partial(send_to_device, batch, device, non_blocking=True),
            }
            contenders = {who: Contender(call, check) for who, call in calls.items()}
            yield Case(f"`to_device`, host time, {name}", contenders, target, 41, 20)
            copies = {}
            for who, call in calls.items():
                with _CountCopies() as counter:
                    call()
                assert counter.count, f"No copy of {who}'s was seen."
                copies[who] = [counter.count]
            yield Result(f"`to_device`, copies, {name}", copies, target, "launches")


def _crossing_cases(kind: str, settings: Settings) -> Iterator[Case]:
    tensor = torch.rand(2**22 if settings.quick else 2**26, device=polyaccel.get_device())

    def there_and_back(on_the_way):
        with polyaccel.use_backend("jax", kind):
            array = polyaccel.to_device(on_the_way(tensor))
        return polyaccel.to_device(on_the_way(array))

    check = partial(torch.equal, tensor)
    yield Case(
        f"{tensor.nbytes / 1e6:.0f} MB from torch to JAX and back",
        {
            OURS: Contender(lambda: there_and_back(lambda same: same), check),
            "through the host": Contender(lambda: there_and_back(polyaccel.to_numpy), check),
        },
        wait=polyaccel.synchronize,
    )


def _upload_cases(device: torch.device, settings: Settings) -> Iterator[Case]:
    for (name, batch), speedup in zip(_small_batches().items(), (3, 1, 1), strict=True):
        yield Case(
            f"`to_device`, {name}",
            _beside_peers(batch, device, non_blocking=True),
            [Target(["accelerate"], speedup, f"{speedup}x")],
            calls=20,
            wait=polyaccel.synchronize,
        )

    large = torch.rand(2**22 if settings.quick else 2**26)
    pinned, check = large.pin_memory(), _checker(large, device)
    yield Case(
        f"`to_device`, {large.nbytes / 1e6:.0f} MB from the host",
        {
            OURS: Contender(lambda: polyaccel.to_device(large, non_blocking=True), check),
            "a pinned copy": Contender(lambda: pinned.to(device, non_blocking=True), check),
            "accelerate": Contender(lambda: send_to_device(large, device), check),
        },
        [Target(["a pinned copy"], 0.9, "90% of a pinned copy")],
        wait=polyaccel.synchronize,
    )
