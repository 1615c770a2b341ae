"""What is peculiar to torch_xla. `make test-xla` runs these, in a venv that has it."""

import re
import sys

import torch

import polyaccel as pa
from tests.processes import ROOT, run


def test_auto_does_not_take_the_cpu_runtime():
    assert pa.set_backend("torch").kind != "xla"


def test_training_steps_reuse_one_compiled_graph():
    pa.set_backend("torch", "xla")
    from torch_xla.debug import metrics

    model = pa.to_device(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    counts = []
    for _ in range(6):
        model(pa.to_device(torch.ones(2, 4))).sum().backward()
        pa.clip_grad(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        counts.append(metrics.counter_value("UncachedCompile"))
    assert counts[2] == counts[-1]
    assert metrics.counter_value("CachedCompile") >= 3


def test_waiting_for_the_device_does_not_change_its_random_numbers():
    pa.set_backend("torch", "xla")
    runs = []
    for between in (lambda: None, pa.synchronize, pa.get_rng_state):
        pa.set_seed(3)
        first = torch.rand(4, device=pa.get_device())
        between()
        runs.append((first.tolist(), torch.rand(4, device=pa.get_device()).tolist()))
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1]


def test_the_example_trains_and_resumes(tmp_path):
    command = [sys.executable, ROOT / "examples/train_torch.py", tmp_path]
    first, second = (run(command, {"POLYACCEL_DEVICE": "xla"}).stdout for _ in range(2))
    accuracy = re.search(r"test accuracy: (\S+)", first)
    assert float(accuracy[1]) > 0.95
    assert "resumed" in second
    assert accuracy[0] in second
