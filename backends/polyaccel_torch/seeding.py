"""torch's CPU generator."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch

from polyaccel.plugin.seeding import Seeding


class TorchSeeding(Seeding):
    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def get_state(self) -> Any:
        return torch.get_rng_state().numpy()

    def set_state(self, state: Any) -> None:
        torch.set_rng_state(torch.from_numpy(np.array(state, np.uint8)))

    def set_deterministic(self, enabled: bool) -> None:
        if enabled:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.benchmark = False  # It picks kernels by timing them.
        torch.use_deterministic_algorithms(enabled)


SEEDING = TorchSeeding()
