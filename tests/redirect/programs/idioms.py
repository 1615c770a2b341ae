"""What CUDA programs do with files, models and compilers. The CPU gives the right answers."""

import importlib.util
import io
import pickle
import re
import threading
import warnings
from pathlib import Path

import cases
import pytest
import tensor_idioms
import torch
import yaml
from cases import KIND, is_on_device
from tensor_idioms import X, network
from torch import nn
from torch.testing import assert_close


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


def saved_on_a_gpu(value, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        return saved(value, **options)


def case_map_location():
    for location in (
        "cuda",
        "cuda:0",
        torch.device("cuda"),
        {"cpu": "cuda:0"},
        lambda storage, location: storage.cuda(0),
        lambda storage, location: storage.to(device="cuda"),
    ):
        loaded = torch.load(saved(X), map_location=location)
        assert is_on_device(loaded) and torch.equal(loaded.cpu(), X)
    assert torch.load(saved(X.cuda()), map_location={"cuda:0": "cpu"}).is_cpu


def case_files_saved_on_a_gpu():
    for is_zip in (True, False):
        value = {"x": X[2:], "best": torch.tensor([0.5, 3], dtype=torch.float64)}
        file = saved_on_a_gpu(value, _use_new_zipfile_serialization=is_zip)
        loaded = torch.load(file, weights_only=is_zip)  # torch 2.16 allows it only for a zip.
        assert is_on_device(*loaded.values())
        assert torch.equal(loaded["x"].cpu(), X[2:]) and loaded["best"].tolist() == [0.5, 3]
    assert torch.load(saved_on_a_gpu(X), map_location="cpu").is_cpu


def case_whole_models_and_safetensors():
    model = torch.load(saved(network().cuda()), weights_only=False)
    assert_close(model(X.cuda()).cpu(), network()(X))
    assert is_on_device(pickle.loads(pickle.dumps(X.cuda())))
    from safetensors.torch import load_file, save_file

    save_file({"x": X.cuda()}, "x.safetensors")
    for device in ("cuda:0", 0, f"{X.cuda().device}"):
        assert is_on_device(load_file("x.safetensors", device=device)["x"])


def case_streams_and_events():
    side, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"), torch.cuda.device(0):
        x = X.cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and isinstance(side, torch.cuda.Stream)


def case_queries_and_hints():
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    torch.cuda.cudart().cudaProfilerStart()
    torch.cuda.nvtx.range_push("step")
    torch.cuda.empty_cache()
    kept = torch.zeros(1000, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() >= torch.cuda.memory_allocated(0) >= kept.nbytes
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] >= kept.nbytes
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == torch.cuda.get_device_properties("cuda:0").total_memory
    assert torch.cuda.get_device_capability() >= (8, 0) and torch.cuda.is_bf16_supported()
    assert torch.cuda.get_device_name(0) and torch.cuda.memory_summary()
    assert float(torch.version.cuda) > 11 and torch.backends.cudnn.version() > 7000


def case_profilers():
    activities = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activities.CPU, activities.CUDA]) as profile:
        X.cuda().sin()
    assert "aten::sin" in profile.key_averages().table(sort_by="cuda_time_total")
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
        assert is_on_device(X.cuda())


def case_recurrent_networks():
    torch.manual_seed(0)
    lstm = nn.LSTM(4, 3, batch_first=True)
    packed = nn.utils.rnn.pack_padded_sequence(X.view(2, 4, 4), [4, 2], batch_first=True)
    expected = lstm(packed)[0].data
    lstm.cuda().flatten_parameters()
    assert packed.cuda().is_cuda
    assert_close(lstm(packed.cuda())[0].data.cpu(), expected)


def case_the_accelerator_module():
    if KIND != "cpu":
        assert torch.accelerator.is_available()
        torch.accelerator.set_device_index(0)
        assert is_on_device(X.to(torch.accelerator.current_accelerator()))


def case_every_name_of_torch_cuda_is_decided():
    from polyaccel_torch.redirect import legacy_types, namespace

    # Errors, facts about the build, and modules whose members are listed by themselves.
    right_as_they_are = (
        *("CudaError", "DeferredCudaCallError", "cudaStatus", "has_half", "has_magma"),
        *("get_arch_list", "get_gencode_flags", "sparse", "amp", "graphs", "jiterator", "memory"),
        *("nccl", "nvtx", "profiler", "random", "streams", "tunable", "graph_annotations"),
    )
    decided = {*namespace.BY_CALLER, *namespace.MAPPED, *namespace.IGNORED, *legacy_types.NAMES}
    decided |= {*namespace.IGNORED_BLOCKS, *" ".join(namespace.REFUSED.values()).split()}
    assert set(torch.cuda.__all__) - decided - set(right_as_they_are) == set()


def case_every_function_that_takes_a_device_is_redirected():
    """The list comes from torch's type stubs, and the redirect's from its schemas."""
    stubs = Path(torch.__file__).with_name("_C")
    for owner, text in (
        (torch, (stubs / "_VariableFunctions.pyi").read_text()),
        (torch.Tensor, (stubs / "__init__.pyi").read_text().split("\nclass TensorBase")[1]),
    ):
        signatures = re.findall(r"def ([a-z]\w*)\((.*?)\) ->", text.split("\nclass ")[0], re.S)
        names = {name for name, taken in signatures if re.search(r"\bdevice: ", taken)}
        names -= {"is_pinned", "xpu"}
        assert len(names) > 5
        assert {n for n in names if not hasattr(getattr(owner, n), "__wrapped__")} == set()


