"""Whatever a rank forks or starts ends properly, and does not harm the job."""

import pytest

from tests.distributed.jobs import SCRIPTS
from tests.processes import launch

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
def test_children_of_every_kind(name, tmp_path):
    done = launch("polyaccel", 2, SCRIPTS / "children.py", tmp_path, name)
    assert done.stdout.count("unharmed") == 1
    assert "polyaccel: rank" not in done.stderr
    assert done.stderr.count("runs alone") == (name == "numpy")
