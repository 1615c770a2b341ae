"""Every private name of JAX's that this backend uses. A test checks that each exists."""

from typing import Any

from jax._src import xla_bridge
from jax._src.mesh import get_concrete_mesh, thread_resources

has_started = xla_bridge.backends_are_initialized
# jax.sharding.get_mesh raises under a trace.
set_mesh_value = get_concrete_mesh


def legacy_mesh() -> Any:
    """The mesh of a `with mesh:` block."""
    return thread_resources.env.physical_mesh
