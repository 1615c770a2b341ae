"""Turns the calls that a framework's part observes into a report."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from polyaccel.compare.findings import Difference, Point
from polyaccel.compare.part import Call, comparing
from polyaccel.compare.report import Report
from polyaccel.compare.yardstick import Fault, Judgement
from polyaccel.devices.request import listed_host_ops
from polyaccel.job.group import get_rank
from polyaccel.plugin import Framework
from polyaccel.registry import table


class Recorder:
    """The `Observer` that fills a `Report`.

    Args:
        framework: Whose ops it is told of.
        reproducers: Where to make a new folder for the reproducers, once there is one to write.
            With None there are none.
        after_call: Called after each call, with the difference if it is a new one.
    """

    def __init__(
        self,
        framework: Framework,
        reproducers: Path | None,
        after_call: Callable[[Difference | None], object] = lambda difference: None,
    ) -> None:
        self.report = Report(already_on_host=listed_host_ops())
        self._framework, self._part = framework, comparing(framework)
        self._parent = reproducers
        self._folder: Path | None = None
        self._after_call = after_call
        self._found: dict[tuple[object, ...], Difference] = {}
        self._scripts: dict[tuple[str, str], str | None] = {}

    def skip(self, op: str, reason: str) -> None:
        self.report.not_compared[op, reason] += 1

    def check(self, call: Call) -> None:
        outputs, host = call.on_device(), call.on_host()
        for got, wanted in zip(outputs, host or (), strict=False):
            if got.shape != wanted.shape:
                detail = f"An output has shape {list(got.shape)}, not {list(wanted.shape)}."
                return self.fault(call, "shape", detail)
        judgement = Judgement(call)
        judgement.decide(outputs, host)
        new = None
        if fault := judgement.fault:
            new = self._add(call, _kind(fault), lambda: _describe(fault), fault)
        elif self.report.first_nan is None and judgement.makes_nan:
            detail = "The host makes it too, so the cause lies in the op's inputs."
            self.report.first_nan = self._difference(call, "nan", detail)
        self._count(call, judgement.share, new)

    def fault(self, call: Call, kind: str, detail: str) -> None:
        self._count(call, math.inf, self._add(call, kind, lambda: detail, None))

    def _count(self, call: Call, share: float, new: Difference | None) -> None:
        report, key = self.report, (call.model, call.module)
        report.trace.add(Point(report.compared, share, call.op, call.module or call.model))
        report.compared += 1
        report.ops[call.op] += 1
        report.devices.add(call.device)
        calls, worst = report.modules.get(key, (0, 0.0))
        report.modules[key] = calls + 1, max(worst, share)
        self._after_call(new)

    def _difference(self, call: Call, kind: str, detail: str) -> Difference:
        return Difference(
            op=call.op,
            kind=kind,
            detail=detail,
            model=call.model,
            module=call.module or call.model,
            where=call.where,
            direction="backward" if call.backward else "forward",
            inputs=call.describe_inputs(),
            position=self.report.compared,
            ranks=[get_rank()],
        )

    def _add(
        self, call: Call, kind: str, describe: Callable[[], str], fault: Fault | None
    ) -> Difference | None:
        """Count a wrong call, and return its difference if the place is a new one."""
        key = (call.op, kind, call.model, call.module, call.where, call.backward)
        if key in self._found:
            self._found[key].calls += 1
            return None
        new = self._found[key] = self._difference(call, kind, describe())
        if fault:
            got, host, exact = _worst_values(fault)
            new.error, new.host_error = _number(abs(got - exact)), _number(abs(host - exact))
            new.ratio = _number(fault.ratio)
        # One for each op: a wrong product in a large model would otherwise fill the disk.
        if (call.op, kind) not in self._scripts:
            self._scripts[call.op, kind] = self._write_reproducer(call, kind, fault)
        new.reproducer = self._scripts[call.op, kind]
        new.host_op = self._part.host_op_for(call.op)
        self.report.differences.append(new)
        return new

    def _write_reproducer(self, call: Call, kind: str, fault: Fault | None) -> str | None:
        if self._parent is None:
            return None
        check = None
        if fault:
            check = {"output": fault.output, "expected": fault.exact}
            check |= {"allowed": fault.allowed, "average": fault.average}
        rows = table.rows(self._framework)
        requires = next((row.requires for row in rows if row.kind == call.device), None)
        name = re.sub(r"\W", "_", call.op)
        try:
            if self._folder is None:  # It holds the user's data, so only the user may read it.
                self._parent.mkdir(parents=True, exist_ok=True)
                self._folder = Path(tempfile.mkdtemp(prefix="reproducers-", dir=self._parent))
            script = self._folder.absolute() / f"{name}_{kind}.py"
            return str(script) if call.write_reproducer(script, requires, check) else None
        except OSError as error:
            self.skip(call.op, f"its reproducer could not be saved: {error}")
            return None


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _worst_values(fault: Fault) -> tuple[float, float, float]:
    at = int(fault.shares.argmax())
    return fault.got.flat[at].item(), fault.host.flat[at].item(), fault.exact.flat[at].item()


def _kind(fault: Fault) -> str:
    return "value" if math.isfinite(_worst_values(fault)[0]) else "nan"


def _describe(fault: Fault) -> str:
    got, _, exact = _worst_values(fault)
    index = [int(i) for i in np.unravel_index(fault.shares.argmax(), fault.shares.shape)]
    element = f"output {fault.output}" if fault.output else "output"
    element += str(index) if index else ""
    values = f"{got:.7g}, not {exact:.7g}" if isinstance(got, float) else f"{got}, not {exact}"
    ratio = f": {fault.ratio:,.0f} times the host's error" if fault.ratio < 1e12 else ""
    wrong = int((fault.shares > 1).sum())
    extent = f"{wrong:,} of {fault.got.size:,} wrong" if wrong else "wrong on average"
    return f"{element} is {values}{ratio} ({extent})"
