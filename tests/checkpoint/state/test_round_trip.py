import argparse
import dataclasses
import datetime
import enum
import json
import random
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import deserialize, safe_open

import polyaccel
from polyaccel import PerRank, load_checkpoint, save_checkpoint
from polyaccel.checkpoint.format import datafile
from polyaccel.errors import InvalidTypeError, InvalidValueError
from tests.checkpoint.comparing import assert_identical
from tests.processes import python

DTYPES = [
    *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)),
    *map(np.dtype, ("f2", "f4", "f8", "c8", "c16", "M8[ns]", "m8[s]", "S3")),
    *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)),
    *map(np.dtype, (ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3b11fnuz, ml_dtypes.int4)),
]


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    polyaccel.set_backend("numpy")


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    array = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)
    views = [array, array.T, array[::-1], array[..., ::2]] if shape else [array]
    return views[draw(st.integers(0, len(views) - 1))]


TEXT = st.text(st.characters(exclude_categories=()), max_size=6)
KEYS = st.one_of(
    TEXT,
    st.sampled_from(["a", "a.b", "b", "0", "", "a#2", "__metadata__", "rank0/rng.numpy"]),
    st.integers(),
    st.booleans(),
    st.none(),
    st.binary(max_size=3),
    st.floats(allow_nan=False),
    st.tuples(st.integers(), TEXT),
)
LEAVES = st.one_of(
    arrays(),
    arrays(),
    KEYS,
    st.floats(),
    st.complex_numbers(),
    st.integers(-(2**200), 2**200),
    st.floats(width=32).map(np.float32),
    st.integers(0, 2**64 - 1).map(np.uint64),
    st.sets(KEYS, max_size=3),
    st.frozensets(st.integers(), max_size=3),
    st.datetimes() | st.dates() | st.times() | st.timedeltas(),
    st.fractions() | st.decimals(allow_nan=False),
)
TREES = st.recursive(
    LEAVES,
    lambda children: st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.lists(children, max_size=4).map(lambda items: deque(items, maxlen=5)),
        st.dictionaries(KEYS, children, max_size=4),
        st.dictionaries(KEYS, children, max_size=4).map(OrderedDict),
    ),
    max_leaves=12,
)


