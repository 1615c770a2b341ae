"""What can be read from a loss's graph: what it reaches, and a cross-entropy's count."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from polyaccel_torch import private

_NLL_LOSSES = ("NllLossBackward0", "NllLoss2DBackward0")
# The ops that leave a scalar's value as it is. Many loops call `loss.mean()`, for DataParallel.
_SAME_VALUE = {f"{op}Backward0" for op in ("ToCopy", "Clone", "Alias", "View", "Mean", "Sum")}
_SAME_VALUE.add(private.DDP_OUTPUTS_NODE)


class Reach(NamedTuple):
    """The tensors whose `.grad` a backward pass writes.

    Attributes:
        leaves: All that can be seen. Under FSDP they are stand-ins for the parameters.
        parameters: Those of them that are parameters, and not inputs.
        complete: No part of the graph is made only as the pass runs.
    """

    leaves: Sequence[Tensor] = ()
    parameters: Sequence[Tensor] = ()
    complete: bool = False


@functools.cache
def _leaf_node_class() -> Any:
    """The class of the nodes that store a gradient in `.grad`, which has no public name."""
    return type(get_gradient_edge(torch.zeros((), device="cpu", requires_grad=True)).node)


def reach(loss: Tensor) -> Reach:
    """Walk the whole graph. That costs a small model several percent of its step."""
    if loss.grad_fn is None:
        return Reach()
    nodes: list[Any] = [loss.grad_fn]
    leaves, seen, leaf_node = [], {None, loss.grad_fn}, _leaf_node_class()
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                if type(following) is leaf_node:
                    leaves.append(following.variable)
                else:
                    nodes.append(following)
    parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
    # A reentrant checkpoint builds its part of the graph during the backward pass.
    names = [cls.__name__ for cls in set(map(type, nodes))]
    return Reach(leaves, parameters, "CheckpointFunctionBackward" not in names)


def backward_through(loss: Tensor, change: Callable[[Any], Any]) -> None:
    """`loss.backward()`, with each leaf's gradient passed through `change`."""
    register: Any = Tensor.register_hook  # A sharded weight refuses it as a method.
    hooks = [register(leaf, change) for leaf in reach(loss).leaves]
    try:
        loss.backward()
    finally:
        for hook in hooks:
            hook.remove()


def _first_inputs(node: Any, depth: int) -> list[Any]:
    """`node`, its first input, that one's first input, and so on."""
    chain: list[Any] = []
    while node is not None and len(chain) < depth:
        chain.append(node)
        node = node.next_functions[0][0] if node.next_functions else None
    return chain


def _smoothed_nll(total: Any) -> Any:
    """The `nll_loss` node of a sum that is a cross-entropy with label smoothing; else None.

    Smoothing adds a second term, made of the same log-probabilities as the first.
    """
    first, second = (_first_inputs(node, 9) for node, _ in total.next_functions)
    softmax = next((node for node in first if node.name() == "LogSoftmaxBackward0"), None)
    is_smoothed = softmax in second and "MaskedFillBackward0" in (node.name() for node in second)
    return first[1] if is_smoothed else None


def cross_entropy_count(loss: Tensor) -> Tensor | None:
    """What the loss was divided by, if it is directly torch's mean cross-entropy."""
    node: Any = loss.grad_fn
    output = loss.output_nr
    while node is not None and node.name() in _SAME_VALUE and output == 0:
        node, output = node.next_functions[0]
    if node is not None and node.name() == "AddBackward0":
        node = _smoothed_nll(node)
    count = private.nll_divisor(node) if node is not None and node.name() in _NLL_LOSSES else None
    return count if type(count) is Tensor else None