def case_attention_kernels_are_only_a_hint():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    attend, q = nn.functional.scaled_dot_product_attention, X[None, None]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        result = attend(q.cuda(), q.cuda(), q.cuda())
    assert_close(result.cpu(), attend(q, q, q))


def case_data_parallel():
    model = nn.DataParallel(network()).cuda()
    assert_close(model(X).cpu(), network()(X))
    assert is_on_device(model(X)) and "module.0.weight" in model.state_dict()
    assert is_on_device(nn.parallel.data_parallel(model.module, X, range(1)))


def case_data_parallel_splits_the_batch_as_cuda_does():
    model, first, second = nn.DataParallel(network().cuda(), [0, 1]), network(), network()
    output, expected = model(X), torch.cat([first(X[:4]), second(X[4:])])
    output.square().sum().backward()
    expected.square().sum().backward()
    assert_close(output.cpu(), expected)
    assert_close(model.module[0].weight.grad.cpu(), first[0].weight.grad + second[0].weight.grad)
    assert_close(model.module[1].running_mean.cpu(), first[1].running_mean)


def case_replicas_may_wait_for_each_other():
    """As those with a hand-written synchronised batch norm do."""
    meeting, sums = threading.Barrier(3, timeout=20), []

    class Centre(nn.Module):
        def forward(self, x):
            sums.append(x.sum(0))
            meeting.wait()
            assert torch.is_autocast_enabled() and not torch.is_grad_enabled()
            return x - sum(sums) / len(X)

    with torch.no_grad(), torch.autocast("cuda"):
        assert_close(nn.DataParallel(Centre(), [0, 1, 2])(X).cpu(), X - X.mean(0))


def case_moves_between_gpus():
    from torch.cuda import comm

    parts, copies = comm.scatter(X, [0, 1]), comm.broadcast(X.cuda(), [0, 1])
    assert is_on_device(*parts, *copies, comm.gather(parts))
    assert torch.equal(comm.gather(parts, destination=-1), X)
    assert_close(comm.reduce_add(copies).cpu(), 2 * X)


def case_torchscript_and_fx():
    def shift(x):
        nothing = torch.norm(x - x) + torch.sum(x - x)
        return x + torch.ones(4, device=x.device).to(x.dtype) + nothing

    assert_close(torch.fx.symbolic_trace(shift)(X.cuda()).cpu(), X + 1)
    if not hasattr(torch.jit, "script"):  # torch 2.16 has none.
        return
    assert_close(torch.jit.script(shift)(X.cuda()).cpu(), X + 1)
    assert_close(torch.jit.trace(shift, X.cuda())(X.cuda()).cpu(), X + 1)
    assert isinstance(torch.jit.script(network()), torch.jit.ScriptModule)


def case_compile():
    def step(x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            product = x @ torch.eye(4, device="cuda") * torch.is_autocast_enabled()
        torch.cuda.synchronize()
        return product, torch.arange(2, device=x.device), torch.ones(1).cuda(), X.to("cuda")

    results = torch.compile(step, backend="aot_eager", fullgraph=True)(X.cuda())
    assert is_on_device(*results) and torch.equal(results[0].cpu(), X.bfloat16())
    if KIND != "cpu":  # On the CPU, Inductor would take many seconds.
        compiled = torch.compile(network().cuda(), mode="reduce-overhead")
        assert_close(compiled(X.cuda()).cpu(), network()(X))


def case_inductor_finds_no_gpu():
    from torch._inductor.codecache import CacheBase

    assert "device" not in CacheBase.get_system()


def case_compiled_tests_of_place():
    def tests(x):
        return x + x.is_cuda + (x.device.type == "cuda") + torch.cuda.is_available()

    assert_close(torch.compile(tests, backend="eager", fullgraph=True)(X.cuda()).cpu(), X + 3)


def case_pickles_and_classes_are_as_they_were():
    for value in (torch.zeros, torch.device("cuda:1"), X.cuda().device, torch.cuda.FloatTensor):
        assert pickle.loads(pickle.dumps(value)) == value
    assert repr(torch.load(saved([X.cuda().device.type]))) == repr([KIND])
    assert type(torch.device("cuda")) is torch.device
    assert yaml.safe_dump([X.cuda().device.type]) == f"- {KIND}\n"
    assert torch.load(saved({"device": torch.device("cuda")}))["device"] == torch.device("cuda")
    with pytest.raises(RuntimeError, match="device"):
        X.to("cuda_notes.txt")


def case_what_cannot_move_names_its_line():
    def extension():
        from torch.utils.cpp_extension import load

        load("op", ["op.cpp", "kernel.cu"])

    refused = [torch.cuda.CUDAGraph, torch.cuda.utilization, extension]
    refused += [lambda: torch.cuda.FloatStorage(1), lambda: torch.cuda.Stream().cuda_stream]
    for call in refused:
        with pytest.raises(NotImplementedError, match=rf"idioms.py:\d+: .* run on {KIND}\. \w+"):
            call()
    with pytest.raises(ImportError, match=r"idioms.py:\d+: cupy needs an NVIDIA GPU"):
        import cupy  # noqa: F401
    assert importlib.util.find_spec("cupy") is None


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    cases.run(vars(tensor_idioms) | globals())
