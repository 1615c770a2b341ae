import functools
import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder

import pytest

import polyaccel
from polyaccel.base.log import warn_once
from polyaccel.devices import seed_replay, selection
from polyaccel.job import current_batch, layout
from polyaccel.job.state import JOB
from tests.processes import SETTINGS

FRAMEWORKS = ("torch", "jax", "tensorflow", "numpy")

for name in [name for name in os.environ if name.startswith(SETTINGS)]:
    del os.environ[name]
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The tests run more processes than there are cores, where spinning threads starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Hundreds of child processes would each compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def _two_jax_devices(jax):
    jax.config.update("jax_num_cpu_devices", 2)


def _two_tensorflow_devices(tf):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


class ConfigureOnImport:
    """Gives JAX and TensorFlow a second CPU device, on which placement can be asserted.

    That works only before their first use, and importing both for every run would be slow.
    """

    def __init__(self):
        self.hooks = {"jax": _two_jax_devices, "tensorflow": _two_tensorflow_devices}

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in self.hooks else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_configure(module):
                execute(module)
                self.hooks.pop(name)(sys.modules[name])

            spec.loader.exec_module = execute_and_configure
        return spec


sys.meta_path.insert(0, ConfigureOnImport())


@functools.cache
def _has_gpu():
    tool = shutil.which("nvidia-smi")
    return bool(tool) and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def fresh_selection(monkeypatch):
    monkeypatch.setattr(selection, "_current", None)
    monkeypatch.setattr(JOB, "device", None)
    for loops in ("_running", "_ended"):  # Some tests leave one with the shares of several ranks.
        monkeypatch.setattr(current_batch, loops, [])
    monkeypatch.setattr(seed_replay, "_seed", None)
    for name, value in vars(layout.Choice()).items():
        monkeypatch.setattr(layout.CHOICE, name, value)
    warn_once.cache_clear()


@pytest.fixture(params=FRAMEWORKS)
def framework(request, fresh_selection):
    polyaccel.set_backend(request.param, "cpu")
    return request.param


@pytest.fixture(params=FRAMEWORKS[:3])
def trainer(request, fresh_selection):
    polyaccel.set_backend(request.param, "cpu")
    return request.param
