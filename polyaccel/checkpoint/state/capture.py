"""Splits a state into a JSON tree for the manifest, and tensors for the data files."""

from __future__ import annotations

import enum
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from polyaccel.checkpoint.format.datafile import Entry, Window, dtype_name
from polyaccel.checkpoint.format.source import join
from polyaccel.checkpoint.format.values import (
    MAX_DEPTH,
    Json,
    encode_plain,
    is_json_key,
    saved_form,
)
from polyaccel.checkpoint.state import classes, helpers, randomness, replicas
from polyaccel.checkpoint.state.configs import Config
from polyaccel.checkpoint.state.kinds import (
    UNSAVED,
    PerRank,
    PlainKind,
    StatefulKind,
    TensorKind,
    TextKind,
    Trainable,
    frozen_keys,
    kind_of,
    split,
    unsaved_name,
)
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.job.calls import made_by_every_rank
from polyaccel.job.group import get_world_size
from polyaccel.plugin import Node
from polyaccel.plugin.state import KIND, Stateful, TensorRef
from polyaccel.registry import table

_NAME_LENGTH = 300
_RESERVED = re.compile(r"rank\d+/|__metadata__$|$")


@dataclass
class TensorGroup:
    """Tensors that may be tied to each other, and whose names share a prefix."""

    prefix: str
    entries: list[Entry] = field(default_factory=list)
    by_identity: dict[Hashable, Json] = field(default_factory=dict)
    _names: dict[str, int] = field(default_factory=dict)

    def unique_name(self, path: str) -> str:
        """The tensor's name in the data files: its dotted path, made valid and unique."""
        name = path[-_NAME_LENGTH:].replace("@[", "@(")  # "@[" ends a shard's name.
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        name = self.prefix + ("/" + name if _RESERVED.match(name) else name)
        unique = name
        while unique in self._names:
            self._names[name] += 1
            unique = f"{name}#{self._names[name]}"
        self._names[unique] = 1
        return unique


