"""What earlier releases wrote differently, read as if this one had written it.

| They wrote | It is read as |
|---|---|
| no `run` in `info` | a run that is named by its run folder |
| an OmegaConf config resolved, with its interpolations as notes | the config unresolved |
| no `classes` | plain values, but for what looks like a model or an optimizer |

An object migrates its own older state: see `_convert_saved_state` in `Loader`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyaccel.checkpoint.format.source import entries


def run_of(info: Mapping[str, object], run_folder: str) -> str:
    """The id of the run that a checkpoint belongs to."""
    return str(info.get("run", run_folder))


def unresolved(values: Any, notes: Any, path: tuple[Any, ...] = ()) -> Any:
    """A config's values, with the interpolations that were noted beside them put back."""
    if not notes:
        return values
    if path in notes or not isinstance(values, dict | list | tuple):
        return notes.get(path, values)
    result = {key: unresolved(child, notes, (*path, key)) for key, child in entries(values) or ()}
    return result if isinstance(values, dict) else type(values)(result.values())


def looks_like_an_object(saved: Any, notes: Any) -> bool:
    """Whether a part whose class was not recorded is the state of a model or an optimizer."""
    return notes is not None or (isinstance(saved, dict) and "param_groups" in saved)
