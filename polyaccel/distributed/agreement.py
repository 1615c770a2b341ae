"""The first round of every collective: the ranks check that they are making the same call.

Each rank sends an envelope of a fixed size, so that no disagreement can make an engine abort. It
holds a digest of the call, and small data too, so most calls take one round.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import xxhash

from polyaccel.errors import DistributedError, abridged
from polyaccel.job.calls import Call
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
    group: Group,
    signature: Signature,
    parts: Sequence[Array] = (),
    src: int | None = None,
    to_main: bool = False,
) -> Sequence[Array]:
    """Check the signature, and return each rank's `parts` (uint8 arrays), joined.

    It is called inside a step of the watchdog, whose public call must match too. If `src` is
    given, only that rank may have parts. With `to_main`, only rank 0 may use the result.
    """
    call = group.watchdog.call
    digest = xxhash.xxh3_64_intdigest(f"{call.name} {signature}".encode())
    received = _round(group, digest, parts, src, to_main)
    if received is None:
        text = np.frombuffer(json.dumps([call, signature]).encode(), np.uint8)
        others = [json.loads(row.tobytes()) for row in _round(group, 0, [text]) or ()]
        calls = [Call(*one) for one, _ in others]
        raise DistributedError(_explain(calls, [Signature(*one) for _, one in others]))
    return received


@contextmanager
def failing_together(group: Group | None, call: str) -> Iterator[None]:
    """Send an error in the block to the other ranks, which are waiting in `call`."""
    try:
        yield
    except Exception as error:
        if group is not None:
            with suppress(DistributedError), group.watchdog.step(call):
                exchange(group, Signature(call, error=f"{type(error).__name__}: {error}"))
        raise


def _round(
    group: Group, digest: int, parts: Sequence[Array], src: int | None = None, to_main: bool = False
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
        rows = _gather(group, buffer, to_main)
        return [row[:n] for row, n in zip(rows, lengths, strict=False)]
    for start in range(0, buffer.size, _CHUNK_BYTES):
        chunk = buffer[start : start + _CHUNK_BYTES]
        if (arrived := group.engine.broadcast(chunk, src)) is not chunk:
            chunk[:] = arrived
    return [buffer[:n] for n in lengths]


def gather_equal(group: Group, values: Array) -> Array:
    """Every rank's one-dimensional `values`, as rows. The ranks agree on the dtype and length."""
    rows = _gather(group, _join([values.view(np.uint8)], _padded(values.nbytes)))
    return rows[:, : values.nbytes].view(values.dtype)


def _gather(group: Group, buffer: Array, to_main: bool = False) -> Array:
    gather = group.engine.gather_to_main if to_main else group.engine.gather
    if to_main and not group.world.is_main:
        for start in range(0, buffer.size, _CHUNK_BYTES):
            gather(buffer[start : start + _CHUNK_BYTES])
        return np.empty((0, buffer.size), np.uint8)
    if buffer.size <= _CHUNK_BYTES:
        return gather(buffer)
    rows = np.empty((group.world.size, buffer.size), np.uint8)
    for start in range(0, buffer.size, _CHUNK_BYTES):
        span = slice(start, start + _CHUNK_BYTES)
        rows[:, span] = gather(buffer[span])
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


def _explain(calls: Sequence[Call], signatures: Sequence[Signature]) -> str:
    for rank, signature in enumerate(signatures):
        if signature.error:
            return f"{calls[rank].name} failed on rank {rank}: {signature.error}"
    first, name = signatures[0], calls[0].name
    rank = next(r for r, one in enumerate(signatures) if (calls[r].name, one) != (name, first))
    other, other_name = signatures[rank], calls[rank].name
    if name == other_name and first.call != other.call:
        name, other_name = f"{first.call} in {name}", f"{other.call} in {name}"
    if name != other_name:
        return (
            f"The ranks disagree, and are out of step: rank 0 called {name}, but rank {rank} "
            f"called {other_name}. Every rank must make the same collective calls, in the same "
            f"order. {calls[0].advice or calls[rank].advice}"
        ).rstrip()
    ours, theirs = dict(first.leaves), dict(other.leaves)
    differences = [
        f"{path} is {ours.get(path, 'missing')} on rank 0, "
        f"but {theirs.get(path, 'missing')} on rank {rank}"
        for path in {**ours, **theirs}
        if ours.get(path) != theirs.get(path)
    ]
    shown = abridged(differences, _SHOWN_DIFFERENCES, "; ")
    return (
        f"The ranks disagree in {name}: {shown}. "
        "Every rank must pass the same keys, shapes and dtypes."
    )
