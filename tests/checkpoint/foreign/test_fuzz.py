"""Any input gives a result or a checkpoint error, within a cap on memory and on time."""

import io
import json
import pickle
import pickletools
import random
import resource
import signal
import zipfile
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch

from polyaccel import load_checkpoint
from polyaccel.errors import CheckpointDamagedError, CheckpointError

MEMORY = 1 << 30
CPU_SECONDS = 10


@contextmanager
def capped():
    def stop(*_):
        pytest.fail("The reader did not end.")  # Not an Exception, so no parser's guard takes it.

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGVTALRM, stop)
    used = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def loads(path):
    with capped():
        try:
            load_checkpoint(path)
        except CheckpointError as error:
            assert not isinstance(error.__cause__, MemoryError | RecursionError)
            assert str(path) in str(error)
            return False
    return True


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        match chance.randrange(5):
            case 0:
                data[at] = chance.randrange(256)
            case 1:
                data[at] = ord(chance.choice(pickletools.opcodes).code)
            case 2:
                data[at : at + 4] = chance.choice([b"\xff\xff\xff\x7f", bytes(4), b"9999"])
            case 3:
                data[at:at] = data[other : other + chance.randrange(30)]
            case 4:
                del data[at : at + chance.randrange(1, 8)]
    return bytes(data)


def in_archive(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def written(write, *args, **options):
    write(buffer := io.BytesIO(), *args, **options)
    return buffer.getvalue()


def torch_bytes(**options):
    state = {
        "model": torch.nn.Linear(2, 3).state_dict(),
        "odd": [torch.eye(2).to_sparse(), np.arange(3), np.float32(1), {1, "a"}, print, b"x"],
        "more": (torch.device("cpu"), torch.Size([2]), np.array(["a"]), range(3)),
    }
    return written(lambda file: torch.save(state, file, **options))


FILES = {
    "torch": torch_bytes,
    "legacy": lambda: torch_bytes(_use_new_zipfile_serialization=False),
    "safetensors": lambda: safetensors.numpy.save({"a": np.ones((2, 3)), "b": np.arange(30)}),
    "npz": lambda: written(np.savez_compressed, a=np.ones(3), b=np.array(["x"])),
    "npy": lambda: written(np.save, np.ones((5, 3))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FILES)
def test_altered_files(kind, tmp_path):
    data, chance, outcomes = FILES[kind](), random.Random(0), set()
    for _ in range(150):
        (tmp_path / "a").write_bytes(mutate(data, chance))
        outcomes.add(loads(tmp_path / "a"))
    assert outcomes == {True, False}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 5])
def test_altered_pickles_under_a_right_checksum(protocol, tmp_path):
    with zipfile.ZipFile(io.BytesIO(torch_bytes(pickle_protocol=protocol))) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if "/data" in name}
    (name,) = [name for name in members if name.endswith(".pkl")]
    chance, outcomes = random.Random(0), set()
    for _ in range(300):
        in_archive(tmp_path / "a", members | {name: mutate(members[name], chance)})
        outcomes.add(loads(tmp_path / "a"))
    assert outcomes == {True, False}


def test_altered_shard_indexes(tmp_path):
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "s.safetensors")
    index = json.dumps({"metadata": {"note": "x" * 40}, "weight_map": {"a": "s.safetensors"}})
    chance, outcomes = random.Random(0), set()
    for _ in range(150):
        (tmp_path / "model.safetensors.index.json").write_bytes(mutate(index.encode(), chance))
        outcomes.add(loads(tmp_path))
    assert outcomes == {True, False}


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
def test_altered_distributed_metadata(tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save({"m": torch.nn.Linear(2, 2), "n": [1]}, checkpoint_id=tmp_path, no_dist=True)
    data, chance, outcomes = (tmp_path / ".metadata").read_bytes(), random.Random(0), set()
    for _ in range(300):
        (tmp_path / ".metadata").write_bytes(mutate(data, chance))
        outcomes.add(loads(tmp_path))
    assert outcomes == {True, False}


TEXT = pickle.BINUNICODE + (10**5).to_bytes(4, "little") + b"x" * 10**5
COSTLY = {
    "a key that doubles 80 times": b"})" + b"2\x86" * 80 + b"Ns",
    "a key that nests a million deep": b"})" + b"\x85" * 10**6 + b"Ns",
    "a long text, copied again and again": (
        b"c_codecs\nencode\nq\x00" + TEXT + b"\x85q\x01]" + b"h\x00h\x01Ra" * 10**5
    ),
    "keys with one hash": b"}(%su" % b"".join(b"L%d\nN" % (n * (2**61 - 1)) for n in range(10**5)),
    "a vast bytearray": pickle.BYTEARRAY8 + (2**33).to_bytes(8, "little"),
    "a vast bytes": b"c__builtin__\nbytes\nJ\xff\xff\xff\x7f\x85R",
    "countless classes": b"".join(b"cm\nc%d\n0" % n for n in range(20_000)) + b"N",
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_small_pickle_cannot_ask_for_much(name, tmp_path):
    in_archive(tmp_path / "a", {"a/data.pkl": COSTLY[name] + pickle.STOP})
    with capped(), pytest.raises(CheckpointDamagedError) as raised:
        load_checkpoint(tmp_path / "a")
    assert not isinstance(raised.value.__cause__, MemoryError)
