"""Every private name of Keras's that this backend uses. A test checks that each exists."""

from operator import attrgetter

from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.saving.saving_lib import H5IOStore, _load_state, _save_state

get_global = global_state.get_global_attribute
set_global = global_state.set_global_attribute
global_seed_generator = seed_generator.global_seed_generator
optimized_variables = attrgetter("_trainable_variables")
VARIABLE_STORAGE = "_value"
WeightStore = H5IOStore
save_state = _save_state
load_state = _load_state
