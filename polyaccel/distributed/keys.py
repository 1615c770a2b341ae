"""Random keys among a collective's leaves, which travel as the integers that they are made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from polyaccel import tree as trees
from polyaccel.registry.dispatch import framework_of


class _WithKeys(trees.Flat):
    def __init__(self, flat: trees.Flat) -> None:
        self.leaves = list(flat.leaves)
        self.restorers: dict[int, Callable[[Any], Any]] = {}
        self._flat = flat

    def paths(self) -> list[tuple[Any, ...]]:
        return self._flat.paths()

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        restored = list(leaves)
        for position, restore in self.restorers.items():
            restored[position] = restore(restored[position])
        return self._flat.rebuild(restored)


def flatten_keys(tree: Any, use: Literal["keep", "send", "stack"]) -> trees.Flat:
    """Flatten a tree so that `rebuild` gives keys again.

    "keep" leaves each key out of the collective, "send" puts its integers in its place, and
    "stack" does that with a first axis to join on.
    """
    flat = trees.flatten(tree)
    keyed = None
    for position, leaf in enumerate(flat.leaves):
        framework = framework_of(leaf)
        if framework and (opened := framework.collectives.open_key(leaf, use == "stack")):
            keyed = keyed or _WithKeys(flat)
            if use == "keep":
                opened = None, _constant(leaf)
            keyed.leaves[position], keyed.restorers[position] = opened
    return keyed or flat


def _constant(key: Any) -> Callable[[Any], Any]:
    return lambda _: key
