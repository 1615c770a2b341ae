"""The first round of every collective: the ranks check that they are making the same call.

Each rank sends an envelope of a fixed size, so that no disagreement can make an engine abort. It
holds a digest of the call, and small data too, so most calls take one round.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from polyaccel.errors import DistributedError
from polyaccel.job.state import Group
from polyaccel.plugin import Array

ENVELOPE_BYTES = 1024
_HEADER_BYTES = 16
INLINE_BYTES = ENVELOPE_BYTES - _HEADER_BYTES
_CHUNK_BYTES = 2**26  # Bounds an engine's own buffers, and keeps counts within 32 bits.
_SHOWN_DIFFERENCES = 5


class Signature(NamedTuple):
    """What the ranks must agree on: the call, and a description of each leaf by its path."""

    call: str
    leaves: Sequence[tuple[str, str]] = ()
    error: str | None = None


def exchange(
    group: Group, signature: Signature, parts: Sequence[Array] = (), src: int | None = None
) -> Sequence[Array]:
    """Check the signature, and return each rank's `parts` (uint8 arrays), joined.

    If `src` is given, only that rank may have parts.
    """
    digest = xxhash.xxh3_64_intdigest(repr(signature).encode())
    received = _round(group, digest, parts, src)
    if received is None:
        text = np.frombuffer(json.dumps(signature).encode(), np.uint8)
        others = _round(group, 0, [text], None) or ()
        raise DistributedError(_explain([Signature(*json.loads(row.tobytes())) for row in others]))
    return received


def _round(
    group: Group, digest: int, parts: Sequence[Array], src: int | None
) -> Sequence[Array] | None:
    length = sum(part.size for part in parts)
    envelope = _join([np.array([digest, length], "<u8").view(np.uint8)], ENVELOPE_BYTES)
    if 0 < length <= INLINE_BYTES:
        np.concatenate(parts, out=envelope[_HEADER_BYTES : _HEADER_BYTES + length])
    rows = group.engine.gather(envelope)
    digests, lengths = rows[:, :_HEADER_BYTES].copy().view("<u8").T.tolist()
    if len(set(digests)) > 1:
        return None
    if max(lengths) <= INLINE_BYTES:
        return [
            row[_HEADER_BYTES : _HEADER_BYTES + n] for row, n in zip(rows, lengths, strict=True)
        ]
    buffer = _join(parts, _padded(max(lengths)))
    if src is None:
        return [row[:n] for row, n in zip(_gather(group, buffer), lengths, strict=True)]
    for start in range(0, buffer.size, _CHUNK_BYTES):
        chunk = buffer[start : start + _CHUNK_BYTES]
        if (arrived := group.engine.broadcast(chunk, src)) is not chunk:
            chunk[:] = arrived
    return [buffer[:n] for n in lengths]


def gather_equal(group: Group, values: Array) -> Array:
    """Every rank's one-dimensional `values`, as rows. The ranks agree on the dtype and length."""
    rows = _gather(group, _join([values.view(np.uint8)], _padded(values.nbytes)))
    return rows[:, : values.nbytes].view(values.dtype)


def _gather(group: Group, buffer: Array) -> Array:
    if buffer.size <= _CHUNK_BYTES:
        return group.engine.gather(buffer)
    rows = np.empty((group.world.size, buffer.size), np.uint8)
    for start in range(0, buffer.size, _CHUNK_BYTES):
        span = slice(start, start + _CHUNK_BYTES)
        rows[:, span] = group.engine.gather(buffer[span])
    return rows


def _join(parts: Sequence[Array], size: int) -> Array:
    buffer = np.zeros(size, np.uint8)
    if parts:
        np.concatenate(parts, out=buffer[: sum(part.size for part in parts)])
    return buffer


def _padded(size: int) -> int:
    """Round up by at most an eighth: some engines compile, or keep a record, for each length."""
    step = max(ENVELOPE_BYTES, 1 << max(size.bit_length() - 4, 0))
    return max(-(-size // step), 1) * step


def _explain(signatures: Sequence[Signature]) -> str:
    for rank, signature in enumerate(signatures):
        if signature.error:
            return f"{signature.call} failed on rank {rank}: {signature.error}"
    first = signatures[0]
    rank, other = next((rank, one) for rank, one in enumerate(signatures) if one != first)
    if first.call != other.call:
        return (
            f"The ranks are out of step: rank 0 called {first.call}, but rank {rank} called "
            f"{other.call}. Every rank must make the same collective calls, in the same order."
        )
    ours, theirs = dict(first.leaves), dict(other.leaves)
    differences = [
        f"{path} is {ours.get(path, 'missing')} on rank 0, "
        f"but {theirs.get(path, 'missing')} on rank {rank}"
        for path in {**ours, **theirs}
        if ours.get(path) != theirs.get(path)
    ]
    if len(differences) > _SHOWN_DIFFERENCES:
        differences[_SHOWN_DIFFERENCES:] = [f"and {len(differences) - _SHOWN_DIFFERENCES} more"]
    return (
        f"The ranks disagree in {first.call}: {'; '.join(differences)}. "
        "Every rank must pass the same keys, shapes and dtypes."
    )
