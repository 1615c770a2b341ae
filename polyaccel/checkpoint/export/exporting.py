"""`export_checkpoint`: checks the arguments, and chooses what to write and in which layout."""

from __future__ import annotations

import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from polyaccel.base import dtypes
from polyaccel.checkpoint.export.live import LiveState
from polyaccel.checkpoint.export.parts import cast, select, select_part
from polyaccel.checkpoint.export.writers import WRITERS, ExportSummary, write_file, write_folder
from polyaccel.checkpoint.find.attempts import open_source
from polyaccel.checkpoint.foreign import ForeignSource
from polyaccel.checkpoint.foreign.model_folder import USUAL_NAMES
from polyaccel.checkpoint.foreign.source import MODEL, as_source_tree
from polyaccel.checkpoint.format.manifest import MANIFEST
from polyaccel.checkpoint.format.source import LazyTensor, Source, entries, named_leaves
from polyaccel.checkpoint.save.saving import await_background
from polyaccel.checkpoint.storage.local import expand_user
from polyaccel.checkpoint.storage.locations import Location, open_storage
from polyaccel.checkpoint.team import Team
from polyaccel.errors import (
    CheckpointError,
    InvalidTypeError,
    InvalidValueError,
    abridged,
    printable,
)
from polyaccel.job.calls import public_call
from polyaccel.plugin.tensors import DType
from polyaccel.registry import table
from polyaccel.tensors.conversion import parse_dtype

logger = logging.getLogger("polyaccel")

_SHARD_SIZE = 50 * 10**9  # As in transformers.
_SIZE = re.compile(r"(\d+(?:\.\d*)?) *(?:([KMGT])(I?))?B?")
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")


def _parse_size(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size).strip().upper())
    nbytes = 0
    if match is not None:
        power = " KMGT".index(match[2] or " ")
        nbytes = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if nbytes < 1:
        raise InvalidValueError(
            f"The size of a shard is a number of bytes, or text such as '5GB', and not {size!r}."
        )
    return nbytes


def _parse_dtype(dtype: object) -> DType:
    found = parse_dtype(dtype)
    if found is None or not dtypes.is_floating(found) or found.itemsize < 2:
        raise InvalidValueError(
            "Weights are exported in float16, bfloat16, float32 or float64, and not in "
            f"{dtype if found is None else found}."
        )
    return found


@dataclass(frozen=True)
class ExportTarget:
    """Where and how to export."""

    path: Path
    is_folder: bool
    dtype: DType | None
    shard_size: int

    @classmethod
    def parse(
        cls, output: Location, dtype: object, max_shard_size: int | str | None
    ) -> ExportTarget:
        if not isinstance(output, str | os.PathLike):
            raise InvalidTypeError(f"The output is a path, not a {type(output).__name__}.")
        text = os.fspath(output)
        is_file_url = text.lower().startswith("file://")
        if not text or ("://" in text and not is_file_url):
            raise InvalidValueError(
                "The output must be a local file or folder. Export it, and then upload it."
            )
        storage = open_storage(text)  # It refuses what is no path, such as Path("s3://...").
        path = Path(storage.location) if is_file_url else expand_user(text)
        # Unlike pathlib, os.path does not raise for a name that is too long. `write` says so.
        is_folder = text.endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112
        # A folder's name often has a version in it, as in Qwen2.5-0.5B.
        if not is_folder and path.suffix.lower() not in WRITERS:
            if re.fullmatch(r"\.[a-z][a-z0-9]*", path.suffix):
                raise InvalidValueError(
                    f"Cannot tell a format from the name {path.name!r}. End it with one of: "
                    f"{', '.join(WRITERS)}; or with a slash, for a folder."
                )
            is_folder = True
        if max_shard_size is not None and not is_folder:
            raise InvalidValueError(f"Only a folder has shards, and {path} is a file.")
        if is_folder and os.path.exists(path / MANIFEST):  # noqa: PTH110
            raise InvalidValueError(f"{path} holds a checkpoint. Export to another folder.")
        shard_size = _SHARD_SIZE if max_shard_size is None else _parse_size(max_shard_size)
        return cls(path, is_folder, None if dtype is None else _parse_dtype(dtype), shard_size)

    def would_replace(self) -> Path | None:
        """A file of weights that is there already."""
        paths = [self.path / name for name in USUAL_NAMES] if self.is_folder else [self.path]
        return next(filter(os.path.exists, paths), None)

    def write(
        self,
        tree: Any,
        write_configs: Callable[[Path], object] = lambda path: None,
        stem: str = MODEL,
    ) -> ExportSummary:
        tree = tree if self.dtype is None else cast(tree, self.dtype)
        try:
            if not self.is_folder:
                return write_file(self.path, tree)
            # PEFT reads no index.
            limit = math.inf if stem.startswith("adapter") else self.shard_size
            return write_folder(self.path, tree, stem, limit, write_configs)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {self.path}: {error.strerror or error}."
            ) from error


