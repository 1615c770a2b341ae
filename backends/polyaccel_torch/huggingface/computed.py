"""Runs a library's function from tensors to tensors only when its results are read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import numpy as np
import torch

from polyaccel.plugin import Array, errors
from polyaccel.plugin.files import DeferredTensor, SavedTensor
from polyaccel.plugin.state import Region
from polyaccel_torch.tensors import TENSORS, as_tensor, numpy_dtype, torch_dtype

Tensors = dict[str, torch.Tensor]
Function = Callable[[Tensors], Tensors]


def on_meta(tensors: Mapping[str, SavedTensor]) -> Tensors:
    """Tensors with the same shapes and dtypes, and no values."""
    return {
        name: torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="meta")
        for name, tensor in tensors.items()
    }


class LazyRunner:
    """Runs a function when one of its results is read, and keeps only the last one's results."""

    def __init__(self) -> None:
        self._run = lru_cache(1)(lambda run: run())

    def defer(
        self, function: Function, inputs: Mapping[str, SavedTensor]
    ) -> dict[str, DeferredTensor]:
        """The function's results. Their names and shapes come from a run on the meta device."""
        try:
            with torch.no_grad():
                results = function(on_meta(inputs))
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise errors.CheckpointMismatchError(
                f"{next(iter(inputs))} and the tensors that go with it cannot be converted "
                f"({type(error).__name__}: {error})"
            ) from error

        @torch.no_grad()
        def run() -> Tensors:
            return function({k: as_tensor(np.array(v.read())) for k, v in inputs.items()})

        sources = list(inputs.values())
        return {
            name: DeferredTensor(
                dtype, tuple(result.shape), partial(self._read, run, name), sources
            )
            for name, result in results.items()
            if (dtype := numpy_dtype(result.dtype)) is not None
        }

    def _read(self, run: Callable[[], Tensors], name: str, region: Region | None = None) -> Array:
        array = TENSORS.to_host(self._run(run)[name])
        return array[region] if region else array
