"""vega's selection calls, answered by polyaccel. Import this module as `vega` while porting."""

from __future__ import annotations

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


def set_backend(backend: str | None = None, device_category: str | None = None) -> None:
    """Select, with vega's argument names. Unlike vega's, the defaults overwrite no variable."""
    selection.set_backend(_INITIALS.get(str(backend).lower(), backend), device_category)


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
