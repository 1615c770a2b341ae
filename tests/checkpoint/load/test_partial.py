"""`cast`, `allow_missing`, and a load that finds no tensor."""

import ml_dtypes
import numpy as np
import pytest

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError
from tests.checkpoint.comparing import assert_identical

ONES, ZEROS = np.ones(2, "f4"), np.zeros(2, "f4")


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    polyaccel.set_backend("numpy")


@pytest.mark.parametrize(
    ("saved", "dtype", "refusal"),
    [
        (np.array([0.1, np.inf], ml_dtypes.bfloat16), "f4", None),
        (np.array([0.1, np.nan], "f4"), ml_dtypes.bfloat16, None),
        (np.array([0.1, 3j], "c16"), "c8", None),
        (np.array([1, 300], "i8"), "i2", None),
        (np.array([1, 0], "u1"), bool, None),
        (np.array([1, 1e6], "f4"), "f2", "too large"),
        (np.array([1, 1e300]), "f4", "too large"),
        (np.array([1, 300], "i8"), "i1", "would change"),
        (np.array([1, 0.5], "f4"), "i4", "would change"),
        (np.array([1, 1j]), "f8", "saved as complex128"),
    ],
)
def test_cast_rounds_floats_and_changes_no_other_value(tmp_path, caplog, saved, dtype, refusal):
    save_checkpoint(tmp_path, {"w": saved})
    template = {"w": np.zeros(2, dtype)}
    with pytest.raises(CheckpointMismatchError):
        load_checkpoint(tmp_path, into=template)
    if refusal:
        with pytest.raises(CheckpointMismatchError, match=refusal):
            load_checkpoint(tmp_path, into=template, cast=True)
    else:
        loaded = load_checkpoint(tmp_path, into=template, cast=True)
        assert_identical(loaded, {"w": saved.astype(dtype)})
        assert not caplog.records


@pytest.mark.parametrize("allowed", ["net.head", "net.head.*", "*.head", ["other", "*hea?*"]])
def test_only_what_is_allowed_may_be_missing(tmp_path, caplog, allowed):
    save_checkpoint(tmp_path, {"net": {"body": ONES}})
    for head in ({"head": {"w": ZEROS}}, {"head.w": ZEROS}):
        template = {"net": {"body": ZEROS, **head}}
        loaded = load_checkpoint(tmp_path, into=template, allow_missing=allowed)
        assert_identical(loaded, {"net": {"body": ONES, **head}})
    assert not caplog.records
    template["net"]["tail"] = ZEROS
    with pytest.raises(CheckpointMismatchError, match=r"checkpoint: net\.tail\n"):
        load_checkpoint(tmp_path, into=template, allow_missing=allowed)


def test_allow_missing_takes_only_names(tmp_path):
    with pytest.raises(InvalidTypeError, match="not True"):
        load_checkpoint(tmp_path, allow_missing=True)


@pytest.mark.parametrize("options", [{"strict": False}, {"allow_missing": "*"}])
def test_a_load_that_finds_none_of_its_tensors_is_refused(tmp_path, options):
    save_checkpoint(tmp_path, {"net": {"w": ONES}, "step": 3})
    with pytest.raises(CheckpointMismatchError, match="none of the tensors"):
        load_checkpoint(tmp_path, into={"model": {"w": ZEROS}, "step": 0}, **options)
    loaded = load_checkpoint(tmp_path, into={"step": 0, "epoch": 0}, **options)
    assert loaded == {"step": 3, "epoch": 0}
