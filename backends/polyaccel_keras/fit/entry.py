"""Where Keras meets polyaccel: the dtype policy, `parallelize`, and a model's new methods."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

import polyaccel as pa
from polyaccel.plugin import errors
from polyaccel.plugin.collectives import public_call
from polyaccel.plugin.layouts import Options, Setup
from polyaccel_keras import private
from polyaccel_keras.fit import loops
from polyaccel_keras.fit.averaged import AveragedReplica
from polyaccel_keras.fit.replica import REPLICA, Replica

_log = logging.getLogger("polyaccel")
_PRECISION = "POLYACCEL_PRECISION"
_METHODS: dict[str, Callable[..., Any]] = {
    name: public_call(getattr(loops, name))
    for name in ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch")
}


def _asked_dtype() -> str | None:
    if not os.environ.get(_PRECISION, "").strip():
        return None
    name: str = keras.backend.standardize_dtype(pa.compute_dtype())
    return name


def follow_precision() -> None:
    """Set Keras's global policy by the variable, unless the script has chosen one."""
    dtype = _asked_dtype() if keras.backend.backend() == pa.get_backend().framework else None
    if dtype and os.environ[_PRECISION].strip().lower() in ("fp8", "float8"):
        raise errors.UnsupportedError(
            f"{_PRECISION}=fp8 is for torch modules, and Keras has its own layers. Set "
            f"{_PRECISION}=bf16."
        )
    if dtype not in (None, "float32") and keras.config.dtype_policy().name == "float32":
        keras.config.set_dtype_policy(f"mixed_{dtype}")


def _check_precision(model: Any) -> None:
    dtype = _asked_dtype()
    layers = [layer for layer in private.all_layers(model) if layer is not model] or [model]
    if dtype and all(layer.compute_dtype != dtype for layer in layers):
        _log.warning(
            "%s=%s has no effect on %s, which computes in %s. Call polyaccel.set_backend after "
            "importing keras and before making the layers, and give them no policy of their own.",
            *(_PRECISION, os.environ[_PRECISION], model.name, layers[-1].compute_dtype),
        )


def has_own_distribution(model: Any) -> bool:
    strategy = getattr(model, "distribute_strategy", None)
    return getattr(strategy, "num_replicas_in_sync", 1) > 1 or bool(
        keras.distribution.distribution()
    )


def _check_usable(model: Any) -> None:
    ours, selected = keras.backend.backend(), pa.get_backend().framework
    if ours != selected:
        raise errors.UnsupportedError(
            f"Keras runs on {ours}, and polyaccel on {selected}. Call polyaccel.set_backend("
            "keras.backend.backend()), with KERAS_BACKEND set to tensorflow, jax or torch."
        )
    if has_own_distribution(model):
        raise errors.UnsupportedError(
            f"{model.name} is under a tf.distribute strategy or a keras.distribution, which "
            "splits the batches itself. Remove that, and start a rank for each device with "
            "`polyaccel run`. Or keep it, give fit arrays or a tf.data.Dataset, and save with "
            "polyaccel.save_checkpoint in a LambdaCallback."
        )
    _check_precision(model)


def parallelize(model: Any, setup: Setup, options: Options) -> Any:
    """Make the model's `fit` train one model on all devices."""
    _check_usable(model)
    if given := [name for name in ("blocks", "recompute", "compile") if getattr(options, name)]:
        raise errors.UnsupportedError(
            f"parallelize takes no {' or '.join(given)} for a Keras model. Use Keras's own: "
            "compile(jit_compile=True), and keras.RematScope around the layers to recompute."
        )
    if setup.offload and not setup.row.is_host:
        raise errors.UnsupportedError(
            "A Keras model cannot be offloaded. Take offload out of POLYACCEL_PARALLEL."
        )
    if REPLICA in vars(model):
        return model
    replica = Replica(model)
    if keras.backend.backend() == "jax":
        from polyaccel_keras.fit.mesh import MeshReplica

        if setup.layout.devices > 1:
            replica = MeshReplica(model, options.plan)
    elif setup.layout.splits_model:
        raise errors.UnsupportedError(
            f"Keras on {keras.backend.backend()} can only replicate a model. Unset "
            "POLYACCEL_PARALLEL, or set KERAS_BACKEND=jax."
        )
    elif setup.ranks > 1:
        replica = AveragedReplica(model, options.per_rank_statistics)
    replica.prepare(None)
    vars(model)[REPLICA] = replica
    for name in _METHODS:
        vars(model)[name] = partial(_call, model, name)
    return model


def _call(model: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of a parallelized model. One that its class overrides still runs first."""
    own_class = vars(model)[REPLICA].model_class
    if getattr(own_class, name) is getattr(keras.Model, name):
        return _METHODS[name](vars(model)[REPLICA], *args, **kwargs)

    def behind_super(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _as_class(self, own_class):  # A callback may save the model, with its class's name.
            return _METHODS[name](vars(self)[REPLICA], *args, **kwargs)

    # `super().fit()` looks in the classes alone, so ours goes between the model's and Keras's.
    between = type("Model", (keras.Model,), {name: behind_super})
    with _as_class(model, type(own_class.__name__, (own_class, between), {})):
        return getattr(own_class, name)(model, *args, **kwargs)


@contextmanager
def _as_class(model: Any, cls: type) -> Iterator[None]:
    earlier = type(model)
    object.__setattr__(model, "__class__", cls)
    try:
        yield
    finally:
        object.__setattr__(model, "__class__", earlier)
