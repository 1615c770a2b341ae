"""Tensors without values: on the meta device, or left by `to_empty` where no checkpoint reaches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn

from polyaccel.plugin import errors
from polyaccel_torch import private
from polyaccel_torch.attachments import find_sync
from polyaccel_torch.modules import become
from polyaccel_torch.shards import is_dtensor
from polyaccel_torch.stateful.names import ModuleNames, join, prefixes
from polyaccel_torch.stateful.parts import is_dense
from polyaccel_torch.tensors import PLAIN

_MEASURED = 32  # How many of a model's non-persistent buffers a save measures.
_SAMPLE = 1 << 16
_KEPT_BYTES = 1 << 18  # How much of their values it keeps, the smallest first.


def any_meta(values: Iterable[Any]) -> bool:
    return any(torch.is_tensor(value) and value.is_meta for value in values)


def device_for_meta(model: nn.Module) -> torch.device:
    """Where the model's meta tensors get memory: with its other parameters, or on the host."""
    for param in model.parameters():
        if is_dtensor(param):
            return torch.device(param.device_mesh.device_type)  # type: ignore[attr-defined]
        if not param.is_meta:
            return param.device
    return torch.device("cpu")


def give_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Let `tensor` use the memory of `values`. Ties and optimizers go on referring to it."""
    if not tensor.is_meta:
        tensor.detach().copy_(values)
    elif is_dtensor(tensor):
        twin = nn.Parameter(values.detach(), tensor.requires_grad)
        vars(twin).update(vars(tensor))
        torch.utils.swap_tensors(tensor, twin)
    elif not become(tensor, values.detach().requires_grad_(tensor.requires_grad)):
        raise errors.CheckpointError(
            "A view or a graph still uses a parameter on the meta device, so it cannot be given "
            "memory. Load the checkpoint before the model is used."
        )


def _unsaved(names: ModuleNames) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each non-persistent buffer, with its module's path and its name."""
    for path, module in names.modules.items():
        for name in sorted(private.unsaved_buffers(module)):
            buffer = private.parameters_and_buffers(module)[1].get(name)
            if is_dense(buffer) and not is_dtensor(buffer) and buffer.numel():
                yield path, name, buffer


