"""Writes a checkpoint or a live model in a format that other tools read."""
