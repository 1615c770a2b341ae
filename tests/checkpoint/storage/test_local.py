"""Files that change under their reader, and file systems that lack something."""

import ctypes
import errno
import fcntl
import mmap
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from polyaccel import load_checkpoint, resume, save_checkpoint, set_backend
from polyaccel.checkpoint.format.reader import NativeSource
from polyaccel.checkpoint.load import loading
from polyaccel.checkpoint.storage import local, mapping
from polyaccel.checkpoint.storage.base import FileChangedError, borrowing
from polyaccel.checkpoint.storage.local import LocalStorage
from polyaccel.checkpoint.storage.mapping import LeasedMapping
from polyaccel.errors import CheckpointError
from tests.checkpoint.durability import debris, generation, loaded_number, trace, watching

VALUES = np.arange(300_000)


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    set_backend("numpy")


def write_native(folder):
    save_checkpoint(folder / "native", {"w": VALUES})
    return folder / "native", next(folder.glob("native/data-*"))


def write_safetensors(folder):
    save_file({"w": VALUES}, folder / "w.safetensors")
    return (folder / "w.safetensors",) * 2


def write_npz(folder):
    np.savez(folder / "w.npz", w=VALUES)
    return (folder / "w.npz",) * 2


def truncate(file):
    os.truncate(file, 1000)


def overwrite(file):
    file.write_bytes(bytes(file.stat().st_size))


@pytest.mark.parametrize("write", [write_native, write_safetensors, write_npz])
@pytest.mark.parametrize("harm", [truncate, overwrite])
def test_a_file_rewritten_after_it_was_verified_is_an_error(tmp_path, monkeypatch, write, harm):
    path, file = write(tmp_path)
    os.utime(file, (0, 0))
    apply = loading._Load.apply
    monkeypatch.setattr(loading._Load, "apply", lambda load: harm(file) or apply(load))
    with pytest.raises(CheckpointError, match=r"changed while it was being read.*only a part"):
        resume(path, {"w": np.zeros_like(VALUES)})


def test_writes_and_reads_of_any_size_and_order_give_the_files_bytes(tmp_path):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 63, 500, 16_384, 16_385, 65_536, 65_537, 300_000]
    pieces = [rng.bytes(size) for size in rng.choice(sizes, 40)]
    with (file := LocalStorage(tmp_path / "file")).create() as write:
        for piece in pieces:
            write(piece)
    data = b"".join(pieces)
    assert (tmp_path / "file").read_bytes() == data
    blob, offset = file.open(), 0
    for length in rng.choice(sizes, 500).tolist():
        offset = rng.choice([offset + 500, rng.integers(len(data) + 9), len(data) - length + 1])
        with borrowing():
            assert bytes(blob.view(int(offset), length)) == data[offset : offset + length]
    blob.close()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has sync_file_range.")
@pytest.mark.parametrize("code", [0, errno.ENOSYS, errno.EIO])
def test_a_large_save_leaves_the_cache_and_misses_no_write_error(tmp_path, monkeypatch, code):
    save_checkpoint(tmp_path, generation(1))
    monkeypatch.setattr(local, "_WRITEBACK", 2 << 20)
    monkeypatch.setattr(local, "_IN_FLIGHT", 2 << 20)
    dropped, advise, write_back = [], os.posix_fadvise, local._sync_file_range()

    def wait_and_fail(descriptor, start, length, flags):
        ctypes.set_errno(code)
        return -1 if code and flags & 4 else write_back(descriptor, start, length, flags)

    monkeypatch.setattr(local, "_sync_file_range", lambda: wait_and_fail)
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: dropped.append(call[2]) or advise(*call))
    large = generation(2, size=750_000)  # 9 MB.
    if code == errno.EIO:
        with pytest.raises(CheckpointError, match="Input/output error"):
            save_checkpoint(tmp_path, large)
    else:
        save_checkpoint(tmp_path, large)
    assert (loaded_number(tmp_path), debris(tmp_path)) == (1 if code == errno.EIO else 2, [])
    assert sum(dropped) == (0 if code else 6 << 20)


def test_a_file_that_is_removed_or_renamed_over_is_still_read_whole(tmp_path):
    (file := tmp_path / "file").write_bytes(VALUES.tobytes())
    blob = LocalStorage(file).open()
    file.unlink()
    with borrowing():
        assert blob.view(0, blob.size) == VALUES.tobytes()
    assert blob.view(0, blob.size) == VALUES.tobytes()
    blob.close()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has leases.")
def test_a_writer_waits_for_a_mapped_view_and_no_longer(tmp_path):
    (file := tmp_path / "file").write_bytes(VALUES.tobytes())
    blob = LocalStorage(file).open()
    writer = threading.Thread(target=truncate, args=(file,))
    with borrowing():
        view = blob.view(0, blob.size)
        if not isinstance(view.obj, mmap.mmap):
            pytest.skip("This file system is read with copies.")
        writer.start()
        writer.join(0.2)
        assert writer.is_alive()
        assert view == VALUES.tobytes()
    writer.join(30)
    assert file.stat().st_size == 1000
    with borrowing():
        for _ in range(2):  # A refused loan must not serve the next view.
            with pytest.raises(FileChangedError):
                blob.view(0, blob.size)
    blob.close()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has leases.")
