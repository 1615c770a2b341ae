"""A framework's `layouts` part: how it spreads one model over many devices.

Every method has a default, so a backend without the part replicates as `data_parallel` does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyaccel.errors import UnsupportedError
from polyaccel.plugin.device import DeviceSpec

AXES = ("replicate", "shard", "tensor")
"""The axes of a mesh. Devices fill it in the order of their ranks, the last axis fastest."""


class Layout(NamedTuple):
    """How many devices lie along each of `AXES`. It is the shape of the mesh."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1

    @property
    def devices(self) -> int:
        """The number of devices, over all ranks."""
        return math.prod(self)

    @property
    def splits_model(self) -> bool:
        """Whether a device holds less than the whole model."""
        return self.shard * self.tensor > 1


class DataSplit(NamedTuple):
    """This rank reads part `rank` of `size`, and spreads its rows over `pieces` devices."""

    rank: int
    size: int
    pieces: int


class BatchMesh(NamedTuple):
    """How a mesh divides a batch. `spread` makes one array over it, of each data rank's rows."""

    split: DataSplit
    spread: Callable[[Any], Any]


class CoreCalls(NamedTuple):
    """polyaccel's functions of these names, which a backend cannot import.

    Attributes:
        compute_precision: Gives `Setup.precision`, and notes that the variable has had an effect.
        current_batch: This rank's part of the batch that a `Loader` last yielded, or None. It has
            `rows`, of which the first `count` are real; all parts together have `total` real ones.
        share_to_apply: What the running backward pass's gradients must still be multiplied by.
        is_share_applied: Whether the script or its step has multiplied the loss by its share.
        has_padded: Whether any batch has had padded rows. A compiler can trace this call.
        start_noise: Gives each data rank its own random streams. Call it before a forward pass.
        note_evaluation: Call it before a forward pass without gradients.
    """

    to_device: Callable[..., Any]
    broadcast: Callable[..., Any]
    all_reduce: Callable[..., Any]
    all_gather_object: Callable[[Any], list[Any]]
    get_mesh: Callable[[], Any]
    compute_precision: Callable[[], str]
    current_batch: Callable[[], Any]
    share_to_apply: Callable[[], float]
    is_share_applied: Callable[[], bool]
    has_padded: Callable[[], bool]
    start_noise: Callable[[], None]
    note_evaluation: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Where a model is to be laid out. The ranks have joined, and agree on `layout`.

    Attributes:
        layout: The degrees, which fit the devices.
        offload: Weights are to live on the host, and be on the device only around their use.
        row: The selected device's row.
        device: This rank's native device.
        rank: This rank.
        ranks: The number of ranks.
        precision: What `POLYACCEL_PRECISION` means here: "fp32", "bf16" or "fp16".
        core: The calls that a part may make.
    """

    layout: Layout
    offload: bool = False
    row: DeviceSpec
    device: Any
    rank: int
    ranks: int
    precision: str
    core: CoreCalls


class Options(NamedTuple):
    """The keyword arguments of `parallelize`, as the user gave them."""

    blocks: Any = None
    plan: Any = None
    recompute: bool = False
    compile: bool = False
    per_rank_statistics: bool = False


class Layouts:
    """The primitives behind `parallelize`, `data_parallel`, and the calls that go with them.

    A layout that splits the model reaches the part only if the row supports "sharding".

    Attributes:
        can_offload: `parallelize` follows `Setup.offload`. If not, that is refused on accelerators.
    """

    can_offload = False

    def devices_per_rank(self, row: DeviceSpec) -> int:
        """How many devices of the mesh each process drives. It must not communicate."""
        return 1

    def batch_mesh(self, mesh: Any = None) -> BatchMesh | None:
        """For a native mesh, or else for the one that the script has activated, if there is one."""
        return None

    def mesh(self, setup: Setup) -> Any:
        """A new native mesh of all devices, with `AXES` and the layout's shape. All ranks call."""
        raise UnsupportedError(f"{setup.row.framework} has no device mesh. Use torch or JAX.")

    def parallelize(self, model: Any, setup: Setup, options: Options) -> Any:
        """The model, placed and laid out, with rank 0's values. All ranks call."""
        if given := [name for name, value in options._asdict().items() if value]:
            raise UnsupportedError(
                f"parallelize cannot apply {' or '.join(given)} to a {setup.row.framework} model. "
                "Leave it out."
            )
        placed = setup.core.to_device(model)
        return placed if setup.ranks == 1 else self.replicate(placed, setup, options, {})

    def replicate(
        self, model: Any, setup: Setup, options: Options, for_engine: Mapping[str, Any]
    ) -> Any:
        """`data_parallel` on several ranks, for a framework without `global_arrays`."""
        raise UnsupportedError(
            f"{setup.row.framework} has no model wrapper that averages gradients. Give every rank "
            "the same weights (the same set_seed, or broadcast), and apply "
            'all_reduce(grads, "mean") in the training step.'
        )

    def averaged(self, parameters: Sequence[Any], batch_parts: int = 1) -> list[bool]:
        """For each parameter, whether an engine averages its gradient in the backward pass.

        It raises if the way that one is split does not fit a batch that was cut in `batch_parts`.
        """
        return [False] * len(parameters)

    def no_sync(self, model: Any) -> AbstractContextManager[object]:
        """A region in which a model's gradients accumulate on this rank, without being averaged."""
        return nullcontext()

    def unwrap(self, model: Any) -> Any:
        """The model inside the framework's wrappers."""
        return model

    def empty_parameters(self) -> AbstractContextManager[object]:
        """A region in which new parameters take no memory."""
        raise UnsupportedError(
            "empty_parameters is for torch. In JAX, build the model under jax.eval_shape or "
            "nnx.eval_shape. In other frameworks, build it as usual."
        )

    def state_dict(self, model: Any) -> Any:
        """The model's state, as a tree of its tensors, which may be sharded."""
        return model

    def whole(self, tensor: Any) -> Any | None:
        """A copy of all of a tensor, on the host. If it is sharded, all ranks call.

        None leaves it to `to_numpy`.
        """
        return None
