"""Methods of a model's own parts, replaced for the length of one call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Swap = tuple[Any, str, Any]  # An object, an attribute's name, and its value for the time being.


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    """Set the attributes in a block, without Keras's tracking of them."""
    absent = object()
    earlier: list[tuple[dict[str, Any], str, Any]] = []
    try:
        for owner, name, value in swaps:
            attributes = owner.__dict__
            earlier.append((attributes, name, attributes.get(name, absent)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, value in reversed(earlier):
            if value is absent:
                del attributes[name]
            else:
                attributes[name] = value
