"""Races between the side stream and the step. A sleeping kernel holds one of the two back."""

import numpy as np
import pytest

import polyaccel as pa

pytestmark = pytest.mark.gpu

SLEEP_CYCLES = 50_000_000
STEPS = 16


@pytest.fixture
def torch():
    pa.set_backend("torch", "cuda")
    return pytest.importorskip("torch")


def make_loader(torch, data, kind):
    if kind == "reused buffer":
        buffer = data[:1].pin_memory()
        return pa.Loader(list(data), 1, collate_fn=lambda rows: buffer.copy_(rows[0]))
    if kind == "workers":
        return pa.Loader(list(data), 1, workers=2)
    if kind == "stream":
        return pa.Loader(iter(data.split(1)))
    return pa.Loader(data, 1, prefetch=2 if kind == "prefetch" else None)


each_kind = pytest.mark.parametrize(
    "kind", ["prefetch", "arrays", "reused buffer", "workers", "stream"]
)


def wrong_batches(torch, *, slow, kind="prefetch", width=2**20):
    """How many batches the step read with other values than the data's."""
    first = int(np.random.default_rng().integers(1, 2**20))  # Unlike what memory held before.
    values = np.arange(first, first + STEPS, dtype=np.int32)
    data = torch.from_numpy(values)[:, None].repeat(1, width)
    ranges = []
    for batch in make_loader(torch, data, kind):
        assert batch.is_cuda
        if slow == "step":
            torch.cuda._sleep(SLEEP_CYCLES)
        ranges.append(torch.stack(torch.aminmax(batch)))
    return int((torch.stack(ranges).cpu().numpy() != values[:, None]).any(axis=1).sum())


@pytest.fixture
def slow_copies(torch, monkeypatch):
    from polyaccel_torch.parallel import TorchSideStream

    send = TorchSideStream.send

    def late(self, place):
        return send(self, lambda: torch.cuda._sleep(SLEEP_CYCLES) or place())

    monkeypatch.setattr(TorchSideStream, "send", late)


@each_kind
def test_the_step_waits_for_a_slow_copy(torch, slow_copies, kind):
    assert wrong_batches(torch, slow="copy", kind=kind) == 0


@each_kind
def test_a_batch_outlives_a_slow_step(torch, kind):
    assert wrong_batches(torch, slow="step", kind=kind) == 0


def test_an_epoch_of_64_mib_batches_is_right_and_holds_only_a_few(torch):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    assert wrong_batches(torch, slow="step", kind="arrays", width=2**24) == 0
    assert torch.cuda.memory_reserved() - before < 9 * 2**26


def test_without_the_event_the_race_shows(torch, slow_copies, monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda self, event: None)
    # Twice, since a first pass allocates memory, which can itself synchronise the streams.
    assert wrong_batches(torch, slow="copy") + wrong_batches(torch, slow="copy") > 0


def test_without_record_stream_the_race_shows(torch, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: None)
    assert wrong_batches(torch, slow="step") + wrong_batches(torch, slow="step") > 0


def test_a_mean_of_device_values_does_not_wait_for_the_host(torch):
    mean, losses = pa.Mean(), torch.arange(8.0, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for loss in losses:
            mean.update(loss, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert mean.compute() == 3.5
