"""New tensors are filled while the file is verified. Nothing of the user's is."""

import gc
import os
import tracemalloc
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import polyaccel
from polyaccel import load_checkpoint, resume, save_checkpoint, to_device, to_numpy
from polyaccel.checkpoint.format.reader import NativeSource
from polyaccel.checkpoint.load import loading
from polyaccel.checkpoint.storage import local
from polyaccel.errors import CheckpointDamagedError, CheckpointError
from tests.checkpoint.comparing import assert_identical


def arrays(seed):
    rng = np.random.default_rng(seed)
    return {
        "two blocks": rng.random((1100, 1000), "f4"),
        "bf16": rng.random((300, 200)).astype(ml_dtypes.bfloat16),
        "bytes": rng.integers(0, 256, 70_001, "u1"),
    }


def flip(folder, at):
    (file,) = folder.rglob("data-*")
    data = bytearray(file.read_bytes())
    data[int(at * (len(data) - 1))] ^= 1
    file.write_bytes(data)


def erase(folder):
    for file in folder.rglob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
        os.utime(file, (0, 0))


def erase_once_verified(folder, monkeypatch):
    """A load that reads any tensor a second time then fails."""
    verify = NativeSource.verify
    monkeypatch.setattr(NativeSource, "verify", lambda *call: verify(*call) or erase(folder))


@pytest.fixture(params=["mapped", "read"])
def _either_way(request, monkeypatch):
    if request.param == "read":
        monkeypatch.setattr(local, "map_file", lambda descriptor: None)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("template", ["none", "tensors", "holes"])
def test_a_new_tree_is_read_once(tmp_path, monkeypatch, framework, template):
    save_checkpoint(tmp_path, to_device(arrays(0)))
    like = to_device(arrays(1))
    into = {"none": None, "tensors": like, "holes": dict.fromkeys(like)}[template]
    erase_once_verified(tmp_path, monkeypatch)
    loaded = load_checkpoint(tmp_path, into=into, restore_rng=False)
    assert_identical(to_numpy(loaded), arrays(0))
    assert_identical(to_numpy(like), arrays(1))
    assert type(loaded["bf16"]) is (type(like["bf16"]) if into else np.ndarray)


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_a_new_tensor_goes_to_its_templates_device(tmp_path, name):
    polyaccel.set_backend(name, "cpu")
    save_checkpoint(tmp_path, arrays(0))
    like = to_device(arrays(1), "cpu:1")
    loaded = load_checkpoint(tmp_path, into=like)
    assert [each.device for each in loaded.values()] == [each.device for each in like.values()]
    assert_identical(to_numpy(loaded), arrays(0))


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("at", [0.1, 0.95, 0.97, 1])
def test_damage_anywhere_in_a_new_tree_is_refused(tmp_path, at):
    save_checkpoint(tmp_path, arrays(0))
    flip(tmp_path, at)
    with pytest.raises(CheckpointDamagedError, match="do not match their checksum"):
        load_checkpoint(tmp_path)


def test_a_tensor_saved_once_fills_two_that_are_not_tied(tmp_path):
    weight = torch.rand(200, 200)
    save_checkpoint(tmp_path, [weight, weight, weight])
    one, other = torch.zeros(200, 200), torch.zeros(200, 200)
    loaded = load_checkpoint(tmp_path, into=[one, other, one])
    assert all(torch.equal(each, weight) for each in loaded)
    assert loaded[0] is loaded[2]
    assert loaded[0].data_ptr() != loaded[1].data_ptr()
    loaded[1].resize_(300, 300)  # It is torch's own memory.


def test_a_new_tensor_has_its_templates_strides(tmp_path):
    weights = [torch.rand(200, 100, size, size) for size in (1, 2)]
    save_checkpoint(tmp_path, weights)
    like = [torch.empty(w.shape, memory_format=torch.channels_last) for w in weights]
    torch.testing.assert_close(
        loaded := load_checkpoint(tmp_path, into=like), weights, rtol=0, atol=0
    )
    assert [each.stride() for each in loaded] == [each.stride() for each in like]


def test_a_new_tree_is_freed_with_its_last_reference(tmp_path):
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), **arrays(0)}
    save_checkpoint(tmp_path, state)
    gc.disable()
    try:
        loaded = weakref.ref(load_checkpoint(tmp_path, into=state)["bf16"])
        assert loaded() is None
    finally:
        gc.enable()


