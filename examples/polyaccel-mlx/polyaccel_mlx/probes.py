"""What the conformance suite needs to know of MLX."""

import mlx.core as mx

from polyaccel.plugin.probes import Probes


class MlxProbes(Probes):
    def uniform(self, count, device):
        return mx.random.uniform(shape=(count,), stream=device)


PROBES = MlxProbes()
