import os
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT, launch, python, run

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = launch(
        "polyaccel",
        2,
        HERE / "on_torch_ranks.py",
        folder,
        check=False,
        env={"PYTHONPATH": str(ROOT)},
    )
    return {path.name for path in folder.iterdir()}, result.stderr


@pytest.mark.parametrize(
    "check",
    [
        "accumulation",
        "overflow",
        "fsdp2",
        "dtensor",
        "own_clip",
        "accumulate_in_layouts",
        "sharded_gan",
        "several_meshes",
    ],
)
def test_two_torch_ranks_match_one_process(passed, check):
    names, log = passed
    assert {f"{check}.0", f"{check}.1"} <= names, log


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_an_overflow_on_one_rank_is_skipped_by_all_in_a_compiled_step(name):
    result = launch("polyaccel", 2, HERE / "on_compiled_ranks.py", env={"POLYACCEL_BACKEND": name})
    assert result.stdout.count("agreed") == 2


def test_a_device_without_float64():
    assert (
        "right" in run([sys.executable, "-m", "tests.tensors.gradients.on_simnpu"], cwd=ROOT).stdout
    )


FIRST_CALL = """
import torch, polyaccel as pa

def step(grads, x):
    with pa.autocast("bf16"):
        y = x @ x
    return pa.clip_grad(grads, 1.0), y

step = torch.compile(step, fullgraph=True, backend={backend!r})
for size in (1.0, 1e25):
    (grads, norm), y = step(dict(w=torch.full((2**22,), size * 0.7)), torch.ones(2, 2))
    assert abs(norm.item() / (size * 0.7 * 2**11) - 1) < 1e-5, norm
    assert abs(grads["w"][0].item() * 2**11 - 1) < 1e-5 and y.dtype == torch.bfloat16
    torch.compiler.set_stance("fail_on_recompile")
print("compiled")
"""


def test_torch_compile_as_the_first_call_of_a_process():
    assert "compiled" in python(FIRST_CALL.format(backend="aot_eager")).stdout


@pytest.mark.integration
@pytest.mark.parametrize("way", ["interpret", "compile"])
def test_the_triton_kernels(way, tmp_path):
    # Triton is kept out of the venv: torch would import it, and it can crash beside TensorFlow.
    env = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / ".venv-triton"), os.getenv("PYTHONPATH", "")]),
        "TRITON_INTERPRET": str(int(way == "interpret")),
        "TRITON_HOME": str(tmp_path),
    }
    command = [sys.executable, "-m", "tests.tensors.gradients.on_triton", way]
    assert "right" in run(command, cwd=ROOT, env=env).stdout
