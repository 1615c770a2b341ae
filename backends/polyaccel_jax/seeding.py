"""JAX has no global generator, so polyaccel keeps one stream of keys for it."""

from __future__ import annotations

import os
import secrets
import threading
from typing import Any

import jax
import numpy as np

from polyaccel.plugin import errors
from polyaccel.plugin.seeding import Seeding
from polyaccel_jax import private
from polyaccel_jax.meshes import without_mesh

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


class JaxSeeding(Seeding):
    differs_by_rank = False

    def __init__(self) -> None:
        self._key: Any = None
        self._lock = threading.Lock()

    def _root(self) -> Any:
        return jax.random.key(secrets.randbits(32)) if self._key is None else self._key

    def seed(self, seed: int) -> None:
        with without_mesh():  # A key that is tied to no device serves under any mesh.
            self._key = jax.random.key(seed)

    def next_key(self) -> Any:
        with self._lock, without_mesh():
            root, key = jax.random.split(self._root())
            if isinstance(key, jax.core.Tracer):
                raise errors.UnsupportedError(
                    "next_key() inside a traced function would give the same key on every call. "
                    "Call it outside, and pass the key in as an argument."
                )
            self._key = root
        return key

    def get_state(self) -> Any:
        with without_mesh():
            self._key = self._root()
            data = np.array(jax.random.key_data(self._key))
        return {"data": data, "impl": str(jax.random.key_impl(self._key))}

    def set_state(self, state: Any) -> None:
        data: Any = np.array(state["data"])
        with without_mesh():
            self._key = jax.random.wrap_key_data(data, impl=state["impl"])

    def set_deterministic(self, enabled: bool) -> None:
        flags = os.environ.get("XLA_FLAGS", "").split()
        if enabled == (_DETERMINISTIC in flags):
            return
        if enabled and private.has_started() and jax.default_backend() == "gpu":
            raise errors.UnsupportedError(
                "JAX has started, and reads its determinism flag only then. Call "
                f"set_seed(deterministic=True) first, or set XLA_FLAGS={_DETERMINISTIC}."
            )
        others = [flag for flag in flags if flag != _DETERMINISTIC]
        os.environ["XLA_FLAGS"] = " ".join([*others, _DETERMINISTIC] if enabled else others)


SEEDING = JaxSeeding()
