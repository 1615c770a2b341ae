"""Where Keras meets polyaccel: the dtype policy, `parallelize`, and `keras.Model`'s methods."""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Callable
from typing import Any

import keras

import polyaccel as pa
from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Options, Setup
from polyaccel_keras import private
from polyaccel_keras.fit import loops
from polyaccel_keras.fit.averaged import AveragedReplica
from polyaccel_keras.fit.batches import Batch, count_rows, weigh_classes
from polyaccel_keras.fit.callback import Checkpoint
from polyaccel_keras.fit.replica import TEST, TRAIN, Replica

_log = logging.getLogger("polyaccel")
_PRECISION = "POLYACCEL_PRECISION"
_REPLICA = "_polyaccel_replica"


def _asked_dtype() -> str | None:
    if not os.environ.get(_PRECISION, "").strip():
        return None
    name: str = keras.backend.standardize_dtype(pa.compute_dtype())
    return name


def follow_precision() -> None:
    """Set Keras's global policy by the variable, unless the script has chosen one."""
    dtype = _asked_dtype() if keras.backend.backend() == pa.get_backend().framework else None
    if dtype not in (None, "float32") and keras.config.dtype_policy().name == "float32":
        keras.config.set_dtype_policy(f"mixed_{dtype}")


def _check_precision(model: Any) -> None:
    dtype = _asked_dtype()
    layers = [layer for layer in private.all_layers(model) if layer is not model] or [model]
    if dtype and all(layer.compute_dtype != dtype for layer in layers):
        _log.warning(
            "%s=%s has no effect on %s, which computes in %s. Call polyaccel.set_backend before "
            "making its layers, and give them no dtype policy of their own.",
            *(_PRECISION, os.environ[_PRECISION], model.name, layers[-1].compute_dtype),
        )


def _has_own_distribution(model: Any) -> bool:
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
    if _has_own_distribution(model):
        raise errors.UnsupportedError(
            f"{model.name} is under a tf.distribute strategy or a keras.distribution, which "
            "splits the batches itself. Remove that, and start a rank for each device with "
            "`polyaccel run`. Or keep it, give fit arrays or a tf.data.Dataset, and save with "
            "polyaccel.save_checkpoint in a LambdaCallback."
        )
    _check_precision(model)


def parallelize(model: Any, setup: Setup, options: Options) -> Any:
    """Make the model's `fit` train one model on all devices."""
    install()
    _check_usable(model)
    if given := [name for name in ("blocks", "recompute", "compile") if getattr(options, name)]:
        raise errors.UnsupportedError(
            f"parallelize takes no {' or '.join(given)} for a Keras model. Use Keras's own: "
            "compile(jit_compile=True), and keras.RematScope around the layers to recompute."
        )
    if _REPLICA in vars(model):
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
        replica = AveragedReplica(model)
    replica.prepare(None)
    vars(model)[_REPLICA] = replica
    return model


def _replica_for(name: str, model: Any, arguments: dict[str, Any]) -> Replica | None:
    """What runs a call of the method `name`; None leaves it to Keras."""
    replica: Replica | None = vars(model).get(_REPLICA)
    needs_ours = any(
        isinstance(arguments.get(key), pa.Loader) for key in ("x", "validation_data")
    ) or any(isinstance(c, Checkpoint) for c in loops.listed(arguments.get("callbacks")))
    if replica is not None:
        return replica if needs_ours or name != "predict" or not replica.predicts_alone else None
    several = pa.get_world_size() > 1
    if needs_ours:
        _check_usable(model)
        if several:
            raise errors.InvalidValueError(
                f"{name} on several ranks needs one model on all of them. Call "
                "polyaccel.parallelize(model) first."
            )
        return Replica(model)
    if name == "fit" and several and not _has_own_distribution(model):
        _log.warning(
            "Rank %d is fitting a model of its own. To train one model on all ranks, call "
            "polyaccel.parallelize(model) first.",
            pa.get_rank(),
        )
    return None


def _wrap_loop(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(keras.Model, name)
    names = list(inspect.signature(ours).parameters)[1:]

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        replica = _replica_for(name, self, dict(zip(names, args, strict=False)) | kwargs)
        return ours(replica, *args, **kwargs) if replica else original(self, *args, **kwargs)

    return method


def _wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        replica: Replica | None = vars(self).get(_REPLICA)
        if replica is None:
            return original(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments
        data = pa.to_device((given["x"], given.get("y"), given.get("sample_weight")))
        batch = weigh_classes(Batch(data, count_rows(data)), given.get("class_weight"))
        replica.prepare(batch)
        self.reset_metrics()
        logs = replica.step(original, batch)
        return logs if given.get("return_dict") else private.metrics_in_order(self, logs)

    # polyaccel names a wait by the function that leads to it.
    function: Any = method
    function.__code__ = function.__code__.replace(co_qualname=original.__name__)
    return method


@functools.cache
def install() -> None:
    """Wrap `keras.Model`'s methods. A call that involves nothing of polyaccel's is Keras's own."""
    for loop in loops.fit, loops.evaluate, loops.predict:
        setattr(keras.Model, loop.__name__, _wrap_loop(loop.__name__, loop))
    keras.Model.train_on_batch = _wrap_step(TRAIN)
    keras.Model.test_on_batch = _wrap_step(TEST)
