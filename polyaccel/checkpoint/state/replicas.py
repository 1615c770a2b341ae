"""Compares the ranks' copies of a state, of which only one is saved."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest as digest

from polyaccel.checkpoint.format.datafile import Entry
from polyaccel.checkpoint.format.source import join
from polyaccel.checkpoint.format.values import Json
from polyaccel.errors import printable

logger = logging.getLogger("polyaccel")

ShardId: TypeAlias = tuple[str, tuple[int, ...]]
"""A tensor's name, and where the shard starts."""

_TENSORS = 64  # How many are sampled under each top-level key.
_VALUES = 4096  # How many of a tensor's are sampled, at least.
_COPIED_WHOLE = 1 << 20
_CHILDREN = 64  # A container with more is compared as a whole.
_LISTED = 8
# Each rank's batches give it other statistics, and rank 0's are as good as any.
_STATISTICS = re.compile(
    r"(^|\.)(batch_stats\.|(running_(mean|var)|moving_(mean|variance)|num_batches_tracked)$)"
    r"|(activation_post_process|fake_quant)\."
)

_warned: set[str] = set()


class Fingerprint(NamedTuple):
    """Checksums of one rank's plain values and of a sample of its tensors.

    Attributes:
        values: Those that should be the same on every rank, by dotted name.
        shards: The shards that another rank may hold too. None for one that was not sampled.
    """

    values: dict[str, int | None]
    shards: dict[ShardId, int | None]


def _checksum(entry: Entry) -> int | None:
    assert entry.state is not None
    step = math.prod(entry.shape) // _VALUES | 1  # Odd, so as not to stay in one column.
    if entry.origin.endswith(":host") or entry.nbytes <= _COPIED_WHOLE:
        return digest(np.asarray(entry.to_host()).flat[::step].tobytes())
    sample = entry.state.sample(entry.tensor, step)
    return None if sample is None else digest(sample.tobytes())


def _spread(entries: list[Entry]) -> Iterator[Entry]:
    """Some of each top-level key's. They go by a hash, as a stride could meet only frozen ones."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.name.partition(".")[0] if "." in entry.name else "", []).append(
            entry
        )
    for group in groups.values():
        yield from sorted(group, key=lambda e: digest(e.name.encode()))[:_TENSORS]


class Sampler:
    """Collects a rank's tensors while its state is captured."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._whole: list[Entry] = []
        self._shards: list[Entry] = []
        self._skipped: list[str] = []

    def add(self, entry: Entry) -> None:
        if self._enabled:
            (self._whole if entry.window is None else self._shards).append(entry)

    def skip(self, name: str) -> None:
        """Leave out an object that differs between the ranks by design."""
        self._skipped.append(name)

    def _is_compared(self, name: str) -> bool:
        return not _STATISTICS.search(name) and not any(
            not skipped or f"{name}.".startswith(f"{skipped}.") for skipped in self._skipped
        )

    def _plain(self, node: Json, name: str) -> Iterator[tuple[str, int]]:
        if not self._is_compared(name):
            return
        tag, body = next(iter(node.items())) if isinstance(node, dict) else ("list", node)
        if tag in ("list", "tuple") and isinstance(body, list):
            body = dict(enumerate(body))
        holds_skipped = any(s.startswith(f"{name}.") or not name for s in self._skipped)
        if isinstance(body, dict) and (len(body) <= _CHILDREN or holds_skipped):
            for key, child in body.items():
                yield from self._plain(child, join(name, key))
        elif tag not in ("tensor", "per_rank"):
            yield name, digest(json.dumps(node, sort_keys=True).encode())

    def fingerprint(self, tree: Json) -> Fingerprint:
        if not self._enabled:
            return Fingerprint({}, {})
        # Flax NNX calls a batch norm's statistics `mean` and `var`, beside its `scale`.
        norms = [e.name.removesuffix("scale") for e in self._whole if e.name.endswith("scale")]
        statistics = {norm + name for norm in norms for name in ("mean", "var")}
        whole = [e for e in self._whole if self._is_compared(e.name) and e.name not in statistics]
        values: dict[str, int | None] = dict(self._plain(tree, ""))
        values |= {entry.name: _checksum(entry) for entry in _spread(whole)}
        sampled = set(map(id, _spread(self._shards)))
        shards = {
            (entry.name, entry.window.start): _checksum(entry) if id(entry) in sampled else None
            for entry in self._shards
            if entry.window is not None
        }
        return Fingerprint(values, shards)


def compare(fingerprints: Sequence[Fingerprint]) -> list[set[ShardId]]:
    """Warn, once for each name, of what differs between the ranks.

    Returns:
        For each rank, the shards that it must not write, as a lower rank does.
    """
    first = fingerprints[0].values
    differing: set[str] = set()
    holders: dict[ShardId, int | None] = {}
    repeated = []
    for values, shards in fingerprints:
        differing |= {name for name, _ in values.items() ^ first.items()}
        repeated.append(shards.keys() & holders.keys())
        for shard, checksum in shards.items():
            known = holders.setdefault(shard, checksum)
            if None not in (known, checksum) and known != checksum:
                differing.add(shard[0])
    if names := sorted(differing - _warned):
        _warned.update(names)
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        logger.warning(
            "The ranks hold different values of %s%s. Only rank 0's are saved, and a load gives "
            "those to every rank. Wrap what should differ in PerRank. If these are weights, the "
            "replicas have drifted apart: check that their gradients are averaged.",
            printable(", ".join(name or "the state" for name in names[:_LISTED])),
            more,
        )
    return repeated
