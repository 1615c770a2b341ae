"""Notes on each `.grad` that outlives a call: what made it, and so what may be done with it.

A note is an attribute of the gradient, so it goes when the gradient is cleared, and every scaler
sees it. It is a tuple of plain values, so that `torch.save` and a safe `torch.load` still work.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from polyaccel.plugin.gradients import Tensor
from polyaccel.plugin.precision import Precision

_ATTRIBUTE = "polyaccel_note"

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

LEFTOVERS = (LEFTOVER, LEFTOVER_IN_BUFFER)


class Note(NamedTuple):
    """`serial` is its accumulation's. If `summable`, adding a lone micro-batch to it is right."""

    kind: str
    serial: int = 0
    summable: bool = False


# A model's gradients mostly have the same note, and making one costs more than finding it.
_as_note = functools.lru_cache(maxsize=16)(Note._make)


def write(part: Precision, parameters: Iterable[Tensor], note: Note) -> None:
    fields, version = tuple(note), part.version
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            setattr(grad, _ATTRIBUTE, (version(grad), fields))


def last_written(grad: Tensor) -> Note | None:
    """A gradient's note, whatever has happened to the gradient since."""
    stored = getattr(grad, _ATTRIBUTE, None)
    return stored and _as_note(stored[1])


def read(part: Precision, parameters: Iterable[Tensor]) -> dict[int, Note]:
    """The notes that still hold, by the parameter's id."""
    found, written_once = {}, []
    for parameter in parameters:
        grad = parameter.grad
        if grad is not None and (stored := getattr(grad, _ATTRIBUTE, None)):
            writes = part.version(grad) - stored[0]
            if writes == 0:
                found[id(parameter)] = _as_note(stored[1])
            elif writes == 1:
                written_once.append((parameter, _as_note(stored[1])))
    if written_once:
        # It was either zeroed or added to. After more writes it is the user's own.
        zeroed = part.are_zero([parameter.grad for parameter, _ in written_once])
        for (parameter, note), zero in zip(written_once, zeroed, strict=True):
            if zero:
                delattr(parameter.grad, _ATTRIBUTE)
            else:
                found[id(parameter)] = (
                    note._replace(kind=UNUSED) if note.kind in LEFTOVERS else note
                )
    return found


def cleared(part: Precision, parameters: dict[int, Tensor]) -> set[int]:
    """The ids of those whose gradient was removed or zeroed since its note was written."""
    gone, changed = set(), []
    for key, parameter in parameters.items():
        if (grad := parameter.grad) is None:
            gone.add(key)
        elif getattr(grad, _ATTRIBUTE, (None,))[0] != part.version(grad):
            changed.append(key)
    return gone | zeros(part, {key: parameters[key] for key in changed})


def zeros(part: Precision, parameters: dict[int, Tensor]) -> set[int]:
    """The ids of those whose gradient is all zeros. It waits for the device, if there are any."""
    if not parameters:
        return set()
    flags = part.are_zero([parameter.grad for parameter in parameters.values()])
    return {key for key, zero in zip(parameters, flags, strict=True) if zero}


def zero(part: Precision, grad: Tensor) -> None:
    """Clear a gradient in place, as an optimizer that keeps its buffers would."""
    delattr(grad, _ATTRIBUTE)
    part.fill_with_zeros(grad)
