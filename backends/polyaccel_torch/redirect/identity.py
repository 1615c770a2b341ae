"""Makes `x.is_cuda`, `x.device.type == "cuda"` and their like agree with `is_available()`.

A tensor's device stays the real one, and prints as such. To the program its name also equals
CUDA's. Libraries get plain strings.
"""

from __future__ import annotations

import codecs
import sys
from typing import Any

import torch

from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.patching import replace
from polyaccel_torch.redirect.target import TARGET, true_type


class TwoNames(str):
    """A true name that also passes the program's tests for its CUDA counterpart.

    Handed on to a library, it equals only the true name. torch's scaler, for one, would turn
    itself off for "cuda".
    """

    cuda_name: str

    def __new__(cls, name: str, cuda_name: str | None = None) -> TwoNames:
        self = super().__new__(cls, name)
        self.cuda_name = cuda_name or name
        return self

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or (self.cuda_name == other and _hears_both())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __str__(self) -> str:
        return self if TARGET.redirection.is_program(sys._getframe(1)) else str.__str__(self)

    def __getitem__(self, key: Any) -> str:
        is_asked = TARGET.redirection.is_program(sys._getframe(1))
        return self.cuda_name[key] if is_asked else str.__getitem__(self, key)

    def lower(self) -> str:
        return TwoNames(str.lower(self), self.cuda_name.lower())

    def split(self, *args: Any, **kwargs: Any) -> list[str]:
        is_asked = TARGET.redirection.is_program(sys._getframe(1))
        return str.split(self.cuda_name if is_asked else self, *args, **kwargs)

    def __hash__(self) -> int:  # The program's sets and dicts were written with CUDA's name.
        return hash(self.cuda_name)

    def __contains__(self, part: Any) -> bool:
        return str.__contains__(self, part) or part in self.cuda_name

    def startswith(self, *args: Any) -> bool:
        return str.startswith(self, *args) or self.cuda_name.startswith(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # A plain string comes back. `torch.load` allows this call by default, and not `str`.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


def _hears_both() -> bool:
    frame = sys._getframe(2)
    if frame.f_code is TwoNames.__ne__.__code__:
        frame = sys._getframe(3)
    return frame.f_globals.get("__package__") == __package__ or TARGET.redirection.is_program(frame)


def install() -> None:
    _patch_tensors()
    with private.unlocked(torch.device):
        _patch_device_names()
        _patch_device_equality()
        _patch_bare_indices()
    cls: Any = torch.device
    for function in (cls.type.fget, cls.__str__, cls.__eq__, cls.__ne__, cls.__new__):
        private.never_compiled_alone(function)
    TARGET.redirection.when_imported("yaml.representer", _dump_as_text)
    TARGET.redirection.when_imported(
        private.DYNAMO_INTERPRETER, lambda module: private.answer_while_tracing(module, _traced)
    )


def _dump_as_text(yaml: Any) -> None:
    for representer in (yaml.SafeRepresenter, yaml.Representer):
        representer.add_representer(TwoNames, lambda dumper, name: dumper.represent_str(str(name)))


def _traced(frame: Any, owner: object, name: str) -> object:
    """The same answers inside `torch.compile`, where a string can have only one name."""
    if not TARGET.redirection.is_program(frame):
        return None
    if isinstance(owner, torch.device) and true_type(owner) == TARGET.kind:
        return {"is_cuda": True, "type": "cuda"}.get(name)
    if owner is torch.cuda:
        return {"is_available": lambda: TARGET.count() > 0, "device_count": TARGET.count}.get(name)
    return None


def _patch_tensors() -> None:
    is_program, caller = TARGET.redirection.is_program, sys._getframe
    true_is_cuda, true_get_device = torch.Tensor.is_cuda.__get__, torch.Tensor.get_device  # type: ignore[attr-defined]

    def is_cuda(self: torch.Tensor) -> Any:
        if is_program(caller(1)):
            return TARGET.holds(self)
        return true_is_cuda(self)

    def get_device(self: torch.Tensor) -> int:
        if is_program(caller(1)) and TARGET.holds(self):
            return TARGET.index_of(self.device)
        return true_get_device(self)

    private.never_compiled_alone(is_cuda)
    patched = property(is_cuda)
    torch.Tensor.is_cuda = patched  # type: ignore[assignment]
    private.LAZY_PARAMETER_METHODS.append(patched.__get__)
    replace(torch.Tensor, "get_device", get_device)
    packed: Any = torch.nn.utils.rnn.PackedSequence
    packed.is_cuda = property(lambda self: is_program(caller(1)) and TARGET.holds(self.data))


def _patch_device_names() -> None:
    is_program, caller = TARGET.redirection.is_program, sys._getframe
    cls: Any = torch.device
    true_str = cls.__str__

    def get_type(self: torch.device) -> str:
        kind = true_type(self)
        return TwoNames(kind, "cuda") if kind == TARGET.kind and is_program(caller(1)) else kind

    def get_str(self: torch.device) -> str:
        name: str = true_str(self)
        if is_program(caller(1)) and true_type(self) == TARGET.kind:
            return TwoNames(name, f"cuda:{TARGET.index_of(self)}")
        return name

    cls.type, cls.__str__ = property(get_type), get_str


def _patch_device_equality() -> None:
    cls: Any = torch.device
    true_equal = cls.__eq__

    def equal(self: torch.device, other: Any) -> Any:
        answer = true_equal(self, other)
        if answer is not False:
            return answer
        if true_type(self) == "cuda":
            self, other = other, self
        if true_type(other) != "cuda" or true_type(self) != TARGET.kind:
            return False
        # As on CUDA, a device without an index equals none that has one.
        return other.index is not None and true_equal(self, TARGET.device(other))

    def differ(self: torch.device, other: Any) -> Any:
        answer = equal(self, other)
        return answer if answer is NotImplemented else not answer

    cls.__eq__, cls.__ne__ = equal, differ


def _patch_bare_indices() -> None:
    cls: Any = torch.device
    construct = private.constructor_of(cls)

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is int:
            if not TARGET.redirection.is_program(sys._getframe(1)):
                return TARGET.device(args[0])
            args = ("cuda", args[0])
        return construct(cls, args, kwargs)

    cls.__new__ = staticmethod(new)
