"""Python runs this as a child of a redirected program starts: its folder is on `PYTHONPATH`."""

import importlib
import importlib.util
import sys
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [path for path in sys.path if Path(path) != here]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # The installation's own, which this one hid.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)
    if importlib.util.find_spec("polyaccel"):  # The child may be another installation's Python.
        importlib.import_module("polyaccel.redirect.activation").inherit()


_start()
