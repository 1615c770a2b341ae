"""Checkpoints that other tools wrote."""

from polyaccel.checkpoint.foreign.folders import foreign_steps, has_final_model, open_foreign
from polyaccel.checkpoint.foreign.source import ForeignSource

__all__ = ["ForeignSource", "foreign_steps", "has_final_model", "open_foreign"]
