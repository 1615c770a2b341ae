"""MindSpore's two sources of randomness: the generator behind `mint`, and the seeds of `ops`."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np

from polyaccel.plugin import errors
from polyaccel.plugin.seeding import Seeding
from polyaccel_mindspore import private


class MindSporeSeeding(Seeding):
    def seed(self, seed: int) -> None:
        ms.set_seed(seed)
        ms.manual_seed(seed)

    def get_state(self) -> Any:
        return {
            "generator": np.array(ms.get_rng_state().asnumpy()),
            "seed": ms.get_seed(),
            "ops": [[*key, value] for key, value in private.OP_SEEDS.items()],
        }

    def set_state(self, state: Any) -> None:
        ms.set_rng_state(ms.Tensor(np.array(state["generator"])))
        private.set_global_seed(state["seed"])
        private.OP_SEEDS.clear()
        private.OP_SEEDS.update({(op, first): value for op, first, value in state["ops"]})

    def set_deterministic(self, enabled: bool) -> None:
        if (ms.get_context("deterministic") == "ON") == enabled:
            return
        try:
            ms.set_deterministic(enabled)
        except RuntimeError as error:
            raise errors.UnsupportedError(
                "MindSpore takes its deterministic setting once in a process, and has taken "
                f"{not enabled}. Pass deterministic={not enabled} or None."
            ) from error


SEEDING = MindSporeSeeding()
