"""`torch.load`: files that were saved on a GPU, and every form of `map_location`."""

from __future__ import annotations

from typing import Any

import torch

from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.patching import Function, convert_arguments, replace, wrap
from polyaccel_torch.redirect.target import TARGET, is_cuda_name, place, true_type

_restore = torch.serialization.default_restore_location


def install() -> None:
    # torch tries the lowest number first, and no two may be equal.
    torch.serialization.register_package(-24, lambda storage: None, _restore_on_target)
    convert_arguments(*private.SCRIPT_LOCATION, map_location=place)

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

    @wrap(*private.REBUILD_TENSOR)
    def rebuild(original: Function, storage: Any, *layout: Any) -> Any:
        data = private.untyped(storage)
        if storage.dtype not in TARGET.narrower or true_type(data.device) != TARGET.kind:
            return original(storage, *layout)
        return _rebuild_narrowed(data, storage.dtype, layout)


def _is_gpu(location: object) -> bool:
    if not isinstance(location, str) or not is_cuda_name(location):
        return False
    return TARGET.index_of(location) < TARGET.count()


def _restore_on_target(storage: Any, location: Any) -> Any:
    placed = place(location)  # Also loads the row, for a file that names its device.
    if not is_cuda_name(location):
        return None
    # As torch does for CUDA: the old format fills its storages only after the whole file is read.
    return _restore(storage, str(placed))


def _rebuild_narrowed(data: Any, dtype: torch.dtype, layout: tuple[Any, ...]) -> Any:
    on_host = torch.empty(0, dtype=dtype, device="cpu").set_(data.cpu(), *layout)
    return on_host.to(data.device)
