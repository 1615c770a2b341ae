import ml_dtypes
import numpy as np
import pytest

import polyaccel
from polyaccel import errors
from polyaccel.devices import selection
from tests.tensors.natives import DIRECTIONS, NAMES, assert_same_bits, make, read

EXACT = [np.bool_, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.float16]
EXACT += [np.float32, np.complex64, ml_dtypes.bfloat16]
EXACT += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def at_offset(offset):
    """A copy of GRID that starts `offset` bytes past a 64-byte boundary."""
    buffer = np.zeros(GRID.nbytes + 128, np.uint8)
    start = -buffer.ctypes.data % 64 + offset
    array = buffer[start : start + GRID.nbytes].view(np.float32).reshape(GRID.shape)
    array[...] = GRID
    return array


def awkward(source):
    """Pairs of a tensor that DLPack mishandles, and its values."""
    if source == "numpy":
        record = np.zeros(3, [("tag", "u1"), ("value", "f4")])
        record["value"] = GRID[0, :3]
        views = [GRID[::-1, ::-2], GRID.T, np.broadcast_to(GRID[0], (2, 4)), record["value"]]
        views += [np.frombuffer(GRID.tobytes(), np.float32), GRID.astype(">f4"), np.float32(3)]
        views += [at_offset(offset) for offset in (0, 1, 4, 16, 32)]
        return [(view, np.array(view, np.float32, order="C")) for view in views]
    if source == "torch":
        import torch

        grid, twisted = torch.tensor(GRID), torch.tensor(GRID * 1j)
        return [
            (grid.T, GRID.T),
            (grid[1:, 1::2], GRID[1:, 1::2]),
            (grid[0].expand(2, 4), GRID[[0, 0]]),
            (twisted.conj(), (GRID * 1j).conj()),
            (twisted.conj().imag, -GRID),
            (grid.clone().requires_grad_() * 1, GRID),
            (torch.nn.Parameter(grid), GRID),
            (grid.to_sparse(), GRID),
            (grid.bfloat16().T, GRID.T.astype(ml_dtypes.bfloat16)),
            (grid.bfloat16()[1, 1], np.array(5, ml_dtypes.bfloat16)),
        ]
    if source == "tensorflow":
        import keras
        import tensorflow as tf

        return [
            (tf.Variable(GRID), GRID),
            (keras.Variable(GRID), GRID),
            (tf.constant(GRID)[1:], GRID[1:]),
            (tf.sparse.from_dense(GRID), GRID),
            (tf.IndexedSlices(tf.constant(GRID[::-1]), tf.constant([2, 1, 0]), [3, 4]), GRID),
        ]
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), "x")
    return [(jax.device_put(GRID, jax.NamedSharding(mesh, jax.P(None, "x"))), GRID)]


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
class TestEachDirection:
    @pytest.fixture(autouse=True)
    def select(self, target, fresh_selection):
        polyaccel.set_backend(target, "cpu")

    def test_dtypes_arrive_bit_for_bit(self, source, target):
        for dtype in EXACT:
            values = GRID.astype(dtype)
            assert_same_bits(read(target, polyaccel.to_device(make(source, values))), values)

    def test_awkward_layouts_arrive_and_can_be_computed_with(self, source, target):
        for tensor, values in awkward(source):
            moved = polyaccel.to_device(tensor)
            assert_same_bits(read(target, moved), np.array(values, order="C"))
            assert np.array_equal(polyaccel.to_numpy(moved + moved), values + values)

    def test_copy_false_shares_or_raises(self, source, target):
        for tensor, values in [*awkward(source), (make(source, GRID), GRID)]:
            try:
                moved = polyaccel.to_device(tensor, copy=False)
            except errors.ConversionError as error:
                assert "copy=False" in str(error)
                continue
            assert np.array_equal(polyaccel.to_numpy(moved + moved), values + values)
            assert address(target, moved) == address(source, tensor)

    def test_float64_becomes_the_default_float(self, source, target):
        moved = polyaccel.to_device(make(source, np.array([0.1])))
        assert_same_bits(read(target, moved), np.array([0.1], "f8" if target == "numpy" else "f4"))

    def test_dtype_casts_floating_leaves_only(self, source, target):
        leaves = [np.array([1.5], dtype) for dtype in ("f8", "f2", "i4", "c8", "?")]
        leaves.append(np.array([1.5], ml_dtypes.float8_e5m2))
        for origin in (source, target):
            moved = polyaccel.to_device([make(origin, leaf) for leaf in leaves], dtype="bf16")
            names = [read(target, leaf).dtype.name for leaf in moved]
            assert names == ["bfloat16", "bfloat16", "int32", "complex64", "bool", "bfloat16"]
            assert read(target, moved[0]) == read(target, moved[-1]) == 1.5

    @pytest.mark.parametrize("value", [2**40 + 5, -(2**31) - 1])
    def test_a_wide_integer_is_kept_or_refused(self, source, target, value):
        wide = make(source, np.array([0, value]))
        if target == "jax":
            with pytest.raises(errors.ConversionError, match=f"{value} does not fit"):
                polyaccel.to_device(wide)
        else:
            assert read(target, polyaccel.to_device(wide)).tolist() == [0, value]


