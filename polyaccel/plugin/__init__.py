"""All that a backend or a vendor's plugin may import from the core.

The interface of each optional part, such as `gradients`, is in the submodule of the same name.
"""

from polyaccel import errors
from polyaccel.base.dtypes import by_name as dtype_by_name
from polyaccel.base.dtypes import is_complex, is_floating, is_numeric
from polyaccel.base.memory import explain_out_of_memory
from polyaccel.base.variables import read_switch
from polyaccel.plugin.device import API_VERSION, CAPABILITIES, Devices, DeviceSpec, MemoryStats
from polyaccel.plugin.framework import Framework
from polyaccel.plugin.tensors import Array, DType, Node, Placement, Tensors
from polyaccel.registry.table import register_device, register_framework

__all__ = [
    "API_VERSION",
    "CAPABILITIES",
    "Array",
    "DType",
    "DeviceSpec",
    "Devices",
    "Framework",
    "MemoryStats",
    "Node",
    "Placement",
    "Tensors",
    "dtype_by_name",
    "errors",
    "explain_out_of_memory",
    "is_complex",
    "is_floating",
    "is_numeric",
    "read_switch",
    "register_device",
    "register_framework",
]
