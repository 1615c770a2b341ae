"""Train a small network on scikit-learn's digits with torch. Run it again to resume.

python examples/train_torch.py [RUN_FOLDER]
POLYACCEL_PRECISION=bf16 polyaccel run -n 2 examples/train_torch.py
"""

import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import polyaccel as pa

RUN = sys.argv[1] if len(sys.argv) > 1 else "runs/torch"
EPOCHS = 10

pa.set_backend("torch")
world = pa.init_distributed()
pa.set_seed(0)

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x.astype("float32") / 8, y, random_state=0)
x_train, x_test = x_train - x_train.mean(0), x_test - x_train.mean(0)
loader = pa.Loader((x_train, y_train), batch_size=128, shuffle=True)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
model = pa.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = pa.LossScaler()
mean = pa.Mean()

state = {"model": model, "optimizer": optimizer, "scaler": scaler, "loader": loader, "loss": mean}
if pa.resume(RUN, state):
    pa.print_main(f"resumed at step {loader.step}")

for _ in (bar := trange(loader.epoch, EPOCHS, unit="epoch", disable=not world.is_main)):
    for inputs, labels in loader:
        with pa.autocast():
            loss = nn.functional.cross_entropy(model(inputs), labels)
        scaler.step(loss, optimizer, clip=1.0)
        mean.update(loss)
        if loader.step % 10 == 0:
            pa.save_checkpoint(RUN, state, step=loader.step, keep=2)
    bar.set_postfix(loss=mean.compute())
    mean.reset()

model.eval()
tests, accuracy = pa.Loader((x_test, y_test), batch_size=128), pa.Mean()
with torch.no_grad(), pa.autocast():
    for inputs, labels in tests:
        accuracy.update(model(inputs).argmax(-1) == labels)
pa.print_main(f"test accuracy: {accuracy.compute():.4f}")
