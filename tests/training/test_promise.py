"""N ranks train the model that one process trains, and a resumed run is the unbroken run."""

import json

from tests.processes import launch
from tests.training import promise


def test_on_random_models_sizes_layouts_and_kill_points(tmp_path):
    for phase, ranks in (("begin", 3), ("finish", 2)):
        launch("polyaccel", ranks, promise.__file__, tmp_path, phase, env={"OMP_NUM_THREADS": 1})
        for rank in range(ranks):
            assert json.loads((tmp_path / f"{phase}-{rank}.json").read_text()) == {}, phase


def test_the_runs_cover_each_kind():
    runs = list(map(promise.draw, promise.SEEDS))
    assert len({(run.layout, run.loop) for run in runs}) == 6
    assert any(run.norm and run.samples % run.batch_size == 2 for run in runs), "a filler"
    assert any(run.tokens and run.every > 1 for run in runs)
