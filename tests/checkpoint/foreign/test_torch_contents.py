"""What a torch file may hold besides dense tensors and plain values."""

import enum
import functools
import pickle
import sys
import types
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from polyaccel import load_checkpoint
from polyaccel.cli import main
from polyaccel.errors import CheckpointFormatError, CheckpointMismatchError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save(request, tmp_path):
    def write(state, **options):
        path = tmp_path / "last.ckpt"
        torch.save(state, path, _use_new_zipfile_serialization=request.param, **options)
        return path

    return write


class MakesAFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return Path.mkdir, (self.folder,)


class Mode(enum.Enum):
    MIN = 1


class Options(dict):
    pass


class History(list):
    pass


@pytest.mark.parametrize("protocol", [2, 5])
def test_code_in_a_file_is_not_run_and_does_not_block_its_weights(save, protocol, tmp_path):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    state = {"state_dict": saved.state_dict(), "extra": [MakesAFolder(tmp_path / "made")]}
    path = save(state, pickle_protocol=protocol)
    load_checkpoint(path, into={"state_dict": model})
    assert torch.equal(model.weight, saved.weight)
    assert "not loaded" in repr(load_checkpoint(path)["extra"])
    for asked in (None, [], [0]):
        with pytest.raises(CheckpointMismatchError, match=r"extra\.0 .*runs no code"):
            load_checkpoint(path, into={"extra": asked})
    assert not (tmp_path / "made").exists()
    if protocol == 2:
        torch.load(path, weights_only=False)
        assert (tmp_path / "made").exists()


def test_each_unknown_object_shows_its_name(save, capsys):
    objects = {
        "functools.partial": functools.partial(torch.optim.Adam, lr=0.1),
        "torch.optim.adam.Adam": torch.optim.Adam,
        "torch.nn.modules.linear.Linear": nn.Linear(1, 1),
        "Mode": Mode.MIN,
        "Options": Options(a=torch.ones(1)),
        "History": History([1, 2]),
        "dict keyed by torch.nn.modules.linear.Linear": {nn.Linear: {"best": 1}},
        "dtype object": np.array([{}], dtype=object),
        "dtype datetime64": np.array(["2020-01-02"], "M8[D]"),
        "torch.float4_e2m1fn_x2": torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "meta": torch.empty(2, device="meta"),
        "expanded": torch.zeros(1).expand(2**20, 2**20),
    }
    path = save({**objects, "w": torch.arange(3.0)})
    loaded = load_checkpoint(path)
    assert loaded["w"].tolist() == [0, 1, 2]
    assert {name: repr(loaded[name]) for name in objects if name not in repr(loaded[name])} == {}
    assert main(["checkpoint", "show", str(path)]) == 0
    assert "<functools.partial, not loaded>" in capsys.readouterr().out


def test_a_file_that_is_one_pickled_model_is_refused_by_name(save):
    with pytest.raises(CheckpointFormatError, match=r"linear\.Linear.*weights_only=False"):
        load_checkpoint(save(nn.Linear(1, 1)))


def test_nothing_that_a_file_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"]cplanted\nThing\n)R" + pickle.APPEND + pickle.STOP)
    assert "planted.Thing" in repr(load_checkpoint(tmp_path / "a.pt"))
    assert "planted" not in sys.modules


def test_one_odd_dtype_does_not_spoil_a_safetensors_file(tmp_path):
    packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"odd": packed, "w": torch.ones(2)}, tmp_path / "a")
    assert load_checkpoint(tmp_path / "a", into={"w": np.zeros(2, "f4")})["w"].tolist() == [1, 1]
    with pytest.raises(CheckpointMismatchError, match=r"odd .*dtype 'F4'"):
        load_checkpoint(tmp_path / "a", into={"odd": None})


@pytest.mark.parametrize("layout", [29, True, Mode.MIN])
def test_a_file_saved_on_ascend_loads(save, layout, monkeypatch):
    """torch_npu needs its toolkit, so this pickles a tensor with the call that its source uses."""
    name = "torch_npu.utils.storage"
    for module in ("torch_npu", "torch_npu.utils", name):
        monkeypatch.setitem(sys.modules, module, types.ModuleType(module))

    def rebuild():
        pass

    rebuild.__module__, rebuild.__qualname__ = name, "_rebuild_npu_tensor"
    sys.modules[name]._rebuild_npu_tensor = rebuild
    tensor = torch.arange(12.0).reshape(3, 4)[1:].T

    class OnAscend:
        def __reduce__(self):
            return rebuild, (*tensor.__reduce_ex__(2)[1], layout)

    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "npu:1")
    assert load_checkpoint(save({"w": OnAscend()}))["w"].tolist() == tensor.tolist()


def graph(seed):
    torch.manual_seed(seed)
    model, dense = nn.Linear(2, 2), torch.rand(4, 4).round()
    for name in ("to_sparse_coo", "to_sparse_csr", "to_sparse_csc"):
        model.register_buffer(name, getattr(dense, name)())
    model.register_buffer("blocks", dense.to_sparse_bsr(2))
    return model


def test_sparse_tensors_load_as_torch_loads_them(save):
    path, model = save(graph(0).state_dict()), graph(1)
    load_checkpoint(path, into=model)
    torch.testing.assert_close(
        model.state_dict(), torch.load(path, weights_only=False), rtol=0, atol=0
    )


@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_quantised_model_loads(save, config):
    def make(seed):
        torch.manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            rules = {nn.Linear: getattr(torch.ao.quantization, config)}
            return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)), rules)

    model, batch = make(1), torch.rand(5, 4)
    load_checkpoint(save(make(0).state_dict()), into=model)
    assert torch.equal(model(batch), make(0)(batch))


def test_sparse_tensors_export_to_a_torch_file_and_not_to_safetensors(save, tmp_path, capsys):
    path = save(graph(0).state_dict())
    assert main(["checkpoint", "export", str(path), str(tmp_path / "b.pt")]) == 0
    torch.testing.assert_close(torch.load(tmp_path / "b.pt"), graph(0).state_dict())
    assert main(["checkpoint", "export", str(path), str(tmp_path / "b.safetensors")]) == 1
    assert "cannot hold to_sparse_coo" in capsys.readouterr().err
