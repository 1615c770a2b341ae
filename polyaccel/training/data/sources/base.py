"""What every source of batches gives the `Loader`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from polyaccel.errors import CheckpointMismatchError
from polyaccel.job.batch_check import Batch
from polyaccel.plugin.parallel import LoaderSettings, Parallel
from polyaccel.registry.table import frameworks, imported_frameworks
from polyaccel.training.data.schedule import Share


@dataclass(slots=True)
class BatchPart:
    """One rank's part of one batch.

    Attributes:
        count: Its real samples.
        rows: Those, and any filler or padding.
        total: The real samples of all ranks.
        index: The batch's number in the epoch.
        position: What the source's `advance` needs in order to go on after this batch.
        check: What the ranks compare in the background. Only a loop's first parts have one.
        compare: Once in a `Loader`'s life, a collective that raises if the ranks' samples differ.
    """

    batch: Any
    count: int
    rows: int
    total: int
    index: int
    is_last: bool
    position: Any
    check: Batch | None = None
    compare: Callable[[], None] | None = None


class LoopSettings(NamedTuple):
    """What decides the batches of one loop over the data, and this rank's part of them.

    Attributes:
        epoch: The number that decides the order.
        data_rank: The rank's own, even where `share` gives it whole batches.
        is_common: Other ranks run this loop over the same data.
        offsets: For `GlobalGenerators`.
    """

    epoch: int
    seed: int
    share: Share
    data_rank: int
    is_common: bool
    offsets: Mapping[str, int]

    @property
    def checked_batches(self) -> int:
        """How many get a `check`. Two, because `next(iter(loader))` reads only one."""
        return 2 if self.is_common else 0


class LoopParts(NamedTuple):
    """This rank's part of each batch of a loop.

    Attributes:
        are_on_device: They need no copy.
        may_read_ahead: Reading a batch before the last one's step has run changes no result.
    """

    parts: Iterator[BatchPart]
    are_on_device: bool = False
    may_read_ahead: bool = False


class BatchSource(Protocol):
    """Makes this rank's part of each batch, and knows a position among them."""

    def __len__(self) -> int:
        """The batches in an epoch. `TypeError` if that is unknown."""

    def read(self, loop: LoopSettings) -> LoopParts:
        """The rest of the epoch. Reading does not move the position."""

    def advance(self, part: BatchPart) -> None:
        """Move the position past a batch, which the script is being given."""

    def undo_peek(self) -> bool:
        """Go back to where the last loop began, which has taken one batch. False if it cannot."""

    def rewind(self) -> None:
        """Move the position to the start of a new epoch."""

    def state(self) -> dict[str, Any]:
        """The position, as the keys of a `LoaderState` other than the epoch, step and seed."""

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore a position, or raise and change nothing."""


def parallel_of(data: Any) -> Parallel | None:
    """The `parallel` part of the framework from which the class of `data` derives."""
    roots = {base.__module__.partition(".")[0] for base in type(data).__mro__}
    return next((one.parallel for one in frameworks() if one.name in roots), None)


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def enter_worker(settings: LoaderSettings, index: int, seed: int) -> Callable[[], bool]:
    """Tell the frameworks which worker this is. The result says if any code has asked them."""
    asked = [
        framework.parallel.enter_worker(index, settings.workers, seed, settings.data)
        for framework in imported_frameworks()
    ]
    return lambda: any(was_asked() for was_asked in asked)


def saved_source(state: Mapping[str, Any], kind: str | None) -> Any:
    """What a state holds for this kind of source. None if another kind saved it between epochs."""
    source = state.get("source") or {}
    if source.get("kind") == kind:
        return source
    if state["position"]:
        saved, own = (name or "data with an index" for name in (source.get("kind"), kind))
        raise cannot_resume(f"it read {saved}, and this one reads {own}")
    return None


def batches_in(size: int, settings: LoaderSettings) -> int:
    """How many batches `size` items make."""
    batch_size = settings.batch_size or 1
    return size // batch_size if settings.drop_last else -(-size // batch_size)


def cannot_resume(reason: str) -> CheckpointMismatchError:
    return CheckpointMismatchError(
        f"The Loader was saved inside an epoch, and cannot go on from there: {reason}. Resume as "
        "it was saved, or leave the loader out of what is loaded."
    )


def order_changed(what: str) -> CheckpointMismatchError:
    return CheckpointMismatchError(
        f"The Loader cannot resume its epoch: the {what} now gives other samples than when it was "
        "saved. Use the same data, and give its shuffle a fixed seed; or skip the rest of this "
        "epoch with loader.set_epoch(loader.epoch + 1)."
    )


class EpochSetter:
    """Calls the `set_epoch` of a sampler or a stream, with the script's number if it gives one."""

    def __init__(self, target: Any) -> None:
        while not hasattr(target, "set_epoch") and target is not None:
            target = getattr(target, "sampler", None)
        self._target = target
        self.note()

    def note(self) -> None:
        """Take the target's present epoch as not the script's choice."""
        epoch = getattr(self._target, "epoch", None)
        self._seen = epoch if isinstance(epoch, int) else None

    def choose(self, epoch: int) -> int:
        """The number for a loop that is about to start."""
        seen = self._seen
        self.note()
        return epoch if self._seen is None or self._seen == seen else self._seen

    def set(self, epoch: int) -> None:
        if self._target is not None:
            self._target.set_epoch(epoch)
            self.note()
