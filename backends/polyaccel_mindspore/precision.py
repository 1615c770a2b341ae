"""MindSpore's automatic mixed precision, as a region."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import mindspore as ms
from mindspore.train import amp

from polyaccel.plugin.precision import Precision

_DTYPES = {"fp32": ms.float32, "fp16": ms.float16, "bf16": ms.bfloat16}


def _arguments(primitives: list[type]) -> list[tuple[str, object]]:
    return [(primitive.__name__, amp.AMP_PRIM_ARG_TABLE[primitive]) for primitive in primitives]


class MindSporePrecision(Precision):
    has_autocast = True

    def native_dtype(self, precision: str) -> object:
        return _DTYPES[precision]

    @contextmanager
    def autocast(self, device: str, precision: str) -> Iterator[None]:
        # This is the region that auto_mixed_precision(cell, "auto") puts around a cell's construct.
        level = amp.AmpLevel.AmpO0 if precision == "fp32" else amp.AmpLevel.AmpAuto
        lowered, kept = _arguments(amp.AMP_AUTO_WHITE_LIST), _arguments(amp.AMP_AUTO_BLACK_LIST)
        with amp.AmpDecorator(level, _DTYPES[precision], lowered, kept):
            yield


PRECISION = MindSporePrecision()
