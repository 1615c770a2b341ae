"""Keeps ranks in step when each has data of its own, which may end before the others'."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyaccel.devices.selection import get_backend
from polyaccel.distributed.collectives import all_gather_object, broadcast_object, gather_values
from polyaccel.job.calls import named
from polyaccel.job.group import get_topology
from polyaccel.registry import table
from polyaccel.tensors.placement import to_device
from polyaccel.training.data.gathering import one_per_part
from polyaccel.training.data.prefetch import PartsOnDevice
from polyaccel.training.data.rows import Rows
from polyaccel.training.data.sources.base import (
    BatchPart,
    LoopSettings,
    cannot_resume,
    saved_source,
)

_KIND = "presharded data"
_ADVICE = "With presharded data, all ranks must leave a loop at the same step."


def in_step(own: PartsOnDevice, loop: LoopSettings, index: int) -> PartsOnDevice:
    """This rank's parts and then fillers, until every rank has run out. `index` is the first's.

    The ranks exchange a few integers on the host, so no step waits for the device.
    """
    while True:
        part, batch = next(own, (None, None))
        mine = (part.count, part.rows, not part.is_last) if part else (0, 0, False)
        with named("Loader", _ADVICE):
            everyone = gather_values(np.array([[*mine, loop.data_rank]], np.int64))
            counts, rows, has_more, data_ranks = everyone.T.tolist()
            if not any(rows) and not any(has_more):
                return
            # Always from this step's batch, so that a resumed run gets the same filler.
            lent = None
            if any(rows) and not all(rows):
                lender = next(rank for rank, length in enumerate(rows) if length)
                lent = broadcast_object(_first_sample(part) if part and part.rows else None, lender)
        if not any(rows):  # Each collate_fn has left out all of its samples.
            continue
        least = max(rows) if loop.share.pad else int(loop.share.fill)
        if part is None or not part.rows:
            position = None if part is None else part.position
            part, filler = BatchPart(None, 0, least, 0, 0, True, position), Rows(lent)
            batch = to_device(lent if least == 1 else filler.take(np.zeros(least, np.int64)))
        elif part.rows < least:
            batch = to_device(Rows(part.batch).take(np.arange(least) % (part.count or part.rows)))
            part.rows = least
        part.total = sum(counts[rank] for rank in one_per_part(data_ranks))
        part.index, part.is_last = index, not any(has_more)
        yield part, batch
        if part.is_last:
            next(own, None)  # Lets the source finish its epoch.
            return
        index += 1


def _first_sample(part: BatchPart) -> Any:
    """A batch's first sample on the host, or all of the batch if it cannot be taken apart."""
    rows = Rows(part.batch)
    is_whole = not rows.is_regular or rows.count != part.rows
    host = next(row.kind for row in table.rows(get_backend().impl) if row.is_host)
    return to_device(part.batch if is_whole else rows.take(np.zeros(1, np.int64)), f"{host}:0")


def save(own: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """Every rank's position, of which this one's is `own`. All ranks call."""
    data_ranks, states = zip(*all_gather_object((get_topology().data_rank, own)), strict=True)
    ranks = [states[rank] for rank in one_per_part(data_ranks)]
    first = {name: ranks[0][name] for name in ("size", "shuffle", "seed")}
    return {"position": steps, **first, "source": {"kind": _KIND, "ranks": ranks}}


def own_state(state: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """This rank's share of what `save` returned; None if an epoch is to start afresh."""
    saved, topology = saved_source(state, _KIND), get_topology()
    if saved is not None and len(saved["ranks"]) == topology.data_size:
        own: Mapping[str, Any] = saved["ranks"][topology.data_rank]
        return own
    if saved is not None and state["position"]:
        raise cannot_resume(
            f"its data was presharded for a world size of {len(saved['ranks'])}, and there are "
            f"now {topology.data_size} ranks that read data"
        )
    return None
