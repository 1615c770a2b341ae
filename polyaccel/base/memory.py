"""Says what would help, in the error of a device that has run out of memory."""

from __future__ import annotations

import re

from polyaccel.base.arguments import read_variable

# The frameworks share no class for it, and each vendor's plugin raises its own.
_OUT_OF_MEMORY = re.compile(r"out of memory|\bOOM when allocating", re.IGNORECASE)
_HEADING = "What would help:"


def explain_out_of_memory(error: BaseException, model_bytes: int | None = None) -> None:
    """Add the settings that take less memory to the message, if `error` is for lack of it.

    The error keeps its class, which programs catch, and its own account of the failed request.
    """
    message = error.args[0] if len(error.args) == 1 else None
    if not isinstance(message, str) or _HEADING in message or not _OUT_OF_MEMORY.search(message):
        return
    layout = (read_variable("POLYACCEL_PARALLEL") or "").lower()
    precision = (read_variable("POLYACCEL_PRECISION") or "").lower()
    ways = {
        "POLYACCEL_PARALLEL=offload keeps the weights on the host": "offload" not in layout,
        "POLYACCEL_PARALLEL=shard divides them among the ranks": "shard" not in layout,
        "POLYACCEL_PRECISION=bf16 halves the activations": not re.search("16|8", precision),
        "parallelize(model, recompute=True) recomputes activations, and keeps few": True,
        "a smaller batch, with LossScaler.accumulate": True,
    }
    lines = [message]
    if model_bytes:
        lines.append(
            f"The weights want {_size(model_bytes)}, and training them with Adam "
            f"{_size(4 * model_bytes)}."
        )
    lines += [_HEADING, *(f"- {way}" for way, is_left in ways.items() if is_left)]
    if "offload" not in layout or "shard" not in layout:
        lines.append("A layout takes a model that goes through parallelize, and not to_device.")
    error.args = ("\n".join(lines),)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"