def _model_part(tree: Any) -> str:
    """The part of a whole state that a model's folder gets."""
    children = dict(entries(tree) or ())
    if entries(children.get(MODEL)) is not None:
        return MODEL
    if any(not isinstance(leaf, LazyTensor) for _, leaf in named_leaves(tree)):
        raise InvalidValueError(
            "A folder holds one model's weights, and this is a whole state. Name the part that "
            f"is the model, one of: {', '.join(map(str, list(children)[:12]))}."
        )
    return ""


def export_source(source: Source, part: str, output: ExportTarget) -> ExportSummary:
    """Verify a part of an opened checkpoint, and write it."""
    if isinstance(source, ForeignSource) and not part:
        source.refuse_to_drop_adapter()
    if output.is_folder and not part:
        tree = select(source.tree, _model_part(source.tree))
    else:
        tree = select_part(source, part)
    source.verify(leaf.request() for _, leaf in named_leaves(tree) if isinstance(leaf, LazyTensor))
    if not (output.is_folder and isinstance(source, ForeignSource) and tree is source.tree):
        return output.write(tree)
    configs = {name: found for name in _CONFIGS if (found := source.read_json(name)) is not None}
    config = configs.get("config.json", {})
    if "adapter_config.json" in configs:
        stem = "adapter_model"
    else:
        stem = "diffusion_pytorch_model" if "_diffusers_version" in config else MODEL
    return output.write(tree, partial(_copy_configs, configs, output.dtype), stem)


def _copy_configs(configs: Mapping[str, Any], dtype: DType | None, folder: Path) -> None:
    def with_dtype(config: Any) -> Any:
        if dtype is None or not isinstance(config, dict):
            return config
        return {
            key: dtype.name if key in ("dtype", "torch_dtype") else with_dtype(value)
            for key, value in config.items()
        }

    for name, config in configs.items():
        (folder / name).write_text(json.dumps(with_dtype(config), indent=2), "utf-8")


def _export_path(path: Location, part: str, output: ExportTarget) -> ExportSummary:
    with open_source(path) as source:
        return export_source(source, part, output)


def _export_live(state: Any, tree: Any, part: str, output: ExportTarget) -> ExportSummary:
    if not output.is_folder:
        return output.write(select(tree, part))
    part = part or _model_part(tree)
    tree = select(tree, part)
    for key in part.split(".") if part else ():
        state = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    for framework in table.imported_frameworks():
        if (folder := framework.files.model_folder(state, tree, output.dtype)) is not None:
            tensors = as_source_tree(dict(folder.tensors), str(output.path))
            return output.write(tensors, folder.write_configs, folder.stem)
    return output.write(tree)


@public_call
def export_checkpoint(
    source: Any,
    output: Location,
    *,
    part: str | None = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write a checkpoint or a live model in a form that needs no polyaccel. All ranks call.

    Rank 0 writes. For safetensors it holds one tensor at a time, so the model may be sharded
    and larger than its memory. The output's earlier weights stay until the new are complete.

    Args:
        source: Any path that `load_checkpoint` takes; or a model, or a tree that holds one.
        output: A local `.safetensors` or `.pt` file, or a Hugging Face folder. A model of
            transformers, diffusers or PEFT gets its configuration too.
        part: The dotted name of the part to write. A folder takes "model" if there is one.
        dtype: The precision of the floating tensors, such as "bf16". By default each keeps its own.
        max_shard_size: The most that one file of a folder holds, in bytes or as in "5GB".
    """
    target = ExportTarget.parse(output, dtype, max_shard_size)
    if not isinstance(part, str | None):
        raise InvalidTypeError(f"part is a dotted name, such as 'model', and not {part!r}.")
    await_background(collective=True)
    team = Team.current()
    if isinstance(source, str | os.PathLike):
        exported = team.lead(partial(_export_path, source, part or "", target))
    else:
        live = team.run(partial(LiveState, source, team))
        exported = live.run(partial(_export_live, source, live.tree, part or "", target))
    if exported.left_out and team.rank == 0:
        names = printable(abridged(exported.left_out, 12))
        logger.warning("Left out of %s, which cannot hold them: %s", target.path, names)
