"""A damaged file of another tool is refused, or loads as what was saved: never as other numbers."""

import random
import warnings
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch

from polyaccel import load_checkpoint
from polyaccel.checkpoint.foreign import extents
from polyaccel.checkpoint.format.source import Placeholder
from polyaccel.errors import CheckpointDamagedError, CheckpointError
from tests.processes import python

ARRAYS = {f"w{i}": np.full(6, i + 0.5, np.float32) for i in range(4)}
TENSORS = {name: torch.tensor(array) for name, array in ARRAYS.items()}


def refusals(file, versions, path=None):
    """How many of the file's versions are refused. All others must load as `ARRAYS`."""
    refused = 0
    for number, data in enumerate(versions):
        file.write_bytes(data)
        refused += 1
        with suppress(CheckpointError):
            loaded = load_checkpoint(
                path or file, into=path and {k: v * 0 for k, v in ARRAYS.items()}
            )
            refused -= 1
            np.testing.assert_equal(loaded, ARRAYS, f"version {number}")
    return refused


def flips(data, start, count):
    chance = random.Random(0)
    for bit in chance.sample(range(start * 8, len(data) * 8), count):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        yield changed


@pytest.mark.parametrize("name", ["a.pt", "a.npz"])
def test_a_zip_directory_with_a_flipped_bit_or_zeroed_bytes(tmp_path, name):
    file = tmp_path / name
    torch.save(TENSORS, file) if name == "a.pt" else np.savez(file, **ARRAYS)
    with zipfile.ZipFile(file) as archive:
        data, start = file.read_bytes(), archive.start_dir
    zeroed = [data[:at] + bytes(30) + data[at + 30 :] for at in range(start, len(data) - 30, 2)]
    assert refusals(file, [*flips(data, start, 500), *zeroed]) > 200


def test_an_old_torch_file_that_gained_or_lost_bytes(tmp_path):
    torch.save(TENSORS, file := tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    data = file.read_bytes()
    places = range(len(data) - 4 * 32, len(data))
    versions = [data[:at] + b"\r" + data[at:] for at in places]
    versions += [data[:at] + data[at + 1 :] for at in places]
    assert refusals(file, versions) == len(versions)
    assert refusals(file, [data + data]) == 0


def test_distributed_metadata_with_a_flipped_bit(tmp_path):
    from torch.distributed import checkpoint

    with warnings.catch_warnings(action="ignore"):
        writer = checkpoint.FileSystemWriter(tmp_path, thread_count=2)
        checkpoint.save(TENSORS, storage_writer=writer, no_dist=True)
    data = (file := tmp_path / ".metadata").read_bytes()
    assert refusals(file, [data.replace(b"__0_1.distcp", b"__0_0.distcp")], tmp_path) == 1
    assert refusals(file, flips(data, 0, 300), tmp_path) > 100


def test_the_limit_of_expansion_covers_overlapping_views_and_all_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(extents, "EXPANSION_LIMIT", 5000)
    series = torch.arange(1010.0)
    torch.save([series[i : i + 1000] for i in range(10)], tmp_path / "views.pt")
    loaded = load_checkpoint(tmp_path / "views.pt")
    assert [type(view) is Placeholder for view in loaded] == [False] * 5 + [True] * 5
    for name in "ab":
        torch.save({name: torch.zeros(1).expand(1000)}, tmp_path / f"{name}.bin")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text('{"weight_map": {"a": "a.bin", "b": "b.bin"}}')
    assert [type(x) is Placeholder for x in load_checkpoint(index).values()] == [False, True]


def test_a_damaged_heap_of_hdf5_strings_does_not_hang(tmp_path):
    import h5py

    with h5py.File(file := tmp_path / "a.h5", "w") as root:
        root["text"] = "words"
        root.create_dataset("w", data=np.zeros(4, "V2")).attrs["dtype"] = "bfloat16"
    assert load_checkpoint(file)["text"] == "words"
    data = bytearray(file.read_bytes())
    data[data.index(b"GCOL") + 24] = 255
    file.write_bytes(data)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_CPU, (20, 20))"
    done = python(
        f"{limit}; import polyaccel as pa; pa.load_checkpoint({str(file)!r})", check=False
    )
    assert CheckpointDamagedError.__name__ in done.stderr and "heap of strings" in done.stderr
