"""The built-in rows. Stand-ins for hardware have the signatures in the vendors' source."""

import logging
import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import polyaccel as pa
from polyaccel.devices import selection
from polyaccel.plugin import MemoryStats
from polyaccel.registry import table
from tests.backends.installing import install
from tests.processes import python


def test_the_cpu_row_reports_the_host(framework):
    import psutil

    stats = pa.memory_stats()
    assert 0 < stats.allocated <= stats.total <= psutil.virtual_memory().total
    assert pa.device_count() == (2 if framework in ("jax", "tensorflow") else 1)
    assert not pa.supports("streams")


def test_torchs_cuda_like_rows_pass_the_index_by_position(monkeypatch):
    import torch

    bound = []
    stand_in = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 4,
        set_device=bound.append,
        get_device_name=lambda device_name, /: f"chip {device_name}",
        mem_get_info=lambda device, /: (device, 100),
        memory_allocated=lambda device, /: 10 + device,
        is_bf16_supported=lambda: False,
    )
    for kind in ("npu", "mlu", "musa"):
        monkeypatch.setattr(torch, kind, stand_in, raising=False)
        row = table.get_row("torch", kind)
        row.bind(3)
        assert (row.count(), row.device_name(3), bound.pop()) == (4, "chip 3", 3)
        assert row.memory_stats(3) == MemoryStats(allocated=13, free=3, total=100)
        assert not row.supports("bf16", 3)
        assert not row.supports("streams", 3)


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_in_tree_rows_call_torch_with_its_real_signatures(kind, monkeypatch):
    from unittest import mock

    import torch

    module = getattr(torch, kind)
    answers = {"get_rng_state": torch.tensor([7], dtype=torch.uint8), "mem_get_info": (1, 2)}
    calls = dict.fromkeys(
        (
            *("is_available", "device_count", "set_device", "synchronize", "empty_cache"),
            *("manual_seed", "manual_seed_all", "set_rng_state", "memory_allocated"),
            *("max_memory_allocated", "memory_reserved", "current_allocated_memory"),
            *("driver_allocated_memory", "recommended_max_memory"),
        ),
        2,
    )
    for name, answer in (calls | answers).items():
        if hasattr(module, name):
            checked = mock.create_autospec(getattr(module, name), return_value=answer)
            monkeypatch.setattr(module, name, checked)
    row = table.get_row("torch", kind)
    row.bind(0)
    row.seed(5)
    row.synchronize(0)
    row.empty_cache(0)
    row.set_rng_state(0, row.get_rng_state(0))
    assert (row.count(), row.memory_stats(0).allocated, row.memory_stats(0).total) == (2, 2, 2)
    getattr(module, "manual_seed_all", module.manual_seed).assert_called_once_with(5)
    module.synchronize.assert_called_once()
    assert module.set_rng_state.call_args.args[0].tolist() == [7]


def test_cuda_does_not_count_emulated_bf16(monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "get_device_capability", [(7, 0), (8, 0)].__getitem__)
    row = table.get_row("torch", "rocm")
    assert [row.supports("bf16", index) for index in (0, 1)] == [False, True]


