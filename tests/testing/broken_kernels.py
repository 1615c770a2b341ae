"""For `--import`: gives simnpu some wrong kernels, and a row that knows of one of them."""

import warnings
from dataclasses import replace

import torch
from torch.utils._pytree import tree_map_only

import polyaccel_simnpu.autoload  # noqa: F401
from polyaccel.plugin import register_device
from polyaccel_simnpu import SIMNPU

FAULTS = {
    "convolution": lambda result, x: result * 1.001,
    "silu_backward": lambda result, x: result * 1.001,
    "erfinv": lambda result, x: result * 2,
    "tanh": lambda result, x: result.where(x.cpu() < 44, torch.nan),  # As exp(2x) overflows.
    "sin": lambda result, x: result if x.is_contiguous() else result.flip(0),
    "cos": lambda result, x: result + (0 in x.stride()),
    "erf": lambda result, x: result + 0 * result.max(),  # It raises for an empty tensor.
}
LIBRARY = torch.library.Library("aten", "IMPL")


def spoiled(op, fault):
    def kernel(*args):
        result = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        return fault(result, args[0]).to("simnpu")

    return kernel


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for name, fault in FAULTS.items():
        LIBRARY.impl(name, spoiled(getattr(torch.ops.aten, name).default, fault), "PrivateUse1")
register_device(replace(SIMNPU, known_failures={"erfinv:float32"}), replaces=True)
