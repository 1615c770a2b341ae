"""The ops that training uses, each called as a program would call it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

VARIANTS = ("plain", "empty", "strided", "broadcast", "large values", "many rows")
_WIDTH = 67  # A prime, so that a kernel has a remainder after its last full tile.


class Inputs:
    """Makes an op's inputs. Calling it gives a tensor of `rows` rows, with a gradient."""

    def __init__(self, dtype: torch.dtype, device: torch.device, variant: str) -> None:
        self.dtype, self.device, self._variant = dtype, device, variant
        self.rows = {"empty": 0, "many rows": 131}.get(variant, 5)
        self._random = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> torch.Tensor:
        return self.shaped(self.rows, *(shape or (_WIDTH,)))

    def shaped(self, *shape: int) -> torch.Tensor:
        """Normal values of any shape."""
        scale = 60 if self._variant == "large values" else 1
        values = self._draw(torch.randn, shape) * scale
        return self._place(values + 1j * values.flip(-1) if self.dtype.is_complex else values)

    def between(self, low: float, high: float, *shape: int) -> torch.Tensor:
        """Values in an op's domain. `shape` is the whole shape, if given."""
        values = self._draw(torch.rand, shape or (self.rows, _WIDTH))
        return self._place(low + (high - low) * values)

    def index(self, high: int, *shape: int) -> torch.Tensor:
        """Integers below `high`, one for each row unless `shape` is given."""
        values = self._draw(partial(torch.randint, high), shape or (self.rows,))
        return values.to(self.device)

    def mask(self) -> torch.Tensor:
        return (self._draw(torch.rand, (self.rows, _WIDTH)) < 0.5).to(self.device)

    def _draw(self, draw: Callable[..., torch.Tensor], shape: tuple[int, ...]) -> torch.Tensor:
        return draw(shape, generator=self._random, device="cpu")

    def _place(self, values: torch.Tensor) -> torch.Tensor:
        has_grad = self.dtype.is_floating_point or self.dtype.is_complex
        if not has_grad:
            values = values > 0.5 if self.dtype == torch.bool else (values * 4).ceil().long()
        values = values.to(self.dtype)
        if self._variant == "strided":  # Transposed, with gaps, and not at the start of its memory.
            order = tuple(reversed(range(values.dim())))
            spaced = torch.stack([values.flip(0), values], -1).permute(*order, -1).contiguous()
            placed = spaced.to(self.device)[..., 1].permute(order)
        elif self._variant == "broadcast":
            placed = values[:1].to(self.device).expand(values.shape)
        else:
            placed = values.to(self.device)
        return placed.detach().requires_grad_(has_grad)


Op = Callable[[Inputs], Any]

_OF_ANY_VALUE = """
    abs neg sign sgn exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc sigmoid ceil
    floor round trunc frac square clone isnan isinf isfinite logical_not bitwise_not signbit
    nan_to_num relu relu6 gelu silu mish elu selu celu leaky_relu softplus softsign softshrink
    hardshrink hardtanh hardsigmoid hardswish logsigmoid normalize tril triu zeros_like ones_like
    nonzero count_nonzero median
"""
_OF_POSITIVES = "log log2 log10 log1p sqrt rsqrt reciprocal lgamma digamma"
_OF_FRACTIONS = "asin acos atanh erfinv logit"
_OF_TWO = """
    add sub mul maximum minimum fmax fmin atan2 hypot copysign logaddexp eq ne lt le gt ge isclose
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor cosine_similarity
    pairwise_distance cdist mse_loss l1_loss smooth_l1_loss huber_loss
"""
_BY_A_POSITIVE = "div remainder fmod floor_divide xlogy"
_WITH_A_NUMBER = "add sub rsub mul div pow remainder fmod eq ne lt le gt ge clamp_min clamp_max"
_REDUCTIONS = "sum nansum mean prod amax amin max min argmax argmin all any var std var_mean"
_ALONG_A_DIMENSION = """
    cumsum cumprod cummax cummin logcumsumexp logsumexp softmax log_softmax sort argsort aminmax
"""


