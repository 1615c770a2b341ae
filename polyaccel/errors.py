"""polyaccel's own errors. Each is a `PolyaccelError` and also the fitting built-in type."""

from collections.abc import Sequence
from typing import TYPE_CHECKING


def printable(text: object, keep: str = "\n\t") -> str:
    """The text with its control characters escaped, so that a name cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def abridged(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first `most` names for a message, as in "a, b and 3 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def name_place(error: Exception, place: str) -> None:
    """Say in which part of a tree or a model the error arose. Another library's gets a note."""
    if isinstance(error, PolyaccelError) and len(error.args) == 1:
        error.args = (f"{place}: {error.args[0]}",)
    else:
        error.add_note(f"This happened at {printable(place)}.")


class PolyaccelError(Exception):
    """The base of every error that polyaccel raises itself."""

    # TensorFlow's autograph keeps an error's type only if this very function constructs it.
    if not TYPE_CHECKING:
        __init__ = Exception.__init__

    def __str__(self) -> str:
        return printable(super().__str__())  # Messages quote names from files.


class InvalidValueError(PolyaccelError, ValueError):
    """An argument, an environment variable or a file that the user wrote has a wrong value."""


class InvalidTypeError(PolyaccelError, TypeError):
    """An argument, or a leaf of a tree, has a type that the call cannot take."""


class UnsupportedError(PolyaccelError, NotImplementedError):
    """The framework or the device cannot do what was asked."""


class FrameworkUnavailableError(PolyaccelError, ImportError):
    """A framework or an optional package is not installed, or fails to import."""


class DeviceUnavailableError(PolyaccelError, RuntimeError):
    """A device that was asked for is not there."""


class UnknownDeviceError(DeviceUnavailableError, InvalidValueError):
    """The framework has no row of that name: a typo, or a plugin that is not installed."""


class PluginError(PolyaccelError, RuntimeError):
    """A plugin's framework or row cannot be registered."""


class ConversionError(PolyaccelError, ValueError):
    """An array cannot be converted without loss, or without the copy that was forbidden."""


class NonFiniteError(PolyaccelError, FloatingPointError):
    """Gradients hold a NaN or an infinity."""


class DistributedError(PolyaccelError, RuntimeError):
    """The ranks could not join, disagree with each other, or one of them failed."""


class DistributedTimeoutError(DistributedError, TimeoutError):
    """A rank did not join, or did not reach a collective, within the timeout."""


class CheckpointError(PolyaccelError, RuntimeError):
    """A checkpoint cannot be saved or loaded."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """No checkpoint was committed at that path or step."""


class CheckpointDamagedError(CheckpointError, ValueError):
    """A checkpoint's files are truncated, altered or not what they claim to be."""


class CheckpointFormatError(CheckpointDamagedError):
    """A file is of a kind that polyaccel does not read, or the library for it is not installed.

    Despite the base class, the file is not known to be damaged.
    """


class CheckpointMismatchError(CheckpointError, ValueError):
    """A checkpoint's keys, shapes or dtypes do not fit what it is loaded into."""
