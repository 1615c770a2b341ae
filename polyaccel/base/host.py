"""The CPU's name, cores and memory."""

from __future__ import annotations

import os
import platform
import re
import sys
from pathlib import Path


def _proc_field(file: str, name: str) -> str | None:
    """A field of Linux's /proc that psutil does not report."""
    text = Path("/proc", file).read_text() if sys.platform == "linux" else ""
    found = re.search(rf"^{name}\s*:\s*(.+)", text, re.M)
    return found[1] if found else None


def cpu_name() -> str | None:
    return _proc_field("cpuinfo", "model name") or platform.processor() or None


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory() -> dict[str, int | None]:
    """The fields of `MemoryStats`. No framework counts CPU tensors, so it is the resident size."""
    import psutil  # It is slow to import.

    machine, peak = psutil.virtual_memory(), _proc_field("self/status", "VmHWM")
    allocated = psutil.Process().memory_info().rss
    return {
        "allocated": allocated,
        "peak": max(allocated, int(peak.split()[0]) * 1024) if peak else None,
        "free": machine.available,
        "total": machine.total,
    }
