"""Where things land. JAX and TensorFlow have a second CPU device; torch has `meta`."""

import math
import time

import numpy as np
import pytest

import polyaccel
from polyaccel import errors
from tests.tensors.natives import NAMES, make, read

VALUES = np.arange(3, dtype=np.float32)


def index_of(framework, tensor):
    return tensor.device.id if framework == "jax" else int(tensor.device.rpartition("CPU:")[2])


@pytest.fixture(params=["jax", "tensorflow"])
def two_cpus(request):
    polyaccel.set_backend(request.param, "cpu:0")
    yield request.param
    polyaccel.set_backend(request.param, "cpu:0")


@pytest.mark.parametrize("source", NAMES)
def test_arrays_land_on_the_named_or_selected_device(two_cpus, source):
    tensors = [make(source, VALUES), make(source, np.int32(4))]
    for moved in polyaccel.to_device(tensors, "cpu:1"):
        assert index_of(two_cpus, moved) == 1
        assert index_of(two_cpus, polyaccel.to_device(moved)) == 0
    backend = polyaccel.set_backend(two_cpus, "cpu:1")
    moved = polyaccel.to_device(tensors, dtype="float16")[0]
    assert index_of(two_cpus, moved) == 1
    assert np.array_equal(read(two_cpus, moved), VALUES)
    assert polyaccel.to_device(moved, backend.device) is moved
    assert polyaccel.to_device(moved, "cpu") is moved


def test_the_variable_overrides_no_device_given_to_a_call(two_cpus, monkeypatch):
    monkeypatch.setenv("POLYACCEL_DEVICE", "cpu:0")
    assert index_of(two_cpus, polyaccel.to_device(VALUES, "cpu:1")) == 1
    with polyaccel.use_backend(device="cpu:1"):
        assert index_of(two_cpus, polyaccel.to_device(VALUES)) == 1
        assert index_of(two_cpus, make(two_cpus, VALUES) + 1) == 0
    assert index_of(two_cpus, polyaccel.to_device(VALUES)) == 0


def test_an_absent_device_is_an_error(framework):
    with pytest.raises(errors.DeviceUnavailableError):
        polyaccel.to_device(VALUES, "cpu:7")


def test_run_on_host_goes_there_and_back(two_cpus):
    @polyaccel.run_on_host
    def double(x, *, label):
        assert index_of(two_cpus, x) == index_of(two_cpus, x * 2) == 0
        return {label: x * 2}

    polyaccel.set_backend(two_cpus, "cpu:1")
    result = double(polyaccel.to_device(VALUES), label="y")["y"]
    assert index_of(two_cpus, result) == 1
    assert np.array_equal(read(two_cpus, result), VALUES * 2)


def test_gradients_flow_through_run_on_host(trainer):
    square = polyaccel.run_on_host(lambda x: x * x)
    _, gradient = polyaccel.value_and_grad(lambda x: square(x)[2])(polyaccel.to_device(VALUES))
    assert read(trainer, gradient).tolist() == [0, 0, 4]


def test_to_device_casts_inside_a_traced_function():
    import jax
    import tensorflow as tf

    for name, compile_ in (("jax", jax.jit), ("tensorflow", tf.function)):
        polyaccel.set_backend(name, "cpu")
        cast = compile_(lambda x: polyaccel.to_device({"x": x, "y": VALUES}, dtype="float16"))
        for tensor in cast(make(name, VALUES)).values():
            assert read(name, tensor).dtype == np.float16


