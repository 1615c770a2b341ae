"""A framework may drop a private name in any release, so each backend keeps them in one module."""

import pytest

from tests.backends import private_names
from tests.processes import ROOT, run


@pytest.mark.parametrize("backend", ["torch", "jax", "keras", "tensorflow"])
def test_each_private_name_still_exists(backend):
    assert private_names.missing(backend) == []


@pytest.mark.integration
def test_each_of_mindspores_private_names_still_exists():
    run([ROOT / ".venv-mindspore/bin/python", private_names.__file__, "mindspore"])


def test_no_other_module_of_a_backend_uses_a_private_name():
    sources = private_names.BACKENDS.glob("polyaccel_*/**/*.py")
    found = {str(path): private_names.uses(path) for path in sources if path.stem != "private"}
    assert len(found) > 50
    assert {path: names for path, names in found.items() if any(names)} == {}
