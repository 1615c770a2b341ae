"""What the checks of torch's layouts share: cases, models, and the same training done two ways."""

import dataclasses
import json
import os
import sys
import time
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

import polyaccel as pa
from polyaccel.plugin.layouts import Options
from polyaccel.training.layouts import agree_on_setup

VOCABULARY = 37  # Odd, so that shards are uneven.
TOKENS = torch.randint(VOCABULARY, (24, 6), generator=torch.Generator().manual_seed(0))
ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
MLP_PLAN = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}
CASES = {1: {}, 2: {}, 4: {}}


def case(ranks, *variants):
    """Declare a check. Each variant is a layout, or a tuple of one and the check's arguments."""

    def declare(check):
        for variant in variants:
            layout, *arguments = (variant,) if isinstance(variant, str) else variant
            name = "-".join([check.__name__, layout, *map(str, arguments)])
            CASES[ranks][name] = layout, partial(check, *arguments)
        return check

    return declare


def folder(name):
    return Path(sys.argv[1]) / name


@contextmanager
def setting(name, value):
    before = os.environ.get(name, "")
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ[name] = before


in_layout = partial(setting, "POLYACCEL_PARALLEL")


def main():
    """Run this launch's cases, or those that the words after the folder name, wholly or in part."""
    pa.set_backend("torch")
    world = pa.init_distributed(timeout=200)
    with folder(f"{world.rank}.jsonl").open("w") as report:
        for name, (layout, check) in CASES[world.size].items():
            words = sys.argv[2:]
            if words and not any(w == name if w in CASES[world.size] else w in name for w in words):
                continue
            start, failure = time.process_time(), None
            try:
                with in_layout(layout):
                    check()
            except BaseException:  # pytest.raises fails with one that is no Exception.
                failure = traceback.format_exc()
            print(json.dumps([name, failure, time.process_time() - start]), file=report, flush=True)


def language_model(kind, tied=False, seed=0, **changes):
    import transformers

    sizes = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 30}
    if kind == "gpt2":
        sizes |= {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 8}
        sizes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        sizes |= {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=tied, **sizes | changes)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config)


def language_loss(model, tokens):
    return model(tokens, labels=tokens).loss


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    """It has a scalar parameter, and one with fewer rows than there are ranks."""

    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(4, 1)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offset", torch.randn(4), persistent=False)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x + self.offset)
        return nn.functional.linear(x, self.head.weight, self.head.bias) * self.scale


def square_loss(model, rows):
    return model(rows).float().square().mean()


def optimizer_of(model):
    # foreach is CUDA's default. A large eps keeps rounding from deciding the sign of a step.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=0.01, eps=1e-3, weight_decay=0.1, foreach=True)


def train_alone(model, loss_of, data, optimizer=None):
    """Plain torch: a clipped step for each 12 rows."""
    optimizer, model.norms = optimizer or optimizer_of(model), []
    for batch in data.split(12):
        loss_of(model, batch).backward()
        model.norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        optimizer.step()
        optimizer.zero_grad()
    return model


def train(model, loss_of, data, optimizer=None):
    """The same steps on all ranks, each from two micro-batches that divide unevenly."""
    optimizer, scaler = optimizer or optimizer_of(model), pa.LossScaler(initial_scale=256)
    model.norms = []
    for rows in data.split(12):
        loader = pa.Loader(rows, 7)
        for index, batch in enumerate(loader):
            with pa.no_sync(model, enabled=not index):
                with pa.autocast():
                    loss = loss_of(model, batch)
                if index:
                    step = scaler.step(loss, optimizer, clip=0.1, weight=loader.count)
                    model.norms.append(float(step.norm))
                else:
                    scaler.backward(loss, weight=loader.count)
    return model


def assert_same_weights(model, reference, tolerance=1e-5):
    """The norms too, since clipping would hide gradients that are all too large."""
    torch.testing.assert_close(model.norms, reference.norms, atol=0, rtol=10 * tolerance)
    got, wanted = pa.full_state_dict(model), reference.state_dict()
    assert all(type(value) is torch.Tensor and value.is_cpu for value in got.values())
    torch.testing.assert_close(got, dict(wanted), atol=tolerance, rtol=0)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def through_the_host(model):
    """data_parallel as on a device that has no engine of its own, such as mps."""
    backend = pa.get_backend()
    row = dataclasses.replace(backend.row, is_host=False, collectives=None)
    setup = dataclasses.replace(agree_on_setup(backend), row=row)
    return backend.impl.layouts.replicate(pa.to_device(model), setup, Options(), {})


def plain_steps(model, batches, loss_of=square_loss, accumulate=1):
    """torch's own loop, with momentum and weight decay, which show a wrong or a needless zero."""
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.5, weight_decay=0.1, foreach=False)
    for number, batch in enumerate(batches, 1):
        with pa.no_sync(model, enabled=number % accumulate > 0):
            loss_of(model, batch).backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


def assert_same_state(model, reference, tolerance=2e-5):
    wanted = dict(reference.state_dict())
    torch.testing.assert_close(pa.full_state_dict(model), wanted, atol=tolerance, rtol=tolerance)
