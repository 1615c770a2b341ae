"""Checks each saved tensor against its template, and plans how it is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from polyaccel.base import dtypes
from polyaccel.checkpoint.format.source import ArrayTensor, LazyTensor, Origin, Request
from polyaccel.checkpoint.load.matching import casts
from polyaccel.checkpoint.load.matching.fills import (
    WORTH_A_READ,
    Build,
    Fill,
    Reader,
    Reading,
    build_all,
    saved_alike,
)
from polyaccel.checkpoint.state.kinds import TensorKind
from polyaccel.checkpoint.storage.base import call_borrowing
from polyaccel.checkpoint.storage.mapping import ask_for_huge_pages
from polyaccel.checkpoint.threads import copy_all
from polyaccel.devices import selection
from polyaccel.plugin import Array, DType, Framework
from polyaccel.plugin.state import Blank, Region, State
from polyaccel.registry import table

_NUMBERS = (int, float, complex, np.number, np.bool_)


class Misfit(Exception):
    """What was saved does not fit a template's tensor. The message says how."""


class _Check(NamedTuple):
    problem: str
    holds: Callable[[], bool]


def request_bytes(request: Request) -> int:
    tensor, region, _ = request
    if region is None:
        return tensor.nbytes
    return math.prod(axis.stop - axis.start for axis in region) * tensor.dtype.itemsize


