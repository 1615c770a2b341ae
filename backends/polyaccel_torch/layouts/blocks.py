"""A model's blocks: finding them, and recomputing or compiling each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Options
from polyaccel_torch import private
from polyaccel_torch.attachments import ForwardWrapper, has_forward
from polyaccel_torch.stored import with_brought


def find_blocks(model: nn.Module, options: Options) -> list[nn.Module]:
    """The blocks, outer ones before those inside them."""
    inside = {module: path for path, module in model.named_modules() if path}
    if options.blocks is None:
        names = {name for module in model.modules() for name in private.block_names(module)}
        chosen = {module for module in inside if type(module).__name__ in names}
        chosen = set(filter(has_forward, chosen)) or set(_members(model))
    else:
        given = options.blocks
        is_one = isinstance(given, str) or not isinstance(given, Iterable)
        chosen = {
            block for each in ([given] if is_one else given) for block in _match(each, inside)
        }
    if options.recompute and not chosen:
        raise errors.InvalidValueError(
            f"recompute works block by block, and this {type(model).__name__} has no ModuleList "
            "or Sequential of layers. Name its layers with blocks=[TheirClass]."
        )
    return [module for module in inside if module in chosen]


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and has_forward(child):
            if next(child.parameters(), None) is not None:
                yield child
        else:
            yield from _members(child)


def _match(wanted: object, inside: dict[nn.Module, str]) -> list[nn.Module]:
    if isinstance(wanted, str):
        found = [m for m, path in inside.items() if _is_called(wanted, m, path)]
    elif isinstance(wanted, type):
        found = [module for module in inside if isinstance(module, wanted)]
    elif isinstance(wanted, nn.Module):
        found = [wanted] if wanted in inside else []
    else:
        raise errors.InvalidTypeError(
            f"blocks takes classes, class names, patterns of paths or modules, not {wanted!r}."
        )
    if not found:
        classes = sorted({type(module).__name__ for module in inside})
        shown = f"this {type(wanted).__name__}" if isinstance(wanted, nn.Module) else repr(wanted)
        raise errors.InvalidValueError(
            f"blocks has {shown}, which matches nothing inside the model. Its modules' classes "
            f"are: {', '.join(classes)}."
        )
    # A container stands for its members.
    return [block for m in found for block in ([m] if has_forward(m) else _callable_children(m))]


def _is_called(name: str, module: nn.Module, path: str) -> bool:
    # "layers.*" means the layers, and not also all that is inside them.
    is_path = path.count(".") == name.count(".") and fnmatchcase(path, name)
    return is_path or type(module).__name__ == name


def _callable_children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if has_forward(child)]


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


class _BlockForward(ForwardWrapper):
    """A block's `forward`: recomputed, compiled by the backend `compiler`, or both."""

    def __init__(self, block: nn.Module, recompute: bool, compiler: str | None) -> None:
        super().__init__(block)
        call = partial(_recomputed, self.__wrapped__) if recompute else self.__wrapped__
        self._call = torch.compile(call, backend=compiler) if compiler else call
        self._is_compiled = bool(compiler)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_compiled:
            args, kwargs = with_brought((args, kwargs), torch.Tensor, _arrived)
        return self._call(*args, **kwargs)


def _arrived(tensor: torch.Tensor) -> torch.Tensor:
    """Compiled code would unwrap a split layer's pending output, and break its backward pass."""
    return tensor.clone() if hasattr(tensor, "trigger_wait") else tensor


def outermost_of(blocks: list[nn.Module]) -> list[nn.Module]:
    nested = {module for block in blocks for module in block.modules() if module is not block}
    return [block for block in blocks if block not in nested]


def wrap_blocks(
    model: nn.Module, blocks: list[nn.Module], options: Options, compiler: str | None
) -> None:
    """Recompute and compile the outermost blocks. A model without any is compiled whole."""
    outermost = outermost_of(blocks)
    served = _use_own_recompute(model, outermost) if options.recompute else set()
    for block in outermost or [model]:
        recompute = options.recompute and block not in served
        if recompute or options.compile:
            _BlockForward(block, recompute, compiler if options.compile else None)


def _use_own_recompute(model: nn.Module, blocks: list[nn.Module]) -> set[nn.Module]:
    """transformers' layers recompute themselves, and keep from writing their cache twice."""
    served = {block for block in blocks if hasattr(type(block), "gradient_checkpointing")}
    owners: list[Any] = [
        module
        for module in model.modules()
        if getattr(type(module), "supports_gradient_checkpointing", False)
    ]
    if not served or not owners:
        return set()
    for owner in owners:
        enable = getattr(owner, "activation_checkpointing_enable", None)  # Its newer name.
        (enable or owner.gradient_checkpointing_enable)({"use_reentrant": False})
    classes = set(map(type, served))
    for module in model.modules():
        if type(module) in classes:
            vars(module)["gradient_checkpointing"] = module in served
    return served
