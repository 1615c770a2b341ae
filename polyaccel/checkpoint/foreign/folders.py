"""Finds another tool's checkpoint at a path, and the steps of another tool's run folder."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial

from polyaccel.checkpoint.foreign import dcp, libraries, model_folder
from polyaccel.checkpoint.foreign.detection import read_file
from polyaccel.checkpoint.foreign.extents import Contents, OpenFiles
from polyaccel.checkpoint.foreign.source import FinishedRun, ForeignSource
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.checkpoint.storage.local import LocalStorage
from polyaccel.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointFormatError,
    CheckpointNotFoundError,
    PolyaccelError,
)

_ORBAX = ("_CHECKPOINT_METADATA", "_METADATA")
_TF_INDEX = ".index"
_TF_INDEX_END = bytes.fromhex("57fb808b247547db")
_TF_DATA = re.compile(r"(.*)\.data-\d{5}-of-\d{5}")
_FABRIC_VALUES = "meta.pt"
_STEP = re.compile(r"(|(?:checkpoint|ckpt|(?:global_)?steps?|iter|epoch)[-_=]?)(\d{1,18})")
_TF_STEP = re.compile(r"(.*-)(\d{1,18})\.index")
_FLAX_STEP = re.compile(r"checkpoint_\d+")
_UNREAD = {
    r"saved_model\.pb(txt)?": (
        "a TensorFlow SavedModel, which holds a program. Its weights are the checkpoint "
        "variables/variables within it: pass that"
    ),
    r"zero_to_fp32\.py|.*mp_rank_\d+_model_states\.pt": (
        "a DeepSpeed checkpoint. Join its shards with DeepSpeed's zero_to_fp32.py, and pass the "
        "result"
    ),
    r"__\d+\.metadata": (
        "a torch.distributed.checkpoint that each rank wrote for itself. Load it with that "
        "library, and save it again without use_collectives=False"
    ),
    r"latest_checkpointed_iteration\.txt": (
        "a Megatron run folder. Convert it with Megatron's tools, and pass the result"
    ),
}


def open_foreign(root: Storage, step: int | None = None) -> ForeignSource | None:
    """Another tool's checkpoint, or the last or given step of its run folder; None if none."""
    opened = OpenFiles()
    try:
        source = _open_one(root, opened) if step is None else None
        source = source or _open_step(root, step, opened)
    except BaseException:
        opened.close()
        raise
    if source is None:
        opened.close()
    return source


def _open_step(root: Storage, step: int | None, opened: OpenFiles) -> ForeignSource | None:
    steps = _finished_steps(root)
    if steps and step is not None and step not in steps:
        known = sorted(steps)
        shown = ", ".join(map(str, known if len(known) <= 10 else ["...", *known[-10:]]))
        raise CheckpointNotFoundError(f"{root} has no step {step}. It has: {shown}.")
    return _open_one(steps[max(steps) if step is None else step], opened) if steps else None


def foreign_steps(root: Storage) -> list[int]:
    """The finished steps of another tool's run folder, lowest first."""
    return sorted(_finished_steps(root))


def has_final_model(root: Storage) -> bool:
    """Whether a model's weights lie at the top of another tool's run folder."""
    return any(map(model_folder.is_weights_name, root.names())) and bool(_series(root))


def _open_one(place: Storage, opened: OpenFiles) -> ForeignSource | None:
    denied: list[PermissionError] = []
    if (found := _open(place, opened, denied)) is None:
        if denied:
            raise denied[0]
        return None
    location, contents, folder = found
    read_json = partial(model_folder.read_json, folder) if folder else lambda name: None
    # With an optimizer beside it, the model at the top is a whole checkpoint of its own.
    if folder is place and "optimizer" not in (contents.parts or ()) and has_final_model(place):
        last_step = partial(_open_step, place, None, opened)
        return FinishedRun(place.location, contents, opened, read_json, last_step)
    return ForeignSource(location, contents, opened, read_json)


def _open(
    place: Storage, opened: OpenFiles, denied: list[PermissionError]
) -> tuple[str, Contents, Storage | None] | None:
    """The location, the contents, and the Hugging Face folder that they are in, if any."""

    def is_file(candidate: Storage) -> bool:
        try:
            return candidate.is_file()
        except PermissionError as error:  # Some servers answer 403 for a missing file.
            denied.append(error)
            return False

    if is_file(place):
        name = os.path.basename(place.location)  # noqa: PTH119
        if name.endswith(_TF_INDEX) and _is_tf_index(place, opened):
            return place.location, _read_tf(place.parent(), name, opened), None
        if model_folder.INDEX.fullmatch(name):
            folder = place.parent()
            return place.location, model_folder.read_model_folder(folder, name, (), opened), folder
        is_model = isinstance(place, LocalStorage) and model_folder.is_weights_name(name)
        return place.location, read_file(place, opened), place.parent() if is_model else None
    names = place.names()
    if names:
        weights = model_folder.choose_weights(place, names)
    else:  # A web server lists nothing, and is asked for each name.
        weights = next((n for n in model_folder.USUAL_NAMES if is_file(place.child(n))), None)
    if weights is not None:
        location = place if model_folder.INDEX.fullmatch(weights) else place.child(weights)
        contents = model_folder.read_model_folder(place, weights, names, opened)
        return (place if len(contents.parts or ()) > 1 else location).location, contents, place
    found = _read_folder(place, names, opened) if names else _read_tf_prefix(place, opened)
    return None if found is None else (place.location, found, None)


