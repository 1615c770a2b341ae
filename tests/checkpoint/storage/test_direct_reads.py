"""A file that cannot be mapped, as on NFS, is read straight into the tensors that allow it."""

import os

import pytest
import torch

from polyaccel import load_checkpoint, resume, save_checkpoint, set_backend
from polyaccel.checkpoint.load import loading
from polyaccel.checkpoint.storage import local
from polyaccel.errors import CheckpointDamagedError, CheckpointError

VALUES = torch.arange(600 * 600.0).view(600, 600)
TARGETS = {
    "plain": lambda: torch.zeros(600, 600),
    "parameter": lambda: torch.nn.Parameter(torch.zeros(600, 600)),
    "rows of another": lambda: torch.zeros(602, 600)[1:-1],
    "transposed": lambda: torch.zeros(600, 600).T,
    "another dtype": lambda: torch.zeros(600, 600, dtype=torch.int32),
    "negated": lambda: torch._neg_view(torch.zeros(600, 600)),
    "inference": torch.inference_mode()(lambda: torch.zeros(600, 600)),
}


@pytest.fixture(autouse=True)
def unmapped(fresh_selection, monkeypatch):
    set_backend("torch", "cpu")
    monkeypatch.setattr(local, "map_file", lambda descriptor: None)


@pytest.mark.parametrize("kind", TARGETS)
def test_a_tensor_of_any_layout_gets_its_values(tmp_path, monkeypatch, kind):
    save_checkpoint(tmp_path, {"w": VALUES})
    target, addresses, preadv = TARGETS[kind](), set(), os.preadv

    def record(descriptor, buffers, offset):
        addresses.add(torch.frombuffer(buffers[0], dtype=torch.uint8).data_ptr())
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", record)
    resume(tmp_path, {"w": target}, cast=True)
    assert torch.equal(target.float(), VALUES)
    assert (target.data_ptr() in addresses) == (kind in ("plain", "parameter", "rows of another"))


def test_autograd_notices_the_load(tmp_path):
    model = torch.nn.Linear(200, 200, dtype=torch.bfloat16)
    save_checkpoint(tmp_path, model)
    loss = (model.weight * model.weight).sum()
    load_checkpoint(tmp_path, into=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_damage_to_the_last_tensor_leaves_the_first_unchanged(tmp_path):
    save_checkpoint(tmp_path, [VALUES, VALUES + 1])
    (file,) = tmp_path.glob("data-*")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    state = [torch.zeros(600, 600), torch.zeros(600, 600)]
    with pytest.raises(CheckpointDamagedError):
        resume(tmp_path, state, restore_rng=True)
    assert not any(tensor.any() for tensor in state)


def test_a_file_rewritten_after_it_was_verified_is_an_error(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, [VALUES])
    (file,) = tmp_path.glob("data-*")
    os.utime(file, (0, 0))
    apply = loading._Load.apply

    def rewrite_and_apply(load):
        file.write_bytes(bytes(file.stat().st_size))
        return apply(load)

    monkeypatch.setattr(loading._Load, "apply", rewrite_and_apply)
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        resume(tmp_path, [torch.zeros(600, 600)], restore_rng=False)
