"""Batches that do not depend on the number of ranks, and metrics that count each sample once."""

from polyaccel.training.data.loader import Loader
from polyaccel.training.data.mean import Mean

__all__ = ["Loader", "Mean"]
