"""Finds, for each key of a template's container, what was saved for it.

Files from other tools are flat, with dotted keys, where a template may be nested, and the
reverse. So a key that is not found as it is, is looked for by its dotted name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from polyaccel.checkpoint.format.source import ByRank, entries, join
from polyaccel.checkpoint.format.values import saved_form

ABSENT: Any = object()


def prefixes(name: str) -> Iterator[str]:
    """The dotted prefixes of a name, the longest first."""
    end = len(name)
    while (end := name.rfind(".", 0, end)) > 0:
        yield name[:end]


def pair(keys: Sequence[Any], saved: Any) -> tuple[list[Any], dict[Any, Any]]:
    """What was saved for each key, or `ABSENT`; and the saved entries that no key took."""
    rest = dict(entries(saved) or ())
    found = [rest.pop(key if type(key) is str else saved_form(key), ABSENT) for key in keys]
    wanted = {str(key): i for i, key in enumerate(keys) if found[i] is ABSENT} if rest else {}
    if not wanted:
        return found, rest

    inner = {prefix for name in wanted for prefix in prefixes(name)}
    groups: dict[int, dict[str, Any]] = {}
    leftover: dict[Any, Any] = {}

    def place(key: Any, child: Any) -> None:
        name = str(key)
        if name in wanted and found[wanted[name]] is ABSENT:
            found[wanted[name]] = child
        elif name in inner and not isinstance(child, ByRank) and (below := entries(child)):
            for own, grandchild in below:
                place(join(name, own), grandchild)
        elif prefix := next((p for p in prefixes(name) if p in wanted), None):
            groups.setdefault(wanted[prefix], {})[name[len(prefix) + 1 :]] = child
        else:
            leftover[key] = child

    for key, child in rest.items():
        place(key, child)
    for index, group in groups.items():
        if found[index] is ABSENT:
            found[index] = group
        else:
            leftover |= {join(str(keys[index]), key): child for key, child in group.items()}
    return found, leftover
