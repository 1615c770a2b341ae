"""Which storage a path or a URL means."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypeAlias

from polyaccel.checkpoint.storage.base import Storage
from polyaccel.checkpoint.storage.local import LocalStorage
from polyaccel.checkpoint.storage.remote import open_remote
from polyaccel.errors import InvalidTypeError, InvalidValueError

Location: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_URL_IN_A_PATH = re.compile(r"((?:s3a?|gc?s|az|abfss?|oss|hf|https?):)/(?!/)")


def open_storage(path: Location) -> Storage:
    """The storage for a path or a URL. Nothing is read or made."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str):
        raise InvalidTypeError(
            f"A checkpoint's path is a string or a Path, not a {type(path).__name__}. "
            "The path is the first argument."
        )
    if not text:
        raise InvalidValueError("The checkpoint's path is empty. For this folder, pass '.'.")
    if "\0" in text:
        raise InvalidValueError("The checkpoint's path holds a null character.")
    if _URL.match(text) and "://" in text:
        return open_remote(text)
    if (match := _URL_IN_A_PATH.match(text)) and not Path(match[1]).is_dir():
        raise InvalidValueError(
            f"The checkpoint's path starts with {match[0]} and one slash, so it would be a local "
            f"folder. pathlib does that to a URL: pass {match[0]}/... as a string."
        )
    return LocalStorage(text)
