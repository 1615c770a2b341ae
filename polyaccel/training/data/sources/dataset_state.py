"""The own state of a dataset that has an index, of which each rank and worker has a copy."""

from __future__ import annotations

import copy
import logging
from typing import Any

from polyaccel.distributed.collectives import all_gather_object
from polyaccel.job.calls import is_made_by_every_rank
from polyaccel.job.group import get_topology
from polyaccel.training.data.fingerprint import attributes
from polyaccel.training.data.gathering import one_per_part
from polyaccel.training.data.sources.base import Loop

logger = logging.getLogger("polyaccel")


class DatasetState:
    """Saves a list, by data rank, of the rank's state followed by those of its workers.

    Args:
        may_gather: Saving may always be a collective. For a plain dataset it is one only in a
            checkpoint, since a script may ask one rank alone for the `Loader`'s state.

    Attributes:
        of_workers: Each worker's state after the last of its batches that was yielded.
    """

    def __init__(self, dataset: Any, workers: int, may_gather: bool) -> None:
        self._dataset, self._workers, self._may_gather = dataset, workers, may_gather
        self.of_workers: list[Any] = []
        self._copied: Any = None
        self._ranks = 0  # Those that shared the last loop; 0 before the first.
        self._loaded: list[list[Any]] | None = None
        self._has_warned = False

    def begin(self, loop: Loop, position: int) -> None:
        """Call as a loop starts."""
        self._ranks = loop.share.ranks
        loaded, self._loaded = self._loaded, None
        workers = len(loaded[0]) - 1 if loaded else 0  # Between epochs, none may have been saved.
        has_other_workers = workers != self._workers and (workers or position)
        if loaded and (len(loaded) != self._ranks or has_other_workers):
            logger.warning(
                "The dataset's own state was saved by another number of ranks or workers. Each "
                "copy of it goes on from one of those states, so this resume may not be exact."
            )
        if self._workers:
            self.of_workers = self._valid(position)
            self._copied = attributes(self._dataset)

    def _valid(self, position: int) -> list[Any]:
        """The workers' states, unless new workers are to copy a dataset that the script changed."""
        is_valid = self.of_workers and (position or self._copied == attributes(self._dataset))
        return self.of_workers if is_valid else []

    def save(self, position: int) -> list[list[Any]] | None:
        """None if there is nothing to save."""
        if self._loaded is not None or not self._ranks:
            return self._loaded
        if self._ranks > 1 and not (self._may_gather or is_made_by_every_rank()):
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "On several ranks, Loader.state_dict() leaves out the dataset's own state. To "
                    "save that, give save_checkpoint the Loader itself, or PerRank(dataset)."
                )
            return None
        own = [copy.deepcopy(self._dataset.state_dict()), *self._valid(position)]
        if self._ranks == 1:
            return [own]
        data_ranks, states = zip(*all_gather_object((get_topology().data_rank, own)), strict=True)
        return [states[rank] for rank in one_per_part(data_ranks)]

    def load(self, saved: list[list[Any]]) -> None:
        own, *others = saved[get_topology().data_rank % len(saved)]
        self._dataset.load_state_dict(copy.deepcopy(own))
        self.of_workers = [others[i % len(others)] for i in range(self._workers if others else 0)]
        self._copied, self._loaded = attributes(self._dataset), saved
