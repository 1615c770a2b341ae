"""Files that other tools wrote, read through load_checkpoint and compared with those tools."""

import argparse
import collections
import datetime
import io
import json
import pickle
import random
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

from polyaccel import load_checkpoint
from polyaccel.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointFormatError,
    CheckpointMismatchError,
    CheckpointNotFoundError,
)
from tests.processes import python

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]


def save_legacy(state, path, **options):
    torch.save(state, path, _use_new_zipfile_serialization=False, **options)


def save_npz(state, path, write=np.savez):
    with path.open("wb") as file:
        write(file, **{name: tensor.numpy() for name, tensor in state.items()})


WRITERS = {
    "zip": torch.save,
    "legacy": save_legacy,
    "safetensors": safetensors.torch.save_file,
    "npz": save_npz,
    "npz-compressed": lambda state, path: save_npz(state, path, np.savez_compressed),
}
every_format = pytest.mark.parametrize("save", WRITERS.values(), ids=WRITERS)
torch_formats = pytest.mark.parametrize("save", [torch.save, save_legacy], ids=["zip", "legacy"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.misleading"


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 40), nn.BatchNorm1d(40), nn.Linear(40, 3))


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_same_bits(array, tensor):
    assert f"torch.{array.dtype.name}" == str(tensor.dtype)
    assert array.shape == tensor.shape
    plain = tensor.detach().resolve_conj().resolve_neg()
    flat = torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.reshape(-1))
    assert array.tobytes() == flat.view(torch.uint8).numpy().tobytes()


@every_format
def test_a_file_is_told_by_content_and_loads_into_a_model(save, path):
    save(network(0).state_dict(), path)
    model = network(1)
    load_checkpoint(path, into=model)
    assert_same_weights(model, network(0))


@every_format
def test_loaded_arrays_are_writable_and_outlive_the_file(save, path):
    save({"w": torch.arange(5000.0)}, path)
    loaded = load_checkpoint(path)["w"]
    path.write_bytes(bytes(path.stat().st_size))
    loaded += 1
    np.testing.assert_array_equal(loaded, np.arange(5000.0) + 1)


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_every_dtype_returns_bit_for_bit(kind, path):
    state = {str(dtype): (torch.rand(3, 5) * 9).to(dtype) for dtype in DTYPES}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    WRITERS[kind](state, path)
    loaded = load_checkpoint(path)
    assert loaded.keys() == state.keys()
    for name, tensor in state.items():
        assert_same_bits(loaded[name], tensor)


@torch_formats
def test_views_parameters_and_lazy_flags_give_the_values_that_torch_sees(save, path):
    base = torch.arange(60.0).reshape(3, 4, 5)
    wave = torch.randn(4, dtype=torch.complex128)
    marked = torch.ones(2)
    marked.note = "an attribute"
    state = {
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3],
        "expanded": base[0, 0].expand(7, 5),
        "parameter": nn.Parameter(torch.randn(2, 2)),
        "conjugated": wave.conj(),
        "negated": wave.clone().conj().imag,
        "marked": marked,
    }
    save(state, path)
    loaded = load_checkpoint(path)
    for name, tensor in state.items():
        assert_same_bits(loaded[name], tensor)


