"""`clip_grad` beside each framework's own clipping by global norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import polyaccel as pa
from benchmarks.harness import OURS, Case, Contender, Result, Settings, Target

Shapes = Sequence[tuple[int, ...]]


def gpt2_shapes(width: int, vocabulary: int) -> Shapes:
    """The 148 parameters of GPT-2, which at width 768 hold 124 million values."""
    norm = [(width,), (width,)]
    layers = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*norm, *norm, *layers, *[(shape[1],) for shape in layers]]
    return [(vocabulary, width), (1024, width), *block * 12, *norm]


def billion_shapes() -> Shapes:
    """The 146 parameters of Llama 3.2 1B."""
    attention = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
    block = [*attention, (8192, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]
    return [(128_256, 2048), *block * 16, (2048,)]


def small_shapes(count: int, width: int = 32) -> Shapes:
    return [(32, width), (2 * width,)] * (count // 2)


def _draw(shapes: Shapes, dtype: str = "float32") -> tuple[list[Any], float]:
    """Gradients on the selected device, and their norm by float64."""
    rng = np.random.default_rng(0)
    grads, squares = [], 0.0
    for shape in shapes:
        array = rng.random(shape, np.float32) - np.float32(0.5)
        grads.append(pa.to_device(array, dtype=dtype))
        squares += float(np.square(pa.to_numpy(grads[-1]), dtype=np.float32).sum(dtype=np.float64))
    return grads, math.sqrt(squares)


def _ends(grads: Sequence[Any]) -> np.ndarray[Any, Any]:
    """The first and the last values of every gradient."""
    ends = pa.to_numpy([end for grad in grads for end in (grad[:1], grad[-1:])])
    return np.concatenate([end.ravel().astype(np.float32) for end in ends])


def _is_scaled(new: Sequence[Any], old: np.ndarray[Any, Any], factor: float, rtol: float) -> bool:
    return bool(np.allclose(_ends(new), old * factor, rtol=rtol, atol=0))


def _holding(grads: Sequence[Any]) -> list[Any]:
    import torch

    parameters = [torch.nn.Parameter(torch.empty_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return parameters


def _torch_case(
    name: str, shapes: Shapes, over: bool, speedup: float, dtype: str = "float32"
) -> Case:
    import torch

    originals, norm = _draw(shapes, dtype)
    grads = [grad.clone() for grad in originals]
    parameters, ends = _holding(grads), _ends(grads)
    limit = norm * (0.75 if over else 2)
    rounding = torch.finfo(grads[0].dtype).eps

    def restore() -> None:
        torch._foreach_copy_(grads, originals)

    def contender(clip: Callable[[], Any], rtol: float) -> Contender:
        def check(found: Any) -> bool:
            right_norm = math.isclose(float(found), norm, rel_tol=rtol)
            return right_norm and _is_scaled(grads, ends, min(limit / norm, 1), rtol + 2 * rounding)

        return Contender(clip, check, before=restore if over else None)

    def theirs(foreach: bool) -> Contender:
        # Its own norm of a large tensor is off by about 1e-3.
        clip = torch.nn.utils.clip_grad_norm_
        return contender(lambda: clip(parameters, limit, foreach=foreach), 1e-2)

    peers = {"clip_grad_norm_": theirs(False), "clip_grad_norm_, foreach": theirs(True)}
    ours = contender(lambda: pa.clip_grad(parameters, limit).norm, 1e-5)
    return Case(
        name,
        {OURS: ours, **peers},
        [Target([*peers], speedup, f"{speedup}x")] if speedup else [],
        rounds=41,
        calls=1 if sum(map(math.prod, shapes)) > 10**7 else 5,
        wait=pa.synchronize,
    )


def _host_cases(count: int) -> Iterator[Case | Result]:
    """An accelerator's paths on tiny tensors, whose time is nearly all the host's."""
    import torch

    from benchmarks import launches

    paths = {
        "multi-tensor": ({}, ()),
        "as on Ascend": ({"amp_kernels": False, "lacks": {"float64"}}, ("_foreach_mul_.Tensor",)),
    }
    target = [Target(["clip_grad_norm_"], 1, "no more")]
    for path, (fields, unfused) in paths.items():
        for dtype in ("float32", "bfloat16"):
            name = f"clip {count:,} tiny tensors, {path}, {dtype}"
            with launches.as_accelerator(**fields):
                case = _torch_case(
                    f"host time: {name}", [(4,), (2, 3)] * (count // 2), True, 1, dtype
                )
                yield case
                counts = {}
                for label, key in ((OURS, OURS), ("clip_grad_norm_", "clip_grad_norm_, foreach")):
                    counts[label] = [launches.count(case.contenders[key].run, unfused).launches]
                yield Result(f"launches: {name}", counts, target, "launches")

    parameters = _holding([torch.ones(4) for _ in range(count)])
    with launches.as_accelerator(triton=True), launches.triton_without_kernels() as launched:

        def ours() -> Any:
            return pa.clip_grad(parameters, 1.0)

        def theirs() -> Any:
            return torch.nn.utils.clip_grad_norm_(parameters, 1e6, foreach=True)

        name = f"clip {count:,} tiny tensors, Triton"
        ours()
        launched.clear()
        counts = {OURS: [launches.count(ours).launches + len(launched)]}
        counts["clip_grad_norm_"] = [launches.count(theirs).launches]
        yield Result(f"launches: {name}", counts, target, "launches")
        contenders = {
            OURS: Contender(ours, lambda _: len(launched) > 2),
            "clip_grad_norm_": Contender(theirs, lambda norm: bool(norm**2 > count)),
        }
        yield Case(f"host time: {name}, without its two launches", contenders, target, calls=5)


def _compiled_case(
    name: str,
    shapes: Shapes,
    compiler: Callable[[Any], Any],
    peer: str,
    theirs: Callable[[Any], Any],
    finish: Callable[[Any], Any],
    margin: float,
) -> Case:
    grads, norm = _draw(shapes)
    ends = _ends(grads)

    def contender(clip: Callable[[Any], Any], rtol: float) -> Contender:
        step = compiler(clip)
        return Contender(
            lambda: finish(step(grads)), lambda new: _is_scaled(new, ends, 1 / norm, rtol)
        )

    ours = contender(lambda g: pa.clip_grad(g, 1.0).grads, 1e-5)
    target = Target([peer], 1 / (1 + margin), f"within {margin:.0%}")
    contenders = {OURS: ours, peer: contender(theirs, 1e-3)}
    return Case(name, contenders, [target] if margin else [], wait=pa.synchronize)


def _select(framework: str, device: str) -> bool:
    """Whether the framework has the device. One that lacks it has no case to run."""
    try:
        pa.set_backend(framework, device)
    except pa.PolyaccelError as error:
        print(f"No clipping cases for {framework}: {error}")
        return False
    return True


def cases(settings: Settings) -> Iterator[Case | Result]:
    gpt2 = gpt2_shapes(48, 500) if settings.quick else gpt2_shapes(768, 50257)
    count = 20 if settings.quick else 1000
    on_host = pa.set_backend("torch", settings.device).row.is_host
    models = {"GPT-2": (gpt2, "float32")}
    if not on_host:
        billion = gpt2 if settings.quick else billion_shapes()
        models["GPT-2 in bf16"] = gpt2, "bfloat16"
        models |= {"1B": (billion, "float32"), "1B in bf16": (billion, "bfloat16")}
    for name, (shapes, dtype) in models.items():
        yield _torch_case(f"clip {name}, under the threshold", shapes, False, 2.5, dtype)
        yield _torch_case(f"clip {name}, over the threshold", shapes, True, 1.3, dtype)
    yield _torch_case("clip 1,000 small tensors", small_shapes(count), True, 1.2 if on_host else 4)
    yield _torch_case("clip, 10x the tensors", small_shapes(10 * count), True, 0)
    yield _torch_case("clip, 10x their size", small_shapes(count, 320), True, 0)
    if on_host:
        yield from _host_cases(count)

    margin = 0.1 if on_host else 0.05
    compiled = {
        "GPT-2": gpt2,
        "20 tensors": small_shapes(20, 320),
        "10x the tensors": small_shapes(20 if settings.quick else 200, 320),
        "10x their size": small_shapes(20, 3200),
    }
    if _select("jax", settings.device):
        import jax
        import optax

        def by_optax(grads: Any) -> Any:
            return optax.clip_by_global_norm(1.0).update(grads, optax.EmptyState())[0]

        for name, shapes in compiled.items():
            ways = (jax.jit, "optax", by_optax, jax.block_until_ready)
            yield _compiled_case(
                f"clip under jit, {name}", shapes, *ways, margin * (shapes is gpt2)
            )

    if _select("tensorflow", settings.device):
        import tensorflow as tf

        def by_tf(grads: Any) -> Any:
            return tf.clip_by_global_norm(grads, 1.0)[0]

        for name, shapes in compiled.items():
            ways = (tf.function, "clip_by_global_norm", by_tf, list)
            yield _compiled_case(
                f"clip in tf.function, {name}", shapes, *ways, 0.1 * (shapes is gpt2)
            )
