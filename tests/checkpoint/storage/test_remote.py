"""URLs: a web server on loopback, and fsspec's in-memory file system. S3 is an integration test."""

import datetime
import ipaddress
import json
import os
import ssl
import sys
import urllib.request
import uuid
from functools import partial
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.numpy import save_file

from polyaccel import latest_step, load_checkpoint, save_checkpoint, set_backend
from polyaccel.checkpoint.storage import retries
from polyaccel.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointNotFoundError,
    FrameworkUnavailableError,
    InvalidValueError,
    PolyaccelError,
)
from tests.checkpoint.storage.webserver import serve

STATE = {"large": np.arange(3_000_000, dtype="f4"), "small": np.arange(5, dtype="f4")}
SMALL = {"small": STATE["small"]}


@pytest.fixture(autouse=True)
def offline(monkeypatch, fresh_selection):
    set_backend("numpy")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(urllib.request, "_opener", None)
    monkeypatch.setattr(retries, "PAUSES", (0, 0, 0, 0))


@pytest.fixture
def site(tmp_path):
    with serve(tmp_path) as site:
        yield site


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    if fsspec.filesystem("memory").exists(url):
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize(
    ("ranges", "absent"),
    [(True, 404), (False, 404), (True, 403)],
    ids=["ranges", "no-ranges", "private-listings"],
)
def test_every_kind_of_checkpoint_loads_from_a_web_server(site, ranges, absent):
    site.ranges, site.absent = ranges, absent
    save_checkpoint(site.root / "a folder", STATE)
    save_checkpoint(site.root / "run", STATE, step=7)
    np.savez(site.root / "arrays.npz", **STATE)
    (site.root / "hub").mkdir()
    for name, array in STATE.items():
        save_file({name: array}, site.root / "hub" / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in STATE}}
    (site.root / "hub" / "model.safetensors.index.json").write_text(json.dumps(index))

    for name in ("a folder", "a%20folder/", "arrays.npz", "moved/arrays.npz", "hub"):
        np.testing.assert_equal(load_checkpoint(f"{site.url}/{name}"), STATE)
    np.testing.assert_equal(load_checkpoint(f"{site.url}/run", step=7), STATE)


def test_a_run_folder_on_a_web_server_asks_for_its_step(site):
    save_checkpoint(site.root / "run", SMALL, step=7)
    with pytest.raises(CheckpointNotFoundError):
        load_checkpoint(f"{site.url}/run")


@pytest.mark.parametrize("name", ["native", "one.safetensors"])
def test_a_load_downloads_what_it_needs_once(site, name):
    save_checkpoint(site.root / "native", STATE)
    save_file(STATE, site.root / "one.safetensors")
    part = load_checkpoint(f"{site.url}/{name}", into={"small": np.zeros(5, "f4")})
    np.testing.assert_equal(part, SMALL)
    assert sum(site.sent) < STATE["large"].nbytes / 4
    site.sent.clear()
    load_checkpoint(f"{site.url}/{name}")
    assert sum(site.sent) < STATE["large"].nbytes * 1.1


def test_a_signed_url_keeps_its_query_and_messages_do_not(site):
    save_checkpoint(site.root / "last", SMALL)
    site.query, site.absent = "signature=right", 403
    np.testing.assert_equal(load_checkpoint(f"{site.url}/last?signature=right"), SMALL)
    with pytest.raises(CheckpointError, match="403") as raised:
        load_checkpoint(f"{site.url}/last?signature=wrong", missing_ok=True)
    assert "signature" not in str(raised.value)


def test_a_query_is_quoted_where_it_must_be(site):
    save_checkpoint(site.root / "last", SMALL)
    site.query = "name=a%20%C3%A9&signature=x%2By+/="
    np.testing.assert_equal(load_checkpoint(f"{site.url}/last?name=a é&signature=x%2By+/="), SMALL)


@pytest.mark.parametrize("step", [None, 7])
def test_what_is_forbidden_does_not_count_as_missing(site, step):
    site.absent = 403
    with pytest.raises(CheckpointError, match="403"):
        load_checkpoint(f"{site.url}/run", step=step, missing_ok=True)


