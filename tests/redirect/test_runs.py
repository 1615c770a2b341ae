"""Starting a redirected program, its children, and what it says at the end."""

import socket
import sys
import textwrap

import pytest

from tests.backends.installing import TORCH_NPU, install
from tests.processes import ROOT, run
from tests.redirect.test_programs import OFFLINE, PROGRAMS

slow = pytest.mark.integration


@pytest.fixture
def redirected(tmp_path):
    def run_text(text, *args, runner=("-m", "polyaccel.redirect"), check=True, **env):
        (tmp_path / "train.py").write_text(textwrap.dedent(text))
        (tmp_path / "tmp").mkdir(exist_ok=True)
        env = {**OFFLINE, "POLYACCEL_DEVICE": "simnpu", "TMPDIR": tmp_path / "tmp", **env}
        done = run([sys.executable, *runner, "train.py", *args], env, cwd=tmp_path, check=check)
        assert not list((tmp_path / "tmp").glob("polyaccel-redirect-*"))
        return done

    return run_text


def test_a_script_starts_as_it_does_under_python(redirected):
    text = """
        import atexit, pickle, sys, warnings
        class Settings: pass
        print(__name__, __file__, __spec__, sys.argv, sys.path[0], warnings.filters)
        print([name for name in ("numpy", "torch") if name in sys.modules])
        atexit.register(lambda: print(len(pickle.dumps(Settings()))))
        sys.exit(3)
    """
    ours = redirected(text, "-m", "--help", check=False)
    plain = redirected(text, "-m", "--help", runner=(), check=False)
    assert (ours.returncode, ours.stdout) == (3, plain.stdout)
    assert "this run never used simnpu" in ours.stderr


def test_the_summary_says_what_a_layout_reached(redirected):
    assert "POLYACCEL_PARALLEL" not in redirected("pass").stderr
    done = redirected("pass", POLYACCEL_PARALLEL="offload")
    assert "POLYACCEL_PARALLEL=offload reached only models given to" in done.stderr


def test_a_missing_script_is_named(tmp_path):
    done = run([sys.executable, "-m", "polyaccel.redirect", "absent.py"], cwd=tmp_path, check=False)
    assert done.returncode == 2 and "absent.py" in done.stderr and "Traceback" not in done.stderr


def test_the_summary_names_what_was_narrowed_run_on_the_host_and_ignored(redirected, tmp_path):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    for name in ("named", "unnamed"):
        (installed / f"{name}.py").write_text("import torch\nhas_gpu = torch.cuda.is_available()")
    done = redirected(
        """\
        import torch, named, unnamed
        x = torch.rand(3, generator=torch.Generator("cuda"), device="cuda").double().roll(1)
        torch.cuda.nvtx.mark("rolled")
        @getattr(torch.jit, "script", id)  # torch 2.16 has none.
        def is_on_gpu(x):
            return x.is_cuda
        print(named.has_gpu, unnamed.has_gpu, torch.arange(3, device="cuda").dtype)
        try:
            torch.tensor([2**40]).cuda()
        except ValueError as error:
            print(error)
        """,
        PYTHONPATH=installed,
        POLYACCEL_REDIRECT_PACKAGES="named",
        POLYACCEL_HOST_OPS="roll",
        SIMNPU_LACKS="float64,int64",
    )
    has_torchscript = hasattr(pytest.importorskip("torch").jit, "script")
    assert done.stdout.startswith("True False torch.int32\n") and "does not fit" in done.stdout
    assert "train.py:2: simnpu has no float64" in done.stderr
    assert done.stderr[done.stderr.index("polyaccel: ") :].splitlines() == [
        'polyaccel: "cuda" was simnpu.',
        "  heard that there is no CUDA (see POLYACCEL_REDIRECT_PACKAGES): unnamed",
        "  narrowed from float64 to float32: train.py:2",
        "  ignored: nvtx",
        *[f"  not redirected, in TorchScript: {tmp_path / 'train.py'}:6"] * has_torchscript,
        "  narrowed from int64 to int32: train.py:7, train.py:9",
        "  run on the host: roll",
    ]


@slow
def test_a_script_may_hide_the_devices_after_it_imports_torch(redirected):
    done = redirected("""
        import os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(torch.cuda.is_available(), torch.cuda.device_count(), torch.simnpu.device_count())
        torch.cuda.manual_seed_all(0)
        with torch.autocast("cuda"):
            print(torch.cuda.amp.GradScaler().is_enabled())
    """)
    assert done.stdout == "False 0 0\nFalse\n" and "never used simnpu" in done.stderr


@slow
def test_a_device_that_is_not_there_is_an_error_and_not_a_run_on_the_cpu(redirected):
    text = "import torch; torch.cuda.is_available()"
    done = redirected(text, POLYACCEL_DEVICE="mlu", check=False)
    assert done.returncode == 1 and "torch_mlu is not installed" in done.stderr


@slow
def test_a_devices_plugin_may_be_what_imports_torch(redirected):
    done = redirected(
        """
        import os, polyaccel_simnpu.autoload, torch
        os.environ["WORLD_SIZE"] = "2"  # And no RANK, which polyaccel's own calls would refuse.
        print(torch.ones(1).cuda().device, os.environ["SIMNPU_VISIBLE_DEVICES"])
        """,
        CUDA_VISIBLE_DEVICES="3",
    )
    assert done.stdout == "simnpu:0 3\n"


@slow
def test_a_missing_kernel_gets_a_way_out_that_works(redirected):
    text = """
        import torch
        torch.cuda.is_available()
        ops = torch.library.Library("vision", "DEF")
        ops.define("shift(Tensor x) -> Tensor")
        ops.impl("shift", lambda x: x + 1, "CPU")
        print(torch.ops.vision.shift(torch.ones(1).cuda()))
    """
    assert "POLYACCEL_HOST_OPS=vision::shift" in redirected(text, check=False).stderr
    done = redirected(text, POLYACCEL_HOST_OPS="vision::shift")
    assert done.stdout == "tensor([2.], device='simnpu:0')\n"


