"""Compilers: `torch.compile` gets the row's backend, and what compiles for CUDA is refused."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

import torch

from polyaccel_torch.redirect.patching import Function, wrap
from polyaccel_torch.redirect.target import TARGET, is_cuda_name, note

_USE_TORCH = "Use the program's plain torch path if it has one, or rewrite this part in torch."


def install() -> None:
    redirection = TARGET.redirection
    redirection.refuse_imports(["cupy", "cupyx", "pycuda", "numba.cuda", "tensorrt"], _USE_TORCH)
    redirection.refuse_imports(
        ["pynvml", "nvidia_smi", "py3nvml", "GPUtil", "gpustat"],
        "Remove the monitoring, or use polyaccel.memory_stats().",
    )
    if importlib.util.find_spec("triton") is None:  # Installing it would not help.
        redirection.refuse_imports(["triton"], _USE_TORCH)
    redirection.when_imported("torch.utils.cpp_extension", _refuse_extensions)
    redirection.when_imported("triton.runtime.jit", _refuse_kernels)
    _report_scripted_tests()

    @wrap(torch, "compile")
    def compile_for_row(original: Function, /, *args: Any, **options: Any) -> Any:
        if options.get("backend", "inductor") in ("inductor", "cudagraphs") and TARGET.count():
            backend = TARGET.row.compiler if TARGET.supports("compile") else "eager"
            if backend != "inductor":  # These two are Inductor's own settings.
                note("redirected", f"torch.compile to {backend}")
                options = {k: v for k, v in options.items() if k not in ("mode", "options")}
            options["backend"] = backend
        return original(*args, **options)


def _refuse_extensions(module: ModuleType) -> None:
    def refusal() -> Exception:
        return TARGET.redirection.refusal("A CUDA extension", _USE_TORCH)

    @wrap(module, "CUDAExtension")
    def describe(*args: object, **options: object) -> None:
        raise refusal()

    @wrap(module, "load")
    def load(original: Function, name: str, sources: Any, *args: Any, **options: Any) -> Any:
        files = [sources] if isinstance(sources, str) else sources
        if options.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
            raise refusal()
        return original(name, sources, *args, **options)

    @wrap(module, "load_inline")
    def load_inline(
        original: Function,
        name: str,
        cpp_sources: Any,
        cuda_sources: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        if cuda_sources or options.get("with_cuda"):
            raise refusal()
        return original(name, cpp_sources, cuda_sources, *args, **options)


def _refuse_kernels(module: ModuleType) -> None:
    @wrap(module.KernelInterface, "__getitem__")  # kernel[grid](...)
    def launch(original: Function, kernel: Any, grid: Any) -> Any:
        can_run = TARGET.row.triton or os.environ.get("TRITON_INTERPRET") == "1"
        if not can_run and TARGET.redirection.is_program(sys._getframe(2)):
            raise TARGET.redirection.refusal("A Triton kernel", _USE_TORCH)
        return original(kernel, grid)


def _report_scripted_tests() -> None:
    """TorchScript compiles from source and runs in C++, where no patch reaches."""

    @wrap(torch.jit.frontend, "parse_def")
    def parse(original: Function, function: Any) -> Any:
        parsed = original(function)
        if not str(parsed.filename).startswith(torch.__path__[0]):
            for node in filter(_mentions_cuda, ast.walk(parsed.ast)):
                line = parsed.file_lineno + getattr(node, "lineno", 1) - 1
                note("not redirected, in TorchScript", f"{parsed.filename}:{line}")
        return parsed


def _mentions_cuda(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("is_cuda", "cuda")
    return (
        isinstance(node, ast.Constant) and isinstance(node.value, str) and is_cuda_name(node.value)
    )
