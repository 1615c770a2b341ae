"""One process's offloading, against the plain model on the host. test_offload.py runs these."""

import contextlib
import copy
import gc
import io
import os
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import polyaccel as pa
from polyaccel.errors import InvalidValueError, UnsupportedError
from polyaccel_torch.offload import link, schedule
from tests.training.layouts.kit import (
    ROWS,
    TOKENS,
    Net,
    assert_same_state,
    assert_same_weights,
    language_loss,
    language_model,
    plain_steps,
    square_loss,
    train,
    train_alone,
)
from tests.training.layouts.ordinary_checks import Encoder, encoded, penalised

DEVICE = os.environ.get("OFFLOAD_FROM", "simnpu")
MB = 2**20
simulated = pytest.mark.skipif(DEVICE != "simnpu", reason="needs a device of a chosen size")


@pytest.fixture(autouse=True, params=[link.Link, link.StreamLink])
def offloading(monkeypatch, request):
    """simnpu's row has no streams, but its module has their calls, so it can take both links."""
    pa.set_backend("torch", DEVICE)
    monkeypatch.setattr(schedule, "link_to", lambda row, device: request.param(device))
    monkeypatch.setenv("POLYACCEL_PARALLEL", "offload")


@pytest.fixture
def capacity(monkeypatch):
    def limit(nbytes):
        gc.collect()
        torch.simnpu.reset_peak_memory_stats()
        monkeypatch.setattr(torch.simnpu.settings, "capacity", int(nbytes))

    return limit


class Traffic(TorchDispatchMode):
    """Counts the bytes that go each way, and lists the copies and the products in their order."""

    def __init__(self):
        super().__init__()
        self.up = self.down = 0
        self.order = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        source = {torch.ops.aten.copy_.default: 1, torch.ops.aten._to_copy.default: 0}.get(op)
        if source is not None and args[source].is_cpu != result.is_cpu:
            self.up += result.nbytes * (not result.is_cpu)
            self.down += result.nbytes * result.is_cpu
            self.order.append("down" if result.is_cpu else "up")
        elif op is torch.ops.aten.mm.default:
            self.order.append("mm")
        return result


