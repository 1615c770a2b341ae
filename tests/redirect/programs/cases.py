"""Runs a program's cases in one process, and reports each one's outcome to the test."""

import json
import os
import sys
import traceback
from pathlib import Path

KIND = os.environ["POLYACCEL_DEVICE"]


def is_on_device(*tensors):
    # A format string gives the true name alone.
    return bool(tensors) and all(f"{t.device}".partition(":")[0] == KIND for t in tensors)


def run(names):
    """Call every `case_*` function, or those named after the report's folder."""
    folder, *chosen = sys.argv[1:]
    outcomes = {}
    for name, case in list(names.items()):
        if name.startswith("case_") and (not chosen or name in chosen):
            try:
                case()
                outcomes[name] = None
            except Exception:
                outcomes[name] = traceback.format_exc()
    Path(folder, f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(outcomes))
