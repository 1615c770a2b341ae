"""Hugging Face folders into their own classes and back, compared with the libraries' own calls."""

import copy
import json
import logging
import sys

import pytest
import safetensors.torch
import torch

import polyaccel
from polyaccel import export_checkpoint, load_checkpoint
from polyaccel.errors import CheckpointError, CheckpointMismatchError

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]

BASE = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
TEXT = BASE | {"vocab_size": 32, "max_position_embeddings": 16, "pad_token_id": 0}
CAUSAL = TEXT | {"num_key_value_heads": 2, "head_dim": 4}
IMAGE = BASE | {"image_size": 8, "patch_size": 4}
PAIR = {"vocab_size": 32, "d_model": 8, "pad_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 8)]
}
ARCHITECTURES = {
    "BertForMaskedLM": TEXT,
    "GPT2LMHeadModel": {"vocab_size": 32, "n_embd": 8, "n_layer": 2, "n_head": 2},
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForCausalLM": CAUSAL,
    "MixtralForCausalLM": CAUSAL | {"num_local_experts": 11},
    "Qwen2MoeForCausalLM": CAUSAL
    | {"num_experts": 4, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 4},
    "T5ForConditionalGeneration": {"vocab_size": 32, "d_model": 8, "d_ff": 8, "num_layers": 1},
    "BartForConditionalGeneration": PAIR,
    "WhisperForConditionalGeneration": PAIR,
    "ViTForImageClassification": IMAGE,
    "Dinov2Model": IMAGE,
    "CLIPModel": {"text_config": TEXT, "vision_config": IMAGE},
    "LlavaForConditionalGeneration": {
        "text_config": CAUSAL | {"model_type": "llama"},
        "vision_config": IMAGE | {"model_type": "clip_vision_model"},
    },
    "ResNetModel": {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]},
}


def randomise(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def make(name, seed, like=None, **changes):
    import transformers

    cls = getattr(transformers, name)
    options = copy.deepcopy(ARCHITECTURES[like or name]) | changes
    return randomise(cls(cls.config_class(**options)), seed)


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def weights_in(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_folder_loads_into_its_class_and_exports_as_transformers_saves_it(name, tmp_path):
    saved, model = make(name, 0), make(name, 1)
    saved.save_pretrained(theirs := tmp_path / "theirs", max_shard_size=5000)
    load_checkpoint(theirs, into=model)
    assert_same(model, type(model).from_pretrained(theirs))

    export_checkpoint(model, ours := tmp_path / "ours", max_shard_size="1KB")
    assert len(list(ours.glob("*.safetensors"))) > 1
    torch.testing.assert_close(weights_in(ours), weights_in(theirs), rtol=0, atol=0)
    for config in theirs.glob("*config.json"):
        assert json.loads((ours / config.name).read_text()) == json.loads(config.read_text())
    assert_same(type(model).from_pretrained(ours), saved)


@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
        ("facebook/dinov2-small", "Dinov2Model"),
    ],
)
def test_a_real_model_loads_as_from_pretrained_loads_it(repository, name):
    import transformers
    from huggingface_hub import snapshot_download

    folder = snapshot_download(repository, allow_patterns=["config.json", "model.safetensors"])
    expected = getattr(transformers, name).from_pretrained(folder)
    with torch.device("meta"):
        model = type(expected)(expected.config)
    model.to_empty(device="cpu").tie_weights()
    assert_same(load_checkpoint(folder, into=model), expected)


def test_prefixes_old_names_and_other_heads(tmp_path, caplog):
    bert = {"like": "BertForMaskedLM"}
    make("BertForPreTraining", 0, **bert).save_pretrained(tmp_path)
    weights = {k.replace("Norm.weight", "Norm.gamma"): v for k, v in weights_in(tmp_path).items()}
    weights["bert.embeddings.position_ids"] = torch.arange(16)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    for name in ("BertModel", "BertForMaskedLM"):
        with caplog.at_level(logging.WARNING, "polyaccel"):
            model = load_checkpoint(tmp_path, into=make(name, 1, **bert))
        assert_same(model, type(model).from_pretrained(tmp_path))
        assert f"heads that {name} does not have" in caplog.text

    classifier = make("BertForSequenceClassification", 1, **bert)
    with pytest.raises(CheckpointMismatchError, match=r"missing.*classifier\.weight"):
        load_checkpoint(tmp_path, into=classifier)
    load_checkpoint(tmp_path, into=classifier, allow_missing=["classifier.*"])
    assert_same(classifier.bert, type(classifier.bert).from_pretrained(tmp_path))
    with pytest.raises(CheckpointMismatchError, match=r"left over.*layer\.1"):
        load_checkpoint(tmp_path, into=make("BertForMaskedLM", 1, num_hidden_layers=1))


