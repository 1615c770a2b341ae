"""Each idiom as a text before and a text after, and each thing that must stay as it is."""

import re
import textwrap
from pathlib import Path

import pytest

from polyaccel.migrate.findings import CODES, Status
from polyaccel.migrate.gaps import Gaps
from polyaccel.migrate.migration import Migration
from polyaccel.migrate.source import apply
from tests.processes import ROOT

HEAD = "import torch, vega\nimport polyaccel as pa\nused = torch, vega\n"
SHORT = {"DEV": "pa.get_device()", "KIND": "pa.get_device().type"}
SHORT["ACCEL"] = 'pa.get_device().type != "cpu"'


def migrate(code, others=None, gaps=None):
    """The new text, and the code of what is left on each line. A second run must change nothing."""

    def once(text):
        migration = Migration(Path(), gaps=gaps)
        for name, each in {"own.py": text, **(others or {})}.items():
            migration.project.read(Path(name), each)
        return migration.plan(Path("own.py"), text)

    edits, findings = once(code)
    more, again = once(new := apply(code, edits))
    assert more == []
    left = [(n.line, n.code) for n in findings if n.status is not Status.REWRITTEN]
    assert {code for _, code in left} == {note.code for note in again}
    return new, left


def expand(text):
    return re.sub(r"\b(DEV|KIND|ACCEL)\b", lambda found: SHORT[found[0]], text)


