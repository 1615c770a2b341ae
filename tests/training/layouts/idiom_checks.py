"""What scripts and libraries do to a model's weights, each on a stored model and on a plain one."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import polyaccel as pa
from polyaccel.errors import InvalidValueError, UnsupportedError
from tests.training.layouts.kit import (
    MLP_PLAN,
    ROWS,
    TOKENS,
    Net,
    assert_same_state,
    case,
    language_model,
    setting,
    square_loss,
)

IDIOMS = {}


def idiom(function):
    """It takes the call that lays out a model, and a batch. It gives models and tensors."""
    IDIOMS[function.__name__] = function
    return function


def stepped(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()
    return model


@idiom
def an_ema_is_swapped_in_and_out(lay_out, rows):
    from diffusers.training_utils import EMAModel

    model = lay_out(Net())
    ema = EMAModel(model.parameters(), 0.5)
    for _ in range(3):
        ema.step(stepped(model, square_loss(model, rows)).parameters())
    model(rows)  # Neither this pass nor the next has a backward pass.
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    output = model(rows)
    ema.restore(model.parameters())
    return model, output, model(rows)


@idiom
def data_is_swapped_and_put_back(lay_out, rows):
    model = lay_out(Net())
    before, kept = model.state_dict(), [parameter.data for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data += 1  # This is no swap, and shows in what was kept.
        parameter.data = parameter.data / 2
    output = model(rows)
    square_loss(model, rows).backward()
    grad = model.head.weight.grad.data
    model.head.weight.grad.data = torch.ones_like(grad)
    for parameter, values in zip(model.parameters(), kept, strict=True):
        parameter.data = values
    return model, output, before["head.weight"], grad, model.head.weight.grad


@idiom
def an_optimizer_is_made_after_a_forward_pass(lay_out, rows):
    model = lay_out(Net())
    loss = square_loss(model, rows) + square_loss(model, -rows)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss.backward()
    optimizer.step()
    return [model]


@idiom
def an_outer_layer_is_recomputed(lay_out, rows):
    class Recomputes(Net):
        def forward(self, x):
            return checkpoint(self.head, self.layers[0](x), use_reentrant=is_reentrant)

    models = []
    for is_reentrant in (False, True):  # noqa: B007
        model = lay_out(Recomputes())
        models.append(stepped(model, square_loss(model, rows)))
    return models


@idiom
def gradients_are_clipped_and_replaced(lay_out, rows):
    model = lay_out(Net())
    square_loss(model, rows).backward()
    largest = nn.utils.clip_grad_norm_(model.parameters(), 0.5, float("inf"))
    nn.utils.clip_grad_value_(model.parameters(), 0.1)
    for parameter in model.parameters():
        parameter.grad = parameter.grad / (parameter.grad.norm() + 1)
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model, largest


@idiom
def weights_pass_through_a_vector(lay_out, rows):
    model = lay_out(Net())
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector * (vector.abs() > 0.2), model.parameters())
    return model, model(rows)


@idiom
def sharpness_aware_steps(lay_out, rows):
    from pytorch_optimizer import SAM

    model = lay_out(Net())
    optimizer = SAM(model.parameters(), torch.optim.SGD, lr=0.1)
    for step in (optimizer.first_step, optimizer.second_step):
        square_loss(model, rows).backward()
        step(zero_grad=True)
    return [model]


@idiom
def fused_optimizers_keep_their_state(lay_out, rows):
    models = []
    for make in (partial(torch.optim.SGD, momentum=0.9), torch.optim.Adagrad):
        models.append(model := lay_out(Net()))
        optimizer = make(model.parameters(), 0.01, fused=rows.is_cpu)
        for _ in range(3):
            square_loss(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
    return models


@idiom
def an_outer_weight_is_read_around_the_backward_pass(lay_out, rows):
    model = lay_out(Net())
    loss = square_loss(model, rows)
    before = model.head.weight.max()
    loss.backward()
    return before, model.head.weight.min()


@idiom
def a_head_takes_its_own_backward_passes(lay_out, rows):
    model = lay_out(Net())
    hidden = rows * model(rows)
    cut = hidden.detach().requires_grad_()
    for chunk in cut.split(16):
        (chunk @ model.head.weight.T).square().mean().backward()
    return [stepped(model, (hidden * cut.grad).sum())]


@idiom
def the_model_is_evaluated_before_the_backward_pass(lay_out, rows):
    model = lay_out(Net())
    scores = rows * model(rows) @ model.head.weight.T
    with torch.no_grad():
        reference = model(-rows)
    return [stepped(model, (scores - reference).square().mean())]


@idiom
def a_layer_is_frozen_after_a_forward_pass(lay_out, rows):
    model = lay_out(Net())
    model(rows)
    model.head.requires_grad_(False)
    return [stepped(model, square_loss(model, rows))]


@idiom
def a_copy_of_a_block_joins_the_model(lay_out, rows):
    model = lay_out(Net())
    model.layers.append(copy.deepcopy(model.layers[0]))
    return [stepped(model, square_loss(model, rows))]


@idiom
def parametrized_layers_are_copied(lay_out, rows):
    torch.manual_seed(0)
    norms = parametrizations.spectral_norm, parametrizations.weight_norm
    model = nn.Sequential(*(norm(nn.Linear(4, 4)) for norm in norms), nn.Linear(4, 2))
    model = lay_out(model, plan={"2": "colwise_gather_output"})
    return stepped(model, square_loss(model, rows)), copy.deepcopy(model).eval()(rows)


def on_the_host(results):
    return [
        dict(pa.full_state_dict(each))
        if isinstance(each, nn.Module)
        else torch.tensor(each.tolist())
        for each in results
    ]


@case(2, "shard", "shard,offload", "tensor=2")
def stored_models_take_the_usual_idioms():
    for name, use in IDIOMS.items():
        got = on_the_host(use(partial(pa.parallelize, plan=MLP_PLAN), pa.to_device(ROWS)))
        wanted = on_the_host(use(lambda model, plan=None: model, ROWS))
        torch.testing.assert_close(got, wanted, msg=lambda text, name=name: f"{name}: {text}")


class FusedHead(torch.autograd.Function):
    """It takes the weight itself, as fused cross-entropies do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


