"""Decides whether a device's output is wrong, or only rounded differently.

Errors are counted in units. An element's unit is one rounding of its exact value, or of the
tensor's median value if that is larger: kernels are accurate on the scale of their tensor, not of
each element that happens to lie near zero. An output is wrong if its worst element, or its average,
is many times further from the float64 result than the host's is, and than one unit.

On a sum that cancels, the host may be exact by luck. So before an output is called wrong, the host
repeats the op on inputs that are each moved by one rounding, and a unit grows to its error there.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polyaccel.compare.part import Call
from polyaccel.plugin import Array

_NUDGES = 8
_CLEARLY_RIGHT = 0.5  # An estimate below this share of the limit is not refined.
_MEDIAN_SAMPLE = 512
# The units of error that the host is granted when it is itself the device. XLA's lgamma needs them.
_UNKNOWN_HOST_ERROR = 16


class Precision(NamedTuple):
    """A float format, and how many times the host's error a right kernel may have in it.

    Attributes:
        rounding: The largest relative error of one rounding.
        smallest: The least unit. Many chips flush values below float32's normal range to zero.
        largest: The largest finite value.
        worst: The limit for any one element.
        average: The limit for the root mean square of a large tensor.
    """

    rounding: float
    smallest: float
    largest: float
    worst: float
    average: float


# A narrow kernel sums in float32 and rounds a few times at most. A wide one has no wider format to
# work in, so its approximations and the order of its sums all show.
_PRECISIONS = {
    "float64": Precision(2.0**-53, 2.0**-1022, 1.7976931348623157e308, 128, 32),
    "float32": Precision(2.0**-24, 2.0**-126, 3.4028234e38, 128, 32),
    "tf32": Precision(2.0**-10, 2.0**-126, 3.4028234e38, 8, 2),  # Some chips truncate to it.
    "float16": Precision(2.0**-11, 2.0**-25, 65504.0, 8, 2),
    "bfloat16": Precision(2.0**-8, 2.0**-126, 3.3895313e38, 8, 2),
}
_PRECISIONS |= {"complex64": _PRECISIONS["float32"], "complex128": _PRECISIONS["float64"]}


def coarsest(names: Iterable[str]) -> Precision:
    """The precision that an op on these dtypes can be held to."""
    return max(
        (_PRECISIONS[name] for name in names if name in _PRECISIONS),
        default=_PRECISIONS["float32"],
    )


@dataclass(frozen=True)
class Fault:
    """A wrong output.

    Attributes:
        output: Which of the op's outputs.
        got, host, exact: It, on the device, on the host, and in float64.
        allowed: How far from `exact` each element may be.
        average: The share of `allowed` that the elements may use on average.
        shares: The share of `allowed` that each element uses.
        ratio: The error as a multiple of the host's, or of one rounding if that is more.
    """

    output: int
    got: Array
    host: Array
    exact: Array
    allowed: Array
    average: float
    shares: Array
    ratio: float


class _Measure(NamedTuple):
    """An error, in units: of each element, of the worst, and on average."""

    each: Array
    worst: float
    average: float


def _units(reference: Array, precision: Precision) -> Array:
    size = np.abs(reference)
    if not math.isfinite(size.max()):
        size[~np.isfinite(size)] = 0
    sample = size[:: size.size // _MEDIAN_SAMPLE | 1]
    sample = sample[sample > 0]
    sample.sort()
    median = float(sample[sample.size // 2]) if sample.size else 0.0
    size *= precision.rounding
    least = max(median * precision.rounding, precision.smallest)
    return np.maximum(size, least, out=size)


def _measure(each: Array) -> _Measure:
    # Not `each @ each`: BLAS's threads then spin, and take the cores from the framework's next op.
    return _Measure(each, float(each.max()), math.sqrt(float(np.square(each).mean())))


class Judgement:
    """Judges one call, and does no more work than it takes to acquit it.

    Attributes:
        share: The largest error, as a share of what is allowed.
        fault: The first wrong output, if there is one.
        makes_nan: An output holds a NaN, though no input does.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self.share = 0.0
        self.fault: Fault | None = None
        self._gives_nan = False

    def decide(self, outputs: Sequence[Array], host: Sequence[Array] | None) -> None:
        """Judge each output. Without `host`, only an error far beyond rounding is a fault."""
        for number, got in enumerate(outputs):
            twin = None if host is None else host[number]
            if got.size and (twin is None or not (got == twin).all()):
                with np.errstate(all="ignore"):
                    self.fault = self._judge(number, got, twin)
                if self.fault:
                    return

    @property
    def makes_nan(self) -> bool:
        inputs = self._call.inputs() if self._gives_nan else ()
        return bool(inputs) and not any(np.isnan(array).any() for array in inputs)

    @cached_property
    def _precision(self) -> Precision:
        return coarsest(self._call.precisions())

    @cached_property
    def _exact(self) -> Sequence[Array] | None:
        return self._call.in_float64()

    @cached_property
    def _has_overflowed(self) -> bool:
        return not all(np.isfinite(array).all() for array in self._call.inputs())

    @cached_property
    def _spread(self) -> list[Array]:
        """How far off the host is in each element when the inputs are rounded at random."""
        references = self._exact or self._call.on_host() or ()
        random, step = np.random.default_rng(0), self._precision.rounding
        squares = [np.zeros(exact.shape) for exact in references]
        for _ in range(_NUDGES):
            moved = self._call.nudged(lambda x: x * (1 + random.uniform(-step, step, x.shape)))
            for total, exact, other in zip(squares, references, moved or (), strict=False):
                if other.shape == exact.shape and exact.dtype.kind == "f":
                    total += np.nan_to_num(other - exact, nan=0, posinf=0, neginf=0) ** 2
        return [np.sqrt(total / _NUDGES).ravel() for total in squares]

    def _distance(self, got: Array, reference: Array) -> Array:
        """Elementwise. It is infinite where one is a number and the other is not."""
        distance: Array = np.abs(got - reference)
        if math.isfinite(distance.max()):
            return distance
        self._gives_nan |= bool(np.isnan(got).any())
        top = self._precision.largest
        short_of_overflow = np.abs(np.sign(got) * top - reference.clip(-top, top))
        distance = np.where(np.isinf(got) & (abs(reference) > top / 2), short_of_overflow, distance)
        distance[np.isnan(distance)] = np.inf
        distance[(got == reference) | (np.isnan(got) & np.isnan(reference))] = 0
        if self._has_overflowed:  # Whether infinities then make NaN depends on the formula.
            distance[~np.isfinite(got) & ~np.isfinite(reference)] = 0
        return distance

    def _limits(self, size: int) -> tuple[float, float]:
        """The average of a few elements is as uncertain as the worst of them."""
        worst, average = self._precision.worst, self._precision.average
        return worst, average + (worst - average) / math.sqrt(size)

    def _acquits(self, error: _Measure, host: tuple[float, float], most: float) -> bool:
        """Whether the error is at most that share of the limits, given the host's own two."""
        worst, average = self._limits(error.each.size)
        share = max(error.worst / (worst * host[0]), error.average / (average * host[1]))
        if share <= most:
            self.share = max(self.share, share)
        return share <= most

    def _judge(self, number: int, got: Array, host: Array | None) -> Fault | None:
        if got.dtype.kind != "f":
            return self._judge_exactly(number, got, host)
        values = got.ravel()
        if host is not None:
            from_host = self._distance(values, host.ravel())
            measure = _measure(from_host / _units(host.ravel(), self._precision))
            if self._acquits(measure, (1, 1), _CLEARLY_RIGHT):
                return None
        exact = self._exact_output(number, got, host)
        if exact is None:
            return None
        wide = exact.astype(np.float64).ravel()
        error, host_error = self._distance(values, wide), np.zeros(wide.size)
        if host is not None:
            # The host's answer is right by definition, even where float64 takes another branch.
            error[from_host == 0] = 0
            host_error = np.nan_to_num(self._distance(host.ravel(), wide), posinf=0)
        units = _units(wide, self._precision)
        least = _UNKNOWN_HOST_ERROR if host is None else 1
        for is_final in (False, True):
            if is_final:
                units = self._widened(units, number)
            measure, own = _measure(error / units), _measure(host_error / units)
            host_worst, host_average = max(own.worst, least), max(own.average, least)
            if self._acquits(
                measure, (host_worst, host_average), 1 if is_final else _CLEARLY_RIGHT
            ):
                return None
        worst, average = self._limits(wide.size)
        limit, average_limit = worst * host_worst, average * host_average
        self.share = max(measure.worst / limit, measure.average / average_limit)
        allowed, shares = (units * limit).reshape(got.shape), measure.each / limit
        return Fault(
            number,
            got,
            exact if host is None else host,
            exact,
            allowed,
            average_limit / limit,
            shares.reshape(got.shape),
            measure.worst / host_worst,
        )

    def _exact_output(self, number: int, got: Array, host: Array | None) -> Array | None:
        if self._exact is None or self._exact[number].shape != got.shape:
            return host
        return self._exact[number]

    def _widened(self, units: Array, number: int) -> Array:
        """The units, allowing for how hard these inputs are."""
        if self._spread[number].size == units.size:
            units = np.maximum(units, self._spread[number])
        # A running sum of n terms is off by about sqrt(n) roundings of its accumulator.
        terms = max((array.size for array in self._call.inputs()), default=0) / units.size
        accumulator = min(self._precision.rounding, _PRECISIONS["float32"].rounding)
        return units * max(1.0, math.sqrt(terms) / 16 * accumulator / self._precision.rounding)

    def _judge_exactly(self, number: int, got: Array, host: Array | None) -> Fault | None:
        exact = self._exact_output(number, got, host)
        if exact is None:
            return None
        host = exact if host is None else host
        wrong = (got != host) & (got != exact)
        if not wrong.any():
            return None
        self.share = math.inf
        allowed = np.where(wrong, 0, np.inf)  # Elsewhere, a mended kernel may break a tie anew.
        return Fault(number, got, host, host, allowed, 1, np.where(wrong, np.inf, 0), math.inf)