def _is_tf_index(place: Storage, opened: OpenFiles) -> bool:
    blob = opened.open(place).blob
    return blob.size >= 8 and bytes(blob.view(blob.size - 8, 8)) == _TF_INDEX_END


def _read_tf_prefix(place: Storage, opened: OpenFiles) -> Contents | None:
    """TensorFlow names a checkpoint by the common start of its files' names."""
    index = os.path.basename(place.location.rstrip("/")) + _TF_INDEX  # noqa: PTH119
    try:
        exists = place.can_list and place.parent().child(index).is_file()
    except (OSError, PolyaccelError):  # A job's credentials may reach only its own folder.
        return None
    return _read_tf(place.parent(), index, opened) if exists else None


def _read_folder(folder: Storage, names: Sequence[str], opened: OpenFiles) -> Contents | None:
    if dcp.METADATA in names and folder.child(dcp.METADATA).is_file():
        contents = dcp.read_dcp(folder, opened)
        if _FABRIC_VALUES in names:  # Lightning keeps all but the sharded objects there.
            contents.tree.update(read_file(folder.child(_FABRIC_VALUES), opened).tree)
        return contents
    if _is_orbax(folder, names):
        return libraries.read_with(libraries.ORBAX, folder, opened)
    for pattern, kind in _UNREAD.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise CheckpointFormatError(f"{folder} is {kind}.")
    if any(name.endswith(".distcp") for name in names):
        raise CheckpointDamagedError(
            f"{folder} holds the data of torch.distributed.checkpoint, but no {dcp.METADATA}. "
            "The save did not finish, or a copy left out that hidden file."
        )
    indexes = {match[1] + _TF_INDEX for match in map(_TF_DATA.fullmatch, names) if match}
    if len(indexes) == 1 and (index := indexes.pop()) in names and not _TF_STEP.fullmatch(index):
        return _read_tf(folder, index, opened)
    return None


def _is_orbax(folder: Storage, names: Sequence[str]) -> bool:
    if any(name in names for name in _ORBAX):
        return True
    # Older releases put no file at the top of a step.
    return "default" in names and "_METADATA" in folder.child("default").names()


def _read_tf(folder: Storage, index: str, opened: OpenFiles) -> Contents:
    matches = filter(None, map(_TF_DATA.fullmatch, folder.names()))
    data = {match[0]: folder.child(match[0]) for match in matches if match[1] + _TF_INDEX == index}
    if not data:
        raise CheckpointDamagedError(
            f"{folder.child(index)} is a TensorFlow checkpoint's index, but no data file "
            "is listed beside it. Copy all the files whose names start alike."
        )
    return libraries.read_with(libraries.TENSORFLOW, folder.child(index), opened, data)


def _is_finished(step: Storage, name: str) -> bool:
    names = step.names()
    if not names:
        return bool(_FLAX_STEP.fullmatch(name)) and step.is_file()
    if dcp.METADATA in names or _is_orbax(step, names):
        return True
    # Models in folders with bare numbers are more likely the runs of a sweep.
    return not name.isdecimal() and any(map(model_folder.is_weights_name, names))


def _series(root: Storage) -> dict[str, dict[int, Storage]]:
    """The finished steps, by the start of their names."""
    names = root.names()
    series: dict[str, dict[int, Storage]] = {}
    for name in sorted(names):
        match = _TF_STEP.fullmatch(name)
        if match is None and (match := _STEP.fullmatch(name)) is not None:
            match = match if _is_finished(root.child(name), name) else None
        if match is not None:
            series.setdefault(match[1], {})[int(match[2])] = root.child(name)
    if not series and "checkpoints" in names:  # Where accelerate numbers them by itself.
        return _series(root.child("checkpoints"))
    return series


def _finished_steps(root: Storage) -> dict[int, Storage]:
    if len(series := _series(root)) > 1:
        lasts = ", ".join(str(steps[max(steps)]) for steps in series.values())
        raise CheckpointError(
            f"{root} holds several series of checkpoints, which end with {lasts}. Pass the one "
            "to resume from."
        )
    return next(iter(series.values()), {})