class ReadPlan:
    """The tensors that a load will read. Each method plans one, and returns its `Build`.

    What the user holds is overwritten only after all is verified, which takes two passes over its
    bytes. New host memory can be thrown away, so it is filled by the pass that verifies.

    Attributes:
        checks: Conditions on saved values, which can be tested only once those are verified.
        casts: The floating tensors whose precision a load that is not strict will change.
        converts_floats: Whether floating tensors take their template's precision.
    """

    def __init__(self, *, strict: bool, cast: bool) -> None:
        self.checks: list[_Check] = []
        self.casts: list[str] = []
        self.reading = Reading()
        self.converts_floats = cast or not strict
        self._cast = cast
        self._strict = strict
        self._whole: list[LazyTensor] = []
        self._regions: list[Request] = []
        self._fills: list[Fill] = []
        self._unseen: set[int] = set()
        self._to_allocate: dict[Hashable, tuple[LazyTensor, Callable[[], Blank | None]]] = {}
        self._blanks: dict[Hashable, Blank] = {}
        self._made: dict[Hashable, Any] = {}
        self._framework_for = cache(_framework_for)

    def requests(self) -> Iterator[Request]:
        """All that must be verified. It allocates the tensors that are filled on the way."""
        copied = set()
        for saved, memory in self._new_memory():
            copied.add(saved)
            yield Request(saved, into=memory)
            self.reading.advance(saved.nbytes)
        yield from (saved.request() for saved in self._whole if saved not in copied)
        yield from self._regions

    def _new_memory(self) -> Iterator[tuple[LazyTensor, Array]]:
        """Each tensor that can be read in one pass, with the flat bytes that it goes to."""
        for key, (saved, allocate) in self._to_allocate.items():
            if (blank := allocate()) is not None:
                self._blanks[key] = blank
                ask_for_huge_pages(blank.memory)
                yield saved, blank.memory.reshape(-1).view(np.uint8)
        for fill in self._unseen_fills():
            saved, state = fill.saved, fill.state
            memory = state.bytes_to_fill(fill.tensor) if saved.nbytes >= WORTH_A_READ else None
            if memory is not None:
                ask_for_huge_pages(memory)
                if _suits_one_pass(saved, fill.dtype) and state.regions(fill.tensor) is None:
                    self.reading.repeats.add(id(fill))
                    yield saved, memory

    def mark_unseen(self, tensor: Any) -> None:
        """See `LoadContext.unseen`."""
        self._unseen.add(id(tensor))

    def _unseen_fills(self) -> list[Fill]:
        fills = (fill for fill in self._fills if id(fill.tensor) in self._unseen)
        return [fill for fill in fills if id(fill) not in self.reading.repeats]

    def fill_unseen(self) -> None:
        """Fill the unseen tensors that still lack values. Call it once all is verified."""
        build_all(fills := self._unseen_fills())
        self.reading.repeats.update(map(id, fills))

    def close(self) -> None:
        """Let go of all tensors now. A cycle may keep the plan until Python next collects."""
        for held in (self._fills, self._to_allocate, self._blanks, self._made, self.checks):
            held.clear()

    def nbytes(self) -> int:
        """The size of all that is read."""
        return sum(saved.nbytes for saved in self._whole) + sum(map(request_bytes, self._regions))

    def fit(
        self, kind: TensorKind, like: Any, dtype: DType | None, saved: Any, name: str
    ) -> Reader:
        """Check that `saved` fits the template, and return its reader."""
        own, shape = kind.state.describe(like)
        dtype = own if dtype is None else dtype
        regions = None
        if isinstance(saved, _NUMBERS):
            saved = ArrayTensor(np.asarray(saved))
            if saved.dtype.hasobject:
                raise Misfit("was saved as an integer that is too large for a tensor")
        elif isinstance(saved, LazyTensor):
            regions = kind.state.regions(like) if saved.shape == shape else ()
            if regions is None:
                self._whole.append(saved)
            else:
                self._regions += map(saved.request, regions)
        else:
            raise Misfit(f"is a tensor here, and was saved as a {type(saved).__name__}")
        if saved.shape != shape:
            raise Misfit(f"has shape {shape} here, and was saved with {saved.shape}")
        if saved.dtype != dtype:
            self._convert(saved, [None] if regions is None else regions, dtype, kind, name)
        return Reader(self.reading, saved, dtype)

    def _convert(
        self,
        saved: LazyTensor,
        regions: Sequence[Region | None],
        dtype: DType,
        kind: TensorKind,
        name: str,
    ) -> None:
        difference = f"is {dtype} here, and was saved as {saved.dtype}"
        pair = saved.dtype, dtype
        real = all(dtypes.is_numeric(d) and d.kind != "c" for d in pair)
        floating = all(map(dtypes.is_floating, pair))
        # Frameworks differ on the width of integers, and on the dtype of a step count.
        crosses = saved.origin is None or saved.origin.framework != kind.framework.name
        integers = saved.dtype.kind in "iu" and dtype.kind in "iu"
        if self._cast and (floating or all(map(dtypes.is_complex, pair))):
            if casts.may_overflow(*pair):
                holds = partial(casts.in_all, casts.stays_finite, saved, regions, dtype)
                self.checks.append(_Check(f"{name} {difference}, with values too large", holds))
        elif floating and not self._strict:
            self.casts.append(f"{name} ({saved.dtype} to {dtype})")
        elif real and (self._cast or (crosses and (integers or not saved.shape))):
            holds = partial(casts.in_all, casts.converts_exactly, saved, regions, dtype)
            self.checks.append(_Check(f"{name} {difference}, with values that would change", holds))
        else:
            raise Misfit(difference + (" (cast=True converts it)" if real else ""))

    def in_place(
        self, kind: TensorKind, tensor: Any, saved: Any, name: str, *, may_replace: bool = False
    ) -> Build:
        """Overwrite a tensor. Tied ones must have been saved alike, unless `may_replace`."""
        kind.state.check_has_values(tensor)
        reader = self.fit(kind, tensor, None, saved, name)
        fill = Fill(self.reading, reader.saved, reader.dtype, kind.state, tensor, name, may_replace)
        self._fills.append(fill)
        return fill

    def find_ties(self) -> None:
        """Find the tensors that are filled twice. Call it after the last `in_place`.

        It sorts their hashes, since a dict of them would take 80 bytes for each.
        """
        self._fills.sort(key=lambda fill: fill.may_replace)
        hashes = np.fromiter((hash(f.identity()) for f in self._fills), np.int64, len(self._fills))
        ordered = np.sort(hashes)
        repeated = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
        firsts: dict[Hashable, Fill] = {}
        for fill, code in zip(self._fills, hashes, strict=True):
            if code not in repeated or (first := firsts.setdefault(fill.identity(), fill)) is fill:
                continue
            self.reading.repeats.add(id(fill))
            if first.saved is fill.saved:
                continue
            if fill.may_replace:
                self.reading.replaced.add(id(fill))
            else:
                problem = (
                    f"{fill.name} is tied to {first.name} here, and was saved with other values"
                )
                self.checks.append(_Check(problem, partial(saved_alike, fill, first)))

    def filled(self) -> set[Hashable]:
        """The identity of every tensor that is overwritten."""
        return {fill.identity() for fill in self._fills}

    def new(self, kind: TensorKind, like: Any, saved: Any, name: str, *, kept: bool) -> Build:
        """A new tensor, placed as `like` is. Tensors tied in both trees stay tied.

        Unless it is `kept`, an object only copies from it. Those are made one object at a time.
        """
        key = id(saved), kind.state.identity(like)
        reader = self.fit(kind, like, None, saved, name)
        if kept and _suits_one_pass(reader.saved, reader.dtype):
            self._plan_one_pass(key, reader.saved, kind.state, like)
        return partial(self._once, key, partial(kind.state.restore, like, reader.read))

    def slot(
        self, kind: TensorKind, like: Any, dtype: DType | None, saved: Any, name: str
    ) -> Build:
        """A new tensor that shares its memory with no other, whatever was tied."""
        reader = self.fit(kind, like, dtype, saved, name)
        make = partial(call_borrowing, kind.state.restore, like, reader.read)
        if not _suits_one_pass(reader.saved, reader.dtype):
            return make
        self._plan_one_pass(key := object(), reader.saved, kind.state, like)
        return partial(self._finish, key, make)

    def as_array(self, saved: LazyTensor, *, kept: bool) -> Build:
        self._whole.append(saved)
        if kept and _suits_one_pass(saved, saved.dtype):
            self._to_allocate.setdefault(id(saved), (saved, partial(_blank_array, saved)))
        return partial(self._once, id(saved), partial(self._copy, saved))

    def as_saved(self, saved: LazyTensor, *, owned: bool) -> Build:
        """Load a tensor that has no template, onto a device if it was saved from one.

        If `owned` by a stateful object it gets the framework that saved it, and otherwise the
        selected one. No framework is imported for it.
        """
        framework = self._framework_for(saved.origin, owned)
        if framework is None or framework.tensors.storable(saved.dtype) != saved.dtype:
            return self.as_array(saved, kept=not owned)
        assert saved.origin is not None
        backend = selection.current()
        if (
            backend
            and backend.impl is framework
            and (backend.row.is_host or not saved.origin.on_host)
        ):
            device = backend.device
        else:
            device = next(row for row in framework.devices.rows if row.is_host).native(0)
        self._whole.append(saved)
        state, reader = framework.state, Reader(self.reading, saved, saved.dtype)
        if not owned and _suits_one_pass(saved, saved.dtype):
            like = state.create(partial(np.zeros, 1, saved.dtype), device)
            self._plan_one_pass(id(saved), saved, state, like)
        return partial(self._once, id(saved), partial(state.create, reader.read, device))

    def _plan_one_pass(self, key: Hashable, saved: LazyTensor, state: State, like: Any) -> None:
        allocate = partial(state.allocate, like, saved.dtype, saved.shape)
        self._to_allocate.setdefault(key, (saved, allocate))

    def _copy(self, saved: LazyTensor) -> Array:
        array = np.empty(saved.shape, saved.dtype)
        copy_all([(Reader(self.reading, saved, saved.dtype).read(), array)])
        return array

    def _once(self, key: Hashable, make: Build) -> Any:
        if key not in self._made:
            self._made[key] = call_borrowing(self._finish, key, make)
        return self._made[key]

    def _finish(self, key: Hashable, make: Build) -> Any:
        """The tensor that was filled while it was verified, or else what `make` reads now."""
        blank = self._blanks.pop(key, None)
        return make() if blank is None else blank.finish()


def _suits_one_pass(saved: LazyTensor, dtype: DType) -> bool:
    return saved.nbytes >= WORTH_A_READ and saved.dtype == dtype and saved.can_copy_as_verified()


def _blank_array(saved: LazyTensor) -> Blank:
    array = np.empty(saved.shape, saved.dtype)
    return Blank(array, lambda: array)


def _framework_for(origin: Origin | None, owned: bool) -> Framework | None:
    if origin is None:
        return None
    own = next((f for f in table.imported_frameworks() if f.name == origin.framework), None)
    if own is not None and own.priority is None:  # It was a plain array.
        return None
    backend = selection.current()
    return own if backend is None or (owned and own is not None) else backend.impl
