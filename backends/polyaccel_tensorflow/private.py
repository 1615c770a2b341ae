"""Every private name of TensorFlow's that this backend uses. A test checks that each exists."""

from operator import attrgetter, methodcaller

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
numpy_view = methodcaller("_numpy")
VARIABLE_ID = "_unique_id"