def _magnitude(buffer: torch.Tensor) -> float:
    """A number that survives a cast or a move, and that uninitialised memory would not match."""
    sample = buffer.detach().flatten()[:: buffer.numel() // _SAMPLE | 1].cpu()
    sample = sample.abs() if sample.is_complex() else sample.double().abs()
    return float(sample.nan_to_num(1.0, 1.0).sum())


def buffer_sums(names: ModuleNames) -> dict[str, float]:
    """The magnitude of some non-persistent buffers, by which a load tells them from garbage."""
    some = islice(_unsaved(names), _MEASURED)
    return {names.plain(join(p, name)): _magnitude(b) for p, name, b in some if not b.is_meta}


def small_values(names: ModuleNames) -> dict[str, dict[str, Any]]:
    """The small non-persistent buffers as plain values, for a model that has lost its own."""
    real = [(p, name, b) for p, name, b in _unsaved(names) if type(b) in PLAIN and not b.is_meta]
    kept, room = {}, _KEPT_BYTES
    for path, name, buffer in sorted(real, key=lambda found: found[2].nbytes):
        if (room := room - buffer.nbytes) < 0:
            break
        host = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu").copy_(buffer.detach())
        data = host.view(-1).view(torch.uint8).numpy().tobytes()
        entry = {"dtype": str(buffer.dtype), "shape": tuple(buffer.shape), "data": data}
        kept[names.plain(join(path, name))] = entry
    return kept


def _kept_values(kept: Any, buffer: torch.Tensor) -> torch.Tensor | None:
    """What `small_values` gave for a buffer, if that was of its dtype and shape."""
    match kept:
        case {"dtype": dtype, "shape": shape, "data": bytes(data)}:
            if (dtype, shape, len(data)) == (str(buffer.dtype), buffer.shape, buffer.nbytes):
                return torch.frombuffer(bytearray(data), dtype=buffer.dtype).view(shape)
    return None


def _was_written(tensor: torch.Tensor) -> bool:
    return (
        nn.parameter.is_lazy(tensor)
        or tensor.is_inference()
        or private.version(tensor) > 0
        or private.set_by_transformers(tensor)
    )


def _may_be_empty(model: nn.Module) -> bool:
    """Whether the model may come from `to_empty`: no parameter was ever written in place."""
    return (
        find_sync(model) is None
        and next(model.parameters(), None) is not None
        and not any(param.is_meta or _was_written(param) for param in model.parameters())
    )


def _lost_its_initialisation(names: ModuleNames) -> bool:
    """Whether a layer would have written its parameters in place, had it been built normally."""
    return any(
        hasattr(module, "reset_parameters") and next(module.parameters(False), None) is not None
        for module in names.modules.values()
    )


def plan_buffers(
    names: ModuleNames, sizes: Any, kept: Any, may_lack: Callable[[str], bool]
) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], list[str]]:
    """The values for non-persistent buffers that have none, and warnings for the rest."""
    buffers = {names.plain(join(p, n)): (p, n, b) for p, n, b in _unsaved(names)}
    doubtful = {key: found for key, found in buffers.items() if found[2].is_meta}
    differing: set[str] = set()
    if buffers and _may_be_empty(names.root):
        unwritten = {key: found for key, found in buffers.items() if not _was_written(found[2])}
        noted = {key: size for key, size in (sizes or {}).items() if key in unwritten}
        differing = {
            key
            for key, size in noted.items()
            if unwritten[key][2].is_meta
            or not math.isclose(_magnitude(unwritten[key][2]), size, rel_tol=0.01)
        }
        if differing or not noted:
            doubtful |= unwritten
    computed = {path: _recompute(names, path) for path in {p for p, _, _ in doubtful.values()}}
    given, changed, unknown = [], [], []
    was_emptied = bool(doubtful) and _lost_its_initialisation(names)
    for key, (path, name, buffer) in doubtful.items():
        values = computed[path].get(name)
        if values is None and kept and (buffer.is_meta or was_emptied):
            values = _kept_values(kept.get(key), buffer)
        if values is None:
            unknown.append(key)
        elif buffer.is_meta:
            given.append((buffer, values.to(device_for_meta(names.root))))
        elif not torch.allclose(buffer.cpu().double(), values.double()):
            given.append((buffer, values))
            changed.append(key)
    # A buffer is known to be garbage only if the save measured another one in its place.
    garbage = [key for key in unknown if was_emptied and key in differing and not may_lack(key)]
    if lost := [key for key in unknown if doubtful[key][2].is_meta] or garbage:
        raise errors.CheckpointMismatchError(
            f"the checkpoint lacks its non-persistent buffers, and {errors.abridged(lost, 4)} are "
            "on the meta device or have no values since to_empty. Build the model under "
            "polyaccel.empty_parameters(), which keeps buffers real, or name them in allow_missing "
            "if their values are meant"
        )
    warnings = []
    if changed:
        shown = errors.abridged(changed, 4)
        warnings.append(f"{shown} had no values after to_empty, and were restored.")
    if unknown:
        shown = errors.abridged(unknown, 4)
        warnings.append(
            f"the checkpoint lacks its non-persistent buffers, such as {shown}. If the "
            "model went through to_empty, they are garbage: compute them again, or build it "
            "under polyaccel.empty_parameters(), which keeps buffers real."
        )
    return given, warnings


def _shell(module: nn.Module) -> nn.Module:
    """A copy whose tensors are on the meta device, so that initialising it changes nothing."""
    shell = object.__new__(type(module))
    vars(shell).update(
        {k: v.copy() if isinstance(v, dict | set) else v for k, v in vars(module).items()}
    )
    for store in private.parameters_and_buffers(shell):
        for name, tensor in store.items():
            if tensor is not None:
                empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                store[name] = (
                    nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
                )
    children = private.children(shell)
    children.update({name: _shell(child) for name, child in children.items() if child is not None})
    return shell


def _recompute(names: ModuleNames, path: str) -> dict[str, torch.Tensor]:
    """The module's non-persistent buffers, by the code that transformers runs for the purpose."""
    models = (names.modules[above] for above in (path, *prefixes(path)))
    initialise = next(filter(None, map(private.weight_initialiser, models)), None)
    if initialise is None or not hasattr(initialise.__self__, "save_pretrained"):
        return {}
    shell = _shell(names.modules[path])
    buffers = private.parameters_and_buffers(shell)[1]
    blank = {
        name: torch.zeros_like(buffer, device="cpu")
        for name, buffer in buffers.items()
        if buffer is not None and name in private.unsaved_buffers(shell)
    }
    buffers.update(blank)
    before = {name: private.version(buffer) for name, buffer in blank.items()}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        initialise(shell)
    return {
        name: buffers[name]
        for name, buffer in blank.items()
        if buffers[name] is not buffer or private.version(buffer) > before[name]
    }
