"""Resumes from MindSpore's own .ckpt files. It runs in MindSpore's environment."""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

import polyaccel
from polyaccel.cli import main

folder = Path(sys.argv[1])
polyaccel.set_backend("mindspore", "cpu")
x = ms.Tensor(np.sin(np.arange(24, dtype="float32")).reshape(6, 4))


def start(seed, depth=2):
    ms.set_seed(seed)
    model = nn.SequentialCell([nn.Dense(4, 4) for _ in range(depth)])
    optimizer = nn.Adam(model.trainable_params(), 0.1)
    return model, optimizer, nn.TrainOneStepCell(nn.WithLossCell(model, nn.MSELoss()), optimizer)


first, _, train = start(0)
train(x, x)
ms.save_checkpoint(train, str(folder / "all.ckpt"), append_dict={"epoch_num": 3})
ms.save_checkpoint(first, str(folder / "weights.ckpt"), crc_check=True)

for name in ("all.ckpt", "weights.ckpt"):
    alone = polyaccel.load_checkpoint(folder / name, into=start(1)[0])
    np.testing.assert_array_equal(alone(x).asnumpy(), first(x).asnumpy())
    assert main(["checkpoint", "export", str(folder / name), f"{folder / name}.safetensors"]) == 0
try:
    polyaccel.load_checkpoint(folder / "all.ckpt", into=start(1, depth=1)[0])
except polyaccel.errors.CheckpointMismatchError as error:
    assert "1.weight" in str(error)
else:
    raise AssertionError("A layer that the model lacks went unnoticed.")

weight = first[0].weight.asnumpy().tobytes()
changed = (folder / "weights.ckpt").read_bytes().replace(weight, weight[::-1])
(folder / "changed.ckpt").write_bytes(changed)
assert main(["checkpoint", "verify", str(folder / "changed.ckpt")]) == 1

resumed, optimizer, train_resumed = start(1)
polyaccel.load_checkpoint(folder / "all.ckpt", into={"model": resumed, "optimizer": optimizer})
train(x, x)
train_resumed(x, x)
np.testing.assert_array_equal(resumed(x).asnumpy(), first(x).asnumpy())
