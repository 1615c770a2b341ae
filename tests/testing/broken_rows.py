"""Runs the suite on simnpu rows that are each broken in one way, and prints what failed."""

import json
from contextlib import nullcontext
from dataclasses import fields
from unittest import mock

import torch

from polyaccel.plugin import MemoryStats, register_device
from polyaccel.testing import Suite
from polyaccel_simnpu import SIMNPU
from polyaccel_torch import TorchDevice

GOOD = {field.name: getattr(SIMNPU, field.name) for field in fields(SIMNPU)}


def failures(only, methods=None, patch=None):
    row = type("Broken", (TorchDevice,), methods or {})(**GOOD)
    register_device(row, replaces=True)
    with patch or nullcontext():
        results = list(Suite("torch", "simnpu").run(only))
    return {result.name: result.reason for result in results if result.status == "fail"}


def nothing(*args):
    return None


found = {"sound": failures(["seeding", "device", "placement"])}
found["seed"] = failures(["seeding"], patch=mock.patch("torch.simnpu.manual_seed_all", nothing))
found["state"] = failures(
    ["seeding", "checkpoints.the_random_stream_resumes"], {"set_rng_state": nothing}
)
found["move"] = failures(["placement"], {"native": lambda row, index: torch.device("cpu")})
found["memory"] = failures(["device"], {"memory_stats": lambda row, index: MemoryStats(total=0)})
found["claims"] = failures(
    ["device", "gradients.sparse_gradients_are_coalesced"],
    {"supports": lambda *args: True},
    mock.patch("torch.simnpu.stream", side_effect=RuntimeError("this chip has no streams")),
)
print(json.dumps(found))
