"""One run's results as a table and a chart."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.harness import OURS, Result
from polyaccel.base.host import cpu_name

_PACKAGES = ("torch", "jax", "tensorflow-cpu", "accelerate", "lightning-fabric", "orbax-checkpoint")
_UNITS = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")),
    "bytes": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")),
}


def _figure(result: Result, contender: str) -> str:
    value = result.median(contender)
    if result.unit == "launches":
        return f"{value:g}"
    scales = _UNITS[result.unit]
    scale, unit = next((pair for pair in scales if value >= pair[0]), scales[-1])
    scaled = value / scale
    spread = f" ±{result.spread(contender):.0%}" if len(result.samples[contender]) > 1 else ""
    return f"{scaled:.{0 if scaled >= 100 else 1 if scaled >= 10 else 2}f} {unit}{spread}"


def row(result: Result) -> str:
    peers = [f"{name}: {_figure(result, name)}" for name in result.samples if name != OURS]
    verdicts = [
        f"{target.text}: {(ratio := result.speedup(target)):.2f}x, "
        + ("met" if ratio >= target.speedup else "**missed**")
        for target in result.targets
    ]
    cells = (result.name, _figure(result, OURS), "<br>".join(peers), "<br>".join(verdicts))
    return f"| {' | '.join(cells)} |"


def table(results: Sequence[Result]) -> str:
    head = ["| case | polyaccel | beside | target: peer ÷ polyaccel |", "|---|---|---|---|"]
    return "\n".join([*head, *map(row, results)])


def machine(device: str) -> str:
    installed = {dist.name.replace("_", "-"): dist.version for dist in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return (
        f"Device `{device}`; {os.cpu_count()} cores of {cpu_name()}; {platform.system()}; "
        f"Python {platform.python_version()}; {versions}."
    )


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line[1:-1].split("|")]


def chart(rows: Sequence[str], path: Path) -> None:
    """A bar for each target of the table's rows that are timed."""
    from matplotlib.figure import Figure

    bars = [
        (f"{name} ({goal})".replace("`", ""), float(ratio), verdict == "met")
        for name, figure, _, targets in map(_cells, reversed(rows))
        if re.match(r"[\d.]+ [mµ]?s\b", figure)
        for goal, ratio, verdict in re.findall(r"(?:^|<br>)(.+?): ([\d.]+)x, ([*\w]+)", targets)
    ]
    labels, ratios, are_met = zip(*bars, strict=True)
    figure = Figure(figsize=(11, 1.2 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    places = range(len(bars))
    colours = ["#2a7ab0" if is_met else "#d9822b" for is_met in are_met]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, ratio in zip(places, ratios, strict=True):
        axes.text(max(ratio, 1) * 1.04, place, f"{ratio:.2f}x", va="center", fontsize=8)
    axes.set_yticks(places, labels, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.1, y=0.01)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("peer's time ÷ polyaccel's\n(blue: target met; orange: missed)")
    figure.savefig(path, dpi=110)


def publish(results: Sequence[Result], device: str, page: Path, *, whole: bool) -> None:
    """Rewrite the page's table and its chart. Unless the run was `whole`, the other rows stay."""
    text = page.read_text("utf-8")
    marked = re.compile(r"(?<=<!-- results -->).*(?=<!-- end of results -->)", re.DOTALL)
    old = [] if whole else re.findall(r"^\|.*$", marked.findall(text)[0], re.MULTILINE)[2:]
    rows = list({_cells(line)[0]: line for line in (*old, *map(row, results))}.values())
    picture = page.with_suffix(".png")
    chart(rows, picture)
    lines = "\n".join([table([]), *rows])
    body = f"\n{machine(device)}\n\n![Each target's ratio]({picture.name})\n\n{lines}\n"
    page.write_text(marked.sub(lambda _: body, text), "utf-8")
