"""Real processes. The scripts in ranks/ run many cases in each launch."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import polyaccel
from polyaccel import PerRank, load_checkpoint
from polyaccel.errors import CheckpointMismatchError
from tests.processes import launch

SCRIPTS = Path(__file__).parent / "ranks"


class Launch:
    def __init__(self, script, size, folder):
        launch("polyaccel", size, SCRIPTS / script, folder)
        self.folder = folder
        files = [folder / f"{rank}-of-{size}.json" for rank in range(size)]
        self._ranks = [json.loads(file.read_text()) for file in files]

    def __getitem__(self, case):
        return [results[case] for results in self._ranks]

    def assert_all_raised(self, case, pattern):
        assert all(re.search(pattern, str(result), re.S) for result in self[case]), self[case]


@pytest.fixture(scope="module")
def protocol(tmp_path_factory):
    return Launch("protocol.py", 2, tmp_path_factory.mktemp("protocol"))


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    return Launch("fsdp.py", 2, tmp_path_factory.mktemp("fsdp"))


@pytest.mark.parametrize("case", ["small", "large", "background", "apart", "stale", "fallback"])
def test_each_rank_gets_rank_zeros_values_and_its_own(protocol, case):
    assert protocol[case] == [[10, [10], "rank 0"], [10, [11], "rank 1"]]


@pytest.mark.parametrize(("case", "files"), [("small", 1), ("background", 2), ("apart", 1)])
def test_a_rank_writes_only_if_it_has_much_and_sees_the_folder(protocol, case, files):
    written = [file for file in (protocol.folder / case).rglob("*") if file.is_file()]
    assert len(written) == files + 1


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        *(
            (f"full_disk_{rank}_{blocking}", "^CheckpointError: .*No space left")
            for rank in (0, 1)
            for blocking in (True, False)
        ),
        ("unstorable", "^InvalidTypeError: .*Cannot save x"),
        ("other_steps", "disagree on the .step"),
        ("other_keys", "disagree on the PerRank.*key0.*key1"),
        ("only_rank_0_saves", "^DistributedError: .*save_checkpoint.*alone=True"),
        ("mean_alone", r"save_checkpoint\(alone=True\).*such as a Mean"),
        ("only_rank_1_sees_it", "Rank 1 sees a checkpoint at .* rank 0 sees none"),
        ("misfit", r"^CheckpointMismatchError: .*shape \(3,\)"),
    ],
)
def test_a_failure_on_one_rank_raises_on_all(protocol, case, pattern):
    protocol.assert_all_raised(case, pattern)


def test_one_rank_saves_and_loads_alone(protocol):
    assert protocol["alone"] == [
        [None, [10, [10], "rank 0"]],
        [[20, [21], "rank 1"], [10, [11], "rank 1"]],
    ]


def test_only_rank_zero_is_sent_what_only_it_needs(protocol):
    assert protocol["unpickled"] == [[2, 2], [0, 0]]


def test_each_rank_resumes_with_its_own_values_though_they_are_not_in_per_rank(protocol):
    assert protocol["differing"] == [[True, True]] * 2
    polyaccel.set_backend("numpy")
    path = protocol.folder / "differing"
    assert load_checkpoint(path)["total"] == 5
    with pytest.raises(CheckpointMismatchError, match=r"total \(each of 2 ranks saved its own"):
        polyaccel.resume(path, {"total": 0}, mapping={"box": None})
    polyaccel.resume(path, state := {"total": 0}, mapping={"box": None}, allow_missing="*")
    assert state["total"] == 5


def test_per_rank_values_at_another_world_size(protocol, caplog):
    polyaccel.set_backend("numpy")
    path = protocol.folder / "small"
    assert [own["name"] for own in load_checkpoint(path)["own"]] == ["rank 0", "rank 1"]
    template = {"shared": None, "own": PerRank("kept")}
    with pytest.raises(CheckpointMismatchError, match="PerRank, saved by 2"):
        load_checkpoint(path, into=template)
    assert load_checkpoint(path, into=template, strict=False)["own"] == PerRank("kept")
    assert "with 2 rank(s)" in caplog.text


def assert_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)


def test_fsdp_resumes_on_two_ranks_and_each_wrote_its_own_shards(fsdp):
    assert fsdp["resumed"] == [after for _, after in fsdp["saved"]]
    weight = np.array(fsdp["saved"][0][0][0], "f4")
    for rank, rows in enumerate((slice(0, 3), slice(3, 5))):
        (file,) = (fsdp.folder / "saved").glob(f"*-{rank}-0.safetensors")
        shard = load_file(file)[f"model.0.weight@[{rows.start},0]"]
        np.testing.assert_array_equal(shard, weight[rows])
    assert fsdp["grids"] == [[True] * 4] * 2


def test_fsdp_resumes_on_one_rank(fsdp):
    import torch
    from torch import nn

    polyaccel.set_backend("torch", "cpu")
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    optimizer = torch.optim.Adam(model.parameters())
    load_checkpoint(fsdp.folder / "saved", into={"model": model, "optimizer": optimizer})
    before, after = fsdp["saved"][0]
    assert [param.tolist() for param in model.parameters()] == before
    model(torch.eye(3)).square().mean().backward()
    optimizer.step()
    assert_close([param.tolist() for param in model.parameters()], after)


def test_fsdp_resumes_on_three_ranks(fsdp):
    three = Launch("fsdp.py", 3, fsdp.folder)
    for parameters in three["resumed"]:
        assert_close(parameters, fsdp["saved"][0][1])
    assert three["grids"] == [[True] * 4] * 3


def test_what_cannot_be_sharded_gets_a_clear_error(fsdp):
    fsdp.assert_all_raised("apart", "Rank 1 cannot see.*shared file system")
    assert not [file for file in (fsdp.folder / "apart").rglob("*") if file.is_file()]
    fsdp.assert_all_raised("partial_sum", "Cannot save sum: it is a partial sum")


def test_ddp_leaves_no_trace(fsdp):
    assert fsdp["wrapped"] == [["weight", "bias"]] * 2


def test_sharded_jax_arrays_load_with_any_sharding_and_without_jax(tmp_path):
    launch = Launch("jax_arrays.py", 2, tmp_path)
    assert (launch["grids"], launch["counter"]) == ([[True] * 8] * 2, [2, 2])
    grid = np.arange(32).reshape(4, 8)
    np.testing.assert_array_equal(load_checkpoint(tmp_path / "grids"), [grid] * 4)


@pytest.mark.integration
def test_a_resume_goes_on_exactly_and_leaves_each_rank_its_own_noise(tmp_path):
    first, second = Launch("noise.py", 2, tmp_path)["draws"]
    assert len(first) == 8, first
    for name, (unbroken, *resumed) in first.items():
        assert resumed == [unbroken] * 2, name
        assert unbroken not in second[name], name
        # A release's ranks drew alike unless seeded apart, so there the second's stream is new.
        if name.startswith("two") and "released=True, per_rank=False" not in name:
            assert len(set(second[name])) == 1, name
