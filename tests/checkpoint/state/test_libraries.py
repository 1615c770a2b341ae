"""Other libraries' models and optimizers resume as if they had never stopped."""

import importlib

import pytest
import torch
from torch import nn

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.errors import CheckpointMismatchError
from tests.checkpoint.state.test_torch_objects import assert_equal, train

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def on_torch(fresh_selection):
    polyaccel.set_backend("torch", "cpu")


def named(name, **options):
    module, _, cls = name.rpartition(".")
    return lambda params: getattr(importlib.import_module(module), cls)(params, **options)


def wrapped(name, **options):
    return lambda params: named(name, **options)(torch.optim.SGD(params, momentum=0.9))


OPTIMIZERS = {
    "madgrad": named("madgrad.MADGRAD"),
    "schedulefree": named("schedulefree.AdamWScheduleFree"),
    "schedulefree wrapper": wrapped("schedulefree.ScheduleFreeWrapper"),
    "lookahead": wrapped("pytorch_optimizer.Lookahead", k=3),
    **{
        name: named(f"pytorch_optimizer.{name}")
        for name in (
            "AdaFactor",
            "Prodigy",
            "SOAP",
            "Shampoo",
            "SM3",
            "Ranger",
            "Conda",
            "ScalableShampoo",
        )
    },
    "torchao 8 bits": named("torchao.optim.AdamW8bit"),
    "torchao 4 bits": named("torchao.optim.AdamW4bit"),
    "torchao fp8": named("torchao.optim.AdamWFp8"),
}


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_resumes_bit_for_bit(tmp_path, kind, used):
    def job():
        model = nn.Linear(64, 64)  # torchao quantises the slots of 4,096 values and more.
        optimizer = OPTIMIZERS[kind](list(model.parameters()))
        getattr(optimizer, "train", lambda: None)()
        return [model, optimizer]

    batch, unbroken, resumed = torch.randn(4, 64), job(), job()
    with torch.compiler.set_stance("force_eager"):
        save_checkpoint(tmp_path, train(*unbroken, 2, batch))
        load_checkpoint(tmp_path, into=train(*resumed, used, batch))
        assert_equal(*(train(*state, 3, batch)[0].state_dict() for state in (resumed, unbroken)))


def quantised(config, **options):
    from torchao import quantization

    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 32))
    quantization.quantize_(model, getattr(quantization, config)(**options))
    assert type(model[0].weight) is not nn.Parameter
    return model


@pytest.mark.parametrize(
    "config",
    [
        "Int8WeightOnlyConfig",
        "Int8DynamicActivationInt8WeightConfig",
        "IntxWeightOnlyConfig",
        "Float8WeightOnlyConfig",
    ],
)
def test_a_model_quantised_by_torchao_returns(tmp_path, config):
    saved, fresh, batch = quantised(config), quantised(config), torch.randn(2, 64)
    save_checkpoint(tmp_path, saved, blocking=False)
    assert_equal(load_checkpoint(tmp_path, into=fresh)(batch), saved(batch))
    other = quantised(config)
    other.load_state_dict(load_checkpoint(tmp_path, into=other.state_dict()))
    assert_equal(other(batch), saved(batch))


def test_a_model_that_was_quantised_in_another_way_is_refused(tmp_path):
    save_checkpoint(tmp_path, quantised("IntxWeightOnlyConfig", weight_dtype=torch.int4))
    for wrong, message in [
        (quantised("IntxWeightOnlyConfig"), "made with torch.int8 here.*torch.int4"),
        (nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 32)), "dense here"),
    ]:
        with pytest.raises(CheckpointMismatchError, match=message):
            load_checkpoint(tmp_path, into=wrong)


@pytest.mark.parametrize("to_empty", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Bert", "Gemma2"])
def test_a_transformers_model_on_meta_gets_its_buffers_too(tmp_path, caplog, family, to_empty):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads)
    saved = transformers.AutoModel.from_config(config).eval()
    saved.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config).eval()
    random_state = torch.get_rng_state()
    load_checkpoint(tmp_path, into=model.to_empty(device="cpu") if to_empty else model)
    assert_equal(dict(model.named_buffers()), dict(saved.named_buffers()))
    ids = torch.tensor([[1, 5, 3]])
    assert_equal(model(ids)[0], saved(ids)[0])
    assert_equal(torch.get_rng_state(), random_state)
    assert "garbage" not in caplog.text


def test_an_mmengine_config_returns(tmp_path):
    from mmengine.config import Config

    values = {"model": {"depth": 50, "stages": (1, 2)}, "hooks": [{"type": "Log"}]}
    save_checkpoint(tmp_path, {"config": Config(values)})
    template = Config({"model": {"depth": 18}})
    loaded = load_checkpoint(tmp_path, into={"config": template})["config"]
    assert (loaded.to_dict(), loaded.hooks[0].type) == (values, "Log")
