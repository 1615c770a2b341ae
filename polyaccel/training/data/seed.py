"""Where a `Loader`'s seed comes from."""

from __future__ import annotations

from polyaccel.devices import seed_replay
from polyaccel.distributed.collectives import broadcast_object
from polyaccel.job.batch_check import LOOP_ADVICE
from polyaccel.job.calls import named
from polyaccel.training.data.generators import mix


class LoaderSeed:
    """A `Loader`'s seed: the one that it was given, or else a new one that follows `set_seed`.

    Without either it is 0, and so is that of the first `Loader` after `set_seed(0)`.

    Args:
        is_shared: All ranks make this `Loader`. One that a rank makes alone is counted apart.
    """

    def __init__(self, given: int | None, is_shared: bool) -> None:
        self._value, self._is_shared = given, is_shared
        record = seed_replay.current()
        self._calls, self._number = record.calls, record.loaders[is_shared]
        record.loaders[is_shared] += given is None
        self._taken_at: int | None = None  # The call of `set_seed` that gave the value.

    def set(self, value: int) -> None:
        self._value, self._taken_at = value, None

    def follow_set_seed(self) -> None:
        """A run starts, so forget a seed that came from an earlier call of `set_seed`."""
        if self._taken_at not in (None, seed_replay.current().calls):
            self._value = self._taken_at = None

    def provisional(self) -> int:
        """The seed, as far as this rank can tell alone."""
        if self._value is not None:
            return self._value
        record = seed_replay.current()
        if record.value is None:
            return 0
        # The numbers start again at each set_seed, so those of older Loaders are kept apart.
        stream = (self._number, not self._is_shared, record.calls != self._calls)
        return mix(record.given, *stream) >> 1 if record.given or any(stream) else 0

    def settle(self) -> int:
        """The seed from now on. If the `Loader` is shared, all ranks call."""
        if self._value is None:
            value = self.provisional()
            if self._is_shared and seed_replay.last() is not None:
                with named("Loader", LOOP_ADVICE):  # A script may call set_seed(seed + rank).
                    value = broadcast_object(value)
            self._value, self._taken_at = value, seed_replay.current().calls
        return self._value
