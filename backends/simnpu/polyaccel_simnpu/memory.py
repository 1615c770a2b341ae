"""Device memory: a block of host memory, behind a storage that is labelled with the device."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from polyaccel_simnpu.settings import Settings

CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
SPARSE_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
_WIDE = (torch.float64, torch.complex128)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


def _with_parts(sparse: torch.Tensor, convert: Any, device: torch.device) -> torch.Tensor:
    """A sparse tensor like `sparse`, on `device`, from its converted indices and values."""
    result: torch.Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        *(sparse.sparse_dim(), sparse.dense_dim(), sparse.shape),
        *(convert(sparse._indices()), convert(sparse._values())),
        dtype=sparse.dtype,
        layout=torch.sparse_coo,
        device=device,
        is_coalesced=sparse.is_coalesced(),
    )
    return result


class _Block:
    """Keeps a device storage's host memory alive, and counted."""

    def __init__(self, memory: Memory, host: torch.UntypedStorage) -> None:
        self.memory = memory
        self.host = host
        self.size = 0
        self.resize(host.nbytes())

    def resize(self, size: int) -> None:
        """FSDP frees a storage and takes it back. Its values are lost, but its address stays."""
        if size > self.host.nbytes():
            raise RuntimeError(f"A {self.memory.device.type} storage cannot grow.")
        if size < self.size:
            self.host[size:].fill_(255)
        self.memory.take(size - self.size)
        self.size = size

    def get_size(self) -> int:
        return self.size

    def __del__(self) -> None:
        self.memory.allocated -= self.size


class Memory:
    """Turns host tensors into device tensors and back, without copying."""

    def __init__(self, device: torch.device, settings: Settings) -> None:
        self.device = device
        self.settings = settings
        self.allocated = 0
        self.peak = 0
        self._thread = threading.local()

    def take(self, size: int) -> None:
        """Count `size` more bytes as in use, if there is room for them."""
        capacity = self.settings.capacity
        if size > 0 and self.allocated + size > capacity:
            raise torch.OutOfMemoryError(
                f"{self.device.type} out of memory. Tried to allocate {size / 2**20:.2f} MiB, with "
                f"{self.allocated / 2**20:.2f} MiB of {capacity / 2**20:.2f} MiB in use."
            )
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def check_dtype(self, dtype: torch.dtype) -> None:
        is_allowed = "float64" not in self.settings.lacks or getattr(self._thread, "wide", False)
        if dtype in _WIDE and not is_allowed:
            raise TypeError(f"{self.device.type} has no {dtype}. Cast to 32 bits first.")

    def holds(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_cpu and tensor.device == self.device

    def storage(self, host: torch.UntypedStorage) -> torch.UntypedStorage:
        """A device storage that takes over `host`."""
        storage: Any = torch._C._construct_storage_from_data_pointer(
            host.data_ptr(), self.device, host.nbytes()
        )
        # torch keeps a storage's Python object, with its attributes, for as long as the storage.
        block = storage._block = _Block(self, host)
        storage.resize_, storage.size = block.resize, block.get_size
        return storage  # type: ignore[no-any-return]

    @staticmethod
    def host_storage(storage: Any) -> torch.UntypedStorage:
        block: _Block | None = getattr(storage, "_block", None)
        if block is not None:
            return block.host
        if not storage.nbytes():
            return torch.UntypedStorage(0)
        # torch made this one in C++, over part of a block, as it does when it unpickles.
        borrowed: Any = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), CPU, storage.nbytes()
        )
        return borrowed  # type: ignore[no-any-return]

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor over a device tensor's memory."""
        if tensor.is_sparse:
            return _with_parts(tensor, self.alias, CPU)
        host = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(
            self.host_storage(tensor.untyped_storage()),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )
        torch._C._set_conj(host, tensor.is_conj())
        torch._C._set_neg(host, tensor.is_neg())
        return host

    def adopt(self, host: torch.Tensor) -> torch.Tensor:
        """A device tensor that takes over a CPU tensor's memory."""
        self.check_dtype(host.dtype)
        if host.is_sparse:
            return _with_parts(host, self.adopt, self.device)
        if host._is_zerotensor():  # It has no memory. Some backward formulas make one.
            host = host.clone()
        if host.layout != torch.strided:
            raise NotImplementedError(f"{self.device.type} has no {host.layout} tensors.")
        tensor: torch.Tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
        self.follow(tensor, host)
        return tensor

    def follow(self, tensor: torch.Tensor, host: torch.Tensor) -> None:
        """Give a device tensor the memory and shape of `host`."""
        if tensor.is_sparse:
            copy = torch.ops.aten.copy_sparse_to_sparse_.default
            copy.redispatch(SPARSE_KERNEL, tensor, self.adopt(host.clone()))
            return
        storage = tensor.untyped_storage()
        if storage.data_ptr() != host.untyped_storage().data_ptr() or not storage.nbytes():
            storage = self.storage(host.untyped_storage())
        _set_storage.redispatch(
            CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride()
        )

    @contextmanager
    def float64_allowed(self) -> Iterator[None]:
        self._thread.wide = True
        try:
            yield
        finally:
            self._thread.wide = False
