"""The private names of torch's that only offloading uses."""

import torch

to_copy = torch.ops.aten._to_copy.default


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as recomputation, decides how autograd keeps its tensors now."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
