"""Makes sure that nothing is at a path, before a job starts from step 0 on the strength of it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from polyaccel.base.log import warn_once
from polyaccel.checkpoint.format.folders import is_step_folder, save_id_of
from polyaccel.checkpoint.format.manifest import MANIFEST
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointError, abridged

_WEIGHTS = re.compile(
    r"(?i).*\.(pt|pth|pth\.tar|ckpt|safetensors|distcp|keras|h5|hdf5|msgpack|eqx|gguf|npz|nemo"
    r"|pdparams|ocdbt|data-\d+-of-\d+)|.*(model|weights|checkpoint).*\.(bin|pkl|npy)"
)
_NUMBERED = re.compile(r"(?i)(checkpoint|ckpt|(global_)?step|iter|epoch)[-_=]?\d+")
_FILE = re.compile(r".+\.[a-z]{2,6}\d?")
_DEPTH = 4  # Lightning's are in lightning_logs/version_0/checkpoints/.
_LISTINGS = 100
_SHOWN = 3


def _weight_files(root: Storage) -> Iterator[tuple[str, ...]]:
    """The paths of what look like checkpoints in or below a folder, nearest first."""
    pending: deque[tuple[Storage, tuple[str, ...]]] = deque([(root, ())])
    for _ in range(_LISTINGS):
        if not pending:
            return
        folder, path = pending.popleft()
        with suppress(OSError):
            for name in sorted(folder.names(), key=lambda name: (not _NUMBERED.match(name), name)):
                if name == MANIFEST:
                    if path and not is_step_folder(path[0]):  # That is a commit made just now.
                        yield path
                elif _WEIGHTS.fullmatch(name):
                    if not save_id_of(name):
                        yield (*path, name)
                elif len(path) + 1 < _DEPTH and not _FILE.fullmatch(name):
                    pending.append((folder.child(name), (*path, name)))


def confirm_absent(root: Storage) -> None:
    """No checkpoint was found. Raise if there may be one, and warn if there are loose weights."""
    root.check_reachable()
    if not root.can_list and not _FILE.fullmatch(root.location.rpartition("/")[2]):
        raise CheckpointError(
            f"No checkpoint was found at {root}, but a web server lists no steps, so it may be a "
            "run folder. Pass step=, or start afresh without looking there."
        )
    found = list(_weight_files(root))
    for path in found:
        if _NUMBERED.fullmatch(path[0]) and not path[-1].endswith(".npz"):
            raise CheckpointError(
                f"{root} looks like a run folder that polyaccel cannot resume from: it holds "
                f"{'/'.join(path)!r}. Load that by its own path, or start afresh in another folder."
            )
    if found:
        shown = abridged([repr("/".join(path)) for path in found], _SHOWN)
        warn_once(
            f"{root} has no checkpoint to resume from, but it holds {shown}. "
            "To go on from one of those, load it by its own path."
        )
