"""Any order of calls, for two networks, gives the plain loop's weights or raises."""

import contextlib
import copy
import math
import random

import pytest
import torch
from torch.nn.functional import softplus

import polyaccel as pa
from polyaccel import errors

LOSSES = {
    "g": lambda nets, x: nets["g"](x).square().mean(),
    "d": lambda nets, x: nets["d"](x).square().mean(),
    "gd": lambda nets, x: softplus(nets["d"](nets["g"](x))).mean(),
}
RATE = 0.125


def networks():
    pa.set_backend("torch", "cpu")
    torch.manual_seed(0)
    return {"g": torch.nn.Linear(3, 3), "d": torch.nn.Linear(3, 1)}


def weights(nets):
    return [parameter.detach() for net in nets.values() for parameter in net.parameters()]


def optimizers_of(nets, **options):
    return {name: torch.optim.SGD(net.parameters(), RATE, **options) for name, net in nets.items()}


class Plain:
    """torch's own loop. It knows the whole step in advance, and runs it alone with GradScaler.

    A step takes the mean of the micro-batches since the last one, but not what `zero_grad` cleared.
    """

    def __init__(self, nets, fp16):
        self.nets, self.optimizers = nets, optimizers_of(nets)
        self.scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=2, enabled=fp16)
        self.waiting = {name: [] for name in nets}

    def backward(self, kind, x, factor):
        for batches in self.waiting.values():
            batches.append((kind, x, factor))

    def zero_grad(self, name):
        if any(name in kind for kind, _, _ in self.waiting[name]):
            self.waiting[name] = []
        if not any(key in kind for key, each in self.waiting.items() for kind, _, _ in each):
            self.waiting = {name: [] for name in self.nets}

    def step(self, names, together):
        grads = {}
        for name in names:
            self.optimizers[name].zero_grad()
            for kind, x, factor in self.waiting[name]:
                loss = LOSSES[kind](self.nets, x) * factor / len(self.waiting[name])
                self.scaler.scale(loss).backward()
            grads.update({p: p.grad.clone() for p in self.nets[name].parameters()})
        for parameter, grad in grads.items():
            parameter.grad = grad
        joint = torch.optim.SGD(list(grads), RATE)
        for optimizer in [joint] if together else [self.optimizers[name] for name in names]:
            self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 2.0)
            self.scaler.step(optimizer)
        self.scaler.update()
        self.waiting = {name: [] for name in self.nets}


def run_sequence(rng, fp16):
    """The number of steps that matched before the end, or before a refusal."""
    nets = networks()
    plain, optimizers = Plain(copy.deepcopy(nets), fp16), optimizers_of(nets)
    scaler = pa.LossScaler("fp16" if fp16 else "fp32", initial_scale=8, growth_interval=2)
    steps, calls = 0, []
    for _ in range(12):
        call = rng.choice(["backward", "backward", "step", "step", "step", "unscale", "zero_grad"])
        kind, x = rng.choice([*LOSSES]), torch.randn(4, 3)
        factor = math.inf if fp16 and rng.random() < 0.08 else 1.0
        names = rng.sample(kind, rng.randint(1, len(kind)))
        calls.append((call, kind, names, factor))
        loss = LOSSES[kind](nets, x) * factor
        if call == "zero_grad":
            optimizers[names[0]].zero_grad(set_to_none=rng.random() < 0.5)
            plain.zero_grad(names[0])
            continue
        plain.backward(kind, x, factor)
        try:
            if call == "step":
                scaler.step(loss, [optimizers[name] for name in names], clip=2.0)
            else:
                scaler.backward(loss)
            if call == "unscale":
                finite = [scaler.unscale(optimizers[name], clip=2.0).finite for name in names]
                for name, apply in zip(names, finite, strict=True):
                    if apply:
                        optimizers[name].step()
                    if rng.random() < 0.9:
                        optimizers[name].zero_grad(set_to_none=rng.random() < 0.5)
                    else:
                        return steps  # Adding to a used gradient has its own test.
                for name in nets.keys() - names:
                    optimizers[name].zero_grad()
        except errors.InvalidValueError:
            return steps
        if call != "backward":
            plain.step(names, together=call == "step")
            torch.testing.assert_close(weights(nets), weights(plain.nets), msg=str(calls))
            assert scaler.loss_scale == plain.scaler.get_scale()
            steps += 1
    return steps


@pytest.mark.parametrize("fp16", [False, True])
def test_any_sequence_matches_gradscaler_or_raises(fp16):
    steps = [run_sequence(random.Random(seed), fp16) for seed in range(100)]
    assert sum(steps) > 3 * len(steps), "refusing most sequences would prove nothing"


