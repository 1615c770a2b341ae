"""Saving and loading beside the peers, and how the cost grows. Files go under TMPDIR.

Every save is synced and starts from an empty folder. Loads read from the page cache, unless cold.
"""

from __future__ import annotations

import ctypes
import gc
import math
import os
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from xxhash import xxh3_64_digest

import polyaccel
from benchmarks.clipping import Shapes, gpt2_shapes
from benchmarks.harness import OURS, Case, Contender, Result, Settings, Target
from polyaccel.checkpoint.format.datafile import BLOCK
from polyaccel.checkpoint.storage.base import call_borrowing
from polyaccel.checkpoint.storage.local import LocalFile
from polyaccel.checkpoint.threads import for_each

LIMIT = "write+fsync"
COPY = "memory copy"
PINNED = "polyaccel, pinned buffers"
BOUND = "largest tensor + 64 MB + 1 kB each"


def model_of(shapes: Shapes, make: Callable[[Any], torch.Tensor]) -> torch.nn.Module:
    # Small groups, because torch's own `load_state_dict` is quadratic in a module's children.
    groups = (shapes[i : i + 100] for i in range(0, len(shapes), 100))
    model = torch.nn.ModuleList(torch.nn.ParameterList(map(make, group)) for group in groups)
    return model.requires_grad_(False)


