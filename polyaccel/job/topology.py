"""Which part of the data this process reads."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from polyaccel.job.layout import CHOICE
from polyaccel.job.state import JOB
from polyaccel.job.world import World


class Topology(NamedTuple):
    """How the ranks divide the data. Batches, metrics, loss weights and seeds go by it.

    Attributes:
        data_rank: Which part of each batch this process reads.
        data_size: The number of parts.
        pieces: Over how many of its devices this process spreads its part. A padded part has a
            multiple of this many rows. It is 1 until there is a mesh.
    """

    data_rank: int
    data_size: int
    pieces: int = 1


def _tensor_degree(ranks: int) -> tuple[int, int]:
    """The layout's tensor degree, and the number of devices that each rank drives."""
    request = CHOICE.request()
    framework, row = JOB.device or (None, None)
    devices = framework.layouts.devices_per_rank(row) if framework and row else 1
    return request.fit(ranks, devices).tensor, devices


def laid_out(world: World) -> World:
    """`world`, with the data rank that the layout gives it."""
    if world.size == 1 or not CHOICE.request().may_split_layers:
        return world
    tensor, devices = _tensor_degree(world.size)
    return replace(world, ranks_per_batch=max(1, tensor // devices))


def find_topology(world: World) -> Topology:
    """How the ranks of `world` divide the data, under the layout or the user's own mesh."""
    framework, row = JOB.device or (None, None)
    if framework and (own := framework.layouts.batch_mesh()):
        return Topology(*own.split)
    world, pieces = laid_out(world), 1
    if row and row is CHOICE.mesh_row:
        tensor, devices = _tensor_degree(world.size)
        pieces = max(1, devices // tensor)
    if world.size > 1:
        CHOICE.data_size_used = world.data_size
    return Topology(world.data_rank, world.data_size, pieces)
