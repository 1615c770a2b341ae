"""The report as one HTML page. It has no script and loads nothing; every name is escaped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape

from polyaccel.compare.findings import Findings, Point
from polyaccel.errors import printable

_STYLE = """
:root { color-scheme: light dark; --wrong: #d1372c; --right: #3d7fc4; --rule: #8885 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .35rem .6rem }
td { border-top: 1px solid var(--rule) }
td:nth-child(even) { overflow-wrap: anywhere }
td:nth-child(3) { white-space: nowrap }
pre { background: #8882; padding: .6rem; white-space: pre-wrap; overflow-wrap: anywhere }
small { opacity: .75 }
details > :not(summary) { margin-left: 1.3rem }
.leaf { padding-left: 1rem }
.wrong { color: var(--wrong); font-weight: 600 }
svg { width: 100%; font-size: 12px; fill: currentColor }
circle { fill: var(--right) }
circle.wrong { fill: var(--wrong) }
line { stroke: var(--rule) }
line.wrong { stroke: var(--wrong); stroke-dasharray: 5 4 }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 985, 15, 255
_LOWEST, _HIGHEST = -3, 5  # The plot's range, in powers of ten.


def _text(value: object) -> str:
    return escape(printable(value, keep=""))


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A cell that is a list has a line for each item."""

    def cell(value: object) -> str:
        return "<br>".join(map(_text, value)) if isinstance(value, list) else _text(value)

    body = "".join(f"<tr>{''.join(f'<td>{cell(x)}</td>' for x in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{name}</th>' for name in head)}</tr>{body}</table>"


def _plot(points: Sequence[Point]) -> Iterator[str]:
    def height(power: float) -> float:
        share = (min(max(power, _LOWEST), _HIGHEST) - _LOWEST) / (_HIGHEST - _LOWEST)
        return _BOTTOM - share * (_BOTTOM - _TOP)

    last = max(points[-1].position, 1)
    yield '<svg viewBox="0 0 1000 285" role="img" aria-label="The error of each op, in order">'
    for power in range(_LOWEST, _HIGHEST + 1):
        y, style = height(power), "" if power else ' class="wrong"'
        bound = {_LOWEST: "≤ ", _HIGHEST: "≥ "}.get(power, "")
        label = f"{bound}{10.0**power:,g}" if power else "allowed"
        yield f'<line{style} x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
    yield f'<text x="{_LEFT}" y="278">first call</text>'
    yield f'<text x="{_RIGHT}" y="278" text-anchor="end">call {last + 1:,}</text>'
    for point in points:
        x = _LEFT + point.position / last * (_RIGHT - _LEFT)
        y = height(math.log10(point.share) if point.share else _LOWEST)
        style = 'class="wrong" r="4"' if point.share > 1 else 'r="2.2"'
        title = _text(f"{point.op} {point.module}: {point.share:.3g}")
        yield f'<circle {style} cx="{x:.1f}" cy="{y:.1f}"><title>{title}</title></circle>'
    yield "</svg>"


@dataclass
class _Branch:
    """A module, with the totals of all that it holds."""

    calls: int = 0
    share: float = 0.0
    wrong_ops: list[str] = field(default_factory=list)
    children: dict[str, _Branch] = field(default_factory=dict)


def _module_tree(report: Findings) -> _Branch:
    wrong: dict[tuple[str, str], list[str]] = {}
    for each in report.differences:
        wrong.setdefault((each.model, each.module), []).append(each.op)
    root = _Branch()
    for (model, module), (calls, share) in report.modules.items():
        branch = root
        for name in (model or "outside any module", *filter(None, module.split("."))):
            branch = branch.children.setdefault(name, _Branch())
            branch.calls += calls
            branch.share = max(branch.share, share)
        branch.wrong_ops = list(dict.fromkeys(wrong.get((model, module or model), ())))
    return root


def _branches(parent: _Branch) -> Iterator[str]:
    for name, branch in parent.children.items():
        is_wrong = branch.share > 1
        label = _text(f"{name}: {', '.join(branch.wrong_ops)}" if branch.wrong_ops else name)
        label = f'<span class="wrong">{label}</span>' if is_wrong else label
        error = "" if math.isinf(branch.share) else f", error {branch.share:,.2f} of allowed"
        label += f" <small>{branch.calls:,} calls{error}</small>"
        if branch.children:
            yield f"<details{' open' * is_wrong}><summary>{label}</summary>"
            yield from _branches(branch)
            yield "</details>"
        else:
            yield f'<div class="leaf">{label}</div>'


def _sections(report: Findings) -> Iterator[str]:
    yield f"<h1>polyaccel compare</h1><p>{_text(report.summary)}</p>"
    if report.cure:
        yield f"<p>To run the wrong ops on the host, set:</p><pre>{_text(report.cure)}</pre>"
    if nan := report.first_nan:
        yield f"<p>{_text(f'The first NaN comes from {nan.op}, {nan.place}. {nan.detail}')}</p>"
    if report.trace.points:
        yield "<h2>Error by op</h2><p>As a multiple of what is allowed. Point at a dot.</p>"
        yield from _plot(report.trace.points)
    yield "<h2>Modules</h2>"
    yield from _branches(_module_tree(report))
    if report.differences:
        rows = (
            (
                [each.op, each.direction],
                [each.module, each.where],
                each.inputs[:6],
                [each.detail, each.reproducer or ""],
                f"{each.calls:,}",
            )
            for each in report.differences
        )
        yield "<h2>Differences, earliest first</h2>"
        yield _table(("op", "module and line", "inputs", "fault and reproducer", "calls"), rows)
    if skipped := report.not_compared:
        yield "<h2>Not compared</h2>"
        yield _table(("op", "why", "calls"), ((*key, f"{n:,}") for key, n in skipped.items()))


def render(report: Findings) -> str:
    """The whole page."""
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>polyaccel compare</title><style>{_STYLE}</style>"
    )
    return "\n".join([head, *_sections(report), "</html>\n"])
