"""Reads Orbax's folders and flax's msgpack files, and fits them to the objects of Flax NNX."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polyaccel.plugin import Array, errors
from polyaccel.plugin.files import Conversion, DeferredTensor, FileContext, Files
from polyaccel.plugin.state import Region, Stateful
from polyaccel_keras.files import keras_conversion

_TREE = "_METADATA"
_STEP = "_CHECKPOINT_METADATA"
_COMMITTED = "commit_success.txt"
_VALUE = "value"  # Orbax stores an NNX variable as a node with this one child.


class JaxFiles(Files):
    def read(self, format: str, path: Path) -> Any:
        if format == "Orbax":
            return _read_step(path)
        from flax.serialization import msgpack_restore

        return msgpack_restore(path.read_bytes())

    def convert(
        self, owner: Any, adapter: Stateful, saved: Any, context: FileContext
    ) -> Conversion | None:
        if found := keras_conversion(owner, saved, context):
            return found
        nnx = sys.modules.get("flax.nnx")
        if nnx is None or not isinstance(saved, dict):
            return None
        if isinstance(owner, nnx.Variable):
            return Conversion(saved[_VALUE]) if saved.keys() == {_VALUE} else None
        if not isinstance(owner, nnx.Pytree):
            return None
        own = adapter.state()
        names = ((name, name.removesuffix(f".{_VALUE}"), leaf) for name, leaf in _leaves(saved))
        return Conversion({bare if bare in own else name: leaf for name, bare, leaf in names})


def _leaves(tree: Any, above: str = "") -> Iterator[tuple[str, Any]]:
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(child, dict | list | tuple):
            yield from _leaves(child, f"{above}{key}.")
        elif child is not None:
            yield f"{above}{key}", child


def _read_step(folder: Path) -> Any:
    """A tree, or the items that a CheckpointManager saved together."""
    record = json.loads((folder / _STEP).read_bytes()) if (folder / _STEP).is_file() else {}
    if record.get("commit_timestamp_nsecs", 0) is None and not (folder / _COMMITTED).exists():
        raise errors.CheckpointDamagedError(
            f"Orbax did not finish saving {folder}. Pass an earlier step."
        )
    if (folder / _TREE).is_file():
        return _read_tree(folder)
    items = {}
    for item in sorted(folder.iterdir()):
        if (item / _TREE).is_file():
            items[item.name] = _read_tree(item)
        elif text := next((f for f in (item / "metadata", item / "metrics") if f.is_file()), None):
            items[item.name] = json.loads(text.read_bytes())
    if not items:
        raise errors.CheckpointFormatError(
            f"{folder} is an Orbax checkpoint with no tree of arrays and no JSON item, and "
            "polyaccel reads only those."
        )
    return items["default"] if items.keys() - {"metrics"} == {"default"} else items


def _read_tree(folder: Path) -> Any:
    """Orbax describes the tree. TensorStore, which it stores arrays in, reads any box of one."""
    import jax
    import orbax.checkpoint as ocp
    import tensorstore
    from etils import epath  # type: ignore[import-untyped]

    described: Any = ocp.PyTreeCheckpointHandler().metadata(epath.Path(folder))
    options = json.loads((folder / _TREE).read_bytes())
    is_ocdbt = ocp.type_handlers.is_ocdbt_checkpoint(folder)
    context = tensorstore.Context()

    def read(name: str, region: Region | None = None, /) -> Array:
        files = {"driver": "file", "path": f"{folder}/" if is_ocdbt else f"{folder / name}/"}
        spec = {
            "driver": "zarr3" if described.use_zarr3 else "zarr",
            "kvstore": {"driver": "ocdbt", "base": files, "path": name} if is_ocdbt else files,
            # Otherwise a lost chunk would read as zeros.
            "fill_missing_data_reads": not options.get("store_array_data_equal_to_fill_value"),
        }
        store = tensorstore.open(spec, read=True, context=context).result()
        return np.asarray(store[region or ()].read().result())

    def leaf(entry: Any) -> Any:
        if isinstance(entry, ocp.metadata.StringMetadata):
            return json.loads((folder / "_strings.json").read_bytes())[entry.name]
        if isinstance(entry, ocp.metadata.ScalarMetadata):
            return read(entry.name).item()
        return DeferredTensor(np.dtype(entry.dtype), tuple(entry.shape), partial(read, entry.name))

    return jax.tree.map(leaf, described.tree)


FILES = JaxFiles()
