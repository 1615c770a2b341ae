"""The device's random generators: the host's own kind, labelled with the device."""

from __future__ import annotations

import weakref
from typing import Any

import torch

_HostGenerator: Any = torch.Generator
# A kernel is handed a new Python object for its generator, so they are known by address.
_on_device: weakref.WeakValueDictionary[int, DeviceGenerator] = weakref.WeakValueDictionary()


class DeviceGenerator(torch.Generator):
    """What `torch.Generator(device)` gives."""

    def __new__(cls) -> DeviceGenerator:
        generator: DeviceGenerator = _HostGenerator.__new__(cls)
        _on_device[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(torch._C._get_privateuse1_backend_name(), 0)

    def clone_state(self) -> DeviceGenerator:
        return _restored(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.get_state(),)


def _restored(state: torch.Tensor) -> DeviceGenerator:
    generator = DeviceGenerator()
    generator.set_state(state)
    return generator


def is_on_device(generator: Any) -> bool:
    return generator._cdata in _on_device


def register_generators(kind: str) -> None:
    """Let `torch.Generator` take the device. torch's own way to do so is in C++."""
    earlier = torch.Generator

    class AnyGenerator(type(earlier)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            is_ours = device is not None and torch.device(device).type == kind
            return DeviceGenerator() if is_ours else earlier(device)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, earlier)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, earlier)

    vars(torch)["Generator"] = AnyGenerator("Generator", (_HostGenerator,), {"__module__": "torch"})
