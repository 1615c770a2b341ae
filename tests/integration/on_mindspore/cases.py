"""What is particular to MindSpore. tests/integration/test_mindspore.py runs this in its venv."""

import math

import mindspore as ms
import ml_dtypes
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.experimental import optim

import polyaccel as pa
from polyaccel import errors
from polyaccel.registry import table
from polyaccel.testing import CHECKS, Suite
from tests.testing.skips import SKIPS

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def selected(fresh_selection):
    pa.set_backend("mindspore", "cpu")


def network():
    return nn.SequentialCell(nn.Dense(3, 4), nn.BatchNorm1d(4), nn.Dense(4, 2)).set_train()


def values(cell):
    return pa.to_numpy(dict(cell.state_dict()))


def test_it_conforms():
    results = list(Suite("mindspore", "cpu").run())
    assert [result for result in results if result.status == "fail"] == []
    assert {result.name: result.status for result in results} == {
        name: "skip" if name in SKIPS["mindspore"] else "pass" for name in CHECKS
    }


def test_it_runs_on_numpy_1():
    assert np.__version__.startswith("1.26")


@pytest.mark.parametrize(
    ("device", "words"), [("gpu", "GPU plugin.*CUDA 11"), ("Ascend", "Ascend plugin.*CANN")]
)
def test_an_absent_device_says_why(device, words):
    with pytest.raises(errors.DeviceUnavailableError, match=words):
        pa.set_backend("ms", device)
    assert pa.get_device() == "CPU"


def test_a_second_device_is_refused_and_the_first_goes_on():
    ms.Tensor(X).sum().asnumpy()
    with pytest.raises(errors.DeviceUnavailableError, match="keeps one device"):
        table.get_row(pa.get_backend().impl, "npu").bind(0)
    assert ms.get_context("device_target") == "CPU"
    assert float(ms.Tensor([1.0, 2.0]).sum()) == 3


def test_native_devices_are_accepted():
    assert pa.set_backend("mindspore", ms.get_current_device()).kind == "cpu"
    assert pa.get_backend().impl.devices.parse("Ascend:3") == ("npu", 3)


def test_every_bf16_value_survives_conversion_and_a_checkpoint(tmp_path):
    bits = np.arange(2**16, dtype=np.uint16)
    tensor = pa.to_device(bits.view(ml_dtypes.bfloat16), copy=True)
    assert tensor.dtype == ms.bfloat16
    pa.save_checkpoint(tmp_path / "c", {"x": pa.to_device(tensor, copy=True)})
    loaded = pa.to_numpy(pa.load_checkpoint(tmp_path / "c", into={"x": tensor})["x"])
    assert loaded.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(loaded.view(np.uint16), bits)


def test_what_it_cannot_hold():
    with pytest.raises(errors.ConversionError, match="no dtype for float8"):
        pa.to_device(np.ones(2, ml_dtypes.float8_e4m3fn))
    words = ms.Tensor(np.array(["a"]))
    assert pa.to_device(words, copy=True) is words


def test_copy_false_shares_or_raises():
    array = X.copy()
    tensor = pa.to_device(array, copy=False)
    array[0, 0] = 99
    assert tensor.asnumpy()[0, 0] == 99
    for source, options in ((X.T, {}), (tensor, {"dtype": ms.float16})):
        with pytest.raises(errors.ConversionError, match="copy=False"):
            pa.to_device(source, copy=False, **options)


def test_a_parameter_stays_one_and_its_copy_is_its_own():
    parameter = ms.Parameter(ms.Tensor(X), name="w", requires_grad=False)
    for options in ({"dtype": "float16"}, {"copy": True}):
        placed = pa.to_device(parameter, **options)
        assert (isinstance(placed, ms.Parameter), placed.name) == (True, "w")
        assert not placed.requires_grad
        assert not np.shares_memory(placed.asnumpy(), parameter.asnumpy())


def test_a_cell_is_cast_in_place_and_an_optimizers_counters_are_not():
    cell = nn.SequentialCell(nn.Dense(3, 3), nn.Dense(3, 3))
    weight = cell[1].weight = cell[0].weight
    cell.register_buffer("count", ms.Tensor([70001]))
    cell.register_buffer("scale", ms.Tensor([0.5]))
    optimizer = nn.Adam(cell.trainable_params())
    pa.to_device([cell, optimizer], dtype="float16")
    assert cell[0].weight is cell[1].weight is weight
    assert (weight.dtype, cell.scale.dtype, int(cell.count)) == (ms.float16, ms.float16, 70001)
    assert optimizer.beta2_power.dtype == ms.float32