def gan_losses(nets, x, detach):
    fake = lambda: nets["g"](x).detach() if detach else nets["g"](x)  # noqa: E731
    return {
        "d": lambda: softplus(-nets["d"](x)).mean() + softplus(nets["d"](fake())).mean(),
        "g": lambda: softplus(-nets["d"](nets["g"](x))).mean(),
    }


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("detach", [True, False])
@pytest.mark.parametrize("way", ["step", "two scalers", "backward", "accumulate"])
def test_a_gan_trains_as_in_the_plain_loop(way, detach, precision):
    nets, batches = networks(), torch.randn(3, 2, 4, 3)
    reference = copy.deepcopy(nets)
    optimizers, their_optimizers = optimizers_of(nets), optimizers_of(reference)
    one, other = (pa.LossScaler(precision, initial_scale=8, growth_interval=1) for _ in range(2))
    scalers = {"d": one, "g": other if way == "two scalers" else one}
    for first, second in batches:
        if way == "accumulate":  # In turn, so the generator meets the discriminator at two ages.
            for x in (first, second):
                for name, loss in gan_losses(nets, x, detach).items():
                    with one.accumulate(nets[name], 2):
                        assert one.step(loss(), optimizers[name]).stepped == (x is second)
            early = gan_losses(copy_of := copy.deepcopy(reference), first, detach)["g"]()
            early = torch.autograd.grad(early / 2, [*copy_of["g"].parameters()])
        for name in "dg":
            ours, theirs = (
                [gan_losses(n, x, detach)[name] for x in (first, second)] for n in (nets, reference)
            )
            if way == "backward":
                one.backward(ours[0]())
                one.step(ours[1](), optimizers[name])
            elif way != "accumulate":
                scalers[name].step((ours[0]() + ours[1]()) / 2, optimizers[name])
            their_optimizers[name].zero_grad()
            if way == "accumulate" and name == "g":
                for parameter, grad in zip(reference["g"].parameters(), early, strict=True):
                    parameter.grad = grad
            else:
                (theirs[0]() / 2).backward()
            (theirs[1]() / 2).backward()
            their_optimizers[name].step()
    torch.testing.assert_close(weights(nets), weights(reference))


def scalars(precision="fp32", **options):
    pa.set_backend("torch", "cpu")
    a, b = torch.nn.Parameter(torch.zeros(())), torch.nn.Parameter(torch.zeros(()))
    optimizers = [torch.optim.SGD([each], 1.0) for each in (a, b)]
    return a, b, *optimizers, pa.LossScaler(precision, **options)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_what_the_user_added_by_hand_counts(precision):
    a, b, on_a, on_b, scaler = scalars(precision)
    for _ in range(3):
        scaler.scale(a * 2).backward()
        assert scaler.step(a * 3, on_a).norm == 5
        assert scaler.step(a * 7 + b, on_b).norm == 1


def test_an_optimizer_stepped_by_hand_keeps_what_steps_left_for_it():
    a, b, on_a, on_b, scaler = scalars()
    for _ in range(3):
        scaler.step(a + b * 2, on_a)
    assert scaler.unscale(on_b).norm == 6


def test_gradients_of_unclear_standing_are_refused():
    a, b, on_a, on_b, scaler = scalars("fp16")
    scaler.step(a + b, on_a)
    with pytest.raises(ValueError, match=r"another optimizer's step.*as a list"):
        scaler.unscale(on_b)
    (b * 1).backward()
    with pytest.raises(ValueError, match="did not use them"):
        scaler.step(b * 1, on_b)
    on_b.zero_grad()

    scaler.scale(a + b).backward()
    scaler.unscale(on_a)
    with pytest.raises(ValueError, match="unscaled already"):
        scaler.unscale(on_a)
    with pytest.raises(ValueError, match="unscaled already"):
        scaler.step(a * 1, on_a)
    with pytest.raises(ValueError, match="did not use them"):
        scaler.step(b * 1, on_b)
    scaler.backward(a * 1)
    with pytest.raises(ValueError, match="unscaled already"):
        scaler.unscale(on_a)
    on_a.zero_grad()
    on_b.zero_grad()

    scaler.backward(a * 1)
    with pytest.raises(ValueError, match="another optimizer or scaler"):
        pa.LossScaler().step(a * 1, on_a)
    with pytest.raises(ValueError, match="reached none of this optimizer's"):
        scaler.step(b * 1, on_b)


@pytest.mark.parametrize("own_scaler", [False, True])
def test_a_network_that_joins_late_does_not_start_with_a_leftover(own_scaler):
    a, b, on_a, on_b, first = scalars()
    for loss in (a * 1, a * 1, a + b):
        first.step(loss, on_a)
    scaler = pa.LossScaler() if own_scaler else first
    for _ in range(2):  # It is seen and dropped only if other optimizers keep the scaler looking.
        with contextlib.suppress(errors.InvalidValueError):
            assert scaler.step(b * 2, on_b).norm == 2
    on_b.zero_grad()
    assert scaler.step(b * 2, on_b).norm == 2


