"""Every private name of JAX's that this backend uses. A test checks that each exists."""

import dataclasses
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax  # type: ignore[attr-defined]
from jax._src.mesh import get_concrete_mesh, thread_resources

has_started = xla_bridge.backends_are_initialized
# jax.sharding.get_mesh raises under a trace.
set_mesh_value = get_concrete_mesh


def legacy_mesh() -> Any:
    """The mesh of a `with mesh:` block."""
    return thread_resources.env.physical_mesh


def start_cpu_last(address: str) -> None:
    """Have the CPU start after the other platforms, and its collectives listen at `address`.

    Left to itself, gloo listens where the host's name resolves.
    """

    def make_client() -> Any:
        if jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
            return xla_bridge.make_cpu_client()
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(job_store(), address))

    factories = xla_bridge._backend_factories  # They start in the order of their registration.
    factories["cpu"] = dataclasses.replace(factories.pop("cpu"), factory=make_client)


def job_store() -> Any:
    """The client of the key-value store that `jax.distributed` runs in rank 0."""
    return distributed.global_state.client


def detach_job() -> list[Any]:
    """Make `jax.distributed` forget its client and its service. Returns them, and the backends."""
    state = distributed.global_state
    parts = [state.client, state.service, *xla_bridge._backends.values()]
    state.client = state.service = None
    return parts