@torch_formats
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_values_of_real_training_files_load(save, protocol, path):
    state = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs/a"), device=torch.device("cuda:1")),
        "best": np.float64(0.75),
        "epoch": np.int32(3),
        "rng": np.random.RandomState(0).get_state(),
        "fortran": np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)),
        "history": collections.defaultdict(list, loss=[1.0, float("inf")]),
        "milestones": collections.Counter({30: 1, 60: 2}),
        "other": (b"\x00\xff", {1, 2}, None, 1j, torch.Size([2, 3]), torch.float16),
        "version": torch.__version__,
        "notes": collections.defaultdict(str, seed="1"),
        "times": [now := datetime.datetime.now(datetime.UTC), now.date(), now.time(), now - now],
    }
    save(state, path, pickle_protocol=protocol)
    loaded = load_checkpoint(path)
    assert loaded["args"] == {"lr": 0.1, "out": Path("runs/a"), "device": "cuda:1"}
    assert [(type(loaded[k]), loaded[k]) for k in ("best", "epoch")] == [
        (np.float64, 0.75),
        (np.int32, 3),
    ]
    resumed = np.random.RandomState()
    resumed.set_state(loaded["rng"])
    assert resumed.rand() == np.random.RandomState(0).rand()
    assert loaded["fortran"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert loaded["history"] == {"loss": [1.0, float("inf")]}
    assert (loaded["notes"], loaded["times"]) == (state["notes"], state["times"])
    assert loaded["milestones"] == {30: 1, 60: 2}
    assert loaded["other"] == (b"\x00\xff", {1, 2}, None, 1j, (2, 3), "torch.float16")
    assert type(loaded["version"]) is str
    assert loaded["version"] == torch.__version__


@torch_formats
def test_a_file_saved_on_cuda_from_a_wrapped_model_loads_on_the_cpu(save, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        save({"state_dict": nn.DataParallel(network(0)).state_dict(), "epoch": 4}, path)
    assert b"cuda:3" in path.read_bytes()
    assert b"module.0.weight" in path.read_bytes()
    model = network(1)
    assert load_checkpoint(path, into={"state_dict": model, "epoch": 0})["epoch"] == 4
    assert_same_weights(model, network(0))


def test_training_resumes_from_a_hand_written_torch_checkpoint(path):
    def start(seed):
        model = network(seed)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def train(run):
        for _ in range(2):
            run["optimizer"].zero_grad()
            run["model"](torch.arange(24.0).reshape(4, 6).sin()).square().sum().backward()
            run["optimizer"].step()
            run["schedule"].step()

    first, resumed = start(0), start(1)
    train(first)
    torch.save({name: part.state_dict() for name, part in first.items()}, path)
    load_checkpoint(path, into=resumed)
    train(first)
    train(resumed)
    assert_same_weights(resumed["model"], first["model"])


def test_mapping_turns_a_torch_layer_into_another_layout(path):
    layer = nn.Linear(3, 5)
    torch.save({"net": layer.state_dict()}, path)
    template = {"dense": {"kernel": np.zeros((3, 5), "f4"), "bias": np.zeros(5, "f4")}}
    mapping = {"net.weight": ("dense.kernel", (1, 0)), "net.bias": "dense.bias"}
    dense = load_checkpoint(path, into=template, mapping=mapping)["dense"]
    assert_same_bits(dense["kernel"], layer.weight.T)
    assert_same_bits(dense["bias"], layer.bias)


@every_format
def test_a_wrong_shape_leaves_the_model_unchanged(save, path):
    save(network(0).state_dict() | {"2.bias": torch.zeros(4)}, path)
    model = network(1)
    with pytest.raises(CheckpointMismatchError, match=r"2\.bias"):
        load_checkpoint(path, into=model)
    assert_same_weights(model, network(1))


def test_reading_imports_no_framework(tmp_path):
    for name, save in WRITERS.items():
        save({"w": torch.arange(4.0)}, tmp_path / name)
    code = (
        "import os, sys, polyaccel\n"
        "print([float(polyaccel.load_checkpoint(name)['w'].sum()) for name in os.listdir()])\n"
        "print({'torch', 'jax', 'tensorflow'} & set(sys.modules))"
    )
    assert python(code, cwd=tmp_path).stdout.split("\n")[:2] == [str([6.0] * 5), "set()"]


def test_a_tree_that_is_too_deep_cyclic_or_vast_is_refused(path):
    deep, cyclic, vast = [], [], [0]
    cyclic.append(cyclic)
    for _ in range(150):
        deep = [deep]
    for _ in range(60):
        vast = [vast, vast]
    for state in (deep, cyclic, vast):
        torch.save(state, path)
        with pytest.raises(CheckpointFormatError, match="the limit of"):
            load_checkpoint(path)


def test_a_tensor_cannot_reach_outside_its_storage(path):
    save_legacy(torch.zeros(77), path)
    data = path.read_bytes()
    assert data.count(b"KM\x85") == 1  # The shape, (77,).
    path.write_bytes(data.replace(b"KM\x85", b"K\xff\x85"))
    with pytest.raises(CheckpointDamagedError, match="past the end of its storage"):
        load_checkpoint(path)


@every_format
def test_a_truncated_download_is_named_as_such(save, path):
    save(network(0).state_dict(), path)
    data = path.read_bytes()
    model = network(1)
    for size in (0, 3, 30, 200, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(CheckpointDamagedError, match=f"{path.name} is truncated"):
            load_checkpoint(path, into=model, missing_ok=True)
    assert_same_weights(model, network(1))


@pytest.mark.parametrize("kind", ["zip", "npz", "npz-compressed"])
def test_a_flipped_bit_in_an_archive_never_gives_other_values(kind, path):
    expected = network(0)
    WRITERS[kind](expected.state_dict(), path)
    data, chance, noticed = path.read_bytes(), random.Random(0), 0
    for _ in range(60):
        altered = bytearray(data)
        altered[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(altered)
        model = network(1)
        try:
            load_checkpoint(path, into=model)
        except CheckpointError:
            noticed += 1
            assert_same_weights(model, network(1))
        else:  # The bit was in padding, a date or a member that is not read.
            assert_same_weights(model, expected)
    assert noticed > 20


@pytest.mark.parametrize("kind", ["legacy", "safetensors"])
def test_a_flipped_bit_in_a_file_without_checksums_raises_only_checkpoint_errors(kind, path):
    WRITERS[kind](network(0).state_dict(), path)
    data, chance, noticed = path.read_bytes(), random.Random(0), 0
    for _ in range(150):
        altered = bytearray(data)
        altered[chance.randrange(700)] ^= 1 << chance.randrange(8)
        path.write_bytes(altered)
        try:
            load_checkpoint(path)
        except CheckpointError as error:
            noticed += path.name in str(error)
    assert noticed > 50


def test_a_torch_file_written_without_checksums_loads(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(3)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_checkpoint(path)["w"].tolist() == [1, 1, 1]


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    return buffer.getvalue()


def two_arrays():
    buffer = io.BytesIO()
    for size in (2, 3):
        np.save(buffer, np.ones(size))
    return buffer.getvalue()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)
LOOK_ALIKES = {
    "Git LFS pointer.*git lfs pull": LFS_POINTER,
    "web page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "JSON file": b'{"weight_map": {}}',
    "plain pickle": pickle.dumps({"a rather long key": list(range(9))}),
    "a plain pickle": pickle.dumps(7),
    "TensorFlow graph": b"\n\x10\n\x01x\x12\x0bPlaceholder" * 2,
    "several arrays": two_arrays(),
    "tar archive.*torch's earliest format": tarfile.TarInfo("storages").tobuf(),
    "GGUF": b"GGUF\x03\0\0\0" + bytes(99),
    "ONNX": b"\x08\x09\x12\x07pytorch" + bytes(99),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(99),
    "TorchScript": zipped("m/data.pkl", "m/constants.pkl"),
    "neither torch's nor NumPy's": zipped("config.json"),
    "not a checkpoint: it starts with b'Entry not found": b"Entry not found",
}


@pytest.mark.parametrize("message", LOOK_ALIKES)
def test_a_look_alike_is_named(message, path):
    path.write_bytes(LOOK_ALIKES[message])
    with pytest.raises(CheckpointDamagedError, match=f"{path.name}.*{message}") as raised:
        load_checkpoint(path, missing_ok=True)
    is_failed_download = message.startswith(("Git LFS", "web page"))
    assert isinstance(raised.value, CheckpointFormatError) is not is_failed_download
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_layouts_agree_with_numpy(write, tmp_path):
    arrays = {
        "a/fortran": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
        "big-endian": np.arange(4, dtype=">u2"),
        "large": np.arange(600_000),
        "scalar": np.float32(2),
        "names": np.array(["cat", "dog"]),
    }
    write(tmp_path / "a.npz", **arrays)
    loaded = load_checkpoint(tmp_path / "a.npz")
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array)


def test_a_compressed_file_is_not_unpacked_into_memory(path):
    save_npz({f"w{n}": torch.full((100_000,), n) for n in range(40)}, path, np.savez_compressed)
    weights = {f"w{n}": nn.Parameter(torch.full((100_000,), -1), False) for n in range(40)}
    tracemalloc.start()
    try:
        load_checkpoint(path, into=weights)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [weight.unique().tolist() for weight in weights.values()] == [[n] for n in range(40)]
    assert peak < 0.75 * sum(weight.nbytes for weight in weights.values())


@pytest.mark.parametrize(
    ("array", "why"), [(np.array([{}]), "pickled"), (np.ones(2, ml_dtypes.bfloat16), "bfloat16")]
)
def test_an_npz_member_that_is_not_numbers_is_refused_only_when_asked_for(array, why, tmp_path):
    days = np.array(["2020-01-02"], "M8[D]")
    np.savez(tmp_path / "a.npz", odd=array, w=np.ones(2), days=days)
    loaded = load_checkpoint(tmp_path / "a.npz")
    assert (loaded["w"].tolist(), loaded["days"].tolist()) == ([1, 1], days.tolist())
    with pytest.raises(CheckpointError, match=f"odd.*{why}"):
        load_checkpoint(tmp_path / "a.npz", into={"odd": None})


@pytest.mark.parametrize("array", [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(2.5)])
def test_an_npy_file_is_one_array(array, tmp_path):
    np.save(path := tmp_path / "a.npy", array)
    np.testing.assert_array_equal(load_checkpoint(path), np.load(path))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CheckpointDamagedError, match="truncated"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ({"shape": [3]}, "does not fit its shape"),
        ({"shape": [-1, -2]}, "does not fit its shape"),
        ({"shape": [0, 2**62], "data_offsets": [0, 0]}, "does not fit its shape"),
        ({"data_offsets": [4, 12]}, "overlap or leave gaps"),
        ({"shape": None}, "header cannot be read"),
    ],
)
def test_an_inconsistent_safetensors_header_is_refused(entry, why, path):
    head = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry})
    path.write_bytes(len(head).to_bytes(8, "little") + head.encode() + bytes(8))
    with pytest.raises(CheckpointError, match=why):
        load_checkpoint(path)


