"""Reads a pickle without running it: no name in it is ever imported.

The work is bounded by the pickle's size, though a pickle can refer to one value many times.
"""

from __future__ import annotations

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Sized
from typing import IO, Any, ClassVar, NamedTuple

from polyaccel.base import dtypes
from polyaccel.checkpoint.foreign.extents import LimitError
from polyaccel.checkpoint.foreign.rebuilds import stand_in_for
from polyaccel.checkpoint.foreign.stand_ins import TorchDType, TorchStorage, Unknown, unknown_name
from polyaccel.checkpoint.format.values import MAX_DEPTH

VALUE_LIMIT = 10_000_000
_CLASS_LIMIT = 10_000
_COLLISION_LIMIT = 100
_WORK = 2_000_000  # In items copied or hashed, and `_WORK_PER_BYTE` more for each byte read.
_WORK_PER_BYTE = 16


class UnreadableStorageError(Exception):
    """A storage is of an unknown type, and so of an unknown size."""


class _Input:
    """A file that never allocates more than it holds, whatever length a pickle asks for."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._size = size
        self.readline = file.readline

    def read(self, count: int) -> bytes:
        if count > self._size:
            self._file.seek(0, io.SEEK_END)
            raise EOFError("it ends within a value")
        return self._file.read(count)


_Load = Callable[[Any], None]


def _makes_tuple(load: _Load) -> _Load:
    def checked(self: _Unpickler) -> None:
        load(self)
        if tuple in map(type, self.stack[-1]):
            self.charge_hash(self.stack[-1])

    return checked


def _reuses(load: _Load) -> _Load:
    def checked(self: _Unpickler) -> None:
        load(self)
        if type(value := self.stack[-1]) is tuple:
            self.charge_hash(value)
        elif type(value) is int:
            self.charge(value.bit_length() // 64)

    return checked


def _makes_integer(load: _Load) -> _Load:
    def checked(self: _Unpickler) -> None:
        load(self)
        self.check_collisions(self.stack[-1])

    return checked


def _calls(load: _Load) -> _Load:
    def checked(self: _Unpickler) -> None:
        self.charge_copy(self.stack[-2:])
        load(self)

    return checked


def _takes_marked(load: _Load) -> _Load:
    def checked(self: _Unpickler) -> None:
        self.charge_copy(self.stack)
        load(self)

    return checked


def _load_bytearray(self: _Unpickler) -> None:
    self.stack.append(self.read(int.from_bytes(self.read(8), "little")))


def _refuse_extension(self: _Unpickler) -> None:
    # The registry's cache may hold real classes.
    raise pickle.UnpicklingError("it uses the registry of extensions")


def _dispatch() -> dict[int, _Load]:
    table: dict[int, _Load] = dict(pickle._Unpickler.dispatch)
    for wrap, codes in (
        (_makes_tuple, pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3),
        (_makes_integer, pickle.INT + pickle.LONG + pickle.LONG1 + pickle.LONG4),
        (_reuses, pickle.GET + pickle.BINGET + pickle.LONG_BINGET + pickle.DUP),
        (_calls, pickle.REDUCE + pickle.BUILD + pickle.NEWOBJ + pickle.NEWOBJ_EX),
        (_takes_marked, pickle.INST + pickle.OBJ),
    ):
        table |= {code: wrap(table[code]) for code in codes}
    table |= dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse_extension)
    return table | {pickle.BYTEARRAY8[0]: _load_bytearray}


# The C unpickler sizes its memo by an index in the file, so one bad byte can ask for 64 GB.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = _dispatch()
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: IO[bytes], size: int) -> None:
        super().__init__(_Input(file, size), encoding="latin-1")
        self.storages: dict[str, TorchStorage] = {}
        self._classes: dict[str, type] = {}
        self._position = file.tell
        self._work = 0
        self._by_hash: defaultdict[int, set[int]] = defaultdict(set)

    def charge(self, work: int) -> None:
        self._work += work
        if self._work > _WORK and self._work > _WORK + _WORK_PER_BYTE * self._position():
            raise LimitError("it repeats its values past the limit of work")

    def charge_hash(self, value: tuple[Any, ...], depth: int = 0) -> None:
        """Hashing a tuple visits all of it, with no guard against running out of stack."""
        if depth > MAX_DEPTH:
            raise LimitError(f"it nests deeper than the limit of {MAX_DEPTH}")
        self.charge(len(value))
        for item in value:
            if type(item) is tuple:
                self.charge_hash(item, depth + 1)

    def check_collisions(self, number: int) -> None:
        """Large integers can share a hash, and a dict of such keys takes quadratic time."""
        if (code := hash(number)) != number:
            self._by_hash[code].add(number)
            if len(self._by_hash[code]) > _COLLISION_LIMIT:
                raise LimitError(f"over {_COLLISION_LIMIT} of its integers have one hash")

    def charge_copy(self, values: Iterable[object], depth: int = 0) -> None:
        """A function may copy each of its arguments, and those may be arguments in turn."""
        for value in values:
            if type(value) is not int and isinstance(value, Sized):
                self.charge(len(value))
                if depth < 2 and isinstance(value, tuple | list):
                    self.charge_copy(value, depth + 1)

    def find_class(self, module: str, name: str) -> object:
        if (found := stand_in_for(module[:200], name[:200])) is not None:
            return found
        full = f"{module[:200].replace('__builtin__', 'builtins')}.{name[:200]}"
        if full not in self._classes:
            if len(self._classes) == _CLASS_LIMIT:
                raise LimitError(f"it names over the limit of {_CLASS_LIMIT:,} classes")
            self._classes[full] = type("Unknown", (Unknown,), {"name": full})
        return self._classes[full]

    def persistent_load(self, pid: tuple[Any, ...]) -> object:
        if pid[0] == "module":  # The format before torch 1.6 stores a class with its source.
            return pid[1]
        tag, kind, key, _device, count, *view = pid[:6]
        if name := unknown_name(kind):
            raise UnreadableStorageError(name)
        valid = tag == "storage" and isinstance(kind, TorchDType) and type(key) in (str, int)
        if not valid or any(view) or type(count) is not int or not 0 <= count < 2**63:
            raise pickle.UnpicklingError("it refers to something that is not a whole storage")
        dtype = dtypes.by_name(kind.name)
        storage = TorchStorage(str(key), dtype, count * dtype.itemsize, kind.quantized)
        if self.storages.setdefault(storage.key, storage).nbytes != storage.nbytes:
            raise pickle.UnpicklingError("it gives one storage two sizes")
        return storage


class PickleContents(NamedTuple):
    """Plain containers and values with stand-ins among them, and the storages that they use."""

    value: object
    storages: dict[str, TorchStorage]


def read_pickle(file: IO[bytes], size: int) -> PickleContents:
    """Read one pickle from a file of `size` bytes, and leave the file at the byte after it."""
    unpickler = _Unpickler(file, size)
    return PickleContents(unpickler.load(), unpickler.storages)
