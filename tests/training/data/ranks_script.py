"""Run on each rank by test_ranks.py. Writes what the rank saw to FOLDER/<rank>.json."""

import json
import sys
from pathlib import Path

import numpy as np

import polyaccel as pa

# 19 samples in batches of 6 or 7 end in a batch of 1 or 5: some ranks get fewer, or none.
RNG = np.random.default_rng(0)
X = RNG.normal(size=(19, 3)).astype(np.float32)
Y = RNG.normal(size=(19, 1)).astype(np.float32)
START = RNG.normal(size=(3, 1)).astype(np.float32)
BATCH_SIZES = (6, 7)
RATE = 0.1
SAVED = {"epoch": 1, "position": 7, "step": 4, "size": 19, "shuffle": True, "seed": 0}


def loaders(**options):
    return [pa.Loader((X, Y), size, shuffle=True, **options) for size in BATCH_SIZES]


def refusal(call):
    try:
        call()
    except pa.PolyaccelError as error:
        return str(error)


def train_torch(world, wrap):
    import torch

    inner = torch.nn.Linear(3, 1, bias=False)
    inner.weight.data = torch.tensor(START.T + world.rank)
    model = wrap(pa.to_device(inner))
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    mean = pa.Mean()
    for loader in loaders():
        for x, y in loader:
            loss = ((model(x).tanh() - y) ** 2).mean()
            (loss * loader.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            mean.update(loss, loader.count)

    accumulated = []
    for last in (False, True):
        with pa.no_sync(model, enabled=not last):
            model(pa.to_device(torch.full((1, 3), float(world.rank)))).sum().backward()
        accumulated.append(inner.weight.grad[0, 0].item())
    return model, {
        "weights": inner.weight.T.tolist(),
        "loss": mean.compute(),
        "accumulated": accumulated,
        "unwrapped": pa.unwrap(model) is inner,
    }


def like_mps(model):
    from tests.training.layouts.kit import through_the_host

    return through_the_host(model)


def accumulate_sharded(world):
    import torch
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(1, world.size, bias=False))
    seen = []
    for last in (False, True):
        with pa.no_sync(model, enabled=not last):
            model(torch.full((1, 1), float(world.rank))).sum().backward()
        grad = model.weight.grad
        seen.append(grad if grad is None else grad.to_local().item())
    return seen


def on_torch(world):
    import torch
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

    model, report = train_torch(world, pa.data_parallel)
    hooked, report["through_host"] = train_torch(world, like_mps)

    branches = like_mps(torch.nn.ParameterList([torch.ones(()) for _ in range(4)]))
    branches[world.rank].backward()
    report["branches"] = [p.grad if p.grad is None else p.grad.item() for p in branches]

    dataset = TensorDataset(torch.arange(19))
    order = RandomSampler(dataset, generator=torch.Generator().manual_seed(0))
    parts = [rows[world.rank :: world.size] for rows in BatchSampler(order, 7, drop_last=False)]
    own = [pa.to_device(batch)[0].tolist() for batch in DataLoader(dataset, batch_sampler=parts)]

    time_major = pa.Loader(
        [torch.ones(5)], 1, collate_fn=lambda rows: torch.stack(rows, 1), fill=False
    )
    return report | {
        "own_pipeline": own,
        "accumulated_sharded": accumulate_sharded(world),
        "with_workers": [x.tolist() for (x,) in pa.Loader(dataset, 6, workers=1, fill=False)],
        "refusals": {
            "already": refusal(lambda: pa.data_parallel(model)),
            "once": refusal(lambda: like_mps(hooked)),
            "same model": refusal(lambda: like_mps(torch.nn.Linear(1, world.rank + 1))),
            "no arrays that span": refusal(lambda: pa.global_batch(X)),
            "on meta": refusal(lambda: pa.data_parallel(torch.nn.Linear(1, 1, device="meta"))),
        },
        "time_major": list(next(iter(time_major)).shape),
    }


def on_jax(world):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def step(w, batch):
        (x, y), mask = batch

        def loss_fn(w):
            losses = ((jnp.tanh(x @ w) - y) ** 2)[:, 0]
            return losses.mean(where=mask), losses

        (loss, losses), grad = jax.value_and_grad(loss_fn, has_aux=True)(w)
        return w - RATE * grad, loss, losses, mask.sum()

    w = pa.data_parallel(pa.to_device(START + world.rank))
    means = [pa.Mean() for _ in range(3)]
    for loader in loaders(pad=True):
        for batch in loader:
            batch = pa.global_batch(batch)
            w, loss, losses, count = step(w, batch)
            means[0].update(loss, loader.count)
            means[1].update(loss, count)
            means[2].update(losses, batch[1])
    local = pa.unwrap(w)
    return {
        "weights": local.tolist(),
        "loss": means[0].compute(),
        "global_means": [(mean.compute(), mean.count()) for mean in means],
        "unwrapped": local.devices() == {pa.get_device()},
        "refusals": {
            "pad=True": refusal(lambda: pa.global_batch(X[: world.rank + 1])),
            "has none": refusal(lambda: pa.global_batch({"rate": np.float32(1)})),
            "sharded over the ranks": refusal(lambda: pa.unwrap(batch)),
        },
    }


