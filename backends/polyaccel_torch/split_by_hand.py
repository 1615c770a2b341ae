"""Tensor parallelism that a script applies itself, whose ranks must share their data."""


def watch() -> None:
    """Nothing is watched."""