def _function(name: str) -> Any:
    return getattr(functional, name, None) or getattr(torch, name)


def _family(names: str, call: Callable[[Any, Inputs], Any], suffix: str = "") -> dict[str, Op]:
    return {name + suffix: partial(call, _function(name)) for name in names.split()}


def _in_place(x: Inputs) -> None:
    with torch.no_grad():
        y = x().clone()
        y.add_(x(), alpha=2).mul_(x()).sub_(x()).clamp_(-3, 3).masked_fill_(x.mask(), 1)
        y[:, 1::2].fill_(2)
        y[:, ::3].zero_()
        y[:, :9].copy_(x(9))
        y.div_(x.between(1, 2)).tanh_().neg_().exp_().sqrt_().sigmoid_().relu_()


def _steps(optimizer: Any, x: Inputs, **options: Any) -> None:
    """Two, since the first only fills the optimizer's state."""
    weights = [x().detach().contiguous(), x(3, 2).detach().contiguous()]
    stepper = optimizer(weights, lr=0.1, weight_decay=0.1, **options)
    for _ in range(2):
        for weight in weights:
            weight.grad = x(*weight.shape[1:]).detach().contiguous()
        torch.nn.utils.clip_grad_norm_(weights, 9.0, foreach=options.get("foreach"))
        stepper.step()


def _recurrent(cell: Any, gates: int, x: Inputs) -> Any:
    state = (x(8), x(8)) if gates == 4 else x(8)
    weights = (x.shaped(8 * gates, 9), x.shaped(8 * gates, 8))
    return cell(x(9), state, *weights, x.shaped(8 * gates), x.shaped(8 * gates))


def _batch_norm(x: Inputs, training: bool) -> Any:
    mean, variance = (x.between(0.5, 2, 4).detach().contiguous() for _ in range(2))
    images = x.shaped(x.rows + 1, 4, 9, 7)  # For none, torch itself asks the device for float64.
    return functional.batch_norm(images, mean, variance, x.shaped(4), x.shaped(4), training)


