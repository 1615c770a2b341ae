"""Run on two ranks: losses whose cross-entropy is hard to see, or is on one rank only."""

import copy
import functools

import torch
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import polyaccel as pa

pa.set_backend("torch", "cpu")
pa.set_seed(0)
rank = pa.init_distributed(timeout=120).rank


class Tagger(torch.nn.Linear):
    def forward(self, x, y):
        logits = super().forward(x)
        return {"loss": cross_entropy(logits.mT, y), "logits": logits}


first, x, y = Tagger(4, 3), torch.randn(11, 6, 4), torch.randint(3, (11, 6))
y[0, 1:], y[2, 3:] = -100, -100


def check(wrap, change=lambda loss, step: loss):
    reference, model, scaler = copy.deepcopy(first), wrap(copy.deepcopy(first)), pa.LossScaler()
    ours, theirs = (torch.optim.SGD(each.parameters(), 1.0) for each in (model, reference))
    wholes = zip(x.split(4), y.split(4), strict=True)
    for step, part in enumerate(pa.Loader((x, y), 4)):
        scaler.step(change(model(*part)["loss"], step), ours)
        theirs.zero_grad()
        reference(*next(wholes))["loss"].backward()
        theirs.step()
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])


check(pa.parallelize, lambda loss, step: loss.mean())
check(functools.partial(DistributedDataParallel, find_unused_parameters=True))
# Only the first batch has ignored tokens, so the later ones may go by their samples.
check(pa.parallelize, lambda loss, step: loss * 1 if step and rank == step % 2 else loss)

# Of three samples, one rank has two micro-batches and the other one. The replicas stay equal.
model, scaler = pa.parallelize(copy.deepcopy(first)), pa.LossScaler()
for inputs, labels in pa.Loader((x[:3], y[:3]), 3):
    *earlier, last = zip(inputs.split(1), labels.split(1), strict=True)
    for part in earlier:
        with pa.no_sync(model):
            scaler.backward(model(*part)["logits"].mean())
    scaler.step(model(*last)["logits"].mean(), torch.optim.SGD(model.parameters(), 1.0))
torch.testing.assert_close(*pa.all_gather_object(model.weight.detach()))
torch.testing.assert_close(model.bias, first.bias - 1 / 3)
print("all equal")
