"""Checkpoints that are atomic, checksummed and portable."""

from polyaccel.checkpoint.load.loading import latest_step, load_checkpoint
from polyaccel.checkpoint.save.saving import SaveHandle, save_checkpoint
from polyaccel.checkpoint.state.kinds import PerRank

__all__ = ["PerRank", "SaveHandle", "latest_step", "load_checkpoint", "save_checkpoint"]