def _layers() -> dict[str, Op]:
    f = functional
    return {
        "linear": lambda x: f.linear(x(), x.shaped(33, _WIDTH), x.shaped(33)),
        "conv1d": lambda x: f.conv1d(x(4, 19), x.shaped(6, 4, 3), x.shaped(6), dilation=2),
        "conv2d": lambda x: f.conv2d(x(4, 9, 7), x.shaped(6, 4, 3, 3), x.shaped(6), padding=1),
        "conv2d, depthwise": lambda x: f.conv2d(
            x(4, 9, 7), x.shaped(4, 1, 3, 2), None, 2, groups=4
        ),
        "conv3d": lambda x: f.conv3d(x(2, 4, 5, 3), x.shaped(3, 2, 2, 2, 2)),
        "conv_transpose2d": lambda x: f.conv_transpose2d(x(4, 5, 3), x.shaped(4, 3, 3, 3), None, 2),
        "max_pool2d": lambda x: f.max_pool2d(x(4, 9, 7), 3, 2, 1),
        "max_pool3d": lambda x: f.max_pool3d(x(2, 4, 5, 4), 2),
        "avg_pool2d": lambda x: f.avg_pool2d(x(4, 9, 7), 3, 2, 1, count_include_pad=False),
        "avg_pool3d": lambda x: f.avg_pool3d(x(2, 4, 5, 4), 2),
        "adaptive_avg_pool2d": lambda x: f.adaptive_avg_pool2d(x(4, 9, 7), (4, 3)),
        "adaptive_max_pool2d": lambda x: f.adaptive_max_pool2d(x(4, 9, 7), (4, 3)),
        "interpolate": lambda x: [
            f.interpolate(x(2, 5, 4), scale_factor=2, mode=mode)
            for mode in ("nearest", "bilinear", "bicubic")
        ],
        "interpolate, 1d": lambda x: f.interpolate(x(2, 9), scale_factor=2, mode="linear"),
        "grid_sample": lambda x: f.grid_sample(
            x(2, 5, 4), x.between(-1, 1, x.rows, 3, 3, 2), align_corners=False
        ),
        "pad": lambda x: [
            f.pad(x(2, 5, 4), (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate")
        ],
        "pixel_shuffle": lambda x: f.pixel_shuffle(x(8, 3, 3), 2),
        "unfold": lambda x: f.unfold(x(2, 5, 4), 2),
        "batch_norm": partial(_batch_norm, training=True),
        "batch_norm, evaluating": partial(_batch_norm, training=False),
        "layer_norm": lambda x: f.layer_norm(x(), [_WIDTH], x.shaped(_WIDTH), x.shaped(_WIDTH)),
        "group_norm": lambda x: f.group_norm(x(4, 9, 7), 2, x.shaped(4), x.shaped(4)),
        "instance_norm": lambda x: f.instance_norm(x.shaped(x.rows + 1, 4, 9, 7)),
        "rms_norm": lambda x: f.rms_norm(x(), [_WIDTH], x.shaped(_WIDTH), 1e-5),
        "embedding": lambda x: f.embedding(x.index(9, x.rows, 7), x.shaped(9, 16), padding_idx=1),
        "gelu, by tanh": lambda x: f.gelu(x(), approximate="tanh"),
        "glu": lambda x: f.glu(x(34)),
        "prelu": lambda x: f.prelu(x(4, 9), x.shaped(4)),
        "softmax, masked": lambda x: x().masked_fill(x.mask(), -torch.inf).softmax(-1),
        "scaled_dot_product_attention": lambda x: [
            f.scaled_dot_product_attention(x(2, 9, 16), x(2, 9, 16), x(2, 9, 16), is_causal=causal)
            for causal in (False, True)
        ],
        "lstm_cell": partial(_recurrent, torch.lstm_cell, 4),
        "gru_cell": partial(_recurrent, torch.gru_cell, 3),
        "cross_entropy": lambda x: f.cross_entropy(x(9), x.index(9), ignore_index=2),
        "cross_entropy, 2d": lambda x: f.cross_entropy(x(5, 4, 3), x.index(5, x.rows, 4, 3)),
        "nll_loss": lambda x: f.nll_loss(x(9), x.index(9), reduction="none"),
        "kl_div": lambda x: f.kl_div(x(), x.between(0.1, 1), reduction="sum"),
        "binary_cross_entropy": lambda x: f.binary_cross_entropy(
            x.between(0.1, 0.9), x.between(0, 1)
        ),
        "binary_cross_entropy_with_logits": lambda x: f.binary_cross_entropy_with_logits(
            x(), x.between(0, 1)
        ),
    }


def _tensor_ops() -> dict[str, Op]:
    t = torch
    return {
        "mm": lambda x: x() @ x.shaped(_WIDTH, 33),
        "bmm": lambda x: x(7, 19) @ x(19, 9),
        "mv": lambda x: x() @ x.shaped(_WIDTH),
        "dot": lambda x: x.shaped(_WIDTH) @ x.shaped(_WIDTH),
        "addmm": lambda x: t.addmm(x(9), x(), x.shaped(_WIDTH, 9), beta=2, alpha=3),
        "baddbmm": lambda x: t.baddbmm(x(7, 9), x(7, 19), x(19, 9), beta=2, alpha=3),
        "addcmul": lambda x: t.addcmul(x(), x(), x(), value=2),
        "addcdiv": lambda x: t.addcdiv(x(), x(), x.between(1, 2), value=2),
        "lerp": lambda x: t.lerp(x(), x(), 0.3),
        "pow": lambda x: t.pow(x.between(0.5, 2), x.between(0, 2)),
        "add, broadcast": lambda x: x(1) + x.shaped(_WIDTH),
        "mul, broadcast": lambda x: x(1) * x.shaped(_WIDTH),
        "clamp": lambda x: x().clamp(-1, 2),
        "where": lambda x: t.where(x.mask(), x(), x()),
        "masked_fill": lambda x: x().masked_fill(x.mask(), 1),
        "masked_select": lambda x: x().masked_select(x.mask()),
        "masked_scatter": lambda x: x().masked_scatter(x.mask(), x()),
        "vector_norm": lambda x: [t.linalg.vector_norm(x(), order) for order in (1, 2, t.inf)],
        "topk": lambda x: x().topk(7),
        "kthvalue": lambda x: x().kthvalue(7),
        "cat": lambda x: t.cat([x(), x(3)], 1),
        "stack": lambda x: t.stack([x(), x()], 1),
        "split": lambda x: x().split(30, 1),
        "select": lambda x: (x()[:, 3], x()[:, 2:9:2]),
        "flip": lambda x: x().flip(0, 1),
        "roll": lambda x: x().roll(3, 1),
        "repeat": lambda x: x().repeat(2, 3),
        "repeat_interleave": lambda x: x().repeat_interleave(x.index(3), 0),
        "diag_embed": lambda x: x(7).diag_embed(),
        "__getitem__": lambda x: x()[:, x.index(_WIDTH, 9)],
        "index_select": lambda x: x().index_select(1, x.index(_WIDTH, 9)),
        "index_add": lambda x: x().index_add(1, x.index(4, 9), x(9)),
        "index_fill": lambda x: x().index_fill(1, x.index(_WIDTH, 9), 1),
        "index_put": lambda x: x.shaped(4, _WIDTH).index_put((x.index(4),), x(), accumulate=True),
        "gather": lambda x: x().gather(1, x.index(_WIDTH, x.rows, 9)),
        "scatter": lambda x: x().scatter(1, x.index(_WIDTH, x.rows, 1), x(1)),
        "scatter_add": lambda x: x().scatter_add(1, x.index(4, x.rows, 9), x(9)),
        "scatter_reduce": lambda x: x().scatter_reduce(1, x.index(4, x.rows, 9), x(9), "amax"),
        "unique": lambda x: x().detach().unique(return_counts=True),
        "searchsorted": lambda x: t.searchsorted(x().contiguous().sort()[0], x(9).contiguous()),
        "bincount": lambda x: x.index(9).bincount(),
        "one_hot": lambda x: functional.one_hot(x.index(9), 9),
        "isin": lambda x: t.isin(x.index(9), x.index(9, 3)),
        "to": lambda x: (x().float(), x().bool(), x.index(9).to(x.dtype), x.between(0, 9).int()),
        "arange": lambda x: t.arange(1, 40, 3, dtype=x.dtype, device=x.device),
        "linspace": lambda x: t.linspace(0, 64, 17, dtype=x.dtype, device=x.device),
        "full": lambda x: t.full((x.rows, 7), 1, dtype=x.dtype, device=x.device),
        "eye": lambda x: t.eye(7, dtype=x.dtype, device=x.device),
        "ops in place": _in_place,
    }


def common_ops() -> dict[str, Op]:
    """By name. A name without a comma is torch's own, under which OpInfo may have samples too."""
    extras: dict[str, dict[str, Any]] = {"AdamW": {}, "Adam": {}, "SGD": {"momentum": 0.9}}
    optimizers = {
        f"{name}, {style}": partial(_steps, getattr(torch.optim, name), foreach=foreach, **extra)
        for name, extra in extras.items()
        for style, foreach in (("looped", False), ("foreach", True))
    }
    return {
        **_family(_OF_ANY_VALUE, lambda f, x: f(x())),
        **_family(_OF_POSITIVES, lambda f, x: f(x.between(0.05, 9))),
        **_family(_OF_FRACTIONS, lambda f, x: f(x.between(0.05, 0.95))),
        **_family(_OF_TWO, lambda f, x: f(x(), x())),
        **_family(_BY_A_POSITIVE, lambda f, x: f(x(), x.between(0.5, 3))),
        **_family(_WITH_A_NUMBER, lambda f, x: f(x(), 3), ", with a number"),
        **_family(_REDUCTIONS, lambda f, x: f(x())),
        **_family(_REDUCTIONS, lambda f, x: (f(x(), 0), f(x(), 1)), ", of a dimension"),
        **_family(_ALONG_A_DIMENSION, lambda f, x: (f(x(), dim=0), f(x(), dim=1))),
        **_tensor_ops(),
        **_layers(),
        **optimizers,
    }