def test_an_intel_gpu_that_cannot_say_what_is_free_still_reports_the_rest(monkeypatch):
    import torch

    def mem_get_info(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    stand_in = SimpleNamespace(
        mem_get_info=mem_get_info,
        memory_allocated=lambda device: 3,
        get_device_properties=lambda device: SimpleNamespace(total_memory=9),
    )
    row = table.get_row("torch", "xpu")
    monkeypatch.setattr(torch, "xpu", stand_in)
    assert row.memory_stats(0) == MemoryStats(allocated=3, total=9)


def test_an_outside_device_claims_only_the_autocast_that_torch_would_give_it(monkeypatch):
    import torch

    from polyaccel_torch import TorchDevice

    def claims():
        return [name for name in ("autocast", "bf16", "fp16") if row.supports(name, 0)]

    row, module = TorchDevice(kind="acme"), SimpleNamespace()
    monkeypatch.setattr(torch, "acme", module, raising=False)
    monkeypatch.setattr("polyaccel_torch.row.plugin_device_kind", lambda: "acme")
    assert claims() == ["bf16", "fp16"]
    module.get_amp_supported_dtype = lambda: [torch.float16]
    assert claims() == ["autocast", "fp16"]


@pytest.mark.parametrize(("runtime", "aliases"), [("", ()), ("CPU", ()), ("TPU", ("tpu",))])
def test_xla_answers_to_tpu_only_on_that_runtime(runtime, aliases, monkeypatch):
    from polyaccel_torch import xla

    monkeypatch.setenv("PJRT_DEVICE", runtime)
    assert runpy.run_path(xla.__file__)["XLA"].aliases == aliases


def test_the_suite_asks_for_no_dtensor_where_ranks_talk_through_the_host():
    from polyaccel_torch import TorchDevice
    from polyaccel_torch.probes import PROBES

    for engine in (None, "gloo"):
        assert PROBES.sharded(TorchDevice(kind="acme", collectives=engine), None) is None


def test_gaudi_binds_a_module_and_then_calls_it_device_0(monkeypatch):
    import torch

    def get_rng_state(device):
        assert device.index == 0, "hpu get_rng_state supports only device 0"
        return torch.ones(1, dtype=torch.uint8)

    calls = []
    stand_in = SimpleNamespace(
        set_device=calls.append,
        synchronize=lambda: calls.append("waited"),
        get_rng_state=get_rng_state,
        Stream=object,
    )
    monkeypatch.setattr(torch, "hpu", stand_in, raising=False)
    row = table.get_row("torch", "hpu")
    row.bind(5)
    row.synchronize(5)
    assert (calls, row.get_rng_state(5).tolist()) == ([5, "waited"], [1])
    assert not row.supports("streams", 5) and not row.supports("pinned_memory", 5)


def test_a_process_that_drives_one_device_refuses_another(monkeypatch):
    import torch

    stand_in = SimpleNamespace(is_available=lambda: True, device_count=lambda: 4)
    monkeypatch.setattr(torch, "hpu", stand_in, raising=False)
    monkeypatch.setattr(type(table.get_row("torch", "hpu")), "why_unavailable", lambda row: None)
    monkeypatch.setattr(selection, "_prepared", set())
    pa.set_backend("torch", "hpu:2")
    assert pa.to_device("text", "hpu:2") == pa.to_device("text", pa.get_device()) == "text"
    with pytest.raises(pa.errors.DeviceUnavailableError, match="this one has number 2"):
        pa.to_device("text", "hpu:1")


@pytest.mark.parametrize("field", ["aliases", "lacks"])
def test_one_name_is_not_read_as_its_letters(field):
    from polyaccel_torch import TorchDevice

    with pytest.raises(TypeError, match=r"Write \['sparse'\]"):
        TorchDevice(kind="acme", **{field: "sparse"})


def test_a_torch_device_without_a_row_gets_a_default_one():
    code = """if True:
        import numpy as np, polyaccel as pa, torch
        pa.set_backend("torch", "cpu")
        from polyaccel_simnpu.extension import register
        register(kind="acme", collectives="accl", visible_devices="ACME_VISIBLE_DEVICES")
        backend = pa.set_backend("torch")
        print(pa.to_device(np.ones(2)).device, backend.row.collectives, pa.supports("streams"))
        del type(torch.acme).Stream
        print(pa.supports("streams"))
        pa.set_backend("torch", "simnpu")
    """
    result = python(code, {"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert result.stdout.split() == ["acme:0", "accl", "True", "False"]
    assert "'acme' holds it" in result.stderr.splitlines()[-1]


def test_binding_moves_jaxs_default_device():
    import jax

    second = jax.local_devices(backend="cpu")[1]
    assert pa.set_backend("jax", second).index == 1
    assert jax.numpy.ones(1).devices() == {second}
    pa.set_backend("jax", "cpu")
    assert jax.numpy.ones(1).devices() != {second}


def test_synchronize_waits_for_jax():
    import jax

    pa.set_backend("jax", "cpu")
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: y @ y / 400, x))
    result = slow(jax.numpy.ones((400, 400)))
    pa.synchronize()
    assert result.is_ready()


def test_any_pjrt_plugin_gets_a_row(monkeypatch):
    import jax
    from jax._src import xla_bridge

    # A second CPU client, registered under a vendor's name.
    monkeypatch.setitem(xla_bridge.backends(), "Neuron", xla_bridge.make_cpu_client())
    chips = jax.local_devices(backend="Neuron")
    with pa.use_backend("jax", "neuron:1"):
        clipped = pa.clip_grad(pa.to_device([np.array([3.0, 4.0])]), 1.0)
        assert (pa.device_count(), clipped.grads[0].devices()) == (2, {chips[1]})
    with pa.use_backend("jax", chips[1]) as backend:
        assert (backend.kind, backend.index) == ("neuron", 1)


def test_jaxs_allocator_gives_the_memory_figures(monkeypatch):
    import jax

    chip = SimpleNamespace(device_kind="TPU v5", memory_stats=lambda: {"bytes_in_use": 8})
    row = table.get_row("jax", "tpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [chip])
    assert (row.device_name(0), row.memory_stats(0)) == ("TPU v5", MemoryStats(allocated=8))


def test_a_row_that_its_tensors_could_not_find_is_refused():
    from polyaccel_jax import JaxDevice
    from polyaccel_tensorflow import TensorFlowDevice

    for row, field in ((JaxDevice, "platform"), (TensorFlowDevice, "device_type")):
        row(kind="apu", aliases=("acme",), **{field: "Apu"})
        with pytest.raises(pa.errors.PluginError, match="must have kind='apu'"):
            row(kind="acme", **{field: "Apu"})


def test_a_broken_pjrt_plugin_gives_its_reason_and_leaves_the_cpu(tmp_path):
    plugin = """
        from jax.extend.backend import register_backend_factory

        def fail():
            raise RuntimeError("firmware too old")

        def initialize():
            register_backend_factory("tpu", fail, priority=500, fail_quietly=False)
    """
    env = install(tmp_path, {"plugin": plugin}, {"jax_plugins": {"vendor": "plugin"}})
    code = """if True:
        import numpy as np, polyaccel as pa
        print(pa.set_backend("jax").kind, pa.to_device(np.ones(2)).sum())
        pa.set_backend("jax", "tpu")
    """
    result = python(code, env | {"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert result.stdout.split() == ["cpu", "2.0"], result.stderr
    assert "firmware too old" in result.stderr.partition("Traceback")[0]
    assert "firmware too old" in result.stderr.splitlines()[-1]


def test_binding_moves_tensorflows_default_device():
    import tensorflow as tf

    for native in ("/CPU:1", tf.config.list_logical_devices("CPU")[1]):
        backend = pa.set_backend("tensorflow", native)
        assert tf.Variable(1.0).device == backend.device
        assert backend.device.endswith("/device:CPU:1")
        pa.set_backend("tensorflow", "cpu")
        assert tf.Variable(1.0).device.endswith("/device:CPU:0")


@pytest.fixture
def physical(monkeypatch):
    """Shows TensorFlow two GPUs and a PluggableDevice."""
    import tensorflow as tf

    devices = [
        tf.config.PhysicalDevice(f"/physical_device:{name}", name[:3])
        for name in ("GPU:0", "GPU:1", "XPU:0")
    ]

    def listed(kind=None):
        return [device for device in devices if kind in (None, device.device_type)]

    monkeypatch.setattr(tf.config, "list_physical_devices", listed)
    monkeypatch.setattr(tf.config, "get_visible_devices", listed)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda device: None)
    return devices


def test_any_pluggable_device_gets_a_row(physical):
    row = table.get_row("tensorflow", "xpu")
    assert row.count() == 1
    assert row.native(0).endswith("/device:XPU:0")


def test_a_device_that_tensorflow_might_not_choose_is_held_by_a_scope(physical, monkeypatch):
    import tensorflow as tf

    scopes = []
    monkeypatch.setattr(tf, "device", lambda name: nullcontext(scopes.append(name)))
    table.get_row("tensorflow", "xpu").bind(0)
    del physical[2]
    table.get_row("tensorflow", "gpu").bind(0)
    assert [name.rpartition("/")[2] for name in scopes] == ["device:XPU:0"]


def test_tensorflows_gpus_grow_their_memory_or_the_user_is_told(physical, monkeypatch, caplog):
    import tensorflow as tf

    grown = {}
    row = table.get_row("tensorflow", "gpu")
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", grown.__setitem__)
    row.setup(1)
    assert grown == dict.fromkeys(physical[:2], True)

    def too_late(device, enable):
        raise RuntimeError("Physical devices cannot be modified after being initialized")

    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", too_late)
    with caplog.at_level(logging.WARNING, "polyaccel"):
        row.setup(1)
    assert "TF_FORCE_GPU_ALLOW_GROWTH" in caplog.text


def test_tensorflow_opens_one_ascend_device(monkeypatch, tmp_path):
    from polyaccel_tensorflow import devices

    defaults = []

    def open_npu(device_id=None):
        name = f"/job:localhost/replica:0/task:0/device:NPU:{device_id}"
        handle = SimpleNamespace(name=lambda: name, as_default=lambda: defaults.append(handle))
        return handle

    inner = SimpleNamespace(global_npu_ctx=lambda: defaults[-1] if defaults else None)
    monkeypatch.setitem(sys.modules, "npu_device", SimpleNamespace(open=open_npu, npu_device=inner))
    monkeypatch.setattr(devices, "_DEVICE_NODES", tmp_path)
    monkeypatch.setattr("polyaccel.devices.selection._prepared", set())
    for node in ("davinci0", "davinci1", "davinci2", "davinci_manager"):
        (tmp_path / node).touch()
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,2")

    backend = pa.set_backend("tensorflow", "ascend:1")
    assert [handle.name() for handle in defaults] == [backend.device]
    assert (pa.device_count(), pa.supports("parallel_input")) == (2, False)
    with pytest.raises(pa.errors.DeviceUnavailableError, match="one NPU in a process"):
        pa.set_backend("tensorflow", "npu:0")
    assert pa.get_backend() == backend


def test_numpys_device_is_one_that_numpy_takes():
    pa.set_backend("numpy")
    assert np.empty(1, device=pa.get_device()).device == "cpu"


def test_every_op_that_a_row_sends_to_the_host_exists():
    from polyaccel_torch.host_ops import find_overloads

    names = {name for row in table.rows("torch") for name in row.host_ops}
    assert {"isin", "_ctc_loss"} <= names
    assert all(find_overloads([name]) for name in names)
