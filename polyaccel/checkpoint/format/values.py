"""Plain values and containers as JSON, bit for bit. docs/checkpoint-format.md lists the tags."""

from __future__ import annotations

import base64
import datetime
import enum
import math
import struct
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, TypeAlias

import numpy as np

from polyaccel.checkpoint.format.datafile import dtype_name, parse_dtype
from polyaccel.checkpoint.format.source import ByRank, LazyTensor
from polyaccel.errors import InvalidTypeError

Json: TypeAlias = Any

MAX_DEPTH = 100
_EXACT = 2**53  # Other JSON readers round larger integers.

PLAIN_TYPES = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    bytearray,
    np.generic,
    np.dtype,
    enum.Enum,
    PurePath,
    range,
    set,
    frozenset,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    Decimal,
    Fraction,
    uuid.UUID,
)


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _text(value: str) -> Json:
    try:
        value.encode()
    except UnicodeEncodeError:
        return {"str": _base64(value.encode(errors="surrogatepass"))}
    return str.__str__(value)


def is_json_key(key: object) -> bool:
    """Whether the key of a dict can be the key of a JSON object."""
    return type(key) is str and (key.isascii() or isinstance(_text(key), str))


def encode_plain(value: object) -> Json:
    """A value of `PLAIN_TYPES`, or a tuple of them, or `InvalidTypeError` with the reason."""
    match value:
        case None | bool():
            return value
        case enum.Enum():
            return {"enum": [type(value).__qualname__, encode_plain(value.value)]}
        case str():
            return _text(value)
        case bytes():
            return {"bytes": _base64(value)}
        case np.generic():
            return {"scalar": [dtype_name(value.dtype), value.tobytes().hex()]}
        case int():
            return int(value) if abs(value) < _EXACT else {"int": hex(value)}
        case float():
            finite = math.isfinite(value)
            return float(value) if finite else {"float": struct.pack(">d", value).hex()}
        case complex():
            return {"complex": [encode_plain(value.real), encode_plain(value.imag)]}
        case bytearray():
            return {"bytearray": _base64(value)}
        case tuple():
            return {"tuple": [encode_plain(item) for item in value]}
        case set() | frozenset():
            items = sorted((encode_plain(item) for item in value), key=repr)
            return {"set" if isinstance(value, set) else "frozenset": items}
        case range():
            return {"range": [encode_plain(n) for n in (value.start, value.stop, value.step)]}
        case np.dtype():
            return {"dtype": dtype_name(value)}
        case Path():
            return {"path": _text(value.as_posix())}
        case PurePath():
            tag = "windows_path" if isinstance(value, PureWindowsPath) else "posix_path"
            return {tag: _text(str(value))}
        case datetime.datetime():
            return {"datetime": value.isoformat()}
        case datetime.date():
            return {"date": value.isoformat()}
        case datetime.time():
            return {"time": value.isoformat()}
        case datetime.timedelta():
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        case Decimal():
            return {"decimal": str(value)}
        case Fraction():
            return {"fraction": [encode_plain(n) for n in value.as_integer_ratio()]}
        case uuid.UUID():
            return {"uuid": str(value)}
    raise InvalidTypeError(f"it holds a {type(value).__qualname__} as a key or a member")


def saved_form(key: object) -> object:
    """What a key reads back as: an enum becomes its value."""
    if isinstance(key, enum.Enum):
        return saved_form(key.value)
    return tuple(map(saved_form, key)) if isinstance(key, tuple) else key


def are_scalars(items: Iterable[object]) -> bool:
    """Whether all are numbers, text or None. A long list of those needs no walk."""
    return set(map(type, items)) <= {int, float, str, bool, type(None)}


def _scalar(body: Json) -> object:
    return np.frombuffer(bytes.fromhex(body[1]), parse_dtype(body[0])).reshape(())[()]


def _bytes(body: Json) -> bytes:
    return base64.b64decode(body, validate=True)


_ATOMS: dict[str, Callable[[Json], object]] = {
    "int": lambda body: int(body, 16),
    "float": lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    "str": lambda body: _bytes(body).decode(errors="surrogatepass"),
    "bytes": _bytes,
    "bytearray": lambda body: bytearray(_bytes(body)),
    "scalar": _scalar,
    "dtype": parse_dtype,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda body: datetime.timedelta(*body),
    "decimal": Decimal,
    "uuid": uuid.UUID,
}
_PATHS = {"path": Path, "posix_path": PurePosixPath, "windows_path": PureWindowsPath}
_SEQUENCES: dict[str, Callable[[list[Any]], object]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "complex": lambda items: complex(*items),
    "range": lambda items: range(*items),
    "fraction": lambda items: Fraction(items[0], items[1]),
    "enum": lambda items: items[1],
    "deque": lambda items: deque(items[1:], items[0]),
    "per_rank": ByRank,
}
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], object]] = {
    "dict": lambda items: items,
    "record": lambda items: items,
    "ordered": OrderedDict,
    "counter": Counter,
}


def decode(node: Json, tensor: Callable[[str], LazyTensor], depth: int = 0) -> Any:
    """The value that `node` stands for. Malformed input raises some built-in error."""
    if not isinstance(node, dict | list):
        return node
    if depth > 2 * MAX_DEPTH:  # Keys and members of sets nest below the deepest container.
        raise ValueError(f"its tree is nested too deeply (the limit is {MAX_DEPTH} levels)")
    depth += 1
    if isinstance(node, list):
        return node if are_scalars(node) else [decode(item, tensor, depth) for item in node]
    ((tag, body),) = node.items()
    if tag == "tensor":
        return tensor(body)
    if tag in _MAPPINGS:
        pairs = body.items() if isinstance(body, dict) else body
        items = {decode(k, tensor, depth): decode(v, tensor, depth) for k, v in pairs}
        return _MAPPINGS[tag](items)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([decode(item, tensor, depth) for item in body])
    if tag in _PATHS:
        return _PATHS[tag](decode(body, tensor, depth))
    if tag in _ATOMS:
        return _ATOMS[tag](body)
    raise ValueError(f"it has an unknown tag, {tag[:40]!r}")
