"""Collectives for TensorFlow, eagerly and inside `tf.function`. Between hosts, on its own ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import tensorflow_server_pb2

from polyaccel.plugin import Array, DeviceSpec, errors
from polyaccel.plugin.collectives import Collectives, Rendezvous, RunningGroup
from polyaccel_tensorflow import private
from polyaccel_tensorflow.devices import grow_gpu_memory
from polyaccel_tensorflow.loopback import LoopbackGroup
from polyaccel_tensorflow.replicas import refuse_in_replica

# Far from the keys that a tf.distribute strategy counts up from 1.
_FIRST_KEY = 2**30
_MERGES = {"sum": "Add", "mean": "Add", "max": "Max", "min": "Min"}
_UFUNCS = {"Add": np.add, "Max": np.maximum, "Min": np.minimum}

Agree = Callable[[Sequence[tuple[str, tuple[int, ...]]]], None]


def _working_dtype(dtype: tf.DType, op: str) -> tf.DType:
    if dtype.is_floating:
        return tf.float64 if dtype == tf.float64 else tf.float32
    if dtype.is_complex or not (dtype.is_integer or dtype.is_bool):
        raise errors.UnsupportedError(
            f"all_reduce cannot take {dtype.name} inside tf.function. Call it outside."
        )
    return tf.float64 if op == "mean" else tf.int64


def _result_dtype(dtype: tf.DType, op: str) -> tf.DType:
    if op == "mean" and not dtype.is_floating:
        return tf.float32
    return tf.int64 if op == "sum" and dtype.is_bool else dtype


def _shaped_like(total: Any, tensor: Any, op: str) -> Any:
    result = tf.cast(total, _result_dtype(tensor.dtype, op))
    if op == "sum" and result.dtype.is_integer and result.dtype.size < total.dtype.size:
        message = (
            f"all_reduce: a sum does not fit in {result.dtype.name}. Cast it to a wider dtype."
        )
        fits = tf.debugging.assert_equal(tf.cast(result, total.dtype), total, message)
        with tf.control_dependencies([fits]):
            result = tf.identity(result)
    return tf.ensure_shape(tf.reshape(result, tf.shape(tensor)), tensor.shape)


class TensorFlowCollectives(Collectives):
    summable = frozenset(map(np.dtype, (np.float32, np.float64, np.int64)))
    shared_kinds = None  # The collectives run on the CPU, and a GPU's memory is taken as needed.
    tracing_advice = "Call it outside tf.function. Inside, all_reduce works."

    def __init__(self) -> None:
        self._rank, self._size = 0, 1
        self._is_guest = True
        self._loopback: LoopbackGroup | None = None
        self._keys: dict[tuple[object, ...], int] = {}

    def join(self, rendezvous: Rendezvous, row: DeviceSpec | None, index: int) -> None:
        # One host could do without this, but a script should fail there as it would on two.
        if private.has_started(private.runtime()):
            raise errors.DistributedError(
                "TensorFlow has started already, so it cannot join the other ranks. Call "
                "polyaccel.set_backend or init_distributed before the first tensor is made."
            )
        grow_gpu_memory()
        if rendezvous.local_size == rendezvous.size:
            self._loopback = LoopbackGroup(rendezvous, self.check_job)
        else:
            self._start_server(rendezvous)
        self._rank, self._size, self.timeout = rendezvous.rank, rendezvous.size, rendezvous.timeout
        self._is_guest, self.leaves_together = False, self._loopback is None

    def _start_server(self, rendezvous: Rendezvous) -> None:
        # This is how MultiWorkerMirroredStrategy starts its server. The strategy also starts a
        # coordination service, which swallows SIGTERM and aborts ranks that outlive rank 0.
        runtime = private.runtime()
        runtime.configure_collective_ops(
            collective_leader="/job:worker/replica:0/task:0",
            device_filters=(f"/job:worker/task:{rendezvous.rank}",),
        )
        workers = list(rendezvous.addresses)
        runtime.enable_collective_ops(
            tensorflow_server_pb2.ServerDef(
                cluster=tf.train.ClusterSpec({"worker": workers}).as_cluster_def(),
                default_session_config=runtime.config,
                job_name="worker",
                task_index=rendezvous.rank,
                protocol="grpc",
            )
        )
        runtime.ensure_initialized()

    def adopt(self, row: DeviceSpec | None, index: int, timeout: float) -> None:
        self._rank, self._size, _ = self.running() or RunningGroup(0, 1)
        self.timeout = timeout

    def leave(self) -> None:
        # The gRPC server cannot be stopped. It ends with the process.
        if self._loopback:
            self._loopback.close()
        self._loopback = None

    def running(self) -> RunningGroup | None:
        runtime = private.runtime_if_made()
        server = runtime and private.cluster_server(runtime)
        if not server:
            return None
        tasks = sorted(
            (job.name != "chief", task)
            for job in server.cluster.job
            if job.name in ("chief", "worker")
            for task in job.tasks
        )
        return RunningGroup(
            tasks.index((server.job_name != "chief", server.task_index)), len(tasks)
        )

    def _key(self, *instance: object) -> int:
        """TensorFlow binds a key to one op and shape for good. Ranks ask in the same order."""
        return self._keys.setdefault(instance, _FIRST_KEY + len(self._keys))

    def _arguments(self, key: Any) -> dict[str, Any]:
        return {
            "group_size": self._size,
            "group_key": _FIRST_KEY,
            "instance_key": key,
            # Its clock runs on while the job is suspended, so polyaccel times what it can.
            "timeout_seconds": self.timeout if self._is_guest or self.is_tracing() else 0,
        }

    def gather(self, buffer: Array) -> Array:
        if self._loopback:
            return self._loopback.gather(buffer)
        with private.eager_mode(), tf.device("CPU:0"):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=buffer.view(np.int64),
                ordering_token=[],
                **self._arguments(self._key("gather", buffer.size)),
            )
            gathered: Array = np.asarray(rows).view(np.uint8).reshape(self._size, -1)
        return gathered

    def gather_to_main(self, buffer: Array) -> Array:
        if self._loopback:
            return self._loopback.gather(buffer, to_main=True)
        # Each rank broadcasts in a group of two, with rank 0.
        values, rows = buffer.view(np.int64), [buffer]
        key = self._key("to main", buffer.size)
        with private.eager_mode(), tf.device("CPU:0"):
            for rank in [self._rank] if self._rank else range(1, self._size):
                pair = self._arguments(key) | {"group_size": 2, "group_key": _FIRST_KEY + rank}
                if self._rank:
                    tf.raw_ops.CollectiveBcastSendV2(input=values, **pair)
                else:
                    row = tf.raw_ops.CollectiveBcastRecvV2(shape=values.shape, T=tf.int64, **pair)
                    rows.append(np.asarray(row).view(np.uint8))
        return np.stack(rows)

    def broadcast(self, buffer: Array, src: int) -> Array:
        if self._rank != src:
            buffer[:] = 0  # Adding zeros to integers keeps every bit.
        return self.sum(buffer.view(np.int64)).view(np.uint8)

    def sum(self, buffer: Array) -> Array:
        if self._loopback:
            return self._loopback.reduce(buffer, np.add)
        with private.eager_mode(), tf.device("CPU:0"):
            key = self._key("Add", buffer.dtype.name, buffer.size)
            return np.asarray(self._reduce(buffer, "Add", key))

    def _reduce(self, buffer: Any, merge: str, key: Any) -> Any:
        if self._loopback:
            reduce = partial(self._loopback.reduce, combine=_UFUNCS[merge])
            with tf.control_dependencies([key]):  # The ranks have agreed on the shapes.
                return tf.numpy_function(reduce, [buffer], buffer.dtype, stateful=True)
        return tf.raw_ops.CollectiveReduceV2(
            input=buffer, ordering_token=[], merge_op=merge, final_op="Id", **self._arguments(key)
        )

    def copy(self, tensor: Any) -> Any:
        with tf.device(tensor.device):
            return tf.stop_gradient(tensor)

    def densify(self, value: Any) -> Any:
        refuse_in_replica(
            "A polyaccel collective",
            "Use tf.distribute.get_replica_context().all_reduce there, or call it outside "
            "strategy.run.",
        )
        if isinstance(value, tf.RaggedTensor):
            raise errors.InvalidTypeError("Pad a RaggedTensor with to_tensor() for a collective.")
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(tf.sparse.reorder(value))
        return tf.convert_to_tensor(value)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def reduce_traced(
        self, values: Sequence[Any], op: str, size: int, agree: Agree
    ) -> Sequence[Any]:
        tensors = [tf.stop_gradient(self.densify(value)) for value in values]
        buckets: dict[tf.DType, list[int]] = {}
        for position, tensor in enumerate(tensors):
            buckets.setdefault(_working_dtype(tensor.dtype, op), []).append(position)
        if size == 1:
            return [tf.cast(tensor, _result_dtype(tensor.dtype, op)) for tensor in tensors]
        if private.is_xla_graph(tf.compat.v1.get_default_graph()):
            raise errors.UnsupportedError(
                "all_reduce cannot be compiled by XLA. Call it in a tf.function without "
                "jit_compile, which may itself call compiled functions."
            )
        keys = self._agree_on_keys(tensors, buckets, _MERGES[op], agree)
        previous: list[Any] = []
        for number, (dtype, positions) in enumerate(buckets.items()):
            members = [tensors[position] for position in positions]
            flat = [tf.reshape(tf.cast(member, dtype), [-1]) for member in members]
            buffer = tf.concat([*flat, tf.zeros(1, dtype)], 0)  # The op takes no empty tensor.
            with tf.control_dependencies(previous), tf.device("CPU:0"):
                total = self._reduce(buffer, _MERGES[op], keys[number])
            previous = [total]
            lengths = tf.stack([*map(tf.size, members), 1])
            parts = tf.split(total / size if op == "mean" else total, lengths, num=len(flat) + 1)
            for position, part in zip(positions, parts, strict=False):
                tensors[position] = _shaped_like(part, tensors[position], op)
        return tensors

    def _agree_on_keys(
        self, tensors: Sequence[Any], buckets: dict[tf.DType, list[int]], merge: str, agree: Agree
    ) -> Any:
        """Check with the other ranks on every run, since each may trace at a different time."""
        names = [tensor.dtype.name for tensor in tensors]
        static = [tuple(one.shape) if one.shape.is_fully_defined() else None for one in tensors]

        def check(*dynamic: Array) -> Array:
            given = (tuple(shape.tolist()) for shape in dynamic)
            shapes = [next(given) if shape is None else shape for shape in static]
            agree(list(zip(names, shapes, strict=True)))
            sizes = {
                dtype.name: 1 + sum(math.prod(shapes[position]) for position in positions)
                for dtype, positions in buckets.items()
            }
            return np.array([self._key(merge, *item) for item in sizes.items()], np.int32)

        dynamic = [tf.shape(one) for one in tensors if not one.shape.is_fully_defined()]
        keys = tf.numpy_function(check, dynamic, tf.int32, stateful=True)
        return tf.ensure_shape(keys, [len(buckets)])


COLLECTIVES = TensorFlowCollectives()
