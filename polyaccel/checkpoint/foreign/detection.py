"""Detects a file's format by its first bytes, and finds a Hugging Face folder's weights."""

from __future__ import annotations

import json
import re
from contextlib import ExitStack

from polyaccel.checkpoint.foreign.archives import open_archive, read_npz
from polyaccel.checkpoint.foreign.extents import Contents, Extent, File, ForeignSource
from polyaccel.checkpoint.foreign.safetensors_file import (
    HEADER_LIMIT,
    is_safetensors,
    read_safetensors,
)
from polyaccel.checkpoint.foreign.torch_file import (
    is_legacy_torch,
    read_torch_legacy,
    read_torch_zip,
)
from polyaccel.checkpoint.format.source import Source
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointDamagedError

# In order of preference. Each may instead be split into shards, listed in "<name>.index.json".
_WEIGHTS = [
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
]
_INDEX = ".index.json"
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}(\.safetensors|\.bin)")
_SHARD_NAME = re.compile(r"[^/\\:\x00]*[^/\\:\x00.]")
_READABLE = "polyaccel reads its own folders, torch, safetensors and .npz files, and model folders."
_OTHER_KINDS = {
    rb"version https://git-lfs": (
        "a Git LFS pointer, not the file that it points to. Fetch that with: git lfs pull"
    ),
    rb"(?i)\s*<(!doctype|html|head|\?xml)": (
        "a web page. The download probably led to a preview, a login or an error: "
        "use the address of the raw file."
    ),
    rb"\s*\{": "a JSON file. For a manifest or a shard index, pass the folder that holds it.",
    rb"\x89HDF": f"an HDF5 file. Open it with Keras or h5py. {_READABLE}",
    rb"GGUF": f"a GGUF file. {_READABLE}",
    rb"\x93NUMPY": "a single .npy array. Open it with numpy.load.",
    rb"\x1f\x8b": "a gzip archive. Unpack it first.",
    rb"(?s:.{257})ustar": (
        "a tar archive. Unpack it first. If it is in torch's earliest format, and you trust it, "
        "open it with torch.load(path, weights_only=False) and save it again."
    ),
    rb"\x80[\x02-\x05]": f"a plain pickle, which could run code. {_READABLE}",
}


def open_foreign(place: Storage) -> Source | None:
    """The source for a file or a model folder; None for a folder that holds no weights."""
    found = _find_weights(place)
    if found is None:
        return None
    if found is not place and found.location.endswith(_INDEX):
        return _open_shards(place, found)
    with ExitStack() as on_failure:
        file = _open(found, on_failure)
        source = ForeignSource(found.location, _read(file), [file])
        on_failure.pop_all()
    return source


def _find_weights(place: Storage) -> Storage | None:
    """`place` if it is a file, or else the folder's weight file or shard index."""
    denied = []

    def is_file(candidate: Storage) -> bool:
        try:
            return candidate.is_file()
        except PermissionError as error:  # Some servers answer 403 for a missing file.
            denied.append(error)
            return False

    if is_file(place):
        return place
    listed = place.names()  # A web server lists nothing, and is asked for each name.
    names = (name + suffix for name in _WEIGHTS for suffix in ("", _INDEX))
    for name in names:
        if name in listed if listed else is_file(place.child(name)):
            return place.child(name)
    if shard := next(filter(None, map(_SHARD.fullmatch, listed)), None):
        raise CheckpointDamagedError(
            f"{place.child(shard[1] + shard[2] + _INDEX)} is missing, though the folder holds "
            f"{shard[0]}. The download is incomplete: fetch it again."
        )
    if denied:
        raise denied[0]
    return None


def _open(place: Storage, closing: ExitStack) -> File:
    file = File(place.location, place.open())
    closing.callback(file.blob.close)
    return file


def _read(file: File) -> Contents:
    head = bytes(file.blob.view(0, min(file.blob.size, 512)))
    if is_safetensors(head):
        return read_safetensors(file)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_zip(file)
    if is_legacy_torch(head):
        return read_torch_legacy(file)
    if not head or (len(head) < 24 and not head.decode("latin-1").strip().isprintable()):
        raise file.truncated("no checkpoint is that short")
    kinds = (kind for pattern, kind in _OTHER_KINDS.items() if re.match(pattern, head))
    kind = next(kinds, f"not a checkpoint: it starts with {head[:16]!r}. {_READABLE}")
    raise CheckpointDamagedError(f"{file.location} is {kind}")


def _read_zip(file: File) -> Contents:
    archive, members = open_archive(file)
    for name in members:
        if name.endswith("/data.pkl") and name.count("/") == 1:
            return read_torch_zip(file, members, name.removesuffix("data.pkl"))
    if all(name.endswith(".npy") for name in members):
        return read_npz(file, archive, members)
    raise CheckpointDamagedError(
        f"{file.location} is a zip archive, but neither torch's nor NumPy's: it holds "
        f"{', '.join(map(repr, list(members)[:3]))}. {_READABLE}"
    )


def _read_index(place: Storage) -> dict[str, str]:
    """The name of each tensor's shard."""
    with ExitStack() as closing:
        index = _open(place, closing)
        if index.blob.size > HEADER_LIMIT:
            raise index.damaged(f"it is larger than the limit of {HEADER_LIMIT:,} bytes")
        with index.parsing("its weight_map"):
            text = bytes(index.blob.view(0, index.blob.size))
            if text.startswith(b"version https://git-lfs"):
                _read(index)
            shards = dict(json.loads(text)["weight_map"].items())
            for name in set(shards.values()):
                if not _SHARD_NAME.fullmatch(name):
                    raise index.damaged(f"it names {name!r}, which is not a file of its folder")
    return shards


def _open_shards(folder: Storage, index: Storage) -> Source:
    shards = _read_index(index)
    files: list[File] = []
    parts: dict[str, Contents] = {}
    with ExitStack() as on_failure:
        for name in dict.fromkeys(shards.values()):
            try:
                files.append(_open(folder.child(name), on_failure))
            except FileNotFoundError:
                raise CheckpointDamagedError(
                    f"{folder.child(name)} is missing, though {index} lists it. "
                    "The download is incomplete: fetch it again."
                ) from None
            parts[name] = _read(files[-1])
        for key, name in shards.items():
            if not isinstance(parts[name].tree, dict) or key not in parts[name].tree:
                raise CheckpointDamagedError(
                    f"{folder.child(name)} lacks {key!r}, though {index} says that it holds it. "
                    "They may come from different versions of the model."
                )
        on_failure.pop_all()
    extents: list[Extent] = [extent for part in parts.values() for extent in part.extents]
    contents = Contents(
        f"Hugging Face folder of {len(parts)} shards",
        {key: parts[name].tree[key] for key, name in shards.items()},
        extents,
        checksummed=all(part.checksummed for part in parts.values()),
    )
    return ForeignSource(folder.location, contents, files)
