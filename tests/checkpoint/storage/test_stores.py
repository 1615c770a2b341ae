"""Stores with habits of their own, imitated on fsspec's in-memory file system."""

import threading
import uuid
from collections import Counter

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.numpy import save

from polyaccel import load_checkpoint, save_checkpoint, set_backend
from polyaccel.checkpoint.storage import retries
from polyaccel.errors import CheckpointError
from tests.checkpoint.durability import generation, loaded_number

VALUES = np.arange(5_000_000, dtype="f4")
MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def url(fresh_selection, monkeypatch):
    set_backend("numpy")
    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    yield (url := f"memory://{uuid.uuid4().hex}")
    if MEMORY.exists(url):
        MEMORY.rm(url, recursive=True)


@pytest.fixture
def wrap(monkeypatch):
    """Replaces a method with `replacement(perform, *arguments)`."""

    def wrap(name, replacement):
        real = getattr(MemoryFileSystem, name)

        def method(self, *arguments, **options):
            return replacement(lambda: real(self, *arguments, **options), *arguments)

        monkeypatch.setattr(MemoryFileSystem, name, method)

    return wrap


def test_a_bucket_that_cannot_copy_is_found_out_before_any_data(url, wrap):
    def zonal(perform, *paths):
        raise NotImplementedError("Server-side copy involving Zonal buckets is not supported.")

    opened = []
    wrap("cp_file", zonal)
    wrap("_open", lambda perform, path, *_: opened.append(path) or perform())
    with pytest.raises(CheckpointError, match=r"Zonal.*No data was written"):
        save_checkpoint(url, generation(1))
    assert opened and not any("data-" in path for path in opened)
    assert not MEMORY.find(url)


def test_a_copy_that_only_starts_is_waited_for(url, wrap):
    """As adlfs's: the target is empty until the copy is done, which needs its source."""
    copies = []

    def start(perform, source, target):
        if MEMORY.size(source):
            copies.append(threading.Timer(0.1, perform))
            MEMORY.pipe_file(target, b"")
            copies[-1].start()

    wrap("cp_file", start)
    for number in (1, 2):
        save_checkpoint(url, generation(number))
        assert loaded_number(url) == number
    assert len(copies) == len(MEMORY.find(url)) == 2


@pytest.fixture
def hub(url, wrap):
    """As the Hugging Face hub: only a hash tells one version from another. Counts the calls."""
    calls = Counter()

    def info(perform, path):
        found = perform()
        if found["type"] == "file":
            calls["info"] += 1
            version = hash(bytes(MEMORY.store[found["name"]].getbuffer()[-8:]))
            found = {"name": path, "size": found["size"], "type": "file", "blob_id": version}
        return found

    MEMORY.pipe_file(f"{url}/w", save({"w": VALUES}))
    wrap("info", info)
    return calls


def test_a_hub_file_replaced_by_one_of_its_size_is_not_mixed(url, wrap, hub):
    def replace_after_the_first_block(perform, path):
        data = perform()
        if not hub["replaced"]:
            hub["replaced"] = 1
            MEMORY.pipe_file(path, save({"w": -VALUES}))
        return data

    wrap("cat_file", replace_after_the_first_block)
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        load_checkpoint(f"{url}/w")


def test_a_hub_is_asked_no_more_often_for_a_larger_file(url, hub):
    MEMORY.pipe_file(f"{url}/small", save({"w": VALUES[:300_000]}))
    load_checkpoint(f"{url}/small")
    small = hub.pop("info")
    np.testing.assert_array_equal(load_checkpoint(f"{url}/w")["w"], VALUES)
    assert hub["info"] == small


@pytest.mark.parametrize("method", ["cat_file", "info", "ls"])
@pytest.mark.parametrize("fault", [ConnectionResetError(), TimeoutError(), Exception("HTTP 503")])
def test_a_passing_fault_is_retried_and_a_lasting_one_raises(url, wrap, method, fault):
    save_checkpoint(url, generation(1), step=1)
    failures = [2]

    def flaky(perform, *arguments):
        failures[0] -= 1
        if failures[0] >= 0:
            raise fault
        return perform()

    wrap(method, flaky)
    assert loaded_number(url) == 1
    failures[0] = 3
    with pytest.raises(CheckpointError, match=type(fault).__name__):
        loaded_number(url)
    failures[0] = 0
