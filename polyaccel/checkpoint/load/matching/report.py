"""How a checkpoint differs from a template, and the error or warning that says so."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from polyaccel.checkpoint.load.pairing import prefixes
from polyaccel.checkpoint.state.kinds import holds_tensors
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError, abridged, printable

logger = logging.getLogger("polyaccel")

_LISTED = 12


def check_patterns(patterns: str | Iterable[str]) -> list[str]:
    """The argument `allow_missing` as a list."""
    many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    result: list[Any] = list(patterns) if many else [patterns]
    if wrong := [pattern for pattern in result if not isinstance(pattern, str)]:
        raise InvalidTypeError(
            f'allow_missing takes dotted names or patterns, such as "model.head", not {wrong[0]!r}.'
        )
    return result


@dataclass
class Report:
    """The differences, by dotted name.

    Attributes:
        patterns: What may be missing, as the user gave it.
        frozen: The names that may be missing, as their model is `Trainable`.
        skipped: The checkpoint's top-level keys that the template does not ask for.
        plain: What a load that is not strict gives as plain values, without its class.
        matched: Whether any tensor of the template is loaded.
        undecided: How many parts will tell their differences only when they are loaded.
    """

    location: str
    strict: bool
    patterns: Sequence[str]
    frozen: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    plain: list[str] = field(default_factory=list)
    matched: bool = False
    undecided: int = 0
    _unfilled: list[Any] = field(default_factory=list)

    def allows(self, name: str) -> bool:
        """Whether it is expected that nothing was saved under the name."""
        exact, wild = self._by_kind
        return name in self.frozen or any(
            part in exact or any(fnmatchcase(part, pattern) for pattern in wild)
            for part in ((name, f"{name}.", *prefixes(name)) if exact else ())
        )

    @cached_property
    def _by_kind(self) -> tuple[set[str], list[str]]:
        """All patterns, to look a name up, and those with a wildcard, which must each be tried."""
        return set(self.patterns), [p for p in self.patterns if not set(p).isdisjoint("*?[")]

    def lacks(self, name: str, template: Any, remark: str = "") -> None:
        """Record that nothing was saved for a part of the template."""
        if name not in self.frozen:
            self._unfilled.append(template)
        if not self.allows(name):
            self.missing.append(name + remark)

    def loses_class(self, name: str, reason: Exception) -> None:
        """Record that a part can be loaded only as plain values."""
        if self.strict:
            self.misfits.append(f"{name or 'the state'} {reason}")
        else:
            self.plain.append(name)

    def check(self) -> None:
        """Raise `CheckpointMismatchError` unless the load may go ahead."""
        lines = [abridged(self.misfits, _LISTED, "\n  ")] if self.misfits else []
        advice = "Rename, transpose or drop entries with mapping="
        if self.strict and (self.missing or self.left_over):
            lines += self._differences()
            if self.missing:
                advice += ", name those that may be absent in allow_missing="
            advice += ", or pass strict=False to load the keys that match"
        elif not (lines or self.matched or self.undecided) and holds_tensors(self._unfilled):
            lines += ["none of the tensors here has a name that was saved", *self._differences()]
        if lines:
            raise CheckpointMismatchError(
                f"{self.location} does not fit what it is loaded into, so nothing was "
                "changed.\n  " + "\n  ".join(lines) + f"\n{advice}."
            )

    def warn(self, casts: Sequence[str], *, is_resume: bool) -> None:
        """Log what a load that is not strict has let pass, and what a resume has not read."""
        lines = self._differences() + ([f"converted: {abridged(casts, _LISTED)}"] if casts else [])
        if is_resume and self.skipped and not self.missing:
            lines.append(f"not asked for: {abridged(self.skipped, _LISTED)}")
        if lines:
            logger.warning(
                "Loaded %s in part.\n  %s",
                printable(self.location),
                "\n  ".join(map(printable, lines)),
                extra={"missing": self.missing, "left_over": self.left_over},
            )

    def _differences(self) -> list[str]:
        return [
            f"{label}: {abridged(names, _LISTED)}"
            for label, names in (
                ("missing from the checkpoint", self.missing),
                ("left over in the checkpoint", self.left_over),
                ("loaded as plain values", self.plain),
                ("not asked for", self.skipped if self.missing else []),
            )
            if names
        ]
