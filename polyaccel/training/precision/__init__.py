"""Mixed precision: the region that computes in 16 bits, and the loss scale that fp16 needs."""

from polyaccel.training.precision.regions import autocast, compute_dtype
from polyaccel.training.precision.scaler import LossScaler

__all__ = ["LossScaler", "autocast", "compute_dtype"]
