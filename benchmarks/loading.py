"""An epoch of `Loader`, beside torch's `DataLoader` and the one that accelerate prepares."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import polyaccel
from benchmarks.harness import OURS, Case, Contender, Settings, Target

PEERS = ("DataLoader", "accelerate")


class Samples(Dataset):
    def __init__(self, size: int, shape: tuple[int, ...]) -> None:
        self.size, self.values = size, torch.rand(64, *shape)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.values[index % 64] * 2, index


class Stream(IterableDataset):
    def __init__(self, size: int, shape: tuple[int, ...]) -> None:
        self.samples = Samples(size, shape)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.samples.__getitem__, range(first, self.samples.size, step))


def _epoch_case(
    name: str, dataset, size: int, workers: int, device: torch.device, persistent: bool = True
) -> Case:
    def make() -> DataLoader:
        options = {"num_workers": workers, "persistent_workers": persistent and workers > 0}
        return DataLoader(dataset, 32, shuffle=not isinstance(dataset, Stream), **options)

    def contender(batches, place=lambda tensor: tensor) -> Contender:
        def epoch() -> torch.Tensor:
            return sum(place(indices).sum() + place(x).sum() * 0 for x, indices in batches)

        return Contender(epoch, lambda total: abs(total.item() / sum(range(size)) - 1) < 1e-4)

    accelerator = Accelerator(cpu=device.type == "cpu")
    return Case(
        f"`Loader` epoch, {size:,} {name}, {workers} workers"
        + ("" if persistent else " started anew"),
        {
            OURS: contender(polyaccel.Loader(make())),
            "DataLoader": contender(make(), lambda tensor: tensor.to(device)),
            "accelerate": contender(accelerator.prepare(make())),
        },
        [Target(PEERS, 1, "behind neither") if workers else Target(PEERS, 1.1, "1.1x")],
        rounds=11,
        wait=polyaccel.synchronize,
    )


def _overlap_case(device: torch.device, settings: Settings) -> Case:
    """An epoch whose compute outlasts its copies, which the defaults should then hide."""
    rows, steps = (256 if settings.quick else 4096), 16
    data = torch.rand(rows * steps, 4096)
    resident, weight = data.to(device).split(rows), torch.eye(4096, device=device)
    expected = data.sum(dtype=torch.float64).item()

    def contender(batches) -> Contender:
        def epoch() -> torch.Tensor:
            total = torch.zeros((), device=device, dtype=torch.float64)
            for batch in batches:
                for _ in range(8):
                    batch = batch @ weight
                total += batch.sum()
            return total

        return Contender(epoch, lambda total: abs(total.item() / expected - 1) < 1e-3)

    return Case(
        "`Loader` epoch, large batches",
        {
            OURS: contender(polyaccel.Loader(data, rows)),
            "no copies": contender(resident),
            "prefetch=0": contender(polyaccel.Loader(data, rows, prefetch=0)),
        },
        [Target(["no copies"], 1 / 1.03, "within 3% of compute alone")],
        rounds=7,
        wait=polyaccel.synchronize,
    )


def cases(settings: Settings) -> Iterator[Case]:
    backend = polyaccel.set_backend("torch", settings.device)
    shrink = 8 if settings.quick else 1
    for name, kind, size, shape in (
        ("small samples", Samples, 8192 // shrink, (64,)),
        ("images", Samples, 512 // shrink, (3, 224, 224)),
        ("streamed samples", Stream, 8192 // shrink, (64,)),
    ):
        for workers in (0, 2):
            yield _epoch_case(name, kind(size, shape), size, workers, backend.device)
    size = 8192 // shrink
    yield _epoch_case("small samples", Samples(size, (64,)), size, 2, backend.device, False)
    if not backend.row.is_host and backend.supports("streams"):
        yield _overlap_case(backend.device, settings)
