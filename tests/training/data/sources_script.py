"""Run on each rank by test_sources_on_ranks.py.

`start` trains on every source, saves in the second epoch, and is killed at its end. `resume` goes
on from those checkpoints. Each rank writes what it saw to FOLDER/<phase>-<size>-<rank>.json.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np

import polyaccel as pa

# 19 samples in batches of 6 end in a batch of one, so that some ranks have none.
SIZE, BATCH, EPOCHS, RATE, SAVED_AT = 19, 6, 3, 0.1, 2
RNG = np.random.default_rng(0)
X = RNG.normal(size=(SIZE, 3)).astype(np.float32)
Y = RNG.normal(size=(SIZE, 1)).astype(np.float32)
START = RNG.normal(size=(3, 1)).astype(np.float32)
ROWS = [{"id": i, "x": X[i], "y": Y[i], "name": f"n{i}"} for i in range(SIZE)]
# Where each rank's own rows begin. One rank of three has none at all.
CUTS = {1: [0, 19], 2: [0, 5, 19], 3: [0, 0, 13, 19]}


class Buckets:
    def __iter__(self):
        batches = [[0, 1, 2, 3, 4], [5], [6, 7], list(range(8, 15)), [15, 16, 17, 18]]
        return iter(random.sample(batches, len(batches)))


def generate():
    yield from random.sample(ROWS, SIZE)


def plain_sources(rank=0):
    """What a one-process script would iterate over, by name."""
    import datasets
    import tensorflow as tf
    import torch
    from torch.utils import data
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Stream(data.IterableDataset):
        at = 0

        def __iter__(self):
            worker = data.get_worker_info()
            rows = ROWS[worker.id :: worker.num_workers]
            while self.at < len(rows):
                self.at += 1
                yield rows[self.at - 1]
            self.at = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    def own():
        return torch.Generator().manual_seed(rank)

    table = datasets.Dataset.from_list(ROWS)
    columns = {"id": np.arange(SIZE), "x": X, "y": Y}
    return {
        "seeded": lambda: data.DataLoader(ROWS, BATCH, shuffle=True, generator=own()),
        "weighted": lambda: data.DataLoader(
            ROWS, BATCH, sampler=data.WeightedRandomSampler(range(1, 20), SIZE, generator=own())
        ),
        "stateful": lambda: StatefulDataLoader(ROWS, BATCH, shuffle=True, generator=own()),
        "stateful stream": lambda: StatefulDataLoader(Stream(), 3, num_workers=2),
        "tf.data": lambda: (
            tf.data.Dataset.from_tensor_slices(columns).shuffle(SIZE, seed=1).batch(BATCH)
        ),
        # The order of these is Loader's to choose.
        "shuffle": lambda: data.DataLoader(ROWS, BATCH, shuffle=True, num_workers=1),
        "buckets": lambda: data.DataLoader(ROWS, batch_sampler=Buckets()),
        "table": lambda: table,
        "table stream": lambda: table.to_iterable_dataset(3).shuffle(seed=0, buffer_size=5),
    }


def all_loaders(rank, size):
    from datasets.distributed import split_dataset_by_node
    from torch.utils import data

    plain = plain_sources(rank)
    own = ROWS[CUTS[size][rank] : CUTS[size][rank + 1]]
    sampler = data.DistributedSampler(ROWS, size, rank)
    makers = {name: lambda make=make: pa.Loader(make()) for name, make in plain.items()}
    return makers | {
        "table": lambda: pa.Loader(plain["table"](), BATCH, shuffle=True),
        "table stream": lambda: pa.Loader(plain["table stream"](), BATCH),
        "generator": lambda: pa.Loader(generate, BATCH),
        "distributed": lambda: pa.Loader(data.DataLoader(ROWS, BATCH // size, sampler=sampler)),
        "own stream": lambda: pa.Loader(lambda: iter(own), 3, presharded=True),
        "own rows": lambda: pa.Loader(own, 3, shuffle=True, presharded=True),
        "own table": lambda: pa.Loader(
            split_dataset_by_node(plain["table"]().to_iterable_dataset(), rank, size),
            3,
            presharded=True,
        ),
    }


def train(loader, save_to=None, load_from=None):
    import torch

    inner = torch.nn.Linear(3, 1, bias=False)
    inner.weight.data = torch.tensor(START.T.tolist())
    model = pa.data_parallel(inner)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    state, steps, seen = {"model": model, "loader": loader}, [], pa.Mean()
    if load_from:
        try:
            pa.load_checkpoint(load_from, into=state, restore_rng=False)
        except pa.errors.CheckpointMismatchError as error:
            return str(error)
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            assert len(batch["x"]) == max(loader.count, 1)
            loss = ((model(batch["x"].float()).tanh() - batch["y"]) ** 2).mean()
            (loss * loader.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.update(loss, loader.count)
            ids, names = loader.gather((batch["id"], batch.get("name")))
            assert names is None or list(names) == [f"n{i}" for i in ids]
            steps.append([epoch, loader.index, loader.is_last, ids.tolist()])
            if save_to and (epoch, loader.index) == (1, SAVED_AT - 1):
                pa.save_checkpoint(save_to, state)
    return {"steps": steps, "weights": inner.weight.T.tolist(), "count": seen.count()}


def bert():
    """How far a real model ends from one process's, with a last batch of one sample."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    def collate(rows):
        ids = [torch.arange(1, 2 + row["id"] % 5) for row in rows]
        ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        labels = torch.tensor([row["id"] % 2 for row in rows])
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}

    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = BertConfig(vocab_size=8, num_hidden_layers=1, **sizes)
        return BertForSequenceClassification(config).eval()

    plain = torch.utils.data.DataLoader(ROWS, BATCH, collate_fn=collate)
    loader, expected, inner = pa.Loader(plain), make(), make()
    for model, batches in ((expected, plain), (pa.data_parallel(inner), loader)):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for batch in batches:
            (model(**batch).loss * (loader.weight if batches is loader else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    for batch, whole in zip(loader, plain, strict=True):
        assert torch.equal(loader.gather(batch["input_ids"], pad_value=0), whole["input_ids"])
    pairs = zip(inner.parameters(), expected.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


if __name__ == "__main__":
    phase, folder = sys.argv[1], Path(sys.argv[2])
    pa.set_backend("torch", "cpu")
    world = pa.init_distributed(timeout=250)
    pa.set_seed(int(phase == "start"), per_rank=True)
    report = {}
    for name, make in all_loaders(world.rank, world.size).items():
        own, other = (folder / f"{name}-{size}" for size in (world.size, world.size % 3 + 1))
        if phase == "start":
            report[name] = train(make(), save_to=own)
        else:
            report[name] = train(make(), load_from=own)
            report[f"{name}, resized"] = train(make(), load_from=other)
    if phase == "start" and world.size == 3:
        report["bert"] = bert()
    (folder / f"{phase}-{world.size}-{world.rank}.json").write_text(json.dumps(report))
    pa.barrier()
    if phase == "start":
        os.kill(os.getpid(), signal.SIGKILL)
