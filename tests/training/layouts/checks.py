"""torch's layouts against plain one-process training. Every rank runs every check of its launch."""

import copy
import weakref
from unittest import TestCase

import pytest
import torch
from torch import nn

import polyaccel as pa
from polyaccel.errors import (
    DistributedError,
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
)
from tests.training.layouts import (  # noqa: F401 (more cases)
    batch_norm_checks,
    compile_checks,
    idiom_checks,
    ordinary_checks,
    plain_loop_checks,
)
from tests.training.layouts.kit import (
    MLP_PLAN,
    ROWS,
    TOKENS,
    Block,
    Net,
    assert_same_weights,
    case,
    folder,
    in_layout,
    language_loss,
    language_model,
    local,
    main,
    optimizer_of,
    setting,
    square_loss,
    through_the_host,
    train,
    train_alone,
)

ON_TWO = ("replicate", "shard", "tensor=2")
ON_FOUR = ("replicate", "shard", "shard=2", "tensor=2", "shard=2,tensor=2")
MODELS = [("llama", True), ("llama", False), ("qwen3", True), ("phi3", False)]


@case(2, *((layout, *model) for layout in ON_TWO for model in MODELS), ("shard", "gpt2", True))
@case(2, ("tensor=2", "mixtral", False))
@case(4, ("replicate", "phi3", False), ("shard", "gpt2", False), ("shard=2", "gpt2", True))
@case(4, ("tensor=2", "llama", True), ("shard=2,tensor=2", "llama", False))
@case(4, ("shard=2,tensor=2", "phi3", True))
def a_language_model_trains_as_in_one_process(kind, tied):
    model = pa.parallelize(language_model(kind, tied, seed=pa.get_rank()))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    train(model, language_loss, TOKENS)
    assert_same_weights(model, train_alone(language_model(kind, tied), language_loss, TOKENS))


@case(1, "shard")
@case(2, *ON_TWO)
@case(4, *ON_FOUR)
def scalars_buffers_and_an_earlier_optimizer_work():
    model = Net(seed=pa.get_rank())
    optimizer = torch.optim.Adagrad(model.parameters(), 0.01, eps=1e-3)  # It has state at once.
    assert pa.parallelize(model, plan=MLP_PLAN) is model
    train(model, square_loss, ROWS, optimizer)
    wanted = Net()
    train_alone(wanted, square_loss, ROWS, torch.optim.Adagrad(wanted.parameters(), 0.01, eps=1e-3))
    assert_same_weights(model, wanted)


