"""Repeat each op of a device on the host, and name those that the device gets wrong.

Python makes this package the attribute `polyaccel.compare` whenever a module in it is imported,
which would hide a function of that name. So the package itself can be called.
"""

import inspect
import sys
from types import ModuleType

from polyaccel.compare.findings import Difference
from polyaccel.compare.function import compare
from polyaccel.compare.report import Report

__all__ = ["Difference", "Report"]


class _CallablePackage(ModuleType):
    __call__ = staticmethod(compare)
    __signature__ = inspect.signature(compare)


sys.modules[__name__].__class__ = _CallablePackage
__doc__ = str(compare.__doc__)  # For help(pa.compare).
