"""Parameters that have memory but no values yet, because the model was built on meta.

They hold NaN, so that it shows which ones a checkpoint, or the script itself, has filled since.
The rest are initialised, or refused, before the model is first run, saved or copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.attachments import UNFILLED, NotCopied, attach
from polyaccel_torch.layouts.entries import Entry
from polyaccel_torch.layouts.values import (
    can_be_nan,
    from_rank_0,
    local_of,
    was_computed_on,
)
from polyaccel_torch.shards import own_part

# Takes records, and whether they are the whole model's; gives each one's values, or None.
Replay = Callable[[Sequence[Any], bool], Iterator[torch.Tensor | None]]
_NAN, _NUMBER, _CHANGED = "NaN", "number", "NaN that arithmetic has changed"


def _holds(tensor: torch.Tensor) -> set[str]:
    is_nan = tensor != tensor
    holds = {what for what, found in ((_NAN, is_nan.any()), (_NUMBER, ~is_nan.all())) if found}
    return {_NAN, _CHANGED} if holds == {_NAN} and was_computed_on(tensor) else holds


class UnfilledParameters(NotCopied):
    """Sees to it that the entries, each given with its record, have values when needed."""

    def __init__(
        self, model: nn.Module, waiting: list[tuple[Entry, Any]], setup: Setup, replay: Replay
    ) -> None:
        self._setup, self._replay = setup, replay
        # A checkpoint need not hold these, or NaN cannot mark them.
        early = [w for w in waiting if not w[0].is_saved or not can_be_nan(w[0].get())]
        self._initialise(early, whole_model=False)
        self._waiting = [each for each in waiting if each not in early]
        hook = private.eagerly(lambda *call: self.finish())
        self._hooks = [m.register_forward_pre_hook(hook, prepend=True) for m in model.modules()]
        for module in model.modules():  # A part may be copied or saved alone.
            attach(module, UNFILLED, self)

    def __reduce__(self) -> tuple[Any, ...]:
        self.finish()
        return super().__reduce__()

    def finish(self) -> None:
        if not self._hooks:
            return
        ranks = [[_holds(local_of(entry.get())) for entry, _ in self._waiting]]
        # One replica may run alone once it is loaded, but a shard may be empty.
        if self._setup.layout.splits_model or any(_NAN in held for held in ranks[0]):
            ranks = self._setup.core.all_gather_object(ranks[0])
        holds = [set().union(*column) for column in zip(*ranks, strict=True)]
        for (entry, _), held in zip(self._waiting, holds, strict=True):
            if held == {_NAN, _CHANGED}:
                raise errors.InvalidValueError(
                    f"{entry.name} was changed while it had no values, or was filled with NaN. "
                    "Scale or cast parameters inside polyaccel.empty_parameters(), or after "
                    "load_checkpoint."
                )
            if len(held) > 1:
                raise errors.InvalidValueError(
                    f"{entry.name} has values in some places, and NaN in others. It was filled "
                    "only in part, or on some ranks, or from a checkpoint that has NaN. To "
                    "change a part of it, do so inside polyaccel.empty_parameters()."
                )
        blank = [_NAN in held for held in holds]
        wanted = [each for each, is_blank in zip(self._waiting, blank, strict=True) if is_blank]
        if wanted and (names := self._initialise(wanted, whole_model=all(blank))):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise errors.InvalidValueError(
                f"{', '.join(names[:3])}{more} have no values: they were on the meta device, no "
                "checkpoint has filled them, and how they are initialised is unknown. Call "
                "load_checkpoint first, or build, cast and initialise the model inside "
                "polyaccel.empty_parameters()."
            )
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._waiting = [], []

    @torch.no_grad()
    def _initialise(self, wanted: list[tuple[Entry, Any]], whole_model: bool) -> list[str]:
        """Rank 0 computes each tensor in turn. Returns the names of those that it could not."""
        setup, unknown = self._setup, []
        records = [record if setup.rank == 0 else None for _, record in wanted]
        with torch.autocast("cpu", enabled=False):
            for (entry, _), values in zip(wanted, self._replay(records, whole_model), strict=True):
                if setup.core.all_gather_object(values is None)[0]:
                    unknown.append(entry.name)
                else:
                    tensor = entry.get()
                    local_of(tensor).copy_(own_part(from_rank_0(values, tensor, setup), tensor))
        return unknown
