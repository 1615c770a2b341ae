"""The private names of torch's that only the layouts use."""

from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm


def is_flattened_by_fsdp1(parameter: Any) -> bool:
    """The first FSDP holds its shards in plain tensors."""
    return getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param")
