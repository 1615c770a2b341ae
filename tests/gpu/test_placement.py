import numpy as np
import pytest

import polyaccel

pytestmark = pytest.mark.gpu


def keep_the_stream_busy(torch):
    torch.cuda._sleep(500_000_000)


@pytest.mark.parametrize(("size", "count"), [(7, 3), (7, 9), (8, 9), (4001, 9), (5_000_000, 3)])
def test_a_source_can_be_overwritten_while_its_copy_is_still_queued(size, count):
    import torch

    polyaccel.set_backend("torch", "cuda")
    sources = [torch.empty(size) for _ in range(count)]
    keep_the_stream_busy(torch)
    batches = [
        polyaccel.to_device([source.fill_(step) for source in sources], non_blocking=True)
        for step in range(8)
    ]
    for step, batch in enumerate(batches):
        assert all(tensor.is_cuda and bool((tensor == step).all()) for tensor in batch)


def test_small_tensors_travel_as_one_copy():
    import torch

    polyaccel.set_backend("torch", "cuda")
    sources = [torch.rand(size) for size in range(1, 101)]
    sent = polyaccel.to_device(sources, non_blocking=True)
    assert len({tensor.untyped_storage().data_ptr() for tensor in sent}) == 1
    torch.testing.assert_close([tensor.cpu() for tensor in sent], sources, rtol=0, atol=0)


def test_a_copy_to_the_host_is_complete_on_return():
    import torch

    polyaccel.set_backend("torch", "cuda")
    tensor = torch.zeros(1000, device="cuda")
    keep_the_stream_busy(torch)
    assert polyaccel.to_device(tensor + 7, "cpu", non_blocking=True).tolist() == [7] * 1000


@pytest.mark.parametrize(("source", "target"), [("torch", "jax"), ("jax", "torch")])
def test_arrays_cross_between_frameworks_on_the_device(source, target, monkeypatch):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    polyaccel.set_backend(source, "cuda")
    tensor = polyaccel.to_device(values, dtype="bf16").T
    device = polyaccel.set_backend(target, "cuda").device
    with monkeypatch.context() as patch:
        patch.delattr("polyaccel.tensors.conversion.to_host")
        moved = polyaccel.to_device(tensor)
    assert moved.device == device
    assert polyaccel.to_numpy(moved).tolist() == values.T.tolist()


def test_a_crossing_waits_for_queued_writes_and_misses_later_ones():
    import torch

    polyaccel.set_backend("jax", "cuda")
    tensor = torch.zeros(2**24, device="cuda")
    keep_the_stream_busy(torch)
    array = polyaccel.to_device(tensor.fill_(7))
    tensor.zero_()
    assert bool((array == 7).all())