def test_a_class_that_a_configuration_names_is_not_imported(tmp_path):
    (saved := make("GPT2DoubleHeadsModel", 0, like="GPT2LMHeadModel")).save_pretrained(tmp_path)
    saved.config.architectures += ["ZambaModel"]
    saved.config.save_pretrained(tmp_path)
    model = load_checkpoint(tmp_path, into=make("GPT2LMHeadModel", 1))
    assert_same(model.transformer, saved.transformer)
    assert "transformers.models.zamba.modeling_zamba" not in sys.modules


def test_strictness_survives_the_rules(tmp_path):
    make("MixtralForCausalLM", 0).save_pretrained(tmp_path)
    whole, model = weights_in(tmp_path), make("MixtralForCausalLM", 1)
    expert = next(key for key in whole if "experts.10.w1" in key)
    for weights in (
        whole | {"stray.weight": torch.ones(1)},
        {key: value for key, value in whole.items() if key != expert},
        {key: value for key, value in whole.items() if key != "lm_head.weight"},
    ):
        safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
        with pytest.raises(CheckpointMismatchError):
            load_checkpoint(tmp_path, into=model)
    assert_same(model, make("MixtralForCausalLM", 1))


@pytest.mark.parametrize("shard_size", [2000, 10**9])
def test_a_variant_loads_if_it_is_the_only_one_or_is_named(shard_size, tmp_path):
    name = "ViTForImageClassification"
    make(name, 0).half().save_pretrained(tmp_path, variant="fp16", max_shard_size=shard_size)
    expected = make(name, 0).half().float()
    assert_same(load_checkpoint(tmp_path, into={"model": make(name, 1)})["model"], expected)
    make(name, 2).save_pretrained(tmp_path, variant="ema")
    with pytest.raises(CheckpointError, match="several variants"):
        load_checkpoint(tmp_path)
    (path,) = tmp_path.glob("*fp16.json" if shard_size == 2000 else "*fp16*")
    assert_same(load_checkpoint(path, into=make(name, 1)), expected)
    with pytest.raises(CheckpointMismatchError, match="cast=True"):
        load_checkpoint(tmp_path / "model.ema.safetensors", into=make(name, 1).half())


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GPT2LMHeadModel"])
def test_a_folder_fills_a_model_on_meta(name, tmp_path):
    polyaccel.set_backend("torch", "cpu")
    (saved := make(name, 0)).save_pretrained(tmp_path)
    with polyaccel.empty_parameters():
        model = type(saved)(saved.config)
    model = polyaccel.parallelize(model)
    load_checkpoint(tmp_path, into=model)
    torch.testing.assert_close(polyaccel.full_state_dict(model), dict(saved.state_dict()))


def test_a_job_resumes_from_the_trainers_run_folder(tmp_path):
    import transformers

    def start(seed):
        model = make("GPTNeoXForCausalLM", seed)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, 9)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    first, resumed = start(0), start(1)
    options = transformers.TrainingArguments(tmp_path, max_steps=2, save_steps=1, use_cpu=True)
    samples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
    optimizers = first["optimizer"], first["scheduler"]
    transformers.Trainer(first["model"], options, None, samples, optimizers=optimizers).train()
    loaded = load_checkpoint(tmp_path, into=resumed | {"trainer_state": None})
    assert loaded["trainer_state"]["global_step"] == polyaccel.latest_step(tmp_path) == 2
    assert_same(resumed["model"], first["model"])
    slots = [run["optimizer"].state_dict()["state"] for run in (first, resumed)]
    torch.testing.assert_close(*slots, rtol=0, atol=0)
    assert resumed["scheduler"].state_dict() == first["scheduler"].state_dict()


def test_an_export_in_another_dtype_opens_in_that_dtype(tmp_path):
    model = make("LlamaForCausalLM", 0, tie_word_embeddings=True)
    export_checkpoint({"model": model, "epoch": 3}, tmp_path / "live", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "full")
    export_checkpoint(tmp_path / "full", tmp_path / "file", dtype="bf16", max_shard_size=1000)
    assert model.dtype is torch.float32
    for name in ("live", "file"):
        assert_same(type(model).from_pretrained(tmp_path / name), copy.deepcopy(model).bfloat16())


