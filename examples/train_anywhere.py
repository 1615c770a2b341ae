"""One script for torch, JAX and TensorFlow. A run begun under one resumes under any other.

POLYACCEL_BACKEND=torch polyaccel run -n 2 examples/train_anywhere.py [RUN_FOLDER]
POLYACCEL_BACKEND=jax python examples/train_anywhere.py [RUN_FOLDER]
"""

import os
import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import polyaccel as pa

RUN = sys.argv[1] if len(sys.argv) > 1 else "runs/anywhere"
EPOCHS = 10

backend = pa.get_backend()
world = pa.init_distributed()

# polyaccel has no arithmetic of its own. Keras supplies it, and reads these when imported.
os.environ.update(KERAS_BACKEND=backend.framework, KERAS_TORCH_DEVICE=str(backend.device))
from keras import ops  # noqa: E402


def predict(params, inputs):
    return ops.tanh(inputs @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def loss_fn(params, inputs, labels, weight):
    losses = ops.sparse_categorical_crossentropy(labels, predict(params, inputs), from_logits=True)
    return ops.mean(losses) * weight


def adam(state, grads, step, rate=1e-2):
    params, m, v = state["params"], state["m"], state["v"]
    for name, grad in grads.items():
        m[name] = 0.9 * m[name] + 0.1 * grad
        v[name] = 0.999 * v[name] + 0.001 * grad * grad
        scale = ops.sqrt(v[name] / (1 - 0.999**step)) + 1e-6
        params[name] = params[name] - rate / (1 - 0.9**step) * m[name] / scale


x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x.astype("float32") / 8, y, random_state=0)
x_train, x_test = x_train - x_train.mean(0), x_test - x_train.mean(0)
loader = pa.Loader((x_train, y_train), batch_size=128, shuffle=True)

rng = np.random.default_rng(0)
shapes = {"w1": (64, 64), "b1": 64, "w2": (64, 10), "b2": 10}
state = {
    "params": {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()},
    "m": {name: np.zeros(shape) for name, shape in shapes.items()},
    "v": {name: np.zeros(shape) for name, shape in shapes.items()},
}
mean = pa.Mean()
state = pa.to_device(state) | {"loader": loader, "loss": mean}
if pa.resume(RUN, state, restore_rng=False):
    pa.print_main(f"resumed at step {loader.step}")

for _ in (bar := trange(loader.epoch, EPOCHS, unit="epoch", disable=not world.is_main)):
    for inputs, labels in loader:
        result = pa.value_and_grad(loss_fn)(state["params"], inputs, labels, loader.weight)
        loss, grads = pa.all_reduce(result, "mean")
        adam(state, pa.clip_grad(grads, 1.0).grads, loader.step)
        mean.update(loss, loader.count)
        if loader.step % 10 == 0:
            pa.save_checkpoint(RUN, state, step=loader.step, keep=2)
    bar.set_postfix(loss=mean.compute())
    mean.reset()

accuracy = pa.Mean()
for inputs, labels in pa.Loader((x_test, y_test), batch_size=128):
    accuracy.update(ops.equal(ops.argmax(predict(state["params"], inputs), -1), labels))
pa.print_main(f"test accuracy: {accuracy.compute():.4f}")
