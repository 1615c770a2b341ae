"""`make gpu-check`: the conformance suite on torch and JAX, and the tests marked `gpu`.

It uses the standard library alone, and runs from the repository's root.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

DIST = Path("dist")
SITE = Path("build/gpu-check").absolute()
FRAMEWORKS = ("torch", "jax")
# The frameworks were built against these, so the machine's own stay if they will do.
BUILT_AGAINST = ("numpy", "ml_dtypes")
CARRIED = (
    *BUILT_AGAINST,
    "cloudpickle",
    "psutil",
    "safetensors",
    "xxhash",
    "rich",
    "pytest",
    "pytest-timeout",
)


def has_gpu():
    tool = shutil.which("nvidia-smi")
    return bool(tool) and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


def installed(name):
    return next(iter(metadata.distributions(name=name, path=[str(SITE), *sys.path])), None)


def numbers(version):
    return [int(part) for part in re.match(r"[\d.]*", version)[0].split(".") if part]


def is_usable(name):
    """Whether the package is there, and no older than the unpacked polyaccel asks."""
    found = installed(name)
    lines = (line.replace("-", "_") for line in installed("polyaccel").requires)
    least = [numbers(line.partition(">=")[2]) for line in lines if line.startswith(f"{name}>=")]
    return bool(found) and all(numbers(found.version) >= version for version in least)


def unpack(wheel):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(SITE)


def prepare():
    """Lay out the wheel beside a copy of the tests, so that they cannot import the checkout."""
    wheels = sorted(DIST.glob("polyaccel-*.whl"), key=lambda path: path.stat().st_mtime)
    if not wheels:
        sys.exit("gpu-check: dist/ has no wheel. Run `make wheel` where there is a network.")
    shutil.rmtree(SITE, ignore_errors=True)
    unpack(wheels[-1])
    for wheel in sorted(DIST.glob("gpu-wheels/*.whl")):
        name = wheel.name.partition("-")[0]
        # The rest go as the set that pip resolved: a new pytest cannot run on an old pluggy.
        if name not in BUILT_AGAINST or not is_usable(name):
            unpack(wheel)
    if missing := [name for name in FRAMEWORKS if not installed(name)]:
        sys.exit(
            f"gpu-check: {sys.executable} lacks {', '.join(missing)}. "
            "Name a Python that has both frameworks: make gpu-check PYTHON=..."
        )
    if missing := [name for name in CARRIED if not is_usable(name)]:
        sys.exit(
            f"gpu-check: {sys.executable} has no {' or '.join(missing)} that is new enough. "
            "Run `make gpu-wheels` where there is a network, and bring dist/ along."
        )
    shutil.copytree("tests", SITE / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy("pyproject.toml", SITE)
    print(f"gpu-check: testing {wheels[-1]} with {sys.executable}", flush=True)


def main():
    if not has_gpu():
        sys.exit("gpu-check: no NVIDIA GPU: `nvidia-smi -L` is missing or lists none.")
    prepare()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        # JAX would take three quarters of the memory, in a process that torch's tests share.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    conformance = ["polyaccel", "conformance", "--device", "cuda", "--traceback", "--backend"]
    steps = {f"conformance of {name}": [*conformance, name] for name in FRAMEWORKS}
    steps["gpu tests"] = ["pytest", "-m", "gpu", "-ra", "tests/gpu"]
    failed = [
        name
        for name, words in steps.items()
        if subprocess.run([sys.executable, "-m", *words], cwd=SITE, env=environment).returncode
    ]
    if failed:
        sys.exit(f"gpu-check: FAILED: {', '.join(failed)}")
    print("gpu-check: passed")


if __name__ == "__main__":
    main()
