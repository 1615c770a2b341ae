"""Reads MindSpore's .ckpt files, whose keys are the parameters' own names."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

import mindspore as ms

from polyaccel.plugin.files import Conversion, FileContext, Files
from polyaccel.plugin.state import Stateful
from polyaccel_mindspore.tensors import OPTIMIZERS, TENSORS

_SUFFIX = ".ckpt"
# What an optimizer and the training callbacks add to a network's file, besides the slots.
_SCALARS = (
    *("global_step", "learning_rate", "momentum", "beta1_power", "beta2_power"),
    *("epoch_num", "step_num", "loss_scale", "scale_sense"),
)


def _has_checksum(path: Path) -> bool:
    """Asked to check a file that has none, MindSpore warns."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 17))
        return file.read(7) == b"crc_num"


class MindSporeFiles(Files):
    def read(self, format: str, path: Path) -> Any:
        with tempfile.TemporaryDirectory() as scratch:
            if path.suffix != _SUFFIX:  # MindSpore opens no other name.
                path = Path(shutil.copyfile(path, Path(scratch, f"copy{_SUFFIX}")))
            found = ms.load_checkpoint(str(path), crc_check=_has_checksum(path))
        return {
            name: TENSORS.to_host(value) if isinstance(value, ms.Tensor) else value
            for name, value in found.items()
        }

    def convert(
        self, owner: Any, adapter: Stateful, saved: Any, context: FileContext
    ) -> Conversion | None:
        is_cell = isinstance(owner, ms.nn.Cell)
        if context.format != "MindSpore" or not is_cell or not isinstance(saved, dict):
            return None
        own = adapter.state()
        names = {key: getattr(value, "name", key) for key, value in own.items()}
        names = {key: name if name in saved else key for key, name in names.items()}
        mine = {key: saved[name] for key, name in names.items() if name in saved}
        if isinstance(owner, OPTIMIZERS):
            return Conversion(mine)
        taken = set(names.values())

        def is_training_state(name: str) -> bool:
            is_slot = "global_step" in saved and name.partition(".")[2] in taken
            return is_slot or name.partition("_group_")[0] in _SCALARS

        rest = {k: v for k, v in saved.items() if k not in taken and not is_training_state(k)}
        return Conversion(mine | rest)


FILES = MindSporeFiles()
