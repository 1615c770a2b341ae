"""Flipped bits, truncations, and manifests that polyaccel did not write."""

import copy
import json
import random
import shutil

import numpy as np
import pytest
import torch
import xxhash

from polyaccel import load_checkpoint, save_checkpoint, set_backend
from polyaccel.checkpoint.format import datafile
from polyaccel.errors import CheckpointDamagedError, CheckpointError
from tests.checkpoint.durability import MANIFEST, generation, loaded_number


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(30, 40), torch.nn.LayerNorm(40))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + seed)
    model(torch.randn(2, 30)).sin().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def fingerprint(state):
    moments = [t for slots in state["optimizer"].state.values() for t in slots.values()]
    tensors = [*state["model"].state_dict().values(), *moments, torch.get_rng_state()]
    return [t.numpy().tobytes() for t in tensors], state["optimizer"].param_groups[0]["lr"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    set_backend("torch", "cpu")
    monkeypatch.setattr(datafile, "_FILE_BYTES", 12_000)  # Several files, as a large model has.
    save_checkpoint(tmp_path / "last", training(0))
    return tmp_path / "last"


def flip(data, chance):
    # Uniform positions would seldom meet the length of a header, or the last bytes.
    reach = chance.choice([8, 300, len(data), len(data), len(data)])
    at = chance.choice([1, -1]) * chance.randrange(min(reach, len(data)))
    altered = bytearray(data)
    altered[at] ^= 1 << chance.randrange(8)
    return altered


def truncate(data, chance):
    return data[: chance.choice([0, len(data) - 1, *chance.sample(range(len(data)), 8)])]


def extend(data, chance):
    return data + chance.choice([b"\n", b"\0", data])


@pytest.mark.parametrize(("spoil", "count"), [(flip, 200), (truncate, 200), (extend, 20)])
def test_any_damage_is_noticed_and_named_and_changes_nothing(folder, spoil, count):
    files = sorted(folder.iterdir())
    assert len(files) > 2
    state, chance = training(1), random.Random(0)
    before = fingerprint(state)
    for turn in range(count):
        file = files[turn % len(files)]
        whole = file.read_bytes()
        file.write_bytes(spoil(whole, chance))
        with pytest.raises(CheckpointDamagedError, match=file.name):
            load_checkpoint(folder, into=state, missing_ok=True)
        assert fingerprint(state) == before
        file.write_bytes(whole)
    load_checkpoint(folder, into=state)
    assert fingerprint(state) == fingerprint(training(0))


def test_a_missing_file_is_damage_and_never_a_fresh_start(folder):
    for file in list(folder.iterdir()):
        away = file.rename(folder.parent / "away")
        with pytest.raises(CheckpointDamagedError, match=f"{file.name}.*missing"):
            load_checkpoint(folder, into=training(1), missing_ok=True)
        away.rename(file)


def test_a_file_of_another_save_under_the_right_name_is_noticed(tmp_path):
    set_backend("numpy")
    for number in (1, 2):
        save_checkpoint(tmp_path / str(number), generation(number))
    (one,), (two,) = (list((tmp_path / name).glob("*.safetensors")) for name in "12")
    shutil.copyfile(two, one)
    with pytest.raises(CheckpointDamagedError, match=one.name):
        load_checkpoint(tmp_path / "1")


@pytest.mark.parametrize("pattern", [MANIFEST, "*.safetensors"])
@pytest.mark.parametrize(
    "spoil", [lambda file: file.write_bytes(b"{}"), lambda file: file.unlink()]
)
def test_a_damaged_step_raises_unless_a_fallback_is_asked_for(tmp_path, pattern, spoil):
    set_backend("numpy")
    for step in (1, 2):
        handle = save_checkpoint(tmp_path, generation(step), step=step)
    (file,) = (tmp_path / handle.path).glob(pattern)
    spoil(file)
    with pytest.raises(CheckpointDamagedError, match=file.name):
        loaded_number(tmp_path)
    assert loaded_number(tmp_path, fallback=True) == 1
    save_checkpoint(tmp_path, generation(7), step=2, keep=2)
    assert (loaded_number(tmp_path), loaded_number(tmp_path, step=1)) == (7, 1)


class Manifest:
    """Rewrites a manifest with a valid checksum, as another program could."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / MANIFEST
        self.content = json.loads(self.file.read_bytes())
        del self.content["format"], self.content["checksum"]

    def write(self, text):
        rest = text.encode()[1:]
        start = b'{"format":"polyaccel-checkpoint","checksum":"%s",'
        self.file.write_bytes(start % xxhash.xxh3_64_hexdigest(rest).encode() + rest)

    def set(self, path, value):
        node = content = copy.deepcopy(self.content)
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value
        self.write(json.dumps(content))


@pytest.fixture
def manifest(tmp_path):
    set_backend("numpy")
    state = generation(1) | {"more": [(1, b"x"), {2: np.float16(1)}, float("inf"), range(3)]}
    save_checkpoint(tmp_path / "last", state)
    manifest = Manifest(tmp_path / "last")
    manifest.write(json.dumps(manifest.content))
    assert loaded_number(manifest.folder) == 1
    return manifest


@pytest.mark.parametrize("text", [b"", b"[]", b'{"name": "a web app"}', b"\xff\xfe", b"[" * 10**6])
def test_another_programs_manifest_is_refused(manifest, text):
    manifest.file.write_bytes(text)
    with pytest.raises(CheckpointDamagedError, match=MANIFEST):
        load_checkpoint(manifest.folder, missing_ok=True)


def test_a_newer_version_says_to_upgrade(manifest):
    manifest.set(["version"], 2)
    with pytest.raises(CheckpointError, match=r"version 2.*[Uu]pgrade"):
        load_checkpoint(manifest.folder, fallback=True)


def test_a_manifest_past_the_size_limit_is_refused_unread(manifest):
    with manifest.file.open("r+b") as file:
        file.truncate(1 << 36)
    with pytest.raises(CheckpointDamagedError, match="limit"):
        load_checkpoint(manifest.folder)


@pytest.mark.parametrize("depth", [300, 100_000])
def test_a_manifest_past_the_nesting_limit_is_refused(manifest, depth):
    text = json.dumps(manifest.content | {"tree": "HERE"})
    manifest.write(text.replace('"HERE"', "[" * depth + "]" * depth))
    with pytest.raises(CheckpointDamagedError, match="nested too deeply"):
        load_checkpoint(manifest.folder)


@pytest.mark.parametrize(
    "form", ["../{name}", "{parent}/{name}", "{name}/../../{name}", "{name}\n"]
)
def test_a_file_name_cannot_leave_the_folder(manifest, form):
    name, parent = manifest.content["files"][0]["name"], manifest.folder.parent
    outside = shutil.copyfile(manifest.folder / name, parent / name)
    manifest.set(["files", 0, "name"], form.format(name=name, parent=parent))
    with pytest.raises(CheckpointDamagedError, match="not one of its own"):
        load_checkpoint(manifest.folder)
    save_checkpoint(manifest.folder, generation(2))
    assert outside.exists()


@pytest.mark.parametrize(
    "node",
    [{"pickle": "gARLAS4="}, {"os.getcwd": []}, {"scalar": ["O", "00" * 8]}, {"dtype": "object"}],
)
def test_a_manifest_cannot_ask_for_objects_or_code(manifest, node):
    manifest.set(["tree"], node)
    with pytest.raises(CheckpointDamagedError, match=r"unknown (tag|dtype)"):
        load_checkpoint(manifest.folder)


def places(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in list(children)[:12]:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))


def test_any_wrong_field_gives_a_checkpoint_error_or_loads(manifest):
    wrong = [None, -1, 0, 2**70, 1.5, "text", [], {}, [[2**40, 2**40]], {"tensor": "absent"}]
    refused = 0
    for path in places(manifest.content):
        for value in wrong:
            manifest.set(path, value)
            try:
                load_checkpoint(manifest.folder)
                load_checkpoint(manifest.folder, into=generation(0), restore_rng=True)
            except CheckpointError:
                refused += 1
            except Exception as error:
                error.add_note(f"{path} = {value!r}")
                raise
    assert refused > 500
