"""MindSpore's own engine: mccl on the CPU, NCCL on a GPU, HCCL on Ascend."""

from __future__ import annotations

import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication, ops

from polyaccel.plugin import Array, DeviceSpec
from polyaccel.plugin.collectives import Collectives, DeviceCollectives, Rendezvous, RunningGroup
from polyaccel_mindspore import scheduler


def _as_one(tensors: Sequence[Any], collective: Callable[[Any], Any]) -> list[Any]:
    """`collective` of all the tensors in one buffer. The engines take no empty one."""
    filled = [tensor.reshape(-1) for tensor in tensors if tensor.size]
    if not filled:
        return list(tensors)
    flat = collective(ops.cat(filled))
    return [
        flat[end - x.size : end].reshape(x.shape) if x.size else x
        for x, end in zip(tensors, accumulate(x.size for x in tensors), strict=True)
    ]


class _OnDevice(DeviceCollectives):
    """float32 tensors, the one dtype that every engine carries."""

    def carries(self, tensor: Any) -> bool:
        # Not by its size: the ranks must agree, and in a gather only some may have no rows.
        return isinstance(tensor, ms.Tensor) and tensor.dtype == ms.float32

    def sum(self, tensors: Sequence[Any], divisor: int) -> Sequence[Any]:
        return _as_one(tensors, lambda flat: ops.AllReduce()(flat) / divisor)

    def broadcast(self, tensors: Sequence[Any], src: int) -> Sequence[Any]:
        return _as_one(tensors, lambda flat: ops.Broadcast(src)((flat,))[0])

    def gather(self, tensor: Any, lengths: Sequence[int]) -> Any:
        longest, row = max(lengths), tensor.shape[1:]
        if not longest * math.prod(row):
            return ms.Tensor(np.zeros((sum(lengths), *row), np.float32))
        parts = [tensor.reshape(-1, *row)] if tensor.size else []
        if missing := longest - sum(map(len, parts)):
            parts.append(ops.zeros((missing, *row), tensor.dtype))
        padded = ops.AllGather()(ops.cat(parts))
        return ops.cat([padded[r * longest : r * longest + n] for r, n in enumerate(lengths) if n])


def _as_floats(buffer: Array) -> Any:
    # The CPU engine takes float32 alone, and moves its bits without looking at them.
    return ms.Tensor.from_numpy(buffer.view(np.float32))


class MindSporeCollectives(Collectives):
    summable = frozenset({np.dtype(np.float32)})
    joins_alone = True  # msrun's scheduler waits even for a lone worker.
    needs_all_addresses = False

    def __init__(self) -> None:
        self._scheduler: subprocess.Popen[bytes] | None = None

    def join(self, rendezvous: Rendezvous, row: DeviceSpec | None, index: int) -> None:
        self.timeout = rendezvous.timeout
        # msrun has started a scheduler, and HCCL can do without one if it has a rank table.
        from_table = "RANK_TABLE_FILE" in os.environ and row is not None and not row.is_host
        if "MS_ROLE" not in os.environ and not from_table:
            if rendezvous.size == 1:
                return
            self._form_cluster(rendezvous)
        communication.init(row.collectives if row else None)
        self.adopt(row, index, rendezvous.timeout)

    def _form_cluster(self, rendezvous: Rendezvous) -> None:
        os.environ.update(
            MS_WORKER_NUM=str(rendezvous.size),
            MS_SCHED_HOST=rendezvous.hosts[0],
            MS_SCHED_PORT=str(rendezvous.ports[0]),
            MS_TOPO_TIMEOUT=str(math.ceil(rendezvous.timeout)),
        )
        if rendezvous.rank == 0:
            self._scheduler = subprocess.Popen(
                [sys.executable, "-P", scheduler.__file__],
                stdin=subprocess.PIPE,
                env={"GLOG_v": "3", **os.environ, "MS_ROLE": "MS_SCHED"},
            )
        os.environ.update(MS_ROLE="MS_WORKER", MS_NODE_ID=str(rendezvous.rank))

    def running(self) -> RunningGroup | None:
        if not communication.GlobalComm.INITED:
            return None
        return RunningGroup(communication.get_rank(), communication.get_group_size())

    def adopt(self, row: DeviceSpec | None, index: int, timeout: float) -> None:
        self.timeout = timeout
        self.on_device = None if row is None or row.is_host else _OnDevice()

    @property
    def timeout(self) -> float:
        return float(os.environ.get("MS_CPU_COMM_OP_TIMEOUT", 0))

    @timeout.setter
    def timeout(self, timeout: float) -> None:
        # The CPU engine reads this once, at its first collective. Its default is 30.
        os.environ["MS_CPU_COMM_OP_TIMEOUT"] = str(math.ceil(timeout))

    def leave(self) -> None:
        """MindSpore cannot join twice, so its cluster lasts until the process exits."""

    def gather(self, buffer: Array) -> Array:
        gathered: Array = ops.AllGather()(_as_floats(buffer)).asnumpy()
        return gathered.view(np.uint8).reshape(-1, len(buffer))

    def broadcast(self, buffer: Array, src: int) -> Array:
        received: Array = ops.Broadcast(src)((_as_floats(buffer),))[0].asnumpy()
        return received.view(np.uint8)

    def sum(self, buffer: Array) -> Array:
        total: Array = ops.AllReduce()(_as_floats(buffer)).asnumpy()
        return total


COLLECTIVES = MindSporeCollectives()
