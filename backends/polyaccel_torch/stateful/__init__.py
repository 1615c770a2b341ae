"""The state of torch's modules and optimizers, and of its tensors that are not dense."""

from polyaccel_torch.stateful.models import ModuleState

__all__ = ["ModuleState"]
