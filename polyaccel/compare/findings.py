"""What a comparison found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_POINTS = 2048


@dataclass
class Difference:
    """An op that the device gets wrong, at one place in the program. It describes the first call.

    Attributes:
        op: Its name, such as "gelu".
        kind: "value"; "nan", for a NaN or an infinity that the host does not make; "shape";
            "dtype"; "input", if it wrote to one; "missing"; or "error", if it raised.
        detail: What is wrong, in a sentence.
        model: The class of the outermost module that was running.
        module: The innermost one's name in `named_modules()`; for the model itself, its class.
        where: `file:line`. For a backward op, the line of its forward op.
        direction: "forward" or "backward".
        inputs: The dtype and shape of each.
        position: How many ops were compared before it.
        error: How far the worst element is from the float64 result. None if that is no number.
        host_error: The same for the host, in that element.
        ratio: The error as a multiple of the host's worst, or of one rounding if that is more.
        calls: How many calls were wrong.
        ranks: The ranks on which any was.
        reproducer: The path of a script that repeats the op's first wrong call.
        host_op: The name under which `POLYACCEL_HOST_OPS` moves it to the host, if it can.
    """

    op: str
    kind: str
    detail: str
    model: str
    module: str
    where: str
    direction: str
    inputs: list[str]
    position: int
    error: float | None = None
    host_error: float | None = None
    ratio: float | None = None
    calls: int = 1
    ranks: list[int] = field(default_factory=list)
    reproducer: str | None = None
    host_op: str | None = None

    @property
    def place(self) -> str:
        """The direction, module and line, in words."""
        module = f" in {self.module}" if self.module else ""
        return f"{self.direction}{module}" + (f" at {self.where}" if self.where else "")


class Point(NamedTuple):
    """One call in the plot. `share` is its error as a share of what is allowed."""

    position: int
    share: float
    op: str
    module: str


class Trace:
    """The error of each call in order. A long run keeps only the worst of each stretch."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._stretch = 1

    def add(self, point: Point) -> None:
        last = self.points[-1] if self.points else None
        if last and last.position // self._stretch == point.position // self._stretch:
            if point.share > last.share:
                self.points[-1] = point
            return
        self.points.append(point)
        if len(self.points) > _POINTS:
            points, self.points, self._stretch = self.points, [], self._stretch * 2
            for each in points:
                self.add(each)


@dataclass(repr=False)
class Findings:
    """The contents of a report.

    Attributes:
        compared: How many calls of ops were compared.
        differences: What the device gets wrong, earliest first.
        not_compared: How many calls were not, by `(op, reason)`.
        first_nan: The first op that made a NaN from inputs without one, on the host too. That is
            the program's doing, so it is not among the differences.
        result: What the function returned.
        devices: The kinds of device that ran the ops.
        ops: The calls compared, by op.
        modules: The calls compared and their largest share of the allowed error, by
            `(model, module)`.
        trace: The errors in the order of execution.
        already_on_host: What `POLYACCEL_HOST_OPS` named during the run.
    """

    compared: int = 0
    differences: list[Difference] = field(default_factory=list)
    not_compared: Counter[tuple[str, str]] = field(default_factory=Counter)
    first_nan: Difference | None = None
    result: Any = None
    devices: set[str] = field(default_factory=set)
    ops: Counter[str] = field(default_factory=Counter)
    modules: dict[tuple[str, str], tuple[int, float]] = field(default_factory=dict)
    trace: Trace = field(default_factory=Trace)
    already_on_host: Sequence[str] = ()

    @property
    def cure(self) -> str | None:
        """The setting that runs the wrong ops on the host."""
        wrong = [each.host_op for each in self.differences if each.host_op]
        names = dict.fromkeys([*self.already_on_host, *wrong])
        return f"POLYACCEL_HOST_OPS={','.join(names)}" if wrong else None

    @property
    def summary(self) -> str:
        """One sentence."""
        if not (self.compared or self.differences):
            return "Nothing was compared."
        wrong = len({each.op for each in self.differences})
        verdict = {0: "No differences", 1: "1 op differs"}.get(wrong, f"{wrong} ops differ")
        calls = f"{self.compared:,} calls of {len(self.ops)} ops"
        return f"Compared {calls} on {', '.join(sorted(self.devices))} with the host. {verdict}."

    def skipped_by_reason(self) -> dict[str, list[str]]:
        """The ops that were not compared, under each reason."""
        grouped: dict[str, list[str]] = {}
        for op, reason in self.not_compared:
            grouped.setdefault(reason, []).append(op)
        return grouped
