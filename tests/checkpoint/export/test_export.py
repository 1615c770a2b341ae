"""`export_checkpoint`. The folders of transformers' models are tested with their loading."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import polyaccel
from polyaccel import export_checkpoint, load_checkpoint, save_checkpoint
from polyaccel.cli import main
from polyaccel.errors import ConversionError, InvalidTypeError, InvalidValueError
from tests.processes import launch


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 40), nn.BatchNorm1d(40), nn.Linear(40, 3))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_frameworks_tensors_export(framework, tmp_path):
    arrays = {"a": {"w": np.eye(3, dtype="float32")}, "n": np.arange(2, dtype="int32")}
    export_checkpoint(polyaccel.to_device(arrays), tmp_path / "a.safetensors", dtype="fp16")
    exported = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    np.testing.assert_equal(exported, {"a.w": np.eye(3), "n": [0, 1]})
    assert (exported["a.w"].dtype, exported["n"].dtype) == (np.float16, np.int32)


@pytest.mark.parametrize("live", [True, False], ids=["live", "path"])
@pytest.mark.parametrize(
    ("name", "read"), [("m.safetensors", safetensors.torch.load_file), ("m.pt", torch.load)]
)
def test_a_part_is_cast_as_torch_casts_it(live, name, read, tmp_path):
    state = {"net": nn.DataParallel(network(0)), "epoch": 3}
    save_checkpoint(tmp_path / "run", state, step=1)
    source = state if live else tmp_path / "run"
    export_checkpoint(source, tmp_path / name, part="net", dtype=torch.bfloat16)
    expected = dict(network(0).bfloat16().state_dict())
    torch.testing.assert_close(dict(read(tmp_path / name)), expected, rtol=0, atol=0)


def test_a_folder_is_sharded_and_keeps_no_stale_weights(tmp_path):
    (folder := tmp_path / "Model-0.5B").mkdir()
    (folder / "tokenizer.json").write_text("{}")
    for seed, (size, count) in enumerate([(None, 1), (700, 3), ("1.2kB", 2), ("1GiB", 1)]):
        export_checkpoint({"model": network(seed), "epoch": 1}, folder, max_shard_size=size)
        shards = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
        weights = [*shards, "model.safetensors.index.json"] if count > 1 else ["model.safetensors"]
        assert names_in(folder) == [*weights, "tokenizer.json"]
        loaded = load_checkpoint(folder, into=network(9))
        torch.testing.assert_close(loaded.state_dict(), network(seed).state_dict())


def test_the_command_writes_a_folder(tmp_path, capsys):
    save_checkpoint(tmp_path / "run", {"model": network(0), "epoch": 3})
    words = ["checkpoint", "export", str(tmp_path / "run"), str(tmp_path / "out")]
    assert main([*words, "--dtype", "bf16", "--max-shard-size", "600"]) == 0
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    expected = network(0).bfloat16().state_dict()
    assert index["weight_map"].keys() == expected.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    assert main(words) == 1
    assert "--force" in capsys.readouterr().err


def test_one_tensor_is_held_at_a_time(tmp_path):
    arrays = {f"w{n}": np.ones(250_000, "float32") for n in range(20)}
    save_checkpoint(tmp_path / "run", arrays)
    export_checkpoint({"w": np.ones(1)}, tmp_path / "warm", dtype="bf16")
    for source in (arrays, tmp_path / "run"):
        tracemalloc.start()
        try:
            export_checkpoint(source, tmp_path / "out", dtype="bf16")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 5 * arrays["w0"].nbytes


def test_a_refused_export_leaves_the_folder_as_it_was(tmp_path):
    export_checkpoint(model := network(0), folder := tmp_path / "out")
    save_checkpoint(tmp_path / "run", {"net": model, "epoch": 1})
    before = (folder / "model.safetensors").read_bytes()
    large = {"a": np.ones(9), "b": np.full(9, 1e6)}
    for source, options, error, message in [
        (large, {"dtype": "fp16", "max_shard_size": 9}, ConversionError, "b has values that are"),
        (model, {"dtype": "int8"}, InvalidValueError, "not in int8"),
        (model, {"max_shard_size": "big"}, InvalidValueError, "'5GB'"),
        (model, {"max_shard_size": 0}, InvalidValueError, "'5GB'"),
        (model, {"part": "3"}, InvalidValueError, "no part '3'"),
        (tmp_path / "run", {}, InvalidValueError, "whole state.*net, epoch"),
        (nn.Linear(1, 1, device="meta"), {}, InvalidTypeError, "weight.*meta"),
        (object(), {}, InvalidTypeError, "a checkpoint's path, a model"),
        (model, {"output": tmp_path / "run"}, InvalidValueError, "holds a checkpoint"),
        (model, {"output": folder / "a.pt", "max_shard_size": 9}, InvalidValueError, "a file"),
    ]:
        with pytest.raises(error, match=message):
            export_checkpoint(source, **{"output": folder} | options)
        assert names_in(folder) == ["model.safetensors"]
        assert (folder / "model.safetensors").read_bytes() == before


@pytest.mark.integration
def test_sharded_models_load_from_other_tools_and_export(tmp_path):
    launch("polyaccel", 2, Path(__file__).with_name("sharded.py"), tmp_path)
    assert (tmp_path / "exported/config.json").exists()


def test_the_output_may_be_a_file_url(tmp_path):
    output = tmp_path / "my é.safetensors"
    export_checkpoint({"w": np.eye(2)}, output.as_uri())
    np.testing.assert_equal(safetensors.numpy.load_file(output), {"w": np.eye(2)})


@pytest.mark.parametrize(
    ("output", "cause"),
    [("x" * 300, "too long"), ("a\0b", "null character"), (Path("s3://bucket/m"), "one slash")],
    ids=["long", "null", "url in a Path"],
)
def test_an_output_that_is_no_local_path_is_refused(output, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(polyaccel.errors.PolyaccelError, match=cause):
        export_checkpoint({"w": np.eye(2)}, output)
    assert names_in(tmp_path) == []
