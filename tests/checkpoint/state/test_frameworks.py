"""What holds alike for the tensors of every framework."""

import ml_dtypes
import numpy as np
import pytest

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint, to_device, to_numpy
from polyaccel.errors import CheckpointMismatchError
from tests.checkpoint.comparing import assert_identical
from tests.processes import python


def arrays(seed):
    rng = np.random.default_rng(seed)
    dtypes = ["u1", "i1", "i4", "f2", "f4", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    state = {
        np.dtype(dtype).name: np.frombuffer(rng.bytes(6 * np.dtype(dtype).itemsize), dtype)
        .reshape(2, 3)
        .copy()
        for dtype in dtypes
    }
    odd = {"scalar": np.array(seed, "f4"), "empty": np.zeros((0, 2), "f4")}
    return state | odd | {"bool": np.array([seed == 0, True])}


@pytest.mark.parametrize("blocking", [True, False])
def test_tensors_return_bit_for_bit_in_their_templates_framework(tmp_path, framework, blocking):
    save_checkpoint(tmp_path, to_device(arrays(0)), blocking=blocking).wait()
    assert_identical(load_checkpoint(tmp_path), arrays(0))
    for other in ("numpy", "torch", "jax", "tensorflow"):
        polyaccel.set_backend(other, "cpu")
        template = to_device(arrays(1))
        loaded = load_checkpoint(tmp_path, into=template, restore_rng=False)
        assert list(map(type, loaded.values())) == list(map(type, template.values()))
        assert_identical(to_numpy(loaded), arrays(0))
        assert_identical(to_numpy(template), arrays(1))


def test_a_loaded_tensor_does_not_depend_on_the_file(tmp_path, framework):
    save_checkpoint(tmp_path, np.ones(4096, "f4"))
    template = to_device(np.zeros(4096, "f4"))
    loaded = load_checkpoint(tmp_path, into=template)
    with next(tmp_path.glob("*.safetensors")).open("r+b") as file:
        file.write(bytes(50_000))
    assert to_numpy(loaded).all()


def test_a_tensor_with_no_template_returns_as_a_tensor(tmp_path, framework):
    tensor = to_device(np.ones(2, "f4"))
    save_checkpoint(tmp_path, {"best": tensor, "array": np.ones(2)})
    loaded = load_checkpoint(tmp_path, into={"best": None, "array": None})
    assert (type(loaded["best"]), type(loaded["array"])) == (type(tensor), np.ndarray)


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_a_tensor_goes_to_its_templates_device(tmp_path, name):
    polyaccel.set_backend(name, "cpu")
    save_checkpoint(tmp_path, to_device(np.ones(2, "f4")))
    template = to_device(np.zeros(2, "f4"), "cpu:1")
    assert load_checkpoint(tmp_path, into=template).device == template.device
    assert template.device != to_device(np.zeros(2, "f4")).device


def test_integers_cross_frameworks_only_if_they_fit(tmp_path):
    import jax.numpy as jnp
    import torch

    polyaccel.set_backend("numpy")
    template = {"ids": jnp.zeros(2, "int32"), "step": jnp.zeros((), "int32")}
    save_checkpoint(tmp_path, {"ids": torch.tensor([1, 2]), "step": torch.tensor(3.0)})
    loaded = to_numpy(load_checkpoint(tmp_path, into=template))
    assert_identical(loaded, {"ids": np.array([1, 2], "i4"), "step": np.array(3, "i4")})
    save_checkpoint(tmp_path, {"ids": torch.tensor([1, 2**40 + 5]), "step": torch.tensor(3.5)})
    with pytest.raises(CheckpointMismatchError, match=r"ids .*would change\n.*step"):
        load_checkpoint(tmp_path, into=template)


KERAS = """
import keras, numpy as np, polyaccel
def job():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    return model, keras.optimizers.Adam()
(model, optimizer), fresh = job(), job()
optimizer.apply([keras.ops.ones(w.shape) for w in model.weights], model.weights)
polyaccel.save_checkpoint("saved", (model, optimizer))
polyaccel.load_checkpoint("saved", into=fresh)
for old, new in zip((model, optimizer), fresh):
    np.testing.assert_equal(*([v.numpy() for v in owner.variables] for owner in (old, new)))
"""


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras_on_its_other_backends(tmp_path, backend):
    python(KERAS, {"KERAS_BACKEND": backend, "POLYACCEL_BACKEND": backend}, cwd=tmp_path)
