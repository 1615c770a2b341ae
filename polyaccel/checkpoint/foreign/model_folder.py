"""Hugging Face folders: a model's weights, and what accelerate or the Trainer saved beside them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from polyaccel.checkpoint.foreign.dcp import read_dcp
from polyaccel.checkpoint.foreign.detection import read_file, refuse_stand_in
from polyaccel.checkpoint.foreign.extents import Contents, OpenFiles, parsing
from polyaccel.checkpoint.foreign.safetensors_file import HEADER_LIMIT
from polyaccel.checkpoint.foreign.source import ADAPTER, MODEL
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointDamagedError, CheckpointError

# In order of preference. Each may instead be split into shards, listed in "<name>.index.json".
_WEIGHTS = [
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
]
_ADAPTERS = [name for name in _WEIGHTS if name.startswith("adapter")]
USUAL_NAMES = [name + suffix for name in _WEIGHTS for suffix in ("", ".index.json")]
_RARER_NAMES = ["pytorch_model_fsdp.bin", "pytorch_model_fsdp_0", "flax_model.msgpack"]
_STEM = r"(?:model|(?:diffusion_)?pytorch_model|adapter_model)"
_VARIANT = re.compile(
    rf"{_STEM}\.(?P<whole>\w+)\.(?:safetensors|bin)"
    rf"|{_STEM}\.(?:safetensors|bin)\.(?:index\.(?P<new>\w+)|(?P<old>\w+)\.index)\.json"
)
INDEX = re.compile(r".*\.(safetensors|bin|msgpack)(\.\w+)?\.index(\.\w+)?\.json")
_SHARD = re.compile(r"([\w.]+)-\d{5}-of-\d{5}(\.safetensors|\.bin)")
_SHARD_NAME = re.compile(r"[^/\\:\x00]*[^/\\:\x00.]")
_PART = re.compile(
    r"(?:pytorch_)?(?P<model>model)(?:_fsdp)?(?P<number>_[1-9]\d*)(?:\.safetensors|\.bin)?"
    r"|(?P<sharded>optimizer)(?:_0|(?P<count>_[1-9]\d*))"
    r"|(?P<stem>(?:optimizer|scheduler|scaler|dl_state_dict|custom_checkpoint|random_states"
    r"|rng_state|trainer_state)(?:_\d+)?)\.(?:bin|pt|pth|pkl|json)"
)


def is_weights_name(name: str) -> bool:
    """Whether Hugging Face's libraries give this name to a model's weights or to their index."""
    return name in USUAL_NAMES or name in _RARER_NAMES or bool(_VARIANT.fullmatch(name))


def choose_weights(folder: Storage, names: Sequence[str]) -> str | None:
    """The weight file or shard index among a folder's names: the plain one, or the only variant."""
    if name := next((name for name in USUAL_NAMES + _RARER_NAMES if name in names), None):
        return name
    matches = filter(None, map(_VARIANT.fullmatch, sorted(names)))
    variants = {match[match.lastgroup or 0]: match[0] for match in matches}  # safetensors wins.
    if len(variants) > 1:
        raise CheckpointError(
            f"{folder} holds several variants of the weights: {', '.join(variants.values())}. "
            "Pass the one that you mean."
        )
    if not variants and (shard := next(filter(None, map(_SHARD.fullmatch, names)), None)):
        raise CheckpointDamagedError(
            f"{folder.child(f'{shard[1]}{shard[2]}.index.json')} is missing, though the folder "
            f"holds {shard[0]}. The download is incomplete: fetch it again."
        )
    return next(iter(variants.values()), None)


def read_json(folder: Storage, name: str) -> Any:
    """The value of a JSON file of the folder; None if there is no such file."""
    place = folder.child(name)
    with OpenFiles() as opened, parsing(place.location, "its JSON"):
        try:
            file = opened.open(place)
        except (FileNotFoundError, PermissionError):  # Some servers answer 403 for a missing file.
            return None
        if file.blob.size > HEADER_LIMIT:
            raise file.damaged(f"it is larger than the limit of {HEADER_LIMIT:,} bytes")
        refuse_stand_in(file)
        return json.loads(file.head(file.blob.size))


def read_model_folder(
    folder: Storage, weights: str, names: Sequence[str], opened: OpenFiles
) -> Contents:
    """The weights, with a part for each other object of the training state among `names`."""
    contents = _read_entry(folder, weights, opened)
    parts: dict[str, Callable[[], Any]] = {MODEL: lambda: contents.tree}
    for match in filter(None, map(_PART.fullmatch, sorted(names))):
        name = "".join(filter(None, match.groups()))
        parts[name] = partial(_read_part, folder, match[0], opened)
    if weights not in _ADAPTERS and (adapters := [name for name in _ADAPTERS if name in names]):
        parts[ADAPTER] = partial(_read_part, folder, adapters[0], opened)
    return contents._replace(parts=parts)


def _read_part(folder: Storage, name: str, opened: OpenFiles) -> Any:
    if name.endswith(".json"):
        return read_json(folder, name)
    with parsing(folder.child(name).location, "it"):
        return _read_entry(folder, name, opened).tree


def _read_entry(folder: Storage, name: str, opened: OpenFiles) -> Contents:
    if INDEX.fullmatch(name):
        return _read_shards(folder, name, opened)
    if "." in name:
        return read_file(folder.child(name), opened)
    # accelerate saves each sharded object in a folder of its own, under one key.
    contents = read_dcp(folder.child(name), opened)
    with parsing(folder.child(name).location, "its single entry"):
        (tree,) = contents.tree.values()
    return contents._replace(tree=tree)


def _read_shards(folder: Storage, index_name: str, opened: OpenFiles) -> Contents:
    index = folder.child(index_name)
    with parsing(index.location, "its weight_map"):
        shards = dict(read_json(folder, index_name)["weight_map"].items())
        for name in set(shards.values()):
            if not _SHARD_NAME.fullmatch(name):
                raise CheckpointDamagedError(
                    f"{index} is damaged: it names {name!r}, which is not a file of its folder."
                )
    files: dict[str, Contents] = {}
    for name in dict.fromkeys(shards.values()):
        try:
            files[name] = read_file(folder.child(name), opened)
        except FileNotFoundError:
            raise CheckpointDamagedError(
                f"{folder.child(name)} is missing, though {index} lists it. "
                "The download is incomplete: fetch it again."
            ) from None
    for key, name in shards.items():
        if not isinstance(files[name].tree, dict) or key not in files[name].tree:
            raise CheckpointDamagedError(
                f"{folder.child(name)} lacks {key!r}, though {index} says that it holds it. "
                "They may come from different versions of the model."
            )
    return Contents(
        f"Hugging Face folder of {len(files)} shards",
        {key: files[name].tree[key] for key, name in shards.items()},
        all(file.checksummed for file in files.values()),
        [extent for file in files.values() for extent in file.extents],
    )
