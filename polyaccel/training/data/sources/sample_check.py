"""Notices a dataset whose indices mean other samples on another rank.

Each rank reads the same few samples twice, under one seed. A field that comes out differently the
second time is random, and one that is the same in all samples does not tell them apart. Neither
is compared.
"""

from __future__ import annotations

import copy
from typing import Any

from polyaccel.distributed.collectives import all_gather_object
from polyaccel.errors import DistributedError
from polyaccel.job.batch_check import LOOP_ADVICE, ORDER_ADVICE
from polyaccel.job.calls import named
from polyaccel.training.data import fingerprint
from polyaccel.training.data.generators import GlobalGenerators
from polyaccel.training.data.sources.base import has_state

# By a field's number, its summary in each sample.
Summary = dict[int, tuple[list[Any], ...]]

# A rare augmentation from a generator of the dataset's own may strike one sample twice.
_DIFFERING_SAMPLES = 3


def summarize(dataset: Any, keys: list[Any], *, in_worker: bool = False) -> Summary:
    """The fields of these samples that repeat. The dataset's own state stays as it is."""
    state = copy.deepcopy(dataset.state_dict()) if has_state(dataset) else None
    generators, readings = GlobalGenerators(in_worker=in_worker), []
    read = getattr(dataset, "__getitems__", None)
    with generators.borrowed():
        for _ in range(2):
            generators.seed(0)
            samples = [
                fingerprint.summarize_fields(read([key]) if read else dataset[key]) for key in keys
            ]
            readings.append(list(zip(*filter(None, samples), strict=False)))
    if state is not None:
        dataset.load_state_dict(state)
    pairs = enumerate(zip(*readings, strict=False))
    return {
        field: first
        for field, (first, second) in pairs
        if first == second and any(value != first[0] for value in first)
    }


def compare(own: Summary) -> None:
    """Raise on every rank if the ranks' summaries are of different samples. All ranks call."""
    with named("Loader", LOOP_ADVICE):
        first, *others = all_gather_object(own)
    for rank, theirs in enumerate(others, 1):
        for field in first.keys() & theirs.keys():
            same = list(map(fingerprint.agree, first[field], theirs[field]))
            if same.count(False) >= _DIFFERING_SAMPLES:
                raise DistributedError(
                    f"The Loader's dataset differs between the ranks: {same.count(False)} of "
                    f"{len(same)} indices give other samples on rank {rank} than on rank 0, so "
                    f"some samples would be read twice and others never. {ORDER_ADVICE}"
                )
