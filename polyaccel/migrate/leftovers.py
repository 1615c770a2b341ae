"""What ties a file to one kind of device after the rules have done what they can."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from polyaccel.migrate.findings import Note
from polyaccel.migrate.imports import PLUGINS
from polyaccel.migrate.names import last_name
from polyaccel.migrate.project import KIND, is_own_move
from polyaccel.migrate.rewriter import Rewriter
from polyaccel.migrate.rules.conditions import describe_test, kind_compared
from polyaccel.migrate.rules.devices import Use, label_of, use_of
from polyaccel.migrate.rules.distributed import ENGINE, is_ddp_device
from polyaccel.migrate.rules.moves import receiver_of_move
from polyaccel.migrate.rules.predicates import read_test
from polyaccel.migrate.source import line_of

_LIBRARIES = {
    "cupy": r"cupyx?",
    "triton": r"triton",
    "apex": r"apex|amp_C",
    "nvml": r"pynvml|py3nvml|nvidia_smi|GPUtil|gpustat|nvitop",
    "extension": r"torch\.utils\.cpp_extension\.(CUDA\w+|\w+_paths)|(.*\.)?\w+_cuda(_\w+)?",
    "vendor-library": r"pycuda|numba\.cuda|cuda|cudf|cuml|cugraph|nvidia|(torch_)?tensorrt|nvtx"
    r"|flash_attn\w*|xformers|bitsandbytes|transformer_engine|tinycudann|npu_bridge|npu_device"
    r"|torch_(npu|mlu|musa|xla)|habana_frameworks|intel_extension_for_pytorch",
}
_LIBRARY_PATTERNS = {code: re.compile(rf"({names})(\.|$)") for code, names in _LIBRARIES.items()}
_VENDOR_NAME = re.compile(
    rf"torch\.(backends\.)?({KIND}|cudnn)\b|torch\.(version|Tensor)\.({KIND}|hip)"
    rf"|torch\._C\._{KIND}"
    r"|horovod\b|(.*\.)?vega\..*get_devices"
)
_CAPABILITY_NEEDED = {
    r"is_bf16_supported|get_device_capability": "bf16",
    r"[sS]tream": "streams",
}
_ADVICE = {
    r"Event": "Time a block with polyaccel.timer().",
    r"mem|Memory": "polyaccel.memory_stats() has what every device reports.",
    r"get_device_prop": "polyaccel.device_info() has what every device reports.",
    r"rng_state": "Use polyaccel.get_rng_state() and polyaccel.set_rng_state().",
    r"seed": "Use polyaccel.set_seed(), once the program has chosen its devices.",
    r"device_count": "Use polyaccel.device_count(), once the program has chosen its devices.",
    r"nvtx|profiler|cudart": "Use torch.profiler, or remove it.",
    r"\.amp": "Use polyaccel.autocast() and polyaccel.LossScaler().",
    r"Tensor$": "Say dtype= and device=polyaccel.get_device(), or test .dtype.",
    r"device(_of|s)?$": "Pass polyaccel.get_device() to what needs a device.",
    r"horovod": "Use polyaccel.init_distributed() and polyaccel.data_parallel().",
}
_STRINGS = {
    "device-name": re.compile(rf"{KIND}(:\S*)?|/(device:)?(?i:gpu|npu):\S*|torch\.{KIND}\.\w+"),
    "engine-name": re.compile(rf"{ENGINE.pattern}|\S*:[nh]ccl\S*"),
    "visible-devices": re.compile(r"\w+_VISIBLE_(DEVICES|MODULES)(=.*)?"),
    "nvml": re.compile(r"(\S*/)?(nvidia|npu|rocm)-smi\b.*", re.DOTALL),
}
_CHOOSES_DEVICE = re.compile(r"accelerator|device(_target|_category)?|backend|platform")
_METHODS = {"pin_memory": "pinned_memory", "record_stream": "streams"}

WORDS = re.compile(
    r"cuda|CUDA|cudnn|\.hip\b|(?<![a-z])(?:[nxh]pu|mlu|musa|mps)|(?i:gpu|[nhcmx]ccl|cncl)|Ascend|-smi"
    r"|_VISIBLE_|get_devices|DataParallel|data_parallel|SyncBatchNorm|pin_memory|record_stream"
    r"|GradScaler|cpp_extension|\.to\(|\.device\(|\bdevice *=|map_location|output_device"
    r"|device_ids|\.Tensor\(|\.accelerator\b"
    r"|cupy|triton|apex|amp_C|nvml|nvidia|nvitop|nvtx|cudf|cuml|cugraph|tensorrt|flash_attn"
    r"|xformers|bitsandbytes|transformer_engine|habana_|intel_extension|horovod|torch_xla"
)
"""A line with none of these needs no look. Nor does a file."""


def _library(name: str, line: int, is_import: bool) -> Note | None:
    for code, pattern in _LIBRARY_PATTERNS.items():
        if found := pattern.match(name):
            # A function such as `to_cuda` is no extension. A module that is used as one is.
            is_function = code == "extension" and found[0] == name
            if is_function and not is_import and not name.startswith("torch."):
                return None
            return Note(code, line, (found[1],))
    return None


def _imported_name(name: str, line: int, is_import: bool = False) -> Note | None:
    if _VENDOR_NAME.match(name):
        for pattern, capability in _CAPABILITY_NEEDED.items():
            if re.search(pattern, name):
                return Note("needs-capability", line, (capability,))
        advice = (text for pattern, text in _ADVICE.items() if re.search(pattern, name))
        return Note("vendor-call", line, (name, next(advice, "Guard it, or do without.")))
    if name.startswith("torch.") and not is_import:
        if re.search(r"\.(DataParallel|data_parallel)$", name):
            return Note("data-parallel", line)
        # These follow torch's build, and not the device that the operator chose.
        if re.fullmatch(r"torch\.accelerator\.(current_accelerator|is_available)", name):
            return Note("device-name", line)
        if ".SyncBatchNorm" in name:
            return Note("sync-batchnorm", line)
        if ENGINE.fullmatch(name):
            return Note("engine-name", line)
    if name in PLUGINS:
        return Note("vendor-call", line, (name, "polyaccel imports it when its device is chosen."))
    return _library(name, line, is_import)


def _is_only_tested(node: ast.AST, file: Rewriter) -> bool:
    """Whether the node is just named in `isinstance`."""
    for outer in file.source.ancestors(node):
        if isinstance(outer, ast.Call):
            return last_name(outer.func) == "isinstance"
    return False


def _reference(node: ast.Name | ast.Attribute, file: Rewriter) -> Note | None:
    name, parent = file.names.resolve(node), file.source.parents[node]
    if not name:  # Such as `self.torch.cuda`, whose meaning cannot be followed.
        is_torch = isinstance(node, ast.Attribute) and last_name(node.value) == "torch"
        name = f"torch.{last_name(node)}" if is_torch else ""
    if isinstance(node.ctx, ast.Store) and (name.startswith("torch.backends.") or name in PLUGINS):
        return None  # A hint that any build of torch takes, or a stand-in for an import.
    if read_test(parent, file):
        return None
    note = _imported_name(name, line_of(node))
    is_wrapper = note and note.code in ("data-parallel", "sync-batchnorm")
    return None if is_wrapper and _is_only_tested(node, file) else note


def _import(node: ast.alias, file: Rewriter) -> Note | None:
    name = file.names.imported(node)
    is_plain = isinstance(file.source.parents[node], ast.Import)
    if name.startswith("torch.backends.") or (is_plain and not node.asname and ".cuda" in name):
        return None  # Every build of torch has these.
    return _imported_name(name, node.lineno, is_import=is_plain)


def _string(node: ast.Constant | ast.JoinedStr, file: Rewriter) -> Note | None:
    first = node.values[0] if isinstance(node, ast.JoinedStr) and node.values else node
    text, parent = getattr(first, "value", None), file.source.parents[node]
    if not isinstance(text, str) or isinstance(parent, ast.Expr) or kind_compared(parent):
        return None
    function = last_name(getattr(parent, "func", None))
    if function in ("print", "info", "debug", "warning"):
        return None
    if text.lower() in ("gpu", "ascend") and (
        _CHOOSES_DEVICE.fullmatch(label_of(node, file)) or function.endswith("devices")
    ):
        return Note("device-name", node.lineno)
    code = next((code for code, pattern in _STRINGS.items() if pattern.fullmatch(text)), None)
    return Note(code, node.lineno) if code else None


def _call(node: ast.Call, file: Rewriter) -> Note | None:
    function, line = file.names.called(node), line_of(node)
    if receiver_of_move(node) and not function.startswith("torch."):
        return Note("unsure-move", line)
    if isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS:
        return Note("needs-capability", line, (_METHODS[node.func.attr],))
    options = {keyword.arg: keyword.value for keyword in node.keywords}
    is_pinned = getattr(options.get("pin_memory"), "value", None) is True
    if is_pinned and re.fullmatch(r"torch\.\w+", function):
        return Note("needs-capability", line, ("pinned_memory",))
    if function == "torch.distributed.barrier" and "device_ids" in options:
        return Note("device-name", line)
    if function == "torch.set_default_tensor_type" and re.search(KIND, file.source.of(node)):
        return Note("default-type", line)
    if function == "torch.Tensor" and "sets_default_type" in file.project.traits:
        is_moved = last_name(file.source.parents[node]) in ("to", "cuda")
        return None if is_moved else Note("default-type", line)
    if ".cpp_extension.load" in function and re.search(r"(?i)\.cu\b|cuda", file.source.text):
        return Note("extension", line)
    if re.fullmatch(r"torch\.(amp\.)?GradScaler", function) and "'cpu'" not in ast.unparse(node):
        advice = "Use polyaccel.get_backend().row.grad_scaler(), or polyaccel.LossScaler()."
        return Note("vendor-call", line, ("torch's GradScaler, which needs float64,", advice))
    return None


def _is_device_number(node: ast.expr, file: Rewriter) -> bool:
    """Whether it looks like a GPU's number, in a place where a number means CUDA."""
    if is_ddp_device(node, file):
        return not isinstance(node, ast.IfExp | ast.Constant)
    is_number = type(getattr(file.names.value(node), "value", None)) is int
    looks_so = is_number or re.search(r"(^|_)(gpu|rank|gpu_id)$", last_name(node))
    if not looks_so or use_of(node, file) is not Use.AT_ONCE:
        return False
    call = next(each for each in file.source.ancestors(node) if isinstance(each, ast.Call))
    return not re.search(rf"\b{KIND}\b", file.names.called(call) or last_name(call.func))


def inspect(node: Any, file: Rewriter) -> Iterator[Note]:
    """The findings for a node that stays, apart from those for its parts."""
    note = describe_test(node, file) if isinstance(node, ast.expr) else None
    if note is None:
        if isinstance(node, ast.Name | ast.Attribute):
            note = _reference(node, file)
        elif isinstance(node, ast.Constant | ast.JoinedStr):
            note = _string(node, file)
        elif isinstance(node, ast.Call):
            note = _call(node, file)
        elif isinstance(node, ast.alias):
            note = _import(node, file)
        elif is_own_move(node) and isinstance(file.source.parents[node], ast.ClassDef):
            note = Note("own-move", node.lineno)
    if note is None and isinstance(node, ast.expr) and _is_device_number(node, file):
        note = Note("device-name", line_of(node))
    if note is not None:
        yield note
