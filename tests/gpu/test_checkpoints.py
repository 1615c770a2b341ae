import numpy as np
import pytest

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.checkpoint.save import staging

pytestmark = pytest.mark.gpu


def test_a_snapshot_follows_queued_work_and_is_complete_on_return(tmp_path):
    import torch

    polyaccel.set_backend("torch", "cuda")
    large = torch.zeros(4096, 4096, device="cuda")
    small = torch.zeros(9, 7, dtype=torch.bfloat16, device="cuda")
    waves = torch.full((5,), 1j, device="cuda").conj()
    state = {"large": large, "turned": small.T, "waves": waves, "host": torch.zeros(1)}
    other = torch.cuda.Stream()
    slabs = []
    for step in (1, 2, 3):
        torch.cuda._sleep(500_000_000)  # The copies are queued long before they can run.
        large.fill_(step)
        small.fill_(step)
        handle = save_checkpoint(tmp_path, state, step=step, blocking=False)
        with torch.cuda.stream(other):  # This would overtake a copy that was still queued.
            large.fill_(-1)
            small.fill_(-1)
        handle.wait()
        torch.cuda.synchronize()
        slabs.append(staging._slabs[polyaccel.get_backend().impl.state][0])
        saved = load_checkpoint(tmp_path)
        assert (saved["large"] == step).all() and (saved["turned"] == step).all()
        assert (saved["waves"] == -1j).all()
    assert slabs[0] is slabs[2]
    assert torch.from_numpy(slabs[0]).is_pinned()


def test_torch_resumes_on_the_gpu_with_its_dropout(tmp_path):
    import torch

    polyaccel.set_backend("torch", "cuda")

    def job():
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).cuda()
        return model, torch.optim.Adam(model.parameters(), fused=True)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.eye(8, device="cuda")).square().sum().backward()
        optimizer.step()
        return model[0].weight

    unbroken = job()
    step(*unbroken)
    save_checkpoint(tmp_path, unbroken)
    expected = step(*unbroken)
    assert torch.equal(step(*load_checkpoint(tmp_path, into=job())), expected)


@pytest.mark.parametrize("blocking", [True, False])
def test_jax_arrays_return_to_the_gpu(tmp_path, blocking):
    import jax

    polyaccel.set_backend("jax", "cuda")
    values = np.random.default_rng(0).random((512, 512), np.float32)
    array = polyaccel.to_device(values)
    handle = save_checkpoint(tmp_path, array, blocking=blocking)
    template = jax.jit(lambda x: x * 0, donate_argnums=0)(array)
    handle.wait()
    loaded = load_checkpoint(tmp_path, into=template)
    assert loaded.device.platform == "gpu"
    np.testing.assert_array_equal(loaded, values)


@pytest.mark.parametrize("pinned", ["0", "1"])
def test_a_save_and_a_load_follow_the_callers_stream(tmp_path, monkeypatch, pinned):
    """Each tensor takes many pieces, all different, so a buffer that is reused early shows."""
    import torch

    monkeypatch.setenv("POLYACCEL_PINNED_CHECKPOINTS", pinned)
    polyaccel.set_backend("torch", "cuda")
    values = torch.arange(50_000_001, dtype=torch.int32, device="cuda")
    weight = torch.nn.Parameter(torch.zeros_like(values), requires_grad=False)
    for step in (1, 2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)  # A copy on any other stream would overtake the work.
            torch.add(values, step, out=weight.data)
            save_checkpoint(tmp_path, {"in place": weight, "new": -weight})
            torch.cuda._sleep(500_000_000)
            weight.zero_()
            loaded = load_checkpoint(tmp_path, into={"in place": weight, "new": values})
        # On the default stream, which sees the values only if the load has waited for them.
        assert torch.equal(weight, values + step)
        assert torch.equal(loaded["new"], -values - step)
