"""Random programs of device branches give the same result before and after, on CUDA and the CPU.

They run on a model of the machine, since no test may need a GPU: a tensor is a number and a device.
"""

import random
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from polyaccel.migrate.migration import Migration
from polyaccel.migrate.source import apply

TESTS = [
    *["torch.cuda.is_available()", "vega.is_gpu_device()", "vega.is_npu_device()"] * 2,
    *["torch.npu.is_available()", "vega.is_cpu_device()", "flag", "x.is_cuda", "device == 'cuda'"],
]
STATEMENTS = [
    *["x = x.cuda()", "x = x.npu()", "x = x.to(vega.get_devices())"] * 3,
    *["y = x.cuda(1)", "y = x", "y = x.cpu()", "y = x.cuda()", "x = x.plus()", "return x, y, 0"],
    *["device = 'cuda'", "device = 'cpu'", "x = x.to(device)", "torch.cuda.synchronize()", "pass"],
]


class Device(str):
    type = property(lambda self: self.partition(":")[0])


def machine(kind):
    """`torch`, `vega` and `pa`, and a tensor, on a machine that has this kind of device."""

    def device(name, index=None):
        name, _, written = name.partition(":")
        if name not in (kind, "cpu"):
            raise RuntimeError("no such device")
        return Device(name if name == "cpu" else f"{name}:{written or index or 0}")

    @dataclass(frozen=True)
    class Tensor:
        value: int = 0
        device: Device = "cpu"
        is_cuda = property(lambda self: self.device.type == "cuda")

        def plus(self):
            return replace(self, value=self.value + 1)

        def to(self, name, index=None):
            return replace(self, device=device(name, index))

        def __getattr__(self, name):
            return partial(self.to, name)

    def vendor(name):
        return SimpleNamespace(is_available=lambda: kind == name, synchronize=lambda: device(name))

    vega = SimpleNamespace(get_devices=lambda: device(kind))
    for word, name in {"gpu": "cuda", "npu": "npu", "cpu": "cpu"}.items():
        setattr(vega, f"is_{word}_device", vendor(name).is_available)
    modules = {
        "torch": SimpleNamespace(cuda=vendor("cuda"), npu=vendor("npu")),
        "vega": vega,
        "polyaccel": SimpleNamespace(get_device=partial(device, kind), synchronize=lambda: None),
    }
    return modules, Tensor().cpu()


def outcome(code, kind, flag):
    modules, tensor = machine(kind)
    scope = {"__builtins__": {"__import__": lambda name, *_: modules[name]}}
    exec(code, scope)
    try:
        return repr(scope["f"](tensor, tensor, "cpu", flag))
    except RuntimeError:
        return None


plan = partial(Migration(Path()).plan, Path("program.py"))


def random_test(rng):
    first, second = rng.choices(TESTS, k=2)
    return rng.choice(
        [first] * 6 + [f"not {first}", f"{first} or {second}", f"{first} and {second}"]
    )


def random_block(rng, indent):
    lines = []
    for _ in range(rng.choice([1, 1, 1, 2])):
        if len(indent) > 2 or (len(indent) > 1 and rng.random() < 0.8):
            lines.append(indent + rng.choice(STATEMENTS))
            continue
        headers = [f"if {random_test(rng)}:", *[f"elif {random_test(rng)}:"] * rng.randint(0, 1)]
        for header in headers + ["else:"] * rng.randint(0, 1):
            lines += [indent + header, *random_block(rng, indent + " ")]
    return lines


def test_a_rewrite_keeps_the_meaning_and_is_final():
    count = 400
    rng, compared, collapsed = random.Random(0), 0, 0
    for _ in range(count):
        body = "\n".join(random_block(rng, " "))
        old = (
            f"import torch, vega\ndef f(x, y, device, flag):\n{body}\n return x, y, x.to(device)\n"
        )
        old += "used = torch\n"
        edits, findings = plan(old)
        new = apply(old, edits)
        assert plan(new)[0] == [], old + new
        collapsed += any(each.code == "branch" for each in findings)
        # A program that names only the NPU is meant to take CUDA in its place.
        knows_cuda = "cuda" in body or "gpu" in body
        for kind in ("cpu", "cuda")[: 1 + knows_cuda]:
            for flag in (False, True):
                if expected := outcome(old, kind, flag):
                    assert outcome(new, kind, flag) == expected, f"{kind}, {flag}\n{old}{new}"
                    compared += 1
    assert compared > count
    assert collapsed > count / 20
