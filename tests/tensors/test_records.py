"""Batches in classes that are no standard container."""

import argparse
import dataclasses
import logging
import pathlib
from collections import OrderedDict

import numpy as np
import pytest

import polyaccel as pa
from polyaccel import errors
from polyaccel.registry.dispatch import framework_of


class Plain:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def pin_memory(self):
        return self


class Slotted:
    __slots__ = ("unset", "x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


class WithMethods(Plain):
    def __len__(self):
        return 1

    def total(self):
        return self.x.sum()


def pydantic_record(**fields):
    import pydantic

    class Batch(pydantic.BaseModel, frozen=True, extra="allow"):
        x: object

    return Batch(**fields)


def msgspec_record(**fields):
    import msgspec

    return msgspec.defstruct("Batch", list(fields), frozen=True)(**fields)


def config_dict(**fields):
    from ml_collections import ConfigDict

    return ConfigDict(fields)


RECORDS = [Plain, Slotted, argparse.Namespace, pydantic_record, msgspec_record]


@pytest.mark.parametrize("make", RECORDS)
def test_a_record_moves_and_comes_back(framework, make):
    batch = make(x=np.full(2, 0.5, np.float32), y=[{"label": np.array([301], np.int32)}])
    moved = pa.to_device([batch], dtype="float16")[0]
    assert type(moved) is type(batch)
    assert framework_of(moved.x).name == framework_of(moved.y[0]["label"]).name == framework
    assert batch.x.dtype == np.float32
    back = pa.to_numpy(moved)
    assert (back.x.dtype, back.x.tolist()) == (np.float16, [0.5, 0.5])
    assert (back.y[0]["label"].dtype, back.y[0]["label"].tolist()) == (np.int32, [301])


@pytest.mark.parametrize("make", [WithMethods, config_dict])
def test_an_object_with_methods_has_its_tensors_moved(make):
    import torch

    pa.set_backend("torch", "cpu")
    batch = make(x=torch.ones(2), y=torch.tensor([301]))
    moved = pa.to_device(batch, dtype="bf16")
    assert (moved.x.dtype, moved.y.dtype) == (torch.bfloat16, torch.int64)
    assert batch.x.dtype == torch.float32


def test_objects_with_nothing_to_move_are_not_copied():
    import scipy.sparse
    import torch

    pa.set_backend("torch", "cpu")
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    things = [
        *(pathlib.Path("a"), logging.getLogger("a"), scipy.sparse.eye(2).tocsr(), np, len, Plain),
        *(WithMethods(np.ones(1), None), torch.optim.lr_scheduler.StepLR(optimizer, 1)),
        *(Plain("text", 1), ValueError(1), lambda: None),
    ]
    for thing, moved in zip(things, pa.to_device(things, dtype="bf16"), strict=True):
        assert moved is thing
    in_place = Plain(torch.ones(1), 2)
    assert pa.to_device(in_place) is in_place


def test_tensors_beside_a_containers_fields_move_too():
    import torch

    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

        def __post_init__(self):
            self.masks = [self.x * 2]

    pa.set_backend("torch", "cpu")
    batch, mapping = Batch(torch.ones(1)), OrderedDict(x=torch.ones(1))
    mapping.extra = torch.ones(1)
    moved, moved_mapping = pa.to_device((batch, mapping), dtype="bf16")
    assert moved.masks[0].dtype == moved_mapping.extra.dtype == torch.bfloat16
    assert batch.masks[0].dtype == mapping.extra.dtype == torch.float32


def test_a_data_set_is_not_copied_and_says_that_its_tensors_stay(caplog):
    import torch

    pa.set_backend("torch", "cpu")
    data = torch.utils.data.TensorDataset(torch.ones(3))
    assert pa.to_device(data, dtype="bf16") is data
    assert "TensorDataset is no record" in caplog.text


def test_a_record_that_holds_itself_is_refused():
    pa.set_backend("numpy")
    batch = Plain(np.ones(1), None)
    batch.y = batch
    with pytest.raises(errors.InvalidValueError, match="refers back to itself"):
        pa.to_device(batch, dtype="float16")


@pytest.mark.integration
def test_dtype_spares_the_integers_in_other_libraries_batches():
    import torch
    from mmengine.structures import InstanceData
    from tensordict import TensorDict
    from torch_geometric.data import Batch, Data
    from transformers import BatchEncoding, BatchFeature

    pa.set_backend("torch", "cpu")
    fields = {"x": torch.ones(1), "y": torch.tensor([301])}
    batches = [Data(**fields), Batch.from_data_list([Data(**fields)]), InstanceData(**fields)]
    for batch in [*batches, TensorDict(fields), BatchEncoding(fields), BatchFeature(fields)]:
        moved = pa.to_device(batch, dtype="bf16")
        x, y, before = (
            getattr(one, key, None) if any(batch is b for b in batches) else one[key]
            for one, key in ((moved, "x"), (moved, "y"), (batch, "x"))
        )
        assert (x.dtype, before.dtype) == (torch.bfloat16, torch.float32), type(batch)
        assert (y.dtype, y.tolist()) == (torch.int64, [301]), type(batch)


@pytest.mark.parametrize("signature", ["device", "dtype", "anything"])
def test_dtype_spares_the_integers_whatever_an_objects_own_to_takes(signature):
    import torch

    def moved(self, *args, **kwargs):
        return type(self)(*(tensor.to(*args, **kwargs) for tensor in (self.x, self.y)))

    to = {
        "device": lambda self, device: moved(self, device),
        "dtype": lambda self, device=None, dtype=None: moved(self, device, dtype),
        "anything": moved,
    }[signature]
    pa.set_backend("torch", "cpu")
    batch = type("Batch", (Plain,), {"to": to})(torch.ones(1), torch.tensor([301]))
    result = pa.to_device(batch, dtype="bf16")
    assert (result.x.dtype, result.y.dtype) == (torch.bfloat16, torch.int64)
    assert result.y.tolist() == [301]


def test_a_config_passes_through_unresolved():
    from omegaconf import OmegaConf

    pa.set_backend("numpy")
    config = OmegaConf.create({"lr": "???", "layers": ["${nowhere}"]})
    assert pa.to_device({"config": config})["config"] is pa.to_numpy(config) is config
