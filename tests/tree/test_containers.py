import collections
import collections.abc
import dataclasses
import enum
import types
import typing

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polyaccel
from polyaccel import errors, tree
from tests.tensors.natives import DIRECTIONS, assert_same_bits, make, read

Pair = collections.namedtuple("Pair", "x label")


class Typed(typing.NamedTuple):
    x: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object

    def __post_init__(self):
        object.__setattr__(self, "note", "kept")


@dataclasses.dataclass(slots=True)
class Late:
    x: object = dataclasses.field(init=False)
    never_set: object = dataclasses.field(init=False)


@attrs.frozen
class Attrs:
    _x: object


class OwnInit(dict):
    def __init__(self, note, x):
        super().__init__(x=x)
        self.note = note


class OwnOrdered(collections.OrderedDict):
    def __init__(self, note, x):
        super().__init__(x=x)
        self.note = note


class SelfDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class GetattrDict(dict):
    __getattr__ = dict.__getitem__


class Mirrored(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.x = x


class OwnList(list):
    def __init__(self, note, x):
        super().__init__([x])
        self.note = note


class Store(collections.abc.MutableMapping):
    def __init__(self, x):
        self.inner = {"deep": {"x": x}}
        self.note = "kept"

    def __getitem__(self, key):
        return self.inner["deep"][key]

    def __setitem__(self, key, value):
        self.inner["deep"][key] = value

    def __delitem__(self, key):
        del self.inner["deep"][key]

    def __iter__(self):
        return iter(self.inner["deep"])

    def __len__(self):
        return len(self.inner["deep"])


def late(x):
    record = Late()
    record.x = x
    return record


def item(container):
    return container["x"]


def first(container):
    return container[0]


def attribute(container):
    return container.x


CONTAINERS = {
    "dict": (lambda x: {"x": x}, item),
    "list": (lambda x: [x], first),
    "tuple": (lambda x: (x,), first),
    "namedtuple": (lambda x: Pair(x, "a"), attribute),
    "NamedTuple": (Typed, attribute),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x), item),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), item),
    "deque": (lambda x: collections.deque([x], maxlen=3), first),
    "UserDict": (lambda x: collections.UserDict(x=x), item),
    "UserList": (lambda x: collections.UserList([x]), first),
    "ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), item),
    "mappingproxy": (lambda x: types.MappingProxyType({"x": x}), item),
    "SimpleNamespace": (lambda x: types.SimpleNamespace(x=x, note="kept"), attribute),
    "frozen dataclass": (Frozen, attribute),
    "init=False": (late, attribute),
    "attrs": (Attrs, lambda record: record._x),
    "dict with its own __init__": (lambda x: OwnInit("kept", x), item),
    "OrderedDict with its own __init__": (lambda x: OwnOrdered("kept", x), item),
    "dict that is its own __dict__": (lambda x: SelfDict(x=x), attribute),
    "dict with __getattr__": (lambda x: GetattrDict(x=x), attribute),
    "dict mirrored in attributes": (Mirrored, attribute),
    "list with its own __init__": (lambda x: OwnList("kept", x), first),
    "custom mapping": (Store, item),
}


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_every_container_keeps_its_type_and_attributes(source, target):
    polyaccel.set_backend(target, "cpu")
    values = np.arange(3, dtype=np.float32)
    for name, (wrap, unwrap) in CONTAINERS.items():
        leaf = make(source, values)
        before = wrap(leaf)
        after = polyaccel.to_device(before)
        assert type(after) is type(before), name
        assert_same_bits(read(target, unwrap(after)), values)
        assert unwrap(before) is leaf, name
        for extra in ("note", "maxlen", "default_factory", "label"):
            if type(before) is not GetattrDict and hasattr(before, extra):
                assert getattr(after, extra) == getattr(before, extra), name


@pytest.mark.parametrize("kind", [set, frozenset])
def test_sets_hold_the_moved_tensors(kind):
    import torch

    polyaccel.set_backend("torch", "cpu")
    moved = polyaccel.to_device(kind([torch.ones(2)]), dtype="bf16")
    assert type(moved) is kind
    assert [tensor.dtype for tensor in moved] == [torch.bfloat16]
    with pytest.raises(errors.InvalidTypeError, match="not hashable"):
        polyaccel.to_numpy(moved)


def test_other_values_pass_through(framework):
    colour = enum.Enum("Colour", "RED")
    values = ["text", b"bytes", 1, 2.5, True, None, range(3), colour.RED, Frozen, object()]
    values += [np.array(["a"]), np.array([{}]), np.array(["2020"], "datetime64[Y]"), np.str_("a")]
    for before, after in zip(values, polyaccel.to_device(values), strict=True):
        assert after is before


def test_one_object_met_twice_gives_one_result(framework):
    weight = np.ones(2, np.float32)
    shared = [weight]
    moved = polyaccel.to_device({"a": weight, "b": shared, "c": shared}, copy=True)
    assert moved["a"] is moved["b"][0]
    assert moved["b"] is moved["c"]
    assert moved["a"] is not weight