REWRITES = """
x.cuda()  ->  x.to(DEV)
(a + b).npu().float()  ->  (a + b).to(DEV).float()
x.mlu(non_blocking=True)  ->  x.to(DEV, non_blocking=True)
x.cuda(None, True)  ->  x.to(DEV, non_blocking=True)
x.cuda(device=args.gpu)  ->  x.to(pa.get_device(args.gpu))
x.cuda(1).cpu().cuda()  ->  x.to(pa.get_device(1)).cpu().to(DEV)
f("é", x.cuda(), "x.cuda()")  # x.cuda()  ->  f("é", x.to(DEV), "x.cuda()")  # x.cuda()
torch.from_numpy(a).cuda()  ->  pa.to_device(torch.from_numpy(a))
torch.from_numpy(a).to("cuda")  ->  pa.to_device(torch.from_numpy(a))
torch.from_numpy(a.astype("float64")).cuda()  ->  torch.from_numpy(a.astype("float64")).to(DEV)
x.to("cuda", torch.half)  ->  x.to(DEV, torch.half)
x.to("cuda:1")  ->  x.to(pa.get_device(1))
x.cuda(torch.cuda.current_device())  ->  x.to(DEV)
x.to(0)  ->  x.to(pa.get_device(0))
x.to(local_rank)  ->  x.to(pa.get_device(local_rank))
x.to(f"cuda:{i}")  ->  x.to(pa.get_device(int(i)))
x.to("cuda:" + str(i))  ->  x.to(pa.get_device(int(i)))
x.to("npu:%d" % i)  ->  x.to(pa.get_device(int(i)))
x.to(torch.device("cuda"))  ->  x.to(DEV)
x.to(torch.cuda.current_device())  ->  x.to(DEV)
x.to(vega.get_devices())  ->  x.to(DEV)
x.new_zeros(3, device="cuda")  ->  x.new_zeros(3, device=DEV)
torch.ones(1, device=0)  ->  torch.ones(1, device=pa.get_device(0))
torch.Generator("cuda")  ->  torch.Generator(DEV)
torch.load(f, "cuda")  ->  torch.load(f, DEV)
torch.load(f, map_location=lambda s, _: s.cuda(1))  ->  torch.load(f, map_location=pa.get_device(1))
device = "cuda"  ->  device = KIND
device = "cuda:2"  ->  device = str(pa.get_device(2))
d = torch.device("cuda")  ->  d = torch.device(KIND)
d = torch.device("cuda", i)  ->  d = pa.get_device(i)
d = torch.device("cuda:{}".format(i))  ->  d = pa.get_device(int(i))
def f(a, device="cuda"): pass  ->  def f(a, device=KIND): pass
p.add_argument("-d", "--device", default="cuda")  ->  p.add_argument("-d", "--device", default=KIND)
where = "cuda" if torch.cuda.is_available() else "cpu"  ->  where = KIND
w = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"  ->  w = KIND
d = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  ->  d = pa.get_device(0)
d = torch.device("cuda" if flag else "cpu")  ->  d = torch.device(KIND if flag else "cpu")
y = x.cuda() if torch.cuda.is_available() else x  ->  y = x.to(DEV)
use = not no and torch.cuda.is_available()  ->  use = not no and ACCEL
n = 1 + torch.cuda.is_available()  ->  n = 1 + (ACCEL)
assert torch.cuda.is_available(), "no"  ->  assert ACCEL, "no"
f(pin_memory=torch.cuda.is_available())  ->  f(pin_memory=pa.supports("pinned_memory"))
if x.is_cuda: y = y.cuda()  ->  if x.device.type not in ("cpu", "meta"): y = y.to(DEV)
if device == "cuda": y.cuda()  ->  if device == ACCEL: y.to(DEV)
torch.cuda.FloatTensor(2, n)  ->  torch.empty(2, n, dtype=torch.float32, device=DEV)
torch.cuda.LongTensor(n)  ->  torch.LongTensor(n).to(DEV)
x.type("torch.cuda.IntTensor")  ->  x.to(DEV, torch.int32)
torch.cuda.amp.autocast()  ->  torch.autocast(KIND, dtype=torch.float16, enabled=ACCEL)
torch.cuda.amp.autocast(False)  ->  torch.autocast(KIND, enabled=False)
torch.autocast("cuda", t, a or b)  ->  torch.autocast(KIND, dtype=t, enabled=(a or b) and ACCEL)
torch.cuda.amp.GradScaler(8.0)  ->  pa.get_backend().row.grad_scaler(init_scale=8.0)
torch.amp.GradScaler("cuda", enabled=on)  ->  pa.get_backend().row.grad_scaler(enabled=on)
torch.cuda.manual_seed_all(1)  ->  pa.get_backend().row.seed(1)
torch.cuda.synchronize(1)  ->  pa.synchronize(1)
torch.cuda.mem_get_info(1)[0]  ->  (pa.memory_stats(1).free, pa.memory_stats(1).total)[0]
torch.npu.empty_cache()  ->  pa.empty_cache()
f"{torch.cuda.max_memory_allocated() / 2:.1f}"  ->  f"{(pa.memory_stats().peak or 0) / 2:.1f}"
f"{torch.cuda.is_available()}"  ->  f"{(pa.get_device().type != 'cpu')}"
torch.cuda.get_device_properties(0).total_memory  ->  pa.device_info(0).total_memory
torch.cuda.set_device(i)  ->  pa.set_backend("torch", i)
n = torch.cuda.device_count()  ->  n = pa.device_count() if ACCEL else 0
spawn(f, nprocs=torch.cuda.device_count())  ->  spawn(f, nprocs=pa.device_count())
torch.distributed.init_process_group("nccl")  ->  torch.distributed.init_process_group(pa.get_backend().row.collectives)
backend = "nccl" if torch.cuda.is_available() else "gloo"  ->  backend = pa.get_backend().row.collectives
torch.nn.parallel.DistributedDataParallel(m, device_ids=[i], output_device=i)  ->  torch.nn.parallel.DistributedDataParallel(m, device_ids=[pa.get_device(i)] if ACCEL else None, output_device=pa.get_device(i) if ACCEL else None)
"""  # noqa: E501


@pytest.mark.parametrize("case", REWRITES.strip().splitlines())
def test_an_idiom_is_rewritten(case):
    before, after = case.split("  ->  ")
    assert migrate(f"{HEAD}{before}\n") == (f"{HEAD}{expand(after)}\n", [])


