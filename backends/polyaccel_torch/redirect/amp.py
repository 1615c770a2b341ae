"""Mixed precision. Left alone, CUDA's autocast and scaler would turn themselves off."""

from __future__ import annotations

import pkgutil
import sys
from typing import Any

import torch

from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.patching import Function, convert_arguments, replace, wrap
from polyaccel_torch.redirect.target import TARGET, is_cuda_name, kind_for, note

_CAPABILITY = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def install() -> None:
    _patch_autocast()
    _patch_scaler()
    convert_arguments(*private.AUTOCAST_CAST, device_type=kind_for)


def _patch_autocast() -> None:
    # Each of these means CUDA when it is given no device type.
    true_is_enabled, true_get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    true_set_dtype = torch.set_autocast_dtype

    def is_enabled(device_type: str = "cuda") -> bool:
        return true_is_enabled(_kind_if_known(device_type))

    def get_dtype(device_type: str = "cuda") -> torch.dtype:
        kind = _kind_if_known(device_type)
        return true_get_dtype(kind if true_is_enabled(kind) else device_type)

    private.constant_when_compiled(is_enabled)  # As dynamo treats the originals.
    private.constant_when_compiled(get_dtype)
    replace(torch, "is_autocast_enabled", is_enabled)
    replace(torch, "get_autocast_dtype", get_dtype)
    replace(torch, "get_autocast_gpu_dtype", lambda: get_dtype())
    replace(torch, "set_autocast_gpu_dtype", lambda dtype: true_set_dtype(TARGET.row.kind, dtype))

    def set_for_row(original: Function, /, *args: Any) -> None:
        is_cuda = len(args) == 1 or args[0] == "cuda"
        if is_cuda and TARGET.redirection.is_program(sys._getframe(2)):
            args = (TARGET.row.kind, args[-1])
        original(*args)

    wrap(torch, "set_autocast_enabled")(set_for_row)
    wrap(torch, "set_autocast_dtype")(set_for_row)

    @wrap(torch.autocast, "__init__")
    def make_autocast(
        original: Function,
        self: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if isinstance(device_type, str) and _means_cuda(device_type):
            device_type, dtype = TARGET.row.kind, dtype or get_dtype()
            enabled = enabled and dtype in _CAPABILITY and _check_precision(dtype)
        original(self, device_type, dtype, enabled, cache_enabled)


def _means_cuda(device: object) -> bool:
    """Also for `x.device.type`, which the program has read from a tensor on the device."""
    return is_cuda_name(getattr(device, "cuda_name", device))


def _kind_if_known(device_type: str) -> str:
    """torch asks this of CUDA at any time, and the asking must not start a device."""
    return TARGET.row.kind if device_type == "cuda" and "row" in vars(TARGET) else device_type


def _check_precision(dtype: torch.dtype) -> bool:
    if not TARGET.count():  # As on a machine whose GPUs are hidden.
        return False
    if not (TARGET.supports("autocast") and TARGET.supports(_CAPABILITY[dtype])):
        raise TARGET.redirection.refusal(
            f"Autocast to {dtype}", "Choose another precision in the program, or float32."
        )
    note("redirected", "autocast")
    return True


def _patch_scaler() -> None:
    @wrap(torch.amp.GradScaler, "__init__")
    def make_scaler(
        original: Function, self: Any, device: str = "cuda", *args: Any, **settings: Any
    ) -> None:
        if not _means_cuda(device) or not TARGET.count():
            original(self, device, *args, **settings)
            return
        row = TARGET.row
        original(self, row.kind, *args, **settings)
        if not self.is_enabled():
            return
        note("redirected", "GradScaler")
        if row.scaler and row.needs_scaler() and type(self).__module__.startswith("torch."):
            state = self.state_dict()
            self.__class__ = pkgutil.resolve_name(row.scaler)
            keys = ("growth_factor", "backoff_factor", "growth_interval")
            self.__init__(init_scale=state["scale"], **{key: state[key] for key in keys})
