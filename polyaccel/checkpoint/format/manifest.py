"""Writes and reads the manifest: its version, its checksum and its limits."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import closing

from xxhash import xxh3_64_hexdigest as checksum

from polyaccel.checkpoint.format.values import Json
from polyaccel.checkpoint.storage.base import FileChangedError, Storage
from polyaccel.errors import CheckpointDamagedError, CheckpointError

MANIFEST = "polyaccel-manifest.json"
VERSION = 1
MAX_BYTES = 256 << 20

_START = b'{"format":"polyaccel-checkpoint","checksum":"'
_HEAD = re.compile(re.escape(_START) + rb'([0-9a-f]{16})",')
_VERSION = re.compile(rb'"version":\s*(\d{1,9})')


def damaged(file: Storage, reason: str) -> CheckpointDamagedError:
    """The error for a file that is not as it was written."""
    return CheckpointDamagedError(
        f"{file} is damaged: {reason}. Restore it from a copy, or, in a run folder, pass "
        "fallback=True to load the checkpoint before it."
    )


def encode_manifest(content: Mapping[str, Json]) -> bytes:
    """The bytes of a manifest. The checksum covers all that follows it."""
    whole = {"version": VERSION, **content}
    text = json.dumps(whole, separators=(",", ":"), allow_nan=False)
    body = text[1:].encode()
    data = _START + checksum(body).encode() + b'",' + body
    if (size := len(data)) > MAX_BYTES:
        raise CheckpointError(
            f"The manifest would take {size >> 20} MiB, and the limit is {MAX_BYTES >> 20}. "
            "Hold large bytes and long lists of numbers in arrays."
        )
    return data


def read_manifest(folder: Storage) -> dict[str, Json]:
    """The content of the folder's manifest, checked against its checksum."""
    file = folder.child(MANIFEST)
    try:
        with closing(file.open()) as blob:
            if blob.size > MAX_BYTES:
                raise damaged(file, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
            data = blob.view(0, blob.size)
    except FileNotFoundError:
        raise damaged(file, "it is missing") from None
    except FileChangedError:
        raise damaged(file, "it changed while it was being read") from None
    _check_version_and_checksum(file, data)
    try:
        content: dict[str, Json] = json.loads(str(data, "utf-8"))
    except RecursionError:
        raise damaged(file, "it is nested too deeply") from None
    except ValueError as error:
        raise damaged(file, f"it is not JSON ({error})") from None
    return content


def _check_version_and_checksum(file: Storage, data: memoryview) -> None:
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
    if not head or checksum(data[head.end() :]).encode() != head[1]:
        if version > VERSION:
            raise CheckpointDamagedError(f"{file} is damaged, or {upgrade}")
        if not head:
            raise damaged(file, "it does not start as a polyaccel manifest does")
        raise damaged(file, "its checksum does not match, so it was truncated or altered")
    if version > VERSION:
        raise CheckpointError(f"{file} {upgrade}")
    if version < 1:
        raise damaged(file, "it names no format version")