BLOCKS = {
    "vega's chain": """
        def f(x):
            if vega.is_gpu_device():  # why
                # first
                x = x.cuda()  # kept
            elif vega.is_npu_device():
                x = x.to(vega.get_devices())  # second
            return x
        ---
        def f(x):
            # why
            # first
            # second
            x = x.to(DEV)  # kept
            return x
    """,
    "a string's inside does not move": '''
        if vega.is_npu_device():
            for x in xs:
                f(x.npu(), """a
            b""")
        else:
            for x in xs:
                f(x.cuda(), """a
            b""")
        ---
        for x in xs:
            f(x.to(DEV), """a
            b""")
    ''',
    "the end of another chain": """
        if a:
            pass
        elif torch.cuda.is_available():
            y = x.cuda()
        else:
            y = x
        ---
        if a:
            pass
        else:
            y = x.to(DEV)
    """,
    "the CPU's arm differs": """
        if vega.is_gpu_device():
            y = x.cuda() * 2
        elif vega.is_npu_device():
            y = x.npu() * 2
        else:
            y = x
        ---
        if ACCEL:
            y = x.to(DEV) * 2
        else:
            y = x
    """,
    "the CPU's arm is missing, and needed": """
        if vega.is_gpu_device():
            mask = torch.cuda.FloatTensor(2, 1)
        elif vega.is_npu_device():
            mask = torch.npu.FloatTensor(2, 1)
        x.mul_(mask)
        ---
        mask = torch.empty(2, 1, dtype=torch.float32, device=DEV)
        x.mul_(mask)
    """,
    "the CPU keeps an earlier value": """
        y = 1
        if vega.is_gpu_device(): y = x.cuda()
        elif vega.is_npu_device(): y = x.npu()
        f(y)
        ---
        y = 1
        if ACCEL: y = x.to(DEV)
        f(y)
    """,
    "more than a move": """
        if torch.cuda.is_available():
            model.cuda()
            steps += 1
        ---
        if ACCEL:
            model.to(DEV)
            steps += 1
    """,
    "an index that the CPU's path never computed": """
        if torch.cuda.is_available():
            x = x.cuda(int(gpus[0]))
        ---
        if ACCEL:
            x = x.to(pa.get_device(int(gpus[0])))
    """,
    "a type under a name": """
        cuda = torch.cuda.is_available()
        T = torch.cuda.FloatTensor if cuda else torch.FloatTensor
        T(a), x.type(T)
        ---
        cuda = ACCEL
        T = torch.FloatTensor
        T(a).to(DEV if cuda else "cpu"), x.to(DEV if cuda else "cpu", torch.float32)
    """,
    "a call over several lines": """
        y = (x
             .cuda(
                 1,  # second
                 non_blocking=True,  # soon
             ))
        ---
        y = (x
             .to(
                 pa.get_device(1),  # second
                 non_blocking=True,  # soon
             ))
    """,
    "a decorator": """
        @torch.cuda.amp.custom_fwd
        def forward(): pass
        ---
        @torch.amp.custom_fwd(device_type=KIND)
        def forward(): pass
    """,
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_rewritten(name):
    before, after = textwrap.dedent(BLOCKS[name]).split("\n---")
    assert migrate(f"{HEAD}{before}\n") == (HEAD + expand(after), [])


def test_a_test_that_was_just_answered_is_not_asked_again():
    new, left = migrate(f"{HEAD}a = not vega.is_gpu_device() or vega.is_gpu_device() and chief\n")
    assert (new, left) == (f"{HEAD}a = not vega.is_gpu_device() or chief\n", [(4, "device-branch")])


LEFT = r"""
x.cpu(), x.to("cpu"), x.to(dtype), x.to(device), torch.load(f, map_location="cpu")  ->
print("cuda"), "cuda/data", args.cuda, self.is_cuda, f(size=0)  ->
torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True  ->
x.cuda()  # polyaccel: ignore  ->
import cupy  # noqa  # polyaccel: ignore  ->
def f(torch): return torch.cuda.synchronize()  ->  vendor-call
label = "cuda"  ->  device-name
same = d == torch.device("cuda")  ->  device-name
import xgboost; xgboost.train(device="cuda")  ->  device-name
torch.load(f, map_location={"cuda:0": "cuda:1"})  ->  device-name
x.to(args.gpu)  ->  device-name
f"{torch.cuda.memory_allocated()=}"  ->  vendor-call
x.cuda(*where)  ->  unsure-move
storage.cuda()  ->  unsure-move
import tool; tool.cuda()  ->  unsure-move
map(torch.Tensor.cuda, xs)  ->  vendor-call
T = torch.cuda.FloatTensor; isinstance(x, T)  ->  vendor-call
lr = 0.1 if torch.cuda.is_available() else 0.2  ->  device-branch
y = f(x.cpu()) if vega.is_npu_device() else f(x)  ->  device-branch
y = f(x.cpu()) if torch.npu.is_available() else f(x)  ->  device-branch
y = kernel(x) if x.is_cuda else plain(x)  ->  device-branch
y = 1 if is_gpu_available() else 2  ->  device-branch
t = torch.bfloat16 if torch.cuda.is_available() else torch.float32  ->  capability
new = torch.cuda.is_available() and torch.cuda.get_arch_list()  ->  device-branch vendor-call
device_str = "device" if new else "cuda"  ->  device-name
device = "mps" if flag else "cpu"; args.cuda  ->  device-name
n = torch.xpu.device_count(); args.cuda  ->  vendor-call
torch.nn.parallel.DistributedDataParallel(m, device_ids=ids, output_device=out)  ->  device-name
torch.cuda.Stream(), x.pin_memory()  ->  needs-capability
torch.cuda.set_device(-1)  ->  vendor-call
torch.set_default_tensor_type(torch.cuda.FloatTensor)  ->  default-type vendor-call
torch.amp.GradScaler(device)  ->  vendor-call
backend == "nccl"  ->  engine-name
torch.nn.DataParallel(m)  ->  data-parallel
torch.nn.SyncBatchNorm(3)  ->  sync-batchnorm
torch.accelerator.current_accelerator()  ->  device-name
torch.accelerator.is_available()  ->  device-name
os.environ["CUDA_VISIBLE_DEVICES"] = "1"  ->  visible-devices
import cupy as cp  ->  cupy
from triton import language  ->  triton
from apex import amp  ->  apex
run(["nvidia-smi", "-L"])  ->  nvml
from torch.utils.cpp_extension import CUDAExtension  ->  extension
import roi_align_cuda  ->  extension
from numba import cuda  ->  vendor-library
"""


@pytest.mark.parametrize("case", LEFT.strip().splitlines())
def test_what_is_not_certain_stays_and_is_reported(case):
    line, codes = case.split("  ->")
    assert migrate(f"{HEAD}{line}\n") == (f"{HEAD}{line}\n", [(4, code) for code in codes.split()])


@pytest.mark.parametrize(
    ("code", "left"),
    [
        ("@torch.jit.script\ndef f(x):\n    return x.cuda()", [(6, "unsure-move")]),
        ("def f(x):\n    return x.cuda()\ng = torch.jit.script(f)", [(5, "unsure-move")]),
        ("try:\n    x.cuda()\nexcept Exception:\n    has = False", [(5, "unsure-move")]),
        ("with torch.cuda.device(1):\n    x.cuda()", [(4, "vendor-call"), (5, "unsure-move")]),
        ("class A:\n    def cuda(self): pass\nA().cuda()", [(5, "own-move"), (6, "unsure-move")]),
        (
            'device = "cuda"\nos.environ["CUDA_VISIBLE_DEVICES"] = "1"',
            [(4, "device-name"), (5, "visible-devices")],
        ),
        (
            "has = torch.cuda.is_available()\nif has:\n    import cupy",
            [(4, "device-branch"), (6, "cupy")],
        ),
        (
            "def f():\n    if not torch.cuda.is_available():\n        return\n    import cupy",
            [(5, "device-branch"), (7, "cupy")],
        ),
    ],
)
def test_a_rewrite_that_would_break_its_surroundings_is_not_made(code, left):
    assert migrate(f"{HEAD}{code}\n") == (f"{HEAD}{code}\n", left)


@pytest.mark.parametrize(
    "line",
    [
        'device = "cuda" if flag else "mps" if torch.mps.is_available() else "cpu"',
        "y = x.npu() if vega.is_npu_device() else x",
    ],
)
def test_what_cuda_left_on_the_cpu_stays_there(line):
    new, left = migrate(f"{HEAD}{line}\n")
    assert new.endswith(line[line.rindex(" if ") :] + "\n")
    assert left == [(4, "device-branch")]


def test_other_files_make_a_rewrite_more_careful():
    batch = {"batch.py": "class Batch:\n    def cuda(self): pass\n"}
    code = f"{HEAD}from batch import load\nload().cuda()\ntorch.ones(1).cuda()\n"
    new, left = migrate(code, batch)
    assert new.endswith("load().cuda()\ntorch.ones(1).to(pa.get_device())\n")
    assert left == [(5, "unsure-move")]

    # A replica of DataParallel runs on a device that is not the rank's.
    new, _ = migrate(f"{HEAD}x.cuda()\n", {"main.py": "nn.DataParallel(m)"})
    assert new.endswith("x.to(pa.get_device().type)\n")

    late = {"main.py": "import own\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'"}
    assert migrate(f'{HEAD}device = "cuda"\n', late)[1] == [(4, "device-name")]
    alias = f"{HEAD}T = torch.cuda.FloatTensor\nT(a)\n"
    assert migrate(alias, {"main.py": "from own import T"})[0] == alias


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            '#!/bin/python\n"""Doc."""\nfrom __future__ import annotations\nx.cuda()',
            '#!/bin/python\n"""Doc."""\nfrom __future__ import annotations\n'
            "import polyaccel as pa\nx.to(pa.get_device())",
        ),
        ('"""Doc."""\nx.cuda()\n', '"""Doc."""\nimport polyaccel as pa\nx.to(pa.get_device())\n'),
        (
            "import pyarrow as pa\nx.cuda()\n",
            "import pyarrow as pa\nimport polyaccel\nx.to(polyaccel.get_device())\n",
        ),
        (
            "def f(pa, polyaccel): x.cuda()\n",
            "import polyaccel as polyaccel_2\ndef f(pa, polyaccel): "
            "x.to(polyaccel_2.get_device())\n",
        ),
        (
            "import os\nfrom torch import cuda as c, nn  # layers\nimport torch_npu\n"
            "c.synchronize()\n",
            "import os\nfrom torch import nn  # layers\nimport polyaccel as pa\npa.synchronize()\n",
        ),
        (
            "from torch.cuda.amp import autocast as ac\nac(False)\n",
            "import torch\nimport polyaccel as pa\n"
            "torch.autocast(pa.get_device().type, enabled=False)\n",
        ),
        (
            "from torch import cuda\n__all__ = ['cuda']\ncuda.synchronize()\n",
            "from torch import cuda\nimport polyaccel as pa\n__all__ = ['cuda']\n"
            "pa.synchronize()\n",
        ),
    ],
)
def test_imports_follow_the_rewrite(before, after):
    assert migrate(before)[0] == after


def test_an_import_over_several_lines_keeps_its_comments_and_is_reported():
    code = "from torch.cuda import (\n    synchronize,  # wait\n    Stream,\n)\nsynchronize()\n"
    new, left = migrate(code)
    assert new.startswith("# wait\nfrom torch.cuda import (\n    Stream,\n)\nimport polyaccel")
    assert left == [(3, "needs-capability")]


def test_a_device_s_gaps_are_reported_only_when_it_is_named():
    code = "import torch\nx.double()\ntorch.roll(x, 1)\ntorch.compile(m)\nx.half()\n"
    gaps = Gaps("card", frozenset({"float64"}), frozenset({"roll"}), "aot_eager")
    assert migrate(code, gaps=gaps) == (code, [(2, "lacks"), (3, "lacks"), (4, "lacks")])
    assert migrate(code) == (code, [])


def test_the_manual_lists_every_code():
    page = (ROOT / "docs" / "migrating.md").read_text("utf-8")
    assert [code for code in CODES if f"`{code}`" not in page] == []
