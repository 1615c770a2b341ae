"""Turning one framework's array into another's.

Arrays go through NumPy on the host, unless both frameworks are on one kind of accelerator. There
they go by DLPack, several of whose inputs abort the process (a misaligned buffer, negative strides)
or come out silently wrong. So the source makes a plain array of its tensor, the target copies that,
and each waits for its own work: no memory stays shared, and no two streams can race.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from polyaccel.base import dtypes
from polyaccel.devices.selection import Backend
from polyaccel.errors import ConversionError, InvalidValueError, UnsupportedError
from polyaccel.plugin import Array, DType, Framework, Placement
from polyaccel.registry import table

# What every version of DLPack carries, and torch can find the range of.
_LENDABLE = {*dtypes.NUMPY_NAMES, "bfloat16"} - {"uint64"}


def parse_dtype(dtype: object) -> DType | None:
    """The dtype for a name or any framework's dtype object; None for any other object."""
    if isinstance(dtype, str):
        return dtypes.by_name(dtype)
    parsed = (framework.tensors.parse_dtype(dtype) for framework in table.imported_frameworks())
    return next((found for found in parsed if found is not None), None)


def parse_float_dtype(dtype: Any, backend: Backend) -> DType:
    """A floating dtype that the device can hold, from a name or any framework's dtype object."""
    parsed = parse_dtype(dtype)
    if parsed is None or not dtypes.is_floating(parsed):
        raise InvalidValueError(
            f"dtype casts floating leaves, so it must be a floating type such as 'float32' or "
            f"'bfloat16', not {dtype!r}."
        )
    if backend.impl.tensors.storable(parsed) != parsed or (
        parsed == np.float64 and not backend.supports("float64")
    ):
        raise UnsupportedError(
            f"{backend}, as it is configured, cannot hold {parsed.name}. Use 'float32'."
        )
    return parsed


def _default_float(target: Framework, to: Placement) -> DType:
    dtype = target.tensors.default_float()
    if dtype == np.float64 and "float64" in to.lacks:
        raise UnsupportedError(
            f"{target.name} is set to compute in float64, which {to.row.kind} does not have. Pass "
            "dtype='float32' to accept less, or keep that arithmetic on the CPU with run_on_host."
        )
    return dtype


def _target_dtype(dtype: DType, target: Framework, to: Placement) -> DType:
    wanted = dtype.newbyteorder("=") if not dtype.isnative else dtype
    if to.dtype is not None and dtypes.is_floating(dtype):
        return to.dtype
    if wanted == np.float64:
        return _default_float(target, to)
    if wanted == np.complex128 and to.dtype != np.float64:
        wanted = np.result_type(np.complex64, _default_float(target, to))
    if "int64" in to.lacks and wanted.kind in "iu" and wanted.itemsize == 8:
        wanted = np.dtype(f"{wanted.kind}4")
    stored = target.tensors.storable(wanted)
    if stored is None:
        raise ConversionError(
            f"{target.name} has no dtype for {dtype.name} values. Cast them first, or, if they "
            "are floating, pass dtype='float32'."
        )
    return stored


def _check_fits(values: Any, old: DType, new: DType, target: Framework) -> None:
    if new.kind in "iu" and 0 not in values.shape:
        limits = np.iinfo(new)
        for value in (int(values.min()), int(values.max())):
            if not limits.min <= value <= limits.max:
                raise ConversionError(
                    f"{target.name} holds {old.name} values as {new.name} here, and {value} does "
                    "not fit. Keep the array in NumPy, or turn on the framework's 64-bit types if "
                    "the device has them."
                )


def _cast(array: Array, dtype: DType, target: Framework) -> Array:
    if array.dtype == dtype:
        return array
    _check_fits(array, array.dtype, dtype, target)
    if not dtype.isbuiltin == array.dtype.isbuiltin == 1 and array.dtype.itemsize < 4:
        array = array.astype(np.float32)  # ml_dtypes has no cast between some of its own types.
    return array.astype(dtype)


def _on_device(tensor: Any, source: Framework, target: Framework, to: Placement) -> Any | None:
    """The converted tensor, if it can stay on its kind of accelerator all the way."""
    dtype = source.tensors.dtype_of(tensor)
    if dtype is None or dtype.name not in _LENDABLE or source.tensors.is_traced(tensor):
        return None
    wanted = _target_dtype(dtype, target, to)
    if wanted.name not in _LENDABLE or source.tensors.device_of(tensor)[0] != to.row.kind:
        return None
    # The source casts, unless it lacks that dtype, as JAX may lack float64.
    lent_as = wanted if source.tensors.storable(wanted) == wanted else dtype
    lent = source.tensors.lend(tensor, lent_as)
    if lent is None:
        return None
    if wanted != dtype:
        _check_fits(tensor, dtype, wanted, target)
    copied = target.tensors.copy_lent(lent, to.device)
    return copied if copied is None or lent_as == wanted else target.tensors.move(copied, to)


def convert(tensor: Any, source: Framework, target: Framework, to: Placement) -> Any:
    """`tensor` as one of `target`'s, placed. One that holds no numbers is returned as it is."""
    dtype = source.tensors.dtype_of(tensor)
    if dtype is None:
        return tensor
    wanted = _target_dtype(dtype, target, to)
    if to.copy is not False:
        if not to.row.is_host and (moved := _on_device(tensor, source, target, to)) is not None:
            return moved
        array = _cast(to_host(tensor, source), wanted, target)
        return target.tensors.from_host(array, to.device)

    view = source.tensors.view(tensor) if wanted == dtype and to.row.is_host else None
    shared = None if view is None else target.tensors.share(view, to.device)
    if shared is None:
        why = (
            f"its {dtype} values must become {wanted}"
            if wanted != dtype
            else "its device, layout, alignment or read-only flag does not allow it"
        )
        raise ConversionError(
            f"copy=False, but {target.name} cannot share the memory of this {source.name} "
            f"array: {why}. Leave out `copy` to allow one."
        )
    return shared


def to_host(tensor: Any, source: Framework) -> Array:
    """The tensor's values, which may share its memory."""
    if source.tensors.is_traced(tensor):
        raise UnsupportedError(
            f"This {source.name} tensor is being traced and has no values yet. Return it from "
            "the traced function, and convert it there."
        )
    return source.tensors.to_host(tensor)
