"""A sharded or offloaded model, used as an ordinary one. The reference stays on the host."""

import copy
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import polyaccel as pa
from polyaccel.errors import UnsupportedError
from tests.training.layouts.kit import (
    MLP_PLAN,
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
    local,
    optimizer_of,
    plain_steps,
    setting,
    square_loss,
    train,
    train_alone,
)

STORED = ("shard", "offload", "shard,offload")
SPLIT = ("shard", "shard,offload", "tensor=2")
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
@case(2, ("tensor=2", "penalised"), ("tensor=2", "encoded"))
@case(4, ("shard=2", "encoded"), ("shard=2,tensor=2", "penalised"))
def stored_weights_may_be_read_directly(name):
    loss_of = globals()[name]
    model = plain_steps(pa.parallelize(Encoder(), plan=MLP_PLAN), pa.Loader(DATA, 5), loss_of)
    plain = plain_steps(Encoder(), DATA.split(5), loss_of)
    assert_same_state(model, plain)
    with torch.no_grad():
        torch.testing.assert_close(loss_of(model, pa.to_device(DATA)).cpu(), loss_of(plain, DATA))
    model = train(pa.parallelize(Encoder(), plan=MLP_PLAN), loss_of, ROWS)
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


@case(2, *STORED, "tensor=2")
@case(4, "shard=2", "shard=2,tensor=2")
def stored_models_may_be_copied_for_an_ema_or_a_teacher():
    def run(model, batches, rows):
        ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        teacher = copy.deepcopy(model.layers[0]).requires_grad_(False)

        def loss_of(model, rows):
            ema.update_parameters(model)
            return (model(rows) - teacher(rows)).square().mean()

        plain_steps(model, batches, loss_of)
        with torch.no_grad():
            return ema, ema(rows).cpu(), trained_copy(model, batches)

    @torch.enable_grad()
    def trained_copy(model, batches):
        twin, scaler = copy.deepcopy(model), pa.LossScaler()
        optimizer = torch.optim.SGD(twin.parameters(), 0.05)
        for batch in batches:
            scaler.step(square_loss(twin, batch), optimizer)
        return twin

    model, plain = pa.parallelize(Net(), plan=MLP_PLAN), Net()
    ema, output, trained = run(model, pa.Loader(DATA, 5), pa.to_device(DATA))
    wanted_ema, wanted_output, wanted = run(plain, DATA.split(5), DATA)
    torch.testing.assert_close(output, wanted_output)
    assert_same_state(ema, wanted_ema)
    assert_same_state(model, plain)
    sizes = [[local(each).numel() for each in m.parameters()] for m in (ema, model)]
    assert sizes[0] == sizes[1]
    assert_same_state(trained, wanted)


@case(2, *((layout, precision) for layout in SPLIT for precision in ("fp32", "bf16")))
def stored_language_models_may_be_copied_in_mid_step(precision):
    import transformers

    plain, options = language_model("llama", True), {"max_new_tokens": 3, "do_sample": False}
    with setting("POLYACCEL_PRECISION", precision):
        model = pa.parallelize(language_model("llama", True), recompute=True)
        loss = language_loss(model, pa.to_device(TOKENS))
        twin = copy.deepcopy(model).eval()
        loss.backward()
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    tokens = twin.generate(TOKENS[:1].to(twin.device), **options)
    assert torch.equal(tokens.cpu(), plain.generate(TOKENS[:1], **options))
    run = folder(f"twin-{os.environ['POLYACCEL_PARALLEL']}-{precision}")
    with pytest.raises(UnsupportedError, match="export_checkpoint"):
        twin.save_pretrained(run)
    pa.export_checkpoint(twin, run)
    opened = transformers.AutoModelForCausalLM.from_pretrained(run)
    torch.testing.assert_close(opened.state_dict(), plain.state_dict(), atol=0, rtol=0)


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


@case(2, *SPLIT)
@case(4, "shard=2,tensor=2")
def stored_weights_take_writes_to_their_parts_and_views():
    def run(model):
        up, down, head = model.layers[0].up.weight, model.layers[0].down.weight, model.head.weight
        torch.manual_seed(1)
        nn.init.normal_(model.layers[1].up.weight)  # Each shard must get other numbers.
        nn.init.orthogonal_(model.layers[1].down.weight)
        nn.init.eye_(up)
        up.data[1].zero_()
        with torch.no_grad():
            up[5] = torch.ones(4, device=up.device)
            up[6][2:].data.fill_(3)
            down.T[2].neg_()
            head.view(-1).mul_(torch.arange(4.0, device=head.device))
            for number, part in enumerate(down.chunk(4)):
                part += number
        with torch.inference_mode():
            up[7].add_(1)
        return model

    assert_same_state(run(pa.parallelize(Net(), plan=MLP_PLAN)), run(Net()))