def sums(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [int(tensor.view(torch.int32).sum()) for tensor in tensors]


class Job:
    """A model, and each contender's way to save it and to load into it."""

    def __init__(self, root: Path, shapes: Shapes) -> None:
        self.root = root
        device = polyaccel.get_device()
        self.shapes = shapes
        self.model = model_of(shapes, partial(torch.rand, device=device))
        self.state = self.model.state_dict()
        self.sums = sums(self.state.values())
        self.nbytes = sum(tensor.nbytes for tensor in self.state.values())
        self._checkpointer = None

    @property
    def label(self) -> str:
        size = f"{self.nbytes / 1e9:.1f} GB" if self.nbytes > 1e9 else f"{self.nbytes / 1e6:.3g} MB"
        return f"{size}, {len(self.state):,} tensors"

    def wipe(self) -> None:
        for tensor in self.state.values():
            tensor.zero_()

    def is_intact(self, _result: object = None) -> bool:
        return sums(self.state.values()) == self.sums

    @property
    def orbax(self):
        if self._checkpointer is None:
            import orbax.checkpoint

            self._checkpointer = orbax.checkpoint.StandardCheckpointer()
        return self._checkpointer

    def _arrays(self):
        return {name: tensor.cpu().numpy() for name, tensor in self.state.items()}

    def save(self, how: str) -> None:
        path = self.root / how
        if how == OURS:
            polyaccel.save_checkpoint(path, self.model)
        elif how == PINNED:
            with mock.patch.dict(os.environ, POLYACCEL_PINNED_CHECKPOINTS="1"):
                polyaccel.save_checkpoint(path, self.model)
        elif how == "torch dcp":
            dcp.save(self.model.state_dict(), checkpoint_id=path)
        elif how == "Orbax":
            self.orbax.save(path, self._arrays())
            self.orbax.wait_until_finished()
        elif how == "safetensors":
            safetensors.torch.save_file(self.state, path)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        else:
            with path.open("wb") as file:
                if how == LIMIT:
                    file.writelines(tensor.cpu().numpy().data for tensor in self.state.values())
                else:
                    torch.save(self.model.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())

    def load(self, how: str) -> None:
        path = self.root / how
        if how == OURS:
            polyaccel.load_checkpoint(path, into=self.model)
        elif how == PINNED:
            with mock.patch.dict(os.environ, POLYACCEL_PINNED_CHECKPOINTS="1"):
                polyaccel.load_checkpoint(path, into=self.model)
        elif how == "torch dcp":
            dcp.load(self.state, checkpoint_id=path)
        elif how == "Orbax":
            arrays = self.orbax.restore(path)
            self.model.load_state_dict({name: torch.as_tensor(a) for name, a in arrays.items()})
        elif how == "safetensors":
            self.model.load_state_dict(safetensors.torch.load_file(path))
        elif how == LIMIT:
            with path.open("rb") as file:
                for tensor in self.state.values():
                    host = tensor.cpu()
                    file.readinto(host.numpy().data)
                    tensor.copy_(host)
        else:
            saved = torch.load(self.root / "torch.save", mmap=how == "torch.load mmap")
            self.model.load_state_dict(saved)

    def reloads(self, how: str) -> bool:
        self.wipe()
        self.load(how)
        return self.is_intact()

    def evict(self) -> None:
        """Wipe the model, and drop the files from the page cache."""
        self.wipe()
        gc.collect()  # A page that is still mapped would stay.
        for path in filter(Path.is_file, self.root.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def clear(self) -> None:
        """So that no contender is timed while the disk works off another's files."""
        shutil.rmtree(self.root, ignore_errors=True)
        self.root.mkdir()
        os.sync()


def saving(job: Job, peers: list[str], rounds: int, targets: bool = False) -> Case:
    contenders = {
        how: Contender(lambda how=how: job.save(how), lambda _, h=how: job.reloads(h), job.clear)
        for how in (OURS, LIMIT, *peers)
    }
    goals = [
        Target([LIMIT], 1 / 1.15, "within 15% of the limit"),
        Target(peers, 1, "ahead of each"),
    ]
    name = f"save, {job.label}"
    return Case(name, contenders, goals if targets else (), rounds, wait=polyaccel.synchronize)


def loading(job: Job, peers: list[str], rounds: int, targets: bool = False) -> Case:
    job.clear()
    for how in {OURS, *("torch.save" if peer.startswith("torch.load") else peer for peer in peers)}:
        job.save(how)
    os.sync()
    contenders = {
        how: Contender(lambda how=how: job.load(how), job.is_intact, job.wipe)
        for how in (OURS, *peers)
    }
    goals = [Target(["torch.load"], 3, "3x torch.load"), Target(peers, 1, "behind none")]
    name = f"load, {job.label}"
    return Case(name, contenders, goals if targets else (), rounds, wait=polyaccel.synchronize)


def on_the_device(job: Job, rounds: int) -> Iterator[Case]:
    """A large model's save and verified load, with and without the pinned buffers."""
    savers = ["torch.save", "safetensors", "torch dcp"]
    loaders = ["torch.load", "torch.load mmap", "safetensors", "torch dcp"]
    for make, peers in ((saving, savers), (loading, loaders)):
        case = make(job, [PINNED, *peers], rounds)
        yield replace(case, targets=[Target(peers, 1, "ahead of each")])


def cold_loading(job: Job, peers: list[str], rounds: int) -> Case:
    """As a new job finds the files that `loading` left."""
    contenders = {
        how: Contender(lambda how=how: job.load(how), job.is_intact, job.evict)
        for how in (OURS, *peers)
    }
    return Case(f"cold load, {job.label}", contenders, (), rounds, wait=polyaccel.synchronize)


def load_profile(job: Job, rounds: int) -> Case:
    """A load beside its two passes alone, over the same file and with no checks."""
    (path,) = (job.root / OURS).glob("*.safetensors")
    tensors = list(job.state.values())
    sources = [tensor.cpu().clone() for tensor in tensors]

    def checksum() -> int:
        blob = LocalFile(path)
        starts = range(0, blob.size, BLOCK)
        for_each(partial(call_borrowing, lambda at: xxh3_64_digest(blob.view(at, BLOCK))), starts)
        return blob.size

    def copy() -> None:
        for tensor, source in zip(tensors, sources, strict=True):
            tensor.copy_(source)

    contenders = {
        "checksum alone": Contender(checksum, lambda size: size > job.nbytes),
        COPY: Contender(copy, job.is_intact, job.wipe),
        OURS: Contender(lambda: job.load(OURS), job.is_intact, job.wipe),
    }
    name = f"a load's two passes, {job.label}"
    return Case(name, contenders, (), rounds, wait=polyaccel.synchronize)


def stall(job: Job, rounds: int, targets: bool = False) -> Case:
    pinned = polyaccel.supports("pinned_memory")
    copies = [torch.zeros(t.shape, pin_memory=pinned) for t in job.state.values()]

    def copy() -> None:
        for target, tensor in zip(copies, job.state.values(), strict=True):
            target.copy_(tensor, non_blocking=pinned)

    def contender(how: str, start: Callable[[], Any], finish: Callable[[Any], object]) -> Contender:
        def check(_: object) -> bool:
            job.clear()
            handle = start()
            job.wipe()  # As training would go on, while the files are written.
            finish(handle)
            return job.reloads(how)

        return Contender(start, check, job.clear, finish)

    def by_dcp(**options: object) -> Contender:
        def start() -> Any:
            path = job.root / "torch dcp"
            return dcp.async_save(job.model.state_dict(), checkpoint_id=path, **options)

        return contender("torch dcp", start, lambda future: future.result())

    peer, tuned = "dcp async_save", "the same, reusing buffers"
    kept = StagingOptions(
        use_pinned_memory=pinned,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=pinned,
    )
    contenders = {
        OURS: contender(
            OURS,
            lambda: polyaccel.save_checkpoint(job.root / OURS, job.model, blocking=False),
            lambda handle: handle.wait(),
        ),
        COPY: Contender(
            copy, lambda _: all(map(torch.equal, copies, (t.cpu() for t in job.state.values())))
        ),
        peer: by_dcp(),
        tuned: by_dcp(async_stager=DefaultStager(kept)),
    }
    goals = [
        Target([COPY], 1 / 1.5, "within 1.5x of the limit"),
        Target([peer], 2, "2x the peer"),
        Target([tuned], 2, "2x the peer that reuses"),
    ]
    name = f"async stall, {job.label}"
    return Case(name, contenders, goals if targets else (), rounds, wait=polyaccel.synchronize)


def _anonymous_bytes() -> int:
    _, resident, mapped, *_ = Path("/proc/self/statm").read_text().split()
    return (int(resident) - int(mapped)) * os.sysconf("SC_PAGE_SIZE")


def peak_extra_bytes(work: Callable[[], object]) -> int:
    """How far the process's own memory rises, mapped files aside. Sampled every millisecond."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that malloc kept would hide the growth.
    samples, done = [_anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(_anonymous_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(*samples, _anonymous_bytes()) - samples[0]


def memory(job: Job, peers: bool = True) -> Iterator[Result]:
    if sys.platform != "linux":
        return
    bound = max(tensor.nbytes for tensor in job.state.values()) + 64e6 + 1e3 * len(job.state)
    goal = [Target([BOUND], 1, "under the bound")]
    job.clear()
    for verb, work, peer in (("save", job.save, "torch.save"), ("load", job.load, "torch.load")):
        samples = {BOUND: [bound]}
        for how in (OURS, peer) if peers else (OURS,):
            if verb == "load":
                job.wipe()
            samples[how] = [peak_extra_bytes(lambda how=how, work=work: work(how))]
            assert job.is_intact()
        yield Result(f"peak memory of a {verb}, {job.label}", samples, goal, unit="bytes")


def cases(settings: Settings) -> Iterator[Case | Result]:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Orbax gets host arrays, and JAX would claim the GPU.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    polyaccel.set_backend("torch", settings.device)
    shrink = 100 if settings.quick else 1
    loaders = ["torch.load", "torch.load mmap", "safetensors"]

    def even(nbytes: float, count: int) -> list[tuple[int, ...]]:
        return [(math.ceil(nbytes / shrink / 4 / count),)] * count

    with tempfile.TemporaryDirectory(prefix="polyaccel-bench-") as folder:
        root = Path(folder) / "files"
        job = Job(root, gpt2_shapes(96, 6282) if settings.quick else gpt2_shapes(768, 50257))
        yield saving(job, ["torch.save", "torch dcp", "Orbax"], 5, targets=True)
        yield stall(job, 5, targets=True)
        yield loading(job, [*loaders, "Orbax"], 11, targets=True)
        yield load_profile(job, 11)
        if hasattr(os, "posix_fadvise"):
            yield cold_loading(job, [*loaders, "Orbax"], 5)
        yield from memory(job)

        # A tenth of that size, and ten times as much.
        job = Job(root, even(50e6, 148))
        yield saving(job, ["torch.save"], 5)
        yield stall(job, 5)
        yield loading(job, loaders, 5)
        job = Job(root, even(5e9, 148))
        if settings.device == "cpu":
            level = [Target([LIMIT], 1, "level with a plain write")]
            yield replace(saving(job, [], 4), targets=level, warms_up=False)
            yield loading(job, ["safetensors"], 5)
        else:
            yield from on_the_device(job, 3)

        # Ten times the leaves, and ten times again. Each holds 500 bytes.
        for count in (1000, 10_000, 100_000):
            job = Job(root, [(125,)] * (count // shrink))
            few = count < 100_000
            case = saving(job, ["torch.save"] if few else [], 3 if few else 1)
            yield replace(case, warms_up=few)
            if few:
                yield stall(job, 3)
            yield loading(job, ["safetensors"] if few else [], 3 if few else 1)
        yield from memory(job, peers=False)