def test_a_seed_gives_mindspores_own_numbers():
    def draw():
        return ops.randn(3).asnumpy().tolist(), nn.Dense(2, 2).weight.asnumpy().tolist()

    ms.set_seed(11)
    wanted = draw()
    pa.set_seed(11)
    assert draw() == wanted
    assert ms.initial_seed() == 11


def test_dropout_and_the_generator_resume():
    pa.set_seed(1)
    state = pa.get_rng_state()
    wanted = ops.dropout(ops.ones(64)).asnumpy()
    pa.set_seed(2)
    pa.set_rng_state(state)
    np.testing.assert_array_equal(ops.dropout(ops.ones(64)).asnumpy(), wanted)
    assert ms.initial_seed() == 1


def test_determinism_is_set_once():
    for _ in range(2):
        pa.set_seed(0, deterministic=True)
    assert ms.get_context("deterministic") == "ON"
    with pytest.raises(errors.UnsupportedError, match="once in a process"):
        pa.set_seed(0, deterministic=False)


@pytest.mark.parametrize("seed", range(24))
def test_clipping_agrees_with_float64(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype([np.float32, ml_dtypes.bfloat16, np.float64][seed % 3])
    order = [2, 1, 2.5, math.inf][seed % 4]
    size = 10.0 ** rng.uniform(-30, 30) if seed else 1
    arrays = [(rng.normal(size=shape) * size).astype(dtype) for shape in [(), (7,), (30, 40)]]
    flat = np.concatenate([array.astype(np.float64).ravel() for array in arrays])
    wanted = np.linalg.norm(flat, order)
    clipped, norm = pa.clip_grad(pa.to_device(arrays, dtype=dtype), wanted / 4, norm_type=order)
    assert float(norm.asnumpy()) == pytest.approx(wanted, rel=1e-5, abs=0)
    for got, array in zip(pa.to_numpy(clipped), arrays, strict=True):
        assert got.dtype == dtype
        rounding = 1e-2 if dtype.itemsize == 2 else 1e-5
        np.testing.assert_allclose(got.astype(float), array.astype(float) / 4, rtol=rounding)


def test_clipping_agrees_with_mindspores_own():
    grads = (ms.Tensor(X), ms.Tensor(X[0]))
    for got, wanted in zip(
        pa.clip_grad(grads, 1.0).grads, ops.clip_by_global_norm(grads), strict=True
    ):
        np.testing.assert_allclose(got.asnumpy(), wanted.asnumpy(), rtol=1e-5)


def test_a_norm_can_be_differentiated():
    _, grad = pa.value_and_grad(lambda x: pa.grad_norm([x]))(ms.Tensor([3.0, 4.0]))
    np.testing.assert_allclose(grad.asnumpy(), [0.6, 0.8], rtol=1e-5)


def test_an_agc_unit_is_a_row_of_a_dense_weight():
    grad, weight = pa.to_device([np.array([[3.0, 4], [0, 0.01]]), np.array([[1.0, 0], [1, 0]])])
    clipped = pa.clip_grad(grad, 0.5, mode="agc", params=weight).grads
    np.testing.assert_allclose(clipped.asnumpy(), [[0.3, 0.4], [0, 0.01]], rtol=1e-5)


def test_a_cell_has_no_gradients_to_clip():
    with pytest.raises(errors.InvalidTypeError):
        pa.clip_grad(network(), 1.0)


def test_value_and_grad_reaches_a_cells_parameters():
    cell, x = network(), ms.Tensor(X)
    weights = cell.trainable_params()
    wanted = ms.value_and_grad(lambda: (cell(x) ** 2).sum(), None, weights)()
    got = pa.value_and_grad(lambda _: (cell(x) ** 2).sum())(weights)
    for one, other in zip([got[0], *got[1]], [wanted[0], *wanted[1]], strict=True):
        np.testing.assert_array_equal(one.asnumpy(), other.asnumpy())


def test_value_and_grad_reaches_into_a_jitted_cell():
    class Jitted(nn.Dense):
        @ms.jit
        def construct(self, x):
            return ops.dense(x, self.weight, self.bias).sum()

    cell = Jitted(3, 1)
    _, (weight, bias) = pa.value_and_grad(lambda _: cell(ms.Tensor(X)))([cell.weight, cell.bias])
    np.testing.assert_allclose(weight.asnumpy(), X.sum(0, keepdims=True), rtol=1e-5)
    assert bias.asnumpy().tolist() == [len(X)]


def test_value_and_grad_differentiates_the_named_argument_alone():
    x = ms.Tensor([3.0])
    _, grad = pa.value_and_grad(lambda a, b: (a * a * b).sum())(x, x)
    assert grad.asnumpy().tolist() == [18]


def test_gradients_flow_through_run_on_host_and_copies():
    weight = ms.Parameter(ms.Tensor([3.0]))
    square = pa.run_on_host(lambda x: pa.to_device(x * x, copy=True))
    assert pa.value_and_grad(lambda w: square(w).sum())(weight)[1].asnumpy().tolist() == [6]


def make_adam(weights):
    return {"optimizer": nn.Adam(weights, nn.ExponentialDecayLR(0.1, 0.5, 1))}


def make_scheduled(weights):
    optimizer = optim.SGD(weights, 0.1, momentum=0.9)
    return {"optimizer": optimizer, "scheduler": optim.lr_scheduler.StepLR(optimizer, 3, 0.5)}


def make_sequential(weights):
    optimizer = optim.SGD(weights, 0.1)
    stages = [optim.lr_scheduler.StepLR(optimizer, size, 0.5) for size in (1, 3)]
    scheduler = optim.lr_scheduler.SequentialLR(optimizer, stages, [2])
    return {"optimizer": optimizer, "scheduler": scheduler}


def make_nadam(weights):
    return {"optimizer": optim.NAdam(weights, 0.1)}  # One of its slots is a plain list.


def train(state, steps):
    model, optimizer = state["model"], state["optimizer"]
    step = pa.value_and_grad(lambda _: (ops.dropout(model(ms.Tensor(X))) ** 2).mean())
    for _ in range(steps):
        optimizer(step(tuple(model.trainable_params()))[1])
        if "scheduler" in state:
            state["scheduler"].step()


@pytest.mark.parametrize("make", [make_adam, make_scheduled, make_sequential, make_nadam])
def test_a_resumed_run_is_bit_identical(make, tmp_path):
    def start(seed):
        pa.set_seed(seed)
        model = network()
        return {"model": model, **make(model.trainable_params())}

    unbroken = start(0)
    train(unbroken, 4)
    pa.save_checkpoint(tmp_path / "c", unbroken)
    train(unbroken, 4)
    resumed = start(1)
    pa.load_checkpoint(tmp_path / "c", into=resumed)
    train(resumed, 4)
    np.testing.assert_equal(values(resumed["model"]), values(unbroken["model"]))


def test_a_slot_that_lies_in_a_param_group_is_restored(tmp_path):
    saved, fresh = (ms.mint.optim.AdamW(network().trainable_params(), amsgrad=True) for _ in "ab")
    saved.param_groups[0]["max_exp_avg_sq"][0].set_data(ops.ones((4, 3)))
    pa.save_checkpoint(tmp_path / "c", {"optimizer": saved})
    pa.load_checkpoint(tmp_path / "c", into={"optimizer": fresh})
    assert fresh.param_groups[0]["max_exp_avg_sq"][0].asnumpy().min() == 1


def test_loading_an_optimizer_leaves_the_weights(tmp_path):
    saved, model = network(), network()
    pa.save_checkpoint(tmp_path / "c", {"optimizer": nn.Adam(saved.trainable_params())})
    before = values(model)
    pa.load_checkpoint(tmp_path / "c", into={"optimizer": nn.Adam(model.trainable_params())})
    np.testing.assert_equal(values(model), before)


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    pa.save_checkpoint(tmp_path / "c", {"model": network()})
    model = nn.SequentialCell(nn.Dense(3, 4), nn.BatchNorm1d(4), nn.Dense(4, 5))
    before = values(model)
    with pytest.raises(errors.CheckpointMismatchError, match=r"2\.weight"):
        pa.load_checkpoint(tmp_path / "c", into={"model": model})
    np.testing.assert_equal(values(model), before)


def test_buffers_listed_parameters_and_extra_state_are_restored(tmp_path):
    class Noted(nn.Cell):
        def __init__(self, note):
            super().__init__()
            self.note = note
            self.register_buffer("seen", ms.Tensor([note]))
            self.listed = [ms.Parameter(ms.Tensor([note]), "listed")]

        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    pa.save_checkpoint(tmp_path / "c", {"model": nn.SequentialCell([Noted(7)])})
    model = nn.SequentialCell([Noted(0)])
    pa.load_checkpoint(tmp_path / "c", into={"model": model})
    assert (model[0].note, int(model[0].seen), int(model[0].listed[0])) == (7, 7, 7)
