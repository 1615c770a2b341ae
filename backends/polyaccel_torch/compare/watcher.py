"""Intercepts each op that torch dispatches, and has it repeated on the host."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from polyaccel_torch.compare import ops, private
from polyaccel_torch.compare.calls import TorchCall, tensors_in
from polyaccel_torch.compare.places import Places

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LACK = re.compile(r"not (currently )?(implemented|supported)|unsupported", re.IGNORECASE)
# Reading the inputs back would double the copies, so it is done for an op's first calls only.
_CALLS_WITH_INPUTS_CHECKED = 2


def _first_sentence(error: BaseException) -> str:
    sentence = re.split(r"\.\s|\n", f"{str(error).strip()} ")[0].strip()
    return f"{type(error).__name__}: {sentence}"


def _why_not_copied(tensors: list[torch.Tensor]) -> str | None:
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return "sparse, nested or quantized"
        if private.is_zero_tensor(tensor) or (
            tensor.numel() and not tensor.untyped_storage().size()
        ):
            return ""  # Only its shape is read: FSDP has freed it, say.
    return None


class Watcher(private.TorchDispatchMode):
    """Tells a `polyaccel.compare.part.Observer` of each op on a device."""

    supports_higher_order_operators = True

    def __init__(self, observer: Any, on_host: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer
        self._on_host = on_host
        self._calls: Counter[Any] = Counter()
        self._raised: tuple[BaseException, TorchCall] | None = None
        self.places = Places()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would turn itself off, and the run would be another."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_tracing():
            return op(*args, **kwargs)
        if not hasattr(op, "overloadpacket"):  # torch.cond, flex attention
            self._observer.skip(op.name(), "compiled")
            return op(*args, **kwargs)
        traits = ops.traits_of(op)
        place = self.places.current()  # A view, too, makes an autograd node.
        tensors = list(tensors_in((*args, *kwargs.values())))
        if any(cls not in _PLAIN for cls in types):
            return NotImplemented  # A DTensor, say, comes back as ops on its local part.
        kinds = {tensor.device.type for tensor in tensors}
        target = kwargs.get("device")
        kinds |= {target.type} if isinstance(target, torch.device) else set()
        kind = next(iter(kinds - {"cpu"}), "cpu")
        if "meta" in kinds or (kind == "cpu" and not self._on_host):
            return op(*args, **kwargs)
        if op.namespace == "aten" and private.is_composite(op, kind):  # In inference mode.
            with self:
                return private.run_composite(op, args, kwargs)
        is_transfer = len(kinds) > 1 and traits.name in ("_to_copy", "copy_")
        skipped = "" if is_transfer else traits.skipped
        skipped = _why_not_copied(tensors) if skipped is None else skipped
        if skipped is not None:
            if skipped:
                self._observer.skip(traits.name, skipped)
            return op(*args, **kwargs)
        given = dict(zip(traits.names, args, strict=False)) | kwargs
        has_sign_bits = any(tensor.is_conj() or tensor.is_neg() for tensor in tensors)
        with private.honouring_sign_bits() if has_sign_bits else nullcontext():
            return self._run(TorchCall(op, given, len(args), kind, place), args, kwargs)

    def _run(self, call: TorchCall, args: Any, kwargs: Any) -> Any:
        try:
            result = call.overload(*args, **kwargs)
        except Exception as error:
            return self._after_error(call, error)
        if ops.draws_numbers(call.traits, call.given):
            self._observer.skip(call.op, "random")
        else:
            self._compare(call, result)
        return result

    def _compare(self, call: TorchCall, result: Any) -> None:
        try:
            wrong_dtype = call.repeat(result)
        except Exception as error:
            is_lack = isinstance(error, NotImplementedError)
            reason = "the host has no such kernel" if is_lack else "the host refuses its inputs"
            self._observer.skip(call.op, reason)
            return
        self._calls[call.overload] += 1
        if wrong_dtype:
            self._observer.fault(call, "dtype", wrong_dtype)
        elif self._calls[call.overload] <= _CALLS_WITH_INPUTS_CHECKED and (
            name := call.changed_input()
        ):
            self._observer.fault(call, "input", f"It wrote to its input {name!r}.")
        else:
            self._observer.check(call)

    def _after_error(self, call: TorchCall, error: Exception) -> Any:
        """Stand in for a missing op, so that one run finds them all. Raise any other error."""
        on_host = [each for each in tensors_in(call.given.values()) if each.device.type == "cpu"]
        is_misplaced = any(tensor.dim() and tensor.is_floating_point() for tensor in on_host)
        if is_misplaced or isinstance(error, torch.OutOfMemoryError):
            raise error
        try:
            result, arguments = call.run_on_host()
            result = self._to_device(call, result, arguments)
        except Exception:  # The program is at fault, or the device cannot hold the result.
            result = error
        if result is error:
            raise error
        is_missing = isinstance(error, NotImplementedError) or _LACK.search(str(error))
        if not is_missing or call.traits.on_host is not call.overload:
            self._raised = error, call
            raise error
        for name in call.traits.written:
            pairs = (tensors_in([each.get(name)]) for each in (call.given, arguments))
            for tensor, value in zip(*pairs, strict=True):
                if tensor.shape != value.shape:
                    tensor.resize_(value.shape)
                tensor.copy_(value)
        self._observer.fault(call, "missing", f"The device lacks it ({_first_sentence(error)}).")
        return result

    def _to_device(self, call: TorchCall, result: Any, arguments: dict[str, Any]) -> Any:
        if isinstance(result, list | tuple):
            return type(result)(self._to_device(call, each, arguments) for each in result)
        if not isinstance(result, torch.Tensor):
            return result
        for name in call.traits.written:
            if arguments.get(name) is result:
                return call.given[name]
        return result.to(call.device)

    def blame(self, error: BaseException) -> None:
        """The program has ended with `error`. If an op raised it, and not on the host, say so."""
        if self._raised and self._raised[0] is error:
            self._observer.fault(self._raised[1], "error", f"It raised {_first_sentence(error)}.")


@contextmanager
def _stopping_after(steps: int) -> Iterator[None]:
    taken: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()

    def count(optimizer: torch.optim.Optimizer, *_: object) -> None:
        taken[optimizer] = taken.get(optimizer, 0) + 1
        if taken[optimizer] > steps:
            raise SystemExit(0)

    with register_optimizer_step_pre_hook(count):
        yield


@contextmanager
def watching(observer: Any, on_host: bool, steps: int | None) -> Iterator[None]:
    """Watch this thread's ops for a block."""
    watcher, graphs = Watcher(observer, on_host), private.compiled_graphs()
    try:
        with ExitStack() as stack:
            # Autograd numbers its nodes by thread, and `Places` goes by those numbers.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if steps is not None:
                stack.enter_context(_stopping_after(steps))
            stack.enter_context(watcher)
            yield
    except Exception as error:
        watcher.blame(error)
        raise
    finally:
        if watcher.places.saw_compiled or private.compiled_graphs() > graphs:
            observer.skip("torch.compile", "compiled: generated kernels are not seen")
