"""The NumPy backend."""

from polyaccel.plugin import Framework
from polyaccel_numpy.devices import NumpyDevice

__all__ = ["FRAMEWORK", "NumpyDevice"]

FRAMEWORK = Framework(
    name="numpy",
    package=__name__,
    aliases=("np",),
    priority=None,
    install="pip install numpy",
)
