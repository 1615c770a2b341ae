"""The own state of a dataset that has an index, of which each rank and worker has a copy."""

from __future__ import annotations

import copy
from typing import Any

from polyaccel.devices.seeding import checksum
from polyaccel.distributed.collectives import all_gather_object
from polyaccel.errors import CheckpointMismatchError
from polyaccel.job.group import get_topology
from polyaccel.tensors.placement import to_numpy
from polyaccel.training.data.gathering import one_per_part
from polyaccel.training.data.sources.base import LoopSettings


class DatasetState:
    """Saves a list, by data rank, of the rank's state followed by those of its workers.

    Attributes:
        of_workers: Each worker's state after the last of its batches that was yielded.
    """

    def __init__(self, dataset: Any, workers: int) -> None:
        self._dataset, self._workers = dataset, workers
        self.of_workers: list[Any] = []
        self._copied: int | None = None  # A checksum of the rank's state as the workers got it.
        self._ranks = 0  # Those that shared the last loop; 0 before the first.
        self._loaded: list[list[Any]] | None = None
        self._at_start: tuple[list[list[Any]] | None, list[Any]] = (None, [])

    def begin(self, loop: LoopSettings, position: int) -> None:
        """Call as a loop starts."""
        loaded, ranks = self._loaded, loop.share.ranks
        if loaded and position and (len(loaded), len(loaded[0]) - 1) != (ranks, self._workers):
            copies = [state for own, *others in loaded for state in others or [own]]
            if len(set(map(_checksum, copies))) > 1 or (len(loaded[0]) > 1 and not self._workers):
                raise CheckpointMismatchError(
                    "The Loader cannot resume its epoch: the dataset's own state was saved by "
                    f"another number of ranks or workers ({len(loaded)} and {len(loaded[0]) - 1}). "
                    "Resume with those; or skip the rest of this epoch with "
                    "loader.set_epoch(loader.epoch + 1)."
                )
        self._ranks, self._loaded = ranks, None
        if self._workers:
            self.of_workers = self._of_next_workers(position)
            self._copied = _checksum(self._dataset.state_dict())
        self._at_start = loaded, list(self.of_workers)

    def undo_peek(self) -> None:
        """Go back to where the last loop began, if that was a saved state or the workers'."""
        loaded, self.of_workers = self._at_start
        if loaded:
            self.load(loaded)

    def _of_next_workers(self, position: int) -> list[Any]:
        """The workers' states, unless new workers are to copy a state that the script changed."""
        if position or not self.of_workers:
            return self.of_workers
        return self.of_workers if self._copied == _checksum(self._dataset.state_dict()) else []

    def save(self, position: int) -> list[list[Any]] | None:
        """None if there is nothing to save. All ranks call."""
        if self._loaded is not None or not self._ranks:
            return self._loaded
        own = [copy.deepcopy(self._dataset.state_dict()), *self._of_next_workers(position)]
        if self._ranks == 1:
            return [own]
        data_ranks, states = zip(*all_gather_object((get_topology().data_rank, own)), strict=True)
        return [states[rank] for rank in one_per_part(data_ranks)]

    def load(self, saved: list[list[Any]]) -> None:
        own, *others = saved[get_topology().data_rank % len(saved)]
        self._dataset.load_state_dict(copy.deepcopy(own))
        self.of_workers = [others[i % len(others)] for i in range(self._workers if others else 0)]
        self._copied, self._loaded = _checksum(self._dataset.state_dict()), saved


def _checksum(state: Any) -> int:
    return checksum(to_numpy(state))
