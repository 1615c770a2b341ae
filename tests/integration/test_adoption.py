"""Groups that the script starts itself, on the frameworks whose start runs a server."""

import json

from polyaccel.launchers.network import free_port
from tests.distributed.jobs import run_ranks


def test_jax():
    code = f"""
import os, jax, polyaccel as pa
address, rank = "127.0.0.1:{free_port()}", int(os.environ["OWN_RANK"])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
assert (pa.init_distributed().rank, pa.get_world_size()) == (rank, 2)
assert pa.all_reduce(jax.numpy.float32(rank + 1)) == 3
pa.shutdown()
assert jax.distributed.is_initialized()
"""
    endings = run_ranks([{"OWN_RANK": rank} for rank in range(2)], "-c", code)
    assert [status for status, _ in endings] == [0, 0], endings[0][1]


def test_a_tensorflow_strategy(tmp_path):
    script = tmp_path / "strategy.py"
    script.write_text("""
import tensorflow as tf, polyaccel as pa
strategy = tf.distribute.MultiWorkerMirroredStrategy()
world = pa.init_distributed()
assert world.is_main == (strategy.cluster_resolver.task_type == "chief")
assert pa.all_gather(tf.constant(world.rank)).numpy().tolist() == [0, 1]
assert tf.function(pa.all_reduce)(tf.constant(1.0)) == 2
assert strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0)), None) == 2
""")
    cluster = {role: [f"127.0.0.1:{free_port()}"] for role in ("chief", "worker")}
    configs = [{"cluster": cluster, "task": {"type": role, "index": 0}} for role in cluster]
    endings = run_ranks([{"TF_CONFIG": json.dumps(config)} for config in configs], script)
    assert [status for status, _ in endings] == [0, 0], endings[0][1]
