"""Every private name of Keras's that this backend uses. A test checks that each exists."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from keras.src.backend.common import global_state, masking
from keras.src.random import seed_generator
from keras.src.saving.saving_lib import DiskIOStore, H5IOStore, _load_state, _save_state

get_global = global_state.get_global_attribute
set_global = global_state.set_global_attribute
global_seed_generator = seed_generator.global_seed_generator
optimized_variables = attrgetter("_trainable_variables")
VARIABLE_STORAGE = "_value"
get_mask = masking.get_keras_mask
set_mask = masking.set_keras_mask
BATCH_MOMENTS = "_moments"
WeightStore = H5IOStore
AssetStore = DiskIOStore
save_state = _save_state
load_state = _load_state
adam_moments = attrgetter("_momentums", "_velocities")
step_counter = attrgetter("_iterations")


def all_layers(layer: Any, **options: bool) -> list[Any]:
    return list(layer._flatten_layers(**options))


def build_for(model: Any, batch: Any) -> None:
    """Build a compiled model, its metrics and its optimizer, without computing anything."""
    model._symbolic_build(data_batch=batch)


def metrics_in_order(model: Any, logs: Any) -> Any:
    return model._flatten_metrics_in_order(logs)


def restored_epoch(model: Any) -> int:
    """The epoch from which Keras's BackupAndRestore resumes."""
    return int(model._initial_epoch or 0)


def wrapped_function(loss_or_metric: Any) -> Any:
    """The function that a loss or a metric is made of; None if it has none."""
    return getattr(loss_or_metric, "fn", None) or getattr(loss_or_metric, "_fn", None)


def compiled_metrics(metric: Any) -> list[Any] | None:
    """What `compile` was given, if `metric` is the one that holds its metrics."""
    if not hasattr(metric, "_user_metrics"):
        return None
    return [metric._user_metrics, metric._user_weighted_metrics]


def swap_compiled_losses(model: Any, change: Callable[[Any], Any]) -> list[tuple[Any, str, Any]]:
    """The attribute that lists the built losses of `compile`, with each one changed."""
    holder = getattr(model, "_compile_loss", None)
    if holder is None or not holder._flat_losses:
        return []
    changed = [entry._replace(loss=change(entry.loss)) for entry in holder._flat_losses]
    return [(holder, "_flat_losses", changed)]