@case(2, "shard", "tensor=2")
def a_weight_may_be_given_to_an_autograd_function():
    def trained(lay_out, batches):
        model = Net()
        model.table = nn.Parameter(torch.randn(3, 4))
        model = lay_out(model)
        for rows in batches:
            stepped(model, FusedHead.apply(rows * model(rows), model.table).square().mean())
        return model

    model = trained(partial(pa.parallelize, plan=MLP_PLAN), pa.Loader(ROWS[:11], 5))
    assert_same_state(model, trained(lambda model: model, ROWS[:11].split(5)))


@case(2, "replicate", "shard", "tensor=2")
def a_part_that_was_built_empty_is_copied_with_its_values():
    with pa.empty_parameters():
        model = Net()
    model = pa.parallelize(model, plan=MLP_PLAN)
    twin = copy.deepcopy(model.layers[0])
    model(ROWS)
    torch.testing.assert_close(twin(ROWS), model.layers[0](ROWS))


@case(2, ("shard", False), ("shard", True))
def ranks_may_use_the_outer_weights_each_in_its_own_way(recomputes):
    class Tasks(Net):
        def __init__(self):
            super().__init__()
            self.heads = nn.ParameterDict({task: torch.randn(4, 4) for task in "ab"})

        def head_of(self, task, x):
            return x @ self.heads[task]

        def forward(self, x, task):
            chunks = self.layers[0](x).split(3 if task == "a" else 5)
            if not recomputes:
                return chunks
            return [checkpoint(self.head_of, task, each, use_reentrant=False) for each in chunks]

    def loss_of(model, rank):
        chunks = model(ROWS.chunk(2)[rank], task := "ab"[rank])
        outputs = chunks if recomputes else [model.head_of(task, each) for each in chunks]
        return torch.cat(outputs).square().mean()

    model, plain = pa.parallelize(Tasks()), Tasks()
    stepped(model, loss_of(model, pa.get_rank()))
    assert_same_state(model, stepped(plain, (loss_of(plain, 0) + loss_of(plain, 1)) / 2))


