"""Checks of placement: where tensors land, and that their bits arrive."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple
from unittest import SkipTest

import numpy as np

import polyaccel as pa
from polyaccel.devices import selection
from polyaccel.errors import ConversionError, UnsupportedError
from polyaccel.testing.results import Area
from polyaccel.testing.subject import (
    DTYPES,
    Subject,
    expect,
    expect_close,
    expect_error,
    expect_same,
    or_skip,
)

AREA = Area("placement")
_VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


class _Pair(NamedTuple):
    tensor: Any
    label: str


@AREA.check()
def arrays_land_on_the_device(on: Subject) -> None:
    tensor = pa.to_device(_VALUES)
    on.expect_on("a placed array", tensor)
    on.expect_on("the sum of two placed arrays", tensor + tensor)
    expect_same("the sum of two placed arrays", tensor + tensor, 2 * _VALUES)


def _there_and_back(on: Subject, name: str) -> None:
    other = selection.locate(on.backend.impl, name)
    if other.kind == on.backend.kind and other.device == on.backend.device:
        raise SkipTest("a process drives one device")
    there = pa.to_device(pa.to_device(_VALUES), name)
    on.expect_on(f"a tensor moved to {name}", there, other)
    expect_same(f"a tensor moved to {name}", there, _VALUES)
    back = pa.to_device(there)
    on.expect_on(f"a tensor moved from {name}", back)
    expect_same(f"a tensor moved from {name}", back, _VALUES)


@AREA.check()
def tensors_move_to_and_from_the_host(on: Subject) -> None:
    if on.backend.row.is_host:
        raise SkipTest("the device is the host")
    _there_and_back(on, on.host())


@AREA.check()
def tensors_move_between_devices(on: Subject) -> None:
    if pa.device_count() < 2:
        raise SkipTest("it needs two devices")
    _there_and_back(on, f"{on.backend.kind}:{(on.backend.index + 1) % pa.device_count()}")


@AREA.check()
def models_move_in_place(on: Subject) -> None:
    host = selection.locate(on.backend.impl, on.host())
    model = or_skip(on.probes.model(_VALUES, host.device), "model objects")
    expect(pa.to_device(model.module) is model.module, "to_device returned another model")
    on.expect_on("a moved model's weight", model.weight)
    expect_close("a moved model's output", model.module(on.put([[1, 2]])), [[6, 9, 12]])


@AREA.check()
def trees_keep_their_containers(on: Subject) -> None:
    placed = pa.to_device(OrderedDict(pair=_Pair(_VALUES, "a"), rest=[_VALUES, None, 3]))
    expect(
        type(placed) is OrderedDict and type(placed["pair"]) is _Pair, "a container changed type"
    )
    expect(placed["rest"][1:] == [None, 3] and placed["pair"].label == "a", "a plain value changed")
    expect(placed["pair"].tensor is placed["rest"][0], "one array met twice gave two tensors")
    on.expect_on("a leaf", placed["pair"].tensor)


@AREA.check()
def copies_are_made_when_promised(on: Subject) -> None:
    source = _VALUES.copy()
    tensor = pa.to_device(source, copy=True)
    source += 1
    expect_same("a tensor whose source array was overwritten", tensor, _VALUES)
    pa.to_numpy(tensor).fill(-1)
    expect_same("a tensor whose to_numpy result was overwritten", tensor, _VALUES)
    expect(pa.to_device(tensor) is tensor, "a tensor that was in place was not returned as it is")
    twin = pa.to_device(tensor, copy=True)
    expect(twin is not tensor, "copy=True returned its input")
    expect_same("a copy", twin, _VALUES)


@AREA.check()
def any_layout_arrives(on: Subject) -> None:
    misaligned = np.zeros(_VALUES.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(2, 3)
    misaligned[:] = _VALUES
    layouts = {
        "transposed": _VALUES.T,
        "reversed": _VALUES[::-1, ::-1],
        "strided": _VALUES[:, ::2],
        "broadcast, read-only": np.broadcast_to(_VALUES, (2, 2, 3)),
        "misaligned": misaligned,
        "big-endian": _VALUES.astype(">f4"),
        "0-dimensional": np.array(7, np.float32),
        "empty": np.zeros((0, 3), np.float32),
    }
    for name, array in layouts.items():
        expect_close(f"a {name} array", pa.to_device(array), array, 0)
    expect_same("a strided view of a tensor", pa.to_device(_VALUES)[:, 1], _VALUES[:, 1])


@AREA.check("fp16")
def dtype_casts_floats_alone(on: Subject) -> None:
    counts = np.array([1, 70001], np.int32)
    for source in ((_VALUES, counts), pa.to_device((_VALUES, counts))):
        floats, integers = pa.to_device(source, dtype="float16")
        expect_same("a cast float", floats, _VALUES.astype(np.float16))
        expect_same("an integer beside a cast", integers, counts)


@AREA.check()
def nothing_narrows_silently(on: Subject) -> None:
    wide = np.array([2**40 + 5])
    if on.backend.impl.tensors.storable(wide.dtype) == wide.dtype:
        expect_same("a 64-bit integer, doubled", on.put(wide, "int64") * 2, wide * 2)
    else:
        with expect_error(ConversionError, "an integer that does not fit"):
            pa.to_device(wide)
    if not on.backend.supports("float64"):
        expect_same("a float64 array", pa.to_device(_VALUES.astype(np.float64)), _VALUES)
        with expect_error(UnsupportedError, "asking for float64 on a row that lacks it"):
            pa.to_device(_VALUES, dtype="float64")


@AREA.check()
def run_on_host_goes_there_and_back(on: Subject) -> None:
    host = selection.locate(on.backend.impl, f"{on.host()}:0")

    @pa.run_on_host
    def double(x: Any) -> Any:
        on.expect_on("an argument inside run_on_host", x, host)
        return x + x

    result = double(pa.to_device(_VALUES))
    on.expect_on("the result of run_on_host", result)
    expect_same("the result of run_on_host", result, 2 * _VALUES)


def _round_trip(on: Subject, dtype: str) -> None:
    values = on.extremes(dtype)
    tensor = on.put(values, dtype)
    on.expect_on(f"a {dtype} tensor", tensor)
    expect_same(f"a {dtype} tensor", tensor, values)


for _dtype, _needs in DTYPES.items():
    AREA.add(f"round_trip_{_dtype}", _round_trip, _dtype, *_needs)
