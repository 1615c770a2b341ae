"""A .safetensors file: the length of a JSON header, the header, and then the tensors' bytes.

The library's own reader needs a local path and a framework, and has no bfloat16 for NumPy.
"""

from __future__ import annotations

import json
import math

from polyaccel.base import dtypes
from polyaccel.checkpoint.foreign.extents import Contents, Extent, ExtentTensor, File, valid_shape
from polyaccel.checkpoint.format.datafile import DTYPE_CODES
from polyaccel.checkpoint.format.source import Placeholder

HEADER_LIMIT = 100_000_000  # The format's own.
_DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}


def is_safetensors(head: bytes) -> bool:
    """Whether these first bytes fit the format, which has no magic number."""
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def read_safetensors(file: File) -> Contents:
    """The tensors by name."""
    with file.parsing("its safetensors header"):
        length = int.from_bytes(file.blob.view(0, 8), "little")
        if length > HEADER_LIMIT:
            raise file.damaged(f"its header claims {length:,} bytes; the limit is {HEADER_LIMIT:,}")
        if 8 + length > file.blob.size:
            raise file.truncated(f"its header alone needs {8 + length:,}")
        header = json.loads(bytes(file.blob.view(8, length)))
        metadata = {str(k): str(v) for k, v in (header.pop("__metadata__", None) or {}).items()}
        extents = {
            name: _extent(file, 8 + length, name, *entry["data_offsets"])
            for name, entry in header.items()
        }
        tree = {
            name: _tensor(extents[name], name, entry["dtype"], entry["shape"])
            for name, entry in header.items()
        }
    end = 8 + length
    for extent in sorted(extents.values(), key=lambda e: (e.offset, e.nbytes)):
        if extent.offset != end:
            raise file.damaged("its tensors overlap or leave gaps")
        end += extent.nbytes
    if end > file.blob.size:
        raise file.truncated(f"its header describes {end:,}")
    if end < file.blob.size:
        raise file.damaged(f"{file.blob.size - end:,} bytes follow its last tensor")
    return Contents("safetensors", tree, metadata=metadata)


def _extent(file: File, base: int, name: str, start: int, stop: int) -> Extent:
    if not (type(start) is type(stop) is int and 0 <= start <= stop < 2**63):
        raise file.damaged(f"the offsets of {name!r} are out of range")
    return Extent(file, base + start, stop - start)


def _tensor(extent: Extent, name: str, code: str, shape: list[int]) -> ExtentTensor | Placeholder:
    if code not in _DTYPE_NAMES:
        return Placeholder(f"tensor of dtype {code[:40]!r}", "which polyaccel does not read")
    dtype = dtypes.by_name(_DTYPE_NAMES[code])
    valid = all(type(n) is int and 0 <= n < 2**63 for n in shape) and valid_shape(shape)
    if not valid or extent.nbytes != math.prod(shape) * dtype.itemsize:
        raise extent.file.damaged(f"the size of {name!r} does not fit its shape")
    return ExtentTensor(extent, dtype, tuple(shape))
