"""Checks that need simnpu, which stays torch's accelerator for good. Prints each one's failure."""

import json
import runpy
import sys
import tempfile
import traceback
import warnings
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import polyaccel as pa
import polyaccel.compare

DEVICE = pa.set_backend("torch", "simnpu").device
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
aten = torch.ops.aten


@contextmanager
def kernel(op, function):
    """Give the device `function` for `op`. It gets host tensors, and the host's op first."""

    def run(*args, **kwargs):
        on_host = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        result = function(op, *on_host, **kwargs)
        if op._schema.is_mutable:
            for tensor, value in zip(tree_leaves(args[0]), tree_leaves(on_host[0]), strict=True):
                tensor.copy_(value)
            return None if result is None else args[0]
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), result)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, run, "PrivateUse1")
    try:
        yield
    finally:
        library._destroy()


def scaled(factor, output=0):
    def function(op, *args, **kwargs):
        result = op(*args, **kwargs)
        if isinstance(result, tuple):
            return tuple(x * factor if i == output else x for i, x in enumerate(result))
        return result * factor

    return function


def with_element(value, at=-7):
    def function(op, *args, **kwargs):
        result = op(*args, **kwargs)
        result.view(-1)[at] = value(result.view(-1)[at])
        return result

    return function


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def exit_code(script):
    try:
        runpy.run_path(script)
    except SystemExit as stop:
        return stop.code
    except (AssertionError, RuntimeError):
        return 1
    return 0


def only_difference(op, function, fn, *args):
    """Also checks that the reproducer fails with that kernel, and passes without it."""
    with kernel(op, function):
        report = pa.compare(fn, *args)
        (difference,) = report.differences
        assert exit_code(difference.reproducer) == 1
    assert exit_code(difference.reproducer) == 0
    assert difference.op == op.overloadpacket.__name__
    json.loads(report.to_json())
    return difference


def assert_right(fn, *args):
    report = pa.compare(fn, *args)
    assert report.compared and not report.differences, report
    return report


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(16, 16), nn.GELU()

    def forward(self, x):
        x = self.linear(x)
        return self.act(x)


ACT_LINE = f"{__file__}:{Block.forward.__code__.co_firstlineno + 2}"


def check_a_forward_op_is_named_with_its_module_line_and_size():
    model = nn.Sequential(nn.Tanh(), Block(), nn.Linear(16, 2)).to(DEVICE)
    found = only_difference(aten.gelu.default, scaled(1.5), model, randn(4, 16))
    assert (found.model, found.module, found.where) == ("Sequential", "1.act", ACT_LINE)
    assert (found.kind, found.direction, found.inputs) == ("value", "forward", ["float32[4, 16]"])
    assert found.error > 0.05 and found.host_error < 1e-6 and found.ratio > 1e5


def check_a_backward_op_has_its_forward_line_also_when_recomputed():
    model = nn.Sequential(Block()).to(DEVICE)
    for reentrant in (None, False, True):

        def step(x, reentrant=reentrant):
            y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
            y.sum().backward()

        x = randn(4, 16).requires_grad_()
        found = only_difference(aten.gelu_backward.default, scaled(1.01), step, x)
        assert (found.direction, found.module, found.where) == ("backward", "0.act", ACT_LINE)


def check_small_errors_are_caught_in_each_dtype():
    for dtype, error in zip(FLOATS, (2e-5, 3e-2, 4e-3), strict=True):
        x, weight = randn(32, 64, dtype=dtype), randn(64, 48, dtype=dtype)
        only_difference(aten.gelu.default, scaled(1 + error), functional.gelu, x)
        only_difference(aten.mm.default, scaled(1 + error), torch.mm, x, weight)


def check_one_wrong_element_in_a_million():
    for dtype in FLOATS:
        x = torch.rand(1000, 1000).to(DEVICE, dtype)
        found = only_difference(aten.exp.default, with_element(lambda y: y * 1.1), torch.exp, x)
        assert "output[999, 993]" in found.detail and "(1 of 1,000,000 wrong)" in found.detail


