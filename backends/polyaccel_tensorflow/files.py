"""Reads the files of `tf.train.Checkpoint`, and fits them to modules and to Keras's objects.

Such a file holds a graph of objects, in which a variable may have several paths. The tree gives
each top-level object its own variables, under their shortest paths from it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from polyaccel.plugin import Array
from polyaccel.plugin.files import Conversion, DeferredTensor, FileContext, Files
from polyaccel.plugin.state import Region, Stateful
from polyaccel_keras.files import is_keras, keras_conversion

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_OPTIMIZER = "optimizer"
_OPTIMIZED = "_trainable_variables"  # A Keras optimizer's references to the model's weights.
_COUNTER = "save_counter"


def _read(reader: Any, key: str, region: Region | None = None, /) -> Array:
    array = np.asarray(reader.get_tensor(key))
    return array[region] if region else array


def _read_values(prefix: str) -> dict[str, Any]:
    reader = tf.train.load_checkpoint(prefix)
    shapes = reader.get_variable_to_shape_map()
    values = {}
    for key, dtype in sorted(reader.get_variable_to_dtype_map().items()):
        if dtype == tf.string:
            values[key] = np.asarray(reader.get_tensor(key), object).tolist()
        elif dtype.is_numeric or dtype.is_bool:
            native = np.dtype(dtype.as_numpy_dtype)
            values[key] = DeferredTensor(native, tuple(shapes[key]), partial(_read, reader, key))
    return values


def _subtree(nodes: Any, values: Mapping[str, Any], root: int) -> Any:
    """The values under a node. A model's optimizer is entered last, to leave it only its own."""
    holder: dict[str, Any] = {}
    seen = {0}
    first: deque[tuple[int, tuple[str, ...]]] = deque([(root, ("",))])
    last: deque[tuple[int, tuple[str, ...]]] = deque()
    while first or last:
        number, path = (first or last).popleft()
        if number in seen:
            continue
        seen.add(number)
        node = nodes[number]
        found = {
            a.name: values[a.checkpoint_key] for a in node.attributes if a.checkpoint_key in values
        }
        if found:
            parent = holder
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = found.get("VARIABLE_VALUE", found)
            continue
        names = [child.local_name for child in node.children]
        for name, child in zip(names, node.children, strict=True):
            if not (name == _OPTIMIZED and "_iterations" in names):
                (last if name == _OPTIMIZER else first).append((child.node_id, (*path, name)))
        for slot in node.slot_variables:  # The optimizers from before Keras 3 keep them apart.
            key = str(slot.original_variable_node_id)
            last.append((slot.slot_variable_node_id, (*path, slot.slot_name, key)))
    return holder.get("", {})


class _Variables(Stateful):
    """An object's variables, under the paths that the file has for them."""

    def __init__(self, owner: Any, variables: dict[str, Any]) -> None:
        self._owner = owner
        self._variables = variables

    def state(self) -> dict[str, Any]:
        return self._variables

    def load(self, state: Any) -> None:
        for part in tf.train.TrackableView(self._owner).descendants():
            if is_keras(part) and hasattr(part, "finalize_state"):
                part.finalize_state()


def _is_variable(value: object) -> bool:
    return isinstance(value, tf.Variable) or (is_keras(value) and hasattr(value, "assign"))


def _follow_paths(owner: Any, saved: dict[str, Any], context: FileContext) -> Conversion:
    """Walk the saved tree and the object together, as `Checkpoint.restore` does."""
    compiled_parts: tuple[str, ...] = ()
    if is_keras(owner):
        from polyaccel_keras.weight_files import COMPILED_PARTS, build_for_peer

        compiled_parts = COMPILED_PARTS
        is_optimizer = hasattr(owner, "apply_gradients")
        optimizer = owner if is_optimizer else getattr(owner, _OPTIMIZER, None)
        slots = (saved if is_optimizer else saved.get(_OPTIMIZER, {})).get("_variables")
        if optimizer is not None and slots and not optimizer.built:
            build_for_peer(optimizer, context.peers() if is_optimizer else [owner])
    entries: dict[str, Any] = {}
    variables: dict[int, tuple[str, Any]] = {}
    unmatched: dict[str, Any] = {}

    def visit(live: Any, tree: Any, name: str) -> None:
        if isinstance(tree, dict):
            children = {} if live is None else tf.train.TrackableView.children(live)
            for key, child in tree.items():
                if name or key in children or key not in (*compiled_parts, _COUNTER):
                    visit(children.get(key), child, f"{name}.{key}" if name else key)
        elif not _is_variable(live):
            unmatched[name] = tree
        elif variables.setdefault(id(live), (name, live))[0] == name:
            entries[name] = tree

    visit(owner, saved, "")
    # A whole model that was the root is in the tree once for each attribute that reaches it.
    taken = set(map(id, entries.values()))
    entries |= {name: leaf for name, leaf in unmatched.items() if id(leaf) not in taken}
    template = dict(variables.values())
    for number, variable in enumerate(getattr(owner, "weights", None) or owner.variables):
        if id(variable) not in variables:
            template[f"{getattr(variable, 'path', variable.name)} (variable {number})"] = variable
    return Conversion(entries, adapter=_Variables(owner, template))


class TensorFlowFiles(Files):
    def read(self, format: str, path: Path) -> Any:
        values = _read_values(str(path).removesuffix(".index"))
        if _GRAPH not in values:  # TensorFlow 1 saved variables by their names.
            return values
        nodes = TrackableObjectGraph.FromString(values[_GRAPH]).nodes
        tree = {
            child.local_name: _subtree(nodes, values, child.node_id) for child in nodes[0].children
        }
        return {name: part for name, part in tree.items() if part != {}}

    def convert(
        self, owner: Any, adapter: Stateful, saved: Any, context: FileContext
    ) -> Conversion | None:
        if found := keras_conversion(owner, saved, context):
            return found
        is_object = isinstance(owner, tf.Module) or (
            is_keras(owner) and hasattr(owner, "variables")
        )
        if context.format != "tf.train.Checkpoint" or not isinstance(saved, dict) or not is_object:
            return None
        return _follow_paths(owner, saved, context)


FILES = TensorFlowFiles()
