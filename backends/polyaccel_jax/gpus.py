"""The NVIDIA GPUs that JAX would open, which it cannot be asked before the ranks have joined."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib.metadata import entry_points

import jax


@cache
def visible_gpus() -> list[str]:
    """Their UUIDs, from the driver; none if JAX would not use them."""
    allowed = jax.config.values["jax_platforms"] or "cuda"
    plugins = entry_points(group="jax_plugins").names
    if not {"cuda", "gpu"} & set(allowed.split(",")) or not any("cuda" in p for p in plugins):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid(uuid, device):
            return []
        found.append(uuid.raw.hex())
    return found