def check_a_wrong_element_beside_a_huge_mask():
    x, mask = randn(8, 8), torch.full((8, 8), -1e30).triu(1).to(DEVICE)
    only_difference(aten.add.Tensor, with_element(lambda y: y + 0.01), torch.add, x, mask)


def check_integers_and_booleans_are_exact():
    large = torch.full((100,), 2**55).to(DEVICE)
    only_difference(aten.cumsum.default, with_element(lambda y: y + 1), torch.cumsum, large, 0)
    only_difference(aten.gt.Scalar, with_element(lambda y: ~y), torch.gt, randn(50), 0)
    only_difference(
        aten.argmax.default, with_element(lambda y: (y + 1) % 9), torch.argmax, randn(9, 9), 1
    )


def check_a_later_output_and_running_statistics():
    found = only_difference(
        aten.native_layer_norm.default, scaled(1.1, 2), functional.layer_norm, randn(4, 16), [16]
    )
    assert found.detail.startswith("output 2[")
    # This kernel computes its output, but leaves the statistics as they were.
    norm = nn.BatchNorm1d(16).to(DEVICE)
    only_difference(aten.native_batch_norm.default, scaled(1), norm, randn(4, 16))


def check_ops_that_write_in_place():
    only_difference(
        aten.mul_.Tensor, lambda op, x, y: op(x, y * 1.01), torch.Tensor.mul_, randn(9), randn(9)
    )

    def step(**options):
        weights = [randn(5, 5), randn(7)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        torch.optim.AdamW(weights, **options).step()

    def skip_last(op, tensors, others, weight):
        op(tensors[:-1], others[:-1], weight)

    only_difference(aten._foreach_lerp_.Scalar, skip_last, lambda: step(foreach=True))
    assert "_fused_adamw_" in assert_right(lambda: step(fused=True)).ops

    def too_fast(op, *args, lr, **options):
        op(*args, lr=lr * 2, **options)

    only_difference(aten._fused_adamw_.default, too_fast, lambda: step(fused=True))


def check_a_kernel_that_misreads_strides():
    def as_if_contiguous(x):
        return x.cpu().as_strided(x.shape, (x.size(1), 1)).sin().to(DEVICE)

    library = torch.library.Library("aten", "IMPL")
    library.impl("sin", as_if_contiguous, "PrivateUse1")
    assert_right(torch.sin, randn(3, 4))
    (found,) = pa.compare(torch.sin, randn(3, 4).T).differences
    assert exit_code(found.reproducer) == 1
    library._destroy()


def check_a_wrong_shape_a_wrong_dtype_and_a_changed_input():
    x = randn(4, 6)
    assert only_difference(aten.sin.default, lambda op, x: op(x).T, torch.sin, x).kind == "shape"
    assert (
        only_difference(aten.sin.default, lambda op, x: op(x).half(), torch.sin, x).kind == "dtype"
    )
    library = torch.library.Library("aten", "IMPL")
    library.impl("sin", lambda x: x.copy_(x.cpu().sin()).clone(), "PrivateUse1")
    (found,) = pa.compare(torch.sin, x).differences
    assert (found.kind, exit_code(found.reproducer)) == ("input", 1)
    library._destroy()


def check_the_first_nan_is_the_devices_or_the_programs():
    x = randn(4, 16)
    for value in (torch.nan, torch.inf):
        spoil = with_element(lambda y, value=value: value)
        found = only_difference(aten.tanh.default, spoil, lambda: (x.tanh() * 2).softmax(1).sum())
        assert found.kind == "nan"
    assert assert_right(lambda: (x.log() * 2).sum()).first_nan.op == "log"
    assert assert_right(lambda: (x.exp() * 2).sum()).first_nan is None
    # A kernel that hides a NaN is as wrong as one that makes one.
    only_difference(aten.log.default, lambda op, x: op(x).nan_to_num(), torch.log, x)


def check_a_missing_op_is_named_and_the_run_goes_on():
    def lacking(op, *args):
        raise NotImplementedError("no such kernel")

    x = randn(5).requires_grad_()
    with kernel(aten.roll.default, lacking), kernel(aten.mul_.Tensor, lacking):
        report = pa.compare(lambda: x.roll(1).mul_(x.detach()))
        assert report.result.device == DEVICE
        assert [exit_code(each.reproducer) for each in report.differences] == [1, 1]
    assert [(each.op, each.kind) for each in report.differences] == [
        ("roll", "missing"),
        ("mul_", "missing"),
    ]
    assert report.result.cpu().equal(x.cpu().roll(1) * x.cpu())
    assert report.cure == "POLYACCEL_HOST_OPS=roll,mul_"


def check_the_programs_own_errors_pass_through_and_a_kernels_is_named():
    def crash(op, x):
        raise RuntimeError("stream failure 507015")

    for mistake in (lambda: randn(3) + randn(4), lambda: randn(3) + torch.ones(3)):
        with pytest.raises(RuntimeError), pa.compare() as report:
            mistake()
        assert not report.differences
    with kernel(aten.sin.default, crash), pytest.raises(RuntimeError), pa.compare() as report:
        randn(3).sin()
    assert [(each.op, each.kind) for each in report.differences] == [("sin", "error")]


def check_sums_that_cancel_are_no_fault():
    def one_by_one(op, x, dtype=None):
        return torch.tensor(np.add.accumulate(x.float().numpy().ravel())[-1]).to(x.dtype)

    with kernel(aten.sum.default, one_by_one):
        for dtype in FLOATS:
            rows = torch.randn(60, 2000)
            rows = (rows - rows.mean(1, keepdim=True)).to(DEVICE, dtype)
            assert_right(lambda rows=rows: [row.sum() for row in rows])
        assert_right(torch.sum, torch.rand(10**6).to(DEVICE))


def check_a_host_that_is_exact_by_luck_raises_no_alarm():
    """The host sums a bias's gradient in bfloat16, so its error is large, but now and then zero."""
    torch.simnpu.settings.own_rounding = True
    layer = nn.Conv1d(1, 1, 1).to(DEVICE, torch.bfloat16)
    for _ in range(60):
        x, grad = (randn(64, 1, 16, dtype=torch.bfloat16) for _ in range(2))
        assert_right(lambda x=x, grad=grad: layer(x).backward(grad))


def check_ties_are_no_fault_but_a_repeated_index_is():
    torch.simnpu.settings.own_rounding = True
    x = torch.randint(3, (6, 40)).float().to(DEVICE)
    assert not x.argmax(1).cpu().equal(x.cpu().argmax(1))
    assert_right(
        lambda: (x.argmax(), x.argmin(1), x.max(0), x.min(1, True), x.sort(), x.kthvalue(9))
    )
    assert_right(lambda: (x.topk(5), x.topk(3, 0), randn(6, 40).topk(9, sorted=False)))

    def last_of_each_window(op, x, *args):
        values, indices = op(x.flip(-1, -2), *args)
        return values.flip(-1, -2), x[0].numel() - 1 - indices.flip(-1, -2)

    with kernel(aten.max_pool2d_with_indices.default, last_of_each_window):
        assert_right(functional.max_pool2d, x[None], 2)

    def repeats(op, *args):
        values, indices = op(*args)
        return values, indices[:, :1].expand_as(indices).clone()

    with kernel(aten.topk.default, repeats):
        assert pa.compare(x.topk, 2).differences
    with kernel(aten.sort.stable, lambda op, x, **options: torch.sort(x.flip(-1))):
        assert pa.compare(x.sort, stable=True).differences


def check_tf32_is_a_fault_unless_the_user_chose_it():
    def truncating(op, *matrices):
        return op(*((each.view(torch.int32) & ~0x1FFF).view(torch.float32) for each in matrices))

    a, b = torch.rand(32, 64).to(DEVICE), randn(64, 48)
    only_difference(aten.mm.default, truncating, torch.mm, a, b)
    torch.set_float32_matmul_precision("high")
    try:
        with kernel(aten.mm.default, truncating):
            assert_right(lambda: (a @ b, a @ a.T))
        only_difference(aten.mm.default, scaled(1.02), torch.mm, a, b)
    finally:
        torch.set_float32_matmul_precision("highest")


def check_fused_attention_is_compared_though_the_host_has_no_such_kernel():
    forward = aten._scaled_dot_product_efficient_attention.default
    backward = aten._scaled_dot_product_efficient_attention_backward.default
    on_cpu = aten._scaled_dot_product_flash_attention_for_cpu

    def attend(op, query, key, value, bias, keep, dropout, is_causal):
        return *on_cpu(query, key, value, dropout, is_causal), torch.zeros(()), torch.zeros(())

    def attend_backward(op, grad, query, key, value, bias, out, sums, *rest):
        function = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *function(grad, query, key, value, out, sums, 0.0, rest[-1]), None

    def step(dtype):
        inputs = [randn(2, 2, 24, 16, dtype=dtype).requires_grad_() for _ in range(3)]
        forward(*inputs, None, True, 0.0, True)[0].backward(randn(2, 2, 24, 16, dtype=dtype))

    with kernel(forward, attend), kernel(backward, attend_backward):
        for dtype in FLOATS:
            assert backward.overloadpacket.__name__ in assert_right(step, dtype).ops
        with kernel(forward, lambda op, *args: attend(op, *args[:-1], False)):
            assert "efficient_attention" in pa.compare(step, torch.bfloat16).differences[0].op


def check_what_is_not_compared_is_listed_and_runs_once():
    calls = []

    @torch.library.custom_op("shop::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x * 2

    compiled = torch.compile(lambda x: x.sin() + 1, backend="eager", fullgraph=True)
    for _ in range(2):  # The second time, it is compiled already.
        report = assert_right(lambda: compiled(double(functional.dropout(randn(9)))))
        reasons = {op: reason.partition(":")[0] for op, reason in report.not_compared}
        assert reasons == {
            "native_dropout": "random",
            "shop::double": "custom kernel",
            "torch.compile": "compiled",
        }
    assert len(calls) == 2


def check_the_run_is_unchanged():
    def train():
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(16, 2, 32).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.randn(5, 3, 16, device=DEVICE)).square().mean().backward()
            optimizer.step()
        return [*model.parameters(), torch.rand(3), torch.rand(3, device=DEVICE)]

    torch.simnpu.settings.own_rounding = True
    state = np.random.get_state()[1].copy()
    with kernel(aten.relu.default, scaled(1.1)):
        report = pa.compare(train)
        assert all(map(torch.equal, report.result, train()))
    assert [each.calls for each in report.differences] == [2]
    assert (state == np.random.get_state()[1]).all()


def check_inference_mode_names_the_kernel_and_not_the_layer():
    with torch.inference_mode():
        only_difference(aten.addmm.default, scaled(1.1), Block().to(DEVICE), randn(4, 16))


def check_a_reproducer_imports_only_torch_and_the_devices_package():
    found = only_difference(aten.sin.default, scaled(2), torch.sin, randn(1, 3).expand(4, 3))
    text = Path(found.reproducer).read_text("utf-8")
    assert "polyaccel" not in text.partition("\n")[2].replace("polyaccel_simnpu.autoload", "")
    assert Path(found.reproducer).parent.stat().st_mode & 0o077 == 0


if __name__ == "__main__":
    tempfile.tempdir = sys.argv[1]
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    failures = {}
    for name, check in list(globals().items()):
        if name.startswith("check_") and all(word in name for word in sys.argv[2:]):
            torch.manual_seed(0)
            torch.simnpu.settings.own_rounding = False
            try:
                with redirect_stdout(sys.stderr):
                    failures[name] = check()
            except BaseException:
                failures[name] = traceback.format_exc()
    print(json.dumps(failures))
