"""Decides for each tensor of a template whether it is overwritten, made anew, or replaced."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from polyaccel.base import dtypes
from polyaccel.checkpoint.format.source import LazyTensor
from polyaccel.checkpoint.load.matching.containers import ContainerMatcher, Mode
from polyaccel.checkpoint.load.matching.fills import Build
from polyaccel.checkpoint.load.matching.plan import ReadPlan
from polyaccel.checkpoint.load.matching.report import Report
from polyaccel.checkpoint.state.kinds import TensorKind, kind_of
from polyaccel.checkpoint.storage.base import call_borrowing
from polyaccel.plugin.state import KIND, NewTensor, Read, State, TensorRef

_OWNED = (Mode.STATE_DICT, Mode.IN_STATE_DICT, Mode.HINT)


def _swap(held: TensorRef, state: State, read: Read) -> None:
    held.set(call_borrowing(state.restore, held.get(), read))


def kind_saved(saved: Any) -> str | None:
    """What a saved dict stands for, if it is the parts of a tensor or the name of a function."""
    kind = saved.get(KIND) if isinstance(saved, dict) else None
    return kind if isinstance(kind, str) else None


class TensorMatcher(ContainerMatcher):
    """The part of the `Matcher` that handles tensors.

    Attributes:
        weights_only: Whether the template holds nothing but models and their weights.
    """

    def __init__(self, into: Any, reads: ReadPlan, report: Report, *, in_place: bool) -> None:
        super().__init__(into, report)
        self.weights_only = True
        self._reads, self._in_place = reads, in_place
        self._reshaped = 0

    def tensor(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        like = template.get() if type(template) is TensorRef else template
        like, dtype = (like.tensor, like.dtype) if type(like) is NewTensor else (like, None)
        kind = kind_of(like)
        if not isinstance(kind, TensorKind):  # A `TensorRef` may hold a plain value.
            make = self.match(like, saved, name, Mode.USER)
            return lambda: template.set(make())
        state, is_bare = kind.state, template is like
        self.report.matched |= type(template) is not NewTensor and mode is not Mode.HINT
        mutability = state.mutability(like) if mode is Mode.USER else None
        shared = is_bare and (mode is Mode.ADAPTER or (mutability == "variable"))
        if kind_saved(saved) and type(template) is not TensorRef:
            if mode in _OWNED and state.parts(like) is None:
                return self.as_saved(saved, name, mode)
            return self.from_parts(state, like, saved, name, in_place=shared)
        if mode in _OWNED and self._has_changed(kind, like, saved, mode):
            self._reshaped += 1
            return self.as_saved(saved, name, mode)
        if type(template) is TensorRef:
            # It is fetched again, so that the plan does not keep the old tensor alive.
            reader = self._reads.fit(kind, like, None, saved, name)
            return partial(_swap, template, state, reader.read)
        if not is_bare or mode is Mode.HINT:
            return self._reads.slot(kind, like, dtype, saved, name)
        if mode is Mode.USER and not name.endswith("num_batches_tracked"):
            own, shape = state.describe(like)
            self.weights_only &= bool(shape) or dtypes.is_floating(own)  # Or it counts steps.
        if shared or (self._in_place and mutability == "writable"):
            return self._reads.in_place(kind, like, saved, name, may_replace=not shared)
        return self._reads.new(kind, like, saved, name, kept=mode is Mode.USER)

    def _has_changed(self, kind: TensorKind, like: Any, saved: Any, mode: Mode) -> bool:
        """Whether an object's tensor had grown, or changed its dtype, when it was saved."""
        if not isinstance(saved, LazyTensor):
            return mode is Mode.HINT or saved is None or 0 in kind.state.describe(like)[1]
        dtype, shape = kind.state.describe(like)
        if saved.shape != shape:
            return mode is Mode.HINT or len(shape) == len(saved.shape) or math.prod(shape) <= 1
        if saved.dtype == dtype or self._reads.converts_floats:
            return saved.dtype != dtype and (mode is Mode.HINT or 0 in shape)
        native = saved.origin is not None and saved.origin.framework == kind.framework.name
        return native or mode is Mode.HINT or 0 in shape

    def from_parts(
        self, state: State, like: Any, saved: Any, name: str, *, in_place: bool
    ) -> Build:
        template, build = state.assembly(saved, like, in_place=in_place)
        make = self.match(template, saved, name, Mode.ADAPTER)
        return lambda: build(make())
