"""The command on real files: it harms none, and what it writes computes what the original did."""

import io
import json
import os
import subprocess
import sys

import pytest

from polyaccel.cli import main
from polyaccel.migrate import files
from tests.processes import run

BEFORE = """import torch

def f(x):  # déjà
    if torch.cuda.is_available():
        x = x.cuda()
        torch.cuda.synchronize()
    return torch.relu(x).cuda()
"""
AFTER = """import torch
import polyaccel as pa

def f(x):  # déjà
    x = x.to(pa.get_device())
    pa.synchronize()
    return torch.relu(x).to(pa.get_device())
"""
SPELLINGS = {
    "PLAIN.PY": str.encode,
    "windows.py": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.py": lambda text: text.replace("\n", "\r").encode(),
    "mixed.py": lambda text: (text + "# end\r\n").encode(),
    "latin.py": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "tabs.py": lambda text: text.replace("    ", "\t").encode(),
    'un"ended é.py': lambda text: text.rstrip().encode(),
    "paged.py": lambda text: f"\f\n'\u2028'\n{text}".encode(),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def report(capfdbinary, *words, code=0):
    assert main(["migrate", "--json", *map(str, words)]) == code
    return json.loads(capfdbinary.readouterr().out)


def notebook(*cells):
    made = [{"cell_type": "markdown", "source": ["x.cuda()"]}]
    for code in cells:
        made.append({"cell_type": "code", "outputs": ["\u00e9"], "source": code.splitlines(True)})
    return json.dumps({"cells": made, "metadata": {"n": 1e-7}, "nbformat": 4}, indent=1).encode()


@pytest.mark.parametrize("how", ["git apply", "--write"])
def test_only_the_rewritten_bytes_change(folder, capfdbinary, how):
    expected = {name: spell(AFTER) for name, spell in SPELLINGS.items()}
    originals = {name: spell(BEFORE) for name, spell in SPELLINGS.items()}
    originals["n.ipynb"] = notebook("!ls\nimport os", "%%bash\nls", "%%time\nx.cuda()")
    expected["n.ipynb"] = notebook(
        "!ls\nimport os\nimport polyaccel as pa", "%%bash\nls", "%%time\nx.to(pa.get_device())"
    )
    for name, data in originals.items():
        (folder / name).write_bytes(data)
        (folder / name).chmod(0o750)

    assert main(["migrate", "."]) == 0
    output = capfdbinary.readouterr().out
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == originals
    if how == "git apply":
        subprocess.run(["git", "apply"], input=output, check=True)
    else:
        assert report(capfdbinary, ".", "--write")["changed"] == len(originals)
        assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o750}
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == expected
    assert report(capfdbinary, ".", "--check")["findings"] == []


def test_findings_have_the_lines_of_the_file_as_it_is_left(folder, capfdbinary):
    (folder / "a.py").write_text("x.cuda()\nimport cupy\n")
    (folder / "n.ipynb").write_bytes(notebook("a = 1", "def (", "a\n%time x.cuda()\nimport apex"))

    def left(*words, code):
        found = report(capfdbinary, ".", *words, code=code)["findings"]
        return [(f["file"], f["cell"], f["line"], f["code"]) for f in found if f["code"] != "move"]

    cells = [("n.ipynb", 3, 1, "unreadable"), ("n.ipynb", 4, 2, "device-name")]
    assert set(left("--check", code=1)) == {
        ("a.py", None, 2, "cupy"),
        *cells,
        ("n.ipynb", 4, 3, "apex"),
    }
    assert ("a.py", None, 3, "cupy") in left("--write", code=0)


