"""The version of polyaccel."""

__version__ = "0.1.0"
