"""MLX's global generator, whose state is one key."""

import mlx.core as mx

from polyaccel.plugin.seeding import Seeding


class MlxSeeding(Seeding):
    def seed(self, seed):
        mx.random.seed(seed)

    def get_state(self):
        return mx.random.state[0].tolist()

    def set_state(self, state):
        high, low = state
        mx.random.seed(high << 32 | low)  # A seed's two halves become the key.


SEEDING = MlxSeeding()