@pytest.mark.parametrize("is_repository", [False, True])
def test_what_is_not_the_project_s_own_code_is_left_alone(folder, capfdbinary, is_repository):
    names = ["outside.py", "p/build/a.py", "p/env/a.py", "p/sub/made.py", "p/vendor/a.py", "p/a.py"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("open('ran', 'w').cuda()\n")
    (folder / "p/.gitignore").write_text("build/\n")
    (folder / "p/sub/.gitignore").write_text("made.py\n")
    (folder / "p/env/pyvenv.cfg").touch()
    (folder / "p/link.py").symlink_to(folder / "outside.py")
    (folder / "p/up").symlink_to(folder)
    os.mkfifo(folder / "p/pipe.py")
    if is_repository:
        run(["git", "init", "p"], cwd=folder)
    report(capfdbinary, "p", "--write", "--exclude", "vendor")
    assert [name for name in names if "cuda" not in (folder / name).read_text()] == ["p/a.py"]
    assert not list(folder.glob("**/ran"))


def test_bad_files_are_reported_and_the_others_go_on(folder, capfdbinary):
    bad = {
        "a.py": b"x.cuda()\ndef (:\n",
        "b.py": b"x.cuda() # \xff\n",
        "c.py": b"x.cuda()\0",
        "d.py": b"x" + b".cuda()" * 3000,
        "e.ipynb": b"[]",
        "f.ipynb": b"{",
    }
    for name, data in {**bad, "good.py": b"x.cuda()\n", "k.cu": b""}.items():
        (folder / name).write_bytes(data)
    found = report(capfdbinary, ".", "--write")["findings"]
    assert [each["code"] for each in found] == [*["unreadable"] * 6, "move", "extension"]
    assert found[0]["line"] == 2
    assert {name: (folder / name).read_bytes() for name in bad} == bad


def test_a_failed_write_leaves_the_file_whole(folder, capfdbinary, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (folder / "a.py").write_text("x.cuda()\n")
    monkeypatch.setattr(files.os, "fsync", full)
    [finding] = report(capfdbinary, ".", "--write", code=1)["findings"]
    assert "No space left" in finding["advice"]
    assert [path.read_text() for path in folder.iterdir()] == ["x.cuda()\n"]


def test_mistakes_are_named(capfd, monkeypatch):
    assert main(["migrate", "nowhere"]) == 1
    assert "no file or folder 'nowhere'" in capfd.readouterr().err
    monkeypatch.setitem(sys.modules, "libcst", None)
    assert main(["migrate", "."]) == 1
    assert "polyaccel[migrate]" in capfd.readouterr().err


def test_a_large_tree_is_shared_among_workers(folder):
    for number in range(4):
        (folder / f"{number}.py").write_text(f"{'# padding' * 10_000}\nx.cuda({number})\n")
    run(["polyaccel", "migrate", "--write", folder])
    for number in range(4):
        assert (folder / f"{number}.py").read_text().endswith(f"x.to(pa.get_device({number}))\n")


PROGRAM = """
import json, os, numpy, torch, torch.distributed as dist
from torch.cuda.amp import GradScaler, autocast

cuda = torch.cuda.is_available()
device = torch.device("cuda:0" if cuda else "cpu")
Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", store=dist.HashStore(),
                        rank=0, world_size=1)
torch.manual_seed(0)
numpy.random.seed(1)
torch.cuda.manual_seed_all(2)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
model[1].weight = model[0].weight
bias = torch.nn.Parameter(torch.ones(4))  # It stays on the CPU, and its gradient must come back.
if torch.cuda.is_available():
    torch.cuda.set_device(0)
    model.cuda()
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[0])
optimizer = torch.optim.SGD([*model.parameters(), bias], lr=0.1)
scaler, losses = GradScaler(init_scale=4.0), []
for _ in range(3):
    x, y = Tensor(numpy.random.rand(8, 4)), torch.randn(8, 4).to(device)
    with autocast():
        out = model(x)
    loss = (out.float() + (bias.cuda() if cuda else bias) - y).pow(2).mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(json.dumps([out.device.type, str(out.dtype), losses]))
"""


@pytest.mark.integration
def test_a_migrated_program_trains_as_the_original_did(folder, capfdbinary):
    (script := folder / "train.py").write_text(PROGRAM)

    def train(device):
        variables = {"POLYACCEL_DEVICE": device, "CUDA_VISIBLE_DEVICES": ""}
        done = run([sys.executable, script], variables | {"GLOO_SOCKET_IFNAME": "lo"})
        return json.loads(done.stdout)

    original = train("cpu")
    assert report(capfdbinary, ".", "--write")["counts"]["needs-person"] == 0
    assert train("cpu") == original
    assert train("simnpu") == ["simnpu", "torch.float16", pytest.approx(original[2], rel=2e-3)]


def test_a_name_that_the_terminal_lacks_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "漢.py").write_text(BEFORE, "utf-8")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["migrate", "--write", str(tmp_path)]) == 0
    assert rb"\u6f22.py:" in terminal.buffer.getvalue()


def test_a_name_that_the_system_refuses_gets_one_line(capsys):
    assert main(["migrate", "x" * 300]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "too long" in line
