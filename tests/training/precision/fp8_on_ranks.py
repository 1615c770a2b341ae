"""Run on two ranks, with a folder: fp8 in each layout, beside bf16 in the same layout."""

import os
import sys
from pathlib import Path

import torch

import polyaccel as pa
from tests.training.precision.fp8_kit import TOKENS, Casts, language_model, losses


def train(kind, precision, **options):
    os.environ["POLYACCEL_PRECISION"] = precision
    model = pa.parallelize(language_model(kind), **options)
    return model, losses(model, 8)


pa.set_backend("torch")
pa.init_distributed(timeout=200)
for number, (layout, kind, options) in enumerate(
    [
        ("replicate", "llama", {}),
        ("shard", "llama", {"recompute": True}),
        ("shard", "gpt2", {}),
        ("tensor=2", "llama", {}),
    ]
):
    os.environ["POLYACCEL_PARALLEL"] = layout
    _, reference = train(kind, "bf16", **options)
    model, curve = train(kind, "fp8", **options)
    torch.testing.assert_close(curve, reference, atol=0, rtol=0.01)
    with Casts() as casts, pa.autocast(), torch.no_grad():
        model(pa.to_device(TOKENS[:1]))
    assert len(casts.shapes) == {"llama": 26, "gpt2": 14}[kind], (layout, casts.shapes)

    folder = Path(sys.argv[1], str(number))
    pa.save_checkpoint(folder, {"model": model})
    os.environ["POLYACCEL_PRECISION"] = "fp32"
    plain = pa.load_checkpoint(folder, into={"model": language_model(kind)})["model"]
    torch.testing.assert_close(dict(plain.state_dict()), pa.full_state_dict(model), atol=0, rtol=0)
print("right")
