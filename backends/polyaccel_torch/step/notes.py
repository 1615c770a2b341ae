"""Notes on each `.grad` that outlives a call: what made it, and so what may be done with it.

A note is an attribute of the gradient, so it goes when the gradient is cleared, and every scaler
sees it. It is a tuple of plain values, so that `torch.save` and a safe `torch.load` still work.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch

from polyaccel.plugin import errors
from polyaccel_torch import private
from polyaccel_torch.gradients import stored_values

ById = dict[int, Any]
"""Parameters by their `id`, since `==` on tensors compares values."""

_ATTRIBUTE = "polyaccel_note"  # It holds the gradient's version, and the note's fields.
_NO_NOTE = (0, ("", 0, False))

# It holds micro-batches whose step is still to come.
PENDING = "pending"
# Another optimizer's step made it on the way, as a generator's does in its discriminator.
LEFTOVER = "leftover"
# The same, in a tensor that its optimizer zeroes and keeps.
LEFTOVER_IN_BUFFER = "leftover in buffer"
# No call has taken it, and it may or may not be wanted.
UNUSED = "unused"
# `unscale` has divided it.
UNSCALED = "unscaled"
# It is all zeros, which is as good as no gradient.
ZEROED = "zeroed"
# It has no note, and a pass that no scaler watched may have made it.
UNSEEN = "unseen"

LEFTOVERS = (LEFTOVER, LEFTOVER_IN_BUFFER)

_TOGETHER = "To step several optimizers on one loss, pass them in one call, as a list."
IN_TURN = (
    "To accumulate for two optimizers in turn, give every loss to step, inside scaler.accumulate."
)
_REFUSALS = {
    PENDING: f"micro-batches of another optimizer or scaler. {IN_TURN}",
    UNSCALED: "gradients that were unscaled already. Unscale them once for each step.",
    UNUSED: f"gradients from before the last step or unscale, which did not use them. {_TOGETHER}",
    UNSEEN: "gradients from another optimizer's step, which did not use them, or from a plain "
    "loss.backward(). To add a loss of your own, call scaler.scale(loss).backward().",
    **dict.fromkeys(LEFTOVERS, f"gradients from another optimizer's step. {_TOGETHER}"),
}


class Note(NamedTuple):
    """What made a gradient.

    Attributes:
        kind: One of the constants above.
        serial: The number of the accumulation that made it, or 0.
        summable: It is neither scaled nor part of a mean, so one more loss may be added to it.
    """

    kind: str
    serial: int = 0
    summable: bool = False


# A model's gradients mostly have the same note, and making one costs more than finding it.
_as_note = functools.lru_cache(maxsize=16)(Note._make)


def by_id(parameters: Iterable[Any]) -> ById:
    return {id(parameter): parameter for parameter in parameters}


def with_grads(parameters: ById) -> ById:
    return {key: each for key, each in parameters.items() if each.grad is not None}


def refuse(kind: str) -> NoReturn:
    """Raise for gradients of this kind, which a step or an `unscale` cannot take."""
    raise errors.InvalidValueError(
        f"These parameters hold {_REFUSALS[kind]} If they are not wanted, call "
        "optimizer.zero_grad() before the backward pass."
    )


def write(parameters: Iterable[Any], note: Note) -> None:
    """Put `note` on each gradient that exists."""
    fields, version = tuple(note), private.grad_version
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            setattr(grad, _ATTRIBUTE, (version(grad), fields))


def last_written(grad: Any) -> Note | None:
    """A gradient's note, whatever has happened to the gradient since."""
    stored = getattr(grad, _ATTRIBUTE, None)
    return stored and _as_note(stored[1])


def current(grad: Any) -> Note | None:
    """A gradient's note, if nothing has written to the gradient since."""
    stored = getattr(grad, _ATTRIBUTE, None)
    return _as_note(stored[1]) if stored and stored[0] == private.grad_version(grad) else None


def read(parameters: ById) -> dict[int, Note]:
    """The notes that still hold, by the parameter's id. A zeroed gradient has none."""
    found, written_once = {}, {}
    for key, parameter in parameters.items():
        grad = parameter.grad
        if grad is not None and (stored := getattr(grad, _ATTRIBUTE, None)):
            writes, note = private.grad_version(grad) - stored[0], _as_note(stored[1])
            if writes <= 1 and note.kind != ZEROED:  # After more writes it is the script's own.
                found[key] = note
                if writes:
                    written_once[key] = parameter
    if written_once:  # Each was either zeroed or added to.
        zeroed = zeros(written_once)
        for key in written_once:
            if key in zeroed:
                del found[key]
            elif found[key].kind in LEFTOVERS:
                found[key] = found[key]._replace(kind=UNUSED)
    return found


def drop_leftovers(parameters: Iterable[Any]) -> ById:
    """Clear what other optimizers' steps left. Returns the parameters that keep a gradient."""
    remaining, version = {}, private.grad_version
    for parameter in parameters:
        if (grad := parameter.grad) is None:
            continue
        written_at, (kind, _, _) = getattr(grad, _ATTRIBUTE, _NO_NOTE)
        if kind == LEFTOVER and written_at == version(grad):
            parameter.grad = None
            continue
        if kind == LEFTOVER_IN_BUFFER and written_at == version(grad):
            grad.detach().zero_()
            write([parameter], Note(ZEROED))
        remaining[id(parameter)] = parameter
    return remaining


def unexplained(parameters: ById, noted: dict[int, Note]) -> set[int]:
    """The ids of those whose gradient is not in `noted`, and is not all zeros."""
    held = {key: each for key, each in with_grads(parameters).items() if key not in noted}
    return held.keys() - zeros(held)


def zeros(parameters: ById) -> set[int]:
    """The ids of those whose gradient is all zeros. Unless a note says so, it waits to find out."""
    noted = {key for key, each in parameters.items() if current(each.grad) == Note(ZEROED)}
    if not (keys := [key for key in parameters if key not in noted]):
        return noted
    with torch.no_grad():
        flags = [stored_values(parameters[key].grad).any() for key in keys]
    answers = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
    found = {key for key, any_set in zip(keys, answers, strict=True) if not any_set}
    write([parameters[key] for key in found], Note(ZEROED))
    return noted | found


def cleared(parameters: ById) -> set[int]:
    """The ids of those whose gradient was removed or zeroed since its note was written."""
    gone = {key for key, parameter in parameters.items() if parameter.grad is None}
    changed = {
        key: parameter
        for key, parameter in parameters.items()
        if key not in gone and current(parameter.grad) in (None, Note(ZEROED))
    }
    return gone | zeros(changed)


class Snapshot:
    """The gradients as they are before a backward pass, to tell which it has written to.

    Attributes:
        before: By a parameter's id, its gradient and that gradient's version.
    """

    def __init__(self, parameters: ById) -> None:
        self._parameters = parameters
        self.before = {
            key: (each.grad, private.grad_version(each.grad))
            for key, each in with_grads(parameters).items()
        }

    def written(self) -> ById:
        """The parameters whose gradient is new, or has changed."""
        changed = {}
        for key, each in with_grads(self._parameters).items():
            grad, version = self.before.get(key, (None, 0))
            if grad is not each.grad or version != private.grad_version(grad):
                changed[key] = each
        return changed
