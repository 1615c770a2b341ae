"""Checks of a device's kernels: the common ops, forward and backward, by compare's yardstick."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from unittest import SkipTest

from polyaccel.compare.part import comparing
from polyaccel.compare.recorder import Recorder
from polyaccel.testing.results import Area
from polyaccel.testing.subject import DTYPES, KernelVerdict, Subject, expect

AREA = Area("kernels")
Samples = Iterable[tuple[str, Callable[[], object]]]
_FLOATS = ("float32", "bfloat16", "float16")


def _kernels(on: Subject, dtype: str, samples: Samples) -> Iterator[KernelVerdict]:
    """Run the samples, and give each op that they use its verdict."""
    backend = on.backend
    part, recorder = comparing(backend.impl), Recorder(backend.impl, None)
    report = recorder.report
    faults: dict[str, KernelVerdict] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of edge inputs, such as the variance of no values.
        for name, sample in samples:
            try:
                part.call(recorder, sample, backend.device, backend.row.is_host)
            except Exception as error:
                raised = [each for each in report.differences if each.kind in ("error", "missing")]
                if not any(str(error)[:20] in each.detail for each in raised):
                    detail = f"It raised {type(error).__name__}: {error}"
                    faults.setdefault(name, KernelVerdict(name, dtype, "wrong", detail))
    for each in report.differences:
        detail = f"{each.direction}, on {', '.join(each.inputs[:4]) or 'no input'}: {each.detail}"
        kernel = KernelVerdict(
            each.op, dtype, "missing" if each.kind == "missing" else "wrong", detail
        )
        faults.setdefault(each.op, kernel)
    expect(report.compared or faults, f"no {dtype} op ran on the device")
    for op in sorted({*report.ops, *faults}):
        is_known = bool({op, f"{op}:{dtype}"} & backend.row.known_failures)
        fault = faults.get(op)
        yield replace(fault, known=is_known) if fault else KernelVerdict(op, dtype, "right")


def _skip_without_a_reference(on: Subject) -> None:
    on.require_part("compare")
    if on.backend.row.is_host and not comparing(on.backend.impl).can_judge_host:
        raise SkipTest("the device is the host that kernels are compared with")


def _expect_right(on: Subject) -> None:
    failed = (each for each in on.kernels if each.status != "right" and not each.known)
    names = dict.fromkeys(f"{each.op} ({each.status})" for each in failed)
    expect(not names, ", ".join(names))


def _in_dtype(on: Subject, dtype: str) -> None:
    _skip_without_a_reference(on)
    samples = comparing(on.backend.impl).samples(dtype, on.backend.device)
    on.kernels.extend(_kernels(on, dtype, samples))
    _expect_right(on)


for _dtype in (*_FLOATS, "float64", "complex64", "int32", "bool"):
    AREA.add(_dtype, _in_dtype, _dtype, *DTYPES[_dtype])
AREA.add("int64", _in_dtype, "int64", "int64")


@AREA.check()
def the_frameworks_own_samples(on: Subject) -> None:
    _skip_without_a_reference(on)
    for dtype in (each for each in on.dtypes() if each in _FLOATS):
        try:
            samples = list(comparing(on.backend.impl).published_samples(dtype, on.backend.device))
        except ImportError as error:
            raise SkipTest(f"they cannot be imported: {error}") from None
        on.kernels.extend(_kernels(on, dtype, samples))
    _expect_right(on)
