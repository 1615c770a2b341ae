"""torch_xla's row. It has no `torch.xla` module, and runs nothing until it is told to."""

from __future__ import annotations

import os
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from polyaccel.plugin import MemoryStats, errors
from polyaccel_torch.row import TorchDevice

_RUNTIME = os.environ.get("PJRT_DEVICE") or "CPU"
_ON_CPU = _RUNTIME == "CPU"
_LOCAL_SIZES = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    *("PMI_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"),
)
# torch_xla sets the first when it divides the chips itself.
_DIVIDE_CHIPS = ("PJRT_LOCAL_PROCESS_RANK", "TPU_VISIBLE_CHIPS", "NEURON_RT_VISIBLE_CORES")


def _xla() -> Any:
    import torch_xla

    return torch_xla


def _run_pending(*, wait: bool) -> None:
    # sync() also jumps the generator, which would make a run depend on where it waited.
    model = _xla().core.xla_model
    state = model.get_rng_state()
    _xla().sync(wait=wait)
    model.set_rng_state(state)


def _run_after_each_step(index: int) -> None:
    """Without this the traced graph grows, and is compiled afresh, with every training step.

    The hook is on every optimizer, since a plain training loop never hands its own to polyaccel.
    """
    register_optimizer_step_post_hook(lambda *_: _run_pending(wait=False))


def _check_chips_are_divided() -> None:
    """Left alone, each process opens all of its host's chips, and the second finds them taken."""
    has_neighbours = any(
        os.environ.get(name, "1").strip() not in ("", "1") for name in _LOCAL_SIZES
    )
    if has_neighbours and not any(map(os.environ.get, _DIVIDE_CHIPS)):
        raise errors.UnsupportedError(
            f"Every rank of this host would open all of its {_RUNTIME} chips. Start one rank for "
            "each host, give each rank its own TPU_VISIBLE_CHIPS, or start the ranks with "
            "torch_xla.launch and call init_process_group('xla', init_method='xla://') in each."
        )


class _Xla(TorchDevice):
    def load(self) -> None:
        if not _ON_CPU:
            _check_chips_are_divided()
        super().load()
        # Otherwise the CPU runtime's maximum skips a NaN, and a check for one finds nothing.
        flags = os.environ.get("XLA_FLAGS", "")
        if _ON_CPU and "xla_cpu_enable_fast_min_max" not in flags:
            os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_enable_fast_min_max=false"

    def count(self) -> int:
        return int(_xla().runtime.addressable_device_count())

    def diagnose(self) -> str | None:
        return "torch_xla finds no device. Check PJRT_DEVICE."

    def bind(self, index: int) -> None:
        _xla().device(index)  # Given an index, it also makes that device the default.

    def seed(self, seed: int) -> None:
        for index in range(self.count()):
            self.set_rng_state(index, seed)

    def get_rng_state(self, index: int) -> int:
        state = int(_xla().core.xla_model.get_rng_state(self.native(index)))
        # A second seed, from which the user's own sync() jumps, cannot be read: make it this one.
        self.set_rng_state(index, state)
        return state

    def set_rng_state(self, index: int, state: Any) -> None:
        _xla().manual_seed(int(state), self.native(index))

    def synchronize(self, index: int) -> None:
        _run_pending(wait=True)
        _xla().core.xla_model.wait_device_ops()

    def memory_stats(self, index: int) -> MemoryStats:
        try:
            info = _xla().core.xla_model.get_memory_info(self.native(index))
        except RuntimeError:  # The CPU runtime keeps no statistics.
            return MemoryStats()
        return MemoryStats(
            allocated=info["bytes_used"],
            peak=info["peak_bytes_used"],
            free=info["bytes_limit"] - info["bytes_used"],
            total=info["bytes_limit"],
        )

    def device_name(self, index: int) -> str | None:
        return str(_xla().core.xla_model.xla_device_kind(self.native(index)))


XLA = _Xla(
    kind="xla",
    aliases=("tpu",) if _RUNTIME == "TPU" else (),  # Or asking for a TPU could give the CPU.
    requires="torch_xla",
    collectives="gloo",
    visible_devices="TPU_VISIBLE_CHIPS",
    lacks={"complex", "dynamic_shapes", "float64", "pinned_memory", "sparse", "streams"},
    compiler="openxla",
    shareable=_ON_CPU,
    # Left to itself torch_xla takes the CPU, or on a TPU host asks a metadata service at import.
    priority=None if _ON_CPU else 85,
    setup=_run_after_each_step,
)
