"""`into`, `strict` and `mapping`, and the random state."""

import random

import numpy as np
import pytest

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.errors import (
    CheckpointDamagedError,
    CheckpointMismatchError,
    InvalidTypeError,
    InvalidValueError,
)
from polyaccel.tree import map_leaves
from tests.checkpoint.comparing import assert_identical

W = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.array([7, 8], np.float32)


@pytest.fixture
def path(tmp_path, fresh_selection):
    polyaccel.set_backend("numpy")
    state = {"model": {"fc": {"w": W, "b": B}}, "moments": [W * 100], "step": 5, "log": [1.0, 0.5]}
    return save_checkpoint(tmp_path / "saved", state).path


def model(**changes):
    leaves = {"w": np.zeros_like(W), "b": np.zeros_like(B)} | changes
    return {"model": {"fc": {key: leaf for key, leaf in leaves.items() if leaf is not ...}}}


class Box:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Refusing(Box):
    def load_state_dict(self, state):
        raise ValueError("other data")


def test_a_partial_load_reads_only_that_part(path, tmp_path):
    (file,) = (tmp_path / "saved").glob("*.safetensors")
    file.write_bytes(file.read_bytes().replace((W * 100).tobytes(), bytes(W.nbytes)))
    assert_identical(load_checkpoint(path, into=model()), model(w=W, b=B))
    with pytest.raises(CheckpointDamagedError, match=rf"{file.name}.*moments\.0"):
        load_checkpoint(path)


def test_plain_values_take_what_was_saved(path):
    loaded = load_checkpoint(path, into={"step": 0, "log": [], "moments": None})
    assert_identical(loaded, {"step": 5, "log": [1.0, 0.5], "moments": [W * 100]})


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (model(w=W.T), r"model\.fc\.w has shape \(3, 2\) here, and was saved with \(2, 3\)"),
        (model(w=W.astype("f2")), "is float16 here, and was saved as float32"),
        (model(w=W.astype("i4")), "is int32 here"),
        (model(extra=B), r"missing from the checkpoint: model\.fc\.extra"),
        (model(b=...), r"left over in the checkpoint: model\.fc\.b"),
        ({"modle": B}, "missing from the checkpoint: modle\n.*not asked for: model"),
        ({"model": B}, "is a tensor here, and was saved as a dict"),
        ({"step": {"a": B}}, "is a dict here, and was saved as a"),
        ({"moments": [W, W]}, r"moments\.1"),
        ({"step": object()}, "Use None"),
    ],
)
def test_a_mismatch_is_named(path, template, message):
    with pytest.raises(CheckpointMismatchError, match=message):
        load_checkpoint(path, into=template)


def test_a_load_that_is_not_strict_reports_the_differences(path, caplog):
    template = model(w=np.zeros((2, 3), "f2"), b=..., extra=B + 1)
    loaded = load_checkpoint(path, into=template, strict=False)
    assert_identical(loaded, model(w=W.astype("f2"), b=..., extra=B + 1))
    (record,) = caplog.records
    assert (record.missing, record.left_over) == (["model.fc.extra"], ["model.fc.b"])
    assert "model.fc.w (float32 to float16)" in record.getMessage()
    with pytest.raises(CheckpointMismatchError, match="shape"):
        load_checkpoint(path, into=model(w=W.T), strict=False)


def test_flat_and_nested_keys_match_each_other(path, tmp_path):
    flat = load_checkpoint(path, into={"model": {"fc.w": W * 0, "fc.b": B * 0}})
    assert_identical(flat, {"model": {"fc.w": W, "fc.b": B}})
    save_checkpoint(tmp_path / "flat", {"model.fc.w": W, "model.fc.b": B, "list.0": B})
    loaded = load_checkpoint(tmp_path / "flat", into=model() | {"list": [B * 0]})
    assert_identical(loaded, model(w=W, b=B) | {"list": [B]})


