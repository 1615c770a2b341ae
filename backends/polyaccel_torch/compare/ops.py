"""What compare must know of torch's ops, beyond their schemas."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from polyaccel_torch.compare import private
from polyaccel_torch.compare.stand_ins import stand_in

# These compute no values.
_BOOKKEEPING = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_
    set_ record_stream is_pinned is_set_to is_same_size _pin_memory _local_scalar_dense _unsafe_view
    _fused_sdp_choice _has_compatible_shallow_copy_type _use_cudnn_ctc_loss _assert_async
    _assert_tensor_metadata _linalg_check_errors
"""
_NOT_UNIQUE = """
    _linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_qr geqrf linalg_lu linalg_lstsq
    linalg_lu_factor_ex linalg_ldl_factor_ex mode
"""
_OWN_WORKSPACE = "_ctc_loss_backward _embedding_bag_backward _embedding_bag_dense_backward"
_ON_STORAGE = "as_strided_copy as_strided_scatter"
_SKIPPED = {
    **dict.fromkeys(_BOOKKEEPING.split(), ""),
    **dict.fromkeys(_NOT_UNIQUE.split(), "more than one result is right"),
    **dict.fromkeys(f"{_OWN_WORKSPACE} {_ON_STORAGE}".split(), "it reads the device's own layout"),
}
# Their later outputs are a workspace for backward, which each device fills in its own way.
_FIRST_OUTPUT_ONLY = """
    _ctc_loss _embedding_bag _embedding_bag_forward_only log_sigmoid_forward _linalg_det
    multilabel_margin_loss_forward _linalg_solve_ex mkldnn_rnn_layer cudnn_batch_norm
    miopen_batch_norm _native_batch_norm_legit_no_training _batch_norm_with_update
"""
_PRODUCTS = "mm bmm addmm addbmm baddbmm addmv mv dot addmm_ baddbmm_ _addmm_activation _trilinear"
# Batch norm writes these, though its schema does not say so.
_STATISTICS = ("running_mean", "running_var")
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp")


class Traits(NamedTuple):
    """How an op is compared.

    Attributes:
        name: Without its overload.
        skipped: Why it never is; "" if that is not worth a word; None if it is compared.
        names: Its arguments.
        written: Those that it changes.
        is_random: It may draw random numbers.
        first_output_only: The others are a workspace.
        family: "matmul" or "conv", if a setting can lower its precision.
        on_host: What computes it on the host.
    """

    name: str
    skipped: str | None
    names: tuple[str, ...]
    written: tuple[str, ...]
    is_random: bool
    first_output_only: bool
    family: str | None
    on_host: Callable[..., Any]


def _why_skipped(op: Any, name: str) -> str | None:
    if op.namespace in _COLLECTIVES:
        return "collective"
    if op.namespace != "aten":  # It may have side effects, so it cannot be run twice.
        return "" if op.namespace in ("prim", "profiler") else "custom kernel"
    return "" if op.is_view or torch.Tag.inplace_view in op.tags else _SKIPPED.get(name)


@cache
def traits_of(op: Any) -> Traits:
    """The traits of one overload."""
    name, arguments = op.overloadpacket.__name__, private.schema(op).arguments
    names = tuple(each.name for each in arguments)
    written = [each.name for each in arguments if each.is_write or each.name in _STATISTICS]
    is_attention = name.startswith("_scaled_dot_product")
    is_product = is_attention or name in _PRODUCTS.split()
    return Traits(
        name if op.namespace == "aten" else f"{op.namespace}::{name}",
        _why_skipped(op, name),
        names,
        tuple(written),
        torch.Tag.nondeterministic_seeded in op.tags,
        name in _FIRST_OUTPUT_ONLY.split() or (is_attention and not name.endswith("backward")),
        "matmul" if is_product else "conv" if "convolution" in name else None,
        stand_in(name, names) or op,
    )


def draws_numbers(traits: Traits, given: dict[str, Any]) -> bool:
    """Whether this call is random. Attention is so only with dropout."""
    return bool(given.get("dropout_p", 0) if "dropout_p" in traits.names else traits.is_random)


def defined_outputs(traits: Traits, given: dict[str, Any], count: int) -> list[bool]:
    """Which of the op's results every device must agree on."""
    if mask := given.get("output_mask") or given.get("grad_input_mask"):
        return [*mask, *[False] * count][:count]
    # Saved statistics mean nothing in evaluation, nor does the total weight of an unreduced loss.
    is_idle = given.get("training") is False or ("nll" in traits.name and not given["reduction"])
    return [number == 0 or not (traits.first_output_only or is_idle) for number in range(count)]


def chosen_precision(family: str, kind: str) -> str | None:
    """The narrower format in which the settings let float32 products be computed."""
    vendors = getattr(getattr(torch, kind, None), family, None)  # As Ascend's torch.npu.conv.
    if getattr(vendors, "allow_hf32", False):
        return "tf32"
    backends: Any = torch.backends
    if family == "conv":  # cuDNN's default is TF32, which says nothing of another device.
        return "tf32" if kind == "cuda" and backends.cudnn.conv.fp32_precision == "tf32" else None
    if backends.mkldnn.matmul.fp32_precision == "bf16":  # set_float32_matmul_precision("medium")
        return "bfloat16"
    return "tf32" if backends.cuda.matmul.fp32_precision == "tf32" else None
