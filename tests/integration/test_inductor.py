from tests.processes import python
from tests.tensors.gradients.test_processes import FIRST_CALL


def test_clipping_through_torchs_default_compiler():
    """It needs a C++ compiler, and half a minute of it."""
    assert "compiled" in python(FIRST_CALL.format(backend="inductor"), timeout=280).stdout