def adapted(kind, seed, name="default", **changes):
    import peft

    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"]} | changes
    config = {
        "lora": lambda: peft.LoraConfig(**lora),
        "dora": lambda: peft.LoraConfig(**lora, use_dora=True),
        "head": lambda: peft.LoraConfig(**lora, modules_to_save=["lm_head"]),
        "embedding": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
        "ia3": lambda: peft.IA3Config(),
        "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }[kind]()
    model = peft.get_peft_model(make("LlamaForCausalLM", 0), config, name)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    return model


@pytest.mark.parametrize("kind", ["lora", "dora", "head", "embedding", "ia3", "prompt"])
def test_an_adapter_loads_into_its_peft_model_and_exports_as_peft_saves_it(kind, tmp_path):
    (saved := adapted(kind, 1)).save_pretrained(theirs := tmp_path / "theirs")
    assert_same(load_checkpoint(theirs, into=adapted(kind, 2)), saved)
    if kind != "prompt":
        export_checkpoint(saved, ours := tmp_path / "ours")
        torch.testing.assert_close(weights_in(ours), weights_in(theirs), rtol=0, atol=0)
        assert_same(type(saved).from_pretrained(make("LlamaForCausalLM", 0), ours), saved)


def test_an_adapter_must_fit(tmp_path):
    adapted("lora", 1).save_pretrained(tmp_path)
    named = load_checkpoint(tmp_path, into=adapted("lora", 2, "mine"))
    assert_same(named, adapted("lora", 1, "mine"))
    for changes, why in [
        ({"lora_alpha": 32}, "lora_alpha=32"),
        ({"r": 4}, "has shape"),
        ({"target_modules": ["q_proj"]}, "left over.*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "missing.*k_proj"),
    ]:
        with pytest.raises(CheckpointMismatchError, match=why):
            load_checkpoint(tmp_path, into=adapted("lora", 2, **changes))
    adapted("lora", 1, init_lora_weights="pissa").save_pretrained(tmp_path)
    with pytest.raises(CheckpointMismatchError, match="saved one has pissa"):
        load_checkpoint(tmp_path, into=adapted("lora", 2))


def test_an_adapter_loads_into_a_transformers_model_that_has_one(tmp_path):
    (saved := adapted("lora", 1)).save_pretrained(tmp_path)
    model = make("LlamaForCausalLM", 0)
    model.add_adapter(saved.peft_config["default"])
    assert_same(load_checkpoint(tmp_path, into=model), saved.get_base_model())


def test_the_base_models_folder_goes_under_the_adapters(tmp_path):
    import peft

    (base := make("LlamaForCausalLM", 5)).save_pretrained(tmp_path)
    model = adapted("head", 1)
    before = {k: v.clone() for k, v in model.state_dict().items() if "lora_" in k}
    load_checkpoint(tmp_path, into=model)
    expected = peft.get_peft_model(base, model.peft_config["default"]).state_dict() | before
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["lora", "head"])
def test_a_folder_with_a_base_model_and_its_adapter_loads_both(kind, tmp_path):
    make("LlamaForCausalLM", 0).save_pretrained(tmp_path)
    (saved := adapted(kind, 1)).save_pretrained(tmp_path)
    assert_same(load_checkpoint(tmp_path, into=randomise(adapted(kind, 2), 3)), saved)
    with pytest.raises(CheckpointMismatchError, match="a model and an adapter"):
        load_checkpoint(tmp_path, into=make("LlamaForCausalLM", 0))


def test_a_diffusers_model(tmp_path):
    import diffusers

    def autoencoder(seed):
        return randomise(diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2), seed)

    autoencoder(0).half().save_pretrained(theirs := tmp_path / "theirs", variant="fp16")
    old_names = {k.replace(".to_q.", ".query."): v for k, v in weights_in(theirs).items()}
    safetensors.torch.save_file(old_names, next(theirs.glob("*.safetensors")))
    model = load_checkpoint(theirs, into=autoencoder(1))
    assert_same(model, autoencoder(0).half().float())
    export_checkpoint(model, tmp_path / "ours", max_shard_size=2000)
    assert_same(diffusers.AutoencoderKL.from_pretrained(tmp_path / "ours"), model)
