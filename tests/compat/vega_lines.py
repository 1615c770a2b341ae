"""One function for each line of the tables in docs/migrating.md. Two ranks run them in order.

Usage: vega_lines.py KIND FOLDER. No function asks which device it is on to decide what to call.
"""

import contextlib
import copy
import functools
import http.server
import io
import logging
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import polyaccel as pa
from polyaccel.compat import vega

KIND, FOLDER = sys.argv[1], Path(sys.argv[2])
ON_NPU = KIND == "npu"
LINES = []


def line(function):
    LINES.append(function)
    return function


def layer(*weights):
    model = nn.Linear(len(weights), 1, bias=False)
    model.weight.data = torch.tensor([weights], dtype=torch.float32)
    return pa.to_device(model)


def batch(*values):
    return pa.to_device(np.array([values], np.float32))


def close(tensor, expected):
    np.testing.assert_allclose(pa.to_numpy(tensor), expected, rtol=1e-5, atol=1e-6)


@line
def choose_framework_and_device():
    vega.set_backend()
    assert (vega.is_torch_backend(), vega.is_tf_backend(), vega.is_ms_backend()) == (1, 0, 0)
    assert (vega.is_npu_device(), vega.is_cpu_device()) == (ON_NPU, not ON_NPU)
    assert not vega.is_gpu_device()


@line
def name_and_bind_the_device():
    assert (pa.get_device().type, vega.get_devices()) == (KIND, f"{KIND}:0")


@line
def start_and_stop_the_group():
    pa.init_distributed(timeout=200)
    assert ("hccl" if ON_NPU else "gloo") in torch.distributed.get_backend()


@line
def count_devices():
    assert (pa.device_count(), pa.get_world_size()) == (1, 2)


@line
def rank_size_local_rank():
    world = pa.init_distributed()
    places = pa.all_gather_object((world.rank, world.local_rank, world.size, world.is_main))
    assert places == [(0, 0, 2, True), (1, 1, 2, False)]


@line
def seed():
    draws = []
    for value in (7, 7, 8):
        pa.set_seed(value)
        draws.append(torch.rand(3, device=pa.get_device()).tolist())
    assert draws[0] == draws[1] != draws[2]


@line
def move_to_the_device():
    model, loss, weight, inputs = pa.to_device(
        [nn.Linear(2, 2), nn.NLLLoss(torch.ones(2)), nn.Parameter(torch.ones(2)), {"x": np.ones(2)}]
    )
    assert {t.device.type for t in (model.weight, loss.weight, weight, inputs["x"])} == {KIND}
    assert weight.is_leaf


@line
def create_on_the_device():
    close(torch.ones(2, device=pa.get_device()) + batch(1, 2), [[2, 3]])


@line
def an_op_the_device_lacks():
    @pa.run_on_host
    def psnr(a, b):
        return (-10 * (a.double() - b.double()).square().mean().log10()).float()

    result = psnr(batch(0.5, 0.5), batch(0.4, 0.6))
    assert result.device.type == KIND
    close(result, 20)


@line
def static_shapes():
    assert pa.supports("dynamic_shapes") != ON_NPU
    losses = batch(1, 2, 6)
    mask = losses > 1
    gathers = pa.supports("dynamic_shapes")
    close(losses[mask].mean() if gathers else (losses * mask).sum() / mask.sum(), 4)


