"""Collectives on `torch.distributed`.

The default group runs on the row's engine, for DDP and for tensors on the accelerator. A second,
gloo group carries host data, so that a vendor's engine never sees a CPU tensor, and checking
keys never waits for the device.
"""

from __future__ import annotations

import ctypes
import ipaddress
import logging
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from polyaccel.plugin import Array, DeviceSpec, errors
from polyaccel.plugin.collectives import (
    MAX_TIMEOUT,
    Collectives,
    DeviceCollectives,
    Rendezvous,
    RunningGroup,
    ShareAddress,
)
from polyaccel_torch.tensors import TENSORS

_HOST_ENGINE = "gloo"
_ADDRESS_KEY = "polyaccel/rank0"
_POLL = timedelta(seconds=0.25)
# HCCL's own wait for a collective is 1836 s by default, and torch's must not be shorter.
_LEAST_TIMEOUT = {"hccl": 1836.0}
# What every vendor's engine takes. Other dtypes go through the host.
_CARRIED = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64)


class _OnDevice(DeviceCollectives):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def carries(self, tensor: torch.Tensor) -> bool:
        own = self._device
        return (
            tensor.device.type == own.type
            and (tensor.device.index or 0) == (own.index or 0)
            and tensor.dtype in _CARRIED
        )

    def sum(self, tensors: Sequence[torch.Tensor], divisor: int) -> Sequence[torch.Tensor]:
        buffer = _pack(tensors).float()
        if buffer.numel():
            dist.all_reduce(buffer)
        if divisor != 1:
            buffer /= divisor
        return _unpack(buffer.to(tensors[0].dtype), tensors)

    def broadcast(self, tensors: Sequence[torch.Tensor], src: int) -> Sequence[torch.Tensor]:
        buffer = _pack(tensors)
        if buffer.numel():
            dist.broadcast(buffer, src)
        return _unpack(buffer, tensors)

    def gather(self, tensor: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
        rows = torch.atleast_1d(tensor.detach())
        if len(rows) < max(lengths):
            rows = torch.cat([rows, rows.new_zeros((max(lengths) - len(rows), *rows.shape[1:]))])
        rows = rows.resolve_neg().contiguous()
        parts = [torch.empty_like(rows) for _ in lengths]
        if rows.numel():
            dist.all_gather(parts, rows)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])


