"""Host versions of the fused kernels that only accelerators have: attention and batch norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten


def _attention_weights(given: dict[str, Any]) -> tuple[torch.Tensor, float]:
    query, key = _wide(given["query"]), _for_each_head(given, "key")
    scale = given.get("scale")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given.get("is_causal"):
        if scores.shape[-1] != scores.shape[-2]:
            raise NotImplementedError("Kernels align a causal mask that is not square differently.")
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    is_hidden = scores.isneginf().all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(is_hidden, 0), scale


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _for_each_head(given: dict[str, Any], name: str) -> torch.Tensor:
    """Keys or values, which several heads of queries may share."""
    return _wide(given[name]).repeat_interleave(given["query"].size(-3) // given[name].size(-3), -3)


def _attention(given: dict[str, Any]) -> Any:
    weights, _ = _attention_weights(given)
    return ((weights @ _for_each_head(given, "value")).to(given["query"].dtype),)


def _attention_backward(given: dict[str, Any]) -> Any:
    weights, scale = _attention_weights(given)
    grad = _wide(given["grad_out" if "grad_out" in given else "grad_out_"])
    to_weights = grad @ _for_each_head(given, "value").mT
    # As the kernels do, from the saved output, whose rounding is then no fault of theirs.
    to_scores = weights * (to_weights - (grad * given["out"]).sum(-1, keepdim=True))
    grads = {
        "query": to_scores @ _for_each_head(given, "key") * scale,
        "key": to_scores.mT @ _wide(given["query"]) * scale,
        "value": weights.mT @ grad,
    }
    return tuple(
        each.unflatten(-3, (given[name].size(-3), -1)).sum(-3).to(given[name].dtype)
        for name, each in grads.items()
    )


def _batch_norm(given: dict[str, Any]) -> Any:
    return aten.native_batch_norm(*given.values())


def _batch_norm_backward(given: dict[str, Any]) -> Any:
    names = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean")
    saved = (*(given[name] for name in names), given["save_var"])  # It is the inverse deviation.
    return aten.native_batch_norm_backward(*saved, True, given["epsilon"], [True] * 3)


_STAND_INS = {
    f"{name}{suffix}": function
    for names, functions in (
        (("cudnn_batch_norm", "miopen_batch_norm"), (_batch_norm, _batch_norm_backward)),
        (
            (
                "_scaled_dot_product_flash_attention",
                "_scaled_dot_product_efficient_attention",
                "_scaled_dot_product_cudnn_attention",
                "_scaled_dot_product_fused_attention_overrideable",
            ),
            (_attention, _attention_backward),
        ),
    )
    for name in names
    for suffix, function in zip(("", "_backward"), functions, strict=True)
}


def stand_in(op: str, names: Sequence[str]) -> Callable[..., Any] | None:
    """A function with the op's arguments, which are called `names`, and its first results."""
    function = _STAND_INS.get(op)
    if function is None:
        return None
    return lambda *args, **kwargs: function(dict(zip(names, args, strict=False)) | kwargs)


def layer_of(op: str) -> str | None:
    """For an op that has a stand-in, the op of the host's that torch chose it for."""
    if op not in _STAND_INS:
        return None
    return "batch_norm" if "batch_norm" in op else "scaled_dot_product_attention"
