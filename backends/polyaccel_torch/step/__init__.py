"""torch's training step. Start at `steps.py`, which calls the other modules in order."""

from polyaccel_torch.step.steps import TorchSteps

__all__ = ["TorchSteps"]