@case(2, "shard", "tensor=2")
def what_a_shard_cannot_follow_is_refused():
    model, run = pa.parallelize(Net(), plan=MLP_PLAN), folder(os.environ["POLYACCEL_PARALLEL"])
    weight = model.layers[0].up.weight
    pa.save_checkpoint(run, {"model": model})
    square_loss(model, ROWS).backward()
    writes = [
        lambda: weight.data.mul_(2),
        torch.optim.SGD(model.parameters(), foreach=True).step,
        torch.optim.SGD(model.parameters(), fused=True).step,
        lambda: pa.load_checkpoint(run, into={"model": model}),
    ]
    for write in writes:
        row = weight.data[1]
        write()
        with pytest.raises(UnsupportedError, match=r"zero_ was given a view.* Take the view again"):
            row.zero_()
    with pytest.raises(UnsupportedError, match="several views"):
        torch._foreach_zero_([weight.data[:2], weight.data[4:]])
    with pytest.raises(UnsupportedError, match="with gradients on"):
        weight[1].zero_()
    with torch.no_grad(), pytest.raises(UnsupportedError, match="shape"):
        weight.unsqueeze_(0)


class OwnLinear(nn.Linear):
    def forward(self, x):
        return x @ (1 + self.weight.float()).T + self.bias


@case(2, "tensor=2")
def a_split_layers_own_code_computes_on_its_parts():
    def build():
        model = Net()
        model.layers[0].up.__class__ = OwnLinear
        return model

    model = plain_steps(pa.parallelize(build(), plan=MLP_PLAN), DATA.split(5))
    assert_same_state(model, plain_steps(build(), DATA.split(5)))


FIGURES = {
    "max": lambda w: w.max(),
    "argmin": lambda w: w.argmin(),
    "inf_norm": lambda w: w.norm(float("inf")),
    "row_norms": lambda w: w.norm(dim=1),
    "column_sums": lambda w: w.sum(0, keepdim=True),
    "std": lambda w: w.std(),
    "sorted": lambda w: w.flatten().sort().values,
    "any": lambda w: torch.tensor(bool((w > 0.45).any())),
    "of_state": lambda w: torch.tensor(float(torch.ones_like(w).mul_(w).sum())),
    "norms": lambda w: torch.stack(torch._foreach_norm([w, 2 * w])),
}


@case(2, *SPLIT)
def stored_weights_give_every_rank_the_whole_figure():
    model, plain = pa.parallelize(Net(), plan=MLP_PLAN), Net()
    for name in ("layers.0.up.weight", "head.weight"):  # One rank has no row of the second.
        for figure, find in FIGURES.items():
            got, wanted = (find(each.get_parameter(name).detach()) for each in (model, plain))
            torch.testing.assert_close(got.cpu().numpy(), wanted.numpy(), msg=f"{name}: {figure}")


# They branch on a maximum, keep sums and factors, or work on views.
OPTIMIZERS = ("adamp", "adafactor", "adagc", "adalite", "lamb", "lars", "prodigy", "sgdp", "sm3")


@case(2, "shard", "tensor=2")
def optimizers_that_know_nothing_of_shards_train_and_resume():
    import pytorch_optimizer

    def start(name, place):
        model = Net()
        model.scale = nn.Parameter(torch.tensor([1.5]))  # Not all of them take a scalar.
        model = place(model)
        optimizer = pytorch_optimizer.load_optimizer(name)(model.parameters(), lr=0.01)
        return {"model": model, "optimizer": optimizer}

    def step(model, optimizer):
        square_loss(model, DATA).backward()
        optimizer.step()
        optimizer.zero_grad()

    for name in OPTIMIZERS:
        split = partial(pa.parallelize, plan=MLP_PLAN)
        first, resumed, plain = start(name, split), start(name, split), start(name, lambda m: m)
        step(**first), step(**first)
        run = folder(f"{name}-{os.environ['POLYACCEL_PARALLEL']}")
        pa.save_checkpoint(run, first)
        pa.load_checkpoint(run, into=resumed)
        step(**resumed)
        for _ in range(3):
            step(**plain)
        assert_same_state(resumed["model"], plain["model"])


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