def on_tensorflow(world):
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "tanh", use_bias=False)])
    model.set_weights([START])
    optimizer = keras.optimizers.SGD(RATE)
    optimizer.build(model.trainable_variables)

    # The ranks' batches change shape at different steps, so they retrace at different times.
    @tf.function
    def step(x, y, weight):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
            weighted = loss * weight
        optimizer.apply(pa.all_reduce(tape.gradient(weighted, model.trainable_variables), "mean"))
        return loss

    mean = pa.Mean()
    for loader in loaders():
        for x, y in loader:
            mean.update(step(x, y, tf.constant(loader.weight)), loader.count)

    scale, loader, gathered = tf.Variable(1.0), pa.Loader(X[:7, 0], 6), []
    for x in loader:
        for gather in (loader.gather, pa.all_gather):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(gather(scale * x)) ** 2 * loader.weight
            gathered.append(float(pa.all_reduce(tape.gradient(loss, scale), "mean")))

    pipeline = tf.data.Dataset.range(19).shuffle(19, seed=0).batch(7)
    pipeline = pipeline.map(lambda rows: rows[world.rank :: world.size])
    return {
        "weights": model.get_weights()[0].tolist(),
        "loss": mean.compute(),
        "gathered_gradients": gathered,
        "own_pipeline": [pa.to_device(batch).numpy().tolist() for batch in pipeline],
        "unwrapped": pa.unwrap(model) is model,
        "refusals": {"all_reduce": refusal(lambda: pa.data_parallel(model))},
    }


def on_numpy(world):
    w, mean = START, pa.Mean()
    for loader in loaders():
        for x, y in loader:
            out = np.tanh(x @ w)
            grad = x.T @ (2 * (out - y) * (1 - out**2)) / max(loader.count, 1)
            w = w - RATE * pa.all_reduce(grad * loader.weight, "mean")
            mean.update((out - y) ** 2)
    return {
        "weights": w.tolist(),
        "loss": mean.compute(),
        "unwrapped": pa.unwrap(w) is w,
        "refusals": {"all_reduce": refusal(lambda: pa.data_parallel(w))},
    }


def evaluate():
    plain, padded, stacked = pa.Mean(), pa.Mean(), pa.Mean()
    values = np.arange(10.0) ** 2
    gathered, names = [], []
    for batch in pa.Loader(values, 3):
        plain.update(batch)
        gathered += pa.to_numpy(pa.all_gather(batch)).tolist()
    for batch, mask in pa.Loader(values, 4, pad=True):
        padded.update(batch, mask)
    named = pa.Loader([{"x": x, "name": str(i)} for i, x in enumerate(values)], 3)
    for batch in named:
        stacked.update(batch["x"])
        names += batch["name"][: named.count]
    restored = pa.Mean()
    restored.load_state_dict(plain.state_dict())
    means = [(m.count(), m.compute(), m.compute()) for m in (plain, padded, stacked, restored)]
    return {"means": means, "gathered": gathered, "names": names}


def stream(world):
    """41 rows, of which rank 0 has the most, and the same rows from one stream."""
    rows = [{"x": np.float32(i), "name": str(i)} for i in range(41)]
    own = [
        row
        for i, row in enumerate(rows)
        if (i < 20 and not world.rank) or (i >= 20 and i % world.size == world.rank)
    ]
    report = []
    for pad in (False, True):
        for loader in (
            pa.Loader(iter(own), 4, presharded=True, pad=pad),
            pa.Loader(iter(rows), 5, pad=pad),
        ):
            values, names = [], []
            for batch in loader:
                batch = batch[0] if pad else batch
                if pad and pa.get_backend().framework == "jax":
                    batch = batch | pa.global_batch({"x": batch["x"]})
                whole = loader.gather(batch)
                values += pa.to_numpy(whole["x"]).tolist()
                names += whole["name"]
            report.append([values, names])
    return {"streams": report}


def resume():
    loader = pa.Loader(np.arange(19), 7, shuffle=True)
    loader.load_state_dict(SAVED)
    steps = [(pa.to_numpy(batch).tolist(), loader.state_dict()) for batch in loader]
    return {"resumed": steps}


if __name__ == "__main__":
    framework, folder = sys.argv[1:]
    pa.set_backend(framework, "cpu")
    world = pa.init_distributed(timeout=200)
    report = globals()[f"on_{framework}"](world) | evaluate() | stream(world) | resume()
    Path(folder, f"{world.rank}.json").write_text(json.dumps(report))
