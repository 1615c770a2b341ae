"""torch's autocast, and the door to its training step."""

from __future__ import annotations

from contextlib import AbstractContextManager, ContextDecorator
from typing import Any

import torch

from polyaccel.plugin import DeviceSpec, explain_out_of_memory
from polyaccel.plugin.precision import Cell, Fp8Use, Precision, Steps, StepSetup
from polyaccel_torch.step import TorchSteps
from polyaccel_torch.step.scale import MovableCell

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _LowPrecision(torch.autocast):
    """torch's region, which also says what to do when the device's memory runs out."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if error is not None:
            explain_out_of_memory(error)
        return super().__exit__(kind, error, traceback)


class _FullPrecision(ContextDecorator, AbstractContextManager[None]):
    """Switches an enclosing autocast off, and costs next to nothing where there is none."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._was_enabled: list[bool] = []

    def __enter__(self) -> None:
        enabled = torch.is_autocast_enabled(self._device_type)
        self._was_enabled.append(enabled)
        if enabled:
            torch.set_autocast_enabled(self._device_type, False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            explain_out_of_memory(error)
        if self._was_enabled.pop():
            torch.set_autocast_enabled(self._device_type, True)


class TorchPrecision(Precision):
    has_autocast = True

    def native_dtype(self, precision: str) -> torch.dtype:
        return _DTYPES.get(precision, torch.float32)

    def autocast_device(self, row: DeviceSpec, index: int) -> str:
        name: str = row.native(index).type
        return name

    def autocast(self, device: str, precision: str) -> AbstractContextManager[object]:
        dtype = _DTYPES.get(precision)
        if torch.compiler.is_compiling():
            return torch.autocast(device, dtype, enabled=dtype is not None)
        return _FullPrecision(device) if dtype is None else _LowPrecision(device, dtype)

    def convert_to_fp8(self, model: Any, row: DeviceSpec, pieces: int, use: Fp8Use) -> int:
        from polyaccel_torch.layouts import float8

        return float8.convert(model, row, pieces, use)

    def cell(self, value: float) -> Cell:
        return MovableCell(value)

    def steps(self, setup: StepSetup) -> Steps:
        return TorchSteps(setup)


PRECISION = TorchPrecision()
