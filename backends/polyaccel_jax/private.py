"""Every private name of JAX's that this backend uses. A test checks that each exists."""

from typing import Any

from jax._src import distributed, xla_bridge
from jax._src.mesh import get_concrete_mesh, thread_resources

has_started = xla_bridge.backends_are_initialized
# jax.sharding.get_mesh raises under a trace.
set_mesh_value = get_concrete_mesh


def legacy_mesh() -> Any:
    """The mesh of a `with mesh:` block."""
    return thread_resources.env.physical_mesh


def start_cpu_last() -> None:
    """JAX starts its platforms in the order of their registration."""
    factories = xla_bridge._backend_factories
    factories["cpu"] = factories.pop("cpu")


def job_store() -> Any:
    """The client of the key-value store that `jax.distributed` runs in rank 0."""
    return distributed.global_state.client
