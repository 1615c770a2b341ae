"""Every private name of JAX's that this backend uses. A test checks that each exists."""

from jax._src import xla_bridge

has_started = xla_bridge.backends_are_initialized
