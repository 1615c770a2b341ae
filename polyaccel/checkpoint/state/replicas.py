"""Finds where a rank's state differs from rank 0's, so that the rank can save its own values."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest as digest

from polyaccel.checkpoint.format.datafile import Entry
from polyaccel.checkpoint.format.source import join
from polyaccel.checkpoint.format.values import Json
from polyaccel.errors import CheckpointError, abridged, printable

logger = logging.getLogger("polyaccel")

ShardId: TypeAlias = tuple[str, tuple[int, ...]]
"""A tensor's name, and where the shard starts."""
Pointer: TypeAlias = tuple[str | int, ...]
"""The keys and indices that lead to a place in a JSON tree."""

ABSENT: Any = object()

_SAMPLE = 4096  # How many of a large tensor's values are compared, at least.
_COMPARED_WHOLE = 1 << 20
_LISTED = 8
_INTERCHANGEABLE = re.compile(
    r"(^|\.)(batch_stats\.|seeds\.|rngs\.|(mean|var)$|num_batches_tracked$)"
    r"|(running|moving)_(mean|var|variance)$|(activation_post_process|fake_quant)\."
)

_warned: set[str] = set()


class Fingerprint(NamedTuple):
    """What one rank's state is compared by.

    Attributes:
        tree: The state as JSON.
        checksums: Of each unsharded tensor, by its name in `tree`.
        classes: As in `Capture`.
    """

    tree: Json
    checksums: Mapping[str, int]
    classes: Mapping[str, str]


def checksum(entry: Entry, *, whole: bool = False) -> int:
    """Of a tensor's dtype, shape and values. A large one is sampled, unless `whole` on the host."""
    assert entry.state is not None
    step = math.prod(entry.shape) // _SAMPLE | 1  # Odd, so as not to stay in one column.
    on_host = entry.origin.endswith(":host")
    if entry.nbytes <= _COMPARED_WHOLE or (on_host and whole):
        values = entry.to_host()
    elif on_host:
        values = np.asarray(entry.to_host()).flat[::step]
    else:
        sample = entry.state.sample(entry.tensor, step)
        values = np.empty(0) if sample is None else sample
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return digest(data.data, digest(f"{entry.dtype}{entry.shape}".encode()))


def is_interchangeable(name: str) -> bool:
    """Whether it is a layer's statistic or seed, of which rank 0's is as good as any rank's."""
    return "." in name and _INTERCHANGEABLE.search(name) is not None


def _children(node: Json) -> tuple[str, dict[Pointer, tuple[object, Json]]] | None:
    """A container's layout, and its keys and children by their pointers; None for a leaf."""
    if not isinstance(node, dict | list):
        return None
    tag, body = next(iter(node.items())) if isinstance(node, dict) else ("", node)
    if tag in ("", "tuple"):
        if not any(isinstance(child, dict | list) for child in body):
            return None  # Plain values, which are compared as a whole.
        above = (tag,) if tag else ()
        return f"{tag} of {len(body)}", {(*above, i): (i, child) for i, child in enumerate(body)}
    if tag not in ("dict", "ordered", "counter", "record"):
        return None
    if isinstance(body, dict):
        return tag, {(tag, key): (key, child) for key, child in body.items()}
    keys = [key for key, _ in body]
    return f"{tag} of {keys}", {(tag, i, 1): (key, child) for i, (key, child) in enumerate(body)}


def tensor_names(node: Json) -> Iterator[str]:
    """The name of each tensor that a part of a JSON tree refers to."""
    if isinstance(node, list):
        for child in node:
            yield from tensor_names(child)
    elif isinstance(node, dict):
        ((tag, body),) = node.items()
        if tag == "tensor":
            yield body
        else:
            yield from tensor_names(list(body.values()) if isinstance(body, dict) else body)


def differences(
    ours: Fingerprint, first: Fingerprint, skipped: Collection[str]
) -> Iterator[tuple[str, Pointer, Json]]:
    """Each part that is not as on rank 0: its name, its place, and its JSON here or `ABSENT`."""
    changed = {name for name, own in ours.checksums.items() if first.checksums.get(name) != own}

    def visit(own: Json, other: Json, name: str, at: Pointer) -> Iterator[Any]:
        if name in skipped or (own == other and changed.isdisjoint(tensor_names(own))):
            return
        here, there = _children(own), _children(other)
        if here is None or there is None or here[0] != there[0]:
            yield name, at, own
            return
        for step, (key, _) in (there[1] | here[1]).items():
            pair = (side[1].get(step, (key, ABSENT))[1] for side in (here, there))
            yield from visit(next(pair), next(pair), join(name, key), (*at, *step))

    return visit(ours.tree, first.tree, "", ())


def listed(names: Sequence[str]) -> str:
    return printable(abridged([name or "the state" for name in names], _LISTED))


def announce(differing: Collection[str]) -> None:
    """Say, once for each name, what is saved for each rank though it is not in `PerRank`."""
    if names := sorted(name for name in {*differing} - _warned if not is_interchangeable(name)):
        _warned.update(names)
        logger.warning(
            "The ranks hold different values of %s. Each rank's own are saved, so an exact resume "
            "needs as many ranks. PerRank says that this is meant. If these are weights, the "
            "replicas have drifted apart: check that their gradients are averaged.",
            listed(names),
        )


def repeated_shards(shards: Sequence[Mapping[ShardId, int]]) -> list[tuple[int, ...]]:
    """For each rank's shards and checksums, the positions of those that a lower rank writes.

    Most ranks' positions are equal. Those are one object, which is then sent once.
    """
    written: dict[ShardId, int] = {}
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    result = []
    for own in shards:
        positions = tuple(at for at, shard in enumerate(own) if shard in written)
        result.append(distinct.setdefault(positions, positions))
        if names := [shard[0] for shard, s in own.items() if written.setdefault(shard, s) != s]:
            raise CheckpointError(
                f"The ranks hold different values of {listed(names)}. Several groups of them hold "
                "the same shards, and those replicas have drifted apart: check that their "
                "gradients are averaged. Nothing was saved."
            )
    return result
