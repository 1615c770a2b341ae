"""Functions on trees of tensors: moving, converting and clipping them."""
