"""The device that "cuda" stands for, and the translation of every way to name it."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from numbers import Integral
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

from polyaccel.plugin import DeviceSpec, errors
from polyaccel_torch import narrowing
from polyaccel_torch.redirect import private

if TYPE_CHECKING:  # That module may be what is importing torch, and so this part.
    from polyaccel_torch.row import TorchDevice

NAME_TYPES = (str, torch.device, int)
_CUDA_NAME = re.compile(r"cuda(?::(\d+))?")
true_type: Callable[[torch.device], str] = vars(torch.device)["type"].__get__
"""A device's type, whoever asks."""


class Redirection(Protocol):
    """What the core hands this part. `polyaccel.redirect.redirection` describes each member."""

    @property
    def row(self) -> DeviceSpec: ...
    def count(self) -> int: ...
    def default_index(self) -> int: ...
    def row_index(self, index: int) -> int: ...
    def device(self, index: int) -> Any: ...
    def is_program(self, frame: FrameType) -> bool: ...
    def add_to_program(self, names: Iterable[str]) -> None: ...
    def line(self) -> str | None: ...
    def note(self, heading: str, text: str) -> None: ...
    def note_use(self) -> None: ...
    def refusal(self, what: str, way_out: str) -> Exception: ...
    def refuse_imports(self, names: Iterable[str], way_out: str) -> None: ...
    def when_imported(self, name: str, action: Callable[[ModuleType], None]) -> None: ...


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.index: int | None = None
        self.places: dict[object, Any] = {}


class Target:
    """The row, and the program's current GPU.

    Attributes:
        kind: The device type that passes for CUDA. On the host it is None until the program has
            placed something, so that a program which chose the CPU stays on its CPU path.
        narrower: For each dtype that the row lacks, the one that it is narrowed to.
        default_is_cuda: The program has made a CUDA type the default tensor type.
        is_used: Something has been placed on the device.
        when_narrowing: Called once, if the row turns out to lack float64.
    """

    redirection: Redirection
    when_narrowing: Callable[[], None]

    def __init__(self) -> None:
        self.kind: str | None = None
        self.narrower: dict[torch.dtype, torch.dtype] = {}
        self.default_is_cuda = False
        self.is_used = False
        self.thread = _ThreadState()
        self._last_set: int | None = None
        self._supported: dict[str, bool] = {}

    @cached_property
    def row(self) -> TorchDevice:
        row = cast("TorchDevice", self.redirection.row)
        if not row.is_host and self.redirection.count():
            self.kind = row.kind
            index = self.redirection.row_index(0)
            for wide in (torch.float64, torch.complex128, torch.int64):
                if (narrow := narrowing.narrowed_dtype(wide, row, index)) is not wide:
                    self.narrower[wide] = narrow
            if torch.float64 in self.narrower:
                self.when_narrowing()
        return row

    def count(self) -> int:
        return self.redirection.count() if self.row else 0

    def supports(self, capability: str) -> bool:
        if capability not in self._supported:
            self._supported[capability] = self.row.supports(capability, self.row_index())
        return self._supported[capability]

    def current(self) -> int:
        """This thread's current GPU. One that has set none follows the last that was set."""
        for index in (self.thread.index, self._last_set):
            if index is not None:
                return index
        return self.redirection.default_index()

    def set_current(self, index: int, in_this_thread: bool = False) -> None:
        self.row.bind(self.row_index(index))
        self.thread.index = index
        self.thread.places.clear()
        if not in_this_thread:
            self._last_set = index

    def begin_use(self, name: Any) -> None:
        """Something is about to be placed on the device."""
        if self.is_used:
            return
        self.is_used, self.kind = True, self.row.kind
        self.redirection.note_use()
        self.device()  # Prepares the row, even if the program named the real device.
        if self._last_set is None and is_cuda_name(name):
            # Where a process drives only one device, the first that the program names is that one.
            self.row.bind(self.row_index(None if self.row.indexed else name))

    def index_of(self, device: Any = None) -> int:
        """The program's number for a device, in any form that `torch.cuda` takes."""
        if device is not None and not hasattr(device, "__index__"):
            device = torch.device(device)
            is_real = true_type(device) != "cuda"
            device = None if is_real and device == self.device() else device.index
        return self.current() if device is None or device < 0 else int(device)

    def row_index(self, device: Any = None) -> int:
        return self.redirection.row_index(self.index_of(device))

    def device(self, device: Any = None) -> torch.device:
        """The real device for one of the program's GPUs."""
        assert self.row
        native: torch.device = self.redirection.device(self.index_of(device))
        return native

    def holds(self, tensor: torch.Tensor) -> bool:
        return true_type(tensor.device) == self.kind


TARGET = Target()
_thread = TARGET.thread


def is_cuda_name(name: object) -> bool:
    """Whether `name` is "cuda", "cuda:1", such a device, or a bare index."""
    if isinstance(name, torch.device):
        return true_type(name) == "cuda"
    if isinstance(name, str):
        return _CUDA_NAME.fullmatch(name) is not None
    return isinstance(name, Integral) and not isinstance(name, bool)


def place(name: Any) -> Any:
    """The real device, if `name` is a CUDA name. Anything else is kept."""
    placed = _thread.places.get(name)
    return _find_place(name) if placed is None else placed


def _find_place(name: Any) -> Any:
    placed: Any
    if is_cuda_name(name):
        placed = TARGET.device(name)
        TARGET.begin_use(name)
    elif isinstance(name, str | torch.device):
        placed = name
        kind = true_type(name) if isinstance(name, torch.device) else name.partition(":")[0]
        try:
            if kind not in ("cpu", "meta") and kind == TARGET.row.kind and TARGET.count():
                TARGET.begin_use(name)
        except errors.DeviceUnavailableError:  # Its package may be naming it while it is imported.
            return name
    else:
        return name
    if type(name) in NAME_TYPES:  # Not a name that was read from a tensor, and also equals "cuda".
        _thread.places[name] = placed
    return placed


def kind_for(device_type: Any) -> Any:
    """The row's kind for "cuda", where torch takes a device type."""
    return (
        TARGET.row.kind if isinstance(device_type, str) and device_type == "cuda" else device_type
    )


def note(heading: str, text: str) -> None:
    """Add to the closing summary."""
    TARGET.redirection.note(heading, text)


for _function in (place, kind_for, note):
    private.constant_when_compiled(_function)
