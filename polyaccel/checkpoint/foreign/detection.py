"""Detects a file's format by its first bytes, and passes it to the reader for that format."""

from __future__ import annotations

import re

from polyaccel.checkpoint.foreign import libraries
from polyaccel.checkpoint.foreign.archives import open_archive, read_npy, read_npz
from polyaccel.checkpoint.foreign.extents import Contents, File, OpenFiles
from polyaccel.checkpoint.foreign.safetensors_file import is_safetensors, read_safetensors
from polyaccel.checkpoint.foreign.torch_file import (
    is_legacy_torch,
    read_torch_legacy,
    read_torch_zip,
    torch_root,
)
from polyaccel.checkpoint.format.source import Placeholder
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointDamagedError, CheckpointFormatError

READABLE = (
    "polyaccel reads the checkpoints of torch, safetensors, Hugging Face, accelerate, Orbax, "
    "flax, Keras, TensorFlow, MindSpore and NumPy."
)
_LENGTH = rb"[\x80-\xff]{0,4}[\x01-\x7f]"  # Of a field of a protobuf.
_NOT_THE_FILE = {
    rb"version https://git-lfs": (
        "a Git LFS pointer, not the file that it points to. Fetch that with: git lfs pull"
    ),
    rb"(?i)\s*<(!doctype|html|head|\?xml)": (
        "a web page. The download probably led to a preview, a login or an error: "
        "use the address of the raw file."
    ),
}
_UNREAD = {
    rb"\s*\{": "a JSON file. For a manifest or a configuration, pass the folder that holds it.",
    rb"GGUF": f"a GGUF file. {READABLE}",
    rb"(?s:....)TFL3": f"a TensorFlow Lite model. {READABLE}",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x3a]": f"an ONNX model or another protobuf. {READABLE}",
    rb"\n%s\n%s[ -~]+[\x12\x15]" % (_LENGTH, _LENGTH): (
        f"a TensorFlow graph, a SentencePiece model or another protobuf. {READABLE}"
    ),
    rb"PAR1|ARROW1": f"a Parquet or Arrow table. {READABLE}",
    rb"\x1f\x8b": "a gzip archive. Unpack it first.",
    rb"BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "a compressed archive. Unpack it first.",
    rb"(?s:.{257})ustar": (
        "a tar archive. Unpack it first. If it is in torch's earliest format, and you trust it, "
        "open it with torch.load(path, weights_only=False) and save it again."
    ),
    rb"\x80[\x02-\x05]": f"a plain pickle, which could run code. {READABLE}",
}
# Neither has a magic number. One is a map whose first key is text, and the other a protobuf
# whose first entry has a name and then a tensor.
_MSGPACK = re.compile(rb"(?s)([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~]")
_MINDSPORE = re.compile(rb"\n%s\n%s[ -~]+\x12%s[\x08\n\x12]" % (_LENGTH, _LENGTH, _LENGTH))


def read_file(place: Storage, opened: OpenFiles) -> Contents:
    """What a file holds. It stays open until `opened` is closed."""
    file = opened.open(place)
    contents = _read(place, file, opened)
    if isinstance(odd := contents.tree, Placeholder):
        advice = (
            " polyaccel runs no code from a file. If you trust this one, open it with "
            "torch.load(path, weights_only=False), and save the state_dict() you need."
        )
        is_torch = contents.format.startswith("torch")
        raise file.unread(f"all of it is one {odd.name}, {odd.reason}.{advice * is_torch}")
    return contents


def _read(place: Storage, file: File, opened: OpenFiles) -> Contents:
    head = file.head(512)
    if is_safetensors(head):
        return read_safetensors(file)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_zip(file, opened)
    if is_legacy_torch(head):
        return read_torch_legacy(file)
    if head.startswith(b"\x93NUMPY"):
        return read_npy(file)
    if head.startswith(b"\x89HDF"):
        return libraries.read_hdf5(file, opened)
    if _MSGPACK.match(head):
        return libraries.read_with(libraries.FLAX, place, opened)
    if _MINDSPORE.match(head):
        return libraries.read_with(libraries.MINDSPORE, place, opened)
    is_whole = head.startswith(b"\x80") and head.endswith(b".")  # A pickle of a small value.
    is_text = bool(head) and head.decode("latin-1").strip().isprintable()
    if len(head) < 24 and not is_whole and not is_text:
        raise file.truncated("no checkpoint is that short")
    refuse_stand_in(file)
    kinds = (kind for pattern, kind in _UNREAD.items() if re.match(pattern, head))
    kind = next(kinds, f"not a checkpoint: it starts with {head[:16]!r}. {READABLE}")
    raise CheckpointFormatError(f"{file.location} is {kind}")


def refuse_stand_in(file: File) -> None:
    """Raise if the file is what a failed download leaves in place of the real one."""
    for pattern, kind in _NOT_THE_FILE.items():
        if re.match(pattern, file.head(512)):
            raise CheckpointDamagedError(f"{file.location} is {kind}")


def _read_zip(file: File, opened: OpenFiles) -> Contents:
    archive, members = open_archive(file)
    if root := torch_root(members):
        return read_torch_zip(file, members, root)
    if all(name.endswith(".npy") for name in members):
        return read_npz(file, archive, members)
    if libraries.KERAS_WEIGHTS in members:
        return libraries.read_keras_archive(members, opened)
    raise CheckpointFormatError(
        f"{file.location} is a zip archive, but neither torch's nor NumPy's nor Keras's: it holds "
        f"{', '.join(map(repr, list(members)[:3]))}. {READABLE}"
    )
