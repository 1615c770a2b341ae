"""torch's part of `compare`. Its interface is `polyaccel.compare.part.Comparing`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

from polyaccel_torch.compare.stand_ins import layer_of
from polyaccel_torch.compare.watcher import watching
from polyaccel_torch.host_ops import find_overloads

T = TypeVar("T")
Samples = Iterable[tuple[str, Callable[[], object]]]


class TorchCompare:
    can_judge_host = False

    @staticmethod
    @cache
    def host_op_for(op: str) -> str | None:
        op = layer_of(op) or op
        try:
            find_overloads([op])
        except ValueError:
            return None
        return op

    def call(self, observer: Any, fn: Callable[[], T], device: Any, on_host: bool) -> T:
        with watching(observer, on_host, None):
            return fn()

    def watch(
        self, observer: Any, on_host: bool, steps: int | None = None
    ) -> AbstractContextManager[None]:
        return watching(observer, on_host, steps)

    def samples(self, dtype: str, device: Any) -> Samples:
        from polyaccel_torch.compare.samples import own_samples

        return own_samples(dtype, device)

    def published_samples(self, dtype: str, device: Any) -> Samples:
        from polyaccel_torch.compare.samples import op_info_samples

        return op_info_samples(dtype, device)


COMPARE = TorchCompare()
