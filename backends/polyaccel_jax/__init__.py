"""The JAX backend. Importing this package does not import JAX."""

from typing import TYPE_CHECKING

from polyaccel.plugin import Framework

__all__ = ["FRAMEWORK", "JaxDevice"]

FRAMEWORK = Framework(
    name="jax",
    package=__name__,
    priority=10,
    install="pip install 'polyaccel[jax]'",
    joins_first=True,
)

if TYPE_CHECKING:
    from polyaccel_jax.devices import JaxDevice
else:

    def __getattr__(name):
        if name != "JaxDevice":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from polyaccel_jax.devices import JaxDevice

        return JaxDevice
