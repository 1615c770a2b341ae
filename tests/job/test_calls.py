"""Which call a wait is named for, and which processes a rank takes for its own children."""

import pytest

import polyaccel as pa
from polyaccel.job import children
from polyaccel.job.calls import current_call


def name_through(*frames):
    """The name of a wait in `barrier`, under these `module:function` frames, outermost first."""
    call = current_call
    for frame in reversed([*frames, "polyaccel.distributed:barrier"]):
        module, name = frame.split(":")
        scope = {"__name__": module, "inner": call}
        call = eval("lambda: inner()", scope)
        call.__code__ = call.__code__.replace(co_qualname=name)
    return call().name


@pytest.mark.parametrize(
    ("frames", "name"),
    [
        ("", "barrier"),
        ("polyaccel.data:Loader.__iter__ polyaccel.data:in_step", "Loader"),
        ("polyaccel.layouts:parallelize polyaccel_acme.layouts:arrange", "parallelize"),
        ("polyaccel_acme.loops:fit polyaccel_acme.loops:_epoch polyaccel_acme.x:A.step", "fit"),
        ("polyaccel_acme.hooks:_on_gradient polyaccel_acme.hooks:Sync.end", "barrier"),
        ("polyaccel_acme.loops:fit __main__:callback", "barrier"),
        ("polyaccel_acme.loops:fit numpy.steps:train polyaccel_acme.x:A.apply", "fit"),
        ("polyaccel_helpers:send", "barrier"),
    ],
)
def test_a_wait_is_named_for_the_call_that_the_script_made(frames, name):
    pa.set_backend("numpy")
    assert name_through(*frames.split()) == name


def test_a_rank_of_a_nested_job_on_the_same_port_is_no_child(monkeypatch):
    outer = {"PMI_RANK": "0", "PMI_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "POLYACCEL_JOINED": ""}
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(children.JOB, "rank_pid", None)
    with monkeypatch.context() as parent:
        parent.setattr(children.os, "getpid", lambda: 1)
        parent.setattr(children, "_family", lambda: "another")
        children.mark_as_rank(has_joined=True)
    children.JOB.rank_pid = None
    assert pa.get_world_size() == 1
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert pa.get_world_size() == 2
