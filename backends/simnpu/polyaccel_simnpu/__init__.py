"""The row of a torch accelerator that is simulated on the CPU. Importing it registers nothing."""

from polyaccel_simnpu.settings import read_lacks
from polyaccel_torch import TorchDevice

SIMNPU = TorchDevice(
    kind="simnpu",
    requires="polyaccel_simnpu.autoload",
    collectives="simccl",
    visible_devices="SIMNPU_VISIBLE_DEVICES",
    lacks={"pinned_memory", "streams", *read_lacks()},
    compiler="aot_eager",
    shareable=True,
    # Once loaded it is torch's accelerator for good, so it is loaded only when named.
    priority=None,
)