def test_small_tensors_share_a_lease_for_16_mb(tmp_path, monkeypatch):
    saved = [np.full(1 << 17, index) for index in range(40)]  # 1 MB each.
    save_checkpoint(tmp_path, saved)
    state, filled, release = [np.full(1 << 17, -1) for _ in saved], [], LeasedMapping.release

    def count_and_release(self):
        filled.append(sum(each[0] >= 0 for each in state))
        release(self)

    monkeypatch.setattr(LeasedMapping, "release", count_and_release)
    resume(tmp_path, state)
    if not filled:
        pytest.skip("This file system is read with copies.")
    assert sorted(set(filled)) == [0, 16, 32, 40]
    np.testing.assert_array_equal(state, saved)


def test_a_small_view_of_a_file_that_was_shortened_is_an_error(tmp_path):
    (file := tmp_path / "file").write_bytes(VALUES.tobytes())
    blob = LocalStorage(file).open()
    truncate(file)
    with pytest.raises(FileChangedError):
        blob.view(1 << 20, 8)
    blob.close()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux maps files.")
def test_a_load_of_shards_keeps_no_page_of_the_file(tmp_path):
    path, file = write_native(tmp_path)

    def is_mapped_after_verifying(region):
        with NativeSource(LocalStorage(path)) as source:
            source.verify([source.tree["w"].request(region)])
            return str(file) in Path("/proc/self/maps").read_text()

    if not is_mapped_after_verifying(None):
        pytest.skip("This file system is read with copies.")
    assert not is_mapped_after_verifying((slice(0, 1000),))


def refuse(code):
    def refused(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return refused


@pytest.mark.parametrize("write", [write_native, write_safetensors, write_npz])
@pytest.mark.parametrize("lack", ["mmap", "lease", "local", "preadv", "long reads"])
def test_a_load_needs_only_plain_reads(tmp_path, monkeypatch, write, lack):
    path, _ = write(tmp_path)
    preadv = os.preadv
    if lack == "mmap":  # As on FUSE with direct_io.
        monkeypatch.setattr(mmap, "mmap", refuse(errno.ENODEV))
    elif lack == "lease":  # As for another user's file.
        monkeypatch.setattr(fcntl, "fcntl", refuse(errno.EACCES))
    else:
        monkeypatch.setattr(mapping, "_LOCAL_FILE_SYSTEMS", set())
        monkeypatch.setattr("polyaccel.checkpoint.storage.local._READ", 1 << 19)
    if lack == "preadv":
        monkeypatch.delattr(os, "preadv")
    elif lack == "long reads":
        monkeypatch.setattr(os, "preadv", lambda fd, into, at: preadv(fd, [into[0][:9999]], at))
    np.testing.assert_array_equal(load_checkpoint(path)["w"], VALUES)
    resume(path, {"w": (target := np.zeros_like(VALUES))})
    np.testing.assert_array_equal(target, VALUES)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_mount_that_cannot_rename_is_found_out_before_any_data(tmp_path, monkeypatch, blocking):
    save_checkpoint(tmp_path, generation(1))
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSYS))

    def save():
        with pytest.raises(CheckpointError, match=r"No data was written.*save to its URL"):
            save_checkpoint(tmp_path, generation(2), blocking=blocking).wait()

    assert "write" not in {operation.name for operation in trace(tmp_path, save)}
    assert (loaded_number(tmp_path), debris(tmp_path)) == (1, [])


def test_a_rename_that_nfs_repeats_is_still_a_commit(tmp_path):
    def twice(operation, perform):
        if operation.name == "replace" and operation.target.suffix == ".json":
            perform()
        return perform()

    with watching(tmp_path, twice):
        save_checkpoint(tmp_path, generation(1))
    assert (loaded_number(tmp_path), debris(tmp_path)) == (1, [])


def test_what_a_killed_save_left_is_removed_when_nothing_more_fits(tmp_path):
    save_checkpoint(tmp_path, generation(1), step=1)
    (killed := tmp_path / "step-00000002").mkdir()
    (killed / "saving-2-0123456789ab.open").touch()
    (hog := killed / "data-2-0123456789ab-0-0.safetensors").touch()

    def full(operation, perform):
        if operation.name in ("mkdir", "create", "write") and hog.exists():
            refuse(errno.ENOSPC)()
        return perform()

    with watching(tmp_path, full):
        save_checkpoint(tmp_path, generation(3), step=3)
    assert (loaded_number(tmp_path), debris(tmp_path)) == (3, [])
