"""Rank 0 of a large job: its real roll call and watchdog, against simulated ranks.

One other process holds the connections of all the other ranks, eight to a host, and answers as they
do. No engine starts. Rank 0's time is its CPU time, which leaves the simulation out.
"""

from __future__ import annotations

import multiprocessing
import selectors
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil

from benchmarks.harness import OURS, Result, Settings, Target
from polyaccel.job.batch_check import Batch
from polyaccel.job.joining import plan_engine
from polyaccel.job.monitor.peers import Peer
from polyaccel.job.monitor.rollcall import GREETING, call_roll
from polyaccel.job.monitor.watchdog import Watchdog
from polyaccel.launchers.network import LOOPBACK, allow_open_files, free_port
from polyaccel.plugin.launchers import Launch

_BATCH = Batch({"seed": 0}, [1.0] * 8)
_SPAWN = multiprocessing.get_context("spawn")


def _choice(rank: int) -> list[object]:
    return ["torch (nccl)", f"10.0.{rank // 2048}.{rank // 8 % 256}", 40000, f"gpu {rank}"]


def _simulate(size: int, port: int, ready) -> None:
    allow_open_files(size)
    ready.set()
    selector, rank = selectors.DefaultSelector(), 1
    while rank < size:
        try:
            peer = Peer(socket.create_connection((LOOPBACK, port)))
        except ConnectionRefusedError:
            time.sleep(0.005)
            continue
        peer.send(GREETING, "", rank, size, f"host {rank // 8}", "", LOOPBACK)
        selector.register(peer.socket, selectors.EVENT_READ, (rank, peer))
        rank += 1
    while selector.get_map():
        for key, _ in selector.select():
            rank, peer = key.data
            if (messages := peer.receive()) is None:
                selector.unregister(key.fileobj)
            for message in messages or ():
                match message:
                    case ["welcome", *_]:
                        peer.send("value", _choice(rank))
                    case ["result", dict()]:
                        peer.send("value", None)
                    case ["batch", batch]:
                        peer.send("batch", batch)
                    case ["left", 0, steps]:
                        peer.send("leaving", steps)


def run_main_rank(size: int) -> dict[str, float]:
    """Join, compare one batch and leave. Returns what that cost rank 0."""
    port, ready, process = free_port(), _SPAWN.Event(), psutil.Process()
    others = _SPAWN.Process(target=_simulate, args=(size, port, ready), daemon=True)
    others.start()
    try:
        assert ready.wait(120)
        memory, files = process.memory_info().rss, process.num_fds()
        start, cpu = time.perf_counter(), time.process_time()
        peers, _ = call_roll(Launch("torchrun", 0, size, 0, size, port=port), "joining", 120, None)
        watchdog = Watchdog(0, size, 120, peers)
        plan = watchdog.exchange("joining", _choice(0), partial(plan_engine, needs_all=False))
        assert not plan["error"] and watchdog.exchange("joining", None, len) == size
        seconds = time.perf_counter() - start
        watchdog.announce(_BATCH)
        watchdog.leave(together=True)
        costs = {
            "seconds": seconds,
            "cpu": time.process_time() - cpu,
            "memory": process.memory_info().rss - memory,
            "files": process.num_fds() - files,
        }
        watchdog.close()
        return costs
    finally:
        others.kill()
        others.join()


def _in_fresh_process(size: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, _SPAWN) as fresh:
        return fresh.submit(run_main_rank, size).result()


def cases(settings: Settings) -> Iterator[Result]:
    sizes, rounds = ((16, 64), 1) if settings.quick else ((1024, 4096), 3)
    small, large = ([_in_fresh_process(size) for _ in range(rounds)] for size in sizes)
    for size, runs in zip(sizes, (small, large), strict=True):
        assert all(run["files"] <= size + 8 for run in runs), "one connection for each rank"
        samples = {OURS: [run["seconds"] for run in runs], "the limit": [10.0]}
        target = Target(["the limit"], 1, "under 10 s")
        yield Result(f"joining, {size:,} simulated ranks", samples, [target])
    linear = f"4 x that of {sizes[0]:,} ranks"
    for key, label, unit in (("cpu", "CPU time", "s"), ("memory", "added memory", "bytes")):
        samples = {OURS: [run[key] for run in large], linear: [4 * run[key] for run in small]}
        target = Target([linear], 1 / 1.25, "linear, within 25%")
        yield Result(f"rank 0's {label}, {sizes[1]:,} simulated ranks", samples, [target], unit)
