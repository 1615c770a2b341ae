"""The order of the side stream's calls, on stand-in streams. tests/gpu has the race itself."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import polyaccel as pa
from polyaccel.training.data import prefetch


@pytest.fixture
def calls(monkeypatch):
    import torch

    log, events, current = [], itertools.count(), ["main"]

    @contextlib.contextmanager
    def on(stream):
        current.append("side")
        yield
        current.pop()

    def record_event():
        log.append(f"event {(event := next(events))}")
        return event

    def to_device(batch, non_blocking):
        log.append(f"copy on {current[-1]}")
        return pa.to_device(batch)

    main = SimpleNamespace(wait_event=lambda event: log.append(f"wait {event}"))
    side = SimpleNamespace(record_event=record_event, wait_stream=lambda _: log.append("join"))
    module = SimpleNamespace(Stream=lambda _: side, stream=on, current_stream=lambda _: main)
    pa.set_backend("torch", "cpu")
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda x, s: log.append(f"keep {x.item():g} {s is main}")
    )
    monkeypatch.setattr(prefetch, "to_device", to_device)
    return log


def test_a_row_with_streams_copies_ahead_and_hands_each_batch_over(calls, monkeypatch):
    monkeypatch.setattr(pa.Backend, "supports", lambda self, name: True)
    for batch in pa.Loader(np.arange(2.0), 1, prefetch=1):
        calls.append(f"step {batch.item():g}")
    assert calls == [
        *("copy on side", "event 0", "copy on side", "event 1"),
        *("wait 0", "keep 0 True", "step 0", "wait 1", "keep 1 True", "step 1"),
    ]


def test_tensors_hidden_in_an_object_make_the_side_stream_wait(calls, monkeypatch):
    class Graph:
        def to(self, *args, **kwargs):
            return self

    monkeypatch.setattr(pa.Backend, "supports", lambda self, name: True)
    list(pa.Loader([0, 1], 1, collate_fn=lambda rows: Graph(), prefetch=1))
    assert calls[:4] == ["copy on side", "event 0", "join", "copy on side"]


def test_a_row_without_streams_takes_the_plain_path(calls):
    assert [x.item() for x in pa.Loader(np.arange(2.0), 1, prefetch=1)] == [0, 1]
    assert calls == ["copy on main"] * 2
