"""`empty_parameters`: parameters go to the meta device, and the ops that initialise them are noted.

Running those ops later, one tensor at a time, initialises a model as its own code would have.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from polyaccel_torch import private
from polyaccel_torch.layouts.guarded import THREAD, EmptyParameter, calling_initialiser, is_plain
from polyaccel_torch.layouts.values import can_be_nan

_KEY = "polyaccel_history"
_OVERWRITES = {"bernoulli_", "copy_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_ALLOCATES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(eq=False)
class _History:
    """All that was written to one storage. One from outside the region is `kept` as it is."""

    tape: _Tape
    nbytes: int
    kept: torch.UntypedStorage | None = None
    steps: list[_Step] = field(default_factory=list)
    version: int | None = None


@dataclass(eq=False)
class Record:
    """A tensor without its values: a view of a storage whose history is known."""

    history: _History
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    def view(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.geometry)

    @property
    def is_whole(self) -> bool:
        return math.prod(self.geometry[1]) * self.dtype.itemsize == self.history.nbytes


@dataclass(eq=False)
class _Step:
    """One op.

    Attributes:
        state: The generator's before it, once that is known.
        follows: For a skipped draw, the skipped draw that would have left that state.
    """

    index: int
    name: str
    op: Callable[..., Any]
    arguments: Any
    made: list[Record | None]
    is_random: bool
    state: torch.Tensor | None = None
    follows: _Step | None = None

    def run(self, storage_of: Callable[[_History], torch.UntypedStorage]) -> list[torch.Tensor]:
        args, kwargs = private.tree_map_only(
            Record, lambda record: record.view(storage_of(record.history)), self.arguments
        )
        args, kwargs = private.tree_map_only(torch.Generator, _copy_generator, (args, kwargs))
        host = {"device": torch.device("cpu")} if "device" in kwargs else {}
        results = _tensors_in(self.op(*args, **kwargs | host))
        if self.name in _ALLOCATES:
            results[0].fill_(math.nan if can_be_nan(results[0]) else 0)
        return results


def _copy_generator(generator: torch.Generator) -> torch.Generator:
    if generator.device.type == "cpu":
        return generator.clone_state()
    return _fork_generator(generator.clone_state())


def _fork_generator(generator: torch.Generator) -> torch.Generator:
    """A stream for one op on meta, which would leave the script's generator where it was."""
    seed = torch.randint(2**31, (), generator=generator, device=generator.device)
    return torch.Generator().manual_seed(int(seed))


def _generator_digest() -> int:
    state = torch.get_rng_state().numpy().tobytes()
    return int.from_bytes(hashlib.blake2b(state, digest_size=4).digest(), "big")


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    private.tree_map_only(torch.Tensor, found.append, tree)
    return found


def _history_of(tensor: torch.Tensor) -> _History | None:
    # torch keeps a storage's Python object, with its attributes, for as long as the storage.
    return vars(tensor.untyped_storage()).get(_KEY) if is_plain(tensor) else None