def write_model_folder(folder, **options):
    from huggingface_hub import save_torch_state_dict

    folder.mkdir(exist_ok=True)
    save_torch_state_dict(network(0).state_dict(), folder, **options)
    (folder / "config.json").write_text("{}")
    return sorted(folder.glob("*-of-*"))


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
@pytest.mark.parametrize("shard_size", [1000, 10**9], ids=["shards", "whole"])
def test_a_hugging_face_folder_loads(safe, shard_size, tmp_path):
    shards = write_model_folder(tmp_path, safe_serialization=safe, max_shard_size=shard_size)
    assert (len(shards) > 1) == (shard_size == 1000)
    model = network(1)
    load_checkpoint(tmp_path, into=model)
    assert_same_weights(model, network(0))


def test_the_faulty_shard_of_a_folder_is_named(tmp_path):
    first, *_, last = write_model_folder(tmp_path, max_shard_size=1000)
    model = network(1)
    for spoil, why in [
        (lambda: last.write_bytes(last.read_bytes()[:-1]), "is truncated"),
        (lambda: last.write_bytes(LFS_POINTER), "is a Git LFS pointer"),
        (lambda: last.write_bytes(first.read_bytes()), "lacks"),
        (last.unlink, "is missing"),
    ]:
        spoil()
        with pytest.raises(CheckpointDamagedError, match=f"{last.name} {why}"):
            load_checkpoint(tmp_path, into=model, missing_ok=True)
    (index := tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(CheckpointDamagedError, match=f"{index.name} is missing"):
        load_checkpoint(tmp_path, into=model, missing_ok=True)
    assert_same_weights(model, network(1))


@pytest.mark.parametrize("name", ["../outside", "{root}/outside", "..", "..\\outside", ""])
def test_a_shard_index_cannot_name_a_file_outside_its_folder(name, tmp_path):
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "outside")
    (folder := tmp_path / "model").mkdir()
    index = {"weight_map": {"w": name.format(root=tmp_path)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointDamagedError, match="not a file of its folder"):
        load_checkpoint(folder)


def test_a_folder_without_weights_holds_no_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert load_checkpoint(tmp_path, missing_ok=True) is None
    with pytest.raises(CheckpointNotFoundError):
        load_checkpoint(tmp_path)


def test_a_folders_weights_are_its_model_unless_the_call_names_the_weights(tmp_path):
    weights = {"model.w": np.ones(1), "head.w": np.full(1, 2.0)}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    torch.save({"lr": 3}, tmp_path / "optimizer.bin")
    for into, mapping, expected in [
        (None, None, weights),
        ({"model": None}, None, {"model": weights}),
        ({"model": None, "optimizer": None}, None, {"model": weights, "optimizer": {"lr": 3}}),
        ({"opt": None}, {"optimizer": "opt"}, {"opt": {"lr": 3}}),
        ({"model": None, "head": None}, None, {"model": {"w": [1]}, "head": {"w": [2]}}),
        ({"model": {"w": None}}, None, {"model": {"w": [1]}}),
        ({"model": None}, {"": "model"}, {"model": weights}),
        ({"model": None}, {"head": "model", "model": None}, {"model": {"w": [2]}}),
        ({"body": None}, {"model": "body"}, {"body": {"w": [1]}}),
    ]:
        np.testing.assert_equal(load_checkpoint(tmp_path, into=into, mapping=mapping), expected)
