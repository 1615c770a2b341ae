"""MLX's rows: the CPU and the GPU, which share one memory."""

import mlx.core as mx

from polyaccel.plugin import Devices, DeviceSpec


class MlxDevice(DeviceSpec):
    framework = "mlx"
    always_lacks = frozenset(
        {"autocast", "collectives", "dynamic_shapes", "pinned_memory", "sparse", "streams"}
    )

    def count(self):
        return int(mx.is_available(self.native(0)))

    def native(self, index):
        return mx.Device(getattr(mx, self.kind), index)

    def bind(self, index):
        mx.set_default_device(self.native(index))

    def synchronize(self, index):
        mx.synchronize(mx.default_stream(self.native(index)))


class MlxDevices(Devices):
    rows = (
        MlxDevice(kind="cpu", is_host=True, priority=0),
        MlxDevice(kind="gpu", lacks={"float64"}),
    )

    def parse(self, device):
        return (device.type.name, 0) if isinstance(device, mx.Device) else None


DEVICES = MlxDevices()