def address(framework, tensor):
    if framework == "torch":
        return tensor.data_ptr()
    if framework == "jax":
        return tensor.unsafe_buffer_pointer()
    if framework == "tensorflow":
        return np.from_dlpack(tensor).ctypes.data
    return tensor.ctypes.data


@pytest.mark.parametrize("target", NAMES[:3])
def test_a_foreign_array_is_copied_unless_sharing_is_asked_for(target):
    polyaccel.set_backend(target, "cpu")
    array = at_offset(0)
    copied, shared = polyaccel.to_device(array), polyaccel.to_device(array, copy=False)
    array[...] = -1
    assert np.array_equal(read(target, copied), GRID)
    assert np.array_equal(read(target, shared), array)


def test_a_tensor_in_place_is_returned_unless_a_copy_is_asked_for(framework):
    tensor = make(framework, GRID)
    assert polyaccel.to_device(tensor) is tensor
    assert polyaccel.to_device(tensor, copy=False, dtype="float32") is tensor
    copied = polyaccel.to_device(tensor, copy=True)
    assert address(framework, copied) != address(framework, tensor)
    assert np.array_equal(read(framework, copied), GRID)
    with pytest.raises(errors.ConversionError, match="copy=False"):
        polyaccel.to_device(tensor, copy=False, dtype="float16")


def test_to_numpy_never_shares_and_selects_nothing():
    for source in NAMES:
        tensor = make(source, GRID)
        polyaccel.to_numpy(tensor)[...] = -1
        assert np.array_equal(read(source, tensor), GRID)
        for odd, values in awkward(source):
            assert np.array_equal(polyaccel.to_numpy(odd), values)
    assert selection.current() is None


def test_strings_and_keys_pass_through(framework):
    import jax
    import tensorflow as tf

    text, key = tf.constant(["a"]), jax.random.key(3)
    moved = polyaccel.to_device([text, key], dtype="float16")
    assert moved[0] is text
    assert moved[1] is key
    assert [array.tolist() for array in polyaccel.to_numpy(moved)] == [[b"a"], [0, 3]]


def test_any_frameworks_dtype_object_is_understood(framework):
    import jax.numpy as jnp
    import tensorflow as tf
    import torch

    for dtype in (torch.float16, jnp.float16, tf.float16, np.float16, np.dtype("f2"), " FP16 "):
        assert read(framework, polyaccel.to_device(GRID, dtype=dtype)).dtype == np.float16
    with pytest.raises(errors.InvalidValueError, match="must be a floating type"):
        polyaccel.to_device(GRID, dtype="int32")
    with pytest.raises(errors.InvalidValueError, match="Did you mean 'float32'"):
        polyaccel.to_device(GRID, dtype="flaot32")


def test_float64_is_kept_when_asked_for_or_refused(framework):
    if framework == "jax":
        with pytest.raises(errors.UnsupportedError, match="cannot hold float64"):
            polyaccel.to_device(np.array([0.1]), dtype="float64")
    else:
        assert read(framework, polyaccel.to_device(np.array([0.1]), dtype="float64")) == 0.1


def test_what_would_lose_information_is_refused(trainer):
    with pytest.raises(errors.ConversionError, match="lose its mask"):
        polyaccel.to_device(np.ma.array([1.0, 2.0], mask=[True, False]))
    if np.dtype(np.longdouble).itemsize > 8:
        with pytest.raises(errors.ConversionError, match="has no dtype"):
            polyaccel.to_device(np.ones(1, np.longdouble))


def test_tensors_without_values_say_so():
    import jax
    import tensorflow as tf
    import torch

    with pytest.raises(errors.ConversionError, match="meta"):
        polyaccel.to_numpy(torch.ones(1, device="meta"))
    with pytest.raises(errors.ConversionError, match="to_tensor"):
        polyaccel.to_numpy(tf.ragged.constant([[1], []]))
    with pytest.raises(errors.UnsupportedError, match="being traced"):
        jax.jit(polyaccel.to_numpy)(GRID)
    with pytest.raises(errors.UnsupportedError, match="being traced"):
        tf.function(lambda x: polyaccel.to_numpy(x))(tf.constant(GRID))
