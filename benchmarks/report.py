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


def chart(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = [(r, target) for r in results for target in r.targets if r.unit == "s"][::-1]
    ratios = [result.speedup(target) for result, target in bars]
    goals = [target.speedup for _, target in bars]
    figure = Figure(figsize=(11, 1.2 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    places = range(len(bars))
    colours = ["#2a7ab0" if r >= g else "#d9822b" for r, g in zip(ratios, goals, strict=True)]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter(goals, places, marker="|", color="black", s=120, zorder=3)
    for place, ratio, goal in zip(places, ratios, goals, strict=True):
        axes.text(max(ratio, goal, 1) * 1.04, place, f"{ratio:.2f}x", va="center", fontsize=8)
    labels = [f"{result.name} ({target.text})".replace("`", "") for result, target in bars]
    axes.set_yticks(places, labels, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.1, y=0.01)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("peer's time ÷ polyaccel's\n(tick: target; blue: met; orange: missed)")
    figure.savefig(path, dpi=110)


def publish(results: Sequence[Result], device: str, page: Path) -> None:
    """Replace the marked part of the page, and the chart beside it."""
    picture = page.with_suffix(".png")
    chart(results, picture)
    body = f"\n{machine(device)}\n\n![Each target's ratio]({picture.name})\n\n{table(results)}\n"
    marked = re.compile(r"(?<=<!-- results -->).*(?=<!-- end of results -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: body, page.read_text("utf-8")), "utf-8")
