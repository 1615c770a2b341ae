"""Saying that steps were skipped, and stopping a run that has only such steps."""

from __future__ import annotations

import logging
import math

from polyaccel.errors import NonFiniteError
from polyaccel.job.group import is_main_process

_LONGEST_RUN = 16


class SkippedSteps:
    """Counts one scaler's steps whose gradients were not finite."""

    def __init__(self) -> None:
        self._steps = 0
        self._skipped = 0
        self._in_a_row = 0
        self._to_find_scale = 0  # The overflows in which a loss scale may still be too high.

    def allow_for_scale(self, scale: float, backoff: float) -> None:
        """Allow a run of skips to be longer, by as many as take `scale` down to 1."""
        if backoff < 1 < scale:
            self._to_find_scale = math.ceil(math.log(scale) / -math.log(backoff))

    def report(self, finite: bool) -> None:
        self._steps += 1
        if finite:
            self._in_a_row = 0
            return
        self._in_a_row += 1
        if self._in_a_row >= _LONGEST_RUN + self._to_find_scale:
            count, self._in_a_row = self._in_a_row, 0
            raise NonFiniteError(
                f"The gradients of {count} steps in a row were not finite, and none was applied. "
                "Look for a NaN in the data or the weights, or lower the learning rate. "
                "torch.autograd.detect_anomaly() names the op that makes it."
            )
        if self._steps == self._in_a_row <= self._to_find_scale:
            return  # A first scale is meant to be too high.
        self._skipped += 1
        if self._skipped.bit_count() == 1 and is_main_process():  # Ever more rarely.
            logging.getLogger("polyaccel").warning(
                "Step %d was skipped, because its gradients were not finite (%d so far).%s",
                self._steps,
                self._skipped,
                " In fp16 that is usual now and then." if self._to_find_scale else "",
            )
