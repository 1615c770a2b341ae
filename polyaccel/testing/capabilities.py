"""Checks of what a row claims and reports.

"autocast", "collectives", "sharding" and "sparse" are checked in the areas that use them.
"""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

import polyaccel as pa
from polyaccel.testing.results import Area
from polyaccel.testing.subject import Subject, expect, expect_close, expect_same, or_skip

AREA = Area("device")
_ROWS = np.arange(20, dtype=np.float32).reshape(10, 2)


@AREA.check()
def memory_is_reported_sensibly(on: Subject) -> None:
    before = pa.memory_stats()
    megabyte = on.put(np.ones(2**18))
    pa.synchronize()
    stats = pa.memory_stats()
    for name, size in asdict(stats).items():
        expect(size is None or (type(size) is int and size >= 0), f"{name} memory is {size!r}")
    expect(stats.total != 0, "the total memory is 0: what is unknown must be None")
    for less, more in (("free", "total"), ("allocated", "total"), ("allocated", "peak")):
        low, high = getattr(stats, less), getattr(stats, more)
        # A host reads the two at different moments.
        if None not in (low, high) and not (on.backend.row.is_host and more == "peak"):
            expect(low <= high, f"{less} memory ({low}) is above {more} ({high})")
    if not on.backend.row.is_host and stats.allocated is not None:
        expect(stats.allocated >= 2**20, f"with 1 MiB held, allocated is {stats.allocated}")
    expect(pa.device_info().total_memory == before.total, "device_info has another total")
    pa.empty_cache()
    expect_close("a tensor after empty_cache", megabyte, np.ones(2**18))


@AREA.check()
def the_device_describes_itself(on: Subject) -> None:
    name = pa.device_info().name
    expect(name is None or (isinstance(name, str) and name), f"the device's name is {name!r}")
    expect(pa.device_count() > on.backend.index, f"device_count() is {pa.device_count()}")
    with pa.use_backend(on.backend.framework, pa.get_device()) as again:
        expect(again.kind == on.backend.kind, f"get_device() names {again}")


@AREA.check()
def work_can_be_timed(on: Subject) -> None:
    square = on.put(np.ones((64, 64)))
    with pa.timer() as timing:
        product = square @ square
    expect(timing.seconds > 0, f"timer() measured {timing.seconds} seconds")
    expect_close("the timed product", product, np.full((64, 64), 64))


def _multiplies(on: Subject, case: tuple[str, complex]) -> None:
    dtype, value = case
    product = on.put([[value, 0]], dtype) @ on.put([[2], [3]], dtype)
    on.expect_on(f"a {dtype} product", product)
    expect_close(f"a {dtype} product", product, [[2 * value]], 0)


# Each value is exact in its dtype, and lost in the one that a device might use in its place.
AREA.add("claims_bf16", _multiplies, ("bfloat16", 2.0**100), "bf16")
AREA.add("claims_fp16", _multiplies, ("float16", 1 + 2.0**-10), "fp16")
AREA.add("claims_float64", _multiplies, ("float64", 1 + 2.0**-40), "float64")
AREA.add("claims_complex", _multiplies, ("complex64", 1 + 2j), "complex")


@AREA.check("fp8")
def claims_fp8(on: Subject) -> None:
    left = np.arange(512.0).reshape(16, 32) % 7 - 3  # Each value is exact in fp8.
    right = np.arange(512.0).reshape(16, 32) % 5
    product = or_skip(on.probes.fp8_product(on.put(left), on.put(right)), "fp8 products")
    on.expect_on("an fp8 product", product)
    expect_close("an fp8 product", product, left @ right.T, 0)


@AREA.check("int64")
def claims_int64(on: Subject) -> None:
    large = np.array([2**40 + 1])
    tensor = on.put(large, "int64")
    expect_same("an int64 sum", tensor + tensor, 2 * large)


@AREA.check("compile")
def claims_compile(on: Subject) -> None:
    doubled = on.compile(lambda x: x + x)(on.put(_ROWS))
    on.expect_on("a compiled function's result", doubled)
    expect_same("a compiled function's result", doubled, 2 * _ROWS)


@AREA.check("dynamic_shapes")
def claims_dynamic_shapes(on: Subject) -> None:
    tensor = on.put(_ROWS)
    for least in (3.0, 16.0):
        chosen = tensor[tensor > least]
        on.expect_on("the values chosen by a mask", chosen)
        expect_same("the values chosen by a mask", chosen, _ROWS[least < _ROWS])


def _expect_batches(on: Subject, prefetch: int) -> None:
    for data in (_ROWS, on.put(_ROWS)):
        batches = list(pa.Loader(data, 4, prefetch=prefetch))
        expect(len(batches) == 3, f"10 rows gave {len(batches)} batches of 4")
        for start, batch in zip((0, 4, 8), batches, strict=True):
            on.expect_on("a batch", batch)
            expect_same("a batch", batch, _ROWS[start : start + 4])


@AREA.check()
def a_loader_feeds_it(on: Subject) -> None:
    _expect_batches(on, prefetch=0)


@AREA.check("parallel_input")
def claims_parallel_input(on: Subject) -> None:
    _expect_batches(on, prefetch=2)


@AREA.check("pinned_memory")
def claims_pinned_memory(on: Subject) -> None:
    pinned = or_skip(on.probes.pinned(_ROWS), "pinned tensors")
    placed = pa.to_device(pinned, non_blocking=True)
    on.expect_on("a copy from pinned memory", placed)
    expect_same("a copy from pinned memory", placed, _ROWS)


@AREA.check("streams")
def claims_streams(on: Subject) -> None:
    tensor = on.put(_ROWS)
    total = or_skip(on.probes.on_side_stream(on.backend.row, lambda: tensor + tensor), "streams")
    expect_same("a sum made on a side stream", total, 2 * _ROWS)
    _expect_batches(on, prefetch=2)
