"""Fitting tensors to a device that has no float64 or no int64."""

from __future__ import annotations

import logging
from functools import cache

import torch

from polyaccel.plugin import DeviceSpec, errors

_NARROWER = {
    "float64": {torch.float64: torch.float32, torch.complex128: torch.complex64},
    "int64": {torch.int64: torch.int32},
}


@cache
def _replacements(row: DeviceSpec, index: int) -> dict[torch.dtype, torch.dtype]:
    lacking = [pairs for name, pairs in _NARROWER.items() if not row.supports(name, index)]
    return {wide: narrow for pairs in lacking for wide, narrow in pairs.items()}


def narrowed_dtype(dtype: torch.dtype, row: DeviceSpec, index: int = 0) -> torch.dtype:
    """The dtype in which the device holds such values: `dtype` itself, unless it lacks that."""
    return _replacements(row, index).get(dtype, dtype)


def narrow(tensor: torch.Tensor, row: DeviceSpec, index: int = 0) -> torch.Tensor:
    """The tensor, where it is, in a dtype that the device has. Gradients flow through.

    Raises:
        ConversionError: A value is outside the narrower dtype's range.
    """
    dtype = narrowed_dtype(tensor.dtype, row, index)
    if dtype is tensor.dtype:
        return tensor
    result = tensor.to(dtype)
    if tensor.layout is torch.strided and not tensor.is_meta:
        lost = result != tensor if dtype is torch.int32 else result.isinf() & tensor.isfinite()
        if lost.any():
            capability = "int64" if dtype is torch.int32 else "float64"
            raise errors.ConversionError(
                f"{row.kind} has no {capability}, and {tensor[lost][0].item()} does not fit in "
                f"{dtype}. Keep this tensor on the host, or bring its values into range."
            )
    return result


def narrow_data(tensor: torch.Tensor, row: DeviceSpec, index: int) -> torch.Tensor:
    """As `narrow`, but it says once that float64 was lost, and refuses to train in less."""
    if narrowed_dtype(tensor.dtype, row, index) is tensor.dtype:
        return tensor
    if tensor.requires_grad:
        raise errors.UnsupportedError(
            f"{row.kind} has no float64, and this tensor is trained in {tensor.dtype}. Pass "
            "dtype='float32' to accept less, or keep that arithmetic on the CPU with run_on_host."
        )
    result = narrow(tensor, row, index)
    if tensor.dtype is not torch.int64:
        _announce(row.kind)
    return result


@cache
def _announce(kind: str) -> None:
    logging.getLogger("polyaccel").warning(
        "%s has no float64, so such data goes there as float32. To compute in float64, use "
        "run_on_host.",
        kind,
    )
