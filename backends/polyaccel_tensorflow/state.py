"""TensorFlow's tensors, variables and modules in checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from polyaccel.plugin import DType, errors
from polyaccel.plugin.state import Blank, Mutability, Read, State, Stateful, aligned_array
from polyaccel_keras import keras_adapter
from polyaccel_tensorflow import private
from polyaccel_tensorflow.tensors import TENSORS


class ModuleState(Stateful):
    """A `tf.Module`'s variables by attribute path, with any Keras objects that it holds."""

    is_model = True

    def __init__(self, module: Any) -> None:
        self._module = module

    def state(self) -> dict[str, Any]:
        def wanted(value: Any) -> bool:
            return isinstance(value, tf.Variable | tf.random.Generator) or _is_keras(type(value))

        found = private.flatten_module(self._module, predicate=wanted, with_path=True)
        return {".".join(map(str, path)): value for path, value in found}

    def frozen(self) -> list[str]:
        variables = {k: v for k, v in self.state().items() if isinstance(v, tf.Variable)}
        return [key for key, variable in variables.items() if not variable.trainable]


class GeneratorState(Stateful):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state(self) -> Any:
        return self._generator.state


def _is_keras(cls: type) -> bool:
    return keras_adapter(cls) is not None


class TensorFlowState(State):
    def adapter(self, cls: type) -> Callable[[Any], Stateful] | None:
        if issubclass(cls, tf.random.Generator):
            return GeneratorState
        return keras_adapter(cls) or (ModuleState if issubclass(cls, tf.Module) else None)

    def parser(self, cls: type) -> Callable[[str], Any] | None:
        if issubclass(cls, tf.DType):  # It is spelled <dtype: 'float32'>.
            return lambda text: tf.as_dtype(text.removeprefix("<dtype: '").removesuffix("'>"))
        return None

    def describe(self, tensor: Any) -> tuple[DType, tuple[int, ...]]:
        if not isinstance(tensor, tf.Tensor | tf.Variable):
            raise errors.InvalidTypeError("it is sparse or ragged. Make a dense tensor of it")
        if not tensor.shape.is_fully_defined() and tf.executing_eagerly():
            tensor = tf.convert_to_tensor(tensor)
        return super().describe(tensor)

    def restore(self, like: Any, read: Read) -> Any:
        return self.tensors.from_host(read(), like.device)

    def allocate(self, like: Any, dtype: DType, shape: tuple[int, ...]) -> Blank | None:
        if tf.DeviceSpec.from_string(like.device).device_type != "CPU":
            return None
        array, device = aligned_array(dtype, shape), like.device

        def finish() -> Any:
            shared = self.tensors.share(array, device)
            return self.tensors.from_host(array, device) if shared is None else shared

        return Blank(array, finish)

    def mutability(self, tensor: Any) -> Mutability:
        return "variable" if isinstance(tensor, tf.Variable) else "immutable"

    def fill(self, tensor: Any, read: Read) -> None:
        tensor.assign(self.restore(tensor, read), read_value=False)


STATE = TensorFlowState(TENSORS)
