"""torch's layouts: DDP, FSDP2, HSDP and tensor parallelism, all applied to the model in place.

The modules that need DTensor are imported on first use, since that takes a second.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import AXES, Layouts, Options, Setup
from polyaccel_keras import keras_parallelizer
from polyaccel_torch.attachments import AVERAGED_BY, finish_initialising
from polyaccel_torch.collectives import COLLECTIVES
from polyaccel_torch.layouts import wrappers
from polyaccel_torch.layouts.by_hand import check_ranks_share_rows
from polyaccel_torch.layouts.private import is_flattened_by_fsdp1
from polyaccel_torch.private import without_subclasses
from polyaccel_torch.shards import gather, is_dtensor
from polyaccel_torch.stateful import ModuleState


class TorchLayouts(Layouts):
    can_offload = True

    def mesh(self, setup: Setup) -> Any:
        from torch.distributed.device_mesh import init_device_mesh

        row = setup.row
        engine = str(row.collectives)
        if not row.is_host and (engine == "gloo" or engine not in dist.get_backend_config()):
            raise errors.UnsupportedError(
                f"A mesh needs an engine that carries tensors on {row.kind!r}, but this job's "
                "collectives pass through the host. Give each rank a device of its own, or set "
                "POLYACCEL_PARALLEL=replicate."
            )
        # Ops on offloaded shards, such as a norm, communicate from the host.
        both: Any = dict.fromkeys(AXES, f"cpu:gloo,{setup.device.type}:{engine}")
        mesh = init_device_mesh(
            setup.device.type,
            tuple(setup.layout),
            mesh_dim_names=AXES,
            backend_override=both if setup.offload and not row.is_host else None,
        )
        COLLECTIVES.share_timeout(mesh.get_all_groups())
        return mesh

    def parallelize(self, model: Any, setup: Setup, options: Options) -> Any:
        if for_keras := keras_parallelizer(model):
            return for_keras(model, setup, options)
        from polyaccel_torch.layouts.arranging import arrange

        arrange(model, setup, options)
        return model

    def replicate(
        self, model: Any, setup: Setup, options: Options, for_engine: Mapping[str, Any]
    ) -> Any:
        from polyaccel_torch.layouts.arranging import replicate

        replicate(model, setup, options, for_engine)
        return model

    def averaged(self, parameters: Sequence[Any], batch_parts: int = 1) -> list[bool]:
        answers = [id(parameter) in AVERAGED_BY for parameter in parameters]
        for index, parameter in enumerate(() if all(answers) else parameters):
            if not answers[index]:
                if is_dtensor(parameter):
                    check_ranks_share_rows(parameter, batch_parts)
                answers[index] = is_dtensor(parameter) or is_flattened_by_fsdp1(parameter)
        return answers

    def no_sync(self, model: Any) -> AbstractContextManager[object]:
        return wrappers.no_sync(model)

    def unwrap(self, model: Any) -> Any:
        *_, innermost = wrappers.from_outside_in(model)
        return innermost

    def empty_parameters(self) -> AbstractContextManager[object]:
        from polyaccel_torch.layouts.recording import empty_parameters

        return empty_parameters()

    def state_dict(self, model: Any) -> Any:
        if not isinstance(model, torch.nn.Module):
            return model
        finish_initialising(model)
        return ModuleState(model).state()

    def whole(self, tensor: Any) -> Any:
        with without_subclasses():
            return (gather(tensor) if is_dtensor(tensor) else tensor.detach()).to("cpu", copy=True)


LAYOUTS = TorchLayouts()