@case(2, "shard")
def torchs_optimizers_and_clip_gather_nothing():
    model, rate, betas = pa.parallelize(Net()), torch.tensor(0.01), torch.tensor([0.9, 0.99])
    optimizers = [
        torch.optim.AdamW(model.parameters(), rate, betas.unbind(), foreach=False),
        torch.optim.AdamW(model.parameters(), foreach=True),
        torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=0.1, fused=True),
    ]
    square_loss(model, ROWS).backward()
    with torch.profiler.profile() as profile:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
    exchanges = [event.name for event in profile.events() if event.name.startswith("gloo:")]
    assert set(exchanges) == {"gloo:all_reduce"} and len(exchanges) <= 2


@case(2, "shard")
def a_rank_without_rows_steps_on_a_penalty():
    def trained(model, batches):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.05), pa.LossScaler()
        for rows in batches:
            penalty = sum(parameter.square().sum() for parameter in model.parameters())
            scaler.step(square_loss(model, rows) + 0.01 * penalty, optimizer)
        return model

    model = trained(pa.parallelize(Net()), pa.Loader(ROWS[:7], 6))
    assert_same_state(model, trained(Net(), ROWS[:7].split(6)))


@case(2, "shard")
def outside_autocast_an_outer_weight_is_not_rounded():
    with setting("POLYACCEL_PRECISION", "bf16"):
        model, wanted = pa.parallelize(Net()), Net().head.weight.detach()
    model.head.requires_grad_(False)
    model(ROWS)
    model.head.weight[0, 0] = wanted[0, 0] = 0
    assert torch.equal(model.head.weight - torch.zeros(1, 4), wanted)


@case(2, "shard")
def training_goes_on_after_an_error_and_a_reset():
    model, plain = pa.parallelize(Net()), Net()
    if hasattr(model, "reset_iter_state"):  # Since torch 2.13.
        with pytest.raises(RuntimeError):
            model(ROWS[:, :3])
        model.reset_iter_state()
    for each in (model, plain):
        each.head.weight.data.mul_(2)
        stepped(each, square_loss(each, ROWS))
    assert_same_state(model, plain)


@case(2, "shard")
def torchs_scaler_skips_on_all_ranks():
    model, scaler = pa.parallelize(Net()), torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(square_loss(model, ROWS)).backward()
    model.head.weight.grad.fill_(float("inf"))  # Only rank 0 has a row of it.
    scaler.step(torch.optim.SGD(model.parameters(), 0.1))
    scaler.update()
    assert scaler.get_scale() == 2
    assert_same_state(model, Net())


@case(2, "shard")
def dora_is_merged():
    import peft

    def merged(lay_out):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        config.use_dora = True
        model = lay_out(peft.get_peft_model(language_model("llama"), config))
        return model.merge_and_unload()(TOKENS).logits

    torch.testing.assert_close(merged(pa.parallelize), merged(lambda model: model))


@case(2, "shard", "tensor=2")
def an_ordinary_tensor_cannot_take_a_shards_place():
    model = pa.parallelize(Net(), plan=MLP_PLAN)
    with torch.no_grad():
        model(ROWS)
        with pytest.raises(InvalidValueError, match="is sharded, and was replaced"):
            torch.func.functional_call(model, dict(Net(1).named_parameters()), ROWS)
    prune.l1_unstructured(model.layers[0].up, "weight", 0.5)
    with pytest.raises(InvalidValueError, match=r"layers.0.up.weight is sharded.* pruning"):
        model(ROWS)


@case(2, "shard")
def a_sharded_model_is_not_pickled_and_gives_no_loose_gradients():
    model = pa.parallelize(Net())
    with pytest.raises(UnsupportedError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(UnsupportedError, match="a plain backward"):
        torch.autograd.grad(square_loss(model, ROWS), list(model.parameters()), allow_unused=True)
    with pytest.raises(UnsupportedError, match="a plain backward"):
        square_loss(model, ROWS).backward(inputs=[model.head.weight])
    with pytest.raises(UnsupportedError, match="register_post_accumulate_grad_hook"):
        model.head.weight.register_hook(torch.zeros_like)