@case(1, ("shard", 1))
@case(2, ("replicate", 1), ("shard", 2), ("tensor=2", 2))
@case(4, ("shard", 4), ("shard=2", 2), ("shard=2,tensor=2", 4))
def a_rank_holds_its_share_also_after_evaluation_and_under_no_sync(parts):
    model = pa.parallelize(Net(), plan=MLP_PLAN, blocks=["layers.0"])
    with torch.no_grad():
        model(pa.to_device(ROWS))
    assert [local(layer.up.weight).numel() for layer in model.layers] == [32 // parts] * 2
    gathered = []
    model.layers[0].up.register_forward_hook(lambda up, *_: gathered.append(up.weight))
    with pa.no_sync(model):
        square_loss(model, pa.to_device(ROWS)).backward()
    assert gathered[0].grad is None or local(gathered[0].grad).numel() == 32 // parts


@case(4, ("shard=2", 4), ("tensor=2", 2), ("shard=2,tensor=2", 2))
def data_metrics_and_seeds_go_by_the_data_rank(parts):
    world, mesh = pa.init_distributed(), pa.get_mesh()
    assert mesh is pa.get_mesh()
    assert mesh.mesh_dim_names == ("replicate", "shard", "tensor")
    replica, shard, _ = mesh.get_coordinate()
    assert (world.data_rank, world.data_size) == (replica * mesh.size(1) + shard, parts)
    mean = pa.Mean()
    for batch in pa.Loader(torch.arange(8.0), 8):
        assert batch.tolist() == torch.arange(8.0).chunk(parts)[world.data_rank].tolist()
        mean.update(batch)
    assert (mean.compute(), mean.count()) == (3.5, 8)
    pa.set_seed(0, per_rank=True)
    assert len(set(pa.all_gather_object(torch.rand(()).item()))) == parts


@case(2, "tensor=2")
def layers_split_by_hand_train_right_if_declared_and_are_refused_if_not():
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    with TestCase().assertNoLogs("polyaccel"):
        model = train(parallelize_module(build(), pa.get_mesh()["tensor"], plan), square_loss, ROWS)
    assert_same_weights(model, train_alone(build(), square_loss, ROWS))
    scaler = pa.LossScaler()
    for styles in (plan, {"0": ColwiseParallel(output_layouts=Replicate())}):
        model = parallelize_module(build(), pa.get_mesh()["tensor"], styles)
        optimizer = torch.optim.SGD(
            model[0].parameters() if len(styles) < 2 else model.parameters()
        )
        with in_layout(""), pytest.raises(InvalidValueError, match="POLYACCEL_PARALLEL=tensor=2"):
            for rows in pa.Loader(ROWS, 8):
                scaler.step(square_loss(model, rows), optimizer)


@case(2, "tensor=2")
def dropout_does_not_make_replicas_drift_even_without_a_seed():
    model = pa.parallelize(Net(seed=pa.get_rank(), dropout=0.5), plan=MLP_PLAN)
    train(model, square_loss, ROWS)
    first, second = pa.all_gather_object(local(model.head.weight).tolist())
    assert first == second


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right, self.never = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        sides = zip((self.left, self.right), (x[x[:, 0] < 0], x[x[:, 0] >= 0]), strict=True)
        return torch.cat([layer(rows) for layer, rows in sides if len(rows)])


@case(2, "replicate", "shard")
@case(4, "shard=2")
def ranks_may_use_different_parameters():
    signs = torch.tensor([-1, -1, -1, -1, 1, 1, 1, -1, -1, -1, 1, 1] + [-1] * 12)
    rows = ROWS.abs() * signs[:, None]
    model = train(pa.parallelize(Branches()), square_loss, rows)
    assert_same_weights(model, train_alone(Branches(), square_loss, rows))


@case(2, "shard")
def ranks_that_run_different_blocks_are_told():
    model = pa.parallelize(Branches(), blocks=["left", "right"])
    with pytest.raises(DistributedError, match="ran different blocks"):
        square_loss(model, ROWS.abs() * (-1) ** pa.get_rank()).backward()


@case(2, "replicate", "shard")
def layers_may_be_unfrozen_later_and_changed_in_place():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))
        model[0].requires_grad_(False)
        return model

    model, wanted, rows = pa.parallelize(build()), build(), ROWS[:, None]
    for _ in range(2):
        train(model, square_loss, rows).requires_grad_()
        train_alone(wanted, square_loss, rows).requires_grad_()
    assert_same_weights(model, wanted)


@case(2, "replicate")
def the_host_averages_layers_that_are_unfrozen_later():
    model = through_the_host(nn.Linear(1, 1).requires_grad_(False))
    assert not model.weight.requires_grad
    model.requires_grad_()(torch.tensor([float(pa.get_rank())])).backward()
    assert model.weight.grad.item() == 0.5


@case(2, "shard")
def a_rank_may_have_no_part_of_the_model():
    def build():
        torch.manual_seed(0)
        return nn.Linear(4, 1)

    model = pa.parallelize(build())
    state = {"model": model, "optimizer": optimizer_of(model)}
    train(model, square_loss, ROWS[:12], state["optimizer"])
    pa.save_checkpoint(folder("one-row"), state)
    model = pa.parallelize(build())
    state = {"model": model, "optimizer": optimizer_of(model)}
    assert pa.resume(folder("one-row"), state)
    train(model, square_loss, ROWS[12:], state["optimizer"])
    wanted = train_alone(build(), square_loss, ROWS)
    del wanted.norms[0]
    assert_same_weights(model, wanted)


