"""Keras on JAX: the variables and the batch lie on the mesh, and one compiled step spans it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import polyaccel as pa
from polyaccel.plugin.collectives import public_call
from polyaccel_keras import private
from polyaccel_keras.fit.batches import Batch, map_arrays
from polyaccel_keras.fit.replica import TEST, TRAIN, Logs, Replica, as_python, variables_of
from polyaccel_keras.fit.swaps import swapped

_DATA_AXES = ("replicate", "shard")


def _plan_names(variables: list[Any], weights: list[Any]) -> list[str]:
    """Each variable's dotted path. An optimizer's slot goes by the path of its weight."""
    owners = {weight.path.replace("/", "_"): weight for weight in weights}

    def name(variable: Any) -> str:
        stem = variable.name
        while stem and stem not in owners:
            stem = stem.rpartition("_")[0]
        path: str = owners.get(stem, variable).path
        return path.replace("/", ".")

    return [name(variable) for variable in variables]


def _spanning_ranks(variables: list[Any]) -> list[Any]:
    """Those of which a rank cannot read all."""
    values = ((variable, variable.value) for variable in variables)
    return [v for v, x in values if not (x.is_fully_addressable or x.is_fully_replicated)]


@public_call
def save(model: Any, write: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """A sharded model's `save` or `save_weights`. All ranks call, and rank 0 writes."""
    swaps = []
    for variable in _spanning_ranks(variables_of(model)):
        whole = pa.full_state_dict(variable.value)
        if pa.is_main_process():
            swaps.append((variable, private.VARIABLE_STORAGE, whole))
    if pa.is_main_process():
        with swapped(swaps):
            write(*args, **kwargs)
    pa.barrier()


@public_call
def get_weights(model: Any) -> list[Any]:
    """A sharded model's, which `EarlyStopping` keeps. All ranks call."""
    return list(pa.full_state_dict([weight.value for weight in model.weights]))


class MeshReplica(Replica):
    def __init__(self, model: Any, plan: Mapping[str, Any] | None) -> None:
        super().__init__(model)
        self._plan = plan
        self._mesh = mesh = pa.get_mesh()
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._by_rows = NamedSharding(mesh, PartitionSpec(_DATA_AXES))
        self._shardings: dict[int, Any] = {}
        self.predicts_alone = pa.get_world_size() == 1 or mesh.shape["replicate"] == mesh.size
        for name, method in (("train_step", TRAIN), ("test_step", TEST)):
            vars(model)[name] = partial(self._constrained, getattr(model, name), method)
        if not self.predicts_alone:
            vars(model).update(
                save=partial(save, model, model.save),
                save_weights=partial(save, model, model.save_weights),
                get_weights=partial(get_weights, model),
            )

    def prepare(self, batch: Batch | None) -> None:
        super().prepare(batch)
        variables = variables_of(self.model)
        if self.model.weights and any(id(v) not in self._shardings for v in variables):
            names = _plan_names(variables, self.model.weights)
            tree = [{name: v.value} for name, v in zip(names, variables, strict=True)]
            placed = jax.tree.leaves(pa.parallelize(tree, plan=self._plan))
            for variable, value in zip(variables, placed, strict=True):
                variable.assign(value)
                self._shardings[id(variable)] = value.sharding

    def _groups(self, method: object) -> list[list[Any]]:
        """The variables of a step's state, as Keras groups them. With no method, `predict`'s."""
        model = self.model
        slots = [model.optimizer.variables] if method is TRAIN else []
        metrics = [model.metrics_variables] if method else []
        return [model.trainable_variables, model.non_trainable_variables, *slots, *metrics]

    def _sharding(self, variable: Any) -> Any:
        return self._shardings.get(id(variable), self._whole)

    def _values(self, groups: list[list[Any]]) -> tuple[list[Any], ...]:
        """The variables' values on the mesh. `set_weights` and `reset_state` leave one device's."""

        def on_mesh(variable: Any) -> Any:
            if variable.value.sharding.num_devices != self._mesh.size:
                variable.assign(pa.to_device(variable.value, self._sharding(variable)))
            return variable.value

        return tuple(list(map(on_mesh, group)) for group in groups)

    def _split(self, data: Any) -> Any:
        """Inside jit, rows can be split unevenly, which an argument's cannot."""
        split = partial(jax.lax.with_sharding_constraint, shardings=self._by_rows)
        return map_arrays(lambda x: split(x) if isinstance(x, jax.core.Tracer) else x, data)

    def _constrained(self, step: Callable[..., Any], method: object, state: Any, data: Any) -> Any:
        logs, state = step(state, self._split(data))
        values, structure = jax.tree.flatten(state)
        shardings = [self._sharding(variable) for variable in chain(*self._groups(method))]
        state = jax.tree.unflatten(structure, jax.lax.with_sharding_constraint(values, shardings))
        return jax.lax.with_sharding_constraint(
            jax.tree.map(jax.numpy.asarray, logs), self._whole
        ), state

    def _global(self, data: Any, rows: int) -> Any:
        """Every rank's rows. Padding would reach the metrics, so an uneven batch goes whole."""
        world = pa.init_distributed()
        devices = self._by_rows.num_devices // self._mesh.shape["tensor"] // world.data_size
        if len(set(pa.all_gather(rows))) == 1 and rows % devices == 0:
            return pa.global_batch(data)
        own = 0 if world.rank % (world.size // world.data_size) else rows
        whole = pa.all_gather(map_arrays(lambda x: np.asarray(x)[:own], data))
        return pa.to_device(whole, self._whole)

    def _step(self, method: Callable[..., Logs], batch: Batch) -> Logs:
        # Keras's train_on_batch refuses arrays that span processes, so its step is called here.
        model, groups = self.model, self._groups(method)
        (model.make_train_function if method is TRAIN else model.make_test_function)()
        function = model.train_function if method is TRAIN else model.test_function
        logs, state = function(self._values(groups), iter([self._global(*batch)]))
        for variable, value in zip(chain(*groups), chain(*state), strict=True):
            variable.assign(value)
        return as_python(logs)

    @cached_property
    def _forward(self) -> Callable[..., Any]:
        def forward(state: Any, x: Any) -> Any:
            outputs, updated = self.model.predict_step(state, (self._split(x),))
            return jax.lax.with_sharding_constraint(outputs, self._whole), updated

        return jax.jit(forward)

    def predict(self, batch: Batch) -> Any:
        groups = self._groups(None)
        x = self._global(batch.data[0], batch.rows)
        outputs, updated = self._forward(self._values(groups), x)
        for variable, value in zip(groups[1], updated, strict=True):
            variable.assign(value)
        return map_arrays(np.asarray, outputs)
