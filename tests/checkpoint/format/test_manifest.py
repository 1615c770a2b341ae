"""The format: a manifest is read as the documentation says, and is never believed."""

import copy
import json
import os
import random

import numpy as np
import pytest
import xxhash

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.checkpoint.format.manifest import MANIFEST, MAX_BYTES
from polyaccel.errors import CheckpointDamagedError, CheckpointError

START = '{"format":"polyaccel-checkpoint","checksum":"'


@pytest.fixture
def content(tmp_path, fresh_selection):
    polyaccel.set_backend("numpy")
    state = {"w": np.arange(6.0).reshape(2, 3), "e": np.zeros((0, 2)), "v": (b"x", {1: 2**70})}
    save_checkpoint(tmp_path, state)
    return json.loads((tmp_path / MANIFEST).read_text())


def write_sealed(folder, content, edit=lambda text: text):
    body = {key: value for key, value in content.items() if key not in ("format", "checksum")}
    rest = edit(json.dumps(body)[1:])
    digest = xxhash.xxh3_64_hexdigest(rest.encode())
    (folder / MANIFEST).write_text(f'{START}{digest}",{rest}')


def test_the_documented_checksums_cover_every_byte(tmp_path, content):
    assert xxhash.xxh3_64_hexdigest((tmp_path / MANIFEST).read_bytes()[63:]) == content["checksum"]
    (record,) = content["files"]
    data = (tmp_path / record["name"]).read_bytes()
    offset = record["header_size"]
    assert xxhash.xxh3_64_hexdigest(data[:offset]) == record["header_checksum"]
    for _, dtype, shape, _, checksums in record["tensors"]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        assert checksums == (xxhash.xxh3_64_hexdigest(data[offset : offset + size]) if size else "")
        offset += size
    assert offset == len(data) == record["size"]


def test_a_newer_version_says_to_upgrade(tmp_path, content):
    write_sealed(tmp_path, content | {"version": 2})
    with pytest.raises(CheckpointError, match=r"version 2.*Upgrade") as caught:
        load_checkpoint(tmp_path)
    assert not isinstance(caught.value, CheckpointDamagedError)


def test_unknown_fields_are_ignored(tmp_path, content):
    write_sealed(tmp_path, content | {"added_later": 1})
    assert load_checkpoint(tmp_path)["w"].sum() == 15


@pytest.mark.parametrize("name", ["../x.safetensors", "/etc/passwd", "{}/../{}", "{}\n"])
def test_no_file_name_leaves_the_folder(tmp_path, content, name):
    record = content["files"][0]
    record["name"] = name.replace("{}", record["name"])
    write_sealed(tmp_path, content)
    with pytest.raises(CheckpointDamagedError, match="not one of its own"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("depth", [300, 1_000_000])
def test_deep_nesting_is_refused(tmp_path, content, depth):
    nested = "[" * depth + "]" * depth
    write_sealed(tmp_path, content | {"tree": "?"}, lambda text: text.replace('"?"', nested))
    with pytest.raises(CheckpointDamagedError, match="nested too deeply"):
        load_checkpoint(tmp_path)


def test_a_huge_or_foreign_manifest_is_refused(tmp_path, content):
    os.truncate(tmp_path / MANIFEST, MAX_BYTES + 1)
    with pytest.raises(CheckpointDamagedError, match="limit of 256 MiB"):
        load_checkpoint(tmp_path)
    for text, message in [
        ('{"name": "an app"}', "does not start as a polyaccel manifest"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        (tmp_path / MANIFEST).write_text(text)
        with pytest.raises(CheckpointDamagedError, match=message):
            load_checkpoint(tmp_path)


def test_a_manifest_too_large_to_load_is_not_committed(tmp_path, content, monkeypatch):
    monkeypatch.setattr("polyaccel.checkpoint.format.manifest.MAX_BYTES", 1 << 20)
    with pytest.raises(CheckpointError, match="in arrays"):
        save_checkpoint(tmp_path, bytes(1 << 20))
    assert "w" in load_checkpoint(tmp_path)


def write_as_shards(folder, whole, boxes):
    """A checkpoint of one tensor, whose shards have these rows and columns."""
    save_checkpoint(
        folder, [whole[slice(*rows), slice(*columns)].copy() for rows, columns in boxes]
    )
    content = json.loads((folder / MANIFEST).read_text())
    for row in content["files"][0]["tensors"]:
        if row[0].isdecimal():
            rows, columns = boxes[int(row[0])]
            row[:] = "w", *row[1:], [rows[0], columns[0]], whole.shape
    write_sealed(folder, content | {"tree": {"tensor": "w"}})


def test_shards_load_only_if_they_cover_their_tensor_exactly_once(tmp_path):
    rng, whole = random.Random(0), np.arange(40_000).reshape(200, 200)
    for turn in range(12):
        boxes = [[(0, 200), (0, 200)]]
        for _ in range(3):  # Every other tensor is cut only into rows.
            box, axis = boxes.pop(0), turn % 2 and rng.randrange(2)
            start, stop = box[axis]
            cut = (start + stop) // 2 + rng.randrange(-9, 9)
            boxes += [[*box[:axis], part, *box[axis + 1 :]] for part in ((start, cut), (cut, stop))]
        write_as_shards(tmp_path, whole, boxes)
        np.testing.assert_array_equal(load_checkpoint(tmp_path), whole)
        box, axis = next((b, a) for b in boxes for a in (0, 1) if b[a][0])
        box[axis] = box[axis][0] - 1, box[axis][1] - 1  # The sizes still add up.
        write_as_shards(tmp_path, whole, boxes)
        with pytest.raises(CheckpointDamagedError, match="do not cover w"):
            load_checkpoint(tmp_path)


def places(node):
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_a_sealed_but_malformed_manifest_gives_only_polyaccels_errors(tmp_path, content):
    junk = [None, -1, 0, 2**61, 1.5, "", "object", [], [2**40, 2**40], {}, {"eval": "1"}, [[]]]
    rng = random.Random(0)
    refused = 0
    for index in range(len(list(places(content)))):
        for value in rng.sample(junk, 5):
            changed = copy.deepcopy(content)
            node, key = list(places(changed))[index]
            node[key] = value
            write_sealed(tmp_path, changed)
            try:
                load_checkpoint(tmp_path)
            except CheckpointDamagedError:
                refused += 1
    assert refused > 150
