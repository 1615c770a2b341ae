"""TensorFlow has no mesh. Of its models, Keras's can train as one on several ranks."""

from __future__ import annotations

from typing import Any

from polyaccel.plugin.layouts import Layouts, Options, Setup
from polyaccel_keras import keras_parallelizer


class TensorFlowLayouts(Layouts):
    def parallelize(self, model: Any, setup: Setup, options: Options) -> Any:
        parallelize = keras_parallelizer(model) or super().parallelize
        return parallelize(model, setup, options)


LAYOUTS = TensorFlowLayouts()
