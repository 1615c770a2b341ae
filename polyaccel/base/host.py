"""The CPU's name and memory."""

from __future__ import annotations

import platform
import re
from pathlib import Path

import psutil


def _proc_field(file: str, name: str) -> str | None:
    """A field of Linux's /proc that psutil does not report."""
    path = Path("/proc", file)
    found = re.search(rf"^{name}\s*:\s*(.+)", path.read_text(), re.M) if psutil.LINUX else None
    return found[1] if found else None


def cpu_name() -> str | None:
    return _proc_field("cpuinfo", "model name") or platform.processor() or None


def host_memory() -> dict[str, int | None]:
    """The fields of `MemoryStats`. No framework counts CPU tensors, so it is the resident size."""
    machine, peak = psutil.virtual_memory(), _proc_field("self/status", "VmHWM")
    allocated = psutil.Process().memory_info().rss
    return {
        "allocated": allocated,
        "peak": max(allocated, int(peak.split()[0]) * 1024) if peak else None,
        "free": machine.available,
        "total": machine.total,
    }
