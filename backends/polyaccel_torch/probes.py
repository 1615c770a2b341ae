"""torch's probes for the conformance suite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from polyaccel.plugin import Array, DeviceSpec
from polyaccel.plugin.probes import LEARNING_RATE, MOMENTUM, Model, Network, Probes, T
from polyaccel_torch.devices import CPU


class _Product(torch.nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weight


def _is_amd(tensor: torch.Tensor) -> bool:
    return bool(torch.version.hip) and tensor.is_cuda


class TorchProbes(Probes):
    def uniform(self, count: int, device: Any) -> torch.Tensor:
        return torch.rand(count, device=device)

    def model(self, weight: Array, device: Any) -> Model:
        module = _Product(torch.tensor(weight).to(device))
        optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE, MOMENTUM)

        def apply(grad: torch.Tensor) -> None:
            module.weight.grad = grad.clone()
            optimizer.step()

        return Model(module, optimizer, module.weight, apply)

    def network(self, up: Array, down: Array) -> Network:
        layers = [torch.nn.Linear(w.shape[1], w.shape[0], bias=False) for w in (up, down)]
        for layer, weight in zip(layers, (up, down), strict=True):
            layer.weight = torch.nn.Parameter(torch.tensor(weight))

        def step(model: torch.nn.Module, batch: torch.Tensor) -> torch.nn.Module:
            model(batch).square().mean().backward()
            torch.optim.SGD(model.parameters(), LEARNING_RATE).step()
            return model

        return Network(torch.nn.Sequential(*layers), {"0": "colwise", "1": "rowwise"}, step)

    def compile(self, fn: Callable[..., T]) -> Callable[..., T]:
        # Tracing is what is under test; generating code would need a compiler for the device.
        compiled = torch.compile(fn, fullgraph=True, backend="eager")

        def call(*args: Any) -> T:
            with torch.enable_grad():  # A graph that fails halfway may leave autograd off.
                return compiled(*args)

        return call

    def sparse_rows(self, indices: Any, rows: Any, length: int) -> torch.Tensor:
        shape = (length, *rows.shape[1:])
        return torch.sparse_coo_tensor(indices[None], rows, shape, check_invariants=False)

    def dense(self, sparse: Any) -> Any:
        return sparse.to_dense()

    def sharded(self, row: DeviceSpec, rows: Any) -> torch.Tensor | None:
        if row.collectives in (None, CPU.collectives) and not row.is_host:
            return None  # Its collectives pass through the host, and DTensor's cannot.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        mesh = init_device_mesh(rows.device.type, (torch.distributed.get_world_size(),))
        return DTensor.from_local(rows, mesh, [Shard(0)])

    def fp8_product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        chip = torch.cuda.get_device_properties(left.device).gcnArchName if _is_amd(left) else ""
        dtype = torch.float8_e4m3fnuz if chip.startswith("gfx94") else torch.float8_e4m3fn
        one, whole = left.new_ones(()), functional.ScalingType.TensorWise
        pair = left.to(dtype), right.to(dtype).t()
        return functional.scaled_mm(*pair, one, whole, one, whole, output_dtype=torch.float32)

    def pinned(self, array: Array) -> torch.Tensor:
        tensor = torch.tensor(array).pin_memory()
        if not tensor.is_pinned():
            raise RuntimeError("Tensor.pin_memory returned memory that is not pinned.")
        return tensor

    def on_side_stream(self, row: DeviceSpec, fn: Callable[[], T]) -> T:
        module = torch.get_device_module(row.kind)
        side = module.Stream()
        side.wait_stream(module.current_stream())
        with module.stream(side):
            result = fn()
        module.current_stream().wait_stream(side)
        return result


PROBES = TorchProbes()
