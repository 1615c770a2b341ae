"""Batches that do not depend on the number of ranks, and metrics that count each sample once.

A batch goes this way. `loader` starts a loop where `progress` says. One of the `sources` picks the
batch's samples, reads this rank's share (`schedule`), here or in `workers`, and makes a `BatchPart`
of it (`collation`). `prefetch` copies that to the device. If each rank has data of its own,
`lockstep` then fills in for those that have run out.
"""

from polyaccel.training.data.loader import Loader
from polyaccel.training.data.mean import Mean

__all__ = ["Loader", "Mean"]