def test_two_trees_after_one_scale_share_it(trainer):
    scaler = pa.LossScaler("fp16", initial_scale=8, growth_interval=1)
    for first, scale in ((1.0, 16), (math.inf, 8), (1.0, 16)):
        scaled = [scaler.scale(pa.to_device(torch.tensor(value))) for value in (first, 3.0)]
        assert bool(scaler.unscale(scaled[0]).finite) == (first == 1)
        assert scaler.unscale(scaled[1])[1:] == (3, True) and scaler.loss_scale == scale


def test_parameters_can_still_be_swapped_and_gradients_saved(tmp_path):
    a, b, on_a, _, scaler = scalars()
    scaler.step(a + b, on_a)
    torch.save(b.grad, tmp_path / "grad.pt")
    assert torch.load(tmp_path / "grad.pt", weights_only=True) == 1
    torch.utils.swap_tensors(a, b)


class Wrapper:
    def __init__(self, inner):
        self.inner, self.calls = inner, 0

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self):
        self.calls += 1
        self.inner.step()


class KeepsBuffers(dict):
    """Like mmengine's wrapper it adds a group that is a bare tensor. It zeroes in place."""

    def __init__(self, inner):
        super().__init__(inner=inner)
        self.param_groups = [*inner.param_groups, {"params": torch.zeros(1)}]
        self.step = inner.step

    def zero_grad(self):
        self["inner"].zero_grad(set_to_none=False)


@pytest.mark.parametrize("wrap", [Wrapper, KeepsBuffers])
def test_wrappers_of_optimizers(wrap):
    a, b, on_a, on_b, scaler = scalars("fp16")
    on_a, on_b = wrap(on_a), wrap(on_b)
    for _ in range(2):
        assert scaler.step(a * 4, on_a, clip=1.0) == (4, True)
        buffer = a.grad
        assert scaler.step(a * 9 + b * 2, [on_b]) == (2, True)
    assert (a, b) == (-2, -4) and (buffer is None or a.grad is buffer)
    b.grad = torch.tensor(math.nan)
    assert pa.find_nonfinite({"b": on_b}) == ["b.param_groups[0][0]"]
    assert pa.clip_grad(on_a, 1.0).norm == 9 * 2**16


def test_closures_are_refused_with_a_way_that_works():
    a, _, on_a, _, scaler = scalars()
    optimizer = torch.optim.LBFGS([a])

    def closure():
        optimizer.zero_grad()
        scaler.backward(loss := (a - 3).square())
        scaler.unscale(optimizer)
        return loss.detach()

    for arguments in ((a * 1, optimizer), (closure, on_a)):
        with pytest.raises(errors.UnsupportedError, match=r"closure.*scaler\.backward"):
            scaler.step(*arguments)
    assert a.grad is None
    optimizer.step(closure)
    assert a.item() == pytest.approx(3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_accumulate_steps_on_the_weighted_mean_and_at_the_end(precision):
    a, _, optimizer, _, scaler = scalars(precision)
    model, results = torch.nn.Module(), []
    for index, (slope, weight) in enumerate([(2, 1), (6, 3), (math.nan, 0), (1, 5), (7, 1)]):
        with scaler.accumulate(model, 3, last=index == 4):
            results.append(scaler.step(a * slope, optimizer, weight=weight))
    assert [stepped for _, stepped in results] == [False, False, True, False, True]
    assert results[0].norm.isnan() and results[2].norm == 5 and a.item() == pytest.approx(-7)


def test_misuses_of_accumulate_are_refused():
    a, b, on_a, on_b, scaler = scalars()
    model = torch.nn.Module()
    with pytest.raises(ValueError, match="every must be at least 1"):
        scaler.accumulate(model, 0)
    with scaler.accumulate(model, 2):
        with pytest.raises(ValueError, match="cannot share a step"):
            scaler.backward(a * 1)
        with pytest.raises(ValueError, match="nested"), scaler.accumulate(model, 2):
            pass
        scaler.step(a * 1, on_a)
    with pytest.raises(ValueError, match=r"1 micro-batch\(es\) wait"):
        scaler.state_dict()
    on_a.zero_grad()
    with pytest.raises(ValueError, match=r"Leave out optimizer\.zero_grad"):
        scaler.step(a * 1, on_a)
    with scaler.accumulate(model, 2):
        scaler.step(a * 1, on_a)
    with pytest.raises(ValueError, match="was not stepped"), scaler.accumulate(model, 2):
        scaler.step(b * 1, on_b)
    assert scaler.step(a * 3, on_a) == (2, True)