def llama(**changes):
    """50 MiB, in 12 blocks."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12}
    return language_model("llama", head_dim=64, num_key_value_heads=4, **sizes | changes)


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def stack(depth=8, width=256):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


@simulated
def test_a_llama_of_twice_the_memory_trains_and_generates(capacity, monkeypatch):
    capacity(24 * MB)
    plain, tokens = llama(), TOKENS[:2]
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError) as caught:
        patch.delenv("POLYACCEL_PARALLEL")
        pa.parallelize(plain)
    for part in ("Tried to allocate", "weights want 48.10 MiB", "=offload", "=shard", "=bf16"):
        assert part in str(caught.value)
    del caught
    model = train(pa.parallelize(llama()), language_loss, tokens.repeat(4, 1)[:8, :2])
    assert_same_weights(model, train_alone(plain, language_loss, tokens.repeat(4, 1)[:8, :2]), 1e-4)
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    got = model.generate(tokens.to(model.device), **options)
    assert got.device == pa.get_device()
    assert torch.equal(got.cpu(), plain.generate(tokens, **options))


@simulated
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_no_weight_or_cast_stays_for_the_backward_pass(capacity, precision, frozen, recompute):
    plain = stack(24)
    plain[1:].requires_grad_(not frozen)
    capacity(size_of(plain) / 3)
    model, rows = pa.parallelize(copy.deepcopy(plain), recompute=recompute), torch.randn(2, 256)
    with Traffic() as traffic:
        with pa.autocast(precision):
            loss = square_loss(model, rows)
        loss.backward()
    with torch.autocast("cpu", enabled=precision == "bf16"):
        wanted = square_loss(plain, rows)
    wanted.backward()
    grads = [[parameter.grad for parameter in each.parameters()] for each in (model, plain)]
    torch.testing.assert_close(*grads, atol=0, rtol=1e-5)
    assert traffic.down == sum(p.nbytes for p in plain.parameters() if p.requires_grad)
    assert traffic.up <= 2 * size_of(plain) + rows.nbytes + recompute * size_of(plain[0])


def test_the_next_block_is_fetched_before_this_one_computes():
    model = pa.parallelize(stack(5).requires_grad_(False))
    rows = pa.to_device(torch.randn(2, 256)).requires_grad_()
    with Traffic() as forward:
        loss = model(rows).sum()
    with Traffic() as backward:
        loss.backward()
    assert forward.order == ["up", *["up", "mm"] * 4, "mm"]
    assert backward.order == ["mm", *["up", "mm"] * 3, "mm"]  # The last two blocks have stayed.


def test_what_was_fetched_for_a_block_that_did_not_run_is_freed():
    class Skips(nn.Sequential):
        def forward(self, x):
            return nn.Sequential(*list(self)[::2])(x)

    model, rows = pa.parallelize(Skips(*stack(8))), pa.to_device(torch.ones(2, 256))
    rows @ rows.T  # A GPU's first product takes memory for good.
    gc.collect()
    pa.empty_cache()
    before = pa.memory_stats().allocated
    with torch.no_grad():
        model(rows)
    assert pa.memory_stats().allocated == before


@simulated
def test_inference_keeps_what_fits_and_training_frees_it(capacity):
    model, rows = stack(16), pa.to_device(torch.randn(2, 256))
    block = size_of(model[0])
    capacity(12 * block)
    model = pa.parallelize(model)
    with torch.inference_mode():
        model(rows), model(rows)
        with Traffic() as traffic:
            model(rows)
    assert traffic.up == 8 * block  # Two blocks stream, and a tenth of the device stays free.
    with torch.no_grad():
        model(pa.to_device(torch.randn(600, 256)))  # Larger activations make room for themselves.
        model(rows)
    assert pa.memory_stats().allocated > 8 * block
    pa.empty_cache()
    assert pa.memory_stats().allocated < block
    with torch.no_grad():
        model(rows)
    model(rows).sum().backward()
    assert pa.memory_stats().allocated < block


def _load(model, tmp_path):
    pa.save_checkpoint(tmp_path, {"model": Net(seed=1)})
    pa.load_checkpoint(tmp_path, into={"model": model})


CHANGES = {
    "in place": lambda model, *_: model.head.weight.mul_(2),
    "data": lambda model, *_: model.head.weight.data.mul_(2),
    "new data": lambda model, *_: setattr(model.head.weight, "data", torch.ones(1, 4)),
    "earlier data": lambda model, held, _: held.mul_(2),
    "numpy": lambda model, *_: model.head.weight.detach().numpy().fill(1),
    "from the device": lambda model, *_: model.head.weight.add_(torch.ones_like(model.offset)),
    "state_dict": lambda model, *_: model.load_state_dict(Net(seed=1).state_dict()),
    "assign": lambda model, *_: model.load_state_dict(Net(seed=1).state_dict(), assign=True),
    "checkpoint": lambda model, _, path: _load(model, path),
    "new layer": lambda model, *_: model.layers.append(Net(seed=2).layers[0]),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_kept_weight_follows_each_kind_of_change(change, tmp_path):
    model, plain = pa.parallelize(Net()), Net()
    for index, each in enumerate((model, plain)):
        held = each.head.weight.data
        each(ROWS), each(ROWS)
        CHANGES[change](each, held, tmp_path / str(index))
    torch.testing.assert_close(model(ROWS).cpu(), plain(ROWS))
    assert not torch.allclose(plain(ROWS), Net()(ROWS))


class Habits(nn.Module):
    """What models do with their parameters, beside calling a layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(37, 4, max_norm=1.0)
        self.sparse = nn.Embedding(37, 4, sparse=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.image = nn.Conv2d(2, 2, 2, padding="same").to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(6)
        self.gain = nn.Parameter(torch.full((4,), 2.0))
        self.gain.factor = 3
        self.unused = nn.Linear(4, 4)

    def forward(self, ids):
        self.gain.data.clamp_(max=1.5)
        x = self.table(ids) + self.sparse(ids) * self.gain * getattr(self.gain, "factor", 1)
        x = checkpoint(self.attention, x, use_reentrant=False)
        x = checkpoint(self.normed, self.norm(x), use_reentrant=True)
        x = self.image(x.view(-1, 2, 3, 4)).reshape(x.shape)
        return self.normed(x) @ self.table.weight.clone().T


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layer_by_layer", [False, True])
def test_what_models_do_with_their_parameters(monkeypatch, layer_by_layer):
    if layer_by_layer:
        monkeypatch.setattr("polyaccel_torch.offload.room._GROUP", 0)
    models = pa.parallelize(Habits()), Habits()
    for model, place in zip(models, (pa.to_device, lambda ids: ids), strict=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for ids in TOKENS.split(8):
            square_loss(model, place(ids)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(*models)
    assert models[0].unused.weight.grad is None


def gradient_penalty(model, rows):
    rows = rows.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(rows).sum(), rows, create_graph=True)
    return square_loss(model, rows) + (slope.norm(dim=1) - 1).square().mean()


def twice_backward(model, rows):
    loss = square_loss(model, rows)
    loss.backward(retain_graph=True)
    return loss


@pytest.mark.parametrize("loss_of", [square_loss, encoded, penalised, gradient_penalty])
def test_any_loss_trains_as_in_the_plain_model(loss_of):
    model = train(pa.parallelize(Encoder()), loss_of, ROWS)
    assert_same_weights(model, train_alone(Encoder(), loss_of, ROWS))


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"compile": True, "recompute": True}])
def test_a_plain_loop_with_a_graph_that_is_kept(options):
    batches = ROWS.split(8)
    model = plain_steps(pa.parallelize(Net(), **options), pa.to_device(batches), twice_backward)
    assert_same_state(model, plain_steps(Net(), batches, twice_backward))


