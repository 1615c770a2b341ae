"""Declaring checks, and running one."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar
from unittest import SkipTest

from polyaccel.plugin.framework import MissingPartError
from polyaccel.testing.subject import KernelVerdict, Subject

T = TypeVar("T")
Body = Callable[[Subject], None]


@dataclass(frozen=True)
class Result:
    """The outcome of one check.

    Attributes:
        name: One of `CHECKS`.
        status: "pass", "fail" or "skip".
        reason: Why it failed or was skipped.
        traceback: Where it failed.
        kernels: For a check of the `kernels` area, the verdict on each op.
    """

    name: str
    status: Literal["pass", "fail", "skip"]
    reason: str = ""
    traceback: str = ""
    kernels: tuple[KernelVerdict, ...] = ()


class Check(NamedTuple):
    """A check, and the capabilities that a row needs for it to apply."""

    name: str
    body: Body
    needs: tuple[str, ...]

    def run(self, subject: Subject) -> Result:
        try:
            subject.require(*self.needs)
            self.body(subject)
        except (SkipTest, MissingPartError) as skip:
            return Result(self.name, "skip", str(skip))
        except Exception as error:
            kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
            reason, where = f"{kind}{error}", traceback.format_exc()
            return Result(self.name, "fail", reason, where, tuple(subject.kernels))
        return Result(self.name, "pass", kernels=tuple(subject.kernels))


class Area:
    """The checks of one module, in order. Each is named `<area>.<function>`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.checks: list[Check] = []

    def check(self, *needs: str) -> Callable[[Body], Body]:
        """Declare a check that applies to rows with the capabilities `needs`."""

        def declare(body: Body) -> Body:
            self.checks.append(Check(f"{self.name}.{body.__name__}", body, needs))
            return body

        return declare

    def add(self, name: str, body: Callable[[Subject, T], None], case: T, *needs: str) -> None:
        """Declare one case of a check that has several."""
        self.checks.append(Check(f"{self.name}.{name}", lambda on: body(on, case), needs))