def test_only_an_absent_file_counts_as_missing(tmp_path):
    with serve(tmp_path) as site:
        assert load_checkpoint(f"{site.url}/nothing.pt", missing_ok=True) is None
        site.status = 503
        with pytest.raises(CheckpointError, match="503"):
            load_checkpoint(f"{site.url}/nothing", missing_ok=True)
    with pytest.raises(CheckpointError, match="refused"):
        load_checkpoint(f"{site.url}/nothing", missing_ok=True)


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "no-ranges"])
def test_a_dropped_connection_is_an_error(site, ranges):
    save_file(STATE, site.root / "w")
    site.ranges, site.cut = ranges, True
    with pytest.raises(CheckpointError, match=r"closed|cut short"):
        load_checkpoint(f"{site.url}/w")


def test_an_empty_download_is_named_as_truncated(site):
    (site.root / "w").touch()
    with pytest.raises(CheckpointDamagedError, match="truncated"):
        load_checkpoint(f"{site.url}/w")


def test_a_file_replaced_during_the_download_is_not_mixed(site):
    save_file(STATE, site.root / "w")
    save_file({name: -array for name, array in STATE.items()}, new := site.root / "new")

    def replace_after_the_first_block(asked):
        if asked != "bytes=0-0" and new.exists():
            new.replace(site.root / "w")

    site.after_request = replace_after_the_first_block
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        load_checkpoint(f"{site.url}/w")


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "no-ranges"])
@pytest.mark.parametrize("fault", [500, 503, "cut"])
def test_a_passing_fault_at_any_request_is_retried(site, ranges, fault):
    save_checkpoint(site.root / "last", STATE)
    site.ranges, site.faults = ranges, [fault, fault, None] * 40
    np.testing.assert_equal(load_checkpoint(f"{site.url}/last"), STATE)
    assert site.faults


def test_a_retry_waits_as_long_as_the_server_asks_and_a_refusal_is_not_retried(site, monkeypatch):
    save_file(SMALL, site.root / "w")
    pauses = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=pauses.append))
    site.faults = [429]
    np.testing.assert_equal(load_checkpoint(f"{site.url}/w"), SMALL)
    site.status = 401
    with pytest.raises(CheckpointError, match="401"):
        load_checkpoint(f"{site.url}/w")
    assert pauses == [7]


def test_a_password_follows_a_redirect_within_its_server_only(site):
    save_file(SMALL, site.root / "w")
    site.password = "ada:secret"
    url = site.url.replace("://", "://ada:secret@") + "/moved/w"
    np.testing.assert_equal(load_checkpoint(url), SMALL)
    with serve(site.root) as other:
        site.moved_to = other.url
        np.testing.assert_equal(load_checkpoint(url), SMALL)
    assert set(other.passwords_seen) == {None}


@pytest.mark.parametrize("look", [latest_step, partial(load_checkpoint, missing_ok=True)])
def test_a_run_folder_on_a_web_server_is_never_silently_absent(site, look):
    save_checkpoint(site.root / "run", SMALL, step=7)
    with pytest.raises(CheckpointError, match=r"may be a run folder\. Pass step="):
        look(f"{site.url}/run")
    site.indexes = True
    with pytest.raises(CheckpointError, match="Pass step="):
        look(f"{site.url}/run")


def test_saving_to_a_web_address_is_refused(site):
    with pytest.raises(PolyaccelError, match="only be loaded from"):
        save_checkpoint(f"{site.url}/last", SMALL)


def self_signed(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(pem))
    return path


def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    save_checkpoint(tmp_path / "last", SMALL)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate := self_signed(tmp_path / "server.pem"))
    with serve(tmp_path, tls) as site:
        with pytest.raises(CheckpointError, match="certificate"):
            load_checkpoint(f"{site.url}/last", missing_ok=True)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setattr(urllib.request, "_opener", None)
        np.testing.assert_equal(load_checkpoint(f"{site.url}/last"), SMALL)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_run_rotates_on_an_fsspec_file_system(bucket, blocking):
    assert load_checkpoint(bucket, missing_ok=True) is None
    for step in range(4):
        save_checkpoint(bucket, STATE | {"n": step}, step=step, keep=2, blocking=blocking).wait()
    assert latest_step(bucket) == 3
    np.testing.assert_equal(load_checkpoint(bucket), STATE | {"n": 3})
    assert load_checkpoint(bucket, step=2)["n"] == 2
    assert len(fsspec.filesystem("memory").ls(bucket)) == 2
    assert len(fsspec.filesystem("memory").find(bucket)) == 4