class _Tape(private.TorchDispatchMode):
    """Notes every op that writes a tensor which was made in the region."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0
        self.skipped: list[_Step] = []  # The random ops that drew nothing, being on meta.
        self._left_by: dict[int, _Step] = {}  # Which of them left the generator in each state.
        self._parameters: list[nn.Parameter] = []
        self.seed = 0

    def skip(self, step: _Step) -> None:
        """Note where in the generator's stream a draw belongs, even if the model has seeded it."""
        digest = _generator_digest()
        step.follows = self._left_by.get(digest)
        if step.follows is None:
            step.state = torch.get_rng_state()
        self.skipped.append(step)
        torch.default_generator.manual_seed(digest)  # Real draws must not use the same numbers.
        self._left_by[_generator_digest()] = step

    def record(self, tensor: torch.Tensor, is_new: bool = False) -> Record:
        storage = tensor.untyped_storage()
        if is_new:
            vars(storage)[_KEY] = _History(self, storage.nbytes())
        history = _history_of(tensor) or _History(self, storage.nbytes(), kept=storage)
        return Record(
            history, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        )

    def note(
        self, name: str, op: Any, arguments: Any, written: list[torch.Tensor], is_random: bool
    ) -> _Step:
        self.count += 1
        recorded = private.tree_map_only(torch.Tensor, self.record, arguments)
        on_meta = any(tensor.is_meta for tensor in _tensors_in(arguments))
        keep = _fork_generator if on_meta else _copy_generator
        recorded = private.tree_map_only(torch.Generator, keep, recorded)
        step = _Step(self.count, name, op, recorded, [], is_random)
        for history in filter(None, map(_history_of, written)):
            history.steps.append(step)
        return step

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        inputs = _tensors_in((args, kwargs))
        if name == "lift_fresh":  # torch.tensor(...), whose values come from no op.
            return torch.clone(args[0]) if args[0].is_meta else self._constant(args[0])
        if op.is_view or torch.Tag.inplace_view in op.tags or not all(map(is_plain, inputs)):
            return op(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        before = torch.get_rng_state() if is_random else None
        written = _tensors_in(private.written_arguments(op, args, kwargs))
        step = self.note(name, op, (args, kwargs), written, is_random)
        result = op(*args, **kwargs)
        outputs = _tensors_in(result)
        known = [tensor.untyped_storage() for tensor in inputs]
        for output in outputs:
            is_new = is_plain(output) and all(output.untyped_storage() is not s for s in known)
            step.made.append(made := self.record(output, is_new=True) if is_new else None)
            if made:
                made.history.steps.append(step)
        if is_random and any(output.is_meta for output in outputs):
            self.skip(step)
        elif before is not None and not torch.equal(before, torch.get_rng_state()):
            step.state = before
        return result

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.clone()
        step = self.note("constant", values.cpu().clone, ((), {}), [], is_random=False)
        if tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.is_contiguous():
            step.made.append(made := self.record(tensor, is_new=True))
            made.history.steps.append(step)
        return tensor

    def on_register(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if getattr(THREAD, "tape", None) is not self or not _history_of(parameter):
            return
        if not parameter.is_meta:
            # In place, since the module's code may hold the parameter, or tie it.
            empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            with suppress(RuntimeError):  # A view of it is in use, so it keeps its memory.
                torch.utils.swap_tensors(parameter, empty)
        self._keep(parameter)

    def _keep(self, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:
            self._parameters.append(parameter)
            # No hook sees the parameters of a layer that is copied, as TransformerEncoder's are.
            vars(parameter)["__deepcopy__"] = partial(self._copy, parameter)
        return parameter

    def _copy(self, parameter: nn.Parameter, memo: object) -> nn.Parameter:
        return self._keep(nn.Parameter(parameter.detach().clone(), parameter.requires_grad))

    def close(self) -> None:
        for parameter in self._parameters:
            vars(parameter).pop("__deepcopy__", None)
            if history := _history_of(parameter):
                history.version = private.version(parameter)
                parameter.__class__ = EmptyParameter
        self._parameters, self.seed = [], _generator_digest()


class _MetaAware(TorchFunctionMode):
    """Catches what would be lost, or would fail, because a parameter is on meta."""

    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        descriptor = getattr(call, "__self__", None)
        if descriptor is torch.Tensor.data and len(args) == 2 and args[0].is_meta:
            args = (args[0], args[1].to("meta"))
        result = call(*args, **kwargs or {})
        if descriptor is torch.Tensor.is_meta and result and (frame := calling_initialiser()):
            code = frame.f_code  # The whole call is noted, as one op.
            values = [frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]]
            function = frame.f_globals[code.co_name]
            step = self._tape.note("init", function, (values, {}), [args[0]], is_random=True)
            self._tape.skip(step)
        return result


@contextmanager
def empty_parameters() -> Iterator[None]:
    if getattr(THREAD, "tape", None):
        yield
        return
    tape = THREAD.tape = _Tape()
    try:
        # The one way to meet a parameter before it is initialised. It ends with the region.
        with register_module_parameter_registration_hook(tape.on_register), _MetaAware(tape), tape:
            yield
    finally:
        THREAD.tape = None
        tape.close()


def find(tensor: torch.Tensor) -> Record | None:
    """The record of a meta tensor, unless it was made or changed outside `empty_parameters`."""
    history = _history_of(tensor)
    if history is None or history.version not in (None, private.version(tensor)):
        return None
    return history.tape.record(tensor)


class _UnknownError(Exception):
    """The values depend on a meta tensor that has no record."""


def _compute(history: _History, before: float = math.inf) -> torch.UntypedStorage:
    """The storage as it was before the step with this index."""
    if history.kept is not None:
        if history.kept.device.type == "meta":
            raise _UnknownError
        return history.kept.cpu().clone()  # type: ignore[no-any-return]
    steps = [step for step in history.steps if step.index < before]
    covering = (i for i, step in enumerate(steps) if _overwrites(step, history))
    start = max(covering, default=0)
    storage = torch.UntypedStorage(history.nbytes if start else 0)
    for step in steps[start:]:

        def storage_of(other: _History, step: _Step = step, own: Any = storage) -> Any:
            return own if other is history else _compute(other, step.index)

        results = _draw(step, storage_of, history.tape) if step.is_random else step.run(storage_of)
        for made, result in zip(step.made, results, strict=False):
            if made and made.history is history:
                if (result.storage_offset(), result.shape, result.stride()) != made.geometry:
                    result = made.view(torch.UntypedStorage(history.nbytes)).copy_(result)
                storage = result.untyped_storage()
    return storage


def _zeros(nbytes: int) -> torch.UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()


def _overwrites(step: _Step, history: _History) -> bool:
    if step.name not in _OVERWRITES:
        return False
    target, *others = step.arguments[0]
    return target.is_whole and all(getattr(other, "history", 0) is not history for other in others)


def _draw(step: _Step, storage_of: Callable[[_History], Any], tape: _Tape) -> list[Any]:
    def keeping_state(other: _History) -> Any:
        with torch.random.fork_rng(devices=[]):
            return storage_of(other)

    if step.state is None:
        torch.default_generator.manual_seed(tape.seed + step.index)
    else:
        torch.set_rng_state(step.state)
    return step.run(keeping_state)


def replay(records: Sequence[Record | None], whole_model: bool) -> Iterator[torch.Tensor | None]:
    """Each record's values, on the host; None where they are not known.

    For a whole model, every skipped draw is first made in its order, which gives the values that
    the model would have had outside the region. Otherwise each draw gets a seed of its own.
    """
    for tape in {record.history.tape for record in records if record and whole_model}:
        states_after: dict[_Step, torch.Tensor] = {}
        with torch.random.fork_rng(devices=[]):
            for step in tape.skipped:
                if step.follows:
                    step.state = states_after[step.follows]
                _draw(step, lambda history: _zeros(history.nbytes), tape)
                states_after[step] = torch.get_rng_state()
    for record in records:
        try:
            with torch.random.fork_rng(devices=[]):
                values = record.view(_compute(record.history)) if record else None
        except _UnknownError:
            values = None
        yield None if values is None or (values != values).any() else values
