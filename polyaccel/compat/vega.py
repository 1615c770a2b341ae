"""vega's selection calls, answered by polyaccel. Import this module as `vega` while porting."""

from __future__ import annotations

import os

from polyaccel.devices import request, selection
from polyaccel.registry import table

__all__ = [
    "get_devices",
    "is_cpu_device",
    "is_gpu_device",
    "is_ms_backend",
    "is_npu_device",
    "is_tf_backend",
    "is_torch_backend",
    "set_backend",
]

_INITIALS = {"p": "torch", "t": "tensorflow", "m": "mindspore"}
_VEGA_NAMES = {"torch": "PYTORCH", "cuda": "GPU"}
# The variables that `set_backend` set where the operator had set none, with their values.
_exported: dict[str, str] = {}


def set_backend(backend: str | None = None, device_category: str | None = None) -> None:
    """Select, and export the result as BACKEND_TYPE and DEVICE_CATEGORY, as vega does.

    Unlike vega's, the defaults follow those variables, and then what is available. A worker
    takes the device that DEVICE_ID names.
    """
    # What an earlier call exported is no request: another framework may lack that device.
    earlier = {name: value for name, value in _exported.items() if os.environ.get(name) == value}
    for name in earlier:
        del os.environ[name]
    try:
        chosen = _select(_INITIALS.get(str(backend).lower(), backend), device_category)
    except BaseException:
        os.environ.update(earlier)
        raise
    _exported.clear()
    for name, word in (("BACKEND_TYPE", chosen.framework), ("DEVICE_CATEGORY", chosen.kind)):
        value = _VEGA_NAMES.get(word, word.upper())
        if name not in os.environ:
            _exported[name] = value
        os.environ[name] = value


def _select(framework: str | None, category: str | None) -> selection.Backend:
    """Select the device of that category that DEVICE_ID names."""
    index = request.device_id()
    if index is None or ":" in (category or ""):
        return selection.set_backend(framework, category)
    impl, _ = request.choose_framework(framework)
    asked = request.choose_device(impl, category)
    if asked.kind == request.AUTO or asked.source == request.DEVICE_VARIABLE:
        return selection.set_backend(framework, index)
    is_host = table.get_row(impl, asked.kind).is_host
    return selection.set_backend(framework, category if is_host else f"{asked.kind}:{index}")


def get_devices() -> str:
    """The selected device as text, such as "cuda:0". The index counts visible devices."""
    backend = selection.get_backend()
    return f"{backend.kind}:{backend.index}"


def is_cpu_device() -> bool:
    return selection.get_backend().row.is_host


def is_gpu_device() -> bool:
    return selection.get_backend().kind == "cuda"


def is_npu_device() -> bool:
    """True on every accelerator but CUDA's, since vega's chains of tests have no `else`."""
    return not (is_cpu_device() or is_gpu_device())


def is_torch_backend() -> bool:
    return selection.get_backend().framework == "torch"


def is_tf_backend() -> bool:
    return selection.get_backend().framework == "tensorflow"


def is_ms_backend() -> bool:
    return selection.get_backend().framework == "mindspore"
