"""The config objects of OmegaConf, pydantic and ml_collections."""

import dataclasses
import enum
from pathlib import Path

import pydantic
import pytest
from ml_collections import ConfigDict, FrozenConfigDict
from omegaconf import MISSING, OmegaConf

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.checkpoint.format.manifest import MANIFEST, encode_manifest, read_manifest
from polyaccel.checkpoint.storage.locations import open_storage
from polyaccel.errors import CheckpointMismatchError


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    polyaccel.set_backend("numpy")


def through(path, saved, template):
    save_checkpoint(path, {"config": saved})
    loaded = load_checkpoint(path, into={"config": template})["config"]
    assert type(loaded) is type(saved)
    return loaded


def everything_written(path):
    return b"".join(file.read_bytes() for file in path.iterdir())


@pytest.mark.parametrize("locked", [False, True])
def test_omegaconf_keeps_unset_values_and_interpolations(tmp_path, monkeypatch, locked):
    monkeypatch.setenv("TOKEN", "hunter2")
    raw = {"lr": 0.1, "out": "???", "token": "${oc.env:TOKEN}", "lost": "${nowhere}"}
    raw["url"] = "db://me:${token}@host"
    raw["net"] = {"rates": ["${lr}", 2], "name": "${out}"}
    template = OmegaConf.create(dict.fromkeys(raw, 0) | {"net": {"rates": [], "other": 1}})
    OmegaConf.set_struct(template, locked)
    OmegaConf.set_readonly(template, locked)
    loaded = through(tmp_path, OmegaConf.create(raw), template)
    assert OmegaConf.to_container(loaded) == raw
    assert (OmegaConf.is_readonly(loaded), template.lr) == (locked, 0)
    assert load_checkpoint(tmp_path)["config"]["net"]["rates"] == ["${lr}", 2]
    assert b"hunter2" not in everything_written(tmp_path)


def test_a_config_that_a_release_saved_resolved_gets_its_interpolations_back(tmp_path):
    save_checkpoint(tmp_path, {"config": {"root": "old", "out": ["old/logs"]}})
    noted = {"dict": [[{"tuple": ["out", 0]}, "${root}/logs"]]}
    content = read_manifest(open_storage(tmp_path)) | {"notes": {"config": noted}}
    del content["format"], content["checksum"]
    (tmp_path / MANIFEST).write_bytes(encode_manifest(content))
    for key, mapping in (("config", None), ("new", {"config": "new"})):
        into = {key: OmegaConf.create({"root": "", "out": []})}
        loaded = load_checkpoint(tmp_path, into=into, mapping=mapping)[key]
        assert OmegaConf.to_container(loaded) == {"root": "old", "out": ["${root}/logs"]}


class Colour(enum.Enum):
    RED, BLUE = "r", "b"


@dataclasses.dataclass
class Schema:
    colour: Colour = Colour.RED
    data: Path = MISSING
    sizes: list[int] = dataclasses.field(default_factory=list)
    maybe: Colour | None = None
    steps: int = 1


def test_a_structured_config_keeps_its_types(tmp_path):
    saved = Schema(Colour.BLUE, Path("a/b"), [1, 2], Colour.RED)
    loaded = through(tmp_path, OmegaConf.structured(saved), OmegaConf.structured(Schema))
    assert OmegaConf.to_object(loaded) == saved
    save_checkpoint(tmp_path, vars(saved) | {"steps": "many"})
    with pytest.raises(CheckpointMismatchError, match="refuses its values"):
        load_checkpoint(tmp_path, into=OmegaConf.structured(Schema))


class Layer(pydantic.BaseModel, frozen=True):
    colour: Colour


class Settings(pydantic.BaseModel, extra="allow", strict=True):
    rate: float = pydantic.Field(0.1, alias="learningRate", gt=0)
    layers: list[Layer] = []
    best: Layer | None = None
    url: pydantic.AnyUrl | None = None
    token: pydantic.SecretStr = pydantic.SecretStr("hunter2")


def test_pydantic_validates_what_is_loaded_and_no_secret_is_written(tmp_path):
    layer = Layer(colour=Colour.BLUE)
    saved = Settings(learningRate=0.5, layers=[layer] * 2, best=layer, url="s3://b/k", more=1)
    assert through(tmp_path, saved, Settings()) == saved
    assert b"hunter2" not in everything_written(tmp_path)
    with pytest.raises(CheckpointMismatchError, match="greater than 0"):
        through(tmp_path, saved.model_copy(update={"rate": -1.0}), Settings())


def test_ml_collections_keeps_its_references(tmp_path):
    def config(width, **more):
        result = ConfigDict({"net": {"width": width, **more}, "shape": (width,) * width})
        result.double = result.net.get_ref("width") * 2
        return result.lock()

    saved = config(3, depth=2)
    loaded = through(tmp_path, saved, config(1))
    assert loaded == saved and loaded.is_locked
    loaded.net.width = 5
    assert loaded.double == 10
    frozen = FrozenConfigDict(saved)
    assert through(tmp_path, frozen, FrozenConfigDict(config(1))) == frozen