def test_keras_models_and_optimizers_move_in_place():
    import keras
    import tensorflow as tf

    polyaccel.set_backend("tensorflow", "cpu:0")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    x, y = np.eye(3, dtype=np.float32), VALUES
    model.train_on_batch(x, y)
    before = model.get_weights()
    assert polyaccel.to_device([model, model.optimizer], "cpu:1") == [model, model.optimizer]
    for variable in [*model.variables, *model.optimizer.variables]:
        assert variable.value.device.endswith("CPU:1")
    assert np.array_equal(model.get_weights()[0], before[0])
    model.train_on_batch(x, y)
    assert not np.array_equal(model.get_weights()[0], before[0])

    for variable in (tf.Variable(VALUES, trainable=False), keras.Variable(VALUES, trainable=False)):
        moved = polyaccel.to_device(variable, "cpu:1", dtype="float16")
        assert (type(moved), moved.trainable, moved.dtype) == (type(variable), False, "float16")
    plain = tf.Module()
    plain.weight = tf.Variable(VALUES)
    assert polyaccel.to_device(plain) is plain
    with pytest.raises(errors.UnsupportedError, match="cannot change its device"):
        polyaccel.to_device(plain, "cpu:1")
    with pytest.raises(errors.UnsupportedError, match="set_dtype_policy"):
        polyaccel.to_device(model, dtype="bf16")


def test_sparse_tensorflow_tensors_stay_sparse():
    import tensorflow as tf

    polyaccel.set_backend("tensorflow", "cpu:0")
    sparse, ragged = tf.sparse.from_dense(VALUES), tf.ragged.constant([[1.0], []])
    slices = tf.IndexedSlices(tf.constant(VALUES), tf.constant([0, 1, 1]))
    for before in (sparse, ragged, slices):
        after = polyaccel.to_device(before, "cpu:1", dtype="float16")
        assert (type(after), after.dtype) == (type(before), tf.float16)
        assert after.values.device.endswith("CPU:1")


def tied_model():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[0].weight.tag = "kept"
    for layer, mask in zip(model, [torch.ones(2)] * 2, strict=True):
        layer.register_buffer("mask", mask)
    model.register_buffer("phase", torch.tensor([1j]))
    model.register_buffer("count", torch.tensor(3))
    return model


@pytest.mark.parametrize("order", [list, reversed])
def test_torch_weights_stay_tied_and_the_optimizer_keeps_training(order):
    import torch

    polyaccel.set_backend("torch", "cpu")
    model = tied_model()
    weight, optimizer = model[0].weight, torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    things = list(order([weight, optimizer, model]))
    moved = polyaccel.to_device(things, dtype="float64")
    assert list(map(id, moved)) == list(map(id, things))
    assert model[0].weight is model[1].weight is weight
    assert model[0].mask is model[1].mask
    state = optimizer.state[weight]
    assert weight.dtype == weight.grad.dtype == state["exp_avg"].dtype == torch.float64
    assert (model.phase.item(), model.count.dtype) == (1j, torch.int64)
    assert state["step"].dtype == torch.float32
    before = weight.detach().clone()
    optimizer.step()
    assert not torch.equal(weight, before)


def move_to_meta(model, dtype):
    import torch

    from polyaccel.plugin import Placement

    backend = polyaccel.set_backend("torch", "cpu")
    backend.impl.tensors.move_module(model, Placement(backend.row, torch.device("meta"), dtype))


def test_parameters_keep_their_identity_where_torch_would_replace_them():
    model = tied_model()
    weight = model[0].weight
    move_to_meta(model, None)
    assert model[0].weight is model[1].weight is weight
    assert (weight.is_meta, weight.tag, weight.requires_grad) == (True, "kept", True)


def test_a_bare_parameter_stays_a_leaf_parameter():
    import torch

    polyaccel.set_backend("torch", "cpu")
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    moved = polyaccel.to_device(parameter, dtype="bf16")
    assert (type(moved), moved.is_leaf, moved.requires_grad) == (torch.nn.Parameter, True, True)
    assert (moved.grad.dtype, parameter.dtype) == (torch.bfloat16, torch.float32)