def test_gradients_may_be_taken_without_being_stored():
    model, plain = pa.parallelize(Net()), Net()
    got, wanted = (
        torch.autograd.grad(square_loss(each, ROWS), list(each.parameters()))
        for each in (model, plain)
    )
    torch.testing.assert_close(got, wanted)
    square_loss(model, ROWS).backward(inputs=[model.scale])
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["scale"]


@torch.no_grad()
def test_a_weight_that_is_part_of_a_vector_follows_it():
    model, plain = pa.parallelize(Net()), Net()
    for each in (model, plain):
        vector = nn.utils.parameters_to_vector(each.parameters())
        nn.utils.vector_to_parameters(vector, each.parameters())
        each(ROWS), each(ROWS)
        vector.mul_(2)
    torch.testing.assert_close(model(ROWS).cpu(), plain(ROWS))


@pytest.mark.parametrize("move", [pa.to_device, lambda model: model.to(pa.get_device())])
def test_a_later_move_leaves_the_weights_on_the_host(move):
    model = train(move(pa.parallelize(Net())), square_loss, ROWS)
    assert all(parameter.is_cpu for parameter in model.parameters())
    assert_same_weights(model, train_alone(Net(), square_loss, ROWS))


@simulated
def test_recurrent_layers_let_go_of_their_weights(capacity):
    class Layers(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = layer(x)[0]
            return x

    plain, rows = Layers(nn.LSTM(64, 64) for _ in range(12)), torch.randn(2, 64)
    capacity(size_of(plain) / 2)
    model = pa.parallelize(copy.deepcopy(plain))
    assert_same_state(*(plain_steps(each, [rows, rows]) for each in (model, plain)))


def test_a_pretrained_model_may_change_its_mode(tmp_path):
    import transformers

    plain = language_model("mixtral", num_local_experts=3)
    plain.save_pretrained(tmp_path)
    for place in (pa.parallelize, pa.to_device):
        model = place(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)).train().eval()
        torch.testing.assert_close(model(pa.to_device(TOKENS)).logits.cpu(), plain(TOKENS).logits)


def test_code_may_ask_its_parameters_for_the_device():
    class Asks(Net):
        def forward(self, x):
            return super().forward(x + next(self.parameters()).new_ones(4))

    torch.testing.assert_close(pa.parallelize(Asks())(ROWS).cpu(), Asks()(ROWS))


@pytest.mark.parametrize("changed", ["weight", "activation"])
def test_a_change_between_the_passes_is_an_error_as_in_torch(changed):
    model = pa.parallelize(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Sigmoid()))
    output = model(ROWS)
    with torch.no_grad():
        (model[1].weight if changed == "weight" else output).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_an_interrupted_pass_leaves_the_model_whole():
    def interrupt(*call):
        raise KeyboardInterrupt

    model = pa.parallelize(Net())
    before = list(model.parameters())
    with model.layers[1].down.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(ROWS)
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert_same_weights(train(model, square_loss, ROWS), train_alone(Net(), square_loss, ROWS))


@simulated
def test_a_copy_is_offloaded_too_and_a_pickle_is_a_plain_model(capacity):
    from torch.optim.swa_utils import AveragedModel

    plain, rows = stack(16), torch.randn(2, 256)
    capacity(size_of(plain) / 2)
    model = pa.parallelize(copy.deepcopy(plain))
    average = AveragedModel(model)
    for _ in range(2):
        average.update_parameters(model)
    average(pa.to_device(rows)).sum().backward()
    torch.testing.assert_close(average(rows).cpu(), plain(rows))
    torch.save((model, model.state_dict(), model[0].weight * 2), file := io.BytesIO())
    assert b"polyaccel" not in file.getvalue()
    language = pa.parallelize(language_model("llama"))
    assert type(pickle.loads(pickle.dumps(language))) is type(language_model("llama"))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_empty_model_is_filled_in_place_from_a_hugging_face_folder(kind, tmp_path):
    plain = language_model(kind, tied=True)
    plain.save_pretrained(tmp_path)
    with pa.empty_parameters():
        model = language_model(kind, tied=True, seed=1)
    model = pa.parallelize(model)
    places = [parameter.data_ptr() for parameter in model.parameters()]
    pa.load_checkpoint(tmp_path, into=model)
    assert [parameter.data_ptr() for parameter in model.parameters()] == places
    assert all(parameter.is_cpu for parameter in model.parameters())
    torch.testing.assert_close(model(TOKENS).logits.cpu(), plain(TOKENS).logits)


