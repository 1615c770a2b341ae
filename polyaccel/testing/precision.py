"""Checks of autocast and of loss scaling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import numpy as np

import polyaccel as pa
from polyaccel.errors import UnsupportedError
from polyaccel.plugin import dtype_by_name
from polyaccel.plugin.probes import LEARNING_RATE
from polyaccel.testing.results import Area
from polyaccel.testing.subject import (
    Subject,
    expect,
    expect_close,
    expect_error,
    expect_same,
    variable,
)

AREA = Area("precision")
SCALE = 1024.0


def _expect_product_in(on: Subject, precision: str, where: str) -> None:
    product = on.put([[1, 2]]) @ on.put([[3], [4]])
    on.expect_on(f"a product {where}", product)
    dtype = pa.to_numpy(product).dtype
    expect(dtype == dtype_by_name(precision), f"a product {where} is {dtype}, expected {precision}")
    expect_close(f"a product {where}", product, [[11]])


def _has(on: Subject, precision: str) -> bool:
    return precision == "fp32" or all(map(on.backend.supports, ("autocast", precision)))


def _autocast(on: Subject, precision: str) -> None:
    if not _has(on, precision):
        asking = f"autocast({precision!r}) on a row that lacks it"
        with expect_error(UnsupportedError, asking), pa.autocast(precision):
            pass
        return
    with pa.autocast(precision):
        _expect_product_in(on, precision, f"under autocast({precision!r})")
        with pa.autocast("fp32"):
            _expect_product_in(on, "fp32", "in a nested fp32 region")
    _expect_product_in(on, "fp32", "after the region")
    with variable("POLYACCEL_PRECISION", precision), pa.autocast():
        _expect_product_in(on, precision, f"with POLYACCEL_PRECISION={precision}")


for _precision in ("fp32", "bf16", "fp16"):
    AREA.add(f"autocast_{_precision}_works_or_is_refused", _autocast, _precision)


@AREA.check()
def auto_takes_the_best_precision(on: Subject) -> None:
    best = next(precision for precision in ("bf16", "fp16", "fp32") if _has(on, precision))
    with pa.autocast("auto"):
        _expect_product_in(on, best, "under autocast('auto')")


@AREA.check("fp16")
def scaling_rescues_small_fp16_gradients(on: Subject) -> None:
    on.require_autodiff()
    scaler = pa.LossScaler("fp16", initial_scale=2.0**14)
    small = on.put([[2.0**-13]], "float16")

    def loss(weight: Any) -> Any:
        # The gradient is 2**-26, which is 0 in fp16.
        product = pa.to_device(weight, dtype="float16") * small * small
        return scaler.scale(pa.to_device(product, dtype="float32")[0, 0])

    _, scaled = pa.value_and_grad(loss)(on.put([[1]]))
    grad, norm, finite = scaler.unscale(scaled)
    expect(finite, "finite gradients were reported as an overflow")
    on.expect_on("an unscaled gradient", grad)
    expect_close("an unscaled gradient", grad, [[2.0**-26]])
    expect_close("the norm", norm, 2.0**-26)


def _unscale_clips(on: Subject, precision: str) -> None:
    scaler = pa.LossScaler(precision, initial_scale=SCALE)
    scale = SCALE if precision == "fp16" else 1.0
    expect_close("a scaled loss", scaler.scale(on.put(3)), 3 * scale)
    [grad], norm, _ = scaler.unscale([on.put([3 * scale, 4 * scale])], clip=1.0)
    expect_close("the norm of the unscaled gradients", norm, 5)
    expect_close("an unscaled, clipped gradient", grad, [0.6, 0.8])


AREA.add("unscale_then_clip", _unscale_clips, "fp16", "fp16")
AREA.add("unscale_clips_with_scaling_off", _unscale_clips, "fp32")


def _unscale(scaler: pa.LossScaler, grad: Any) -> tuple[pa.LossScaler, Any]:
    return scaler, scaler.unscale([grad]).finite


def _compile_unscale(on: Subject, scaler: pa.LossScaler) -> Callable[..., Any]:
    framework = on.backend.impl
    if type(framework.precision.cell(0.0).read()) is float:
        raise SkipTest("the framework keeps the scale on the host, outside compiled code")
    if framework.tensors.splitter(type(scaler)) is not None:  # The compiler carries it as a tree.
        return on.compile(_unscale)
    closure = on.compile(lambda grad: scaler.unscale([grad]).finite)
    return lambda same, grad: (same, closure(grad))


def _scale_follows_overflows(on: Subject, compiled: bool) -> None:
    scaler = pa.LossScaler("fp16", initial_scale=SCALE, growth_interval=2)
    step = _compile_unscale(on, scaler) if compiled else _unscale
    for value, factor in [(1, 1), (math.inf, 0.5), (math.nan, 0.25), (1, 0.25), (1, 0.5)]:
        scaler, finite = step(scaler, on.put([1, value]))
        expect(bool(finite) == (value == 1), f"a gradient of {value} gave finite={bool(finite)}")
        expect_close(f"the scale after a gradient of {value}", scaler.loss_scale, SCALE * factor)


AREA.add("the_scale_falls_and_grows", _scale_follows_overflows, False, "fp16")
AREA.add("the_scaler_compiles", _scale_follows_overflows, True, "fp16")


@AREA.check("fp16")
def the_scaler_resumes(on: Subject) -> None:
    scaler, fresh = (pa.LossScaler("fp16", initial_scale=SCALE, growth_interval=2) for _ in "ab")
    for value in (math.inf, 1):
        scaler.unscale([on.put([value])])
    pa.save_checkpoint(on.folder / "scaler", {"scaler": scaler})
    pa.load_checkpoint(on.folder / "scaler", into={"scaler": fresh})
    expect_close("the loaded scale", fresh.loss_scale, SCALE / 2)
    fresh.unscale([on.put([1])])
    expect_close("the scale one good step after loading", fresh.loss_scale, SCALE)


def _step(on: Subject, precision: str) -> None:
    model = on.model_holding_gradients([[1], [1]])
    scaler = pa.LossScaler(precision, initial_scale=SCALE)
    with pa.autocast(precision):
        loss = model.module(on.put([[3, 4]])).float().sum()
    norm, stepped = scaler.step(loss, model.optimizer, clip=1.0)
    expect(stepped, "a step with finite gradients was skipped")
    expect_close("the norm", norm, 5)
    expect_close("the weight", model.weight, 1 - LEARNING_RATE * np.array([[0.6], [0.8]]))


AREA.add("one_call_steps_in_fp32", _step, "fp32")
AREA.add("one_call_steps_in_bf16", _step, "bf16", "autocast", "bf16")
AREA.add("one_call_steps_in_fp16", _step, "fp16", "autocast", "fp16")


@AREA.check("autocast", "fp16")
def an_overflow_skips_the_step(on: Subject) -> None:
    model = on.model_holding_gradients([[1], [1]])
    scaler = pa.LossScaler("fp16", initial_scale=SCALE)
    with pa.autocast("fp16"):
        loss = model.module(on.put([[1, 100]])).float().sum()  # 100 * SCALE is past fp16's range.
    expect(not scaler.step(loss, model.optimizer, clip=1.0).stepped, "an overflow was stepped on")
    expect_same("the weight after a skipped step", model.weight, np.ones((2, 1), np.float32))
    expect_close("the scale", scaler.loss_scale, SCALE / 2)


@AREA.check("fp16")
def unequal_micro_batches_weigh_as_one(on: Subject) -> None:
    model = on.model_holding_gradients([[1], [1]])
    scaler = pa.LossScaler("fp16", initial_scale=SCALE)
    rows = np.array([[9.0, 1], [1, 2], [2, 6], [0, 7]])
    scaler.backward(model.module(on.put(rows[:1])).mean(), weight=1)
    last = model.module(on.put(rows[1:])).mean()
    norm, _ = scaler.step(last, model.optimizer, clip=1.0, weight=3)
    expect_close("the norm", norm, 5)
    expect_close("the weight", model.weight, 1 - LEARNING_RATE * rows.mean(0)[:, None] / 5)
