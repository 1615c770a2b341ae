import numpy as np

import polyaccel as pa
from polyaccel.registry.dispatch import framework_of


def test_on_one_rank_nothing_is_wrapped_and_a_global_batch_is_placed(framework):
    params = pa.to_device({"w": np.ones(2)})
    assert pa.data_parallel(params) is params
    assert pa.unwrap(params) is params
    with pa.no_sync(params):
        batch = pa.global_batch({"x": np.arange(3)})
    assert framework_of(batch["x"]).name == framework
    assert pa.to_numpy(batch)["x"].tolist() == [0, 1, 2]


def test_unwrap_removes_nested_wrappers_but_not_a_child_named_module():
    import torch

    model = torch.nn.ModuleDict({"module": torch.nn.Linear(1, 1)})
    wrapped = torch.compile(torch.nn.DataParallel(model), backend="eager")
    assert pa.unwrap(wrapped) is model
    assert pa.unwrap(model) is model
    assert pa.unwrap({"generator": wrapped})["generator"] is model