@case(2, "shard")
def the_groups_of_a_mesh_have_the_jobs_timeout():
    def seconds():
        groups = pa.get_mesh().get_all_groups()
        engines = [group._get_backend(torch.device("cpu")) for group in groups]
        return [engine.options._timeout.total_seconds() for engine in engines]

    assert seconds() == pytest.approx([200] * 3, abs=5)
    pa.init_distributed(timeout=300)
    assert seconds() == pytest.approx([300] * 3, abs=5)


@case(2, "replicate")
def a_replica_averages_through_any_method_and_its_copy_is_its_own():
    def loss_of(model, rows):
        return model.layers[1](rows).square().mean()

    model = pa.parallelize(Net(), recompute=True)
    twin = copy.deepcopy(model)
    assert_same_weights(train(model, loss_of, ROWS), train_alone(Net(), loss_of, ROWS))
    if pa.is_main_process():
        torch.autograd.grad(square_loss(model, ROWS), list(model.parameters()))
        train_alone(twin, square_loss, ROWS)
        assert_same_weights(twin, train_alone(Net(), square_loss, ROWS))


@case(2, *((layout, kind) for layout in ON_TWO for kind in ("net", "qwen3")))
@case(4, ("shard=2,tensor=2", "qwen3"))
def recompute_runs_blocks_twice_and_changes_nothing(kind):
    if kind == "net":
        build, loss_of, data, plan = Net, square_loss, ROWS, MLP_PLAN
    else:
        build, loss_of, data, plan = lambda: language_model(kind), language_loss, TOKENS, None
    model, calls = pa.parallelize(build(), plan=plan, recompute=True), []
    layer = model.layers[0].up if kind == "net" else model.model.layers[0].mlp
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    train(model, loss_of, data)
    assert len(calls) == 2 * 4
    assert_same_weights(model, train_alone(build(), loss_of, data))


@case(2, *((layout, precision) for layout in ON_TWO for precision in ("bf16", "fp16")))
def sixteen_bits_follow_the_variable(precision):
    dtype, gathered = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision], set()
    with setting("POLYACCEL_PRECISION", precision):
        model = pa.parallelize(language_model("llama"))
        model.lm_head.register_forward_pre_hook(lambda head, _: gathered.add(head.weight.dtype))
        train(model, language_loss, TOKENS)
    assert gathered == {dtype if pa.get_mesh()["shard"].size() > 1 else torch.float32}
    # Two steps move a weight by up to 0.02.
    assert_same_weights(model, train_alone(language_model("llama"), language_loss, TOKENS), 2e-3)


