"""How much of a device's memory offloaded weights may take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polyaccel.plugin import explain_out_of_memory
from polyaccel.plugin.layouts import Setup
from polyaccel_torch.offload.weights import Weight
from polyaccel_torch.stored import IS_ALIASED, drop_all_copies

# As shares of the device's memory:
_GROUP = 1 / 8  # What comes to the device at once, unless it is one layer.
_FULL = 3 / 4  # Nothing is fetched ahead beyond this.
_KEPT_FULL = 9 / 10  # Inference fills this much, and leaves the rest for fragments.


def capacity_of(setup: Setup) -> float:
    """The memory that this process can have; infinite if the device does not say."""
    stats = setup.row.memory_stats(setup.device.index or 0)
    if not stats.total:
        return math.inf
    module = torch.get_device_module(setup.device.type)
    share = getattr(module, "get_per_process_memory_fraction", lambda device: 1.0)(setup.device)
    left_by_others = math.inf if stats.free is None else stats.free + (stats.reserved or 0)
    return float(min(share * stats.total, left_by_others))


def largest_group(capacity: float) -> float:
    """The most bytes of weights that several layers may bring to the device together."""
    return _GROUP * capacity


class _Need(NamedTuple):
    """The most memory that a pass took, beyond what was in use, for an input of this size."""

    nbytes: int
    input_size: int


class Room:
    """One model's use of the device.

    The first pass without gradients keeps nothing, and shows how much memory such a pass needs.
    Later ones keep as many weights as fit beside that. A pass with gradients frees them all.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._capacity = capacity_of(setup)
        self.largest_group = largest_group(self._capacity)
        self._needs: dict[nn.Module, _Need] = {}
        self._kept: dict[Weight, int] = {}
        self._kept_bytes, self._may_keep = 0, 0.0

    def _stats(self) -> Any:
        return self._setup.row.memory_stats(self._setup.device.index or 0)

    @contextmanager
    def for_pass(self, module: nn.Module, first_input: Tensor | None) -> Iterator[None]:
        """A region for a call of the model, or of a part of it, from outside."""
        size = max(1, 1 if first_input is None else first_input.numel())
        is_inference = not torch.is_grad_enabled()
        need = self._needs.get(module) if is_inference else None
        if need is None:
            drop_all_copies()
        self._kept = {weight: nbytes for weight, nbytes in self._kept.items() if weight.has_copy}
        self._kept_bytes, self._may_keep = sum(self._kept.values()), 0
        in_use = (self._stats().allocated or 0) - self._kept_bytes if is_inference else 0
        if need is not None:
            wanted = need.nbytes * max(1, size / need.input_size)
            self._may_keep = _KEPT_FULL * self._capacity - in_use - wanted
            while self._kept and self._kept_bytes > self._may_keep:
                weight, nbytes = self._kept.popitem()
                self._kept_bytes -= nbytes
                weight.drop()
        try:
            yield
        except Exception as error:
            drop_all_copies()
            self._needs.clear()
            explain_out_of_memory(error)
            raise
        is_measurable = is_inference and need is None and math.isfinite(self._capacity)
        if is_measurable and (peak := self._stats().peak) is not None:
            self._needs[module] = _Need(peak - in_use, size)

    def keep_or_drop(self, weight: Weight) -> None:
        """Call it when a module has finished with a weight."""
        if IS_ALIASED in vars(weight.parameter):
            weight.drop()
        elif weight in self._kept:
            return
        elif self._kept_bytes + weight.nbytes <= self._may_keep:
            self._kept[weight] = weight.nbytes
            self._kept_bytes += weight.nbytes
        else:
            weight.drop()

    def has_space(self, nbytes: int) -> bool:
        in_use = (self._stats().allocated or 0) - self._kept_bytes
        return bool(in_use + nbytes <= _FULL * self._capacity)

    def fetch_ahead(self, weights: list[Weight]) -> None:
        """Start the copies of weights that will soon be used, if that leaves space to compute."""
        missing = [weight for weight in weights if not weight.has_copy]
        if missing and self.has_space(sum(weight.nbytes for weight in missing)):
            for weight in missing:
                weight.fetch()


def report_device(module: nn.Module, device: torch.device) -> None:
    """Make a `device` property, as transformers' models have, give where the module computes."""
    plain: Any = type(module)
    own = getattr(plain, "device", None)
    if isinstance(own, property) and not hasattr(plain, "polyaccel_device"):
        members = {
            "polyaccel_device": device,
            "device": own.getter(attrgetter("polyaccel_device")),
            "__reduce_ex__": lambda self, protocol: (object.__new__, (plain,), self.__getstate__()),
            "__module__": plain.__module__,
            "__qualname__": plain.__qualname__,
        }
        module.__class__ = type(plain)(plain.__name__, (plain,), members)
