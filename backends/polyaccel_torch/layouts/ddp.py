"""Drives DDP's reducer from the backward pass, so that a replicated model needs no wrapper.

Its attributes, its keys and its other methods then stay as they are in every other layout.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.layouts.batch_norm import uses_whole_batch
from polyaccel_torch.layouts.syncing import Sync

_BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")
# They tell DDP's wrapper what to do around `forward`, or what is done here in any case.
_NEEDLESS_OPTIONS = {"device_ids", "output_device", "dim", "init_sync", *_BUFFER_OPTIONS}
_NEEDLESS_OPTIONS |= {"find_unused_parameters", "static_graph", "skip_all_reduce_unused_params"}
_REDUCER_OPTIONS = {"bucket_cap_mb", "bucket_cap_mb_list"}
_REDUCER_OPTIONS |= {"gradient_as_bucket_view", "batched_grad_copy"}


def check_options(options: Mapping[str, Any]) -> None:
    known = inspect.signature(DistributedDataParallel).parameters
    for name, value in options.items():
        if name not in known:
            raise errors.InvalidTypeError(
                f"data_parallel takes DistributedDataParallel's options, and {name} is not one."
            )
        if name not in _NEEDLESS_OPTIONS | _REDUCER_OPTIONS and value not in (None, False):
            raise errors.UnsupportedError(
                f"data_parallel cannot apply {name}. Leave it out, or wrap the model in "
                "DistributedDataParallel yourself."
            )


class ReplicaSync(Sync):
    """Has DDP average the gradients.

    Args:
        options: DDP's. A user's have passed `check_options`, which takes no `process_group`.
    """

    def __init__(self, model: nn.Module, setup: Setup, options: Mapping[str, Any]) -> None:
        super().__init__(model, setup)
        passed_on = {*_REDUCER_OPTIONS, "process_group"} & options.keys()
        self._options = {name: options[name] for name in passed_on}
        asked = (options[name] for name in _BUFFER_OPTIONS if options.get(name) is not None)
        self._broadcasts_buffers = next(asked, True)
        self._reduced: list[int] = []  # The parameters that DDP has,
        self._waiting: list[Any] = []  # and the model's others.

    def _watch_new(self, parameter: nn.Parameter) -> None:
        super()._watch_new(parameter)
        self._reduced = []  # DDP has to be made anew.

    def _follow(self, new: list[nn.Parameter]) -> None:
        super()._follow(new)
        outside = self.parameters.keys() - self._reduced
        self._waiting = [p for p in self._model.parameters() if id(p) in outside]
        self._include_thawed()
        self._own_buffers = [
            private.parameters_and_buffers(module)[1].values()
            for module in self._modules
            if self._broadcasts_buffers and not uses_whole_batch(module)
        ]

    def _include_thawed(self) -> None:
        """DDP averages only the parameters that were being trained when it was made."""
        if self._reduced and not any(parameter.requires_grad for parameter in self._waiting):
            return
        trained = [p for p in self._model.parameters() if id(p) in self.parameters]
        trained = [parameter for parameter in trained if parameter.requires_grad]
        self._reduced = list(map(id, trained))
        self._waiting = [p for p in self.parameters.values() if not p.requires_grad]
        tables = [m for m in self._modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        sparse = {table.weight: table for table in tables if table.sparse}
        self._sparse = set(sparse)
        if not trained:
            return
        # Its gradient says which parameters this rank used. It travels in DDP's last bucket, and
        # so costs no collective of its own.
        self._all_used = trained[0].new_ones(len(trained))
        self._users = nn.Parameter(torch.zeros_like(self._all_used))
        holder = nn.ParameterList([self._users, *(p for p in trained if p not in sparse)])
        for number, weight in enumerate(p for p in trained if p in sparse):
            holder.add_module(f"sparse{number}", sparse[weight])  # DDP knows them by their layer.
        self._ddp = DistributedDataParallel(holder, init_sync=False, **self._options)

    def _on_first_gradient(self) -> None:
        if not self._deferring:
            self._include_thawed()
            private.expect_backward(self._ddp)

    def _average(self) -> set[int]:
        used = [key in self._used for key in self._reduced]
        usage = self._all_used if all(used) else self._all_used.new_tensor(used)
        # DDP waits for a gradient of every parameter that it has, so the missing get zeros.
        missing = [self.parameters[key] for key in self._reduced if key not in self._fired]
        frozen = [parameter for parameter in missing if not parameter.requires_grad]
        zeros = [self._zeros_for(parameter.requires_grad_()) for parameter in missing]
        self._users.grad = None
        torch.autograd.backward([*missing, self._users], [*zeros, usage])
        for parameter in frozen:
            parameter.requires_grad_(False)
        self._broadcast_buffers()
        if all(used):  # So the host need not wait for the device.
            return set()
        users: Any = self._users.grad
        return {key for key, part in zip(self._reduced, users.tolist(), strict=True) if not part}

    def _zeros_for(self, parameter: torch.Tensor) -> torch.Tensor:
        zeros = torch.zeros_like(parameter)
        return zeros.to_sparse(1) if parameter in self._sparse else zeros

    def _broadcast_buffers(self) -> None:
        """As DDP does. An expanded buffer cannot be written, and so cannot have changed."""
        buffers = [b for store in self._own_buffers for b in store if b is not None]
        if buffers := [b for b in buffers if b.layout is torch.strided and all(b.stride())]:
            for buffer, values in zip(buffers, self._setup.core.broadcast(buffers), strict=True):
                buffer.data.copy_(values)
