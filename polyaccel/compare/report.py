"""A report, as text, JSON or a page."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, replace

from polyaccel.compare.findings import Difference, Findings
from polyaccel.compare.page import render
from polyaccel.errors import printable

_SHOWN = 10


class Report(Findings):
    """The outcome of `compare`, with the attributes of `Findings`. It prints as a short table."""

    def to_json(self) -> str:
        """The report for a program."""
        document = {
            "compared": self.compared,
            "differences": [asdict(each) for each in self.differences],
            "not_compared": [
                {"op": op, "reason": reason, "calls": calls}
                for (op, reason), calls in self.not_compared.items()
            ],
            "first_nan": self.first_nan and asdict(self.first_nan),
            "cure": self.cure,
            "devices": sorted(self.devices),
            "ops": dict(self.ops),
        }
        return json.dumps(document, indent=2, allow_nan=False)

    def to_html(self) -> str:
        """One page that needs no other file, with the module tree and a plot of the errors."""
        return render(self)

    def __repr__(self) -> str:
        lines = [self.summary, *self._table()]
        if nan := self.first_nan:
            lines.append(f"The first NaN comes from {nan.op}, {nan.place}. {nan.detail}")
        for reason, ops in self.skipped_by_reason().items():
            lines.append(f"Not compared ({reason}): {', '.join(ops)}")
        if self.cure:
            lines += ["To run the wrong ops on the host, set:", f"  {self.cure}"]
        return "\n".join(printable(line, keep="") for line in lines)

    def _table(self) -> list[str]:
        """Each op once, at the first place where it is wrong."""
        by_op: dict[str, list[Difference]] = {}
        for each in self.differences:
            by_op.setdefault(each.op, []).append(each)
        lines = []
        for op, (first, *others) in list(by_op.items())[:_SHOWN]:
            calls = first.calls + sum(each.calls for each in others)
            elsewhere = f", in {len(others) + 1} places" if others else ""
            ranks = sorted({rank for each in (first, *others) for rank in each.ranks})
            on = f", on rank {', '.join(map(str, ranks))}" if any(ranks) else ""
            rows = {
                "inputs": ", ".join(first.inputs[:6]) + ", ..." * (len(first.inputs) > 6),
                "fault": first.detail,
                "calls": f"{calls:,} of {max(self.ops[op], calls):,}{elsewhere}{on}",
                "repeat": first.reproducer,
            }
            lines += ["", f"{op}: {first.place}"]
            lines += [f"  {name:<7} {text}" for name, text in rows.items() if text]
        if rest := list(by_op)[_SHOWN:]:
            lines += ["", f"Also wrong: {', '.join(rest)}"]
        return [*lines, ""] if lines else []


def merge(reports: Iterable[Report]) -> Report:
    """The reports of several processes as one."""
    whole = Report()
    found: dict[tuple[str, ...], Difference] = {}
    differences, points, nans = [], [], []
    for report in reports:
        whole.compared += report.compared
        whole.not_compared += report.not_compared
        whole.devices |= report.devices
        whole.ops += report.ops
        whole.already_on_host = report.already_on_host
        for key, (calls, share) in report.modules.items():
            earlier_calls, earlier_share = whole.modules.get(key, (0, 0.0))
            whole.modules[key] = earlier_calls + calls, max(earlier_share, share)
        differences += report.differences
        points += report.trace.points
        nans += [report.first_nan] if report.first_nan else []
    for each in sorted(differences, key=lambda each: (each.position, each.ranks)):
        first = found.setdefault(
            (each.op, each.kind, each.model, each.place), replace(each, calls=0)
        )
        first.calls += each.calls
        first.ranks = sorted({*first.ranks, *each.ranks})
    whole.differences = list(found.values())
    whole.first_nan = min(nans, key=lambda each: each.position, default=None)
    for point in sorted(points):
        whole.trace.add(point)
    return whole
