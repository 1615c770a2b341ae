"""A file that replaces another keeps its permissions, as one that is overwritten does."""

from __future__ import annotations

import operator
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import NamedTuple


class Permissions(NamedTuple):
    mode: int
    group: int


def permissions_of(files: Iterable[Path]) -> Permissions | None:
    """What all of these files allow; None if none of them exists."""
    found = []
    for file in files:
        with suppress(FileNotFoundError):
            found.append(file.stat())
    if not found:
        return None
    mode = reduce(operator.and_, (stat.S_IMODE(status.st_mode) for status in found))
    return Permissions(mode, found[0].st_gid)


def apply_permissions(path: Path, permissions: Permissions) -> None:
    # Only a member may hand a file to a group, and some file systems have no permissions.
    with suppress(OSError, AttributeError):
        os.chown(path, -1, permissions.group)
    with suppress(OSError):
        path.chmod(permissions.mode)


def create_file(path: Path, permissions: Permissions | None) -> int:
    """Open a new file for writing. It is never more open to others than `permissions` say."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    descriptor = os.open(path, flags, 0o666 if permissions is None else 0o600)
    if permissions is not None:
        apply_permissions(path, permissions)
    return descriptor
