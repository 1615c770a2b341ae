"""`polyaccel checkpoint show`, `verify` and `export`."""

import datetime
import json
import re
import resource
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from polyaccel import save_checkpoint, set_backend
from polyaccel.cli import main
from tests.processes import python


@pytest.fixture
def cli(capsys):
    def call(*words, code=0):
        assert main(["checkpoint", *map(str, words)]) == code
        return "".join(capsys.readouterr())

    return call


def tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict(
        {"embed": torch.nn.Embedding(50, 10), "head": torch.nn.Linear(10, 50)}
    ).bfloat16()
    model["head"].weight = model["embed"].weight
    return model


@pytest.fixture
def run(tmp_path):
    set_backend("torch", "cpu")
    for step in (10, 20):
        state = {"model": tied_model(step), "epoch": step // 10, "best": float("inf")}
        save_checkpoint(tmp_path / "run", state, step=step)
    return tmp_path / "run"


def spoil(folder):
    (file,) = folder.glob("*.safetensors")
    data = file.read_bytes()
    weights = tied_model(int(folder.name[5:]))["embed"].weight.detach().view(torch.uint8)
    at = data.index(weights.numpy().tobytes())
    file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    return file


def test_show_gives_the_tree_its_sizes_and_its_origin(cli, run):
    shown = cli("show", run)
    for line in [
        r"path +\S+step-00000020",
        r"framework +torch.*",
        r"steps +10, 20",
        r"model +2 tensors +1\.1 kB",
        r"  embed\.weight +bfloat16 \[50, 10\] +1\.0 kB",
        r"  head\.weight +bfloat16 \[50, 10\] +tied to model\.embed\.weight",
        r"epoch +2",
    ]:
        assert re.search(f"^{line}$", shown, re.MULTILINE), shown


def test_show_prints_strict_json_for_a_step(cli, run):
    shown = json.loads(cli("show", run, "--step", 10, "--json"), parse_constant=pytest.fail)
    assert shown["tensors"]["model.head.bias"] == {"dtype": "bfloat16", "shape": [50], "bytes": 100}
    assert shown["values"] == {"epoch": 1, "best": "inf"}
    assert shown["steps"] == [10, 20]


def test_show_shortens_long_lists_and_escapes_names(cli, tmp_path):
    arrays = {f"w{index:02}": np.ones(1) for index in range(30)} | {"\x1b[2J[red]": np.ones(1)}
    safetensors.numpy.save_file(arrays, tmp_path / "w")
    assert "... 11 more" in cli("show", tmp_path / "w")
    everything = cli("show", tmp_path / "w", "--all")
    assert "w29" in everything
    assert r"\x1b[2J[red]" in everything


def test_no_action_needs_a_framework(run, tmp_path):
    torch.save(tied_model(0).state_dict(), tmp_path / "old.pt")
    code = """
import sys
sys.modules.update(torch=None, jax=None, tensorflow=None)
from polyaccel.cli import main
for path in ("run", "old.pt"):
    for words in (["show", path], ["verify", path], ["export", path, path + ".safetensors"]):
        assert main(["checkpoint", *words]) == 0
assert main(["checkpoint", "export", "run", "new.pt"]) == 1
"""
    done = python(code, cwd=tmp_path)
    assert done.stdout.count("bfloat16 [50, 10]") == 4
    assert "torch is not installed" in done.stderr
    assert not [*tmp_path.glob("new.pt"), *tmp_path.glob(".*")]


def test_verify_checks_every_step_and_names_the_damaged_file(cli, run):
    assert cli("verify", run).count("ok ") == 2
    file = spoil(run / "step-00000010")
    report = cli("verify", run, code=1)
    assert re.search(f"FAILED +{file}", report)
    assert re.search(r"ok +\S+step-00000020", report)
    cli("verify", run, "--step", 20)


def test_verify_says_when_a_format_has_no_checksums(cli, tmp_path):
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "w")
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pt")
    assert "no checksums" in cli("verify", tmp_path / "w")
    assert "no checksums" not in cli("verify", tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("name", "read"), [("m.safetensors", safetensors.torch.load_file), ("m.pt", torch.load)]
)
def test_an_exported_model_loads_without_polyaccel(cli, run, tmp_path, name, read):
    cli("export", run, tmp_path / name, "--part", "model", "--step", 10)
    model = tied_model(0)
    model.load_state_dict(read(tmp_path / name))
    torch.testing.assert_close(model.state_dict(), tied_model(10).state_dict(), rtol=0, atol=0)


def test_safetensors_export_reports_what_it_left_out(cli, run, tmp_path):
    assert re.search(r"Left out 2 .*epoch, best", cli("export", run, tmp_path / "m.safetensors"))
    assert "model.head.bias" in safetensors.torch.load_file(tmp_path / "m.safetensors")


