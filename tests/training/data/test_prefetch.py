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
        log.append(f"event {(number := next(events))}")
        return SimpleNamespace(number=number, synchronize=lambda: log.append(f"finish {number}"))

    def record_step():
        return SimpleNamespace(synchronize=lambda: log.append("catch up"))

    def to_device(batch, non_blocking=False):
        log.append(f"copy on {current[-1]}")
        return pa.to_device(batch)

    main = SimpleNamespace(
        wait_event=lambda event: log.append(f"wait {event.number}"), record_event=record_step
    )
    side = SimpleNamespace(record_event=record_event, wait_stream=lambda _: log.append("join"))
    module = SimpleNamespace(Stream=lambda _: side, stream=on, current_stream=lambda _: main)
    pa.set_backend("torch", "cpu")
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda x, s: log.append(f"keep {x.item():g} {s is main}")
    )
    monkeypatch.setattr("polyaccel_torch.parallel._streams", {})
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


def steps_and(calls, word, loader):
    for batch in loader:
        calls.append(f"step {batch.item():g}")
    return [call for call in calls if call.startswith(("step", word))]


def test_by_default_arrays_are_copied_a_batch_ahead_from_the_second_on(calls, monkeypatch):
    monkeypatch.setattr(pa.Backend, "supports", lambda self, name: True)
    copy = "copy on side"
    assert steps_and(calls, "copy", pa.Loader(np.arange(4.0), 1)) == [
        *(copy, "step 0", copy, copy, "step 1", copy, "step 2", "step 3")
    ]
    assert calls.count("catch up") == 1


def test_by_default_a_dataset_is_read_in_step_and_once_the_last_copy_is_done(calls, monkeypatch):
    def collate(rows):
        calls.append("read")
        return np.array(rows)

    monkeypatch.setattr(pa.Backend, "supports", lambda self, name: True)
    assert steps_and(calls, "read", pa.Loader([0, 1, 2], 1, collate_fn=collate)) == [
        *("read", "step 0", "read", "step 1", "read", "step 2")
    ]
    assert calls.count("copy on side") == 3
    assert calls[calls.index("step 0") + 1 :][:2] == ["finish 0", "read"]


def test_prefetch_0_leaves_the_side_stream_alone(calls, monkeypatch):
    monkeypatch.setattr(pa.Backend, "supports", lambda self, name: True)
    list(pa.Loader(np.arange(2.0), 1, prefetch=0))
    assert calls == ["copy on main"] * 2


def test_large_rows_are_gathered_straight_into_pinned_memory(monkeypatch):
    import torch

    from polyaccel_torch.parallel import PARALLEL

    empty, pinned = torch.empty, []

    def pinned_empty(*shape, pin_memory, **options):
        pinned.append(empty(*shape, **options))
        return pinned[-1]

    monkeypatch.setattr(torch, "empty", pinned_empty)
    x, y = np.random.rand(4, 2**14).astype(np.float32), np.arange(4)
    large, small = PARALLEL.indexer([x, y], None, None, pinned=True)(np.array([3, 1]))
    assert [buffer.data_ptr() for buffer in pinned] == [large.data_ptr()]
    assert (large.tolist(), small.tolist()) == (x[[3, 1]].tolist(), [3, 1])
    assert PARALLEL.indexer([x.astype(np.float64)], None, None, pinned=True) is None


class Graph:
    def to(self, *args, **kwargs):
        return self


class Record:
    def __init__(self, rows):
        self.x = np.array(rows)


class Fields(dict):
    pass


def with_attribute(rows):
    import torch

    batch = Fields()
    batch.x = torch.tensor(rows)
    return batch


@pytest.mark.parametrize("collate", [lambda rows: Graph(), lambda rows: (Record(rows), "name")])
def test_tensors_hidden_in_an_object_make_every_later_copy_wait(calls, monkeypatch, collate):
    monkeypatch.setattr(pa.Backend, "supports", lambda self, name: name == "streams")
    list(pa.Loader([0, 1], 1, collate_fn=collate, prefetch=1))
    assert [call for call in calls if call[0] in "cj"] == ["copy on side", "join", "copy on side"]
    calls.clear()
    list(pa.Loader(np.arange(1.0), 1))
    assert calls[:2] == ["join", "copy on side"]


def test_a_tensor_beside_a_containers_items_is_kept_for_the_step(calls, monkeypatch):
    monkeypatch.setattr(pa.Backend, "supports", lambda self, name: name == "streams")
    list(pa.Loader([7], 1, collate_fn=with_attribute))
    assert "keep 7 True" in calls


def test_a_row_without_streams_takes_the_plain_path(calls):
    assert [x.item() for x in pa.Loader(np.arange(2.0), 1, prefetch=1)] == [0, 1]
    assert calls == ["copy on main"] * 2
