"""NumPy's one row."""

from __future__ import annotations

from typing import ClassVar

from polyaccel.plugin import Devices, DeviceSpec


class NumpyDevice(DeviceSpec):
    """A row for NumPy. Its native device is what `numpy.empty(device=...)` takes: a name."""

    framework: ClassVar[str] = "numpy"

    def count(self) -> int:
        return 1

    def native(self, index: int) -> str:
        return self.kind


CPU = NumpyDevice(
    kind="cpu",
    collectives="mpi",
    lacks={"autocast", "compile", "pinned_memory", "sparse", "streams"},
    priority=0,
    is_host=True,
)


class NumpyDevices(Devices):
    rows = (CPU,)


DEVICES = NumpyDevices()