def test_a_whole_training_state_exports_to_a_safe_torch_file(cli, tmp_path):
    set_backend("torch", "cpu")
    model = tied_model(0)
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    plain = [np.float32(0.5), Path("a/b"), datetime.date(2020, 1, 2), np.array(["cat"]), (1, None)]
    arrays = [np.ones((2, 3), ml_dtypes.float8_e5m2), np.zeros((0, 2)), np.array(True)]
    state = {"model": model, "optimizer": optimizer, "plain": plain, "arrays": arrays}
    save_checkpoint(tmp_path / "last", state)
    cli("export", tmp_path / "last", tmp_path / "all.pt")

    loaded = torch.load(tmp_path / "all.pt", weights_only=True)
    assert loaded["plain"] == [0.5, "a/b", "2020-01-02", ["cat"], (1, None)]
    assert [(t.dtype, t.shape) for t in loaded["arrays"]] == [
        (torch.float8_e5m2, (2, 3)),
        (torch.float64, (0, 2)),
        (torch.bool, ()),
    ]
    assert loaded["model"]["head.weight"].data_ptr() == loaded["model"]["embed.weight"].data_ptr()
    fresh = torch.optim.Adam(tied_model(1).parameters())
    fresh.load_state_dict(loaded["optimizer"])
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"])


def test_values_that_torch_would_refuse_still_export_to_a_file_that_it_loads(cli, tmp_path):
    state = {
        "empty": b"",
        "long": [2**2039 - 1, -(2**2039) + 1, 2**2039],
        "keys": {frozenset([1]): {frozenset([2])}, (Path("a"), np.int8(1)): 0},
        "times": np.array([["2020-01-02"]], "M8[ns]"),
    }
    save_checkpoint(tmp_path / "last", state | {"clash": {"a": 1, Path("a"): 2}})
    assert "both become 'a'" in cli("export", tmp_path / "last", tmp_path / "all.pt", code=1)
    save_checkpoint(tmp_path / "last", state)
    cli("export", tmp_path / "last", tmp_path / "all.pt")
    assert torch.load(tmp_path / "all.pt", weights_only=True) == {
        "empty": b"",
        "long": [2**2039 - 1, -(2**2039) + 1, hex(2**2039)],
        "keys": {"frozenset({1})": {"frozenset({2})"}, ("a", 1): 0},
        "times": [["2020-01-02T00:00:00.000000000"]],
    }


def test_a_part_may_be_a_prefix_of_flat_names(cli, tmp_path):
    torch.save({"net": {"module.w": torch.eye(2, 3).T, "other": torch.ones(1)}}, tmp_path / "a")
    cli("export", tmp_path / "a", tmp_path / "b.safetensors", "--part", "net.module")
    exported = safetensors.numpy.load_file(tmp_path / "b.safetensors")
    np.testing.assert_equal(exported, {"w": np.eye(3, 2)})


def test_a_refused_export_leaves_the_output_as_it_was(cli, run, tmp_path):
    output = tmp_path / "out" / "m.safetensors"
    output.parent.mkdir()
    output.write_text("precious")
    save_checkpoint(tmp_path / "clash", {"a.b": np.ones(1), "a": {"b": np.zeros(1)}})
    file = spoil(run / "step-00000010")
    for words, message in [
        ((run, output), "--force"),
        ((run, output, "--force", "--part", "modle"), "Did you mean 'model'"),
        ((run, output, "--force", "--part", "model.heda"), "Did you mean 'model.head'"),
        ((run, output, "--force", "--part", "epoch.x"), "no part 'epoch.x'. Leave out"),
        ((run, output, "--force", "--part", "epoch"), "no tensors"),
        ((run, output, "--force", "--step", 10), file.name),
        ((run, output, "--force", "--step", 15), "no step 15"),
        ((run, output.with_suffix(".onnx")), ".safetensors, .pt"),
        ((run, output / "below.safetensors"), "Cannot write"),
        ((run, "memory://m.safetensors"), "local file"),
        ((tmp_path / "clash", output, "--force"), "Two entries would be called 'a.b'"),
        ((tmp_path / "absent", output, "--force"), "absent. Check the path.\n"),
    ]:
        assert message in cli("export", *words, code=1)
        assert list(output.parent.iterdir()) == [output]
        assert output.read_text() == "precious"


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_an_export_that_runs_out_of_room_says_so_and_leaves_nothing(cli, tmp_path, name):
    safetensors.numpy.save_file({"w": np.ones(10**6)}, tmp_path / "w")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * 10**6, limits[1]))
    try:
        report = cli("export", tmp_path / "w", tmp_path / name, code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in report
    assert list(tmp_path.iterdir()) == [tmp_path / "w"]


def test_names_in_errors_are_escaped_too(cli, tmp_path):
    save_checkpoint(tmp_path / "c", {"\x1b]0;title\x07\x9b2Jw": np.ones(100)})
    (data,) = (tmp_path / "c").glob("*.safetensors")
    data.write_bytes(data.read_bytes().replace(np.ones(100).tobytes(), bytes(800)))
    for words in (["show", tmp_path / "c", "--part", "nope"], ["verify", tmp_path / "c"]):
        report = cli(*words, code=1)
        assert r"\x1b]0;title\x07\x9b2Jw" in report
        assert report.replace("\n", "").isprintable()
