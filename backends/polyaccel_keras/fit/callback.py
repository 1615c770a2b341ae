"""The callback that saves and resumes `fit`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras

import polyaccel as pa
from polyaccel.plugin import errors
from polyaccel_keras.fit.batches import Batches
from polyaccel_keras.fit.replica import optimizers_of

# What Keras's History, EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember.
_REMEMBERED = ("history", "epoch", "best", "best_epoch", "best_weights", "wait", "cooldown_counter")


@dataclass
class Run:
    """Where a `fit` stands.

    Attributes:
        batches: Its training data.
        callbacks: The other callbacks.
        epoch: The epoch under way, from 0.
        batch: The steps taken in that epoch.
        step: The steps taken in all epochs.
        interrupted: A signal stopped it, perhaps in the middle of an epoch.
    """

    batches: Batches
    callbacks: list[Any]
    epoch: int
    batch: int = 0
    step: int = 0
    interrupted: bool = False


def _remembering(callbacks: list[Any]) -> dict[str, Any]:
    """Keras's own callbacks and their subclasses, by class name and place among their like."""
    kinds = keras.callbacks
    named: dict[str, Any] = {}
    for kind in kinds.History, kinds.EarlyStopping, kinds.ReduceLROnPlateau, kinds.ModelCheckpoint:
        found = (callback for callback in callbacks if isinstance(callback, kind))
        named |= {f"{kind.__name__}{place}": callback for place, callback in enumerate(found)}
    return named


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves `fit` to a run folder, and resumes from it, in the middle of an epoch too.

    It saves after each epoch, and when a rank receives SIGTERM or SIGUSR1, which also ends `fit`.

    Args:
        path: The run folder, as for `save_checkpoint`.
        every: Also save after this many steps.
        keep: How many of the latest checkpoints to keep; None keeps all.
        extra: More objects to save and restore in place, by name.

    Attributes:
        resumed_step: The step that the last `fit` went on from; None if it started afresh.
        interrupted: A signal ended the last `fit` early.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int | None = 2,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        for name, value in (("every", every), ("keep", keep)):
            if value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise errors.InvalidValueError(
                    f"Checkpoint's {name} must be a whole number from 1, or None, not {value!r}."
                )
        self._path, self._every, self._keep = path, every, keep
        self._extra = dict(extra or {})
        self.resumed_step: int | None = None
        self.interrupted = False
        self._is_started = False

    def start(self, run: Run) -> None:
        """Called by `fit`, before it reads a batch: restore the position in the data."""
        self._run, self._is_started = run, True
        self.resumed_step, self.interrupted = None, False
        into = {"position": None, "loader": run.batches.loader}
        if saved := pa.load_checkpoint(self._path, into=into, missing_ok=True):
            run.epoch, run.batch, run.step = saved["position"]
            self.resumed_step = run.step

    def _objects(self) -> dict[str, Any]:
        model = self.model
        extra = {"extra": self._extra} if self._extra else {}
        return {"model": model, **optimizers_of(model), **extra}

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._is_started:
            raise errors.InvalidValueError(
                "Checkpoint needs polyaccel's fit. Call polyaccel.parallelize(model) first."
            )
        self._is_started = False
        pa.stop_requested()  # From now on a signal is noted, and does not end the process.
        if self.resumed_step is None:
            return
        into = self._objects() | dict.fromkeys(("position", "loader", "metrics", "callbacks"))
        saved = pa.load_checkpoint(self._path, into=into, step=self.resumed_step)
        self._extra.update(saved.get("extra", {}))
        if self._run.batch:
            variables = self.model.metrics_variables
            if [v.shape for v in variables] != [tuple(v.shape) for v in saved["metrics"]]:
                raise errors.CheckpointMismatchError(
                    f"{self._path} was saved in the middle of an epoch, with other metrics than "
                    "the model has now. Compile it with the same metrics until that epoch ends."
                )
            for variable, value in zip(variables, saved["metrics"], strict=True):
                variable.assign(value)
        for name, callback in _remembering(self._run.callbacks).items():
            vars(callback).update(saved["callbacks"].get(name, {}))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run = self._run
        run.interrupted = self.interrupted = pa.stop_requested()
        if run.interrupted or (self._every and run.step % self._every == 0):
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save()

    def _save(self) -> None:
        run = self._run
        state = self._objects() | {
            "position": [run.epoch, run.batch, run.step],
            "loader": run.batches.to_save(),
            "metrics": [keras.ops.convert_to_numpy(v) for v in self.model.metrics_variables],
            "callbacks": {
                name: {key: vars(callback)[key] for key in _REMEMBERED if key in vars(callback)}
                for name, callback in _remembering(run.callbacks).items()
            },
        }
        pa.save_checkpoint(self._path, state, step=run.step, keep=self._keep)
