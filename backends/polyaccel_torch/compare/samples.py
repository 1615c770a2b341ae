"""Inputs for the conformance suite's kernel checks: polyaccel's own, and torch's OpInfo samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from polyaccel_torch.compare import private
from polyaccel_torch.compare.calls import CPU, tensors_in
from polyaccel_torch.compare.sample_ops import VARIANTS, Inputs, common_ops

Sample = tuple[str, Callable[[], object]]
_READ_PER_OP, _RUN_PER_OP = 60, 6


def _backward(result: Any) -> None:
    """With gradients that differ by element, since ones would hide a kernel that mixes them up."""
    outputs = [each for each in tensors_in([result]) if each.requires_grad]
    random = torch.Generator().manual_seed(1)
    grads = [torch.randn(each.shape, generator=random, device=CPU).to(each) for each in outputs]
    torch.autograd.backward(outputs, grads)


def _forward_and_backward(compute: Callable[[torch.device], Any], device: torch.device) -> None:
    """Raise only what the host does not: not every op takes every dtype, or an empty tensor."""
    with torch.enable_grad():
        try:
            _backward(compute(device))
        except Exception as error:
            try:
                _backward(compute(CPU))
            except Exception:
                return
            raise error from None


def own_samples(dtype: str, device: torch.device) -> Iterator[Sample]:
    """Each common op, on each kind of input."""

    def compute(op: Callable[[Inputs], Any], variant: str, device: torch.device) -> Any:
        return op(Inputs(getattr(torch, dtype), device, variant))

    for (name, op), variant in itertools.product(common_ops().items(), VARIANTS):
        yield name, partial(_forward_and_backward, partial(compute, op, variant), device)


def _run_op_info(info: Any, sample: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        return type(value)(map(move, value)) if type(value) in (list, tuple) else value

    options = {name: move(value) for name, value in sample.kwargs.items()}
    options |= {"device": device} if "device" in options else {}
    return info.op(move(sample.input), *move(sample.args), **options)


def _keeps_to(dtype: torch.dtype, sample: Any) -> bool:
    """Whether it uses no other float, which the row may lack."""
    values = (sample.input, *sample.args, *sample.kwargs.values())
    used = [each for each in values if isinstance(each, torch.dtype)]
    used += [tensor.dtype for tensor in tensors_in(values)]
    return all(each == dtype for each in used if each.is_floating_point or each.is_complex)


def op_info_samples(name: str, device: torch.device) -> Iterator[Sample]:
    """A few of torch's own samples for each common op, spread over those that it has."""
    dtype, common = getattr(torch, name), common_ops()
    for info in private.op_infos():
        op = info.name.rpartition(".")[2]
        if op not in common or "sparse" in info.name or not info.supports_dtype(dtype, "cpu"):
            continue
        has_grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        made = info.sample_inputs("cpu", dtype, requires_grad=has_grad)
        samples = [each for each in itertools.islice(made, _READ_PER_OP) if _keeps_to(dtype, each)]
        if op == "batch_norm":  # For an empty batch, torch itself asks the device for float64.
            samples = [each for each in samples if each.input.numel()]
        for sample in samples[:: len(samples) // _RUN_PER_OP + 1]:
            yield op, partial(_forward_and_backward, partial(_run_op_info, info, sample), device)
