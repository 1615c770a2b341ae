"""A live model or state as a tree of lazy tensors, which rank 0 reads one at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from polyaccel.checkpoint.format.source import LazyTensor, join
from polyaccel.checkpoint.format.values import MAX_DEPTH
from polyaccel.checkpoint.state.configs import Config
from polyaccel.checkpoint.state.kinds import (
    PerRank,
    PlainKind,
    StatefulKind,
    TensorKind,
    TextKind,
    Trainable,
    frozen_keys,
    kind_of,
    split,
)
from polyaccel.checkpoint.team import Team
from polyaccel.errors import InvalidTypeError
from polyaccel.job.calls import named
from polyaccel.plugin.state import Region, TensorRef
from polyaccel.plugin.tensors import Array
from polyaccel.tensors.placement import to_numpy
from polyaccel.training.layouts import whole

T = TypeVar("T")


class _LiveTensor(LazyTensor):
    __slots__ = ("_fetch",)

    def __init__(self, kind: TensorKind, tensor: Any, fetch: Callable[[], Array]) -> None:
        super().__init__(*kind.state.describe(tensor))
        self._fetch = fetch

    def read(self, region: Region | None = None) -> Array:
        return self._fetch()[region] if region else self._fetch()


class LiveState:
    """Every rank makes one of the same state, and then calls `run`.

    Attributes:
        tree: As a source's. Only the work that is given to `run` may read its tensors.
    """

    def __init__(self, state: Any, team: Team) -> None:
        self._team = team
        self._sharded: list[Any] = []
        self._tensors: dict[Hashable, tuple[Any, LazyTensor]] = {}
        self.tree = self._visit(state, "", 0)

    def _visit(self, value: Any, name: str, depth: int) -> Any:
        if type(value) is TensorRef:
            value = value.get()
        kind = kind_of(value)
        if isinstance(kind, TensorKind):
            try:
                if (parts := kind.state.parts(value)) is not None:
                    return self._visit(parts, name, depth + 1)
                return self._tensor(kind, value)
            except InvalidTypeError as error:
                raise InvalidTypeError(f"Cannot export {name or 'it'}: {error}.") from None
        if isinstance(kind, PlainKind):
            return value
        if isinstance(kind, TextKind):
            return str(value)
        if depth == MAX_DEPTH:
            raise InvalidTypeError(f"Cannot export {name[:80]}: it has a cycle, or nests too deep.")
        if isinstance(kind, StatefulKind):
            return self._visit(kind.adapt(value).for_save(alone=False).tree, name, depth + 1)
        if isinstance(kind, Config):
            return self._visit(kind.values(value), name, depth + 1)
        if isinstance(value, PerRank):
            return self._visit(value.value, name, depth + 1)
        if isinstance(value, Trainable):
            frozen, state = frozen_keys(value), self._visit(value.model, name, depth + 1)
            return {key: part for key, part in state.items() if key not in frozen}
        if (node := split(value)) is None:
            raise InvalidTypeError(
                f"Cannot export {name or 'the source'}: it is a {type(value).__qualname__}. Pass "
                "a checkpoint's path, a model, or a tree of tensors."
            )
        children = {
            key: self._visit(child, join(name, key), depth + 1)
            for key, child in zip(node.keys, node.children, strict=True)
        }
        if isinstance(node.keys, range) and not isinstance(value, Mapping):
            return (tuple if isinstance(value, tuple) else list)(children.values())
        return children

    def _tensor(self, kind: TensorKind, tensor: Any) -> LazyTensor:
        kind.state.describe(tensor)  # It raises for a tensor that cannot be stored.
        kind.state.check_has_values(tensor)
        identity = kind.state.identity(tensor)
        if identity not in self._tensors:
            if kind.state.shards(tensor) is None:
                lazy = _LiveTensor(kind, tensor, lambda: kind.state.to_host(tensor))
            else:
                number = len(self._sharded)
                self._sharded.append(tensor)
                lazy = _LiveTensor(kind, tensor, lambda: self._gather(self._team.broadcast(number)))
            self._tensors[identity] = tensor, lazy  # An identity holds while its tensor lives.
        return self._tensors[identity][1]

    def _gather(self, number: int) -> Array:
        array: Array = to_numpy(whole(self._sharded[number]))
        return array

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. The others join in gathering each sharded tensor that it reads.

        As rank 0 names each tensor first, an error of its own leaves no rank waiting.
        """

        def lead() -> list[T]:
            try:
                return [work()]
            finally:
                self._team.broadcast(None)

        def follow() -> list[T]:
            failure = None
            while (number := self._team.broadcast(-1)) is not None:
                try:
                    self._gather(number)
                except Exception as error:  # It is raised once rank 0 stops asking.
                    failure = failure or error
            if failure is not None:
                raise failure
            return []

        # Rank 0 may read from within a backend's code, where the call's name cannot be seen.
        with named("export_checkpoint", "Every rank must make this call."):
            return self._team.gather(follow if self._team.rank else lead)[0][0]