def test_another_frameworks_model_is_refused():
    polyaccel.set_backend("numpy")
    with pytest.raises(errors.InvalidTypeError, match=r"set_backend\('torch'\)"):
        polyaccel.to_device(tied_model())
    with pytest.raises(errors.InvalidTypeError, match="cannot become an array"):
        polyaccel.to_numpy(tied_model())


def test_the_cpu_describes_itself(framework):
    import psutil

    polyaccel.empty_cache()
    stats, info = polyaccel.memory_stats(), polyaccel.device_info()
    assert stats.total == info.total_memory == psutil.virtual_memory().total
    assert stats.allocated == pytest.approx(psutil.Process().memory_info().rss, rel=0.05)
    assert stats.reserved is None
    assert (info.framework, info.kind, info.index) == (framework, "cpu", 0)
    assert ("float64" in info.capabilities) == (framework != "jax")


def test_the_timer_waits_for_the_device_at_both_ends(monkeypatch):
    row = polyaccel.set_backend("numpy").row
    clock, queued = [0.0], [100.0]

    def drain(self, index):
        clock[0] += queued.pop()

    monkeypatch.setattr(type(row), "synchronize", drain)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    with polyaccel.timer() as timing:
        queued.append(2.0)
        assert math.isnan(timing.seconds)
    assert timing.seconds == 2.0


def test_a_recurrent_model_trains_where_torch_would_replace_its_parameters():
    import torch

    polyaccel.set_backend("torch", "cpu")
    model = torch.nn.LSTM(2, 2)
    weight = model.weight_ih_l0
    model(torch.ones(1, 2))[0].sum().backward()
    first = weight.grad.double()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        polyaccel.to_device(model, dtype="float64")
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    model(torch.ones(1, 2).double())[0].sum().backward()
    assert model.weight_ih_l0 is weight
    torch.testing.assert_close(weight.grad, 2 * first, rtol=1e-4, atol=1e-6)


def test_a_model_reaches_the_device_in_its_new_dtype_only():
    import torch

    class WithoutFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                assert result.dtype != torch.float64
            return result

    model = torch.nn.Linear(2, 2).double()
    with WithoutFloat64():
        move_to_meta(model, np.dtype("float32"))
    assert model.weight.is_meta and model.weight.dtype == torch.float32


def test_a_mappings_views_are_moved_and_a_generator_is_refused():
    polyaccel.set_backend("torch", "cpu")
    batch = {"x": VALUES}
    [value], [(key, item)] = polyaccel.to_device((batch.values(), batch.items()))
    assert key == "x" and read("torch", value).tolist() == read("torch", item).tolist() == [0, 1, 2]
    for call in (polyaccel.to_device, polyaccel.to_numpy):
        with pytest.raises(errors.InvalidTypeError, match="generator is not a tree"):
            call(x for x in [VALUES])


def test_run_on_host_passes_an_argument_without_tensors_itself():
    polyaccel.set_backend("torch", "cpu")

    @polyaccel.run_on_host
    def record(x, log, *, totals):
        log.append("called")
        totals["sum"] = float(x.sum())

    log, totals = [], {}
    record(make("torch", VALUES), log, totals=totals)
    assert (log, totals) == (["called"], {"sum": 3})


def test_the_host_is_opened_once(two_cpus, monkeypatch):
    polyaccel.to_device(VALUES, "cpu:1")
    with monkeypatch.context() as patch:
        patch.delattr("polyaccel.devices.selection._open")
        assert index_of(two_cpus, polyaccel.to_device(VALUES, "cpu:1")) == 1


def test_run_on_host_does_not_read_a_config():
    from omegaconf import OmegaConf

    polyaccel.set_backend("torch", "cpu")
    config = OmegaConf.create({"gain": 2.0, "unset": "???", "key": "${oc.env:NO_SUCH_VARIABLE}"})
    scale = polyaccel.run_on_host(lambda x, config: x * config.gain)
    assert scale(make("torch", VALUES), config).tolist() == (2 * VALUES).tolist()
