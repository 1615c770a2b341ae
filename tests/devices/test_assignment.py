"""Which device each rank takes, and what happens when there are too few."""

import json
import os
import sys

import pytest

import polyaccel
from polyaccel import errors
from polyaccel.compat import vega
from polyaccel.devices import selection
from polyaccel.job import sharing
from polyaccel.job.state import JOB
from polyaccel.plugin import register_device
from polyaccel.registry import table
from tests.devices.test_selection import Card, as_rank
from tests.distributed.jobs import SCRIPTS
from tests.processes import BIN, launch, run

CROWDED = SCRIPTS / "crowded.py"


@pytest.fixture
def select(monkeypatch):
    monkeypatch.setattr(table, "_sections", {})
    monkeypatch.setattr(selection, "_prepared", set())
    monkeypatch.setattr(JOB, "rank_pid", None)
    sharing.warn_once.cache_clear()

    def on(variables, device="cuda", **row):
        register_device(Card(kind="cuda", visible_devices="CARDS", **row), replaces=True)
        with monkeypatch.context() as patch:
            for name, value in {**variables, "POLYACCEL_JOINED": ""}.items():
                patch.setenv(name, str(value))
            backend = polyaccel.set_backend("numpy", device)
        return f"{backend.kind}:{backend.index}"

    return on


@pytest.mark.parametrize(("present", "expected"), [(4, [2, 0, 1, 3]), (8, [4, 2, 3, 5])])
def test_a_container_renumbers_a_rank_tables_devices(select, tmp_path, present, expected):
    devices = [{"rank_id": rank, "device_id": number} for rank, number in enumerate((4, 2, 3, 5))]
    path = tmp_path / "hccl.json"
    path.write_text(json.dumps({"server_list": [{"server_id": "a", "device": devices}]}))
    ranks = [{"RANK_TABLE_FILE": path, "RANK_SIZE": 4, "RANK_ID": rank} for rank in range(4)]
    assert [select(rank, present=present) for rank in ranks] == [f"cuda:{n}" for n in expected]


@pytest.mark.parametrize("binding", ["SLURM_GPUS_PER_TASK=2", "SLURM_TRES_PER_TASK=gres/gpu:2"])
def test_a_task_takes_one_of_the_gpus_that_slurm_bound_to_it(select, binding):
    task = {"SLURM_PROCID": 2, "SLURM_LOCALID": 2, "SLURM_STEP_NUM_TASKS": 4, "CARDS": "0,1"}
    assert select(task | dict([binding.split("=")]), present=2) == "cuda:0"
    with pytest.raises(errors.DeviceUnavailableError, match="Local rank 2 has no device"):
        select(task, present=2)


def test_with_too_few_devices_every_rank_moves_on_shares_or_is_refused(select, caplog):
    ranks = [as_rank(rank, 3) for rank in range(3)]
    assert [select(rank, "auto", present=2) for rank in ranks] == ["cpu:0"] * 3
    [said] = caplog.messages
    assert "3 ranks, but this process sees 2 cuda devices" in said and "run on cpu" in said
    shared = [select(rank, present=2, shareable=True) for rank in ranks]
    assert shared == ["cuda:0", "cuda:1", "cuda:0"]
    for rank in ranks:
        with pytest.raises(errors.DeviceUnavailableError, match="POLYACCEL_DEVICE=cpu"):
            select(rank, present=2)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("words", "prelude", "places", "said"),
    [
        ("torch 1 nccl auto", "", "0=cuda:0 1=cuda:0", "share one cuda device, so the ranks'"),
        ("jax 1 nccl auto", "", "0=cpu:0 1=cpu:0", "same accelerator, which jax cannot share"),
        ("jax 1 nccl cuda", "", None, "jax cannot put two ranks on one cuda device"),
        ("tensorflow 2 own card:0", "", "0=card:0 1=card:0", "ranks 0, 1 have selected the same"),
        ("numpy 1 shared card", "", "0=card:0 1=card:0", "Ranks 0 and 1 share one card device"),
        ("numpy 1 own card", "", None, "Ranks 0 and 1 have the same card device"),
        ("numpy 2 own card:1", "", None, "Ranks 0 and 1 have the same card device"),
        ("numpy 1 own auto", "os.environ['CARDS'] = '3'", "0=cpu:0 1=cpu:0", "run on cpu"),
        ("numpy 1 own auto", "os.environ['CARDS'] = os.environ['RANK']", "0=card:0 1=card:0", ""),
    ],
)
def test_two_ranks_never_have_one_device_unnoticed(tmp_path, words, prelude, places, said):
    script = tmp_path / "job.py"
    script.write_text(f"import os, runpy\n{prelude}\nrunpy.run_path({str(CROWDED)!r})")
    done = launch("polyaccel", 2, script, *words.split(), check=places is not None)
    if places is None:
        assert (
            done.returncode == 1 and said in done.stderr and "POLYACCEL_DEVICE=cpu" in done.stderr
        )
    else:
        assert f"[0] {places}\n" in done.stdout
        assert done.stderr.count(said) == 1 if said else done.stderr == ""


@pytest.mark.integration
def test_the_roll_call_gives_the_local_ranks_that_a_launcher_does_not():
    hide = ["env", "-u", "MPI_LOCALRANKID", "-u", "MPI_LOCALNRANKS"]
    done = run(
        [BIN / "mpiexec", "-n", 3, *hide, sys.executable, CROWDED, "numpy", 4, "own", "card"]
    )
    assert done.stdout == "0=card:0 1=card:1 2=card:2\n"


def test_torch_xla_does_not_let_each_rank_open_every_chip(monkeypatch):
    from polyaccel_torch import xla

    monkeypatch.setattr(xla, "_ON_CPU", False)
    monkeypatch.setitem(sys.modules, "torch_xla", None)  # The real one would look for a TPU.
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert "would open all" in xla.XLA.why_unavailable()
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "2")
    assert "would open all" not in xla.XLA.why_unavailable()


@pytest.mark.parametrize("device", ["gpu", None])
def test_a_vega_worker_takes_the_device_that_it_was_given(select, monkeypatch, device):
    monkeypatch.setattr(os, "environ", {**os.environ, "DEVICE_ID": "3"})
    monkeypatch.setattr(vega, "_exported", {})
    register_device(card := Card(kind="card", aliases=("gpu",)))
    vega.set_backend("numpy", device)
    assert [event for event in card.events if event[0] == "bind"] == [("bind", 3)]
    assert (vega.is_cpu_device(), vega.is_gpu_device(), vega.is_npu_device()) == (0, 0, 1)
    vega.set_backend("numpy", "CPU")
    assert vega.get_devices() == "cpu:0"


def test_the_first_use_keeps_a_device_that_the_script_made_current(select, monkeypatch):
    monkeypatch.setenv("POLYACCEL_BACKEND", "numpy")
    monkeypatch.setattr(selection, "_current", None)
    monkeypatch.setattr(Card, "current_index", lambda row: 2)
    register_device(Card(kind="card"))
    assert polyaccel.get_device() == "card number 2"