def _pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    # Always a new, dense buffer: engines reduce raw memory, in place.
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _unpack(buffer: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = buffer.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def _open_store(rendezvous: Rendezvous) -> Any:
    """A store of our own: the keys in torchrun's outlive a restart, and would mislead it."""
    if rendezvous.size == 1:
        return dist.HashStore()  # type: ignore[attr-defined]
    host, port, listener = rendezvous.hosts[0], rendezvous.ports[0], None
    if rendezvous.rank == 0:
        # Left to itself, the store listens on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096).detach()
    return dist.TCPStore(  # type: ignore[attr-defined]
        host,
        port,
        is_master=rendezvous.rank == 0,
        timeout=timedelta(seconds=rendezvous.timeout),
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def _timeout_of(engine: str, seconds: float) -> timedelta:
    return timedelta(seconds=max(seconds, _LEAST_TIMEOUT.get(engine, 0)))


class TorchCollectives(Collectives):
    summable = frozenset(map(np.dtype, (np.float32, np.float64, np.int64)))
    joins_alone = True  # FSDP and device meshes need a group, even of one.
    is_tied_to_device = True
    leaves_together = False
    needs_all_addresses = False
    tracing_advice = (
        "Call it outside torch.compile, or in a function under torch.compiler.disable. "
        "data_parallel averages the gradients of a compiled model."
    )

    _host: Any = None
    _default: Any = None
    _is_guest = True
    _subgroups: tuple[Any, ...] = ()
    _timeout: float | None = None

    def join(self, rendezvous: Rendezvous, row: DeviceSpec | None, index: int) -> None:
        assert row is not None
        if not dist.is_available():
            raise errors.UnsupportedError("This build of torch has no torch.distributed.")
        # gloo would listen where the host's name resolves, which the others may not reach.
        own = (socket.AF_INET, rendezvous.hosts[rendezvous.rank])
        for interface, addresses in psutil.net_if_addrs().items():
            if any((entry.family, entry.address) == own for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                if ipaddress.ip_address(own[1]).is_loopback:  # All ranks are on this host.
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        engine = row.collectives or _HOST_ENGINE
        if rendezvous.shares_device and not row.shareable:
            engine = _HOST_ENGINE  # NCCL and its kin refuse two ranks on one device.
        dist.init_process_group(
            engine,
            store=_open_store(rendezvous),
            rank=rendezvous.rank,
            world_size=rendezvous.size,
            timeout=_timeout_of(engine, rendezvous.timeout),
            # From torch 2.16 NCCL ignores the current device, and would guess one from the rank.
            device_id=row.native(index) if engine == "nccl" else None,
        )
        self._is_guest = False
        self.adopt(row, index, rendezvous.timeout)
        # gloo's clock runs on while the job is suspended, so `check_job` does the timing.
        self._host.set_timeout(timedelta(seconds=MAX_TIMEOUT))

    def adopt(self, row: DeviceSpec | None, index: int, timeout: float) -> None:
        self._host = dist.new_group(backend=_HOST_ENGINE, timeout=timedelta(seconds=timeout))
        self._default, self.on_device = dist.group.WORLD, None
        self._subgroups, self._timeout = (), timeout
        if row is None or row.collectives in (None, _HOST_ENGINE):
            return
        if str(row.collectives) in str(dist.get_backend_config()):
            self.on_device = _OnDevice(row.native(index))

    @property
    def timeout(self) -> float:
        return self._timeout or 0.0

    @timeout.setter
    def timeout(self, timeout: float) -> None:
        self._timeout = timeout
        if self._is_guest:  # The default group is not ours.
            self._host.set_timeout(timedelta(seconds=timeout))
        own = [] if self._is_guest else [self._default]
        self._apply_timeout([*own, *self._subgroups], timeout)

    def share_timeout(self, groups: Sequence[Any]) -> None:
        """Give a mesh's groups the job's timeout, now and when it changes. torch gives its own."""
        new = [group for group in groups if group is not self._default]
        self._subgroups += tuple(new)
        if self._timeout is not None:
            self._apply_timeout(new, self._timeout)

    def _apply_timeout(self, groups: Sequence[Any], timeout: float) -> None:
        engine = str(dist.get_backend())
        try:
            for group in groups:
                group.set_timeout(_timeout_of(engine, timeout))
        except RuntimeError as error:
            logging.getLogger("polyaccel").warning(
                "%s keeps the timeout that it joined with (%s). Set POLYACCEL_TIMEOUT.",
                engine,
                error,
            )

    @property
    def shared_kinds(self) -> frozenset[str]:  # type: ignore[override]
        known = dist.Backend.backend_capability[_HOST_ENGINE] if dist.is_available() else ()
        return frozenset(known)

    def identify_device(
        self, row: DeviceSpec | None, index: int, local_rank: int, local_size: int
    ) -> str | None:
        try:
            properties = getattr(torch, row.kind if row else "").get_device_properties(index)
        except Exception:  # A vendor's module may lack it, or raise anything.
            return None
        # Some drivers give all their devices one UUID, so it is trusted only beside the slot.
        names = ("uuid", "pci_domain_id", "pci_bus_id", "pci_device_id")
        if not all(hasattr(properties, name) for name in names):
            return None
        return " ".join(str(getattr(properties, name)) for name in names)

    def leave(self) -> None:
        self._host = self._default = self.on_device = None
        self._subgroups, self._timeout, self._is_guest = (), None, True
        if dist.is_initialized():
            dist.destroy_process_group()

    def abandon(self) -> None:
        # A group's destructor joins its threads, which wait for the others or were not forked.
        for group in (self._host, self._default, *self._subgroups):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))

    def running(self) -> RunningGroup | None:
        if dist.is_available() and dist.is_initialized():
            return RunningGroup(dist.get_rank(), dist.get_world_size(), dist.group.WORLD)
        return None

    def open_directory(
        self, host: str | None, port: int, rank: int, size: int, timeout: float
    ) -> ShareAddress:
        """The key-value store of torchrun's agent, which holds MASTER_PORT."""
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host or "localhost", port, is_master=False, timeout=timedelta(seconds=timeout)
        )

        def share(address: str | None) -> str | None:
            if address:
                store.set(_ADDRESS_KEY, address)
            return store.get(_ADDRESS_KEY).decode() if store.check([_ADDRESS_KEY]) else None

        return share

    def _wait(self, work: Any) -> None:
        while True:
            try:
                work.wait(_POLL)
                return
            except RuntimeError:
                if work.is_completed():
                    break
            self.check_job()
        work.wait()  # Raises, if it failed.

    def gather(self, buffer: Array) -> Array:
        rows = np.empty((self._host.size(), buffer.size), np.uint8)
        parts = [torch.from_numpy(row) for row in rows]
        self._wait(self._host.allgather([parts], [torch.from_numpy(buffer)]))
        return rows

    def gather_to_main(self, buffer: Array) -> Array:
        rows = np.empty((0 if self._host.rank() else self._host.size(), buffer.size), np.uint8)
        parts = [torch.from_numpy(row) for row in rows]
        self._wait(dist.gather(torch.from_numpy(buffer), parts or None, 0, self._host, True))
        return rows

    def broadcast(self, buffer: Array, src: int) -> Array:
        self._wait(dist.broadcast(torch.from_numpy(buffer), src, self._host, async_op=True))
        return buffer

    def sum(self, buffer: Array) -> Array:
        self._wait(dist.all_reduce(torch.from_numpy(buffer), group=self._host, async_op=True))
        return buffer

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone()

    def densify(self, value: torch.Tensor) -> torch.Tensor:
        if type(value) is not torch.Tensor and hasattr(value, "full_tensor"):
            raise errors.InvalidTypeError(
                "A DTensor spans the ranks already. Pass its .full_tensor() or its .to_local()."
            )
        return value if value.layout == torch.strided else value.to_dense()

    def like(self, array: Array, tensor: torch.Tensor) -> torch.Tensor | None:
        return TENSORS.share(array, tensor.device) if tensor.is_cpu else None

    def is_tracing(self) -> bool:
        return torch.compiler.is_compiling()


COLLECTIVES = TorchCollectives()
