"""A framework's `seeding` part. A device's own generator belongs to its row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any


class Seeding(ABC):
    """Seeds, saves and restores the framework's generators on the host.

    Attributes:
        differs_by_rank: Data ranks draw their own noise from them. False where one program runs
            over all ranks' rows, and must be given the same keys on each.
    """

    differs_by_rank = True

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed every generator that the framework has. `seed` is below 2**32."""

    @abstractmethod
    def get_state(self) -> Any:
        """The generators' state, as NumPy arrays and plain values."""

    @abstractmethod
    def set_state(self, state: Any) -> None:
        """Restore what `get_state` returned."""

    def set_aside(self) -> Callable[[], object]:
        """Return a call that brings back the present state. `Loader` makes one for each batch."""
        return partial(self.set_state, self.get_state())

    def set_deterministic(self, enabled: bool) -> None:
        """Ask for kernels that give the same bits on every run, or stop asking."""

    def next_key(self) -> Any | None:
        """The next key of the seeded stream; None if the framework does not use keys."""
        return None
