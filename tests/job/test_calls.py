"""Which call a wait is named for, and which processes a rank takes for its own children."""

import polyaccel as pa
from polyaccel.job import children
from polyaccel.job.calls import current_call, public_call


def test_a_wait_is_named_for_the_call_that_the_script_made():
    def save():
        return current_call("all_gather_object").name

    def resume():
        return save()

    save.__qualname__, resume.__qualname__ = "save", "resume"
    save, resume = public_call(save), public_call(resume)
    assert (save(), resume()) == ("save", "resume")
    assert current_call("barrier").name == "barrier"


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
