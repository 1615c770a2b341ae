"""No message, log line or chained error holds a URL's secret."""

import logging
import socket

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import polyaccel
from polyaccel.checkpoint.storage import retries
from polyaccel.checkpoint.storage.redaction import redact
from polyaccel.cli import main
from polyaccel.errors import PolyaccelError

SECRET = "MADEUPSECRET"
TAILS = [f"key:{SECRET}@{{}}/run", f"key:{SECRET}/x9@{{}}/run", f"key:a@b/{SECRET}@{{}}/run"]
TAILS += [f"{{}}/run?sig={SECRET}", f"{{}}/run?mail=a@b&sig={SECRET}%2F"]
CALLS = [
    polyaccel.load_checkpoint,
    polyaccel.latest_step,
    lambda url: polyaccel.save_checkpoint(url, 1, step=1, blocking=False).wait(),
]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:a/b@c?d@bucket/run", "s3://key@bucket/run"),
        ("az://box/run?sv=1&sig=a/b", "az://box/run"),
        ("https://token@host:8080/a@v1?signed#part", "https://host:8080/a@v1"),
        *[(url, url) for url in ("abfs://box@account/run", "s3://b/what?/lr=1", "hf://a/b@v1/c")],
    ],
)
def test_what_is_shown_of_a_url(url, shown):
    assert redact(url) == shown


class Stubborn(Exception):
    def __init__(self, path):
        self.paths = [path]

    def __str__(self):
        return f"refused {self.paths}"


class Failing(MemoryFileSystem):
    """A client that quotes the URL in its errors."""

    protocol, cachable, error = "failing", False, OSError

    def info(self, path, **_):
        try:
            raise ValueError({"url": path})
        except ValueError as cause:
            raise self.error(path) from cause

    ls = makedirs = info


def everything_said(error):
    links = (error.__cause__, error.__context__)
    return f"{error} {error!r} " + " ".join(everything_said(link) for link in links if link)


@pytest.fixture
def said(fresh_selection, monkeypatch, caplog, capsys):
    polyaccel.set_backend("numpy")
    monkeypatch.setattr(retries, "PAUSES", (0,))
    caplog.set_level(logging.INFO, "polyaccel")

    def run(url, calls=CALLS):
        text = ""
        for call in calls:
            with pytest.raises(PolyaccelError) as raised:
                call(url)
            text += everything_said(raised.value)
        assert main(["checkpoint", "show", url]) != 0
        return f"{text} {caplog.text} {capsys.readouterr()}"

    return run


@pytest.mark.parametrize("error", [OSError, PermissionError, KeyError, Stubborn])
@pytest.mark.parametrize("tail", TAILS)
def test_a_clients_errors(said, monkeypatch, tail, error):
    fsspec.register_implementation("failing", Failing, clobber=True)
    monkeypatch.setattr(Failing, "error", error)
    assert SECRET not in said("failing://" + tail.format("box"))


@pytest.mark.parametrize("tail", TAILS)
def test_a_checkpoint_that_is_not_there(said, tail):
    assert SECRET not in said("memory://" + tail.format("absent"), CALLS[:1])


@pytest.mark.parametrize("tail", [TAILS[0], TAILS[1], *TAILS[3:]])
def test_a_web_server_that_is_down(said, tail):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It does not listen.
        assert SECRET not in said("http://" + tail.format(f"127.0.0.1:{closed.getsockname()[1]}"))


def test_odd_paths_mean_what_they_do_elsewhere(said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    polyaccel.save_checkpoint(run := tmp_path / "My Drive" / "é=1", 7, step=3)
    assert polyaccel.latest_step(run.as_uri()) == 3
    polyaccel.save_checkpoint("~no-such-user", 1)
    polyaccel.export_checkpoint({"w": np.ones(1)}, "~no-such-user.safetensors")
    assert len(list(tmp_path.glob("~no-such-user*"))) == 2