def test_a_fallback_does_not_hold_the_damaged_step_too(tmp_path):
    polyaccel.set_backend("numpy")
    for step in (1, 2):
        save_checkpoint(tmp_path, [np.full(1 << 20, step)], step=step)
    flip(tmp_path / "step-00000002", 0.9)
    tracemalloc.start()
    try:
        (loaded,) = load_checkpoint(tmp_path, fallback=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (loaded == 1).all()
    assert peak < 1.8 * loaded.nbytes


def network(bias=True):
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300, bias) for _ in range(3)))
    model[2].weight = model[0].weight
    return model


def unfilled(bias=True):
    with polyaccel.empty_parameters():
        return network(bias)


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("_either_way")
def test_a_model_on_meta_is_read_once(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, saved := network(bias=False))
    erase_once_verified(tmp_path, monkeypatch)
    load_checkpoint(tmp_path, into=(model := unfilled(bias=False)))
    assert_same_weights(model, saved)
    assert model[2].weight is model[0].weight


@pytest.mark.parametrize("fault", ["damage", "rewritten meanwhile", "ties differ", "refused"])
def test_a_model_on_meta_stays_there_if_its_load_fails(tmp_path, monkeypatch, fault):
    saved, model = network(), unfilled()
    save_checkpoint(tmp_path / "good", saved)
    other = network()
    if fault == "ties differ":
        other[2].weight = torch.nn.Parameter(torch.rand(300, 300))
    save_checkpoint(tmp_path / "bad", other)
    with monkeypatch.context() as patch:
        if fault == "damage":
            flip(tmp_path / "bad", 0.9)
        elif fault == "rewritten meanwhile":
            erase_once_verified(tmp_path / "bad", patch)
        elif fault == "refused":
            patch.setattr(loading._Load, "_load_undoable", refuse)
        with pytest.raises(CheckpointError):
            load_checkpoint(tmp_path / "bad", into=model)
    assert all(param.is_meta for param in model.parameters())
    load_checkpoint(tmp_path / "good", into=model)
    assert_same_weights(model, saved)


def refuse(load):
    raise CheckpointError("Another object refuses its state.")


def test_two_models_on_meta_may_share_a_layer(tmp_path):
    saved, model = network(), unfilled()
    save_checkpoint(
        tmp_path,
        {"model": saved, "layer": {"weight": saved[1].weight.double(), "bias": saved[1].bias}},
    )
    load_checkpoint(tmp_path, into={"model": model, "layer": model[1]}, cast=True)
    assert_same_weights(model, saved)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_new_optimizer_gets_all_its_slots_or_none(tmp_path, damaged):
    saved = network()
    saved(torch.rand(2, 300)).sum().backward()
    (trained := torch.optim.Adam(saved.parameters())).step()
    save_checkpoint(tmp_path, {"optimizer": trained, "model": saved})
    for model in (unfilled(), network()):
        state = {"optimizer": torch.optim.Adam(model.parameters()), "model": model}
        if damaged:
            flip(tmp_path, 0.3 if model[0].weight.is_meta else 0.6)
            with pytest.raises(CheckpointDamagedError):
                resume(tmp_path, state)
            assert not state["optimizer"].state
        else:
            resume(tmp_path, state)
            slots = state["optimizer"].state_dict()["state"]
            torch.testing.assert_close(slots, trained.state_dict()["state"], rtol=0, atol=0)


def mapped_bytes(folder):
    lines = Path("/proc/self/smaps").read_text().splitlines()
    starts = [index for index, line in enumerate(lines) if str(folder) in line]
    return 1024 * sum(
        next(int(line.split()[1]) for line in lines[start:] if line.startswith("Rss:"))
        for start in starts
    )


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="Only Linux maps files.")
@pytest.mark.parametrize("native", [True, False])
def test_a_model_on_meta_does_not_hold_its_file_as_a_second_copy(tmp_path, monkeypatch, native):
    def build():
        return torch.nn.ParameterList(torch.rand(1 << 20) for _ in range(8))

    saved, path = build(), tmp_path / ("native" if native else "model.safetensors")
    if native:
        save_checkpoint(path, saved)
    else:
        safetensors.torch.save_file(saved.state_dict(), path)
    with polyaccel.empty_parameters():
        model = build()
    held, apply = [], loading._Load.apply
    monkeypatch.setattr(
        loading._Load, "apply", lambda load: (apply(load), held.append(mapped_bytes(tmp_path)))[0]
    )
    load_checkpoint(path, into=model)
    assert_same_weights(model, saved)
    assert held[0] <= 8 << 20
