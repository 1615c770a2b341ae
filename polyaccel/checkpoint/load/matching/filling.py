"""Checks each saved tensor against its template, and plans how it is read."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from polyaccel.base import dtypes
from polyaccel.checkpoint.format.source import ArrayTensor, LazyTensor, Origin, Request
from polyaccel.checkpoint.progress import Advance, ignore
from polyaccel.checkpoint.state.kinds import TensorKind
from polyaccel.checkpoint.storage.base import borrowing, call_borrowing
from polyaccel.checkpoint.threads import copy_all
from polyaccel.devices import selection
from polyaccel.plugin import Array, DType, Framework
from polyaccel.plugin.state import Region, State
from polyaccel.registry import table

Build = Callable[[], Any]
"""Loads one part of a template, and gives the result. It is called once all is verified."""

_WORTH_A_READ = 1 << 16
# What one `borrowing` block covers. Whoever wants to write the file waits for its end.
_LOAN_BYTES, _LOAN_TENSORS = 16 << 20, 256
_NUMBERS = (int, float, complex, np.number, np.bool_)


class Misfit(Exception):
    """What was saved does not fit a template's tensor. The message says how."""


class _Check(NamedTuple):
    problem: str
    holds: Callable[[], bool]


def request_bytes(request: Request) -> int:
    tensor, region = request
    if region is None:
        return tensor.nbytes
    return math.prod(axis.stop - axis.start for axis in region) * tensor.dtype.itemsize


def _converts_exactly(values: Array, dtype: DType) -> bool:
    return bool((values.astype(dtype) == values).all())


def _stays_finite(values: Array, dtype: DType) -> bool:
    return bool((np.isfinite(values.astype(dtype)) == np.isfinite(values)).all())


def _in_all(
    holds: Callable[[Array, DType], bool],
    saved: LazyTensor,
    regions: Sequence[Region | None],
    dtype: DType,
) -> bool:
    with np.errstate(all="ignore"):
        return all(holds(saved.read(region), dtype) for region in regions)


def _may_overflow(saved: DType, dtype: DType) -> bool:
    """Whether a cast may overflow. float32 and bfloat16 hold the range of all narrower types."""
    return dtype.name not in ("float64", "complex128") and (
        saved.name in ("float64", "complex128")
        or dtype.name not in ("float32", "bfloat16", "complex64")
    )


def _equal(one: _Fill, other: _Fill) -> bool:
    regions = one.state.regions(one.tensor)
    for region in [None] if regions is None else regions:
        left, right = (np.ascontiguousarray(f.read(region)).reshape(-1) for f in (one, other))
        if left.view(np.uint8).data != right.view(np.uint8).data:
            return False
    return True


@dataclass(slots=True)
class _Reader:
    """Reads one tensor for a template. Small, as a plan holds one for every tensor."""

    reads: ReadPlan
    saved: LazyTensor
    dtype: DType

    def read(self, region: Region | None = None, /) -> Array:
        array = np.asarray(self.saved.read(region), self.dtype)
        self.reads.advance(array.nbytes)
        return array


@dataclass(slots=True)
class _Fill(_Reader):
    """Overwrites one tensor of the template in place."""

    state: State
    tensor: Any
    name: str
    may_replace: bool

    def identity(self) -> Hashable:
        return self.state.identity(self.tensor)

    def __call__(self) -> Any:
        return call_borrowing(self.run)

    def run(self) -> Any:
        if id(self) in self.reads.replaced:
            return self.state.restore(self.tensor, self.read)
        if id(self) not in self.reads.repeats and not self._read_directly():
            self.state.fill(self.tensor, self.read)
        return self.tensor

    def _read_directly(self) -> bool:
        """Read from an unmapped file straight into a host tensor, if its bytes fit as they are."""
        saved = self.saved
        if saved.nbytes < _WORTH_A_READ or saved.dtype != self.dtype:
            return False
        place = saved.place()
        if place is None or not place[0].always_copies:
            return False
        memory = self.state.bytes_to_fill(self.tensor)
        if memory is None or (start := self._own_bytes(memory.nbytes)) is None:
            return False
        place[0].read_into(place[1] + start, memory.data)
        self.reads.advance(memory.nbytes)
        return True

    def _own_bytes(self, nbytes: int) -> int | None:
        """Where this rank's part starts in the saved bytes, if it is one run of that many."""
        saved, regions = self.saved, self.state.regions(self.tensor)
        if regions is None:
            return 0 if nbytes == saved.nbytes else None
        if len(regions) != 1:
            return None
        rows, row = regions[0][0], saved.nbytes // saved.shape[0]
        return rows.start * row if nbytes == (rows.stop - rows.start) * row else None


def build_all(makes: Iterable[Build]) -> list[Any]:
    """Call each in order. Neighbouring fills share a `borrowing`, which costs system calls."""
    results, pending = [], deque(makes)
    while pending:
        if type(pending[0]) is not _Fill:
            results.append(pending.popleft()())
            continue
        size, most = 0, len(results) + _LOAN_TENSORS
        with borrowing():
            while pending and type(fill := pending[0]) is _Fill:
                results.append(fill.run())
                pending.popleft()
                if (size := size + fill.saved.nbytes) >= _LOAN_BYTES or len(results) == most:
                    break
    return results


