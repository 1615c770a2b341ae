"""TensorFlow's three sources of randomness: the op-level seed, its global Generator, and Keras.

The op-level stream (`tf.random.normal` and its kin) keeps its position inside each kernel, where
it cannot be read. So a restored state starts a new stream, which does not repeat the old one.
"""

from __future__ import annotations

import random
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from polyaccel.plugin.seeding import Seeding
from polyaccel_keras.private import get_global, global_seed_generator, set_global
from polyaccel_tensorflow import private

_KERAS_GENERATOR = "global_seed_generator"


class TensorFlowSeeding(Seeding):
    def seed(self, seed: int) -> None:
        # Keras also reseeds Python and NumPy, which may have been drawn from since set_seed.
        python_state, numpy_state = random.getstate(), np.random.get_state()
        keras.utils.set_random_seed(seed)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        tf.random.set_seed(seed)
        try:
            tf.random.get_global_generator().reset_from_seed(seed)
        except RuntimeError:  # With deterministic ops, it refuses to make an unseeded one.
            tf.random.set_global_generator(tf.random.Generator.from_seed(seed))

    def get_state(self) -> Any:
        # Making Keras's generator draws from Python's, so one that is not there is not made.
        made = get_global(_KERAS_GENERATOR)
        return {
            "generator": tf.random.get_global_generator().state.numpy(),
            "keras": None if made is None else made.state.numpy(),
            "ops": private.global_seed(),
        }

    def set_state(self, state: Any) -> None:
        tf.random.get_global_generator().reset(np.array(state["generator"]))
        if state["keras"] is None:
            set_global(_KERAS_GENERATOR, None)
        else:
            global_seed_generator().state.assign(np.array(state["keras"]))
        if (seed := state.get("ops", private.global_seed())) is not None:
            private.reseed_new_ops(random.Random(seed).getrandbits(31))

    def set_deterministic(self, enabled: bool) -> None:
        if enabled:
            tf.config.experimental.enable_op_determinism()
        else:
            private.disable_op_determinism()


SEEDING = TensorFlowSeeding()
