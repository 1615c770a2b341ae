"""Checkpoints that are atomic, checksummed and portable."""

from polyaccel.checkpoint.load.loading import latest_step, load_checkpoint, resume
from polyaccel.checkpoint.save.saving import SaveHandle, save_checkpoint
from polyaccel.checkpoint.state.kinds import PerRank, Trainable

__all__ = [
    "PerRank",
    "SaveHandle",
    "Trainable",
    "latest_step",
    "load_checkpoint",
    "resume",
    "save_checkpoint",
]
