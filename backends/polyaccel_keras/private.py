"""Every private name of Keras's that this backend uses. A test checks that each exists."""

from operator import attrgetter

from keras.src.backend.common import global_state
from keras.src.random import seed_generator

get_global = global_state.get_global_attribute
set_global = global_state.set_global_attribute
global_seed_generator = seed_generator.global_seed_generator
optimized_variables = attrgetter("_trainable_variables")
VARIABLE_STORAGE = "_value"
