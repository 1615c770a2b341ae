"""The formats that their own libraries read: flax, Orbax, HDF5, Keras, TensorFlow, MindSpore."""

import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from polyaccel import latest_step, load_checkpoint, set_backend
from polyaccel.cli import main
from polyaccel.errors import CheckpointDamagedError, CheckpointFormatError, CheckpointMismatchError
from tests.processes import ROOT, run

pytestmark = pytest.mark.integration

X = np.sin(np.arange(24, dtype="float32")).reshape(6, 4)


def assert_cli_exports(path, name, array, tmp_path):
    output = tmp_path / "out" / "exported.safetensors"
    for action, *rest in (["show"], ["verify"], ["export", str(output), "--force"]):
        assert main(["checkpoint", action, str(path), *rest]) == 0
    np.testing.assert_array_equal(safetensors.numpy.load_file(output)[name], array)


def linen_state(seed, steps):
    import jax
    import optax
    from flax import linen
    from flax.training.train_state import TrainState

    layer = linen.Dense(3)
    params = layer.init(jax.random.key(seed), X)["params"]
    params["bias"] = params["bias"].astype("bfloat16")
    state = TrainState.create(apply_fn=layer.apply, params=params, tx=optax.adam(0.1))
    for _ in range(steps):
        state = state.apply_gradients(grads=state.params)
    return state


def assert_same_state(state, expected):
    import jax

    assert jax.tree.structure(state.opt_state) == jax.tree.structure(expected.opt_state)
    for ours, theirs in zip(jax.tree.leaves(state), jax.tree.leaves(expected), strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def test_flax_msgpack(tmp_path):
    from flax import serialization

    set_backend("jax", "cpu")
    for step in (1, 2):
        saved = linen_state(0, step)
        (path := tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes(saved))
    assert_same_state(load_checkpoint(tmp_path, into=linen_state(1, 0)), saved)
    assert_cli_exports(path, "params.kernel", saved.params["kernel"], tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointDamagedError, match="is damaged"):
        load_checkpoint(path)


def test_an_orbax_run_folder(tmp_path):
    import orbax.checkpoint as ocp

    set_backend("jax", "cpu")
    with ocp.CheckpointManager(folder := tmp_path / "run") as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave(saved := linen_state(0, step - 8)))
    assert latest_step(folder) == 10
    (folder / "9/_CHECKPOINT_METADATA").unlink()  # Older releases wrote none.
    assert_same_state(load_checkpoint(folder, into=linen_state(1, 0), missing_ok=True), saved)
    assert_same_state(load_checkpoint(folder, step=9, into=linen_state(1, 0)), linen_state(0, 1))
    assert_cli_exports(folder, "params.kernel", saved.params["kernel"], tmp_path)

    fsspec.filesystem("memory").put(str(folder), url := f"memory://{tmp_path.name}", recursive=True)
    assert_same_state(load_checkpoint(url, into=linen_state(1, 0)), saved)
    for file in (folder / "10").glob("**/ocdbt.process_0/d/*"):
        file.unlink()
    for file in (folder / "10").glob("*/d/*"):
        file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(CheckpointDamagedError):
        load_checkpoint(folder)


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False, "use_zarr3": True}])
def test_an_orbax_tree_loads_as_orbax_loads_it(options, tmp_path):
    import orbax.checkpoint as ocp

    tree = {"a": [X, np.zeros(2, "int8")], "n": 3, "rate": 0.5, "name": "run", "none": None}
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
    checkpointer.save(tmp_path / "c", tree)
    np.testing.assert_equal(load_checkpoint(tmp_path / "c"), checkpointer.restore(tmp_path / "c"))


def test_orbax_items_resume_nnx_objects(tmp_path):
    import jax
    import optax
    import orbax.checkpoint as ocp
    from flax import nnx

    def start(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))
        return nnx.state(model, nnx.Param)

    set_backend("jax", "cpu")
    train(**(first := start(0)))
    items = {name: ocp.args.StandardSave(nnx.state(part)) for name, part in first.items()}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(**items, extra=ocp.args.JsonSave({"epoch": 4})))
    resumed = start(1)
    assert load_checkpoint(tmp_path, into=resumed | {"extra": None})["extra"] == {"epoch": 4}
    jax.tree.map(np.testing.assert_array_equal, train(**resumed), train(**first))


