"""What a mapping renamed, so that what was noted beside the saved tree can follow it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from polyaccel.checkpoint.format.source import join
from polyaccel.checkpoint.load.pairing import prefixes


class Renames:
    """`apply_mapping` fills it. Without a mapping it stays empty, and renames nothing.

    Attributes:
        leaves: Each leaf's new name, by its saved one; None for one that was dropped.
        converted: The parts that were made anew, and of which no note holds any more.
    """

    def __init__(self) -> None:
        self.leaves: dict[str, str | None] = {}
        self.converted: list[str] = []

    @cached_property
    def _new_prefixes(self) -> dict[str, str | None]:
        """Where each container went: it stays if any leaf does, or else follows its first."""
        found: dict[str, str | None] = dict.fromkeys(self.converted)
        moves = sorted(self.leaves.items(), key=lambda m: (m[1] is None, m[0] != m[1]))
        for old, new in moves:
            found.setdefault(old, new)
            while old and new != "":
                old, _, last = old.rpartition(".")
                if new is not None:
                    new, _, new_last = new.rpartition(".")
                    if new_last != last:
                        break
                found.setdefault(old, new)
        return found

    def new_name(self, name: str) -> str | None:
        """The new name of anything in the saved tree; None if it was dropped."""
        known = self._new_prefixes
        above = next((p for p in _and_above(name) if p in known), None)
        if above is None:
            return name
        new, rest = known[above], name[len(above) :].removeprefix(".")
        return join(new, rest) if new is not None and rest else new

    def renamed(self, by_name: Mapping[str, Any]) -> Mapping[str, Any]:
        """The values under the new names of their keys, but for those that were dropped."""
        if not (self.leaves or self.converted):
            return by_name
        pairs = ((self.new_name(name), value) for name, value in by_name.items())
        return {name: value for name, value in pairs if name is not None}

    def moved_notes(self, notes: Mapping[str, Any]) -> Mapping[str, Any]:
        """The notes of an object at each new name. It may have been a part of another object."""
        if not (self.leaves or self.converted):
            return notes
        went_into: dict[str, set[str]] = defaultdict(set)
        for old, new in self._new_prefixes.items():
            for owner in notes.keys() & _and_above(old):
                went_into[owner].update(() if new is None else _and_above(new))
        tables: dict[str, dict[Any, dict[str, Any]]] = defaultdict(dict)
        for owner, noted in notes.items():
            for kind, table in noted.items():
                if not isinstance(table, dict):
                    continue
                for name in went_into[owner]:
                    tables[name].setdefault(kind, {})
                named = {join(owner, k) if k else owner: v for k, v in table.items()}
                for key, value in self.renamed(named).items():
                    for name in went_into[owner].intersection(_and_above(key)):
                        tables[name][kind][key[len(name) :].removeprefix(".")] = value
        whole = self.renamed(notes)
        return {name: {**whole.get(name, {}), **tables[name]} for name in {*whole, *tables}}


def _and_above(name: str) -> tuple[str, ...]:
    return name, *prefixes(name), ""
