"""Which framework a value belongs to, told by its type. No framework is imported to find out."""

from __future__ import annotations

from typing import NamedTuple

from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.registry import table

# Classes made at run time (a namedtuple per call) must not be kept alive without bound.
CACHE_LIMIT = 4096


class _Owner(NamedTuple):
    tensor: Framework | None
    any: Framework | None


_NOBODY = _Owner(None, None)
_owners: dict[type, _Owner] = dict.fromkeys(
    (type(None), bool, int, float, complex, str, bytes, dict, list, tuple), _NOBODY
)


def _find_owner(cls: type) -> _Owner:
    owner = _NOBODY
    for framework in table.imported_frameworks():
        is_tensor = framework.tensors.is_tensor(cls)
        if is_tensor or framework.tensors.is_module(cls):
            owner = _Owner(framework if is_tensor else None, framework)
            break
    if len(_owners) < CACHE_LIMIT:
        _owners[cls] = owner
    return owner


def framework_of_type(cls: type) -> Framework | None:
    return (_owners.get(cls) or _find_owner(cls)).tensor


def owner_of_type(cls: type) -> Framework | None:
    return (_owners.get(cls) or _find_owner(cls)).any


def framework_of(value: object) -> Framework | None:
    """The framework whose tensor `value` is; None if it is no tensor."""
    return framework_of_type(type(value))


def owner_of(value: object) -> Framework | None:
    """The framework whose tensor, model or optimizer `value` is; None if it is none of them."""
    return owner_of_type(type(value))


def row_of(tensor: object) -> DeviceSpec:
    """The row of the device that holds `tensor`."""
    framework = framework_of(tensor)
    assert framework is not None, "only a tensor has a device"
    return table.get_row(framework, framework.tensors.device_of(tensor)[0])