REST = {"moments": None, "step": None, "log": None}


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({"model": "net"}, {"net": {"fc": {"w": W, "b": B}}}),
        ({"model.fc": ""}, {"w": W, "b": B}),
        ({"model.fc.b": None}, {"model": {"fc": {"w": W}}}),
        ({"model.*.w": ("model.*.k", (1, 0))}, {"model": {"fc": {"b": B, "k": W.T}}}),
        (
            {"model.fc.w": "model.fc.b", "model.fc.b": "model.fc.w"},
            {"model": {"fc": {"b": W, "w": B}}},
        ),
        ({"model": None, "model.fc.b": "bias"}, {"bias": B}),
        ({"": "old"}, {"old": {"model": {"fc": {"w": W, "b": B}}}}),
    ],
)
def test_mapping_renames_drops_and_transposes(path, mapping, expected):
    np.testing.assert_equal(load_checkpoint(path, mapping=REST | mapping), expected)
    template = map_leaves(np.zeros_like, expected)
    assert_identical(load_checkpoint(path, into=template, mapping=REST | mapping), expected)


def test_mapping_may_be_a_function_of_each_leaf(path):
    def rule(name):
        return {"model.fc.w": ("params.kernel", (1, 0)), "model.fc.b": "params.bias"}.get(name)

    loaded = load_checkpoint(path, into={"params": {"kernel": W.T * 0, "bias": B}}, mapping=rule)
    assert_identical(loaded, {"params": {"kernel": W.T, "bias": B}})


@pytest.mark.parametrize(
    ("mapping", "error", "message"),
    [
        ({"modle": "net"}, CheckpointMismatchError, "'modle'.*does not have"),
        ({"model.fc.w": "model.fc.b"}, CheckpointMismatchError, "two entries"),
        ({"model.fc.w": ("w", (0, 0))}, CheckpointMismatchError, r"shape \(2, 3\)"),
        ({"step": ("s", (0,))}, CheckpointMismatchError, "no tensor"),
        ({"step": 3}, InvalidTypeError, "Give a new name"),
        ({"step": "*"}, InvalidValueError, r"more \*"),
        (["step"], InvalidTypeError, "dict or a function"),
    ],
)
def test_a_wrong_mapping_is_refused(path, mapping, error, message):
    with pytest.raises(error, match=message):
        load_checkpoint(path, mapping=mapping)


def test_an_object_with_a_state_dict_may_grow(path):
    saved = Box(best=B, buffer=W, history=[B, B], seen={"a": 1}, later=3)
    save_checkpoint(path, {"box": saved})
    fresh = Box(best=None, buffer=np.zeros(0), history=[], seen={"z": 9})
    assert load_checkpoint(path, into={"box": fresh})["box"] is fresh
    assert_identical(fresh.state, saved.state)
    for wrong in (Box(best=W), Box(other=1)):
        with pytest.raises(CheckpointMismatchError, match=r"box\.(best|other)"):
            load_checkpoint(path, into={"box": wrong})


def test_an_object_that_refuses_its_state_leaves_the_others_unchanged(path):
    save_checkpoint(path, [Box(w=W), Box(n=1), Box(n=1)])
    boxes = [Box(w=W * 0), Box(n=0), Refusing(n=0)]
    with pytest.raises(ValueError, match="other data"):
        load_checkpoint(path, into=boxes)
    assert_identical([box.state for box in boxes], [{"w": W * 0}, {"n": 0}, {"n": 0}])


@pytest.mark.parametrize(
    ("options", "restored"),
    [
        ({"into": {"a": 0, "b": 0}}, True),
        ({"into": {"c": 0, "b": 0}, "mapping": {"a": "c"}}, True),
        ({"into": {"a": 0}, "restore_rng": True}, True),
        ({"into": {"a": 0}}, False),
        ({"into": {"a": 0}, "mapping": {"b": None}}, False),
        ({"into": {"a": 0, "b": 0}, "restore_rng": False}, False),
        ({}, False),
    ],
)
def test_the_random_state_returns_only_on_a_resume(path, options, restored):
    save_checkpoint(path, {"a": 1, "b": 2})
    expected = random.random(), np.random.random()
    load_checkpoint(path, **options)
    assert ((random.random(), np.random.random()) == expected) is restored


def test_another_frameworks_random_state_is_not_restored(path, caplog):
    polyaccel.set_backend("torch", "cpu")
    box = Box(n=1)
    save_checkpoint(path, {"box": box})
    polyaccel.set_backend("numpy")
    box.state = {"n": 2}
    with pytest.raises(CheckpointMismatchError, match="saved by torch on cpu"):
        load_checkpoint(path, into={"box": box}, restore_rng=True)
    assert box.state == {"n": 2}
    load_checkpoint(path, into={"box": box})
    assert "random state was not restored" in caplog.text
