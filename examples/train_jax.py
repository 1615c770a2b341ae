"""Train a small Flax NNX network on scikit-learn's digits. Run it again to resume, in any layout.

python examples/train_jax.py [RUN_FOLDER]
POLYACCEL_PARALLEL=shard polyaccel run -n 2 examples/train_jax.py
JAX_NUM_CPU_DEVICES=4 POLYACCEL_PARALLEL=shard=2,tensor=2 python examples/train_jax.py
"""

import sys

import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import polyaccel as pa

RUN = sys.argv[1] if len(sys.argv) > 1 else "runs/jax"
EPOCHS = 10
PLAN = {"hidden.kernel": (None, "tensor"), "output.kernel": ("tensor", None)}

pa.set_backend("jax")
world = pa.init_distributed()


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(64, 128, dtype=pa.compute_dtype(), rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(128, 10, dtype=pa.compute_dtype(), rngs=rngs)

    def __call__(self, inputs):
        return self.output(self.dropout(nnx.relu(self.hidden(inputs)))).astype("float32")


@nnx.jit
def train_step(model, optimizer, batch):
    (inputs, labels), mask = batch

    def loss_fn(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(inputs), labels)
        return losses.mean(where=mask)

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, pa.clip_grad(grads, 1.0).grads)
    return loss


@nnx.jit
def is_right(model, inputs, labels):
    return model(inputs).argmax(-1) == labels


x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x.astype("float32") / 8, y, random_state=0)
x_train, x_test = x_train - x_train.mean(0), x_test - x_train.mean(0)
loader = pa.Loader((x_train, y_train), batch_size=128, shuffle=True, pad=True)

model = pa.parallelize(Network(nnx.Rngs(0)), plan=PLAN)
optimizer = pa.parallelize(nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param))
mean = pa.Mean()

state = {"model": model, "optimizer": optimizer, "loader": loader, "loss": mean}
if pa.resume(RUN, state):
    pa.print_main(f"resumed at step {loader.step}")

for _ in (bar := trange(loader.epoch, EPOCHS, unit="epoch", disable=not world.is_main)):
    for batch in loader:
        # The step sees every rank's samples, so its gradient is already their mean.
        mean.update(train_step(model, optimizer, pa.global_batch(batch)), loader.count)
        stopping = pa.stop_requested()
        if stopping or loader.step % 10 == 0:
            pa.save_checkpoint(RUN, state, step=loader.step, keep=2)
        if stopping:
            sys.exit()
    bar.set_postfix(loss=mean.compute())
    mean.reset()

model.eval()
accuracy = pa.Mean()
for batch in pa.Loader((x_test, y_test), batch_size=128, pad=True):
    (inputs, labels), mask = pa.global_batch(batch)
    accuracy.update(is_right(model, inputs, labels), mask)
pa.print_main(f"test accuracy: {accuracy.compute():.4f}")
pa.export_checkpoint(model, f"{RUN}.safetensors")
