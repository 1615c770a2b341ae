"""What one GPU can show of torch's layouts, and all of them where there are two."""

import copy
import json
import os

import pytest

import polyaccel as pa
from tests.processes import ROOT, launch
from tests.training.layouts.test_offload import run_checks

pytestmark = pytest.mark.gpu

SCRIPTS = ROOT / "tests" / "training" / "layouts"
PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
ENV = {"PYTHONPATH": PATH, "POLYACCEL_DEVICE": "cuda", "NVIDIA_TF32_OVERRIDE": 0}


def failures(folder, ranks):
    lines = [line for rank in range(ranks) for line in (folder / f"{rank}.jsonl").open()]
    assert lines
    return {name: failure for name, failure, _ in map(json.loads, lines) if failure}


def test_each_engine_runs_on_nccl_with_one_rank(tmp_path):
    launch("torchrun", 1, SCRIPTS / "checks.py", tmp_path, "one_rank", "scalars", env=ENV)
    assert failures(tmp_path, 1) == {}


def test_offloading_gives_the_plain_models_results():
    run_checks("cuda")


def test_offloaded_copies_wait_for_a_device_that_is_far_behind(monkeypatch):
    """Each weight is several pinned buffers, and the device has work queued when it is sent."""
    import torch

    pa.set_backend("torch", "cuda")
    monkeypatch.setenv("POLYACCEL_PARALLEL", "offload")
    plain = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(16)))
    model, rows = pa.parallelize(copy.deepcopy(plain)), torch.randn(8192, 4096, device="cuda")
    for each in (plain.cuda(), model):
        each(rows).square().mean().backward()
    for got, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        assert got.grad.is_cpu
        torch.testing.assert_close(got.grad, wanted.grad.cpu())


def test_the_layouts_on_two_gpus(tmp_path):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    names = ("scalars", "a_rank", "only_rank", "ranks_may", "layers_may", "dropout")
    launch("polyaccel", 2, SCRIPTS / "checks.py", tmp_path, *names, env=ENV)
    assert failures(tmp_path, 2) == {}
    launch("polyaccel", 2, SCRIPTS / "checks.py", tmp_path, "offload", env=ENV)
    assert failures(tmp_path, 2) == {}
