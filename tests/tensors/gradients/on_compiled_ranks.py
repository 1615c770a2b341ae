"""Run on two ranks of JAX or TensorFlow: an overflow on one rank, inside a compiled step."""

import math

import numpy as np

import polyaccel as pa

framework = pa.get_backend().framework
rank = pa.init_distributed(timeout=120).rank
scaler = pa.LossScaler("fp16")
batches = [np.array([[math.inf if rank else 1]], np.float32), np.array([[3 + rank]], np.float32)]

if framework == "jax":
    import jax

    unscale = jax.jit(lambda scaler, x: (scaler, scaler.unscale([scaler.scale(x)], clip=1.0)))
    scaler, skipped = unscale(scaler, pa.global_batch(batches[0]))
    scaler, taken = unscale(scaler, pa.global_batch(batches[1]))
    assert abs(float(taken.norm) - 5) < 1e-5
    assert pa.find_nonfinite({"x": pa.global_batch(batches[0])}) == ["x"]
else:
    import tensorflow as tf

    unscale = tf.function(lambda x: scaler.unscale([scaler.scale(x)], clip=1.0))
    skipped, taken = (unscale(tf.constant(batch)) for batch in batches)

assert not skipped.finite and taken.finite and scaler.loss_scale == 2**15
assert not scaler.unscale([pa.to_device(batches[0])]).finite and scaler.loss_scale == 2**14
print("agreed")
