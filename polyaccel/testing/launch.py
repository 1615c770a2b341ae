"""Running the two-rank checks, under `polyaccel run`."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TextIO

import polyaccel as pa
from polyaccel.testing import layouts, ranks
from polyaccel.testing.ranks import RANKS
from polyaccel.testing.results import Result
from polyaccel.testing.subject import Subject

RANK_CHECKS = (*ranks.AREA.checks, *layouts.AREA.checks)
_WORST_FIRST = ("fail", "skip", "pass")


def run_on_ranks(
    backend: pa.Backend, names: Sequence[str], imports: Sequence[str], timeout: float
) -> dict[str, Result]:
    """The results of the checks `names`, from one launch that may last `timeout` seconds."""
    with tempfile.TemporaryDirectory(prefix="polyaccel-conformance-") as name:
        folder = Path(name)
        (folder / "plan.json").write_text(json.dumps({"imports": imports, "names": names}))
        ending = _launch(backend, folder, timeout)
        log = (folder / "log").read_text(errors="replace")
        reports = [_read(folder / f"rank{rank}.jsonl") for rank in range(RANKS)]

    last_line = log.strip().rpartition("\n")[2]
    results = {}
    for name in names:
        lost = Result(name, "fail", f"no result, as the job {ending}: {last_line}", log[-8000:])
        found = [report.get(name, lost) for report in reports]
        worst = min(found, key=lambda result: (_WORST_FIRST.index(result.status), result is lost))
        if worst.status == "fail" and worst is not lost:
            worst = replace(worst, reason=f"on rank {found.index(worst)}, {worst.reason}")
        results[name] = worst
    if ending != "exited with 0" and all(result.status != "fail" for result in results.values()):
        reason = f"after its last check the job {ending}: {last_line}"
        results[names[-1]] = Result(names[-1], "fail", reason, log[-8000:])
    return results


def _launch(backend: pa.Backend, folder: Path, timeout: float) -> str:
    script = folder / "conformance_rank.py"
    script.write_text(f"import sys\nfrom {__name__} import main\nmain(sys.argv[1])\n")
    environment = os.environ | {
        "POLYACCEL_BACKEND": backend.framework,
        "POLYACCEL_DEVICE": backend.kind,
        "POLYACCEL_PRECISION": "",
        "POLYACCEL_TIMEOUT": str(timeout / 2),
        # The ranks must find the plugin where this process did, as pytest's `pythonpath` has it.
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }
    command = [sys.executable, "-m", "polyaccel", "run", "-n", str(RANKS), str(script), str(folder)]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as job,
    ):
        try:
            return f"exited with {job.wait(timeout)}"
        except subprocess.TimeoutExpired:
            return f"was stopped after {timeout:g} seconds"
        finally:
            job.terminate()  # The launcher then ends its ranks, by force if it must.


def _write(report: TextIO, result: Result) -> None:
    print(json.dumps(asdict(result)), file=report, flush=True)


def _read(path: Path) -> dict[str, Result]:
    # What follows the last newline is nothing, or a line that a killed rank left unfinished.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    results = (Result(**json.loads(line) | {"kernels": ()}) for line in lines)
    return {result.name: result for result in results}


def main(shared: str) -> None:
    """One rank's work. Each result is written at once, in case a later check kills the process."""
    folder = Path(shared)
    plan = json.loads((folder / "plan.json").read_text())
    for module in plan["imports"]:
        importlib.import_module(module)
    with (folder / f"rank{pa.get_rank()}.jsonl").open("w") as report:
        try:
            backend = pa.set_backend()
            pa.init_distributed()
        except Exception as error:
            reason = f"the ranks could not start: {type(error).__name__}: {error}"
            for name in plan["names"]:
                _write(report, Result(name, "fail", reason, traceback.format_exc()))
            raise
        for check in RANK_CHECKS:
            if check.name in plan["names"]:
                (folder / check.name).mkdir(exist_ok=True)
                _write(report, check.run(Subject(backend, folder / check.name)))
    pa.shutdown()
