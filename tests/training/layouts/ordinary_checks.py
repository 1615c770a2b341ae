"""A sharded or offloaded model, used as an ordinary one. The reference stays on the host."""

from functools import partial

import pytest
import torch
from torch import nn

import polyaccel as pa
from polyaccel.errors import UnsupportedError
from tests.training.layouts.kit import (
    ROWS,
    TOKENS,
    Net,
    assert_same_state,
    assert_same_weights,
    case,
    folder,
    in_layout,
    language_loss,
    language_model,
    optimizer_of,
    plain_steps,
    setting,
    square_loss,
    train,
    train_alone,
)

STORED = ("shard", "offload", "shard,offload")
DATA = ROWS[:11]  # Batches of 5 leave one row for the last, and so a rank without any.


class Encoder(Net):
    """Its other methods read weights directly, as CLIP's do."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.positions = nn.Parameter(torch.randn(7, 4))
        self.projection = nn.Parameter(torch.randn(4, 3))

    def encode(self, x):
        x = x + self.positions[2].type(x.dtype) + self.positions.detach().clone()[0]
        x = self.layers[0](x) + self.layers[1].down(self.layers[1].up(x))
        return self.scale.exp() * x @ nn.functional.normalize(self.projection, dim=0)


def penalised(model, rows):
    before = sum(parameter.abs().sum() for parameter in model.parameters())
    loss = square_loss(model, rows)
    norms = torch.stack([parameter.norm() for parameter in model.parameters()])
    return loss + 0.1 * before + norms.sum() + torch.linalg.svdvals(model.layers[0].up.weight)[0]


def encoded(model, rows):
    return model.encode(rows).square().mean()


@case(2, *((layout, name) for layout in STORED for name in ("penalised", "encoded")))
@case(4, ("shard=2", "encoded"), ("shard=2,tensor=2", "penalised"))
def stored_weights_may_be_read_directly(name):
    loss_of = globals()[name]
    plan = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}
    model = plain_steps(pa.parallelize(Encoder(), plan=plan), pa.Loader(DATA, 5), loss_of)
    plain = plain_steps(Encoder(), DATA.split(5), loss_of)
    assert_same_state(model, plain)
    with torch.no_grad():
        torch.testing.assert_close(loss_of(model, pa.to_device(DATA)).cpu(), loss_of(plain, DATA))
    model = train(pa.parallelize(Encoder(), plan=plan), loss_of, ROWS)
    assert_same_weights(model, train_alone(Encoder(), loss_of, ROWS))


@case(2, *STORED)
def stored_weights_take_torchs_own_clip_and_writes_through_data():
    def run(model, batch):
        square_loss(model, batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.9 - parameter.grad
        model.layers[0].up.weight.data += torch.ones(8, 4)
        return float(getattr(norm, "full_tensor", norm.detach)())

    model, plain = pa.parallelize(Net()), Net()
    assert run(model, pa.to_device(DATA)) == pytest.approx(run(plain, DATA), rel=1e-5)
    assert_same_state(model, plain)


@case(2, *STORED)
def stored_weights_may_be_averaged_and_overwritten():
    def run(place, batches):
        model, ema = place(Net()), place(Net().requires_grad_(False))
        plain_steps(model, batches)
        with torch.no_grad():
            for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
                average.lerp_(weight, 0.25)
            ema.head.weight.copy_(torch.arange(4.0)[None])
        return ema

    ema, wanted = run(pa.parallelize, pa.Loader(DATA, 5)), run(lambda m: m, DATA.split(5))
    assert_same_state(ema, wanted)
    torch.testing.assert_close(ema(pa.to_device(DATA)).cpu(), wanted(DATA))


@case(2, "shard", "shard,offload")
def stored_weights_may_be_indexed_and_scaled_by_each_rank_in_its_own_way():
    def loss_of(model, rank, rows):
        x = rows[: 3 + rank] + model.positions[: 3 + rank] + model.positions[rank] * (rank + 1)
        return (model.layers[0](x) + model.projection.T.sum(0) * x.mean()).square().mean()

    model, plain, rank = pa.parallelize(Encoder()), Encoder(), pa.get_rank()
    with torch.no_grad():
        found = loss_of(model, rank, pa.to_device(DATA)).cpu()
        torch.testing.assert_close(found, loss_of(plain, rank, DATA))
    loss_of(model, rank, pa.to_device(DATA)).backward()
    ((loss_of(plain, 0, DATA) + loss_of(plain, 1, DATA)) / 2).backward()
    for got, wanted in ((model.positions, plain.positions), (model.projection, plain.projection)):
        torch.testing.assert_close(got.grad.cpu().numpy(), wanted.grad.numpy())
        assert got.grad.norm().item() == pytest.approx(wanted.grad.norm().item(), rel=1e-5)


@case(2, "shard")
def a_part_of_a_shard_cannot_be_overwritten():
    model = pa.parallelize(Net())
    with torch.no_grad(), pytest.raises(UnsupportedError, match="before parallelize"):
        model.layers[0].up.weight[1] = torch.ones(4)
    with pytest.raises(UnsupportedError, match="zero_ cannot write to a part"):
        model.layers[0].up.weight.data[1].zero_()


@case(2, *((layout, tied) for layout in STORED[1:] for tied in (False, True)))
def stored_on_the_host_a_language_model_trains_resumes_and_exports(tied):
    import transformers

    build = partial(language_model, "llama", tied)
    model = pa.parallelize(build(seed=pa.get_rank()), recompute=tied)
    optimizer = optimizer_of(model)
    norms = train(model, language_loss, TOKENS[:12], optimizer).norms
    held = [*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())]
    assert all(tensor.device.type == "cpu" for tensor in held)
    run = folder(f"host-{type(model).__name__}-{tied}")
    pa.save_checkpoint(run, {"model": model, "optimizer": optimizer})
    with in_layout("offload" if "FSDP" in type(model).__name__ else "shard,offload"):
        with pa.empty_parameters():
            model = build(seed=5)
        model = pa.parallelize(model)
        optimizer = optimizer_of(model)
        pa.load_checkpoint(run, into={"model": model, "optimizer": optimizer})
        train(model, language_loss, TOKENS[12:], optimizer).norms[:0] = norms
        plain = train_alone(build(), language_loss, TOKENS)
        assert_same_weights(model, plain)
        pa.export_checkpoint(model, run / "export")
        options = {"max_new_tokens": 2, "do_sample": False}
        tokens = model.generate(TOKENS[:1].to(model.device), **options)
    assert tokens.device == pa.get_device()
    assert torch.equal(tokens.cpu(), plain.generate(TOKENS[:1], **options))
    opened = transformers.AutoModelForCausalLM.from_pretrained(run / "export")
    torch.testing.assert_close(opened.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


@case(2, *((layout, precision) for layout in STORED[1:] for precision in ("bf16", "fp16")))
def stored_on_the_host_a_model_trains_in_16_bits(precision):
    with setting("POLYACCEL_PRECISION", precision):
        model = train(pa.parallelize(Net()), square_loss, ROWS)
    assert_same_weights(model, train_alone(Net(), square_loss, ROWS), 1e-2)


@case(2, "shard")
def save_pretrained_takes_only_whole_weights():
    import transformers

    model, path = pa.parallelize(language_model("llama")), folder("pretrained")
    with pytest.raises(UnsupportedError, match=r"export_checkpoint\(model, folder\)"):
        model.save_pretrained(path)
    model.save_pretrained(path, state_dict=pa.full_state_dict(model))
    pa.barrier()
    opened = transformers.AutoModelForCausalLM.from_pretrained(path)
    torch.testing.assert_close(opened.state_dict(), language_model("llama").state_dict())


@case(2, *((layout, when) for layout in STORED[1:] for when in ("before", "after")))
def stored_on_the_host_adapters_train_and_merge(when):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config)

    plain, model = adapted(language_model("llama")), language_model("llama")
    model = pa.parallelize(adapted(model)) if when == "before" else adapted(pa.parallelize(model))
    train(model, language_loss, TOKENS, torch.optim.SGD(model.parameters(), 0.1))
    train_alone(plain, language_loss, TOKENS, torch.optim.SGD(plain.parameters(), 0.1))
    assert_same_weights(model, plain)
    with torch.no_grad():
        got = model.merge_and_unload()(pa.to_device(TOKENS)).logits
        torch.testing.assert_close(got.cpu(), plain.merge_and_unload()(TOKENS).logits)