@slow
def test_on_cuda_nothing_is_patched(redirected):
    text = "import torch; print(torch.cuda.is_available(), 'cuda' in vars(torch.Tensor))"
    done = redirected(text, POLYACCEL_DEVICE="cuda")
    assert (done.stdout, done.stderr) == ("False False\n", "")


@slow
def test_a_triton_kernel_is_refused_as_it_is_launched(redirected, tmp_path):
    package = tmp_path / "triton" / "runtime"
    package.mkdir(parents=True)
    (package / "jit.py").write_text("class KernelInterface:\n def __getitem__(self, grid): ...")
    text = "import torch, triton.runtime.jit as jit\njit.KernelInterface()[1,]"
    done = redirected(text, check=False)
    assert "train.py:2: A Triton kernel cannot run on simnpu. Use" in done.stderr


@slow
def test_children_inherit_it_however_they_are_started(redirected):
    done = redirected(
        """
        import os, subprocess, sys, torch, torch.multiprocessing as mp
        def work(rank):
            torch.cuda.set_device(rank)
            os.write(1, f"{rank} {torch.ones(1).to(rank).device}\\n".encode())
        if __name__ == "__main__":
            os.environ["PYTHONPATH"] = "elsewhere"
            mp.spawn(work, nprocs=torch.cuda.device_count())
            mp.start_processes(work, start_method="fork")
            subprocess.run([sys.executable, "-c", "import train; train.work(1)"], check=True)
        """,
        CUDA_VISIBLE_DEVICES="2,5",
    )
    assert sorted(done.stdout.splitlines()) == ["0 simnpu:0"] * 2 + ["1 simnpu:0"] * 2
    assert done.stderr == 'polyaccel: "cuda" was simnpu.\n'  # The parent itself placed nothing.


@slow
def test_one_call_redirects_a_script_that_has_imported_and_selected_already(redirected):
    done = redirected(
        """
        import warnings, torch, torch._dynamo, polyaccel as pa
        from torch import zeros
        from torch.cuda import is_available
        from accelerate import Accelerator
        pa.set_backend("torch", "simnpu")
        filters = list(warnings.filters)
        pa.redirect_cuda()
        print(is_available(), zeros(1, device="cuda").device, warnings.filters == filters)
        step = lambda x: x + torch.ones(1, device="cuda") + x.is_cuda
        print(torch.compile(step, fullgraph=True)(zeros(1).cuda()).item(), Accelerator().device)
        """,
        runner=(),
        POLYACCEL_DEVICE="",
    )
    assert done.stdout == "True simnpu:0 True\n2.0 simnpu:0\n"


@slow
def test_lightning_starts_two_ranks_and_polyaccel_joins_them(redirected):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    done = redirected(
        """
        import os, polyaccel as pa
        from libraries import assert_close, train_with_lightning, weight_after_one_step
        assert_close(train_with_lightning(accelerator="gpu", devices=2), weight_after_one_step())
        os.write(1, f"rank {pa.get_rank()} of {pa.all_reduce(1)}\\n".encode())
        """,
        PYTHONPATH=PROGRAMS,
        CUDA_VISIBLE_DEVICES="0,1",
        MASTER_PORT=port,
    )
    assert "rank 0 of 2" in done.stdout and "rank 1 of 2" in done.stdout


@slow
def test_polyaccel_works_in_a_group_that_the_program_spawned(redirected, tmp_path):
    done = redirected(
        """
        import os, sys, torch, polyaccel as pa
        def work(rank):
            torch.cuda.set_device(rank)
            torch.distributed.init_process_group("nccl", sys.argv[1], rank=rank, world_size=2)
            total = pa.all_reduce(torch.tensor(rank + 1.0).cuda())
            line = f"{pa.get_rank()} {total.item()} {total.device} {pa.get_device()}\\n"
            os.write(1, line.encode())
            torch.distributed.destroy_process_group()
        if __name__ == "__main__":
            os.environ["CUDA_VISIBLE_DEVICES"] = "4,6"
            torch.multiprocessing.spawn(work, nprocs=torch.cuda.device_count())
        """,
        (tmp_path / "meeting").as_uri(),
    )
    assert sorted(done.stdout.splitlines()) == [f"{rank} 3.0 simnpu:0 simnpu:0" for rank in (0, 1)]


@slow
def test_a_vendors_row_gets_its_own_scaler_and_visible_devices(redirected, tmp_path):
    autoload = {"torch.backends": {"torch_npu": "torch_npu:_autoload"}}
    done = redirected(
        """
        import os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        weight = torch.ones(1, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.25)
        scaler = torch.amp.GradScaler(weight.device.type, init_scale=8.0, backoff_factor=0.25)
        for factor in (float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        print(weight.device, weight.item(), scaler.get_scale(), type(scaler).steps)
        print(os.environ["ASCEND_RT_VISIBLE_DEVICES"])
        """,
        POLYACCEL_DEVICE="npu",
        ASCEND_RT_VISIBLE_DEVICES="4,5",
        **install(tmp_path / "site", {"torch_npu": TORCH_NPU}, autoload),
    )
    assert done.stdout == "npu:0 0.75 2.0 2\n5\n"


@slow
def test_the_example_learns_on_the_device():
    command = ["polyaccel", "run", "--redirect", "--device", "simnpu", "examples/train_cuda.py"]
    _, loss, _, device = run(command, cwd=ROOT).stdout.split()
    assert float(loss) < 0.1 and device == "simnpu:0"
