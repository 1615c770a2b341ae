"""One training script on any accelerator.

Each name is imported on first use, so that `import polyaccel` costs next to nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from polyaccel.base.version import __version__  # noqa: F401

if TYPE_CHECKING:
    from polyaccel.checkpoint import PerRank as PerRank
    from polyaccel.checkpoint import Trainable as Trainable
    from polyaccel.checkpoint import latest_step as latest_step
    from polyaccel.checkpoint import load_checkpoint as load_checkpoint
    from polyaccel.checkpoint import resume as resume
    from polyaccel.checkpoint import save_checkpoint as save_checkpoint
    from polyaccel.checkpoint.export import export_checkpoint as export_checkpoint
    from polyaccel.checkpoint.load.porting import pair_models as pair_models
    from polyaccel.compare.function import compare as compare
    from polyaccel.devices.queries import device_info as device_info
    from polyaccel.devices.queries import empty_cache as empty_cache
    from polyaccel.devices.queries import memory_stats as memory_stats
    from polyaccel.devices.queries import synchronize as synchronize
    from polyaccel.devices.queries import timer as timer
    from polyaccel.devices.seeding import get_rng_state as get_rng_state
    from polyaccel.devices.seeding import next_key as next_key
    from polyaccel.devices.seeding import seed_worker as seed_worker
    from polyaccel.devices.seeding import set_rng_state as set_rng_state
    from polyaccel.devices.seeding import set_seed as set_seed
    from polyaccel.devices.selection import Backend as Backend
    from polyaccel.devices.selection import available_backends as available_backends
    from polyaccel.devices.selection import device_count as device_count
    from polyaccel.devices.selection import get_backend as get_backend
    from polyaccel.devices.selection import get_device as get_device
    from polyaccel.devices.selection import set_backend as set_backend
    from polyaccel.devices.selection import supports as supports
    from polyaccel.devices.selection import use_backend as use_backend
    from polyaccel.distributed.collectives import all_gather as all_gather
    from polyaccel.distributed.collectives import all_gather_object as all_gather_object
    from polyaccel.distributed.collectives import all_reduce as all_reduce
    from polyaccel.distributed.collectives import barrier as barrier
    from polyaccel.distributed.collectives import broadcast as broadcast
    from polyaccel.distributed.collectives import broadcast_object as broadcast_object
    from polyaccel.distributed.coordination import RankFilter as RankFilter
    from polyaccel.distributed.coordination import main_process_first as main_process_first
    from polyaccel.distributed.coordination import print_main as print_main
    from polyaccel.distributed.join import init_distributed as init_distributed
    from polyaccel.distributed.launching import launch as launch
    from polyaccel.distributed.stopping import stop_requested as stop_requested
    from polyaccel.errors import PolyaccelError as PolyaccelError
    from polyaccel.job.group import get_local_rank as get_local_rank
    from polyaccel.job.group import get_rank as get_rank
    from polyaccel.job.group import get_world_size as get_world_size
    from polyaccel.job.group import is_main_process as is_main_process
    from polyaccel.job.group import shutdown as shutdown
    from polyaccel.job.world import World as World
    from polyaccel.redirect import redirect_cuda as redirect_cuda
    from polyaccel.tensors.gradients import Clipped as Clipped
    from polyaccel.tensors.gradients import all_finite as all_finite
    from polyaccel.tensors.gradients import clip_grad as clip_grad
    from polyaccel.tensors.gradients import find_nonfinite as find_nonfinite
    from polyaccel.tensors.gradients import grad_norm as grad_norm
    from polyaccel.tensors.gradients import value_and_grad as value_and_grad
    from polyaccel.tensors.on_host import run_on_host as run_on_host
    from polyaccel.tensors.placement import to_device as to_device
    from polyaccel.tensors.placement import to_numpy as to_numpy
    from polyaccel.training.data import Loader as Loader
    from polyaccel.training.data import Mean as Mean
    from polyaccel.training.global_batch import global_batch as global_batch
    from polyaccel.training.layouts import empty_parameters as empty_parameters
    from polyaccel.training.layouts import full_state_dict as full_state_dict
    from polyaccel.training.layouts import get_mesh as get_mesh
    from polyaccel.training.layouts import parallelize as parallelize
    from polyaccel.training.models import no_sync as no_sync
    from polyaccel.training.models import unwrap as unwrap
    from polyaccel.training.precision import LossScaler as LossScaler
    from polyaccel.training.precision import autocast as autocast
    from polyaccel.training.precision import compute_dtype as compute_dtype
    from polyaccel.training.replication import data_parallel as data_parallel

_EXPORTS = {
    "checkpoint": "PerRank Trainable latest_step load_checkpoint resume save_checkpoint",
    "checkpoint.export": "export_checkpoint",
    "checkpoint.load.porting": "pair_models",
    "devices.queries": "device_info empty_cache memory_stats synchronize timer",
    "devices.seeding": "get_rng_state next_key seed_worker set_rng_state set_seed",
    "devices.selection": "Backend available_backends device_count get_backend "
    "get_device set_backend supports use_backend",
    "distributed.collectives": "all_gather all_gather_object all_reduce "
    "barrier broadcast broadcast_object",
    "distributed.coordination": "RankFilter main_process_first print_main",
    "distributed.join": "init_distributed",
    "distributed.launching": "launch",
    "distributed.stopping": "stop_requested",
    "errors": "PolyaccelError",
    "job.group": "get_local_rank get_rank get_world_size is_main_process shutdown",
    "job.world": "World",
    "redirect": "redirect_cuda",
    "tensors.gradients": "Clipped all_finite clip_grad find_nonfinite grad_norm value_and_grad",
    "tensors.on_host": "run_on_host",
    "tensors.placement": "to_device to_numpy",
    "training.data": "Loader Mean",
    "training.global_batch": "global_batch",
    "training.layouts": "empty_parameters full_state_dict get_mesh parallelize",
    "training.models": "no_sync unwrap",
    "training.replication": "data_parallel",
    "training.precision": "LossScaler autocast compute_dtype",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:  # A type checker that saw __getattr__ would accept any misspelt name.
    __all__ = sorted([*_HOMES, "compare"])

    def __getattr__(name):
        if name in _HOMES:
            value = getattr(_import_module(f"polyaccel.{_HOMES[name]}"), name)
        elif name in ("compare", "errors", "plugin"):  # The first is a package that can be called.
            value = _import_module(f"polyaccel.{name}")
        else:
            raise AttributeError(f"module 'polyaccel' has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__():
        return [*__all__, "errors", "plugin"]
