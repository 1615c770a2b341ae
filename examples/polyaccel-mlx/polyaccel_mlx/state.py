"""MLX's modules and optimizers in checkpoints."""

from functools import partial

import mlx.nn as nn
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_unflatten

from polyaccel.plugin.state import State, Stateful, TensorRef
from polyaccel_mlx.tensors import TENSORS


class ArraysState(Stateful):
    """An object that gives its arrays as one tree, and takes such a tree back."""

    def __init__(self, tree, update, is_model=False):
        self.is_model = is_model
        self._arrays, self._update = dict(tree_flatten(tree)), update

    def state(self):
        get, put = self._arrays.__getitem__, self._arrays.__setitem__
        return {name: TensorRef(partial(get, name), partial(put, name)) for name in self._arrays}

    def load(self, state):
        self._update(tree_unflatten(list(self._arrays.items())))


class MlxState(State):
    def adapter(self, cls):
        if issubclass(cls, nn.Module):
            return lambda module: ArraysState(module.parameters(), module.update, is_model=True)
        if issubclass(cls, Optimizer):
            return lambda optimizer: ArraysState(optimizer.state, optimizer.state.update)
        return None

    def restore(self, like, read):
        return TENSORS.from_host(read(), None)


STATE = MlxState(TENSORS)