@case(2, "shard")
def one_ranks_overflow_skips_the_step_and_batch_norm_works_in_16_bits():
    with setting("POLYACCEL_PRECISION", "fp16"):
        model = pa.parallelize(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        before, scaler = pa.full_state_dict(model), pa.LossScaler(initial_scale=4)
        with pa.autocast():
            loss = square_loss(model, ROWS) * (1e38 if pa.get_rank() else 1)
        assert not scaler.step(loss, optimizer_of(model)).stepped
    assert torch.equal(pa.full_state_dict(model)["0.weight"], before["0.weight"])


def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(language_model("llama", True).bfloat16(), config)


@case(2, "replicate", "shard")
def lora_trains_over_frozen_bf16_weights():
    model = train(pa.parallelize(lora(), recompute=True), language_loss, TOKENS)
    dtypes = {(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    wanted = train_alone(lora(), language_loss, TOKENS)
    assert_same_weights(model, wanted, 1e-3)
    before, after = lora().state_dict(), wanted.state_dict()
    assert max((after[key] - before[key]).abs().max() for key in before) > 5e-3


@case(2, "shard")
def a_model_with_adapters_generates_and_merges():
    model, wanted = pa.parallelize(lora().float().eval()), lora().float().eval()
    options = {"input_ids": TOKENS[:1], "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**options), wanted.generate(**options))
    with torch.no_grad():
        got = model.merge_and_unload()(TOKENS).logits
        torch.testing.assert_close(got, wanted.merge_and_unload()(TOKENS).logits)


@case(2, *((layout, "llama") for layout in ON_TWO), ("shard", "gpt2"))
def an_empty_model_starts_from_the_weights_of_one_process(kind):
    with pa.empty_parameters():
        model = language_model(kind, True, seed=pa.get_rank())
    assert all(parameter.is_meta for parameter in model.parameters())
    assert not any(buffer.is_meta for buffer in model.buffers())
    train(pa.parallelize(model), language_loss, TOKENS)
    assert_same_weights(model, train_alone(language_model(kind, True), language_loss, TOKENS))


@case(2, *ON_TWO)
@case(4, "shard=2,tensor=2")
def an_empty_model_is_filled_from_a_hugging_face_folder():
    wanted = language_model("llama", True, seed=1)
    if pa.is_main_process():
        wanted.save_pretrained(folder("pretrained"))
    pa.barrier()
    with pa.empty_parameters():
        model = language_model("llama", True)
    pa.load_checkpoint(folder("pretrained"), into=pa.parallelize(model))
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, wanted(TOKENS).logits)


@case(1, "replicate")
@case(2, "shard")
def a_meta_model_that_nothing_filled_is_refused_until_it_is():
    with torch.device("meta"):
        model, with_buffer = nn.Sequential(Block()), Net()
    with pytest.raises(pa.PolyaccelError, match=r"buffer offset.*empty_parameters"):
        pa.parallelize(with_buffer)
    pa.parallelize(model)
    with pytest.raises(InvalidValueError, match=r"0.norm.weight.* and 3 more have no values"):
        model(ROWS)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(model(ROWS), ROWS)


@case(1, *(("shard", engine) for engine in ("ddp", "fsdp", "fsdp-tensor")))
def the_engines_run_on_one_rank(engine):
    """parallelize leaves them out on one device, so a single GPU reaches them only like this."""
    from polyaccel.training.layouts import agree_on_setup
    from polyaccel_torch.layouts import ddp, entries, plans, sharding

    model, mesh = Net(), pa.get_mesh()
    model.scale = nn.Parameter(model.scale.detach()[None])
    wanted = train_alone(copy.deepcopy(model), square_loss, ROWS)
    setup, found = agree_on_setup(pa.get_backend()), entries.find_entries(pa.to_device(model))
    if engine == "ddp":
        ddp.ReplicaSync(model, setup, {}).start(lambda: None)
    else:
        units = sharding.find_units(model, list(model.layers), found)
        if engine == "fsdp-tensor":
            plans.split_layers(plans.read_plan(model, MLP_PLAN, found, 2), found, mesh)
        sharding.shard(model, units, found, mesh["shard"], setup).start(lambda: None)
    optimizer = torch.optim.AdamW(
        model.parameters(), 0.01, eps=1e-3, weight_decay=0.1, foreach=False
    )
    assert_same_weights(train(model, square_loss, ROWS, optimizer), wanted)


@case(2, "replicate", "shard")
def only_rank_0_needs_values():
    with torch.device("meta" if pa.get_rank() else "cpu"):
        model = Net()
    train(pa.parallelize(model), square_loss, ROWS)
    assert_same_weights(model, train_alone(Net(), square_loss, ROWS))


@case(2, *ON_TWO)
@case(4, "shard=2,tensor=2")
def an_export_opens_with_from_pretrained():
    from transformers import AutoModelForCausalLM

    output = folder(f"export-{pa.get_mesh().shape}")
    model = pa.parallelize(language_model("llama", True))
    pa.export_checkpoint(model, output, dtype="bf16", max_shard_size=4000)
    assert len(list(output.glob("*.safetensors"))) > 1
    opened = AutoModelForCausalLM.from_pretrained(output)
    assert opened.config.architectures == ["LlamaForCausalLM"]
    wanted = language_model("llama", True).bfloat16().state_dict()
    torch.testing.assert_close(opened.state_dict(), wanted, atol=0, rtol=0)


@case(2, "shard")
def a_model_that_is_saved_before_it_runs_is_initialised_first():
    with pa.empty_parameters():
        model = nn.Sequential(Block())
    pa.save_checkpoint(folder("unrun"), {"model": pa.parallelize(model)})
    loaded = pa.load_checkpoint(folder("unrun"), into={"model": nn.Sequential(Block())})["model"]
    assert all(parameter.isfinite().all() for parameter in loaded.parameters())


@case(4, "replicate")
def a_run_resumes_through_every_layout():
    wanted = language_model("qwen3", True)
    wanted_optimizer = optimizer_of(wanted)
    for step, layout in enumerate([*ON_FOUR, "replicate"]):
        with in_layout(layout):
            model = pa.parallelize(language_model("qwen3", True, seed=step))
            state = {"model": model, "optimizer": optimizer_of(model)}
            if step:
                pa.load_checkpoint(folder("chain"), into=state)
            train(model, language_loss, TOKENS[step:][:12], state["optimizer"])
            pa.save_checkpoint(folder("chain"), state, step=step)
            train_alone(wanted, language_loss, TOKENS[step:][:12], wanted_optimizer)
            assert_same_weights(model, wanted)


@case(2, "shard")
def the_unsharded_parameters_are_freed_and_an_optimizer_of_them_is_refused():
    model = Net()
    stale, freed = [model.head.weight], weakref.ref(model.head.bias)
    pa.parallelize(model)
    assert freed() is None
    with pytest.raises(InvalidValueError, match="would train nothing"):
        torch.optim.SGD(stale).step()


def tied_two_ways():
    model = Net()
    model.layers[1].up.weight = model.layers[0].up.weight
    return model


def two_dtypes():
    model = Net()
    model.layers[0].up.bfloat16()
    return model


REFUSALS = {
    "no plan": (lambda: language_model("gpt2"), {}, "has no tp_plan"),
    "heads": (lambda: language_model("llama", num_key_value_heads=1), {}, "k_proj has 1 heads"),
    "lora": (lora, {}, "LoRA cannot be split"),
    "parameter": (Net, {"plan": {"head.weight": "grouped_gemm"}}, "polyaccel does not have"),
    "style": (Net, {"plan": {"head": "sideways"}}, "style 'sideways'"),
    "pattern": (Net, {"plan": {"layer.*.up": "colwise"}}, "matches no module"),
    "uneven": (Net, {"plan": {"head": "colwise"}}, "head has 1 features"),
    "tied": (tied_two_ways, {"plan": {"*0.up": "colwise", "*1.up": "rowwise"}}, "different ways"),
    "blocks": (Net, {"blocks": "Blok"}, "matches nothing"),
    "recompute": (Block, {"recompute": True}, "blocks="),
    "dtypes": (two_dtypes, {}, "in one dtype"),
    "lazy": (lambda: nn.LazyLinear(2), {}, "Run one batch"),
    "sparse": (lambda: nn.Embedding(4, 4, sparse=True), {}, "sparse=False"),
    "container": (lambda: nn.ModuleList([Net()]), {}, "has no forward"),
    "one rank": (lambda: nn.Linear(4, 2 + pa.get_rank()), {}, "where rank 1's has weight"),
}


@case(2, *(("tensor=2" if i < 8 else "shard", name) for i, name in enumerate(REFUSALS)))
def what_cannot_work_is_refused_on_every_rank_and_left_as_it_was(name):
    build, options, says = REFUSALS[name]
    model = build()
    before = list(map(id, model.parameters()))
    with pytest.raises(pa.PolyaccelError, match=says):
        pa.parallelize(model, **options)
    assert list(map(id, model.parameters())) == before


@case(2, "shard")
def wrong_calls_are_refused():
    with pytest.raises(UnsupportedError, match="Call parallelize"):
        pa.data_parallel(Net())
    with pytest.raises(InvalidValueError, match="laid out already"):
        pa.parallelize(pa.parallelize(Net()))
    with pytest.raises((InvalidTypeError, DistributedError), match="not a list"):
        pa.parallelize([] if pa.get_rank() else Net())
    with in_layout(ON_TWO[pa.get_rank()]), pytest.raises(DistributedError, match="same POLYACCEL"):
        pa.parallelize(Net())
    with in_layout("shard=3"), pytest.raises(InvalidValueError, match="POLYACCEL_PARALLEL=shard=3"):
        pa.init_distributed()
    with in_layout(""), pytest.raises(InvalidValueError, match="init_distributed before them"):
        list(pa.Loader(ROWS, 8))
        pa.init_distributed(parallel="tensor=2")


if __name__ == "__main__":
    main()