class Capture:
    """One rank's state, taken apart for a save. No tensor is copied.

    Attributes:
        tree: The state as JSON. `fill_holes` adds the values of each `PerRank`.
        rng: This rank's random state, as JSON.
        backend: The selected framework and kind of device.
        per_rank: The JSON of each `PerRank`'s value, with its dotted name.
        common: On rank 0 the unsharded tensors, and on every rank its own shards.
        own: The tensors of `rng` and `per_rank`.
        sharded: The name, dtype and shape of each sharded tensor.
        notes: What objects note beside their state, as JSON, by their dotted names.
        classes: By dotted name, the label of each value's class that the JSON does not tell.
        fingerprint: What the state is compared by. None in a job of one rank.
        shard_checksums: Of the shards that another rank may hold too.
        differences: After `keep_differences_from`, the parts that are not as on rank 0, as JSON.
    """

    def __init__(self, state: Any, rank: int, size: int = 1) -> None:
        self._rank = rank
        self._is_compared = size > 1
        self._compared: dict[str, Entry] = {}
        self._checksums: dict[str, int] = {}
        self._gathered: set[str] = set()
        self._in_config = self._in_stateful = False
        self.classes: dict[str, str] = {}
        self.shard_checksums: dict[replicas.ShardId, int] = {}
        self.differences: list[Json] = []
        self._alone = size < get_world_size()
        self._in_object = False
        self._packages: frozenset[str] = frozenset()
        self.notes: dict[str, Json] = {}
        self._common, self._own = TensorGroup(""), TensorGroup(f"rank{rank}/")
        self._holes: list[list[Json]] = []
        self._open: set[int] = set()
        self._alive: list[Any] = []
        self._origins: dict[tuple[str, str], str] = {}
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._refusal: InvalidTypeError | None = None
        self.per_rank: list[tuple[str, Json]] = []
        self.sharded: dict[str, tuple[str, tuple[int, ...]]] = {}
        with made_by_every_rank(not self._alone):
            self.tree = self._encode(state, "", self._common)
        if self._refusal is not None:
            raise self._refusal
        fingerprint = replicas.Fingerprint(self.tree, self._checksums, self.classes)
        self.fingerprint = fingerprint if self._is_compared else None
        rng = randomness.current_state()
        self.backend: tuple[str, str] = rng["framework"], rng["kind"]
        self.rng = self._encode(rng, "rng", self._own)
        self.common, self.own = self._common.entries, self._own.entries
        del self._common, self._alive

    def keep_differences_from(self, first: replicas.Fingerprint) -> None:
        """Make the parts that differ from rank 0's this rank's own, so that they are saved too."""
        assert self.fingerprint is not None
        own_names: dict[str, str] = {}
        for name, at, node in replicas.differences(self.fingerprint, first, self._gathered):
            part: dict[str, Json] = {"name": name, "at": at}
            self.differences.append(part)
            if node is not replicas.ABSENT:
                part["value"] = self._as_own(node, own_names)
        self.classes = {k: v for k, v in self.classes.items() if first.classes.get(k) != v}

    def _as_own(self, node: Json, own_names: dict[str, str]) -> Json:
        """A part of the tree, with this rank's copy of each of its unsharded tensors."""
        if isinstance(node, list):
            return [self._as_own(child, own_names) for child in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag == "per_rank":  # It is this rank's own already.
            path = next(
                p for (p, _), h in zip(self.per_rank, self._holes, strict=True) if h is body
            )
            return dict(self.per_rank)[path]
        if isinstance(body, dict):
            return {tag: {key: self._as_own(child, own_names) for key, child in body.items()}}
        if tag != "tensor" or body not in self._compared:
            return {tag: self._as_own(body, own_names)}
        if body not in own_names:
            own_names[body] = self._own.unique_name(body)
            self.own.append(replace(self._compared[body], name=own_names[body]))
        return {tag: own_names[body]}

    def fill_holes(self, per_rank: Sequence[Sequence[tuple[str, Json]]]) -> None:
        """Put every rank's `per_rank` into the tree."""
        for values in per_rank:
            for hole, (_, value) in zip(self._holes, values, strict=True):
                hole.append(value)

    def _encode(self, value: Any, path: str, scope: TensorGroup) -> Json:
        try:
            if type(value) is TensorRef:
                value = value.get()
            kind = kind_of(value)
            if isinstance(kind, TensorKind):
                if (parts := kind.state.parts(value)) is None:
                    return self._tensor(value, kind, path, scope)
                with self._object():
                    return self._encode(parts, path, scope)
            if isinstance(kind, PlainKind):
                if isinstance(value, enum.Enum):
                    self._label(path, classes.label_of(type(value)))
                elif isinstance(value, set | frozenset):
                    self._label(join(path, classes.KEYS), classes.keys_label(value))
                return encode_plain(value)
            if isinstance(kind, TextKind):
                self._label(path, classes.label_of(type(value)))
                return str(value)
            if id(value) in self._open:
                raise InvalidValueError(f"The state has a cycle: {path} contains itself.")
            if len(self._open) >= MAX_DEPTH:
                raise InvalidValueError(
                    f"The state is nested deeper than {MAX_DEPTH} levels, at {path[:80]}..."
                )
            self._open.add(id(value))
            try:
                if (kind is not None or isinstance(value, Trainable)) and not self._in_stateful:
                    self._label(path, classes.OBJECT + classes.label_of(type(value)))
                if isinstance(kind, StatefulKind):
                    return self._stateful(value, kind.adapt(value), path, scope)
                if isinstance(kind, Config):
                    with self._object(is_config=True):
                        return self._encode(kind.values(value), path, scope)
                if isinstance(value, Trainable):
                    return self._trainable(value, path, scope)
                if isinstance(value, PerRank):
                    return self._per_rank(value.value, path, scope)
                return self._container(value, split(value), path, scope)
            finally:
                self._open.remove(id(value))
        except InvalidTypeError as error:
            # The walk goes on: a later `state_dict` may be a collective that other ranks enter.
            self._refusal = self._refusal or InvalidTypeError(
                f"Cannot save {path or 'the state'}: {error}. Nothing was written."
            )
            return None

    @contextmanager
    def _object(self, owner: object = None, *, is_config: bool = False) -> Iterator[None]:
        """Enter a record, a config, a tensor's parts, or the state of `owner`.

        Within those, a function is saved by name: the object that is loaded into has its own.
        """
        outer = self._in_object, self._in_config, self._in_stateful, self._packages
        self._in_object = True
        self._in_config |= is_config
        if owner is not None:
            self._in_stateful = True
            self._packages |= helpers.packages_of(owner)
        try:
            yield
        finally:
            self._in_object, self._in_config, self._in_stateful, self._packages = outer

    def _label(self, path: str, label: str | None) -> None:
        if label is not None and not self._in_config:  # A config converts its values itself.
            self.classes[path] = label

    def _note(self, notes: Any, path: str, scope: TensorGroup) -> None:
        if notes and scope is self._common:
            self.notes[path] = self._encode(notes, path, scope)

    def _stateful(self, owner: Any, adapter: Stateful, path: str, scope: TensorGroup) -> Json:
        if adapter.gathers:
            if scope is self._own:
                raise InvalidTypeError("it gathers its own state. Leave out PerRank")
            self._gathered.add(path)
        saved = adapter.for_save(alone=self._alone)
        with self._object(owner):
            encoded = self._encode(saved.tree, path, scope)
        self._note(saved.notes, path, scope)
        return encoded

    def _trainable(self, value: Trainable[Any], path: str, scope: TensorGroup) -> Json:
        frozen, kind = frozen_keys(value), kind_of(value.model)
        assert isinstance(kind, StatefulKind)
        state = kind.adapt(value.model).for_save(alone=self._alone).tree
        with self._object(value.model):
            return self._encode({k: v for k, v in state.items() if k not in frozen}, path, scope)

    def _per_rank(self, value: Any, path: str, scope: TensorGroup) -> Json:
        encoded = self._encode(value, path, self._own)
        if scope is self._own:
            return encoded
        self.per_rank.append((path, encoded))
        self._holes.append([])
        return {"per_rank": self._holes[-1]}

    def _container(self, value: Any, node: Node | None, path: str, scope: TensorGroup) -> Json:
        if node is None:
            if self._in_object and (name := unsaved_name(value)):
                return self._encode({KIND: UNSAVED, "name": name}, path, scope)
            if self._packages and (parts := helpers.take_apart(value, self._packages)):
                return self._encode(parts, path, scope)
            raise InvalidTypeError(
                f"it is a {type(value).__qualname__}, and checkpoints hold no pickles. Convert "
                "it to plain values, or give its class state_dict and load_state_dict"
            )
        is_record = not isinstance(node.keys, range) and not isinstance(value, Mapping)
        with self._object() if is_record else nullcontext():
            children = [
                self._encode(child, join(path, key), scope)
                for key, child in zip(node.keys, node.children, strict=True)
            ]
        if isinstance(value, deque):
            return {"deque": [value.maxlen, *children]}
        if isinstance(node.keys, range) and not isinstance(value, Mapping):
            return {"tuple": children} if isinstance(value, tuple) else children
        if is_record:
            tag = "record"
            self._label(path, classes.record_label(value, node.keys))
        elif isinstance(value, Counter):
            tag = "counter"
        else:
            tag = "ordered" if isinstance(value, OrderedDict) else "dict"
        pairs = zip(node.keys, children, strict=True)
        if all(map(is_json_key, node.keys)):
            return {tag: dict(pairs)}
        if len(set(map(saved_form, node.keys))) < len(children):
            raise InvalidTypeError("an enum key is saved as its value, and two keys would be equal")
        self._label(join(path, classes.KEYS), classes.keys_label(node.keys))
        return {tag: [[encode_plain(key), child] for key, child in pairs]}

    def _tensor(self, tensor: Any, kind: TensorKind, path: str, scope: TensorGroup) -> Json:
        state = kind.state
        dtype, shape = state.describe(tensor)
        shape = self._shapes.setdefault(shape, shape)
        dtype_text = dtype_name(dtype)
        state.check_has_values(tensor)
        identity = state.identity(tensor)
        if identity in scope.by_identity:
            return scope.by_identity[identity]
        self._alive.append(tensor)  # An identity is unique only while its tensor lives.
        name = scope.unique_name(path)
        shards = state.shards(tensor)
        if shards is None:
            entry = Entry(name, dtype, shape, self._origin(tensor, kind), tensor, state)
            if self._rank == 0 or scope is self._own:
                scope.entries.append(entry)
            if scope is self._common and self._is_compared:
                self._compared[name] = entry
                # Training changes all of a weight or a slot, so a sample of those is enough.
                self._checksums[name] = replicas.checksum(entry, whole=not self._in_stateful)
        elif scope is self._own:
            raise InvalidTypeError("it is sharded, and so saved by every rank. Leave out PerRank")
        else:
            self.sharded[name] = dtype_text, shape
            for start, shard, may_repeat in shards:
                part, origin = state.describe(shard)[1], self._origin(shard, kind)
                window = Window(start, shape)
                scope.entries.append(Entry(name, dtype, part, origin, shard, state, window))
                if may_repeat:
                    self.shard_checksums[name, start] = replicas.checksum(scope.entries[-1])
        node = scope.by_identity[identity] = {"tensor": name}
        return node

    def _origin(self, tensor: Any, kind: TensorKind) -> str:
        framework = kind.framework
        key = framework.name, kind.state.tensors.device_of(tensor)[0]
        if key not in self._origins:
            is_host = table.get_row(framework, key[1]).is_host
            self._origins[key] = f"{framework.name}:{'host' if is_host else 'device'}"
        return self._origins[key]
