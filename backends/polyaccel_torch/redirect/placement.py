"""Where tensors go: moves, factories, generators, the default device and pinned memory."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from polyaccel_torch import narrowing
from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.patching import Function, convert_arguments, replace, wrap
from polyaccel_torch.redirect.target import NAME_TYPES, TARGET, is_cuda_name, note, place, true_type

# They take a device, and are not ops with a schema.
_UNLISTED = ("asarray", "new_tensor", "new", "nested_tensor", "as_nested_tensor")
# They convert data that the program has, so its dtype is known only once it is a tensor.
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_REDUCTIONS = "sum nansum mean nanmean prod cumsum cumprod softmax log_softmax"
# torch's scalers invert their scale in float64, and printing widens a copy: neither is asked for.
_UNASKED = (
    "torch.amp.grad_scaler",
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch._tensor_str",
)
_NEVER_NARROWED = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool})
_true_to = torch.Tensor.to
_narrower = TARGET.narrower


def factories() -> Iterator[tuple[Any, str]]:
    """Every public function that takes `device=`, with its owner, from torch's own schemas."""
    names = {
        schema.name.removeprefix("aten::")
        for schema in private.all_schemas()
        if schema.name.startswith("aten::")
        and not schema.name.startswith("aten::_")
        and any(argument.name == "device" for argument in schema.arguments)
    }
    for name in sorted({*names, *_UNLISTED} - {"to", "is_pinned", "pin_memory", "Generator"}):
        if name.startswith("fft_"):
            yield torch.fft, name.removeprefix("fft_")
        for owner in (torch, torch.Tensor, torch.nested):
            if not name.startswith("_") and hasattr(owner, name):
                yield owner, name


