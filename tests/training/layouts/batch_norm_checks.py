"""Batch norm on several ranks, against torch's own in one process."""

import math

import pytest
import torch
from torch import nn

import polyaccel as pa
from tests.training.layouts.kit import (
    assert_same_state,
    case,
    plain_steps,
    setting,
    square_loss,
    through_the_host,
)

# In batches of 3, a rank has a single row; and in the last batch, a filler. The mean is far from 0.
IMAGES = torch.randn(10, 2, 3, 3, generator=torch.Generator().manual_seed(0)) + 5
PLAN = {"up": "colwise", "down": "rowwise"}


class OwnForward(nn.BatchNorm2d):
    """It calls the function itself and adds an activation, as timm's BatchNormAct2d does."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, self.training).sin()


class Activated:
    def forward(self, x):
        return super().forward(x).sin()


NORMS = {
    "plain": lambda: nn.BatchNorm2d(4),
    "cumulative": lambda: nn.BatchNorm2d(4, momentum=None),
    "bare": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "sync": lambda: nn.SyncBatchNorm(4),
    "own forward": lambda: OwnForward(4),
    "subclass": lambda: type("Norm", (Activated, nn.BatchNorm2d), {})(4),
    "sync subclass": lambda: type("Norm", (Activated, nn.SyncBatchNorm), {})(4),
}
IN_ONE_PROCESS = {"sync": "plain", "sync subclass": "subclass"}


class Normed(nn.Module):
    """Its second norm has nine rows for each sample."""

    def __init__(self, norm="plain"):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(2, 4, 1), NORMS[norm](), nn.Tanh())
        self.up, self.down, self.norm = nn.Linear(4, 6), nn.Linear(6, 3), nn.BatchNorm1d(3)

    def forward(self, images):
        pixels = self.layers(images).permute(0, 2, 3, 1).reshape(-1, 4)
        return (self.norm(self.down(self.up(pixels).tanh())) + 1).tanh().view(len(images), -1)


def alone(norm="plain", loss_of=square_loss):
    return plain_steps(Normed(IN_ONE_PROCESS.get(norm, norm)), IMAGES.split(3), loss_of)


@case(1, ("replicate", "sync", True))
@case(2, *(("replicate", norm, False) for norm in NORMS), ("replicate", "cumulative", True))
@case(2, ("shard", "sync", True), ("tensor=2", "plain", False))
@case(4, *((layout, "plain", False) for layout in ("replicate", "tensor=2", "shard=2,tensor=2")))
def batch_norm_uses_the_whole_batch(norm, recompute):
    model = Normed(norm)
    kind = type(model.layers[1])
    pa.parallelize(model, plan=PLAN, blocks="layers", recompute=recompute)
    plain_steps(model, pa.Loader(IMAGES, 3))
    assert type(model.layers[1]) is kind
    assert_same_state(model, wanted := alone(norm))
    loader = pa.Loader(IMAGES, 3)
    with torch.no_grad():
        for images, all_images in zip(loader, IMAGES.split(3), strict=True):
            got = loader.gather(model.eval()(images)).cpu()
            torch.testing.assert_close(got, wanted.eval()(all_images), atol=1e-4, rtol=0)


@case(2, ("replicate", "scaler"), ("shard", "scaler"), ("replicate", "weight"))
def batch_norm_agrees_with_a_share_that_is_applied_to_the_loss(way):
    model, loader = pa.parallelize(Normed()), pa.Loader(IMAGES, 3)
    if way == "weight":
        plain_steps(model, loader, lambda model, rows: square_loss(model, rows) * loader.weight)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.5, weight_decay=0.1)
        scaler = pa.LossScaler()
        for images in loader:
            scaler.step(square_loss(model, images), optimizer)
    assert_same_state(model, alone())


@case(2, ("replicate", "host"), ("replicate", "data_parallel"))
def batch_norm_uses_the_whole_batch_under(way):
    place = pa.data_parallel if way == "data_parallel" else through_the_host
    assert_same_state(plain_steps(place(pa.to_device(Normed())), pa.Loader(IMAGES, 3)), alone())


@case(1, "replicate")
@case(2, "replicate", "shard")
def batch_norm_leaves_out_padding():
    def loss_of(model, batch):
        images, mask = batch
        spoilt = torch.where(mask[:, None, None, None], images, 100.0)
        return model(spoilt)[: max(int(mask.sum()), 1)].square().mean()

    model = plain_steps(pa.parallelize(Normed()), pa.Loader(IMAGES, 3, pad=True), loss_of)
    assert_same_state(model, alone())


@case(2, "replicate")
def batch_norm_takes_a_gradient_penalty():
    def loss_of(model, images):
        images = images.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(images).sum(), images, create_graph=True)
        return 0.1 * (slope.flatten(1).norm(dim=1) - 1).square().mean()

    model = plain_steps(pa.parallelize(Normed()), pa.Loader(IMAGES, 3), loss_of)
    assert_same_state(model, alone(loss_of=loss_of), 1e-4)


@case(2, ("replicate", "bf16"), ("replicate", "fp16"), ("shard", "bf16"))
def batch_norm_works_under_autocast(precision):
    def loss_of(model, images):
        with pa.autocast():
            output = model(images - 5)
        assert output.dtype == pa.compute_dtype()
        return output.float().square().mean()

    with setting("POLYACCEL_PRECISION", precision):
        model = plain_steps(pa.parallelize(Normed()), pa.Loader(IMAGES, 3), loss_of)
        assert_same_state(model, alone(loss_of=loss_of), 3e-3)


@case(1, "replicate")
@case(2, "replicate")
def batch_norm_may_be_compiled():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        model = pa.parallelize(Normed("plain"), blocks="layers", compile=True, recompute=True)
        plain_steps(model, pa.Loader(IMAGES, 3))
    assert_same_state(model, alone())


@case(2, "replicate")
def batch_norm_may_keep_to_its_rank():
    model, plain = pa.parallelize(Normed(), per_rank_statistics=True), Normed()
    for images in pa.Loader(IMAGES, 10):
        torch.testing.assert_close(model(images), plain(images))


@case(1, "replicate")
@case(2, "replicate")
def batch_norm_keeps_nan_out_of_its_statistics_and_refuses_one_value():
    model, plain, rows = pa.parallelize(nn.BatchNorm1d(2)), nn.BatchNorm1d(2), IMAGES[:, :, 0, 0]
    for part in pa.Loader(torch.cat([rows[:9], torch.full((1, 2), math.nan), rows]), 10):
        model(part)
    plain(rows)
    torch.testing.assert_close(model.running_var, plain.running_var)
    torch.testing.assert_close(model.running_mean, plain.running_mean)
    for part in pa.Loader(rows[:1], 4):
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            model(part)
