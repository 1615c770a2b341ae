"""A split model under `torch.compile`, in the ways that scripts and libraries ask for it."""

import gc
from contextlib import contextmanager

import torch

import polyaccel as pa
from tests.training.layouts.kit import (
    MLP_PLAN,
    ROWS,
    TOKENS,
    Net,
    assert_same_state,
    assert_same_weights,
    case,
    language_loss,
    language_model,
    plain_steps,
    square_loss,
    train,
    train_alone,
)
from tests.training.layouts.ordinary_checks import DATA, Encoder, encoded, penalised


@contextmanager
def compiled_graphs():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield graphs
    assert graphs
    torch.compiler.reset()  # Its caches may hold a batch, which later checks would take as kept.
    gc.collect()


@case(2, ("replicate", False), ("shard", True), ("tensor=2", True))
def each_block_is_compiled(recompute):
    with compiled_graphs() as graphs:
        model = pa.parallelize(Net(), plan=MLP_PLAN, recompute=recompute, compile=True)
        train(model, square_loss, ROWS)
    assert all("tanh" in graph.print_readable(False) for graph in graphs)
    assert_same_weights(model, train_alone(Net(), square_loss, ROWS))


@case(2, "tensor=2")
def a_compiled_block_may_follow_a_split_embedding():
    with compiled_graphs():
        model = pa.parallelize(language_model("llama", num_hidden_layers=1), compile=True)
        train(model, language_loss, TOKENS)
    plain = train_alone(language_model("llama", num_hidden_layers=1), language_loss, TOKENS)
    assert_same_weights(model, plain)


@case(2, "shard", "tensor=2")
def a_script_may_compile_the_model_or_a_loss_of_its_weights():
    model, plain = pa.parallelize(Encoder(), plan=MLP_PLAN), Encoder()
    with compiled_graphs():
        plain_steps(torch.compile(model), [DATA])
    plain_steps(plain, [DATA])
    for loss_of in (penalised, encoded):
        with compiled_graphs():
            plain_steps(model, pa.Loader(DATA[:5], 5), torch.compile(loss_of))
        plain_steps(plain, [DATA[:5]], loss_of)
    assert_same_state(model, plain)


@case(2, *((layout, kind) for layout in ("shard", "tensor=2") for kind in ("torch", "torchao")))
def an_optimizer_is_compiled_once(kind):
    import torchao.optim

    def trained(model, compiles):
        make = torchao.optim.AdamW8bit if kind == "torchao" else torch.optim.AdamW
        optimizer = make(model.layers[0].up.parameters(), 0.01, eps=1e-3)
        step = torch.compile(optimizer.step) if compiles else optimizer.step
        counts = []
        for _ in range(3):
            square_loss(model, ROWS).backward()
            step()
            model.zero_grad()
            counts.append(len(graphs))
        assert counts[0] == counts[-1]
        return model

    with compiled_graphs() as graphs:  # torchao's compiles itself.
        model = trained(pa.parallelize(Net(), plan=MLP_PLAN), kind == "torch")
        assert_same_state(model, trained(Net(), False))
