"""Checkpoints on an S3 server (moto) that listens on loopback.

Every client is given that endpoint and dummy keys, and is barred from the metadata service.
"""

import io
import json
import os
import re
import subprocess
import sys
import time
import uuid

import numpy as np
import pytest

from polyaccel import latest_step, load_checkpoint, save_checkpoint, set_backend
from polyaccel.checkpoint.storage.locations import open_storage
from polyaccel.cli import main
from polyaccel.errors import CheckpointDamagedError, CheckpointError
from tests.checkpoint.durability import MANIFEST, generation, loaded_number
from tests.processes import launch, python

LARGE = 5_000_000  # Values per array: the file takes several parts to upload.


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    log = tmp_path_factory.mktemp("s3") / "server.log"
    with pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1,localhost",
        }.items():
            patch.setenv(name, value)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
        with subprocess.Popen(command, stdout=output, stderr=output) as server:
            try:
                deadline = time.monotonic() + 120
                while not (found := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                    assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
                patch.setenv("AWS_ENDPOINT_URL", found[0])
                import boto3
                import fsspec

                patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": found[0]})
                patch.setenv("FSSPEC_S3_ENDPOINT_URL", found[0])
                yield boto3.client("s3", endpoint_url=found[0])
            finally:
                server.terminate()


class Bucket:
    """Looks at a bucket through boto3, and not through the code under test."""

    def __init__(self, s3):
        self.s3, self.name = s3, uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        s3.create_bucket(Bucket=self.name)

    def objects(self):
        return [o["Key"] for o in self.s3.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def get(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.s3.put_object(Bucket=self.name, Key=key, Body=data)

    def uploads(self):
        return self.s3.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(s3, fresh_selection):
    set_backend("numpy")
    return Bucket(s3)


def test_a_large_checkpoint_is_overwritten_and_is_a_standard_file(bucket):
    import safetensors.numpy

    assert loaded_number(f"{bucket.url}/last") is None
    for number in (1, 2):
        save_checkpoint(f"{bucket.url}/last", generation(number, LARGE))
        assert loaded_number(f"{bucket.url}/last") == number
    data, manifest = bucket.objects()
    assert manifest == f"last/{MANIFEST}"
    stored = safetensors.numpy.load(bucket.get(data))
    np.testing.assert_array_equal(stored["w1"], generation(2, LARGE)["w1"])


def test_a_run_rotates_around_a_named_checkpoint(bucket, capsys):
    run = f"{bucket.url}/run"
    save_checkpoint(f"{run}/best", generation(0))
    for step in (10, 30, 20):
        save_checkpoint(run, generation(step), step=step, keep=2, blocking=step == 30).wait()
    assert (latest_step(run), loaded_number(run), loaded_number(f"{run}/best")) == (20, 20, 0)
    folders = [key.split("/")[1] for key in bucket.objects()]
    assert folders == sorted(["best", "step-00000020", "step-00000030"] * 2)
    assert main(["checkpoint", "show", run, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == [30, 20]


def test_another_process_save_is_seen_even_if_it_ran_on_at_exit(bucket):
    save_checkpoint(bucket.url, generation(1), step=1)
    assert loaded_number(bucket.url) == 1
    code = f"""
import numpy as np, polyaccel
polyaccel.save_checkpoint({bucket.url!r}, np.ones({LARGE}), step=2, blocking=False)
"""
    # A host name makes the client resolve it on a thread pool, and those close early at exit.
    endpoint = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    python(code, env={"AWS_ENDPOINT_URL": endpoint, "FSSPEC_S3_ENDPOINT_URL": endpoint})
    assert load_checkpoint(bucket.url).sum() == LARGE


def test_a_damaged_object_is_named_and_fallback_steps_over_it(bucket):
    for step in (1, 2):
        save_checkpoint(bucket.url, generation(step), step=step)
    key = bucket.objects()[2]
    bucket.put(key, bucket.get(key).replace(generation(2)["w2"][-2:].tobytes(), bytes(8)))
    with pytest.raises(CheckpointDamagedError, match=key):
        load_checkpoint(bucket.url)
    assert loaded_number(bucket.url, fallback=True) == 1


def test_a_failed_upload_leaves_the_old_checkpoint_and_no_parts(bucket, monkeypatch):
    import s3fs

    save_checkpoint(bucket.url, generation(1))
    before, call, open_uploads = bucket.objects(), s3fs.S3File._call_s3, []

    def fail_second_part(file, method, *args, **options):
        if method == "upload_part" and options["PartNumber"] == 2:
            open_uploads.extend(bucket.uploads())
            raise ConnectionResetError("Connection reset by peer")
        return call(file, method, *args, **options)

    monkeypatch.setattr(s3fs.S3File, "_call_s3", fail_second_part)
    with pytest.raises(CheckpointError, match="Connection reset"):
        save_checkpoint(bucket.url, generation(2, LARGE))
    assert open_uploads
    assert (bucket.objects(), bucket.uploads(), loaded_number(bucket.url)) == (before, [], 1)


def test_a_writer_that_stalls_before_its_commit_gives_way(bucket, monkeypatch):
    save_checkpoint(bucket.url, generation(0))
    storage = type(open_storage(bucket.url))
    replace = storage.replace

    def let_a_rival_pass(place, draft):
        if place.location.endswith(MANIFEST):
            python(f"import polyaccel; polyaccel.save_checkpoint({bucket.url!r}, 'rival')")
        replace(place, draft)

    monkeypatch.setattr(storage, "replace", let_a_rival_pass)
    with pytest.raises(CheckpointError):
        save_checkpoint(bucket.url, generation(1))
    assert load_checkpoint(bucket.url) == "rival"


def test_a_mistyped_bucket_is_an_error_and_is_not_created(bucket):
    with pytest.raises(CheckpointError, match="bucket does not exist"):
        save_checkpoint(f"{bucket.url}-typo/last", generation(1))
    with pytest.raises(CheckpointError, match="bucket or repository does not exist"):
        load_checkpoint(f"{bucket.url}-typo/last", missing_ok=True)
    assert not any("typo" in found["Name"] for found in bucket.s3.list_buckets()["Buckets"])


def test_another_tools_file_loads_from_a_bucket(bucket):
    arrays = {"w": np.arange(LARGE), "b": np.ones(3)}
    np.savez(file := io.BytesIO(), **arrays)
    bucket.put("models/weights", file.getvalue())
    np.testing.assert_equal(load_checkpoint(f"{bucket.url}/models/weights"), arrays)


def test_two_ranks_write_their_own_parts(bucket, tmp_path):
    (script := tmp_path / "save.py").write_text("""
import sys, numpy as np, polyaccel
polyaccel.set_backend("numpy")
rank = polyaccel.init_distributed(timeout=120).rank
for step in (1, 2, 3):
    state = {"own": polyaccel.PerRank(np.full(100_000, step + rank))}
    polyaccel.save_checkpoint(sys.argv[1], state, step=step, keep=1, blocking=step == 1).wait()
""")
    launch("mpiexec", 2, script, bucket.url)
    assert [set(part.tolist()) for part in load_checkpoint(bucket.url)["own"]] == [{3}, {4}]
    assert len(bucket.objects()) == 3
