"""The device under test, and the comparisons that checks make."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar
from unittest import SkipTest

import numpy as np
import numpy.typing as npt

import polyaccel as pa
from polyaccel.base.dtypes import by_name, is_complex
from polyaccel.plugin import Array
from polyaccel.plugin.gradients import Gradients
from polyaccel.plugin.probes import Model, Probes
from polyaccel.registry import dispatch, table

T = TypeVar("T")

# The dtypes that every row must hold, and those that go with a capability.
DTYPES = {
    **dict.fromkeys(("bool", "uint8", "int8", "int16", "int32", "int64", "float32"), ()),
    "float16": ("fp16",),
    "bfloat16": ("bf16",),
    "float64": ("float64",),
    "complex64": ("complex",),
}


def expect(condition: object, failure: str) -> None:
    """Fail the check unless `condition` holds. An `assert` would vanish under `python -O`."""
    if not condition:
        raise AssertionError(failure)


def _brief(array: Array) -> str:
    return " ".join(np.array2string(array, threshold=12, edgeitems=3).split())


def expect_same(what: str, got: Any, wanted: Any) -> None:
    """The same dtype, shape and bits."""
    got, wanted = np.asarray(pa.to_numpy(got)), np.asarray(pa.to_numpy(wanted))
    expect(got.dtype == wanted.dtype, f"{what} is {got.dtype}, expected {wanted.dtype}")
    expect(got.shape == wanted.shape, f"{what} has shape {got.shape}, expected {wanted.shape}")
    expect(got.tobytes() == wanted.tobytes(), f"{what} is {_brief(got)}, expected {_brief(wanted)}")


def expect_close(what: str, got: Any, wanted: npt.ArrayLike, tolerance: float = 1e-5) -> None:
    """The same shape, and values within a relative tolerance."""
    got, wanted = np.asarray(pa.to_numpy(got)), np.asarray(wanted)
    got = got.astype(np.complex128 if is_complex(got.dtype) else np.float64)
    expect(got.shape == wanted.shape, f"{what} has shape {got.shape}, expected {wanted.shape}")
    expect(
        np.allclose(got, wanted, rtol=tolerance, atol=0),
        f"{what} is {_brief(got)}, expected {_brief(wanted)}",
    )


@contextmanager
def expect_error(kind: type[Exception], what: str) -> Iterator[None]:
    """The block raises `kind`."""
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{what} did not raise {kind.__name__}")


def or_skip(probed: T | None, lack: str) -> T:
    """Return `probed`, or skip if it is None."""
    if probed is None:
        raise SkipTest(f"the framework has no {lack}")
    return probed


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """An environment variable, for a block. polyaccel reads an empty one as unset."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@dataclass(frozen=True)
class KernelVerdict:
    """The verdict on one op in one dtype.

    Attributes:
        op: Its name, as a row's `host_ops` takes it.
        dtype: That of the samples in which it ran.
        status: "right", "wrong" or "missing".
        detail: The first fault.
        known: The row lists the fault in `known_failures`, so it fails no check.
    """

    op: str
    dtype: str
    status: Literal["right", "wrong", "missing"]
    detail: str = ""
    known: bool = False


@dataclass(frozen=True)
class Subject:
    """The selected device, an empty folder that all of its ranks share, and a list for verdicts."""

    backend: pa.Backend
    folder: Path
    kernels: list[KernelVerdict] = field(default_factory=list)

    @property
    def probes(self) -> Probes:
        return self.backend.impl.probes

    def require(self, *capabilities: str) -> None:
        """Skip the check unless the row claims each capability."""
        for name in capabilities:
            if not self.backend.supports(name):
                raise SkipTest(f"the row does not claim {name}")

    def require_part(self, name: str) -> None:
        """Skip the check if the backend has only the default for a part."""
        if not self.backend.impl.has_part(name):
            raise SkipTest(f"the backend has no {name} part")

    def require_autodiff(self) -> None:
        """Skip the check on a framework that cannot differentiate."""
        if type(self.backend.impl.gradients).differentiate is Gradients.differentiate:
            raise SkipTest("the framework has no automatic differentiation")

    def dtypes(self) -> list[str]:
        """The names of the dtypes that the row must hold."""
        return [name for name, needs in DTYPES.items() if all(map(self.backend.supports, needs))]

    def put(self, values: npt.ArrayLike, dtype: str = "float32") -> Any:
        """A tensor on the device."""
        array = np.asarray(values).astype(by_name(dtype))
        # Unless it is asked for, a float64 array becomes the framework's default float.
        return pa.to_device(array, dtype=dtype if dtype == "float64" else None)

    def extremes(self, dtype: str) -> Array:
        """Edge values of `dtype`, which a lossy copy would change."""
        kind = by_name(dtype)
        if kind == np.bool_:
            return np.array([[True, False], [False, True]])
        if kind.kind in "iu":
            if dtype == "int64" and not self.backend.supports("int64"):
                kind = by_name("int32")
            limits = np.iinfo(kind)
            return np.array([[limits.min, limits.max], [limits.max - 1, 0]], kind)
        if is_complex(kind):
            return np.array([[1 + 2j, -3.5j], [complex(np.inf, 1e-30), 0]], kind)
        return np.array([[1 / 3, -0.0, 6e-8], [np.nan, -np.inf, 65000]]).astype(kind)

    def draw(self) -> Array:
        """Random numbers from the device's generator."""
        self.require_part("seeding")
        drawn: Array = pa.to_numpy(self.probes.uniform(16, self.backend.device))
        return drawn

    def model(self, weight: npt.ArrayLike) -> Model:
        """The framework's own model and optimizer, on the device."""
        start = np.array(weight, np.float32)
        return or_skip(self.probes.model(start, self.backend.device), "model objects")

    def model_holding_gradients(self, weight: npt.ArrayLike) -> Model:
        """`model`, on a framework whose parameters keep their gradients as `.grad`."""
        model = self.model(weight)
        or_skip(self.backend.impl.gradients.parameters(model.module), "gradients on parameters")
        return model

    def compile(self, fn: Callable[..., T]) -> Callable[..., T]:
        """`fn`, traced by the framework's compiler."""
        return or_skip(self.probes.compile(fn), "tracing compiler that polyaccel runs under")

    def host(self) -> str:
        """The name of the framework's host device."""
        return next(row.kind for row in table.rows(self.backend.impl) if row.is_host)

    def expect_on(self, what: str, tensor: Any, backend: pa.Backend | None = None) -> None:
        """The tensor is the framework's own, and lies on the device (or on `backend`)."""
        backend = backend or self.backend
        expect(
            dispatch.framework_of(tensor) is backend.impl,
            f"{what} is a {type(tensor).__name__}, not a {backend.framework} tensor",
        )
        # Where a process drives one device, the framework may call it number 0.
        _, native_index = backend.impl.devices.parse(backend.device) or (None, None)
        wanted = backend.index if native_index is None else native_index
        kind, index = backend.impl.tensors.device_of(tensor)
        expect(
            (kind, index) == (backend.kind, wanted),
            f"{what} is on {kind}:{index}, expected {backend.kind}:{wanted}",
        )
