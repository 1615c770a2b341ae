"""What a save and a load keep for each tensor. benchmarks/checkpoints.py measures the process."""

import tracemalloc

import torch

import polyaccel
from polyaccel.checkpoint.format import datafile, reader

COUNT = 1000


def peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_python_allocates_under_1200_bytes_for_each_tensor(tmp_path, monkeypatch, fresh_selection):
    polyaccel.set_backend("torch", "cpu")
    # The batches shrink with the model.
    for module, name in (
        (datafile, "_FILE_TENSORS"),
        (reader, "_REQUESTS_AT_ONCE"),
    ):
        monkeypatch.setattr(module, name, getattr(module, name) * COUNT // 100_000)
    model = torch.nn.ParameterList(torch.rand(4) for _ in range(COUNT))
    polyaccel.save_checkpoint(tmp_path, model[:1])  # Imports are not counted.
    polyaccel.load_checkpoint(tmp_path, into=model[:1])
    assert peak(lambda: polyaccel.save_checkpoint(tmp_path, model)) < 1200 * COUNT
    assert peak(lambda: polyaccel.load_checkpoint(tmp_path, into=model)) < 1200 * COUNT
