"""Trains tiny real models on kernels that are right but round in their own way. Prints JSON."""

import json
import sys

import diffusers
import torch
import transformers
from torch import nn

import polyaccel as pa
import polyaccel.compare

DEVICE = pa.set_backend("torch", "simnpu").device
SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 128}


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Dropout(), nn.Linear(32, 10)),
    )
    images, labels = torch.randn(16, 3, 20, 20).to(DEVICE), torch.randint(10, (16,)).to(DEVICE)
    return model, lambda dtype: nn.functional.cross_entropy(model(images.to(dtype)), labels)


def bert():
    config = transformers.BertConfig(num_attention_heads=2, **SIZES)
    model = transformers.BertForMaskedLM(config)
    ids = torch.randint(99, (8, 16)).to(DEVICE)
    return model, lambda dtype: model(ids, attention_mask=(ids > 20).long(), labels=ids).loss


def llama():
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **SIZES)
    model = transformers.LlamaForCausalLM(config)
    ids = torch.randint(99, (8, 16)).to(DEVICE)
    return model, lambda dtype: model(ids, labels=ids).loss


def unet():
    model = diffusers.UNet2DModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    images, times = torch.randn(2, 3, 8, 8).to(DEVICE), torch.tensor([3, 900]).to(DEVICE)
    return model, lambda dtype: (model(images.to(dtype), times).sample - images).square().mean()


def lstm():
    model = nn.Sequential(nn.Embedding(99, 32), nn.LSTM(32, 32, 2, batch_first=True))
    ids = torch.randint(32, (8, 12)).to(DEVICE)
    return model, lambda dtype: nn.functional.cross_entropy(model(ids)[0].mT, ids)


def train(build, dtype, autocast):
    torch.manual_seed(0)
    model, loss_of = build()
    weights = torch.float32 if autocast else dtype
    model.to(DEVICE, weights).train()
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, foreach=autocast)
    # The first scale is so large that the step overflows, as it does in a real run.
    for scale in (2.0**24, 2.0**8, 2.0**8) if autocast and dtype == torch.float16 else (1, 1):
        with torch.autocast(DEVICE.type, dtype, enabled=autocast):
            loss = loss_of(weights)
        (loss * scale).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


if __name__ == "__main__":
    torch.simnpu.settings.own_rounding = True
    found = {}
    for build in (cnn, bert, llama, unet, lstm):
        for name in sys.argv[1:]:
            arguments = build, getattr(torch, name.removeprefix("autocast-")), "-" in name
            report = pa.compare(train, *arguments)
            found[f"{build.__name__} {name}"] = {
                "compared": report.compared,
                "differences": [f"{each.op} {each.detail}" for each in report.differences],
                "worst": max(report.trace.points, key=lambda point: point.share)[1:3],
                "is_unchanged": report.result.equal(train(*arguments)),
                "skipped": report.skipped_by_reason(),
            }
    print(json.dumps(found))
