"""vega's selection calls, answered by polyaccel. Import this module as `vega` while porting."""

from __future__ import annotations

import os

from polyaccel.devices import selection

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

    Unlike vega's, the defaults follow those variables, and then what is available.
    """
    # What an earlier call exported is no request: another framework may lack that device.
    earlier = {name: value for name, value in _exported.items() if os.environ.get(name) == value}
    for name in earlier:
        del os.environ[name]
    try:
        chosen = selection.set_backend(
            _INITIALS.get(str(backend).lower(), backend), device_category
        )
    except BaseException:
        os.environ.update(earlier)
        raise
    _exported.clear()
    for name, word in (("BACKEND_TYPE", chosen.framework), ("DEVICE_CATEGORY", chosen.kind)):
        value = _VEGA_NAMES.get(word, word.upper())
        if name not in os.environ:
            _exported[name] = value
        os.environ[name] = value


def get_devices() -> str:
    """The selected device as text, such as "cuda:0". The index counts visible devices."""
    backend = selection.get_backend()
    return f"{backend.kind}:{backend.index}"


def is_cpu_device() -> bool:
    return selection.get_backend().kind == "cpu"


def is_gpu_device() -> bool:
    return selection.get_backend().kind == "cuda"


def is_npu_device() -> bool:
    return selection.get_backend().kind == "npu"


def is_torch_backend() -> bool:
    return selection.get_backend().framework == "torch"


def is_tf_backend() -> bool:
    return selection.get_backend().framework == "tensorflow"


def is_ms_backend() -> bool:
    return selection.get_backend().framework == "mindspore"
