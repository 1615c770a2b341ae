"""JAX's arrays: recognising, converting and moving them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyaccel.plugin import Array, DType, Node, Placement, Tensors, errors, is_floating
from polyaccel_jax.devices import DEVICES
from polyaccel_jax.meshes import (
    active_mesh,
    computing_on,
    distribute,
    is_key,
    replicated,
    without_mesh,
)
from polyaccel_jax.models import hide_functions, is_standard
from polyaccel_jax.offload import HOST_KIND, to_device_memory


def _split_registered(value: Any) -> Node:
    below_root = iter([False])  # The root is asked first, and is the only node to be opened.
    definition: Any  # jaxlib does not type PyTreeDef.
    entries, definition = jax.tree_util.tree_flatten_with_path(
        value, is_leaf=lambda _: next(below_root, True)
    )
    keys = [
        getattr(path[0], "name", getattr(path[0], "key", index))
        for index, (path, _) in enumerate(entries)
    ]
    # A model's functions, such as its activation, are part of its code and not of its state.
    children, restore = hide_functions([child for _, child in entries])
    return Node(keys, children, lambda new: definition.unflatten(restore(new)))


def _put(value: Any, device: Any, **options: Any) -> Any:
    """`device_put`. Under a mesh, JAX refuses an array that is committed to one device."""
    mesh = active_mesh()
    # With several processes, an uncommitted array would pass for one that all of them share.
    if mesh is None or mesh.is_multi_process or device not in mesh.local_devices:
        with without_mesh():
            return jax.device_put(value, device, **options)
    if isinstance(value, jax.Array) and value.committed:
        return jax.device_put(value, replicated(mesh), **options)
    with without_mesh(), jax.default_device(device):
        return jax.device_put(value, **options)


def _spread(tensor: Any, sharding: Any) -> Any:
    try:
        sharding.shard_shape(tensor.shape)
    except (ValueError, IndexError, AssertionError) as error:  # Which, depends on the release.
        raise errors.InvalidValueError(
            f"An array of shape {tensor.shape} cannot take the sharding {sharding}. Place each "
            "array with one that divides it, or let parallelize choose."
        ) from error
    with without_mesh():
        return distribute(tensor, sharding)


class JaxTensors(Tensors):
    sharding_types = (jax.sharding.Sharding,)

    def is_tensor(self, cls: type) -> bool:
        return issubclass(cls, jax.Array | jax.core.Tracer)

    def splitter(self, cls: type) -> Callable[[Any], Node] | None:
        # The core opens the standard containers itself, and keeps their order and attributes.
        if is_standard(cls):
            return None
        return _split_registered if jax.tree_util.is_tree_node(cls) else None

    def dtype_of(self, tensor: Any) -> DType | None:
        dtype: DType = tensor.dtype
        return None if is_key(tensor) or dtype == jax.dtypes.float0 else dtype

    def parse_dtype(self, dtype: object) -> DType | None:
        return np.dtype(dtype) if isinstance(dtype, type(jnp.float32)) else None

    def default_float(self) -> DType:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))

    def storable(self, dtype: DType) -> DType | None:
        known = hasattr(jnp, dtype.name)
        return np.dtype(jax.dtypes.canonicalize_dtype(dtype)) if known else None

    def device_of(self, tensor: Any) -> tuple[str, int]:
        if isinstance(tensor, jax.core.Tracer):
            device = jax.local_devices()[0]
        else:
            device = min(tensor.sharding.addressable_devices, key=lambda d: d.id)
        parsed = DEVICES.parse(device)
        assert parsed is not None, "an addressable device is a local one"
        return parsed[0], parsed[1] or 0

    def is_traced(self, tensor: Any) -> bool:
        return isinstance(tensor, jax.core.Tracer)

    def to_host(self, tensor: Any) -> Array:
        if is_key(tensor):
            with computing_on(tensor):
                tensor = jax.random.key_data(tensor)
        if not (tensor.is_fully_addressable or tensor.is_fully_replicated):
            raise errors.ConversionError(
                "This jax.Array is sharded over several processes. Gather it on every rank with "
                "polyaccel.full_state_dict(tree), which gives NumPy arrays."
            )
        return np.asarray(tensor)

    def view(self, tensor: Any) -> Array | None:
        if self.is_traced(tensor) or [d.platform for d in tensor.devices()] != ["cpu"]:
            return None
        array = np.asarray(tensor)
        return array if array.ctypes.data == tensor.unsafe_buffer_pointer() else None

    def from_host(self, array: Array, device: Any) -> Any:
        # device_put keeps aliasing an aligned array, and reads any other after it has returned.
        return _put(np.array(array, order="C"), device)

    def share(self, array: Array, device: Any) -> Any | None:
        if not array.flags.c_contiguous:
            return None
        tensor = _put(array, device, may_alias=True)
        if self.is_traced(tensor):
            return None
        return tensor if tensor.unsafe_buffer_pointer() == array.ctypes.data else None

    def lend(self, tensor: Any, dtype: DType) -> Any | None:
        if [device.platform for device in tensor.sharding.device_set] not in (["gpu"], ["cpu"]):
            return None
        with without_mesh():
            return tensor.astype(dtype).block_until_ready()

    def copy_lent(self, lent: Any, device: Any) -> Any | None:
        if device.platform not in ("gpu", "cpu"):
            return None
        # Of several ranks, JAX knows only the rank's own GPU.
        if device.platform == "gpu" and lent.__dlpack_device__()[1] != device.local_hardware_id:
            return None
        with without_mesh():
            copy = jnp.from_dlpack(lent).copy()
        return _put(copy, device).block_until_ready()

    def move(self, tensor: Any, to: Placement) -> Any:
        copy = bool(to.copy)
        dtype = None if to.dtype is None else self.dtype_of(tensor)
        if dtype is not None and is_floating(dtype) and dtype != to.dtype:
            to.allow_copy(f"cast {dtype} to {to.dtype}")
            with computing_on(tensor):
                tensor, copy = tensor.astype(to.dtype), False
        if isinstance(tensor, jax.core.Tracer):
            if to.sharding is not None:
                return jax.device_put(tensor, to.sharding)
            # A compiled function runs where its inputs are, and cannot move them.
            return jax.device_put(tensor, to.device) if to.keep_graph else to_device_memory(tensor)
        if to.sharding is None and tensor.sharding.memory_kind == HOST_KIND:
            to.allow_copy("bring an offloaded array to its device")
            tensor, copy = to_device_memory(tensor), False
        if to.sharding is not None:
            is_placed = tensor.sharding == to.sharding and tensor.committed
        elif len(devices := tensor.sharding.device_set) > 1:
            is_placed = not to.named and next(iter(devices)).client is to.device.client
        else:
            is_placed = devices == {to.device}
        if not is_placed:
            to.allow_copy(f"move an array to {to.sharding or to.device}")
            if to.sharding is None and to.named and not to.keep_graph:
                return jax.device_put(tensor, to.device, may_alias=False)
            if to.sharding is None:
                return _put(tensor, to.device, may_alias=False)
            tensor = _spread(tensor, to.sharding)
        if not copy:
            return tensor
        with computing_on(tensor):
            return tensor.copy()

    @contextmanager
    def host_scope(self, host: Any, copies: object, layers: object) -> Iterator[None]:
        with without_mesh(), jax.default_device(host):
            yield


TENSORS = JaxTensors()