def test_clip_encodes_its_text():
    import transformers

    part = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    part |= {"num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=part, vision_config=part | {"image_size": 32})
    plain = transformers.CLIPModel(config)
    found = pa.parallelize(copy.deepcopy(plain)).get_text_features(pa.to_device(TOKENS))
    wanted = plain.get_text_features(TOKENS)
    torch.testing.assert_close(found.pooler_output.cpu(), wanted.pooler_output)


@simulated
@pytest.mark.parametrize("where", ["to_device", "forward", "offloaded forward", "step"])
def test_running_out_of_memory_names_what_is_left_to_try(capacity, monkeypatch, where):
    if where != "offloaded forward":
        monkeypatch.delenv("POLYACCEL_PARALLEL")
    capacity(3 * MB)
    model = pa.parallelize(stack())
    optimizer = torch.optim.Adam(model.parameters())
    rows = pa.to_device(torch.ones(2 if where == "step" else 512, 256))
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate \d") as caught:
        pa.to_device(torch.ones(MB if where == "to_device" else 1))
        with pa.autocast() if where == "forward" else contextlib.nullcontext():
            loss = model(rows).sum()
        pa.LossScaler().step(loss, optimizer)
    assert str(caught.value).count("recompute=True") == 1
    assert ("=offload" in str(caught.value)) == (where != "offloaded forward")


def test_what_cannot_be_offloaded_is_refused(monkeypatch):
    with pytest.raises(UnsupportedError, match=r"Call parallelize"):
        pa.data_parallel(pa.to_device(Net()))
    sparse = nn.Sequential(nn.Linear(2, 2))
    sparse[0].weight = nn.Parameter(torch.eye(2).to_sparse())
    with pytest.raises(UnsupportedError, match=r"0.weight .* split or offloaded"):
        pa.parallelize(sparse)
    with monkeypatch.context() as patch, pytest.raises(UnsupportedError, match="Take offload out"):
        patch.setattr(pa.get_backend().impl.layouts, "can_offload", False)
        pa.parallelize(Net())
    for text, error, way_out in (
        ("tensor=2,offload", UnsupportedError, "Write shard,offload"),
        ("offload=1", InvalidValueError, "takes no value"),
        ("ofload", InvalidValueError, "'offload'"),
    ):
        monkeypatch.setenv("POLYACCEL_PARALLEL", text)
        with pytest.raises(error, match=way_out):
            pa.parallelize(Net())


class LateStream:
    """Its copies happen as late as a real stream's may: only once something waits for them."""

    def __init__(self, *device):
        self.work, self.done = [], 0

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.work[self.done - 1]()

    def record_event(self):
        event = type("Event", (), {})()
        event.synchronize = partial(self.run_until, len(self.work))
        return event

    def wait_event(self, event):
        event.synchronize()


@simulated
def test_small_pinned_buffers_carry_large_tensors_whose_copies_come_late(monkeypatch):
    streams, late, real_copy = [LateStream()], [], torch.Tensor.copy_

    @contextlib.contextmanager
    def on(stream):
        streams.append(stream)
        yield
        streams.pop()

    def late_copy(target, source, non_blocking=False):
        if not non_blocking:
            return real_copy(target, source)
        assert (target if target.is_cpu else source).is_pinned()
        assert (target if target.is_cpu else source).untyped_storage().nbytes() <= 64
        streams[-1].work.append(partial(real_copy, target, source))
        late.append(target)
        return target

    monkeypatch.setattr(link, "_BUFFER_BYTES", 64)
    monkeypatch.setattr(torch.Tensor, "copy_", late_copy)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    for name, value in (("Stream", LateStream), ("stream", on)):
        monkeypatch.setattr(torch.simnpu, name, value)
    monkeypatch.setattr(torch.simnpu, "current_stream", lambda device: streams[-1])
    carrier = link.StreamLink(pa.get_device())
    carrier.window = 1000
    tensors = [torch.randn(9, 11), torch.randn(3), torch.randn(8, 9).T, torch.randn(9, 8)[:, ::2]]
    tensors += [torch.randn(0, 2), torch.randn(()), torch.randn(70).bfloat16()]
    sent = [carrier.upload(tensor) for tensor in tensors]
    for _, before_use in sent:
        before_use()
    returned = [carrier.download(on_device) for on_device, _ in sent]
    for tensor in reversed(returned):
        carrier.complete(tensor)
    torch.testing.assert_close(returned, tensors, atol=0, rtol=0)
    assert len(late) > 2 * len(tensors)
