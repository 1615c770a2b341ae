"""On two ranks: a Hugging Face folder into shards, an export of them, and a sharded DCP folder."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict

import polyaccel

folder = Path(sys.argv[1])
polyaccel.set_backend("torch", "cpu")
polyaccel.init_distributed(parallel="shard")
config = transformers.MixtralConfig(
    vocab_size=31,
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_local_experts=3,
    tie_word_embeddings=True,
)


def sharded():
    with polyaccel.empty_parameters():
        model = transformers.MixtralForCausalLM(config)
    model = polyaccel.parallelize(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}


def train(model, optimizer):
    tokens = torch.arange(12).reshape(2, 6)
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return polyaccel.full_state_dict(model)


def assert_same(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


torch.manual_seed(0)
plain = transformers.MixtralForCausalLM(config)
plain.save_pretrained(folder / "pretrained")
polyaccel.barrier()
first = sharded()
polyaccel.load_checkpoint(folder / "pretrained", into=first["model"])
assert_same(polyaccel.full_state_dict(first["model"]), plain.state_dict())

trained = train(**first)
polyaccel.export_checkpoint(first["model"], folder / "exported", dtype="bf16", max_shard_size=999)
reopened = transformers.AutoModelForCausalLM.from_pretrained(folder / "exported")
assert reopened.config.architectures == ["MixtralForCausalLM"]
assert_same(reopened.state_dict(), {name: tensor.bfloat16() for name, tensor in trained.items()})
with pytest.raises(polyaccel.errors.CheckpointError, match="Cannot write"):
    polyaccel.export_checkpoint(first["model"], folder / "exported/config.json/below")

weights, slots = get_state_dict(first["model"], first["optimizer"])
checkpoint.save({"model": weights, "optimizer": slots}, checkpoint_id=folder / "dcp")
resumed = polyaccel.load_checkpoint(folder / "dcp", into=sharded())
assert_same(
    polyaccel.load_checkpoint(folder / "dcp", into={"model": plain})["model"].state_dict(), trained
)
assert_same(train(**resumed), train(**first))
