"""The logic of the pinned paths, on the host. tests/gpu has the real thing."""

import errno
import os
import time
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.checkpoint.format import datafile
from polyaccel.checkpoint.save import pinned, staging, writing
from polyaccel.errors import CheckpointError, InvalidValueError
from polyaccel.plugin.state import State


@pytest.fixture(autouse=True)
def device(monkeypatch, fresh_selection):
    """A device whose copies arrive only when it is synchronised. Gives the number of copies."""
    backend = polyaccel.set_backend("torch", "cpu")
    part, queued, done = backend.impl.state, [], []
    snapshot = part.snapshot

    def synchronize(row, index):
        snapshot(queued)
        done.extend(queued)
        queued.clear()

    monkeypatch.setenv("POLYACCEL_PINNED_CHECKPOINTS", "1")
    for module in (datafile, pinned, writing):
        monkeypatch.setattr(module, "BLOCK", 64)
    monkeypatch.setattr("polyaccel.checkpoint.storage.local._PAGE", 1)
    monkeypatch.setattr(pinned, "_PIECE", 256)
    monkeypatch.setattr(staging, "can_pin", lambda entry: True)
    monkeypatch.setattr(part, "staging", partial(State.staging, part))
    monkeypatch.setattr(part, "snapshot", queued.extend)
    monkeypatch.setattr(type(backend.row), "synchronize", synchronize)
    return done


def test_a_slow_disk_is_never_given_a_buffer_that_was_refilled(tmp_path, monkeypatch, device):
    state = {
        "whole pieces": torch.nn.Parameter(torch.randn(4, 64)),
        "ragged": torch.randn(333).bfloat16(),
        "turned": torch.randn(20, 11).T,
        "conjugate": torch.randn(50, dtype=torch.complex64).conj(),
        "small": torch.arange(3),
    }
    write = os.write
    monkeypatch.setattr(os, "write", lambda *arguments: time.sleep(0.003) or write(*arguments))
    save_checkpoint(tmp_path, state)
    assert len(device) == 4 + 3 + 4 + 2
    written = load_file(next(tmp_path.glob("data-*")))
    assert all(torch.equal(written[name], state[name]) for name in state)
    assert load_checkpoint(tmp_path).keys() == state.keys()  # So the checksums hold.


@pytest.mark.parametrize("failing", range(1, 5))
def test_a_failure_of_any_write_fails_the_save(tmp_path, monkeypatch, failing):
    write, calls = os.write, []

    def fail_once(descriptor, data):
        calls.append(descriptor)
        if len(calls) == failing + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", fail_once)
    with pytest.raises(CheckpointError, match="No space"):
        save_checkpoint(tmp_path, torch.randn(256))
    assert not list(tmp_path.iterdir())


def test_it_is_opt_in(tmp_path, monkeypatch, device):
    monkeypatch.delenv("POLYACCEL_PINNED_CHECKPOINTS")
    save_checkpoint(tmp_path, torch.randn(256))
    assert not device
    monkeypatch.setenv("POLYACCEL_PINNED_CHECKPOINTS", "maybe")
    with pytest.raises(InvalidValueError, match="on or off"):
        save_checkpoint(tmp_path, torch.randn(256))


def test_a_snapshot_pins_little_more_than_the_state_though_sizes_are_rounded_up():
    sizes = [4 * 5120 * 5120] * 4 + [4 * 13824 * 5120] * 3  # A layer of a 13B Llama.
    slabs = list(staging._pack(sizes, pinned=True))
    assert sorted(item for _, offsets in slabs for item in offsets) == [*range(7)]
    assert sum(1 << (size - 1).bit_length() for size, _ in slabs) < 1.1 * sum(sizes)