def test_hdf5(tmp_path, monkeypatch):
    import h5py

    (tmp_path / "private").write_bytes(bytes(8))
    with h5py.File(path := tmp_path / "w.h5", "w") as file:
        file["a/w"], file["name"], file["n"] = X.astype(">f4"), "run", 3
        file.create_dataset("packed", data=X, compression="gzip")
        file["link"] = h5py.ExternalLink("other.h5", "/w")
        file["shapeless"] = X.dtype  # As a dataset whose shape is damaged appears.
        file.create_dataset("outside", (8,), "u1", external=[(tmp_path / "private", 0, 8)])
    loaded = load_checkpoint(path)
    assert all("not loaded" in repr(loaded.pop(name)) for name in ("link", "outside", "shapeless"))
    np.testing.assert_equal(loaded, {"a": {"w": X}, "name": "run", "n": 3, "packed": X})
    assert_cli_exports(path, "a.w", X, tmp_path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(CheckpointDamagedError, match="truncated"):
        load_checkpoint(path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(CheckpointFormatError, match="pip install h5py"):
        load_checkpoint(path)


def test_hdf5_datasets_that_cannot_be_read_do_not_spoil_the_others(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "w.h5", "w") as file:
        file.create_dataset("vast", (2**20, 2**20), "f4", compression="gzip")
        file.create_dataset("unwritten", (3,), "f4", fillvalue=2)
        file.create_dataset("zeros", data=np.zeros(10**5), compression="gzip")
        options = {"compression": 32015, "allow_unknown_filter": True}
        file.create_dataset("zstd", (4,), "u1", **options).id.write_direct_chunk((0,), b"data")
    loaded = load_checkpoint(path)
    assert "expanded" in repr(loaded.pop("vast"))
    assert "filter 32015" in repr(loaded.pop("zstd"))
    np.testing.assert_equal(loaded, {"unwritten": [2, 2, 2], "zeros": np.zeros(10**5)})


def keras_model(seed, width=3, compiled=True):
    import keras

    keras.utils.set_random_seed(seed)
    scale = keras.layers.Normalization()
    layers = [keras.layers.Dense(width), keras.layers.BatchNormalization(), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input([4]), scale, *layers])
    scale.adapt(X * (seed + 2))
    if compiled:
        model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"], run_eagerly=True)
    return model


def save_with_tf(model, path):
    import tensorflow as tf

    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    tf.train.CheckpointManager(checkpoint, path, 2).save()


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "tf-run"])
def test_a_keras_model_resumes_with_its_optimizer(name, tmp_path):
    set_backend("tensorflow", "cpu")
    first, path = keras_model(0), tmp_path / name
    first.train_on_batch(X, X)
    {"m.keras": first.save, "m.weights.h5": first.save_weights}.get(
        name, lambda path: save_with_tf(first, path)
    )(path)
    resumed, plain = keras_model(1), keras_model(2, compiled=False)
    load_checkpoint(path, into={"model": resumed, "optimizer": resumed.optimizer})
    load_checkpoint(path, into={"model": plain} if name == "tf-run" else plain)
    np.testing.assert_array_equal(plain(X), first(X))
    key = "model._functional._operations.2._kernel" if name == "tf-run" else "layers.dense.vars.0"
    assert_cli_exports(path, key, first.layers[1].kernel.numpy(), tmp_path)
    for model in (first, resumed):
        model.train_on_batch(X, X)
    np.testing.assert_equal(resumed.get_weights(), first.get_weights())

    wider = keras_model(3, width=5)
    with pytest.raises(CheckpointMismatchError, match="has shape"):
        load_checkpoint(path, into={"model": wider})
    np.testing.assert_equal(wider.get_weights(), keras_model(3, width=5).get_weights())


def test_tf_checkpoints_of_modules(tmp_path):
    import tensorflow as tf

    def make(value):
        module = tf.Module()
        module.inner = tf.Module()
        module.inner.w = tf.Variable(X * value)
        module.layers = [module.inner, {"b": tf.Variable(value, dtype=tf.bfloat16)}]
        return module

    set_backend("tensorflow", "cpu")
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(net=make(2), step=(step := tf.Variable(0))), tmp_path / "run", 5
    )
    for number in (9, 10):
        step.assign(number)
        prefix = manager.save(number)
    whole = tf.train.Checkpoint(make(2)).write(str(tmp_path / "whole"))
    for path in (tmp_path / "run", prefix, f"{prefix}.index"):
        state = load_checkpoint(path, into={"net": make(1), "step": tf.Variable(0)})
        assert (int(state["step"]), float(state["net"].layers[1]["b"].numpy())) == (10, 2)
    np.testing.assert_array_equal(load_checkpoint(whole, into=make(1)).inner.w, X * 2)
    assert load_checkpoint(tmp_path / "run", step=9)["step"] == 9

    larger = make(1)
    larger.extra = tf.Variable(1.0, name="extra")
    with pytest.raises(CheckpointMismatchError, match=r"missing.*extra"):
        load_checkpoint(prefix, into={"net": larger})
    (data,) = Path(tmp_path / "run").glob("ckpt-10.data*")
    data.write_bytes(data.read_bytes().replace((X * 2).tobytes(), X.tobytes()))
    with pytest.raises(CheckpointDamagedError, match=r"(?i)checksum"):
        load_checkpoint(prefix)


def test_mindspore(tmp_path):
    script = Path(__file__).with_name("mindspore_files.py")
    run([ROOT / ".venv-mindspore/bin/python", script, tmp_path])
    with pytest.raises(CheckpointFormatError, match=r"MindSpore format.*pip install mindspore"):
        load_checkpoint(tmp_path / "all.ckpt")


@pytest.mark.integration
def test_a_keras_files_vocabulary_is_loaded(tmp_path):
    set_backend("tensorflow", "cpu")
    import keras

    def model(words):
        lookup = keras.layers.StringLookup()
        lookup.adapt(words)
        layers = [keras.Input((1,), dtype="string"), lookup, keras.layers.Embedding(3, 2)]
        return keras.Sequential(layers)

    (saved := model(["cat", "cat", "dog"])).save(tmp_path / "a.keras")
    loaded = load_checkpoint(tmp_path / "a.keras", into=model(["dog", "dog", "cat"]))
    assert loaded.layers[0].get_vocabulary() == saved.layers[0].get_vocabulary()
