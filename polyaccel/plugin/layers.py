"""A framework's `layers` part: its common layers, described so that two models can be paired.

Checkpoints are read in torch's layout: a dense weight is (out, in), a convolution's is
(out, in, *window), and a transposed convolution's is (in, out, *window).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from polyaccel.plugin.tensors import Array

Kind = Literal["dense", "convolution", "transposed convolution", "embedding", "norm", "other"]


def dense_kernel(weight: Array) -> Array:
    """(out, in) as (in, out)."""
    return weight.T


def window_first(weight: Array) -> Array:
    """(a, b, *window) as (*window, b, a)."""
    return weight.transpose(*range(2, weight.ndim), 1, 0)


class Layer(NamedTuple):
    """A layer that has tensors of its own.

    Attributes:
        name: Its dotted name in the model.
        kind: What it computes.
        tensors: By role: "weight", "bias", "mean" and "variance". Any names, for "other".
        convert: Makes this layer's weight of one in torch's layout; None if they are the same.
        channels_last: For a convolution: flattening its output puts the channels innermost.
        epsilon: A norm's.
    """

    name: str
    kind: Kind
    tensors: Mapping[str, Any]
    convert: Callable[[Array], Array] | None = None
    channels_last: bool = False
    epsilon: float | None = None


class Adam(NamedTuple):
    """The tensors of an Adam optimizer's state.

    Attributes:
        counts: Each one that counts the steps.
        moments: Each parameter, with its first and its second moment.
    """

    counts: Sequence[Any]
    moments: Sequence[tuple[Any, Any, Any]]


class Layers:
    """The primitives behind `pair_models`. Each gives None for an object that it does not know."""

    def source_layers(self, model: Any) -> Sequence[Layer] | None:
        """The layers of a model that is saved in torch's layout, in the order of definition."""
        return None

    def source_parameters(self, optimizer: Any) -> Sequence[Any] | None:
        """The parameters of an optimizer that is saved in torch's layout, by their index."""
        return None

    def target_layers(self, model: Any) -> Sequence[Layer] | None:
        """The layers of a model to load into, in the order of definition."""
        return None

    def target_adam(self, optimizer: Any, model: Any) -> Adam | None:
        """The state of an Adam optimizer for `model`."""
        return None
