"""JAX's part of `compare`: traces a function, then runs its primitives one at a time.

Its interface is `polyaccel.compare.part.Comparing`. XLA's fusions are not seen this way.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from polyaccel.plugin import Array

T = TypeVar("T")

# A primitive that only calls another program, and the parameter that holds that program.
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_BOOKKEEPING = ("device_put", "sharding_constraint", "reshard", "stop_gradient", "name", "empty")
_SKIPPED = {
    **dict.fromkeys(("shard_map", "pallas_call", "ffi_call"), "custom kernel"),
    **dict.fromkeys(("svd", "eigh", "eig", "qr", "geqrf", "lu"), "more than one result is right"),
    **dict.fromkeys(("approx_top_k", "schur"), "more than one result is right"),
    "rng_bit_generator": "random",
    "rng_uniform": "random",
}
# What these compute depends on the width of their floats.
_NO_FLOAT64 = ("bitcast_convert_type", "nextafter", "reduce_precision")
_JAX_FOLDER = f"{Path(jax.__file__).parent}/"
_PRODUCTS = ("dot_general", "conv_general_dilated")

_REPRODUCER = """\
# {title!r}
# Exits with 1 while the device gets this call wrong. Its data is in the .npz file beside it.
import sys
from pathlib import Path

import jax
import numpy as np

jax.config.update("jax_enable_x64", True)
saved = np.load(Path(__file__).with_suffix(".npz"))
program = jax.export.deserialize(bytearray(saved["program"]))
inputs = [
    jax.device_put(np.frombuffer(saved[f"input{{i}}"], a.dtype).reshape(a.shape), device)
    for device in jax.devices({platform!r})[:1]
    for i, a in enumerate(program.in_avals)
]
got, expected = np.asarray(program.call(*inputs)[{output}]), saved["expected"]
if got.dtype.kind == "c":
    got = np.stack([got.real, got.imag], -1)
got = got.astype(expected.dtype)
with np.errstate(all="ignore"):
    share = np.nan_to_num(abs(got.astype(float) - expected) / saved["allowed"], nan=np.inf)
    share = np.where((got == expected) | (np.isnan(got) & np.isnan(expected)), 0, share)
    is_wrong = share.max() > 1 or np.sqrt(np.mean(share**2)) > {average!r}