@pytest.mark.parametrize("name", ["sizes=[8,4]", "run*"])
def test_a_remote_path_is_no_pattern(bucket, name):
    for step in range(2):
        save_checkpoint(f"{bucket}/{name}", {"n": step}, step=step, keep=1)
    assert load_checkpoint(f"{bucket}/{name}") == {"n": 1}
    assert len(fsspec.filesystem("memory").find(bucket)) == 2


def test_a_clients_own_error_does_not_count_as_missing(bucket, monkeypatch):
    def fail(*args, **options):
        raise LookupError("Unable to locate credentials")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "info", fail)
        with pytest.raises(CheckpointError, match="Unable to locate credentials"):
            load_checkpoint(bucket, missing_ok=True)


def test_a_file_url_is_a_local_path(tmp_path):
    save_checkpoint(f"file://{tmp_path}/last", SMALL)
    np.testing.assert_equal(load_checkpoint(tmp_path / "last"), SMALL)


def test_a_url_that_cannot_be_used_says_why(monkeypatch):
    with pytest.raises(InvalidValueError, match="Did you mean 'memory'"):
        load_checkpoint("memry://run")
    with pytest.raises(InvalidValueError, match="chained URL"):
        load_checkpoint("simplecache::memory://run")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(FrameworkUnavailableError, match=r"polyaccel\[remote\]"):
        load_checkpoint("memory://run")


@pytest.mark.parametrize(
    ("scheme", "variable"), [("s3", "AWS_EC2_METADATA_DISABLED"), ("gs", "NO_GCE_CHECK")]
)
def test_a_client_is_kept_off_the_metadata_service_unless_allowed(scheme, variable, monkeypatch):
    seen = []

    def stand_in(url):
        seen.append(os.environ.get(variable))
        return MemoryFileSystem(), "/nothing"

    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda scheme: MemoryFileSystem)
    monkeypatch.setattr(fsspec.core, "url_to_fs", stand_in)
    monkeypatch.delitem(sys.modules, "google.auth.compute_engine._metadata", raising=False)
    for setting in ("", "false"):
        monkeypatch.setenv(variable, setting)
        assert latest_step(f"{scheme}://bucket/run") is None
    assert seen == ["true", "false"]

    if scheme == "gs":  # Google's client reads its switch only when imported.
        monkeypatch.setenv(variable, "")
        monkeypatch.setitem(sys.modules, "google.auth.compute_engine._metadata", object())
        with pytest.raises(InvalidValueError, match="NO_GCE_CHECK=false"):
            latest_step("gs://bucket/run")


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_password_stays_out_of_messages(chain):
    with pytest.raises(PolyaccelError, match="memory://ada@host/run") as caught:
        load_checkpoint(f"{chain}memory://ada:s3cr@t@host/run")
    assert "s3cr" not in str(caught.value)


class Hierarchical(MemoryFileSystem):
    """As in ADLS Gen2, a folder stays until it is removed. As on the hub, errors are its own."""

    protocol, store, pseudo_dirs = "abfs", {}, [""]
    cat_file = fsspec.AbstractFileSystem.cat_file

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("abfs://").strip("/")

    def _open(self, path, mode="rb", **options):
        if "w" in mode and (folder := path.rpartition("/")[0]) not in self.pseudo_dirs:
            self.pseudo_dirs.append(folder)
        return super()._open(path, mode, **options)

    def rm_file(self, path):
        if path not in self.store:
            raise OSError("404 Client Error")
        super().rm_file(path)


def test_a_bucket_with_real_folders_is_left_with_none_that_is_empty(monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "abfs", Hierarchical)
    Hierarchical().pipe("abfs://box/run/step-00000001/saving-1-000000000000.open", b"")
    for step in range(1, 5):
        save_checkpoint("abfs://box/run", step, step=step, keep=1)
    assert Hierarchical().ls("abfs://box/run", detail=False) == ["/box/run/step-00000004"]
