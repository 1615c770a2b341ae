"""Joining the ranks' results for one batch, without their fillers and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polyaccel.distributed.collectives import all_gather_object, all_reduce, gather_values
from polyaccel.distributed.gather_gradient import floating_only, with_gradients
from polyaccel.errors import DistributedError, InvalidValueError, PolyaccelError, UnsupportedError
from polyaccel.job.calls import named
from polyaccel.job.group import get_topology, get_world
from polyaccel.registry.dispatch import framework_of, row_of
from polyaccel.tensors.placement import to_device
from polyaccel.training.data import rows as batch_rows
from polyaccel.tree import flatten, format_path

_COUNT_ADVICE = (
    "A collate_fn may leave out samples, so the ranks count a batch when it is first weighed. "
    "Read loader.weight, or take a step, on every rank or on none."
)


class OwnRows(NamedTuple):
    """The rows of this rank's part of a batch.

    Attributes:
        real: Those of its samples, which come first.
        rows: Those, and any filler or padding.
        is_shared: The other ranks have parts of the same batch.
    """

    real: int
    rows: int
    is_shared: bool
    interleaved: bool


def one_per_part(data_ranks: Sequence[int]) -> list[int]:
    """For each part of a batch, in order, the first of the ranks that hold it."""
    first: dict[int, int] = {}
    for rank, data_rank in enumerate(data_ranks):
        first.setdefault(data_rank, rank)
    return [first[data_rank] for data_rank in sorted(first)]


def gather(tree: Any, part: OwnRows, pad_value: float | None) -> Any:
    """`Loader.gather`."""
    flat = flatten(tree, batch_rows.is_row_list)
    names = list(map(format_path, flat.paths()))
    is_alone = not part.is_shared or get_world().size == 1
    leaves: dict[str, Any] = {}
    failure = None
    try:
        leaves = {n: _real_rows(n, leaf, part) for n, leaf in zip(names, flat.leaves, strict=True)}
    except PolyaccelError as error:
        failure = error
    if not is_alone:
        # Lists travel as objects. For an array that is its shape, and its rows go next.
        sent = {name: _describe(leaf) for name, leaf in leaves.items()}
        answers = all_gather_object((get_topology().data_rank, failure and str(failure), sent))
        if failure is None:
            leaves = _join(leaves, answers, part, pad_value)
    if failure is not None:
        raise failure
    return flat.rebuild([leaves[name] for name in names])


class _Shape(NamedTuple):
    shape: tuple[int, ...]


def total_count(count: int) -> int:
    """The sum of the parts' counts. All ranks call."""
    with named("Loader", _COUNT_ADVICE):
        data_ranks, counts = gather_values(np.array([[get_topology().data_rank, count]])).T.tolist()
    return sum(counts[rank] for rank in one_per_part(data_ranks))


def _is_numeric(leaf: Any) -> bool:
    framework = framework_of(leaf)
    return framework is not None and framework.tensors.dtype_of(leaf) is not None


def _describe(leaf: Any) -> Any:
    if _is_numeric(leaf):
        return _Shape(tuple(leaf.shape))
    return np.asarray(leaf) if framework_of(leaf) else leaf


def _real_rows(name: str, leaf: Any, part: OwnRows) -> Any:
    if leaf is None:
        return None
    length = batch_rows.length(leaf)
    if length is None:
        raise InvalidValueError(
            f"gather takes arrays and lists with a row for each sample, but {name} has no rows. "
            "For a batch's mean, use Mean."
        )
    framework = framework_of(leaf)
    if framework and part.is_shared and framework.tensors.is_traced(leaf):
        raise UnsupportedError(
            "Loader.gather cannot be traced, or differentiated by tracing. Call it outside; or, "
            "in JAX, compute over global_batch(batch), which holds the rows of all ranks."
        )
    arrays = framework and framework.parallel.global_arrays
    topology = get_topology()
    if arrays and part.is_shared and length == part.rows * topology.data_size != part.rows:
        values = arrays.local_values(leaf).values  # It spans the ranks.
        first = topology.data_rank * part.rows if len(values) == length else 0
        return to_device(values[first : first + part.real])
    if arrays and get_world().size > 1 and topology.data_size == 1:
        leaf = to_device(arrays.local_values(leaf).values)
    if part.real in (length, part.rows) and part.real:
        return leaf
    if part.real and length != part.rows:
        raise InvalidValueError(
            f"gather cannot tell which rows of {name} are padding: it has {length}, and this "
            f"rank's part of the batch has {part.rows}."
        )
    return batch_rows.take(leaf, np.arange(part.real))


def _join(
    leaves: dict[str, Any], answers: list[Any], part: OwnRows, pad_value: float | None
) -> dict[str, Any]:
    data_ranks, failures, described = zip(*answers, strict=True)
    for rank, (failure, theirs) in enumerate(zip(failures, described, strict=True)):
        if failure:
            raise DistributedError(f"gather failed on rank {rank}: {failure}")
        if theirs.keys() != described[0].keys():
            raise DistributedError(
                f"gather needs the same tree on every rank, but rank 0 has {list(described[0])} "
                f"and rank {rank} has {list(theirs)}."
            )
    holders = sorted(one_per_part(data_ranks))
    is_holder = get_world().rank in holders
    joined, arrays, lengths = dict(leaves), {}, {}
    for name, leaf in leaves.items():
        parts = [described[rank][name] for rank in holders]
        if _is_numeric(leaf):
            lengths[name] = [shape[0] for (shape,) in parts]
            # A filler's other axes need not be those of the real rows.
            shape = next((shape for (shape,) in parts if shape[0]), parts[0].shape)
            arrays[name] = leaf if is_holder and leaf.shape[0] else _no_rows(leaf, shape)
        elif leaf is not None:
            lengths[name] = list(map(len, parts))
            if framework_of(leaf):
                joined[name] = np.concatenate(parts)
            else:
                joined[name] = type(leaf)(item for items in parts for item in items)
    joined |= gather_values(arrays, pad_value) if arrays else {}
    place = [data_ranks[rank] for rank in holders].index(get_topology().data_rank)
    starts = {name: sum(counts[:place]) for name, counts in lengths.items()}
    copies = len(data_ranks) // len(holders)  # Ranks that share a batch each have its loss.

    def add_up(grads: list[Any]) -> list[Any]:
        return [g if g is None or copies == 1 else g / copies for g in all_reduce(grads)]

    joined = with_gradients(floating_only(leaves), joined, lambda: starts, add_up)
    if part.interleaved:
        for name, counts in lengths.items():
            places = np.concatenate([np.arange(count) for count in counts])
            joined[name] = batch_rows.take(joined[name], np.argsort(places, kind="stable"))
    return joined


def _no_rows(like: Any, shape: tuple[int, ...]) -> Any:
    framework = framework_of(like)
    assert framework is not None
    tensors = framework.tensors
    device = row_of(like).native(tensors.device_of(like)[1])
    return tensors.from_host(np.empty((0, *shape[1:]), tensors.dtype_of(like)), device)
