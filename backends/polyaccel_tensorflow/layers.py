"""TensorFlow's layers are Keras's."""

from polyaccel_keras.layers import LAYERS

__all__ = ["LAYERS"]
