"""Writes a checkpoint or a live model in a format that other tools read."""

from polyaccel.checkpoint.export.exporting import export_checkpoint

__all__ = ["export_checkpoint"]
