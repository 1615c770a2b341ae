"""With no launcher the world has size 1, and every call works."""

import numpy as np
import pytest

import polyaccel as pa
from polyaccel import errors
from polyaccel.devices import selection


def test_the_world_has_one_rank_and_selects_nothing(capsys):
    assert pa.init_distributed() == pa.World(rank=0, size=1, local_rank=0, launcher=None)
    assert (pa.get_rank(), pa.get_world_size(), pa.is_main_process()) == (0, 1, True)
    with pa.main_process_first():
        pa.print_main("a", "b", sep="-")
    pa.barrier()
    pa.shutdown()
    assert pa.all_gather_object({"a": 1}) == [{"a": 1}]
    assert pa.broadcast_object("x") == "x"
    assert pa.all_gather(2.5) == [2.5]
    assert capsys.readouterr().out == "a-b\n"
    assert selection.current() is None


def test_the_getters_read_the_launcher_without_joining(monkeypatch):
    for name, value in {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert (pa.get_rank(), pa.get_world_size(), pa.get_local_rank()) == (5, 8, 1)
    assert not pa.is_main_process()


def test_results_have_the_dtypes_and_shapes_that_several_ranks_give(framework):
    tree = pa.to_device({"x": np.float32([1, 2]), "n": np.array(3, "i4"), "b": np.array([True])})
    for call in (pa.all_reduce, pa.broadcast, pa.all_gather):
        result = call(tree)
        assert type(result["x"]) is type(tree["x"])
        assert pa.to_numpy(result["x"]).tolist() == [1, 2]
    assert pa.to_numpy(pa.all_reduce(tree))["b"].dtype.kind == "i"
    assert pa.to_numpy(pa.all_reduce(tree, "mean"))["n"].dtype.kind == "f"
    assert pa.to_numpy(pa.all_gather(tree))["n"].tolist() == [3]


@pytest.mark.parametrize("framework", ["torch", "numpy"], indirect=True)
@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "all_gather"])
def test_results_share_no_memory_with_the_input(framework, call):
    tensor = pa.to_device(np.zeros(2, np.float32))
    getattr(pa, call)(tensor)[0] = 1
    assert tensor.tolist() == [0, 0]


def test_all_reduce_traces_in_tf_function():
    import tensorflow as tf

    result = tf.function(lambda n: pa.all_reduce({"n": n}, "mean"))(tf.constant(3))
    assert (result["n"].dtype, float(result["n"])) == (tf.float32, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pa.all_reduce(1, "avg"), ValueError, "Unknown op 'avg'.*mean"),
        (lambda: pa.all_reduce({"a": ["x"]}), TypeError, r"\['a'\]\[0\] is a str.*_object"),
        (lambda: pa.all_gather(np.array(["x"])), TypeError, "all_gather_object"),
        (lambda: pa.all_reduce(2**63), ValueError, "64 bits"),
        (lambda: pa.all_reduce(1j, "max"), TypeError, "complex"),
        (lambda: pa.all_reduce(np.ma.masked_all(2)), TypeError, "mask"),
        (lambda: pa.broadcast(1, src=1), ValueError, "from 0 to 0"),
        (lambda: pa.broadcast_object(1, src="0"), ValueError, "src must be a rank"),
        (lambda: pa.init_distributed(timeout=0), ValueError, "timeout must be seconds"),
        (lambda: pa.init_distributed(timeout=np.nan), ValueError, "timeout must be seconds"),
    ],
)
def test_bad_input_is_refused_on_one_rank_too(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, errors.PolyaccelError)


def test_a_bad_timeout_variable_is_named(monkeypatch):
    monkeypatch.setenv("POLYACCEL_TIMEOUT", "30 weeks")
    with pytest.raises(errors.InvalidValueError, match=r"POLYACCEL_TIMEOUT.*'30 weeks'"):
        pa.init_distributed()
