"""Moving trees to a device, and back to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import GeneratorType
from typing import Any

from polyaccel import tree as trees
from polyaccel.base.memory import explain_out_of_memory
from polyaccel.base.tracing import untraced
from polyaccel.devices import selection
from polyaccel.errors import InvalidTypeError, InvalidValueError, name_place
from polyaccel.plugin import Placement
from polyaccel.registry import dispatch
from polyaccel.tensors import conversion
from polyaccel.tensors.movers import FAILED_LEAF, ToDevice, ToNumpy
from polyaccel.tree import map_once
from polyaccel.tree.traverse import split_to_move

Upload = Callable[[Sequence[Any]], list[Any]]

_LAZY = frozenset({GeneratorType, map, zip, filter})


def _lazy_error(tree: Any) -> InvalidTypeError:
    return InvalidTypeError(
        f"A {type(tree).__name__} is not a tree, and its tensors would stay as they are. Pass a "
        "list of its items, or each item in turn. To move parameters in place, pass their model."
    )


# The last movers with no `dtype` or `copy`, without and with a `device`, by `non_blocking`.
_default_movers: dict[bool, ToDevice] = {}
_named_movers: dict[bool, ToDevice] = {}
_to_numpy = ToNumpy()


@untraced
def to_device(
    tree: Any,
    device: object = None,
    *,
    dtype: object = None,
    copy: bool | None = None,
    non_blocking: bool = False,
) -> Any:
    """Put every array of a tree on a device, as the selected framework's tensors.

    Containers are rebuilt with their types and attributes. Models and optimizers move in place.
    Strings, Python scalars and non-numeric arrays pass through. Data in a dtype that the device
    lacks, float64 or int64, is narrowed to 32 bits. A torch model that fails to move is unchanged.

    Args:
        tree: A tensor, a model, an optimizer, or any nesting of containers of them.
        device: A name, a native device or a JAX sharding; by default the selected device.
        dtype: What floating leaves are cast to. Without it, another framework's float64
            becomes the default float.
        copy: None copies other frameworks' arrays, and returns a tensor that is already in
            place as it is. True copies every tensor that is not inside a model or an optimizer.
            False shares memory or raises.
        non_blocking: A copy to an accelerator may return before it is complete, and goes
            through pinned memory, small tensors together. A copy to the host never does.
    """
    if type(tree) in _LAZY:
        raise _lazy_error(tree)
    backend = selection.get_backend()
    is_default = device is None and dtype is None and copy is None
    mover = _default_movers.get(non_blocking) if is_default else None
    if mover is None or mover.backend is not backend:
        mover = _mover_for(backend, device, dtype, copy, non_blocking)
        if is_default:
            _default_movers[non_blocking] = mover

    try:
        uploaded = None
        if upload := mover.upload:
            if dtype is None and (sent := _upload_flat(tree, mover, upload)) is not None:
                return sent
            uploaded = _upload(tree, mover, upload)
        modules_moved = mover.modules_moved
        result = map_once(mover, tree, mover.keep, uploaded)
        if mover.modules_moved != modules_moved and result is not tree:
            # A parameter met before its model was copied. Now it is in place, and stays tied.
            result = map_once(mover, tree, mover.keep)
    except Exception as error:
        explain_out_of_memory(error)
        _name_failed_leaf(error, tree)
        raise
    return result


def _name_failed_leaf(error: Exception, tree: Any) -> None:
    failed = vars(error).pop(FAILED_LEAF, tree)
    if failed is not tree:
        with suppress(InvalidValueError):  # The tree may have a cycle further on.
            flat = trees.flatten(tree, lambda value: split_to_move(value) is None)
            for leaf, path in zip(flat.leaves, flat.paths(), strict=True):
                if leaf is failed:
                    return name_place(error, trees.format_path(path))


def _mover_for(
    backend: selection.Backend, device: object, dtype: object, copy: bool | None, non_blocking: bool
) -> ToDevice:
    named, sharding = device is not None, None
    if named:
        if isinstance(device, backend.impl.tensors.sharding_types):
            sharding = device
        backend = selection.locate(backend.impl, device)
    if non_blocking and backend.row.is_host:  # An unfinished copy would be read as garbage.
        non_blocking = False
    is_kept = named and dtype is None and copy is None and sharding is None
    mover = _named_movers.get(non_blocking) if is_kept else None
    if mover is None or mover.backend is not backend:
        cast = None if dtype is None else conversion.parse_float_dtype(dtype, backend)
        options: dict[str, Any] = {"sharding": sharding, "named": named, "lacks": backend.lacks}
        to = Placement(backend.row, backend.device, cast, copy, non_blocking, **options)
        mover = ToDevice(backend, to)
        if is_kept:
            _named_movers[non_blocking] = mover
    return mover


def _upload_flat(batch: Any, mover: ToDevice, upload: Upload) -> Any | None:
    """Send a plain dict, list or tuple of distinct native tensors without a walk; else None."""
    cls = type(batch)
    if cls is not dict and cls is not list and cls is not tuple:
        return None
    distinct, native = {}, mover.native_types
    for tensor in batch.values() if cls is dict else batch:
        if type(tensor) not in native:
            return None
        distinct[id(tensor)] = tensor
    if len(distinct) != len(batch):
        return None
    tensors = [*distinct.values()]
    sent = upload(tensors)
    result = batch.copy() if cls is dict else sent
    for index, key in enumerate(batch if cls is dict else range(len(sent))):
        new = sent[index]
        result[key] = mover(new) if new is tensors[index] else new
    return tuple(result) if cls is tuple else result


def _upload(tree: Any, mover: ToDevice, upload: Upload) -> dict[int, tuple[Any, Any]]:
    """Send the tree's host tensors together. Gives each leaf that went, and its copy, by its id."""
    framework, to = mover.backend.impl, mover.to
    leaves = trees.leaves_by_id(tree)
    tensors = {}
    for cls in set(map(type, leaves.values())):
        source = dispatch.framework_of_type(cls)
        if source is framework:
            mover.add_native_type(cls)
            tensors.update({key: leaf for key, leaf in leaves.items() if type(leaf) is cls})
        elif source is not None:
            for key, leaf in leaves.items():
                is_numeric = type(leaf) is cls and source.tensors.dtype_of(leaf) is not None
                if is_numeric and dispatch.row_of(leaf).is_host:
                    tensors[key] = mover.convert_on_host(leaf, source)
    sent = upload(list(tensors.values()))
    return {
        key: (leaves[key], new if to.dtype is None else mover(new))
        for (key, old), new in zip(tensors.items(), sent, strict=True)
        if new is not old
    }


@untraced
def to_numpy(tree: Any) -> Any:
    """The tree with each tensor as a NumPy array that shares no memory with it."""
    if type(tree) in _LAZY:
        raise _lazy_error(tree)
    return map_once(_to_numpy, tree, _to_numpy.keep)
