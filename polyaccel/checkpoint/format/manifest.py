"""The manifest's envelope: its version, its checksum and its limits. The same in every version."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import groupby, islice

import xxhash

from polyaccel.checkpoint.format.values import Json, Packed, TensorName, unpacked
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointDamagedError, CheckpointError

MANIFEST = "polyaccel-manifest.json"
VERSION = 1
MAX_BYTES = 256 << 20

_START = b'{"format":"polyaccel-checkpoint","checksum":"'
_HEAD = re.compile(re.escape(_START) + rb'([0-9a-f]{16})",')
_VERSION = re.compile(rb'"version":\s*(\d{1,9})')
_BATCH = 1000  # Values that are encoded at once.
_JOINED = 16  # Most parts are a few characters long.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=unpacked).encode


def damaged(file: Storage, reason: str) -> CheckpointDamagedError:
    """The error for a file that is not as it was written."""
    return CheckpointDamagedError(
        f"{file} is damaged: {reason}. Restore it from a copy, or, in a run folder, pass "
        "fallback=True to load the checkpoint before it."
    )


def _parts(node: Json) -> Iterator[str]:
    """The node's JSON, in short parts: the encoder needs many times the memory of its text."""
    if type(node) is Packed:
        yield node.text
        return
    if not node or type(node) not in (dict, list):
        yield _encode(node)
        return
    is_dict = type(node) is dict
    before, after = "{}" if is_dict else "[]"
    members = node.items() if is_dict else enumerate(node)
    for nested, run in groupby(members, lambda member: type(member[1]) in (dict, list, Packed)):
        if nested:
            for key, child in run:
                yield f"{before}{_encode(key)}:" if is_dict else before
                yield from _parts(child)
                before = ","
        else:
            while batch := dict(islice(run, _BATCH)):
                yield before + _encode(batch if is_dict else list(batch.values()))[1:-1]
                before = ","
    yield after


def seal(content: Mapping[str, Json]) -> list[bytes]:
    """The bytes of a manifest, in parts. The checksum covers all that follows it."""
    texts = _parts({"version": VERSION, **content})
    parts = list(iter(lambda: "".join(islice(texts, _JOINED)).encode(), b""))
    parts[0] = parts[0].removeprefix(b"{")
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    parts.insert(0, _START + checksum.hexdigest().encode() + b'",')
    if (size := sum(map(len, parts))) > MAX_BYTES:
        raise CheckpointError(
            f"The manifest would take {size >> 20} MiB, and the limit is {MAX_BYTES >> 20}. "
            "Hold large bytes and long lists of numbers in arrays."
        )
    return parts


def _compact(node: dict[str, Json]) -> Json:
    """Shrinks what there is one of for each tensor, as soon as it is parsed. Nothing is lost."""
    if len(node) == 1 and type(node.get("tensor")) is str:
        return TensorName(node["tensor"])
    if "header_checksum" in node and type(node.get("tensors")) is list:
        node["tensors"] = Packed(_encode(node["tensors"]))
    for key, child in node.items():
        if type(child) is TensorName and child.name == key:
            child.name = key  # One string, not two.
    return node


def read_manifest(folder: Storage) -> dict[str, Json]:
    """The content of the folder's manifest, checked against its checksum. See `unpacked`."""
    file = folder.child(MANIFEST)
    try:
        blob = file.open()
    except FileNotFoundError:
        raise damaged(file, "it is missing") from None
    with closing(blob):
        if blob.size > MAX_BYTES:
            raise damaged(file, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = blob.view(0, blob.size)
        _check_envelope(file, data)
        try:
            content: dict[str, Json] = json.loads(str(data, "utf-8"), object_hook=_compact)
        except RecursionError:
            raise damaged(file, "it is nested too deeply") from None
        except ValueError as error:
            raise damaged(file, f"it is not JSON ({error})") from None
    return content


def _check_envelope(file: Storage, data: memoryview) -> None:
    start = bytes(data[:256])
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointDamagedError(f"{file} is a Git LFS pointer. Fetch it with: git lfs pull")
    head = _HEAD.match(start)
    found = _VERSION.search(start)
    version = int(found[1]) if found else 0
    upgrade = (
        f"has format version {version}, and this polyaccel reads up to {VERSION}. "
        "Upgrade it with: pip install --upgrade polyaccel"
    )
    if not head or xxhash.xxh3_64_hexdigest(data[head.end() :]).encode() != head[1]:
        if version > VERSION:
            raise CheckpointDamagedError(f"{file} is damaged, or {upgrade}")
        if not head:
            raise damaged(file, "it does not start as a polyaccel manifest does")
        raise damaged(file, "its checksum does not match, so it was truncated or altered")
    if version > VERSION:
        raise CheckpointError(f"{file} {upgrade}")
    if version < 1:
        raise damaged(file, "it names no format version")
