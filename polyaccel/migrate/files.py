"""Finding a code base's files, and replacing one safely."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from polyaccel.errors import InvalidValueError, UnsupportedError

CUDA_SUFFIXES = (".cu", ".cuh")
_SUFFIXES = (".py", ".pyw", ".ipynb", *CUDA_SUFFIXES)
_NOT_SOURCE = {".git", ".hg", ".ipynb_checkpoints", "node_modules", "site-packages"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def _git(folder: Path, *words: str) -> subprocess.CompletedProcess[bytes]:
    # A repository's settings can name a program to run, and a hook's variables another repository.
    command = ["git", "-c", "core.fsmonitor=false", *words]
    unwanted = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)


def _ignored(folder: Path) -> set[Path]:
    """What git ignores under the folder. Its .gitignore files count without a repository too."""
    if shutil.which("git") is None:
        if any((each / ".gitignore").exists() for each in (folder, *folder.parents)):
            raise UnsupportedError(
                f"git is needed to tell which files under {folder} are ignored. Install it, or "
                "name the files themselves."
            )
        return set()
    listing = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    found = _git(folder, *listing)
    if found.returncode:
        with tempfile.TemporaryDirectory(prefix="polyaccel-migrate-") as empty:
            _git(folder, "init", "--bare", empty)
            found = _git(folder, f"--git-dir={empty}", "--work-tree=.", *listing)
    return {folder / os.fsdecode(name) for name in found.stdout.split(b"\0") if name}


def _walk(folder: Path, ignored: set[Path]) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        yield folder  # Reading it fails again, and is reported.
        return
    for path in entries:
        # What a link leads to is either outside the tree, or is found under its own name.
        if path.is_symlink() or path in ignored or path.name in _NOT_SOURCE:
            continue
        if not path.is_dir():
            if path.suffix.lower() in _SUFFIXES and path.is_file():
                yield path
        elif not any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS):  # noqa: PTH110
            is_repository = os.path.exists(path / ".git")  # noqa: PTH110
            yield from _walk(path, _ignored(path) if is_repository else ignored)


def find(paths: Sequence[Path], exclude: Sequence[str] = ()) -> list[Path]:
    """The files to read, each once, with links resolved. A file that is named is always read."""
    found: list[Path] = []
    for given in paths:
        path = given.resolve()
        if path.is_dir():
            for each in _walk(path, _ignored(path)):
                relative = each.relative_to(path)
                names = [*relative.parts, *map(Path.as_posix, (relative, *relative.parents))]
                if not any(fnmatch(n, pattern.rstrip("/")) for n in names for pattern in exclude):
                    found.append(each)
        elif path.is_file():
            found.append(path)
        else:
            raise InvalidValueError(f"There is no file or folder {str(given)!r}.")
    return list(dict.fromkeys(found))


def replace(path: Path, data: bytes) -> None:
    """Give the file new contents in one step, with the mode and the owner that it has."""
    status = path.stat()
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".polyaccel-", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        with suppress(PermissionError, AttributeError):  # Only root can give a file away.
            os.chown(name, status.st_uid, status.st_gid)
        shutil.copymode(path, name)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
