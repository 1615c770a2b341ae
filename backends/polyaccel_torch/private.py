"""Every private name of torch's that this backend uses. A test checks that each exists."""

import sys
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import worker as _worker

PYTREE_NODES = _pytree.SUPPORTED_NODES
tree_map_only = _pytree.tree_map_only
flatten_dense: Callable[..., torch.Tensor] = torch._utils._flatten_dense_tensors
unflatten_dense: Callable[..., list[torch.Tensor]] = torch._utils._unflatten_dense_tensors
untracked_views = torch._C._AutoDispatchBelowADInplaceOrView
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
update_scale_ = torch._amp_update_scale_
foreach_norm = torch._foreach_norm
make_subclass = torch.Tensor._make_subclass
swap_contents = torch._C._swap_tensor_impl
use_count = methodcaller("_use_count")
sparse_indices = torch.Tensor._indices
quantized = torch._make_per_tensor_quantized_tensor
quantized_by_channel = torch._make_per_channel_quantized_tensor
sparse_values = torch.Tensor._values
is_profiling = torch._C._autograd._profiler_enabled
current_backward_id = torch._C._current_graph_task_id
after_backward = torch.autograd.Variable._execution_engine.queue_callback
in_functorch_transform = torch._C._are_functorch_transforms_active
without_subclasses = torch._C.DisableTorchFunctionSubclass
is_view = torch.Tensor._is_view
eagerly = torch._disable_dynamo  # type: ignore[attr-defined]  # torch.compiler.disable, but it imports dynamo only when called.
collate = _collate.collate
COLLATE_FUNCTIONS = _collate.default_collate_fn_map
WorkerInfo = _worker.WorkerInfo

parameters_and_buffers = attrgetter("_parameters", "_buffers")
children = attrgetter("_modules")
load_hooks = attrgetter("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
unsaved_buffers = attrgetter("_non_persistent_buffers_set")
version = attrgetter("_version")
LOAD_METHOD = "_load_from_state_dict"
STATE_METADATA = "_metadata"
DDP_OUTPUTS_NODE = "_DDPSinkBackward"  # With find_unused_parameters, all outputs pass through it.
COMPILED_CHILD = "_orig_mod"
RECOMPUTED_CHILD = "_checkpoint_wrapped_module"


def apply_to_tensors(module: torch.nn.Module, function: Any) -> None:
    module._apply(function)


def allow_foreach(cls: type) -> None:
    """Register a subclass of DTensor, as DTensor does itself, for optimizers' multi-tensor ops."""
    known = sys.modules["torch.optim.optimizer"]._foreach_supported_types
    if cls not in known:
        known.append(cls)


def set_worker_info(info: Any) -> None:
    _worker._worker_info = info


def is_compiled(module: object) -> bool:
    # Importing dynamo takes seconds, and nothing can be compiled before it is imported.
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return dynamo is not None and isinstance(module, dynamo.OptimizedModule)


def mesh_all_reduce(tensor: torch.Tensor, op: str, mesh: Any, axis: int) -> torch.Tensor:
    from torch.distributed._functional_collectives import all_reduce

    reduced: torch.Tensor = all_reduce(tensor, op, (mesh, axis))
    return reduced


def grad_version(grad: Any) -> int:
    """How often a tensor was written in place. FSDP writes to a DTensor's local part directly."""
    version: int = grad._version
    if type(grad) is not torch.Tensor and hasattr(grad, "to_local"):
        with torch.no_grad():
            version += grad.to_local()._version
    return version


def nll_divisor(node: Any) -> Any:
    """The count that the graph node of an `nll_loss` divided by; None unless it took the mean."""
    return node._saved_total_weight if node._saved_reduction == 1 else None


def has_step_pre_hooks(optimizer: Any) -> bool:
    shared = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    return bool(optimizer._optimizer_step_pre_hooks or shared)


def has_step_post_hooks(optimizer: Any) -> bool:
    shared = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    return bool(optimizer._optimizer_step_post_hooks or shared)


def is_schedulers_wrapper(step: Any) -> bool:
    return bool(getattr(step, "_wrapped_by_lr_sched", False))


def tell_scheduler_of_step(optimizer: Any) -> None:
    """All that a scheduler's wrapper does. Without it the scheduler warns of a wrong order."""
    optimizer._opt_called = True


def block_names(module: torch.nn.Module) -> Any:
    """The names of the classes that transformers keeps on one device."""
    return getattr(module, "_no_split_modules", None) or ()


def weight_initialiser(module: torch.nn.Module) -> Any:
    """What a transformers model initialises one of its modules with."""
    return getattr(module, "_init_weights", None)


def set_by_transformers(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_hf_initialized", False))


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that a dispatcher op changes in place."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if each.is_write]


def expect_backward(ddp: Any) -> None:
    """Do what DDP does around a forward pass, so that it averages the backward pass under way."""
    with torch.enable_grad():
        ddp._pre_forward()
        ddp._post_forward(None)