@settings(
    max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(state=TREES, blocking=st.booleans())
def test_any_tree_returns_bit_for_bit(tmp_path, state, blocking):
    save_checkpoint(tmp_path, state, blocking=blocking).wait()
    assert_identical(load_checkpoint(tmp_path), state)
    assert_identical(load_checkpoint(tmp_path, into=state, restore_rng=False), state)
    (data,) = tmp_path.glob("*.safetensors")
    assert deserialize(data.read_bytes())


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass(frozen=True)
class Config:
    colour: Colour
    folder: Path
    weights: np.ndarray


Pair = namedtuple("Pair", "left right")


def records(colour, number):
    return {
        "config": Config(colour, Path(f"/data/{number}"), np.full(2, number)),
        "args": argparse.Namespace(lr=number / 10, tags=["x"] * number),
        "space": SimpleNamespace(pair=Pair(number, np.float32(number))),
        "by_colour": {Colour.RED: np.full(1, number)},
        "counts": defaultdict(int, {f"word{number}": number}),
    }


def test_records_are_dicts_without_a_template_and_themselves_with_one(tmp_path):
    save_checkpoint(tmp_path, records(Colour.BLUE, 3))
    assert_identical(
        load_checkpoint(tmp_path),
        {
            "config": {"colour": "blue", "folder": Path("/data/3"), "weights": np.full(2, 3)},
            "args": {"lr": 0.3, "tags": ["x"] * 3},
            "space": {"pair": {"left": 3, "right": np.float32(3)}},
            "by_colour": {"red": np.full(1, 3)},
            "counts": {"word3": 3},
        },
    )
    template = records(Colour.RED, 1)
    loaded = load_checkpoint(tmp_path, into=template)
    assert repr(loaded) == repr(records(Colour.BLUE, 3))
    assert repr(template) == repr(records(Colour.RED, 1))


def test_uncommon_values(tmp_path):
    state = [
        Counter({30: 1, 80: 2}),
        range(1, 9, 2),
        bytearray(b"ab"),
        PureWindowsPath("C:/x"),
        uuid.UUID(int=5),
        np.dtype("float16"),
        np.array(["ab", "ü"]),
        np.array([True, False]),
        np.bool_(True),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        10**5000,
        "\ud83d\ude00",
        np.frombuffer(b"\x01\0\0\0\0\0\xf8\xff").item(),
    ]
    save_checkpoint(tmp_path, state)
    assert_identical(load_checkpoint(tmp_path), state)


def test_big_endian_arrays_keep_their_values(tmp_path):
    save_checkpoint(tmp_path, np.arange(3, dtype=">i4"))
    assert_identical(load_checkpoint(tmp_path), np.arange(3, dtype="<i4"))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (lambda: 0, "function"),
        (object(), "no pickles"),
        (np.array([None]), "object"),
        (np.ma.array([1], mask=[True]), "masked"),
        ({object(): 1}, "as a key"),
        (Config, "type"),
        ({Colour.RED: 1, "red": 2}, "two keys would be equal"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_its_path(tmp_path, value, reason):
    with pytest.raises(InvalidTypeError, match=rf"a\.1\.b: .*{reason}"):
        save_checkpoint(tmp_path / "new", {"a": [0, {"b": value}]})
    assert not (tmp_path / "new").exists()


def test_cycles_and_deep_nesting_are_refused(tmp_path):
    loop = {}
    loop["again"] = [loop]
    with pytest.raises(InvalidValueError, match=r"cycle: again\.0"):
        save_checkpoint(tmp_path, loop)
    deep = np.ones(1)
    for _ in range(100):
        deep = {1: deep}
    save_checkpoint(tmp_path, deep)
    assert_identical(load_checkpoint(tmp_path, into=deep), deep)
    with pytest.raises(InvalidValueError, match="deeper than 100"):
        save_checkpoint(tmp_path, [deep])


def test_the_safetensors_library_reads_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(datafile, "_FILE_TENSORS", 2)
    big = np.random.default_rng(0).random((3, datafile.BLOCK // 8 + 1))
    state = {"odd": np.arange(3, dtype="u1"), "model": {"big": big, "t": big[:, :2].T}}
    save_checkpoint(tmp_path, state)
    found = {}
    for file in tmp_path.glob("*.safetensors"):
        with safe_open(file, "np") as opened:
            found |= {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_identical(found["odd"], state["odd"])
    assert_identical(found["model.big"], big)
    assert_identical(found["model.t"], big[:, :2].T)
    assert_identical(load_checkpoint(tmp_path), state)


def test_a_tied_tensor_is_stored_once_and_stays_tied(tmp_path):
    weight = np.ones((300, 300))
    state = {"a": weight, "b": weight[:], "transposed": weight.T[:2]}
    save_checkpoint(tmp_path, state)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * weight.nbytes
    for loaded in (load_checkpoint(tmp_path), load_checkpoint(tmp_path, into=state)):
        assert loaded["a"] is loaded["b"]
        assert loaded["a"].flags.writeable and loaded["a"].flags.owndata
    untied = load_checkpoint(tmp_path, into={"a": weight.copy(), "b": weight.copy()})
    assert not np.shares_memory(untied["a"], untied["b"])


def test_generators_resume_in_place(tmp_path):
    def make(seed):
        return [random.Random(seed), np.random.RandomState(seed), np.random.default_rng(seed)]

    saved, fresh = make(1), make(2)
    save_checkpoint(tmp_path, saved)
    load_checkpoint(tmp_path, into=fresh)
    assert [rng.random() for rng in fresh] == [rng.random() for rng in saved]


def test_per_rank_on_one_rank(tmp_path):
    save_checkpoint(tmp_path, {"seen": PerRank(np.arange(2))})
    assert_identical(load_checkpoint(tmp_path), {"seen": [np.arange(2)]})
    loaded = load_checkpoint(tmp_path, into={"seen": PerRank(np.zeros(2, int))})
    assert_identical(loaded["seen"].value, np.arange(2))


def test_a_numpy_script_imports_no_framework_and_writes_strict_json(tmp_path):
    python(
        f"""
import sys, numpy, polyaccel
state = {{"w": numpy.ones(2), "best": float("inf")}}
polyaccel.save_checkpoint({str(tmp_path)!r}, state)
polyaccel.load_checkpoint({str(tmp_path)!r}, into=state)
assert not {{"torch", "jax", "tensorflow"}} & set(sys.modules)
"""
    )
    json.loads((tmp_path / "polyaccel-manifest.json").read_text(), parse_constant=pytest.fail)


def test_dicts_that_look_like_parts_of_the_manifest(tmp_path):
    file = {"header_checksum": "0", "tensors": [np.ones(2), {"tensor": "a"}, [1.0, True]]}
    state = {"a": np.zeros(3), "node": {"tensor": "a"}, "file": file, "long": list(range(2500))}
    save_checkpoint(tmp_path, state)
    assert_identical(load_checkpoint(tmp_path), state)