worst = share.argmax()
print(f"element {{worst}} is {{got.flat[worst]}}, and should be {{expected.flat[worst]}}")
print("WRONG" if is_wrong else "right")
sys.exit(int(is_wrong))
"""


def _array(value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_narrow else array


def _wide(dtype: Any) -> Any:
    if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    return dtype


def _bind(equation: Any, inputs: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params or equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


class _Call:
    """A `polyaccel.compare.part.Call`."""

    def __init__(self, equation: Any, inputs: Sequence[Any], scope: str, device: Any) -> None:
        self._equation, self._device = equation, device
        self._inputs = [
            np.asarray(value, var.aval.dtype)
            for value, var in zip(inputs, equation.invars, strict=True)
        ]
        self.op, self.device = equation.primitive.name, device.platform
        self.backward = "transpose(" in scope
        scopes = re.sub(r"\w+\(|\)", "", scope).split("/")  # Without jvp(...) and the like.
        self.model, *path = [name for name in scopes if name] or [""]
        self.module = ".".join(path)
        self.where = ""
        self.outputs: list[Any] = []
        self._host: list[Array] | None = None

    def _run_on_host(self, inputs: Sequence[Array], params: Any = None) -> list[Array]:
        with jax.default_device(host := jax.local_devices(backend="cpu")[0]):
            outputs = _bind(self._equation, jax.device_put(inputs, host), params)
        return [_array(output) for output in outputs]

    def repeat(self) -> None:
        """Run the primitive on the host, unless that is the device."""
        if self.device != "cpu":
            self._host = self._run_on_host(self._inputs)

    def describe_inputs(self) -> list[str]:
        return [f"{array.dtype}{list(array.shape)}" for array in self._inputs]

    def inputs(self) -> list[Array]:
        return [_array(array) for array in self._inputs]

    def precisions(self) -> Iterator[str]:
        names = {each.dtype.name for each in (*self._inputs, *self.outputs)}
        yield from names
        if self.op in _PRODUCTS and self.device != "cpu" and "float32" in names:
            # Unless asked for the highest, a TPU multiplies in bfloat16, and a GPU in TF32.
            chosen = str(self._equation.params["precision"]).upper()
            if "HIGHEST" not in chosen and "F32_F32_F32" not in chosen.replace("TF32", ""):
                yield "tf32" if self.device == "gpu" and "BF16" not in chosen else "bfloat16"

    def on_device(self) -> list[Array]:
        return [_array(output) for output in self.outputs]

    def on_host(self) -> list[Array] | None:
        return self._host

    def nudged(self, change: Callable[[Array], Array]) -> list[Array] | None:
        if self._host is None:
            return self.in_float64(change)
        return self._run_on_host(
            [
                np.asarray(change(array), array.dtype) if _wide(array.dtype).kind in "fc" else array
                for array in self._inputs
            ]
        )

    def in_float64(self, change: Callable[[Array], Array] = np.asarray) -> list[Array] | None:
        if self.op in _NO_FLOAT64:
            return None
        inputs = [array.astype(_wide(array.dtype)) for array in self._inputs]
        inputs = [change(array) if array.dtype.kind in "fc" else array for array in inputs]
        params = {name: _wide(value) for name, value in self._equation.params.items()}
        with jax.enable_x64(True):
            try:
                return self._run_on_host(inputs, self._with_wide_programs(params))
            except Exception:  # Such as a program in its parameters that is typed for float32.
                return None

    def _with_wide_programs(self, params: dict[str, Any]) -> dict[str, Any]:
        """A scatter holds the program that combines two values, traced for one dtype."""
        if (update := params.get("update_jaxpr")) is not None:
            scalars = [np.zeros((), _wide(var.aval.dtype)) for var in update.invars]
            combine = core.jaxpr_as_fun(core.ClosedJaxpr(update, params["update_consts"]))
            params["update_jaxpr"] = jax.make_jaxpr(combine)(*scalars).jaxpr
        return params

    def write_reproducer(
        self, script: Path, requires: str | None, check: dict[str, Any] | None
    ) -> bool:
        if check is None:
            return False
        try:
            with jax.default_device(self._device):
                run = jax.jit(lambda *inputs: _bind(self._equation, inputs))
                program = jax.export.export(run)(*self._inputs).serialize()
        except (ImportError, ValueError):  # Without flatbuffers, or with a vendor's custom call.
            return False
        raw: dict[str, Any] = {f"input{i}": array.tobytes() for i, array in enumerate(self._inputs)}
        saved: dict[str, Any] = {
            name: np.frombuffer(data, np.uint8)
            for name, data in {**raw, "program": program}.items()
        }
        saved |= {"expected": check["expected"], "allowed": check["allowed"]}
        np.savez(script.with_suffix(".npz"), **saved)
        title = f"{self.op} on {self.device}, from {self.where}"
        script.write_text(_REPRODUCER.format(title=title, platform=self.device, **check), "utf-8")
        return True


class _Interpreter:
    """Runs a traced program, and tells the observer of each primitive."""

    def __init__(self, observer: Any, device: Any) -> None:
        self._observer, self._device = observer, device

    def run(self, program: Any, args: Sequence[Any], scope: str = "", where: str = "") -> list[Any]:
        """`scope` and `where` are those of the primitive that holds this program."""
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *args), strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else values[var]

        # JAX traces a function of its own only once, so the lines in it are those of its first use.
        is_jaxs_own = f" at {_JAX_FOLDER}" in (jaxpr.debug_info.func_src_info or "")
        last_reader = {
            id(var): equation for equation in jaxpr.eqns for var in equation.invars
        } | dict.fromkeys(map(id, jaxpr.outvars))
        for equation in jaxpr.eqns:
            inputs = [read(var) for var in equation.invars]
            inner = f"{scope}/{equation.source_info.name_stack}"
            line = re.match(r".+?:\d+", source_info_util.summarize(equation.source_info))
            here = line[0] if line and not (is_jaxs_own and where) else where
            outputs = self._run_one(equation, inputs, inner, here)
            values.update(zip(equation.outvars, outputs, strict=True))
            for var in equation.invars:
                if last_reader[id(var)] is equation and not isinstance(var, core.Literal):
                    values.pop(var, None)
        return [read(var) for var in jaxpr.outvars]

    def _run_one(self, equation: Any, inputs: list[Any], scope: str, where: str) -> list[Any]:
        name, params = equation.primitive.name, equation.params

        def run(program: Any, *args: Any) -> list[Any]:
            return self.run(program, args, scope, where)

        if name in _CALLS:
            return run(params[_CALLS[name]], *inputs)
        if name == "cond" and not params.get("branches_platforms"):
            return run(params["branches"][int(inputs[0])], *inputs[1:])
        if name == "while":
            return _loop(run, inputs, params)
        if name == "scan" and params["length"]:
            return _scan(run, inputs, params)
        if name in _BOOKKEEPING:
            return _bind(equation, inputs)
        if reason := _why_skipped(equation):
            self._observer.skip(name, reason)
            return _bind(equation, inputs)
        return self._compare(equation, inputs, scope, where)

    def _compare(self, equation: Any, inputs: list[Any], scope: str, where: str) -> list[Any]:
        placed = (value for value in inputs if isinstance(value, jax.Array))
        device = next((next(iter(value.devices())) for value in placed), self._device)
        call = _Call(equation, inputs, scope, device)
        call.where = where
        try:
            call.outputs = jax.block_until_ready(_bind(equation, inputs))
        except NotImplementedError as error:
            call.repeat()
            if call.on_host() is not None:
                self._observer.fault(call, "missing", f"The device lacks it ({error}).")
            raise
        try:
            call.repeat()
        except Exception:
            self._observer.skip(call.op, "the host has no such kernel")
        else:
            self._observer.check(call)
        return call.outputs


def _why_skipped(equation: Any) -> str | None:
    dtypes = (getattr(var.aval, "dtype", None) for var in (*equation.invars, *equation.outvars))
    if equation.effects or "callback" in equation.primitive.name:
        return "it has side effects"
    if not all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return "random"
    return _SKIPPED.get(equation.primitive.name)


def _loop(run: Callable[..., list[Any]], inputs: list[Any], params: Any) -> list[Any]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = inputs[second:]
    while (goes_on := run(params["cond_jaxpr"], *inputs[:first], *carry)[0]).any():
        after = run(params["body_jaxpr"], *inputs[first:second], *carry)
        if np.ndim(goes_on):  # Under vmap, each item stops on its own.
            after = [
                jnp.where(goes_on.T, new.T, old.T).T for new, old in zip(after, carry, strict=True)
            ]
        carry = after
    return carry


def _scan(run: Callable[..., list[Any]], inputs: list[Any], params: Any) -> list[Any]:
    if "ft_in" in params:  # Newer releases group the inputs, in place of counting them.
        first, carried, _ = (len(list(group)) for group in params["ft_in"].update(inputs).unpack())
    else:
        first, carried = params["num_consts"], params["num_carry"]
    carry, rows, slices = inputs[first : first + carried], inputs[first + carried :], []
    direction = -1 if params["reverse"] else 1
    for step in range(params["length"])[::direction]:
        outputs = run(params["jaxpr"], *inputs[:first], *carry, *(each[step] for each in rows))
        carry = outputs[:carried]
        slices.append(outputs[carried:])
    return [*carry, *map(jnp.stack, zip(*slices[::direction], strict=True))]


class JaxCompare:
    can_judge_host = True

    def host_op_for(self, op: str) -> None:
        """JAX has no way to move one primitive to the host."""

    def call(self, observer: Any, fn: Callable[[], T], device: Any, on_host: bool) -> T:
        with jax.default_device(device):
            program, shapes = jax.make_jaxpr(fn, return_shape=True)()
            outputs = _Interpreter(observer, device).run(program, ())
            result: T = jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, outputs))
        return result

    def watch(self, observer: Any, on_host: bool, steps: int | None = None) -> None:
        """A compiled program shows nothing of its primitives as it runs."""

    def samples(self, dtype: str, device: Any) -> Iterable[tuple[str, Callable[[], object]]]:
        from polyaccel_jax.sample_ops import samples

        return samples(dtype)

    def published_samples(self, dtype: str, device: Any) -> Iterable[tuple[str, Any]]:
        raise ImportError("JAX's package has no samples of its own")


COMPARE = JaxCompare()
