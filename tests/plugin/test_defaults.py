"""A backend with `devices` and `tensors` alone."""

import pytest

from tests.backends.installing import install
from tests.processes import launch, python

MODULES = {
    "bare": """
        import numpy as np
        class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
            def __init__(self, values):
                self.values, self.shape, self.dtype = values, values.shape, values.dtype
            def __array_ufunc__(self, ufunc, method, *inputs):
                return Tensor(np.asarray(ufunc(*(getattr(x, "values", x) for x in inputs))))
            def __getitem__(self, at):
                assert not isinstance(at, np.ndarray), "it takes no NumPy index"
                return Tensor(self.values[getattr(at, "values", at)])
    """,
    "bare_backend.__init__": """
        from polyaccel.plugin import Framework
        FRAMEWORK = Framework(name="bare", package="bare_backend")
    """,
    "bare_backend.devices": """
        from polyaccel.plugin import Devices, DeviceSpec
        class Row(DeviceSpec):
            framework = "bare"
            def count(self): return 1
            def native(self, index): return "cpu"
        DEVICES = Devices()
        DEVICES.rows = (Row(kind="cpu", is_host=True),)
    """,
    "bare_backend.tensors": """
        import bare
        from polyaccel.plugin import Tensors, is_floating
        class BareTensors(Tensors):
            def is_tensor(self, cls): return cls is bare.Tensor
            def dtype_of(self, tensor): return tensor.dtype
            def device_of(self, tensor): return "cpu", 0
            def to_host(self, tensor): return tensor.values
            def from_host(self, array, device): return bare.Tensor(array.copy())
            def move(self, tensor, to):
                cast = is_floating(tensor.dtype) and to.dtype is not None
                cast = cast and to.dtype != tensor.dtype
                if cast:
                    to.allow_copy("cast")
                if cast or to.copy:
                    return bare.Tensor(tensor.values.astype(to.dtype if cast else tensor.dtype))
                return tensor
        TENSORS = BareTensors()
    """,
}

USE = """
import numpy as np, bare, polyaccel as pa
from polyaccel.testing import Suite
pa.set_backend("bare")
pa.set_seed(3)
assert np.random.rand() == np.random.RandomState(3).rand()

rows = pa.to_device(np.arange(7, dtype="float32"))
loader, mean, seen = pa.Loader(rows, 3, shuffle=True), pa.Mean(), []
for batch in loader:
    assert type(batch) is bare.Tensor
    seen += batch.values.tolist()
    mean.update(batch)
assert sorted(seen) == list(range(7)) != seen and mean.compute() == 3

for call in pa.all_reduce, pa.all_gather, pa.broadcast:
    result = call({"rows": rows})["rows"]
    assert result is not rows and result.values.tolist() == list(range(7))
assert pa.all_gather_object("a") == ["a"] and pa.init_distributed().size == 1

pa.save_checkpoint("run", {"rows": rows, "loader": loader})
state = {"rows": pa.to_device(np.zeros(7, "float32")), "loader": pa.Loader(rows, 3, shuffle=True)}
state = pa.load_checkpoint("run", into=state)
assert state["rows"].values.tolist() == list(range(7)) and state["loader"].step == 3

for result in Suite("bare", "cpu").run():
    print(result.status, result.name, result.reason)
"""


@pytest.fixture
def installed(tmp_path):
    return install(tmp_path, MODULES, {"polyaccel.frameworks": {"bare": "bare_backend:FRAMEWORK"}})


def test_the_defaults_work_and_conformance_skips_what_has_none(installed, tmp_path):
    done = python(USE, installed, cwd=tmp_path)
    assert done.stderr.count("seeds Python and NumPy only") == 1
    lines = done.stdout.splitlines()
    assert [line for line in lines if line.startswith("fail")] == []
    assert "pass checkpoints.every_dtype_returns " in lines
    for part in ("probes", "gradients", "seeding", "collectives"):
        assert any(line.startswith("skip") and f"no {part} part" in line for line in lines), part


@pytest.mark.integration
def test_several_ranks_are_refused(installed, tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("import polyaccel as pa\npa.set_backend('bare')\npa.init_distributed()")
    done = launch("polyaccel", 2, script, env=installed, check=False)
    assert done.returncode and "cannot run on several ranks" in done.stdout + done.stderr
