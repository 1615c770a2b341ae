"""Collectives on `jax.distributed`, as compiled programs over one device of each rank."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from polyaccel.plugin import Array, DeviceSpec, errors
from polyaccel.plugin.collectives import MAX_TIMEOUT, Collectives, Rendezvous, RunningGroup
from polyaccel_jax import gpus, private
from polyaccel_jax.meshes import computing_on, is_key, without_mesh


class _Programs:
    """Each takes an array with one row per rank, and leaves its result on every rank."""

    def __init__(self) -> None:
        # The CPU's devices are there on every platform, and host data should stay on the host.
        try:
            devices = jax.devices("cpu")
        except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
            devices = []
        if len({device.process_index for device in devices}) < jax.process_count():
            devices = jax.devices()
        firsts = {device.process_index: device for device in reversed(devices)}
        mesh = Mesh(np.array([firsts[rank] for rank in sorted(firsts)]), ("ranks",))
        self._device = next(one for one in firsts.values() if one in one.client.local_devices())
        self._rows = NamedSharding(mesh, PartitionSpec("ranks"))
        everywhere = NamedSharding(mesh, PartitionSpec())
        self.gather = jax.jit(lambda rows: rows, out_shardings=everywhere)
        self.sum = jax.jit(lambda rows: rows.sum(0, rows.dtype), out_shardings=everywhere)

    def run(self, program: Callable[[jax.Array], jax.Array], buffer: Array) -> Array:
        # The script may be inside jit, or under a mesh or a transfer guard of its own.
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"), jax.set_mesh(None):
            rows = jax.make_array_from_single_device_arrays(
                (self._rows.num_devices, buffer.size),
                self._rows,
                [jax.device_put(buffer[None], self._device)],
            )
            return np.asarray(program(rows).addressable_data(0))


class JaxCollectives(Collectives):
    summable = frozenset({np.dtype(np.float32)})  # JAX would narrow 64-bit values.
    tracing_advice = (
        "Call it outside jax.jit. Inside, compute on a global_batch, over which jit sums and "
        "averages by itself, or use jax.lax.psum under shard_map."
    )
    needs_all_addresses = False

    _rank: int | None = None
    _order: Array | None = None
    _gathers = 0

    def _own_rank(self) -> int:
        return _cpu_process_index() if self._rank is None else self._rank

    @cached_property
    def _programs(self) -> _Programs:
        return _Programs()

    def join(self, rendezvous: Rendezvous, row: DeviceSpec | None, index: int) -> None:
        # Its preemption service would swallow SIGTERM.
        jax.config.update("jax_enable_preemption_service", False)
        if rendezvous.shares_device:
            jax.config.update("jax_platforms", "cpu")
        # A job can have one of XLA's CPU clients, and a vendor's simulator may be built on it.
        private.start_cpu_last(rendezvous.hosts[rendezvous.rank])
        if rendezvous.local_size == rendezvous.size:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        seconds = math.ceil(rendezvous.timeout)
        gpu = _own_gpu(rendezvous.local_rank, rendezvous.local_size)
        try:
            jax.distributed.initialize(
                rendezvous.addresses[0],
                rendezvous.size,
                rendezvous.rank,
                local_device_ids=None if gpu is None else [gpu],
                # Its default would end a job that is suspended for 100 s. The watchdog sees deaths.
                heartbeat_timeout_seconds=MAX_TIMEOUT,
                cluster_detection_method="deactivate",  # It would ask a cloud's metadata service.
                initialization_timeout=seconds,
                shutdown_timeout_seconds=seconds,
                coordinator_bind_address=rendezvous.addresses[0],
            )
        except RuntimeError as error:
            if "must be called before" not in str(error):
                raise
            raise errors.DistributedError(
                "JAX has started already, so it cannot join the other ranks. Call "
                "polyaccel.set_backend or init_distributed before the first JAX computation."
            ) from error
        # gloo connects at the first collective, and waits only 30 s for a rank that comes later.
        self._rank, self._order = rendezvous.rank, None
        ranks = self.gather(np.array([self._rank], np.int64).view(np.uint8)).view(np.int64)[:, 0]
        if (np.diff(ranks) < 0).any():  # Without the CPU's devices, rows come in a TPU's order.
            self._order = np.argsort(ranks)

    def identify_device(
        self, row: DeviceSpec | None, index: int, local_rank: int, local_size: int
    ) -> str | None:
        gpu = _own_gpu(local_rank, local_size)
        if gpu is None or not gpus.visible_gpus():
            return None
        return gpus.visible_gpus()[gpu]

    def leave(self) -> None:
        jax.distributed.shutdown()
        self._rank = self._order = None

    def abandon(self) -> None:
        # JAX's exit handler, and the destructors of these, would wait for every rank, or for
        # threads that a forked child lacks.
        for part in private.detach_job():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(part))

    def running(self) -> RunningGroup | None:
        if jax.distributed.is_initialized():
            return RunningGroup(self._own_rank(), jax.process_count())
        return None

    def gather(self, buffer: Array) -> Array:
        rows = self._programs.run(self._programs.gather, buffer)
        return rows if self._order is None else rows[self._order]

    def gather_to_main(self, buffer: Array) -> Array:
        # Every program leaves a result on each rank, so this goes through rank 0's store.
        store, rank = private.job_store(), self._own_rank()
        self._gathers += 1
        key = f"polyaccel/gather/{self._gathers}/{{}}".format
        if rank:
            store.key_value_set_bytes(key(rank), buffer.tobytes())
            return buffer[:0]
        rows = np.repeat(buffer[None], jax.process_count(), 0)
        for other in range(1, len(rows)):
            data = store.blocking_key_value_get_bytes(key(other), MAX_TIMEOUT * 1000)
            rows[other] = np.frombuffer(data, np.uint8)
            store.key_value_delete(key(other))
        return rows

    def broadcast(self, buffer: Array, src: int) -> Array:
        if self._own_rank() != src:
            buffer[:] = 0  # Adding zeros to integers keeps every bit.
        return self._programs.run(self._programs.sum, buffer.view(np.uint32)).view(np.uint8)

    def sum(self, buffer: Array) -> Array:
        return self._programs.run(self._programs.sum, buffer)

    def copy(self, tensor: jax.Array) -> jax.Array:
        with computing_on(tensor):
            return jnp.copy(tensor)  # The original's buffer may be donated later.

    def densify(self, value: jax.Array) -> jax.Array:
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise errors.InvalidTypeError(
                "This array is sharded over the ranks, so it is global already. Reduce it with "
                "jax.numpy, or fetch it with polyaccel.full_state_dict."
            )
        return value

    def open_key(self, value: Any, stacked: bool) -> tuple[Any, Callable[[Any], Any]] | None:
        if not is_key(value):
            return None

        def wrap(data: Any) -> Any:
            with computing_on(data):
                return jax.random.wrap_key_data(data, dtype=value.dtype)

        with computing_on(value):
            return jax.random.key_data(value[None] if stacked and not value.ndim else value), wrap

    def like(self, array: Array, tensor: jax.Array) -> jax.Array:
        result: jax.Array
        if not tensor.committed:
            # Left uncommitted, it can still meet a global array inside jit.
            with without_mesh(), jax.default_device(next(iter(tensor.devices()))):
                result = jax.device_put(array)
        elif tensor.is_fully_replicated or array.shape == tensor.shape:
            result = jax.make_array_from_callback(array.shape, tensor.sharding, array.__getitem__)
        else:
            result = jax.device_put(array, tensor.addressable_shards[0].device)
        return result


def _own_gpu(local_rank: int, local_size: int) -> int | None:
    """One GPU each for ranks that share a host; a rank that has its host to itself takes all."""
    if local_size == 1 or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    # The first two choose among those that ROCm's own variable leaves, which is all Slurm sets.
    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    visible = next(filter(None, map(os.environ.get, names)), None)
    count = len(gpus.visible_gpus()) or (len(visible.split(",")) if visible else local_size)
    return local_rank % count


def _cpu_process_index() -> int:
    """This process's rank. On a TPU, `jax.process_index()` is its place in the slice instead."""
    try:
        return jax.process_index("cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.process_index()


COLLECTIVES = JaxCollectives()