@line
def mixed_precision():
    model = layer(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scaler = pa.LossScaler(precision="fp16", initial_scale=8.0)
    stepped = []
    for value in (60000, 0.5):
        with pa.autocast("fp16"):
            out = model(batch(value, value))
        assert out.dtype == torch.float16
        stepped.append(bool(scaler.step(out.float().sum(), optimizer).stepped))
    assert stepped == [False, True]
    close(model.weight, [[0.5, 0.5]])
    if ON_NPU:
        assert torch.npu.amp.GradScaler.steps == 2


@line
def clip():
    model = layer(0, 0)
    model(batch(3, 4)).sum().backward()
    close(pa.clip_grad(model, 1.0).norm, 5)
    close(model.weight.grad, [[0.6, 0.8]])


@line
def wrap_the_model():
    rank = pa.get_rank()
    model = pa.data_parallel(layer(rank + 1.0))
    model(batch(2 * rank + 1)).sum().backward()
    close(pa.unwrap(model).weight, [[1]])
    close(pa.unwrap(model).weight.grad, [[2]])


@line
def average_and_broadcast():
    own = batch(pa.get_rank() + 1)
    close(pa.all_reduce(own, "mean"), [[1.5]])
    close(pa.broadcast(own, src=1), [[2]])


@line
def shard_the_data():
    seen = [row for rows in pa.Loader(np.arange(7), batch_size=4) for row in rows.tolist()]
    first, second = pa.all_gather_object(seen)
    assert first and second and sorted(first + second) == list(range(7))


@line
def save():
    pa.save_checkpoint(FOLDER / "saved", {"model": pa.data_parallel(layer(3, 4))})
    assert pa.load_checkpoint(FOLDER / "saved")["model"]["weight"].tolist() == [[3, 4]]


@line
def load():
    model = layer(0, 0)
    pa.load_checkpoint(FOLDER / "saved", into={"model": model})
    assert model.weight.device.type == KIND
    close(model.weight, [[3, 4]])
    with contextlib.suppress(pa.errors.CheckpointMismatchError):
        pa.load_checkpoint(FOLDER / "saved", into={"model": layer(0)})
        raise AssertionError("a checkpoint that does not fit was taken")


@line
def time_a_forward_pass():
    with pa.timer() as timing:
        layer(1)(batch(1))
        time.sleep(0.01)
    assert timing.seconds >= 0.01


@line
def gradient_norm_and_finite_checks():
    grads = {"good": batch(3, 4), "bad": batch(np.inf)}
    close(pa.grad_norm([grads["good"]]), 5)
    assert pa.all_finite([grads["good"]]) and not pa.all_finite(grads)
    [path] = pa.find_nonfinite(grads)
    assert "bad" in str(path)


@line
def scale_clip_and_step():
    for precision in ("fp32", "fp16"):
        model = layer(0, 0)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        step = pa.LossScaler(precision=precision).step(model(batch(3, 4)).sum(), optimizer, clip=1)
        close(step.norm, 5)
        close(model.weight, [[-0.6, -0.8]])


@line
def clip_through_the_optimizer():
    class Sharded(torch.optim.SGD):
        def clip_grad_norm(self, max_norm, norm_type=2.0):
            self.asked = max_norm
            return batch(5).sum()

    model = layer(0, 0)
    model(batch(1, 1)).sum().backward()
    optimizer = Sharded(model.parameters())
    close(pa.clip_grad(optimizer, 0.5).norm, 5)
    assert optimizer.asked == 0.5


@line
def memory_and_names():
    held = torch.ones(2**18, device=pa.get_device())
    assert pa.memory_stats().allocated >= held.nbytes
    assert (pa.device_info().name == "Simulated NPU") == ON_NPU


@line
def printing_and_logging_by_rank():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        pa.print_main("once")
    handler = logging.StreamHandler(out)
    handler.addFilter(pa.RankFilter())
    handler.setFormatter(logging.Formatter("%(rank)s %(message)s"))
    handler.handle(logging.makeLogRecord({"msg": "each", "levelno": logging.INFO}))
    assert pa.all_gather_object(out.getvalue()) == ["once\n0 each\n", "1 each\n"]


@line
def reduce_losses_and_meters():
    rank = pa.get_rank()
    assert pa.all_reduce({"a": rank, "b": 2.0}) == {"a": 1, "b": 4.0}
    mean = pa.Mean()
    mean.update(batch(4 * rank), 2 * rank + 1)
    assert mean.compute() == mean.compute() == 3


@line
def global_batch_size():
    assert [len(rows) for rows in pa.Loader(np.arange(12), batch_size=6)] == [3, 3]


@line
def keep_resume_and_fine_tune():
    run, model = FOLDER / "run", layer(0)
    for step in (1, 2, 3):
        model.weight.data += 1
        pa.save_checkpoint(run, {"model": model, "epoch": step}, step=step, keep=2)
        if step == 1:
            pa.save_checkpoint(FOLDER / "best", {"model": model})
    assert pa.latest_step(run) == pa.load_checkpoint(run)["epoch"] == 3
    with contextlib.suppress(FileNotFoundError):
        pa.load_checkpoint(run, step=1)
        raise AssertionError("the oldest step was kept")
    tuned = copy.deepcopy(model)
    pa.load_checkpoint(run, step=2, into={"model": tuned})
    close(tuned.weight, [[2]])
    pa.load_checkpoint(FOLDER / "best", into={"model": tuned})
    close(tuned.weight, [[1]])


@line
def load_a_wrapped_models_file_from_a_url():
    with pa.main_process_first():
        if pa.is_main_process():
            torch.save({"module.weight": torch.tensor([[9.0]])}, FOLDER / "old.pth")
    serve = functools.partial(http.server.SimpleHTTPRequestHandler, directory=FOLDER)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        model = layer(0)
        url = pa.broadcast_object(f"http://127.0.0.1:{server.server_port}/old.pth")
        pa.load_checkpoint(url, into=model)
        pa.barrier()
        server.shutdown()
    close(model.weight, [[9]])


@line
def stop_the_group():
    pa.shutdown()
    assert not torch.distributed.is_initialized()


for function in LINES:
    function()
    with (FOLDER / "passed").open("a") as passed:
        passed.write(f"{function.__name__}\n")
