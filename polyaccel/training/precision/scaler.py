"""Dynamic loss scaling, and the training step around it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from polyaccel.base.tracing import untraced
from polyaccel.devices.selection import get_backend
from polyaccel.distributed.collectives import all_reduce
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.job.group import get_world_size
from polyaccel.plugin.gradients import Tensor
from polyaccel.plugin.precision import Cell, Precision, Scaling
from polyaccel.tensors.gradients import rules
from polyaccel.tensors.gradients.clipping import Mode, check_options, clip_found, measure_found
from polyaccel.tensors.gradients.inputs import (
    GradSet,
    ParamGrads,
    TreeGrads,
    matching_params,
    open_gradients,
    part_of,
)
from polyaccel.training.precision.accumulation import Accumulation
from polyaccel.training.precision.regions import resolve, warn_if_precision_unused

# A scale that reached 0 or infinity could never come back.
MIN_SCALE, MAX_SCALE = 2.0**-24, 2.0**64
# Steps are counted in float32.
_MAX_INTERVAL = 2**24


class Step(NamedTuple):
    """What `LossScaler.step` returns.

    Attributes:
        norm: The norm of the unscaled gradients before clipping, as a native scalar.
        stepped: Whether the optimizer stepped. It is the same on every rank.
    """

    norm: Tensor
    stepped: bool


class Unscaled(NamedTuple):
    """What `LossScaler.unscale` returns.

    Attributes:
        grads: The true gradients, clipped.
        norm: Their norm before clipping, as a native scalar.
        finite: Whether to apply them, as a native scalar.
    """

    grads: Any
    norm: Tensor
    finite: Tensor


class _Settings(NamedTuple):
    part: Precision
    vendor: Scaling | None
    enabled: bool
    growth_interval: int
    growth_factor: float
    backoff_factor: float


def _require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise InvalidValueError(f"LossScaler's {name} must be {expected}, but is {value!r}.")


def _check_scale(name: str, scale: float) -> float:
    _require(MIN_SCALE <= scale <= MAX_SCALE, name, scale, "from 2**-24 to 2**64")
    return float(scale)


class LossScaler:
    """Scales the loss so that small fp16 gradients survive, and finds the scale as it goes.

    A step that overflows on any rank is skipped on all, and the scale is lowered. In any other
    precision nothing is scaled and the same calls work. It belongs to the backend that is
    selected when it is made. In JAX it is a pytree: pass it into a jitted step, and return it.

    Args:
        precision: As for `autocast`. Scaling is on for "fp16".
        initial_scale: The first scale.
        growth_interval: The scale grows after this many steps in a row without an overflow.
        growth_factor: What it is then multiplied by.
        backoff_factor: What an overflow multiplies it by.
    """

    def __init__(
        self,
        precision: str | None = None,
        *,
        initial_scale: float = 2.0**16,
        growth_interval: int = 2000,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
    ) -> None:
        scale = _check_scale("initial_scale", initial_scale)
        in_range = 1 <= growth_interval <= _MAX_INTERVAL
        _require(in_range, "growth_interval", growth_interval, "from 1 to 2**24")
        _require(1 <= growth_factor < math.inf, "growth_factor", growth_factor, "1 or more")
        _require(0 < backoff_factor <= 1, "backoff_factor", backoff_factor, "above 0, up to 1")
        backend = get_backend()
        part = backend.impl.precision
        enabled = resolve(backend, precision) == "fp16"
        vendor = part.scaling(backend.row) if enabled else None
        settings = _Settings(part, vendor, enabled, growth_interval, growth_factor, backoff_factor)
        self._start(settings, (part.cell(scale), part.cell(0.0)))
        part.register(type(self), LossScaler._split, type(self)._join)

    def _start(self, settings: _Settings, cells: Sequence[Cell]) -> None:
        self._settings = settings
        self._scale, self._good_steps = cells
        self._pending = Accumulation()

    def _split(self) -> tuple[Sequence[Cell], object]:
        return (self._scale, self._good_steps), self._settings

    @classmethod
    def _join(cls, settings: Any, cells: Sequence[Cell]) -> LossScaler:
        scaler = cls.__new__(cls)
        scaler._start(settings, cells)
        return scaler

    @property
    def enabled(self) -> bool:
        """Whether the loss is scaled."""
        return self._settings.enabled

    @property
    def loss_scale(self) -> float:
        """The current scale; 1 when scaling is off."""
        return float(self._scale.read()) if self.enabled else 1.0

    @untraced
    def scale(self, loss: Tensor) -> Tensor:
        """The loss to differentiate."""
        part = part_of(loss)
        if part is None or part.kind(loss) != "real":
            raise InvalidTypeError(
                f"The loss must be a floating tensor, not this {type(loss).__name__}."
            )
        warn_if_precision_unused()
        if not self.enabled:
            return loss
        scale = self._scale.read()
        # The product of an fp16 loss would overflow at once.
        wide = part.magnitude(loss)
        loss = part.convert(loss, wide)
        vendor = self._settings.vendor
        return vendor.scale(loss, scale) if vendor else loss * part.convert(scale, wide)

    @untraced
    def unscale(
        self,
        grads: Any,
        *,
        clip: float | None = None,
        mode: Mode = "norm",
        norm_type: float = 2.0,
        params: Any = None,
    ) -> Unscaled:
        """Unscale and clip the gradients of a scaled loss, and update the scale.

        Call it once for each step, and apply the gradients only if they are `finite`. The
        arguments are those of `clip_grad`, with `clip` as the threshold. Micro-batches that were
        given to `backward` are averaged.
        """
        limit, p = check_options(math.inf if clip is None else clip, mode, norm_type)
        found = open_gradients(grads)
        held = found.params is not None
        weights = matching_params(found, params) if mode == "agc" and not held else ()
        accepted = self._divide(found, self._pending.finish() or 1.0)
        options = rules.Options(mode, p, False, held)
        clipped, norm = _clip_or_measure(found, None if clip is None else limit, options, weights)
        finite = norm < math.inf
        if self.enabled:
            finite = finite if accepted else finite & False
            part = found.part
            agreed = self._settings.part.traced_steps_agree and found.is_traced()
            if get_world_size() > 1 and not agreed:
                flag = finite if part is None else _as_number(part, finite, norm)
                finite = all_reduce(flag, "min") > 0
            self._update(finite)
        return Unscaled(found.rebuild(clipped), norm, finite)

    def backward(self, loss: Tensor, *, weight: float | None = None) -> None:
        """Add a micro-batch's gradient to the parameters (torch). Give the last one to `step`.

        Args:
            loss: The mean over the micro-batch.
            weight: How many samples or tokens that mean covers. Micro-batches and ranks then
                weigh as in one large batch. With None they all weigh the same.
        """
        self._backward(loss, weight, last=False)

    def step(
        self,
        loss: Tensor,
        optimizer: Any,
        *,
        clip: float | None = None,
        weight: float | None = None,
        mode: Mode = "norm",
        norm_type: float = 2.0,
        model: Any = None,
    ) -> Step:
        """Scale, run backward, unscale, clip, step, update the scale and clear the gradients.

        This is for torch. With scaling off it never waits for the device to look for an overflow.

        Args:
            loss: As for `backward`.
            optimizer: An optimizer, or a list of them, which are clipped and skipped together.
            clip: The threshold for `clip_grad`; None clips nothing.
            weight: As for `backward`.
            mode: As for `clip_grad`.
            norm_type: As for `clip_grad`.
            model: Needed only if it clips its own sharded gradients, as the first FSDP does.
        """
        limit, p = check_options(math.inf if clip is None else clip, mode, norm_type)
        optimizers = optimizer if isinstance(optimizer, (list, tuple)) else (optimizer,)
        if not optimizers or not all(hasattr(each, "step") for each in optimizers):
            raise InvalidTypeError(
                f"step needs a torch optimizer or a list of them, not {type(optimizer).__name__}. "
                "In other frameworks, differentiate scaler.scale(loss) and call scaler.unscale."
            )
        self._backward(loss, weight, last=True)
        total = self._pending.finish()
        found = open_gradients(optimizer)
        if total and not found.grads:
            raise InvalidValueError(
                "The loss gave none of the optimizer's parameters a gradient. Make the optimizer "
                "from the model's parameters after moving or sharding it, before the forward pass."
            )
        if model is not None and found.part is not None:
            found.own_clip = found.part.own_clip(model) or found.own_clip

        accepted = self._divide(found, total or 1.0)
        options = rules.Options(mode, p, False, True)
        _, norm = _clip_or_measure(found, None if clip is None else limit, options, ())
        stepped = total > 0
        if self.enabled and stepped:
            stepped = accepted and bool(norm < math.inf)
            if get_world_size() > 1:
                stepped = bool(all_reduce(int(stepped), "min"))
            self._update(stepped)
        for each in optimizers:
            if stepped:
                each.step()
            self._settings.part.zero_grad(each)
        return Step(norm, stepped)

    def _backward(self, loss: Tensor, weight: float | None, last: bool) -> None:
        scaled = self.scale(loss)
        share = self._pending.add(weight, last)
        try:
            if share:
                self._settings.part.backward(scaled if share == 1 else scaled * share)
            else:
                self._settings.part.backward_nothing(scaled)
        except BaseException:  # A caller who goes on, as after running out of memory.
            self._pending.undo()
            raise

    def _divide(self, found: GradSet, total: float) -> bool:
        """Divide the gradients by the scale and by `total`. False if the vendor saw an overflow."""
        settings = self._settings
        accepted = True
        divisor = self._scale.read() if settings.enabled else 1.0
        if isinstance(found, ParamGrads):
            if settings.vendor:
                accepted, divisor = settings.vendor.unscale(found.items, divisor), 1.0
                # It may have replaced a sparse gradient.
                found.grads = [param.grad for param in found.params or ()]
            if divisor * total != 1:
                settings.part.multiply_grads(found.items, 1 / (divisor * total))
        elif isinstance(found, TreeGrads) and found.part and (settings.enabled or total != 1):
            grads = [found.part.canonical(grad) for grad in found.grads]
            found.grads = found.part.run(rules.multiply, None, grads, 1 / (divisor * total))
        return accepted

    def _update(self, finite: Any) -> None:
        settings = self._settings
        choose = settings.part.choose
        scale = self._scale.read()
        good = choose(finite, self._good_steps.read() + 1, 0.0)
        grow = good >= settings.growth_interval
        scale = choose(grow, scale * settings.growth_factor, scale)
        scale = choose(finite, scale, scale * settings.backoff_factor)
        scale = choose(scale > MAX_SCALE, MAX_SCALE, choose(scale < MIN_SCALE, MIN_SCALE, scale))
        self._scale.write(scale)
        self._good_steps.write(choose(grow, 0.0, good))

    def state_dict(self) -> dict[str, float]:
        """The state, as plain numbers. The keys are the same with scaling on and off."""
        return {"scale": float(self._scale.read()), "good_steps": int(self._good_steps.read())}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restore what `state_dict` returned, on any framework."""
        expected = {"scale", "good_steps"}
        _require(set(state) == expected, "state", state, "a dict of 'scale' and 'good_steps'")
        scale, good_steps = _check_scale("scale", state["scale"]), float(state["good_steps"])
        _require(good_steps >= 0, "good_steps", good_steps, "0 or more")
        self._scale.write(scale)
        self._good_steps.write(good_steps)


def _as_number(part: Any, flag: Tensor, like: Tensor) -> Tensor:
    return part.where(flag, part.convert(1.0, like), part.convert(0.0, like))


def _clip_or_measure(
    found: GradSet, limit: Tensor | None, options: rules.Options, params: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    if limit is None:
        return found.grads, measure_found(found, options.norm_type)
    return clip_found(found, limit, options, params)