def test_a_much_shared_tree_is_walked_once(framework):
    nested = [np.ones(1, np.float32)]
    for _ in range(60):  # 2**60 paths.
        nested = [nested, nested]
    moved = polyaccel.to_device(nested)
    assert moved[0] is moved[1]


@pytest.mark.parametrize("call", [polyaccel.to_device, polyaccel.to_numpy, tree.flatten])
def test_cycles_and_deep_nesting_are_refused(call):
    polyaccel.set_backend("numpy")
    loop = {"items": []}
    loop["items"] += [types.SimpleNamespace(back=loop), loop]
    with pytest.raises(errors.InvalidValueError, match="cycle"):
        call(loop)
    deep = 0
    for _ in range(100):
        deep = [deep]
    call(deep)
    with pytest.raises(errors.InvalidValueError, match="deeper than 100"):
        call([deep])


def test_paths_name_keys_fields_and_positions():
    flat = tree.flatten({"a": [Pair(1, 2)], 3: Frozen(None)})
    assert list(map(tree.format_path, flat.paths())) == ["a[0].x", "a[0].label", "[3].x"]


def test_an_object_with_its_own_in_place_to_is_moved_as_a_copy():
    import torch

    class Graph:
        def __init__(self):
            self.edges = torch.ones(2)

        def to(self, device):
            self.edges = self.edges.to("meta" if device.type == "cpu" else device)

    polyaccel.set_backend("torch", "cpu")
    graph = Graph()
    assert polyaccel.to_device([graph])[0].edges.is_meta
    assert not graph.edges.is_meta


def test_torch_containers():
    import torch
    from torch.nn.utils import rnn

    polyaccel.set_backend("torch", "cpu")
    packed = rnn.pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    batch = {"packed": packed, "max": torch.ones(2, 2).max(0), "shape": torch.Size([2])}
    moved = polyaccel.to_device(batch, dtype="float16", copy=True)
    assert moved["packed"].batch_sizes is packed.batch_sizes
    assert rnn.pad_packed_sequence(moved["packed"])[1].tolist() == [1, 3]
    assert moved["packed"].data.dtype == moved["max"].values.dtype == torch.float16
    assert moved["shape"].numel() == 2


def test_transformers_containers_are_moved_without_changing_the_input():
    import torch
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutput

    polyaccel.set_backend("torch", "cpu")
    encoding = BatchEncoding({"mask": torch.ones(2)}, n_sequences=1)
    moved, output = polyaccel.to_device(
        [encoding, CausalLMOutput(logits=torch.ones(2))], dtype="bf16"
    )
    assert (type(moved), moved.mask.dtype, moved.n_sequences) == (BatchEncoding, torch.bfloat16, 1)
    assert encoding.mask.dtype == torch.float32
    assert output.logits is output["logits"]
    assert output.logits.dtype == torch.bfloat16


def test_a_class_registered_with_jax_is_opened_by_its_own_rules():
    import jax

    class Box:
        def __init__(self, inside, label):
            self.inside, self.label = inside, label

        def open(self):  # With no method, it would be moved as a plain record.
            return self.inside

    polyaccel.set_backend("jax", "cpu")
    box = Box({"z": np.ones(1, np.float32), "a": None}, "kept")
    assert polyaccel.to_device(box) is box
    jax.tree_util.register_pytree_node(
        Box, lambda box: ((box.inside,), box.label), lambda label, new: Box(*new, label)
    )
    moved = polyaccel.to_device(box)
    assert (moved.label, list(moved.inside)) == ("kept", ["z", "a"])
    assert isinstance(moved.inside["z"], jax.Array)


@st.composite
def arrays(draw):
    dtype = np.dtype(draw(st.sampled_from(["f4", "f2", "bfloat16", "i4", "u1", "i2", "c8"])))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)


# A plan is an array, or (container's name, plan), or a list of plans.
PLANS = st.recursive(
    arrays(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(st.sampled_from([*CONTAINERS]), inner),
    max_leaves=6,
)


def build(plan, source):
    if isinstance(plan, list):
        return [build(part, source) for part in plan]
    if isinstance(plan, tuple):
        return CONTAINERS[plan[0]][0](build(plan[1], source))
    return make(source, plan)


def compare(plan, before, after, target):
    if isinstance(plan, np.ndarray):
        assert_same_bits(read(target, after), plan)
        return
    assert type(after) is type(before)
    if isinstance(plan, list):
        for parts in zip(plan, before, after, strict=True):
            compare(*parts, target)
    else:
        unwrap = CONTAINERS[plan[0]][1]
        compare(plan[1], unwrap(before), unwrap(after), target)


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(plan=PLANS)
def test_random_trees_arrive_bit_for_bit(source, target, plan):
    polyaccel.set_backend(target, "cpu")
    before = build(plan, source)
    after = polyaccel.to_device(before)
    compare(plan, before, after, target)
    compare(plan, before, polyaccel.to_numpy(after), "numpy")
