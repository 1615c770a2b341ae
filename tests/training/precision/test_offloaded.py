"""Steps whose parameters are on the host, while the loss is on the selected accelerator."""

import sys

from tests.processes import run

SCRIPT = """
import copy, itertools, math, torch, polyaccel as pa
from torch.nn.functional import cross_entropy, linear

device = pa.set_backend("torch", "simnpu").device
torch.manual_seed(0)
first, x, y = torch.nn.Linear(4, 3), torch.randn(7, 4), torch.randint(3, (7,))
choices = ("fp32", "fp16"), (False, True), (False, True)
for precision, fused, weighted in itertools.product(*choices):
    model, reference = copy.deepcopy(first), copy.deepcopy(first)
    ours = torch.optim.AdamW(model.parameters(), 0.1, eps=1.0, fused=fused)
    theirs = torch.optim.AdamW(reference.parameters(), 0.1, eps=1.0)
    scaler = pa.LossScaler(precision, initial_scale=8)
    for factor in (1, math.nan, 1):
        for rows in (slice(0, 5), slice(5, 7)):
            on_device = [each.to(device) for each in (x[rows], model.weight, model.bias)]
            logits = linear(*on_device) * factor
            weight = torch.tensor(len(logits), device=device) if weighted else None
            with scaler.accumulate(model, 2):
                loss = cross_entropy(logits, y[rows].to(device))
                norm, stepped = scaler.step(loss, ours, clip=0.1, weight=weight)
        assert stepped is (factor == 1)
        if stepped:
            theirs.zero_grad()
            cross_entropy(reference(x), y).backward()
            wanted = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
            torch.testing.assert_close(norm, wanted)
            theirs.step()
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])
    assert scaler.loss_scale == (4 if precision == "fp16" else 1)
"""


def test_they_equal_the_plain_loops_and_skip_exactly():
    run([sys.executable, "-c", SCRIPT])
