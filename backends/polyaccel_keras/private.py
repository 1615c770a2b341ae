"""Every private name of Keras's that this backend uses. A test checks that each exists."""

from operator import attrgetter
from typing import Any

from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.saving.saving_lib import DiskIOStore, H5IOStore, _load_state, _save_state

get_global = global_state.get_global_attribute
set_global = global_state.set_global_attribute
global_seed_generator = seed_generator.global_seed_generator
optimized_variables = attrgetter("_trainable_variables")
VARIABLE_STORAGE = "_value"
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
