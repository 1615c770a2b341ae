"""Every private name of TensorFlow's that this backend uses. A test checks that each exists."""

import random
from operator import attrgetter
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config
from tensorflow.python.ops import control_flow_util

runtime = context.context
runtime_if_made = context.context_safe
eager_mode = context.eager_mode
has_started = attrgetter("_initialized")
cluster_server = attrgetter("_collective_ops_server_def")
is_xla_graph = control_flow_util.GraphOrParentsInXlaContext
disable_op_determinism = config.disable_op_determinism
flatten_module = tf.Module._flatten
VARIABLE_ID = "_unique_id"
global_seed = context.global_seed


def reseed_new_ops(seed: int) -> None:
    """`tf.random.set_seed`, which would also rewind the functions that are traced already."""
    runtime()._seed, runtime()._rng = seed, random.Random(seed)


def pipeline_variables(dataset: Any) -> list[Any]:
    """The variables that the functions of a `tf.data` pipeline use."""
    own = [variable for step in dataset._functions() for variable in step.function.variables]
    return own + [variable for part in dataset._inputs() for variable in pipeline_variables(part)]
