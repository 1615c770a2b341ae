"""An opened checkpoint of another tool, and how the backends fit it to their objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from polyaccel.base import dtypes
from polyaccel.base.log import warn_once
from polyaccel.checkpoint.foreign.extents import (
    Check,
    Contents,
    ForeignTensor,
    OpenFiles,
    checks_for,
    parsing,
)
from polyaccel.checkpoint.format.source import (
    NOT_STORED,
    ArrayTensor,
    LazyTensor,
    Placeholder,
    Request,
    Source,
    entries,
    named_leaves,
)
from polyaccel.checkpoint.progress import Advance, ignore
from polyaccel.checkpoint.threads import for_each
from polyaccel.errors import CheckpointError, CheckpointMismatchError
from polyaccel.plugin.files import Conversion, DeferredTensor, FileContext
from polyaccel.plugin.state import Region, Stateful
from polyaccel.plugin.tensors import Array
from polyaccel.registry import table

MODEL = "model"
"""The name of the part that holds the weights."""
ADAPTER = "adapter"
"""The name of the part that holds an adapter which lies beside its base model."""


class _BackendTensor(ForeignTensor):
    __slots__ = ("_deferred", "_location")

    def __init__(self, deferred: DeferredTensor, location: str) -> None:
        super().__init__(deferred.dtype, deferred.shape)
        self._deferred = deferred
        self._location = location

    def checks(self, region: Region | None) -> Iterable[Check]:
        if not self._deferred.sources:
            return [partial(self._try, region)]
        needed = region if self._deferred.elementwise else None
        sources = as_source_tree(list(self._deferred.sources), self._location)
        return checks_for(source.request(needed) for source in sources)

    def _try(self, region: Region | None) -> int:
        return self.read(region).nbytes

    def read(self, region: Region | None = None) -> Array:
        with parsing(self._location, "a tensor"):
            return self._deferred.read(region)


def as_source_tree(tree: Any, location: str) -> Any:
    """A backend's tree, with a `LazyTensor` for each of its arrays and `DeferredTensor`s."""
    tensors: dict[int, LazyTensor] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: visit(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return (list if isinstance(node, list) else tuple)(map(visit, node))
        if isinstance(node, DeferredTensor):
            return tensors.setdefault(id(node), _BackendTensor(node, location))
        if isinstance(node, np.ndarray) and dtypes.is_numeric(node.dtype):
            return tensors.setdefault(id(node), ArrayTensor(node))
        if isinstance(node, np.ndarray):
            return node.tolist() if node.size else []
        return node

    return visit(tree)


class ForeignSource(Source):
    """The source over another tool's file or folder.

    Args:
        read_json: Gives a JSON file of its folder by name, or None.
    """

    def __init__(
        self,
        location: str,
        contents: Contents,
        opened: OpenFiles,
        read_json: Callable[[str], Any],
    ) -> None:
        info: dict[str, object] = {"format": contents.format, "checksums": contents.checksummed}
        if contents.metadata:
            info["metadata"] = dict(contents.metadata)
        super().__init__(location, contents.tree, info)
        self.read_json = cache(read_json)
        self._contents = contents
        self._opened = opened
        self._openers = {name: cache(part) for name, part in (contents.parts or {}).items()}

    @cached_property
    def _parts(self) -> dict[str, Any]:
        parts = {}
        for name, open_part in self._openers.items():
            try:
                parts[name] = open_part()
            except CheckpointError as error:
                parts[name] = Placeholder("a file that cannot be read", str(error).rstrip("."))
        return parts

    @property
    def everything(self) -> Any:
        """All that it holds: its parts if there is more than the model, or else its tree."""
        trees = self._parts.values()
        return self._parts if any(tree is not self.tree for tree in trees) else self.tree

    def tree_for(self, into: Any, mapping: Any) -> Any:
        """Its parts, if the template or the mapping asks for them by name; or else its tree."""
        keys = set(into) if isinstance(into, Mapping) else set()
        own = {str(key).partition(".")[0] for key, _ in entries(self.tree) or ()}
        # "model" may also be the first part of a weight's name, as in "model.layers.0".
        others = self._openers.keys() - {MODEL}
        if isinstance(mapping, Mapping) and mapping:
            heads = {str(rule).partition(".")[0] for rule in mapping}
            is_clear = bool((keys | heads) & others) or MODEL not in own
            by_parts = heads <= self._openers.keys() and is_clear
        elif keys & others:
            by_parts = True
        elif MODEL in keys & self._openers.keys() and not callable(mapping):
            by_parts = not keys & (own - {MODEL}) and not (
                MODEL in own and isinstance(into[MODEL], Mapping)
            )
        else:
            by_parts = False
        if not by_parts and (into is None or isinstance(into, Mapping)):
            self.refuse_to_drop_adapter()
        self.optional_keys = self._openers.keys() if by_parts else ()
        return self._parts if by_parts else self.tree

    def refuse_to_drop_adapter(self) -> None:
        """Raise if the folder holds an adapter beside its model, which a result would lack."""
        if ADAPTER in self._openers:
            raise CheckpointMismatchError(
                f"{self.location} holds a model and an adapter, and only a PeftModel can take "
                "both. For one of them, pass the path of its own file."
            )

    def convert(
        self, owner: Any, adapter: Stateful, saved: Any, peers: Callable[[], Sequence[Any]]
    ) -> tuple[Stateful, Any]:
        context = FileContext(self._contents.format, self.read_json, peers, self._read_assets)

        def fit(tree: Any) -> Conversion | None:
            parts = (framework.files for framework in table.imported_frameworks())
            answers = (files.convert(owner, adapter, tree, context) for files in parts)
            return next((answer for answer in answers if answer is not None), None)

        found = fit(saved)
        if adapter.is_model and ADAPTER in self._openers:
            found, tuned = found or Conversion(saved), fit(self._openers[ADAPTER]())
            if tuned is None or tuned.saved.keys().isdisjoint(adapter.state()):
                self.refuse_to_drop_adapter()
            else:
                optional = set(found.optional) & set(tuned.optional)
                found = Conversion(found.saved | tuned.saved, optional)
        if found is None:
            return adapter, saved
        saved = as_source_tree(found.saved, self.location)
        if found.optional:
            saved = dict.fromkeys(found.optional, NOT_STORED) | saved
        return found.adapter or adapter, saved

    def _read_assets(self) -> dict[str, bytes]:
        assets = self._contents.assets or {}
        return {name: bytes(extent.view(0, extent.nbytes)) for name, extent in assets.items()}

    def verify(self, requests: Iterable[Request] | None = None, advance: Advance = ignore) -> None:
        checks: list[Check] = []
        if requests is None:
            trees = [self.tree, *(open_part() for open_part in self._openers.values())]
            leaves = (leaf for _, leaf in named_leaves(trees) if isinstance(leaf, LazyTensor))
            requests = [leaf.request() for leaf in dict.fromkeys(leaves)]
            checks += (extent.verify for extent in self._contents.extents)
        checks += checks_for(requests)
        for_each(lambda check: advance(check()), list(dict.fromkeys(checks)))
        self._opened.check_unchanged()

    def close(self) -> None:
        self._opened.close()


class FinishedRun(ForeignSource):
    """A run folder with a final model at its top, as transformers' Trainer leaves one.

    A state resumes from the last step, which `latest_step` names. All else gets the final model,
    as it would from `from_pretrained`.
    """

    def __init__(
        self,
        location: str,
        contents: Contents,
        opened: OpenFiles,
        read_json: Callable[[str], Any],
        open_last_step: Callable[[], ForeignSource | None],
    ) -> None:
        super().__init__(location, contents, opened, read_json)
        self._open_last_step = open_last_step

    def tree_for(self, into: Any, mapping: Any) -> Any:
        both = f"{self.location} holds a final model and the steps of a run."
        if isinstance(into, Mapping) and (last := self._open_last_step()) is not None:
            tree = last.tree_for(into, mapping)
            if tree is not last.tree or not last._openers:  # It is no dict of the weights.
                warn_once(
                    f"{both} The state is loaded from the last step, {last.location}. For the "
                    "final model, pass the model alone."
                )
                self._contents, self.read_json = last._contents, last.read_json
                self._openers, self.optional_keys = last._openers, last.optional_keys
                return tree
        warn_once(f"{both} The final model is loaded. For a step, pass step=.")
        return super().tree_for(into, mapping)
