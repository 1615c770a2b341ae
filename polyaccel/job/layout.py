"""The layout that was asked for: reading POLYACCEL_PARALLEL, and fitting it to the devices."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from polyaccel.base.arguments import read_variable, suggest
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.plugin.layouts import AXES, Layout

VARIABLE = "POLYACCEL_PARALLEL"
_EXAMPLES = "Write replicate, shard, shard=4, tensor=2, shard=4,tensor=2 or offload."
_KNOWN_AS = {"ddp": "replicate", "dp": "replicate", "fsdp": "shard", "tp": "tensor"}
_KNOWN_AS |= {"cpu_offload": "offload", "cpu-offload": "offload"}
_WORDS = (*AXES, "offload")


class Request(NamedTuple):
    """A layout as it was typed, before the number of devices is known.

    Attributes:
        degrees: The axes that were given a number.
        rest: The axis that takes the devices that are left, if one does.
        source: The setting, for messages; None if nothing was asked for.
        offload: Weights are to live on the host.
    """

    degrees: dict[str, int]
    rest: str | None
    source: str | None
    offload: bool = False

    def fit(self, ranks: int, devices_per_rank: int = 1) -> Layout:
        """The layout on these devices, or an error that names the setting."""
        devices, needed = ranks * devices_per_rank, math.prod(self.degrees.values())
        if devices % needed or (self.rest is None and devices != needed):
            each = f" with {devices_per_rank} devices each" if devices_per_rank > 1 else ""
            raise InvalidValueError(
                f"{self.source} needs {'a multiple of ' if self.rest else ''}{needed} "
                f"device{'s' * (needed > 1)}, but the job has {devices} ({ranks} "
                f"rank{'s' * (ranks > 1)}{each}). Change the number of ranks, or set "
                f"{VARIABLE}=shard, which fits any number."
            )
        layout = Layout(**self.degrees, **({self.rest: devices // needed} if self.rest else {}))
        if layout.tensor % devices_per_rank and devices_per_rank % layout.tensor:
            raise InvalidValueError(
                f"{self.source} does not fit ranks that have {devices_per_rank} devices each. "
                f"Give tensor a divisor or a multiple of {devices_per_rank}."
            )
        return layout

    @property
    def may_split_layers(self) -> bool:
        """Whether there can be tensor parallelism, under which ranks share their data."""
        return self.rest == "tensor" or self.degrees.get("tensor", 1) > 1


_NOTHING = Request({}, "replicate", None)


@lru_cache(maxsize=32)
def parse(text: str, source: str) -> Request:
    """Read a layout such as "shard=4,tensor=2". `source` names the setting in errors."""
    degrees: dict[str, int] = {}
    bare: list[str] = []
    for term in text.lower().split(","):
        axis, equals, number = (part.strip() for part in term.partition("="))
        if axis not in _WORDS:
            hint = f"That is called {_KNOWN_AS[axis]!r}." if axis in _KNOWN_AS else None
            raise InvalidValueError(
                f"{source} is not a layout: {axis!r} is no axis. {hint or suggest(axis, _WORDS)} "
                f"{_EXAMPLES}"
            )
        if axis in degrees or axis in bare:
            raise InvalidValueError(f"{source} names {axis} twice. {_EXAMPLES}")
        if not equals:
            bare.append(axis)
        elif axis == "offload":
            raise InvalidValueError(
                f"{source} is not a layout: offload takes no value. {_EXAMPLES}"
            )
        elif re.fullmatch("[0-9]{1,9}", number) and int(number):
            degrees[axis] = int(number)
        else:
            raise InvalidValueError(
                f"{source} is not a layout: {axis} counts devices, from 1, and cannot be "
                f"{number!r}. {_EXAMPLES}"
            )
    if offload := "offload" in bare:
        bare.remove("offload")
        if "tensor" in bare or degrees.get("tensor", 1) > 1:
            raise UnsupportedError(
                f"{source} cannot offload layers that are split. Write shard,offload."
            )
    if len(bare) > 1:
        raise InvalidValueError(
            f"{source} leaves both {bare[0]} and {bare[1]} without a number, and only one can "
            f"take the devices that are left. {_EXAMPLES}"
        )
    rest = bare[0] if bare else None if "replicate" in degrees else "replicate"
    return Request(degrees, rest, source, offload)


def parse_argument(parallel: object) -> Request:
    """Read the `parallel` argument of `init_distributed`."""
    if not isinstance(parallel, str):
        raise InvalidTypeError(f"parallel must be text, not {parallel!r}. {_EXAMPLES}")
    return parse(parallel, f"parallel={parallel!r} (the default for {VARIABLE})")


@dataclass(repr=False, eq=False)
class Choice:
    """What decides this process's layout, besides the variable and the device.

    Attributes:
        argument: What `init_distributed` was given.
        mesh_row: The row of the mesh that polyaccel has made, if it has made one.
        data_size_used: The number of data ranks that a loader or a seed has last been told.
    """

    argument: Request = _NOTHING
    mesh_row: DeviceSpec | None = None
    data_size_used: int | None = None

    def request(self) -> Request:
        """The layout that is asked for. The variable wins over the argument."""
        text = read_variable(VARIABLE)
        return self.argument if text is None else parse(text, f"{VARIABLE}={text}")


CHOICE = Choice()


def find_layout(framework: Framework, row: DeviceSpec, index: int, ranks: int) -> Layout:
    """The layout that is asked for, if it fits the job and the device can serve it."""
    request = CHOICE.request()
    layout = request.fit(ranks, framework.layouts.devices_per_rank(row))
    if layout.splits_model and not row.supports("sharding", index):
        raise UnsupportedError(
            f"{request.source} splits the model over devices, which {framework.name} on "
            f"{row.kind!r} cannot do. Set {VARIABLE}=replicate."
        )
    return layout
