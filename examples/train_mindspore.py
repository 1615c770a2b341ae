"""Train a small MindSpore network on scikit-learn's digits. Run it again to resume.

python examples/train_mindspore.py [RUN_FOLDER]
msrun --worker_num 2 --local_worker_num 2 --join True examples/train_mindspore.py
"""

import sys

from mindspore import nn, ops
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import polyaccel as pa

RUN = sys.argv[1] if len(sys.argv) > 1 else "runs/mindspore"
EPOCHS = 10

pa.set_backend("mindspore")
world = pa.init_distributed()
pa.set_seed(0)  # The same seed, so every rank starts from the same weights.

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y.astype("int32"), random_state=0)
loader = pa.Loader((x_train, y_train), batch_size=128, shuffle=True)

model = pa.to_device(nn.SequentialCell(nn.Dense(64, 128), nn.ReLU(), nn.Dense(128, 10)))
optimizer = nn.Adam(model.trainable_params(), 1e-2)
scaler = pa.LossScaler()
mean = pa.Mean()


@pa.value_and_grad
def loss_and_grads(_weights, inputs, labels):
    with pa.autocast():
        logits = model(inputs)
    return scaler.scale(ops.cross_entropy(logits.float(), labels) * loader.weight)


state = {"model": model, "optimizer": optimizer, "loader": loader, "scaler": scaler, "loss": mean}
if pa.resume(RUN, state):
    pa.print_main(f"resumed at step {loader.step}")

for _ in (bar := trange(loader.epoch, EPOCHS, unit="epoch", disable=not world.is_main)):
    for inputs, labels in loader:
        loss, grads = loss_and_grads(tuple(optimizer.parameters), inputs, labels)
        mean.update(loss / scaler.loss_scale)
        grads, _, finite = scaler.unscale(pa.all_reduce(grads, "mean"), clip=1.0)
        if finite:
            optimizer(grads)
        if loader.step % 10 == 0:
            pa.save_checkpoint(RUN, state, step=loader.step, keep=2)
    bar.set_postfix(loss=mean.compute())
    mean.reset()

accuracy = pa.Mean()
for inputs, labels in pa.Loader((x_test, y_test), batch_size=128):
    accuracy.update(model(inputs).argmax(-1) == labels)
pa.print_main(f"test accuracy: {accuracy.compute():.4f}")
