"""Scripts that leave the device to a library. The answers are those of plain torch on the CPU."""

import json
import os
import tempfile
from pathlib import Path

import cases
import torch
from cases import is_on_device
from torch import nn
from torch.testing import assert_close

X = torch.linspace(-1, 1, 32).reshape(8, 4).sin()


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 2)


def weight_after_one_step():
    model = linear()
    model(X).square().mean().backward()
    return (model.weight - 0.5 * model.weight.grad).detach()


def gpt2():
    import transformers

    transformers.set_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, n_positions=16)
    return transformers.GPT2LMHeadModel(config)


def trainer_for(folder, **options):
    import transformers

    rows = [{"input_ids": torch.arange(4) + i, "labels": torch.arange(4) + i} for i in range(8)]
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, **options}
    settings = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **options)
    return transformers.Trainer(gpt2(), settings, train_dataset=rows, eval_dataset=rows)


def case_trainer_in_bf16_resumes_exactly():
    trainer, dtypes = trainer_for("run", bf16=True, learning_rate=0.1), set()
    trainer.model.lm_head.register_forward_hook(lambda _, x, y: dtypes.add(y.dtype))
    trainer.train()
    assert is_on_device(*trainer.model.parameters()) and dtypes == {torch.bfloat16}
    assert trainer.args.world_size == int(os.environ.get("WORLD_SIZE", 1))
    assert trainer.evaluate()["eval_loss"] > 0
    resumed = trainer_for("resumed", bf16=True, learning_rate=0.1)
    resumed.train(resume_from_checkpoint="run/checkpoint-2")  # Dropout needs the random state.
    assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def case_trainer_in_fp16():
    trainer = trainer_for("half", fp16=True, max_steps=1, save_strategy="no")
    trainer.train()
    assert is_on_device(*trainer.model.parameters())
    if cases.KIND == "cpu":
        journal = Path(json.loads(os.environ["_POLYACCEL_REDIRECT"])["journal"])
        assert "fp16, which is float32" in journal.read_text()
    else:
        assert trainer.accelerator.scaler.is_enabled()


def case_device_map_and_pipeline():
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        gpt2().save_pretrained(folder)
        for device_map in ("auto", "cuda", {"": 0}):
            model = transformers.GPT2LMHeadModel.from_pretrained(folder, device_map=device_map)
            assert is_on_device(*model.parameters()), device_map
    prompt = torch.arange(3)[None]
    expected = gpt2().eval().generate(prompt, max_new_tokens=3)
    assert torch.equal(model.generate(prompt.cuda(), max_new_tokens=3).cpu(), expected)
    for options in ({}, {"device": 0}, {"device": "cuda"}):
        pipeline = transformers.FeatureExtractionPipeline(gpt2(), **options)
        assert is_on_device(*pipeline.model.parameters()), options


def case_accelerate():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = Accelerator(mixed_precision="no"), linear()
    loader = torch.utils.data.DataLoader(X, 8 // accelerator.num_processes)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(wrapped(batch).square().mean())
        optimizer.step()
    assert is_on_device(batch, model.weight) and accelerator.device == batch.device
    assert len(accelerator.gather(batch)) == 8
    assert_close(model.weight.cpu(), weight_after_one_step())
    accelerator.save_state("state")
    draw = torch.rand(2, device=accelerator.device)
    accelerator.wait_for_everyone()
    accelerator.load_state("state")
    assert torch.equal(torch.rand(2, device=accelerator.device), draw)


def train_with_fabric(**options):
    from lightning_fabric import Fabric

    fabric, model = Fabric(**options), linear()
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.5))
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(X, 8 // fabric.world_size))
    for batch in loader:
        fabric.backward(wrapped(batch).square().mean())
        optimizer.step()
    assert is_on_device(batch, model.weight)
    return model.weight.cpu()


def train_with_lightning(**options):
    import pytorch_lightning as lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = linear()

        def training_step(self, batch):
            assert is_on_device(batch, self.layer.weight, torch.ones(1, device=self.device))
            loss = self.layer(batch).square().mean()
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    model = Regression()
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, **options)
    trainer.fit(model, torch.utils.data.DataLoader(X, 8 // trainer.world_size))
    return model.layer.weight.cpu()


def case_fabric_and_lightning():
    for train in (train_with_fabric, train_with_lightning):
        assert_close(train(accelerator="auto"), weight_after_one_step())
        in_bf16 = train(accelerator="gpu", precision="bf16-mixed")
        assert 1e-6 < (in_bf16 - weight_after_one_step()).abs().max() < 0.02


def case_diffusers():
    import diffusers

    def sample(device):
        torch.manual_seed(0)
        unet = diffusers.UNet2DModel(
            sample_size=4,
            block_out_channels=(4,),
            norm_num_groups=2,
            layers_per_block=1,
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            attention_head_dim=2,
        )
        pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(device)
        assert device == "cpu" or is_on_device(*unet.parameters())
        generator = torch.Generator(device).manual_seed(1)
        return pipeline(generator=generator, num_inference_steps=2, output_type="np").images

    assert_close(sample("cuda"), sample("cpu"))


if __name__ == "__main__":
    cases.run(globals())