def install() -> None:
    follow_default = private.default_device_factories()  # Cached now, with the originals in it.
    for owner, name in factories():
        original = getattr(owner, name)
        replace(
            owner, name, _factory(original, name, original in follow_default or name == "normal")
        )
        if original in follow_default:
            follow_default.add(getattr(owner, name))
    _patch_moves()
    _patch_histograms()
    TARGET.when_narrowing = _patch_reductions
    _patch_pinning()
    _patch_generator()
    convert_arguments(private.DeviceContext, "__init__", device=place)

    @wrap(*private.PARSE_TO)  # Module.to reads its arguments with this.
    def parse_to(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], NAME_TYPES):
            args = (place(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = place(kwargs["device"])
        return original(*args, **kwargs)


def _factory(original: Function, name: str, follows_default: bool) -> Function:
    def factory(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and not TARGET.default_is_cuda:
            return original(*args)
        if kwargs.get("pin_memory") and not _can_pin():
            kwargs["pin_memory"] = False
        device = kwargs.get("device")
        if device is None and TARGET.default_is_cuda and follows_default:
            device = _default_device(name, args, kwargs)
        if device is not None:
            device = kwargs["device"] = place(device)
        if (
            _narrower
            and kwargs.get("dtype") not in _NEVER_NARROWED
            and not torch.compiler.is_compiling()
        ):
            return _make_narrowed(original, name, device, args, kwargs)
        return original(*args, **kwargs)

    return factory


def _default_device(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    sources = (*args, *kwargs.values()) if name == "normal" else (*args[:1], kwargs.get("out"))
    keeps_own = any(isinstance(source, torch.Tensor) for source in sources)
    return None if keeps_own or _called_by_device(3) else "cuda"


def _called_by_device(depth: int) -> bool:
    """The device's own package is never second-guessed."""
    package = str(sys._getframe(depth).f_globals.get("__name__")).partition(".")[0]
    return package == (TARGET.row.requires or "").partition(".")[0]


def _is_target(device: Any) -> bool:
    device = torch.device(device) if isinstance(device, str) else device
    return isinstance(device, torch.device) and true_type(device) == TARGET.kind


def _make_narrowed(
    original: Function, name: str, device: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a factory, on a row that lacks some dtypes."""
    source = args[0] if args and isinstance(args[0], torch.Tensor) else None
    if device is None and source is not None:
        device = source.device
    if device is None or not _is_target(device) or _called_by_device(3):
        return original(*args, **kwargs)
    if name.startswith("sparse_"):
        _check_sparse()
    dtype = kwargs.get("dtype")
    dtype = {float: torch.float64, int: torch.int64}.get(dtype, dtype)  # type: ignore[arg-type]
    if dtype is None and name in _FROM_DATA and source is None:
        return _make_on_host(original, device, args, kwargs)
    if dtype is None and source is not None:
        dtype = source.dtype
    if dtype is None and (torch.int64 in _narrower or torch.get_default_dtype() in _narrower):
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        dtype = original(*args, **{**options, "device": "meta"}).dtype
    if dtype is torch.int64 and dtype in _narrower and not name.startswith(("rand", "empty")):
        return _make_on_host(original, device, args, kwargs)  # Where its values can be checked.
    if dtype in _narrower:
        kwargs["dtype"] = _narrowed(dtype)
    return original(*args, **kwargs)


def _make_on_host(
    original: Function, device: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    made = original(*args, **{**kwargs, "device": "cpu"})
    return made.detach().to(device).requires_grad_(made.requires_grad)


def _narrowed(dtype: torch.dtype) -> torch.dtype:
    """What the row holds in place of a dtype that it lacks. The summary gives the line."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if frame.f_globals.get("__name__") not in _UNASKED:
        change = f"narrowed from {dtype} to {_narrower[dtype]}".replace("torch.", "")
        note(change, TARGET.redirection.line() or "in a library")
        if dtype is not torch.int64:  # Integers lose nothing.
            _warn_of_first_narrowing()
    return _narrower[dtype]


@cache
def _warn_of_first_narrowing() -> None:
    """A run that is killed prints no summary."""
    line, kind = TARGET.redirection.line(), TARGET.kind
    logging.getLogger("polyaccel").warning("%s: %s has no float64, so this is float32.", line, kind)


def _narrow(tensor: torch.Tensor, asked: torch.dtype) -> torch.Tensor:
    """The tensor, where it is, as near as the row comes to a dtype that it lacks."""
    if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
        raise TARGET.redirection.refusal(
            f"A parameter in {asked}", "Train in float32, or run with --device cpu."
        )
    dtype = _narrowed(asked)
    if tensor.dtype is asked:  # Raises if a value does not fit.
        return narrowing.narrow(tensor, TARGET.row, TARGET.row_index())
    return _true_to(tensor, dtype)


def _check_sparse() -> None:
    if not TARGET.supports("sparse"):
        raise TARGET.redirection.refusal(
            "A sparse tensor", "Call .to_dense() on it first, or run with --device cpu."
        )


def _move_narrowed(tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`Tensor.to`, on a row that lacks some dtypes."""
    device, dtype = kwargs.get("device"), kwargs.get("dtype")
    for value in args:
        if isinstance(value, torch.Tensor):
            return _true_to(tensor, *args, **kwargs)
        if isinstance(value, torch.dtype) or value is float:
            dtype = value
        elif isinstance(value, str | torch.device):
            device = value
    dtype = torch.float64 if dtype is float else dtype or tensor.dtype
    device = tensor.device if device is None else device
    if dtype not in _narrower or not _is_target(device) or _called_by_device(3):
        return _true_to(tensor, *args, **kwargs)
    narrowed = _narrow(tensor, dtype)
    return _true_to(narrowed, device, copy=kwargs.get("copy", False))


def _patch_moves() -> None:
    def to(self: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(args[0], (torch.dtype, torch.Tensor)):
            args = (place(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = place(kwargs["device"])
        try:
            if _narrower:
                return _move_narrowed(self, args, kwargs)
            return _true_to(self, *args, **kwargs)
        except (RuntimeError, TypeError):
            if self.layout is not torch.strided:
                _check_sparse()
            raise

    def cuda(
        self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
    ) -> Any:
        return to(self, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)

    def cast_to(name: str, dtype: torch.dtype) -> None:
        original = getattr(torch.Tensor, name)

        def cast(self: torch.Tensor, /, **kwargs: Any) -> Any:
            if dtype in _narrower and TARGET.holds(self) and not _called_by_device(2):
                return _narrow(self, dtype)
            return original(self, **kwargs)

        replace(torch.Tensor, name, cast)

    replace(torch.Tensor, "to", to)
    replace(torch.Tensor, "cuda", cuda)
    cast_to("double", torch.float64)
    cast_to("long", torch.int64)


def _patch_reductions() -> None:
    """`x.sum(dtype=torch.float64)` and its kin. Only a row that lacks float64 pays for this."""

    def reduce(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dtype") is torch.float64 and args and TARGET.holds(args[0]):
            kwargs["dtype"] = torch.float64 if _called_by_device(3) else _narrowed(torch.float64)
        return original(*args, **kwargs)

    for name in _REDUCTIONS.split():
        for owner in (torch, torch.Tensor):
            if hasattr(owner, name):
                wrap(owner, name)(reduce)


def _patch_histograms() -> None:
    """CUDA's `histc` takes integers, and segmentation programs count classes with it."""

    def histc(original: Function, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if input.is_floating_point() or not TARGET.holds(input):
            return original(input, *args, **kwargs)
        return original(input.cpu().double(), *args, **kwargs).to(input.dtype).to(input.device)

    wrap(torch, "histc")(histc)
    wrap(torch.Tensor, "histc")(histc)


def _can_pin() -> bool:
    if not (can_pin := TARGET.count() > 0 and TARGET.supports("pinned_memory")):
        note("ignored", "pinned memory")
    return can_pin


def _patch_pinning() -> None:
    @wrap(torch.Tensor, "pin_memory")
    def pin_memory(original: Function, tensor: torch.Tensor, device: Any = None) -> Any:
        return original(tensor) if _can_pin() else tensor.clone()

    @wrap(torch.utils.data.DataLoader, "__init__")
    def make_loader(original: Function, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if loader.pin_memory:
            loader.pin_memory, loader.pin_memory_device = _can_pin(), ""


def _patch_generator() -> None:
    # A device's package may have put a class of its own at torch.Generator.
    generator: Any = type(torch.default_generator)
    construct = private.constructor_of(generator)

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if device is not None and is_cuda_name(device):
            device = place(device)  # This may import that package.
            return torch.Generator(device)
        return construct(cls, args, kwargs)

    with private.unlocked(generator):
        generator.__new__ = staticmethod(new)
