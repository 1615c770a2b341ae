"""Batch norm by the statistics of the whole batch: all ranks' rows, without fillers or padding.

torch's SyncBatchNorm runs only on some devices, and knows neither fillers nor a rank's share of
the loss. This one takes plain ops, and one collective in each direction. A layer keeps its class
and its own `forward`; only its call of `functional.batch_norm` is replaced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from polyaccel.plugin import errors
from polyaccel_torch import private
from polyaccel_torch.attachments import ForwardWrapper, attach
from polyaccel_torch.layouts.private import BatchNorm

_KEY = "polyaccel_batch_norm"


class Peers(NamedTuple):
    """The ranks over which a batch is spread.

    Attributes:
        ranks: All ranks of the job, or 1 for statistics of this rank's own.
        is_counted: False on all but one of the ranks that have the same rows.
        through_host: The job's engine cannot send the device's tensors.
        current_batch: Gives the batch's `count`, `rows` and `total`, or None.
        has_padded: Tells whether any batch has had padded rows.
        share_to_apply: Gives what this pass's gradients are multiplied by at the parameters.
    """

    ranks: int
    is_counted: bool = True
    through_host: bool = False
    current_batch: Callable[[], Any] = lambda: None
    has_padded: Callable[[], bool] = lambda: False
    share_to_apply: Callable[[], float] = lambda: 1.0


def _to_send(tensor: torch.Tensor, peers: Peers, is_filler: bool) -> torch.Tensor:
    counts = peers.is_counted and not is_filler
    sent = tensor.clone() if counts else torch.zeros_like(tensor)  # Zeros even for NaN.
    return sent.cpu() if peers.through_host else sent


def _sum_gradients(grad: torch.Tensor, peers: Peers, is_filler: bool) -> torch.Tensor:
    """The ranks' gradients of one shared value, added up."""
    # Each rank's gradients are multiplied by its share only at the parameters. So the sum takes
    # each term with its share, and leaves without this rank's. The inner pass of a gradient
    # penalty stores no gradient, and has no share.
    share = 1.0 if torch.is_grad_enabled() else peers.share_to_apply()
    total: torch.Tensor = _SumOverRanks.apply(grad * share, peers, is_filler)  # type: ignore[no-untyped-call]
    return total / share if share else total


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, peers: Peers, is_filler: bool) -> torch.Tensor:
        ctx.peers, ctx.is_filler = peers, is_filler
        total = _to_send(tensor, peers, is_filler)
        if peers.ranks > 1:
            dist.all_reduce(total)
        return torch.zeros_like(tensor) if is_filler else total.to(tensor.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _sum_gradients(grad, ctx.peers, ctx.is_filler), None, None


def _per_channel(vector: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance over all ranks' `x`, and the number of its values."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, peers: Peers, is_filler: bool) -> Any:
        axes, size = [0, *range(2, x.dim())], x.numel() // x.shape[1]
        mean = x.sum(axes, dtype=torch.promote_types(x.dtype, torch.float32)) / max(size, 1)
        squares = (x - _per_channel(mean, x)).square_().sum(axes)
        own = _to_send(torch.stack([torch.full_like(mean, size), mean, squares]), peers, is_filler)
        parts = [own]
        if peers.ranks > 1:
            parts = [torch.empty_like(own) for _ in range(peers.ranks)]
            dist.all_gather(parts, own)
        # Sums of squares about each rank's own mean do not cancel, as those about zero would.
        sizes, means, squares = torch.stack(parts, 1).to(x.device)
        total = sizes.sum(0)
        mean = (sizes * means).sum(0) / total
        variance = (squares + sizes * (means - mean).square()).sum(0) / total
        ctx.peers, ctx.is_filler = peers, is_filler
        ctx.save_for_backward(x, mean, total)
        ctx.mark_non_differentiable(total)
        return mean, variance, total

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        x, mean, total = ctx.saved_tensors
        of_mean, of_variance = _sum_gradients(torch.stack(grads[:2]), ctx.peers, ctx.is_filler)
        constant, slope = _per_channel(of_mean / total, x), _per_channel(2 * of_variance / total, x)
        return torch.addcmul(constant, x - _per_channel(mean, x), slope).to(x.dtype), None, None


def _real_rows(x: torch.Tensor, batch: Any) -> int:
    if batch is None or batch.count in (0, batch.rows):
        return len(x)
    if len(x) % batch.rows:
        raise errors.UnsupportedError(
            f"This batch has {batch.rows} rows, some of them padding, and a batch norm got "
            f"{len(x)}, so it cannot tell which of those are real. Make the Loader without pad."
        )
    return int(len(x) // batch.rows * batch.count)


def _keep_if_finite(running: Any, new: Any) -> None:
    """Update the running mean and variance. One bad batch must not ruin them for good."""
    is_finite = new[1] < math.inf
    for old, values in zip(running, new, strict=True):
        old.copy_(torch.where(is_finite, values, old))


class _WholeBatchMode(TorchFunctionMode):
    """Replaces the calls of `functional.batch_norm` that use a batch's statistics."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is not functional.batch_norm or not kwargs["training"]:
            return call(*args, **kwargs or {})
        x, *running = args
        if self._peers.ranks > 1 or (self._peers.has_padded() and self._is_padded()):
            return self._normalise(x, running, **kwargs)
        if running[0] is None:
            return call(*args, **kwargs)
        updated = [statistic.clone() for statistic in running]
        output = call(x, *updated, **kwargs)
        _keep_if_finite(running, updated)
        return output

    @private.eagerly
    def _is_padded(self) -> bool:
        batch = self._peers.current_batch()
        return batch is not None and bool(0 < batch.count < batch.rows)

    @private.eagerly
    def _normalise(self, x: Any, running: list[Any], **options: Any) -> torch.Tensor:
        batch = self._peers.current_batch()
        if batch is not None and batch.total == 1 and x.numel() == batch.rows * x.shape[1]:
            functional.batch_norm(x[:1], None, None, training=True)  # One process's error.
        count, eps = _real_rows(x, batch), options["eps"]
        real = x if count == len(x) else x[:count]
        is_filler = batch is not None and batch.count == 0
        mean, variance, total = _Moments.apply(real, self._peers, is_filler)  # type: ignore[no-untyped-call]
        fixed = mean.detach(), variance.detach()
        if running[0] is not None:
            targets = fixed[0], fixed[1] * total / (total - 1)
            pairs = zip(running, targets, strict=True)
            updated = [old + (new - old) * options["momentum"] for old, new in pairs]
            _keep_if_finite(running, updated)
        weight, bias = options["weight"], options["bias"]
        weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        bias = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
        # torch's fused kernel takes statistics only as constants. These two have the values of
        # the weight and the bias, and also carry the gradients of the statistics.
        deviation = (variance + eps).sqrt()
        scale = weight * (deviation.detach() / deviation)
        shift = bias - (mean - fixed[0]) * weight / deviation
        output = functional.batch_norm(real, *fixed, scale, shift, eps=eps)
        if real is x:
            return output
        return torch.cat([output, functional.batch_norm(x[count:], *fixed, weight, bias, eps=eps)])


class _PlainForward(nn.SyncBatchNorm):
    forward = BatchNorm.forward


@cache
def _with_plain_forward(kind: type) -> type:
    """A class like `kind` whose `super().forward` is that of any other batch norm."""
    return _PlainForward if kind is nn.SyncBatchNorm else type("Plain", (kind, _PlainForward), {})


def whole_batch_forward(layer: nn.Module, peers: Peers, /, *args: Any, **kwargs: Any) -> Any:
    """Run a batch norm's `forward`, or a SyncBatchNorm's, by the statistics of all `peers`."""
    kind: Any = type(layer)
    try:
        if isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = _with_plain_forward(kind)
        with _WholeBatchMode(peers):
            return type(layer).forward(layer, *args, **kwargs)
    finally:
        if type(layer) is not kind:
            layer.__class__ = kind


@contextmanager
def _spare_buffers(layer: nn.Module) -> Iterator[None]:
    """A region whose writes to the layer's buffers are dropped."""
    buffers = private.parameters_and_buffers(layer)[1]
    kept = {name: buffer for name, buffer in buffers.items() if buffer is not None}
    buffers.update({name: buffer.clone() for name, buffer in kept.items()})
    try:
        yield
    finally:
        buffers.update(kept)


class _BatchNormForward(ForwardWrapper):
    def __init__(self, layer: Any, peers: Peers, is_recomputed: bool) -> None:
        self._has_own_forward = "forward" in vars(layer)
        super().__init__(layer)
        self._layer, self.peers, self._is_recomputed = layer, peers, is_recomputed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        if not layer.training and layer.running_mean is not None:
            return self.__wrapped__(*args, **kwargs)
        # A compiled graph updates the statistics once by itself.
        may_repeat = self._is_recomputed and not torch.compiler.is_compiling()
        if may_repeat and private.current_backward_id() >= 0:
            with _spare_buffers(layer):
                return self._run(*args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_own_forward:
            return whole_batch_forward(self._layer, self.peers, *args, **kwargs)
        with _WholeBatchMode(self.peers):
            return self.__wrapped__(*args, **kwargs)


def prepare_batch_norms(model: nn.Module, peers: Peers, *, per_rank: bool, recompute: bool) -> None:
    """Have the model's batch norms use the whole batch. It may be called again, for new layers."""
    for layer in model.modules():
        # A SyncBatchNorm with a group of its own is left to torch.
        is_ours = isinstance(layer, BatchNorm) and getattr(layer, "process_group", None) is None
        if is_ours and not vars(layer).get(_KEY):
            is_alone = per_rank and not isinstance(layer, nn.SyncBatchNorm)
            own = peers._replace(ranks=1, is_counted=True) if is_alone else peers
            attach(layer, _KEY, _BatchNormForward(layer, own, recompute))


def uses_whole_batch(layer: nn.Module) -> bool:
    """Whether the layer is a batch norm whose statistics are the same on every rank."""
    wrapper = vars(layer).get(_KEY)
    return isinstance(wrapper, _BatchNormForward) and wrapper.peers.ranks > 1
