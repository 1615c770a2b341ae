"""The suite can fail: each fault that is planted is caught, by the check that should."""

import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import polyaccel as pa
from polyaccel.testing import Suite
from tests.processes import run

HERE = Path(__file__).parent


def failures(results):
    return {result.name: result.reason for result in results if result.status == "fail"}


@pytest.fixture(scope="module")
def broken_rows():
    return json.loads(run([sys.executable, HERE / "broken_rows.py"]).stdout)


def test_the_row_that_the_faults_start_from_is_sound(broken_rows):
    assert broken_rows["sound"] == {}


def test_a_seed_that_does_nothing(broken_rows):
    assert "a draw after set_seed(0)" in broken_rows["seed"]["seeding.a_seed_repeats_its_numbers"]


def test_a_generator_that_is_not_restored(broken_rows):
    assert set(broken_rows["state"]) == {
        "seeding.saved_state_resumes_the_stream",
        "checkpoints.the_random_stream_resumes",
    }


def test_a_row_whose_tensors_stay_on_the_host(broken_rows):
    reason = broken_rows["move"]["placement.arrays_land_on_the_device"]
    assert reason == "a placed array is on cpu:0, expected simnpu:0"


def test_unknown_memory_reported_as_zero(broken_rows):
    assert set(broken_rows["memory"]) == {"device.memory_is_reported_sensibly"}


def test_capabilities_claimed_falsely(broken_rows):
    assert set(broken_rows["claims"]) >= {
        "device.claims_float64",
        "device.claims_streams",
        "gradients.sparse_gradients_are_coalesced",
    }


def test_a_move_that_does_not_move(monkeypatch):
    monkeypatch.setattr(pa.set_backend("jax", "cpu").impl.tensors, "move", lambda x, to: x)
    assert failures(Suite("jax", "cpu").run(["placement.tensors_move_between_devices"])) == {
        "placement.tensors_move_between_devices": (
            "a tensor moved to cpu:1 is on cpu:0, expected cpu:1"
        )
    }


def test_a_copy_that_loses_the_sign_of_zero(monkeypatch):
    tensors = pa.set_backend("numpy").impl.tensors
    monkeypatch.setattr(tensors, "move", lambda x, to: x + np.zeros((), x.dtype))
    assert "placement.round_trip_float32" in failures(Suite("numpy").run(["placement"]))


def test_a_maximum_that_steps_over_nan(monkeypatch):
    part = pa.set_backend("numpy").impl.gradients
    reduce = part.reduce

    def careless(x, op, axes=None):
        return reduce(np.where(np.isnan(x), 0, x) if op == "max" else x, op, axes)

    monkeypatch.setattr(part, "reduce", careless)
    assert set(failures(Suite("numpy").run(["gradients"]))) == {
        "gradients.nonfinite_gradients_are_kept_zeroed_or_refused",
        "gradients.nonfinite_values_are_found",
    }


def test_an_autocast_that_does_nothing(monkeypatch):
    part = pa.set_backend("torch", "cpu").impl.precision
    monkeypatch.setattr(part, "autocast", lambda device, precision: nullcontext())
    found = failures(Suite("torch", "cpu").run(["precision"]))
    assert "is float32, expected bf16" in found["precision.autocast_bf16_works_or_is_refused"]
    assert "precision.an_overflow_skips_the_step" in found


def with_broken_engine(fault, *options):
    command = [sys.executable, "-m", "polyaccel", "conformance", "--backend", "numpy", "--json"]
    environment = {"FAULT": fault, "PYTHONPATH": HERE}
    done = run([*command, "--import", "broken_engine", *options], env=environment, check=False)
    assert done.returncode == 1, done.stderr
    return {result.pop("name"): result for result in json.loads(done.stdout)["results"]}


def test_a_wrong_reduction():
    results = with_broken_engine("sum", "--only", "ranks")
    assert results["ranks.all_reduce_sum"]["status"] == "fail"
    assert results["ranks.all_reduce_sum"]["reason"].startswith("on rank 0, the sum of")
    assert results["ranks.all_gather_joins_unequal_lengths"]["status"] == "pass"


def test_a_wrong_gather():
    results = with_broken_engine("gather", "--only", "ranks.all_reduce_max")
    assert results["ranks.all_reduce_max"]["status"] == "fail"


def test_ranks_that_cannot_join_say_why():
    results = with_broken_engine("join", "--only", "ranks")
    assert all("no such fabric" in result["reason"] for result in results.values())


def test_ranks_that_crash_keep_their_earlier_results():
    results = with_broken_engine("crash", "--only", "ranks")
    assert results["ranks.all_reduce_sum"]["status"] == "pass"
    assert "no result, as the job exited with 7" in results["ranks.a_barrier_waits"]["reason"]


def test_ranks_that_crash_as_they_exit():
    results = with_broken_engine("crash at exit", "--only", "ranks.two_ranks_join")
    assert "the job exited with 7" in results["ranks.two_ranks_join"]["reason"]


def test_ranks_that_hang_are_stopped():
    results = with_broken_engine("hang", "--only", "ranks.a_barrier_waits", "--timeout", "4")
    # On a slow machine the limit may strike while the ranks are still joining.
    assert re.search(
        "stopped after 4 seconds|could not start", results["ranks.a_barrier_waits"]["reason"]
    )
