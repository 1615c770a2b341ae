"""Feeding MindSpore models. Their gradients are averaged with `all_reduce`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore as ms

from polyaccel.plugin import Array, errors
from polyaccel.plugin.parallel import Backward, Parallel
from polyaccel_mindspore import private
from polyaccel_mindspore.devices import CPU
from polyaccel_mindspore.tensors import TENSORS


class MindSporeParallel(Parallel):
    def take(self, tensor: Any, indices: Array) -> Any:
        if tensor.device == CPU.target:  # Its gather kernel lacks some dtypes.
            return TENSORS.from_host(TENSORS.to_host(tensor)[indices], CPU.target)
        return ms.ops.gather(tensor, ms.Tensor(indices), 0)

    def attach_gradient(
        self, inputs: Sequence[Any], results: Sequence[Any], backward: Backward
    ) -> Sequence[Any]:
        if private.executor.requires_grad() and any(map(private.is_in_graph, inputs)):
            raise errors.UnsupportedError(
                "In MindSpore a gather carries no gradient, so it cannot be part of a function "
                "that is differentiated. Gather outside that function, or after ops.stop_gradient."
            )
        return results

    def snapshot(self, tensor: Any) -> Any:
        # An optimizer overwrites a parameter's memory; other tensors keep their values.
        return tensor.copy() if isinstance(tensor, ms.Parameter) else tensor


PARALLEL = MindSporeParallel()
