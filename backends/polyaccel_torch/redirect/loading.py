"""`torch.load`: files that were saved on a GPU, and every form of `map_location`."""

from __future__ import annotations

import threading
from typing import Any

import torch

from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.patching import Function, convert_arguments, replace, wrap
from polyaccel_torch.redirect.target import TARGET, is_cuda_name, place, true_type

_restore: Function = torch.serialization.default_restore_location


class _OldFormat(threading.local):
    """Before torch 1.6 a file's values came after its tensors, so narrowing must wait for them."""

    unfilled: list[tuple[Any, ...]] | None = None


_old_format = _OldFormat()


def install() -> None:
    # torch tries the lowest number first, and no two may be equal.
    torch.serialization.register_package(-24, lambda storage: None, _restore_on_target)
    convert_arguments(*private.SCRIPT_LOCATION, map_location=place)
    TARGET.redirection.when_imported(
        "safetensors.torch", lambda module: convert_arguments(module, "load_file", device=_as_cuda)
    )

    @wrap(*private.RESTORE_LOCATION)
    def read_map_location(original: Function, map_location: Any) -> Any:
        if isinstance(map_location, dict):
            # A file that this program saved names the real device, which its dict does not.
            real = {str(TARGET.device(k)): v for k, v in map_location.items() if _is_gpu(k)}
            real.pop("cpu", None)
            map_location = {**real, **map_location}
        return original(map_location)

    def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        on_host = self if true_type(self.device) == "cpu" else self.cpu()
        return _restore(on_host, str(place("cuda" if device is None else device)))

    replace(private.STORAGE_BASE, "cuda", cuda)
    convert_arguments(private.STORAGE_BASE, "to", device=place)

    @wrap(*private.REBUILD_TENSOR)
    def rebuild(original: Function, storage: Any, *layout: Any) -> Any:
        data = private.untyped(storage)
        if storage.dtype not in TARGET.narrower or true_type(data.device) != TARGET.kind:
            return original(storage, *layout)
        if _old_format.unfilled is None:
            return _on_host(data, storage.dtype, layout).to(data.device)
        tensor = torch.empty(layout[1], dtype=storage.dtype, device=data.device)
        _old_format.unfilled.append((tensor, data, storage.dtype, layout))
        return tensor

    @wrap(*private.OLD_FORMAT_LOAD)
    def load_old_format(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        outer, _old_format.unfilled = _old_format.unfilled, []
        try:
            loaded = original(*args, **kwargs)
            for tensor, *source in _old_format.unfilled:
                tensor.data.copy_(_on_host(*source).to(tensor.device))
            return loaded
        finally:
            _old_format.unfilled = outer


def _as_cuda(device: Any) -> Any:
    """safetensors accepts only the devices on its own list, and then moves with `Tensor.to`."""
    is_real = isinstance(device, str) and str(device).partition(":")[0] == TARGET.kind
    return f"cuda:{TARGET.index_of(device)}" if is_real and not TARGET.row.is_host else device


def _is_gpu(location: object) -> bool:
    if not isinstance(location, str) or not is_cuda_name(location):
        return False
    return TARGET.index_of(location) < TARGET.count()


def _restore_on_target(storage: Any, location: Any) -> Any:
    placed = place(location)  # Also loads the row, for a file that names its device.
    return _restore(storage, str(placed)) if is_cuda_name(location) else None


def _on_host(data: Any, dtype: torch.dtype, layout: tuple[Any, ...]) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(data.cpu(), *layout)