class ReadPlan:
    """The tensors that a load will read. Each method plans one, and returns its `Build`.

    Attributes:
        checks: Conditions on saved values, which can be tested only once those are verified.
        casts: The floating tensors whose precision a load that is not strict will change.
        repeats: The ids of the fills to skip, as a tied tensor is written once.
        replaced: The ids of the fills that make a new tensor, as theirs takes other values.
        converts_floats: Whether floating tensors take their template's precision.
    """

    def __init__(self, *, strict: bool, cast: bool) -> None:
        self.checks: list[_Check] = []
        self.casts: list[str] = []
        self.repeats: set[int] = set()
        self.replaced: set[int] = set()
        self.converts_floats = cast or not strict
        self._cast = cast
        self.advance: Advance = ignore
        self._strict = strict
        self._whole: list[LazyTensor] = []
        self._regions: list[Request] = []
        self._fills: list[_Fill] = []
        self._made: dict[Hashable, Any] = {}
        self._framework_for = cache(_framework_for)

    def requests(self) -> Iterator[Request]:
        """All that must be verified."""
        yield from (saved.request() for saved in self._whole)
        yield from self._regions

    def nbytes(self) -> int:
        """The size of all that is read."""
        return sum(saved.nbytes for saved in self._whole) + sum(map(request_bytes, self._regions))

    def fit(
        self, kind: TensorKind, like: Any, dtype: DType | None, saved: Any, name: str
    ) -> _Reader:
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
        return _Reader(self, saved, dtype)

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
            if _may_overflow(*pair):
                holds = partial(_in_all, _stays_finite, saved, regions, dtype)
                self.checks.append(_Check(f"{name} {difference}, with values too large", holds))
        elif floating and not self._strict:
            self.casts.append(f"{name} ({saved.dtype} to {dtype})")
        elif real and (self._cast or (crosses and (integers or not saved.shape))):
            holds = partial(_in_all, _converts_exactly, saved, regions, dtype)
            self.checks.append(_Check(f"{name} {difference}, with values that would change", holds))
        else:
            raise Misfit(difference + (" (cast=True converts it)" if real else ""))

    def in_place(
        self, kind: TensorKind, tensor: Any, saved: Any, name: str, *, may_replace: bool = False
    ) -> Build:
        """Overwrite a tensor. Tied ones must have been saved alike, unless `may_replace`."""
        kind.state.check_has_values(tensor)
        reader = self.fit(kind, tensor, None, saved, name)
        fill = _Fill(self, reader.saved, reader.dtype, kind.state, tensor, name, may_replace)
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
        firsts: dict[Hashable, _Fill] = {}
        for fill, code in zip(self._fills, hashes, strict=True):
            if code not in repeated or (first := firsts.setdefault(fill.identity(), fill)) is fill:
                continue
            self.repeats.add(id(fill))
            if first.saved is fill.saved:
                continue
            if fill.may_replace:
                self.replaced.add(id(fill))
            else:
                problem = (
                    f"{fill.name} is tied to {first.name} here, and was saved with other values"
                )
                self.checks.append(_Check(problem, partial(_equal, fill, first)))

    def filled(self) -> set[Hashable]:
        """The identity of every tensor that is overwritten."""
        return {fill.identity() for fill in self._fills}

    def new(self, kind: TensorKind, like: Any, saved: Any, name: str) -> Build:
        """A new tensor, placed as `like` is. Tensors tied in both trees stay tied."""
        make = self.slot(kind, like, None, saved, name)
        return partial(self._once, (id(saved), kind.state.identity(like)), make)

    def slot(
        self, kind: TensorKind, like: Any, dtype: DType | None, saved: Any, name: str
    ) -> Build:
        """A new tensor that shares its memory with no other, whatever was tied."""
        read = self.fit(kind, like, dtype, saved, name).read
        return partial(call_borrowing, kind.state.restore, like, read)

    def as_array(self, saved: LazyTensor) -> Build:
        self._whole.append(saved)
        return partial(self._once, id(saved), partial(self._copy, saved))

    def as_saved(self, saved: LazyTensor, *, owned: bool) -> Build:
        """Load a tensor that has no template, onto a device if it was saved from one.

        If `owned` by a stateful object it gets the framework that saved it, and otherwise the
        selected one. No framework is imported for it.
        """
        framework = self._framework_for(saved.origin, owned)
        if framework is None or framework.tensors.storable(saved.dtype) != saved.dtype:
            return self.as_array(saved)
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
        create = partial(framework.state.create, _Reader(self, saved, saved.dtype).read, device)
        return partial(self._once, id(saved), create)

    def _copy(self, saved: LazyTensor) -> Array:
        array = np.empty(saved.shape, saved.dtype)
        copy_all([(_Reader(self, saved, saved.dtype).read(), array)])
        return array

    def _once(self, key: Hashable, make: Build) -> Any:
        if key not in self._made:
            self._made[key] = call_borrowing(make)
        return self._made[key]


def _framework_for(origin: Origin | None, owned: bool) -> Framework | None:
    if origin is None:
        return None
    own = next((f for f in table.imported_frameworks() if f.name == origin.framework), None)
    if own is not None and own.priority is None:  # It was a plain array.
        return None
    backend = selection.current()
    return own if backend is None or (owned and own is not None) else backend.impl
