"""The private names of torch's that only the layouts use."""

import sys
from typing import Any

from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm


def is_flattened_by_fsdp1(parameter: Any) -> bool:
    """The first FSDP holds its shards in plain tensors."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import.
    is_flat = fsdp is not None and isinstance(parameter, fsdp.FlatParameter)
    return is_flat or getattr(parameter, "_fsdp_flattened", False)
