"""What one GPU can show of torch's layouts, and all of them where there are two."""

import json
import os

import pytest

from tests.processes import ROOT, launch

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


def test_the_layouts_on_two_gpus(tmp_path):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    names = ("scalars", "a_rank", "only_rank", "ranks_may", "layers_may", "dropout")
    launch("polyaccel", 2, SCRIPTS / "checks.py", tmp_path, *names, env=ENV)
    assert failures(tmp_path, 2) == {}
