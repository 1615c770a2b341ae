"""The packing behind `non_blocking=True`, with ordinary memory in place of pinned."""

import random
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

import polyaccel
from polyaccel.plugin import Placement
from polyaccel.tensors import placement
from polyaccel.tensors.movers import ToDevice
from polyaccel.tree import map_once


@pytest.fixture
def send(monkeypatch):
    import torch

    from polyaccel_torch import upload

    buffers = []

    def staging(count, dtype):
        buffers.append(torch.empty(count, dtype=dtype))
        return buffers[-1]

    monkeypatch.setattr(upload, "_staging", staging)
    monkeypatch.setattr(upload, "FEWEST_PACKED", 2)
    monkeypatch.setattr(upload, "PIECE_BYTES", 40_000)
    backend = polyaccel.set_backend("torch", "cpu")
    to = Placement(backend.row, backend.device, non_blocking=True)
    mover = ToDevice(backend, to)

    mover.add_native_type(torch.Tensor)

    def send(tree):
        way = partial(upload.upload, device=to.device)
        sent = placement._upload_flat(tree, mover, way)
        return sent or map_once(mover, tree, seen=placement._upload(tree, mover, way)), buffers

    return send


def test_small_tensors_share_one_buffer_per_dtype_and_large_ones_go_in_pieces(send):
    import torch

    tensors = [torch.rand(size) for size in [(), (3,), (2, 5), (0, 2), (150, 150)]]
    tensors += [torch.arange(3), torch.tensor([True]), torch.rand(2, 3).T]
    tensors += [torch.nn.Parameter(torch.rand(2))]
    sent, buffers = send({"tensors": tensors, "again": tensors[1], "array": np.full(2, 0.5)})
    for before, after in zip(tensors, sent["tensors"], strict=True):
        assert type(after) is type(before)
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert after.data_ptr() % 16 == 0
    assert sent["again"] is sent["tensors"][1]
    assert sent["array"].tolist() == [0.5, 0.5]
    assert len(buffers) == 3 + 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(20))
def test_any_mixture_arrives_whole_and_in_order(send, seed):
    import torch

    rng = random.Random(seed)
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128]
    unusual = [
        lambda x: x.to_sparse(),
        lambda x: x.transpose(0, -1),
        lambda x: x.conj(),
        lambda x: x.float().requires_grad_(),
        lambda x: torch.quantize_per_tensor(x.float(), 0.5, 0, torch.qint8),
    ]
    tensors = []
    for _ in range(40):
        shape = [rng.choice([0, 1, 2, 3, 8, 31]) for _ in range(rng.randrange(4))]
        tensor = (torch.randn(shape, dtype=torch.complex128) * 3).to(rng.choice(dtypes))
        tensors.append(rng.choice(unusual)(tensor) if rng.random() < 0.2 else tensor)
    sent, _ = send(tensors)
    torch.testing.assert_close(sent, tensors, rtol=0, atol=0)
    for before, after in zip(tensors, sent, strict=True):
        assert after.requires_grad == before.requires_grad
        if before.layout is torch.strided and before.numel():
            assert after.data_ptr() % 16 == 0 and after.is_contiguous() == before.is_contiguous()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize("shape", [(2, 4), (1, 3)])
@pytest.mark.parametrize("kind", ["csr", "nested", "mkldnn"])
def test_a_tensor_that_cannot_be_packed_arrives_with_the_others(send, kind, shape, position):
    import torch

    tensors = [torch.rand(shape) for _ in range(4)]
    tensors[position] = unusual = {
        "csr": torch.Tensor.to_sparse_csr,
        "nested": lambda x: torch.nested.nested_tensor(list(x)),
        "mkldnn": torch.Tensor.to_mkldnn,
    }[kind](tensors[position])
    sent, _ = send(tensors)
    assert sent.pop(position) is unusual
    torch.testing.assert_close(sent, [x for x in tensors if x is not unusual], rtol=0, atol=0)


def test_a_failed_copy_is_not_tried_again(send, monkeypatch):
    import torch

    from polyaccel_torch import upload

    monkeypatch.setattr(upload, "_staging", Mock(side_effect=RuntimeError("out of memory")))
    with pytest.raises(RuntimeError, match="out of memory"):
        send([torch.rand(4) for _ in range(8)])


@pytest.mark.parametrize("shape", [(4,), (2, 3)])
def test_changing_one_packed_tensor_leaves_the_others_gradients_alone(send, shape):
    import torch

    (x, y), _ = send([torch.full((4,), 2.0), torch.ones(shape)])
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * x).sum()
    y.add_(1)
    loss.backward()
    assert weight.grad.tolist() == [2] * 4


@pytest.mark.parametrize("shape", [(4,), (2, 4), (3,), (), (1, 1, 8)])
def test_tensors_of_one_shape_keep_their_values_and_alignment(send, shape):
    import torch

    tensors = [torch.rand(shape) for _ in range(7)]
    sent, buffers = send(tensors)
    torch.testing.assert_close(sent, tensors, rtol=0, atol=0)
    assert [tensor.data_ptr() % 16 for tensor in sent] == [0] * 7
    assert {tensor.untyped_storage().data_ptr() for tensor in sent} == {buffers[0].data_ptr()}


@pytest.mark.parametrize(("setting", "turned", "pieces"), [("1", 0, 3), ("1", 1, 0), ("0", 0, 0)])
def test_a_checkpoint_is_loaded_in_pieces_if_asked(send, monkeypatch, setting, turned, pieces):
    import torch

    from polyaccel_torch import upload

    _, buffers = send({})
    waits = []
    stream = type("Stream", (), {"synchronize": lambda _: waits.append(len(buffers))})()
    monkeypatch.setenv("POLYACCEL_PINNED_CHECKPOINTS", setting)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    values, target = torch.randn(170, 170), torch.zeros(170, 170)
    assert torch.equal(upload.load_into(target.T if turned else target, values), values)
    assert (len(buffers), waits) == (pieces, [pieces] if pieces else [])
