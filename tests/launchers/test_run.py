"""`polyaccel run`, as a user's shell sees it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.distributed.jobs import SCRIPTS, Process, is_alive, wait_until
from tests.processes import launch, run

RUN = [sys.executable, "-m", "polyaccel", "run"]
PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
folder = pathlib.Path(__file__).parent

def ready(*pids):
    for pid in (*pids, os.getpid()):
        (folder / f"{pid}.pid").touch()
"""


@pytest.fixture
def script(tmp_path):
    def write(code):
        path = tmp_path / "my script.py"
        path.write_text(PRELUDE + code)
        return path

    return write


def pids(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def assert_none_is_left(folder, count):
    assert len(pids(folder)) == count
    wait_until(lambda: not any(map(is_alive, pids(folder))), 10)


def test_numpy_ranks_get_a_real_mpi_world_without_torch(script):
    path = script(f"exec(open({str(SCRIPTS / 'hello.py')!r}).read())\n")
    path.write_text(path.read_text() + "assert 'torch' not in sys.modules\n")
    assert launch("polyaccel", 3, path, "numpy").stdout == (
        "[0] polyaccel: 3 ranks [0, 1, 2], total 6\n"
    )


def test_each_rank_gets_its_place_its_share_of_threads_and_the_arguments(script):
    path = script("print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    outer = {"TORCHELASTIC_USE_AGENT_STORE": True, "DEVICE_ID": 5, "MKL_NUM_THREADS": 7}
    layout = ["--parallel", "shard=2"]
    words = ["-n", "--device", "a b", "--", "$HOME"]
    done = run([*RUN, "-n", 2, "--backend", "TF", "--device", "cpu", *layout, path, *words], outer)
    lines = sorted(done.stdout.splitlines())
    assert [line[:4] for line in lines] == ["[0] ", "[1] "]
    for rank, line in enumerate(lines):
        arguments, env = json.loads(line[4:])
        assert arguments == words
        assert env["RANK"] == env["LOCAL_RANK"] == env["DEVICE_ID"] == str(rank)
        assert (env["POLYACCEL_BACKEND"], env["POLYACCEL_DEVICE"]) == ("tensorflow", "cpu")
        assert int(env["OMP_NUM_THREADS"]) == max(len(os.sched_getaffinity(0)) // 2, 1)
        assert env["POLYACCEL_PARALLEL"] == "shard=2"
        assert env["MKL_NUM_THREADS"] == "7"
        assert "TORCHELASTIC_USE_AGENT_STORE" not in env


def test_lines_are_tagged_whole_and_stay_on_their_stream(script):
    done = launch(
        "polyaccel",
        2,
        script("""
for n in range(2000):
    os.write(1, f"{rank} {n} {'x' * 100}\\n\\n".encode())
os.write(2, b"\\xff no newline")
"""),
    )
    for rank in range(2):
        own = [line for line in done.stdout.splitlines() if line.startswith(f"[{rank}] ")]
        texts = [text for n in range(2000) for text in (f"{rank} {n} {'x' * 100}", "")]
        assert own == [f"[{rank}] {text}" for text in texts]
    assert sorted(done.stderr.splitlines()) == [f"[{rank}] \ufffd no newline" for rank in range(2)]


def test_a_progress_bar_shows_before_its_line_ends(script):
    path = script("os.write(2, b'\\r10%\\r20%' * (rank == 0)); time.sleep(600)")
    with Process([*RUN, "-n", 2, path]) as job:
        wait_until(lambda: job.output == "\r[0] 10%\r[0] 20%")


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        ("sys.exit(42)", 42, "rank 1 exited with code 42"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 was killed by SIGKILL"),
    ],
)
def test_the_first_failure_gives_the_code_and_nothing_is_left(script, tmp_path, ending, code, said):
    path = script(f"""
if {code} == 42:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
ready(subprocess.Popen(["sleep", "600"]).pid)
while rank == 0 or len(list(folder.glob("*.pid"))) < 4:
    time.sleep(0.05)
{ending}
""")
    done = launch("polyaccel", 2, path, check=False)
    assert done.returncode == code and said in done.stderr
    assert_none_is_left(tmp_path, 4)


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_to_the_launcher_ends_the_ranks(script, tmp_path, number, code):
    with Process([*RUN, "-n", 2, script("ready(); time.sleep(600)")]) as job:
        wait_until(lambda: len(pids(tmp_path)) == 2)
        job.child.send_signal(number)
        assert job.wait() == code
        assert job.output.count("KeyboardInterrupt") == (2 if number == signal.SIGINT else 0)
    assert_none_is_left(tmp_path, 2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_ranks_that_ask_for_it_stop_cleanly_at_one_step(script, tmp_path, number):
    path = script("""
import polyaccel as pa
step = 0
while not pa.stop_requested():
    ready()
    step += 1
    time.sleep(0.01)
print("saved step", step)
""")
    with Process([*RUN, "-n", 2, "--backend", "numpy", path]) as job:
        wait_until(lambda: len(pids(tmp_path)) == 2)
        job.child.send_signal(number)
        assert job.wait() == 0
        first, second = job.output.splitlines()
    assert first[4:] == second[4:] and "saved step" in first


def test_a_module_runs():
    assert run([*RUN, "-m", "this"]).stdout.startswith("The Zen of Python")


PLAIN = """
import json, os, signal, sys
names = sorted(name for name in os.environ if not name.startswith("POLYACCEL_"))
ours = [name for name in sys.modules if name.startswith("polyaccel")]
print(json.dumps([sys.argv, sys.path[0], names, ours, input()]), flush=True)
sys.exit(7) if sys.argv[1] == "exit" else signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.parametrize("ending", ["exit", "signal"])
@pytest.mark.parametrize("options", [[], ["-n", "1", "--device", "cpu"]])
def test_one_rank_starts_and_ends_as_under_plain_python(tmp_path, options, ending):
    (path := tmp_path / "plain.py").write_text(PLAIN)
    words = [path, ending, "--r", "1", "--re", "-m", "--", "-n"]
    ours, plain = (
        subprocess.run([*start, *words], input="typed\n", capture_output=True, text=True)
        for start in ([*RUN, *options], [sys.executable])
    )
    assert "typed" in plain.stdout
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, "")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("uses_it", [False, True])
def test_a_run_that_never_used_the_chosen_device_says_so(tmp_path, ranks, uses_it):
    (path := tmp_path / "train.py").write_text("import polyaccel as pa; pa.get_device()" * uses_it)
    done = run([*RUN, "-n", ranks, "--backend", "numpy", "--device", "cpu", path])
    assert done.stderr.count("choosing cpu had no effect") == (not uses_it)


@pytest.mark.integration
def test_auto_starts_one_rank_on_the_host(tmp_path):
    (path := tmp_path / "train.py").write_text(
        "import os, polyaccel as pa\n"
        "print(pa.get_world_size(), pa.device_count(), os.environ['POLYACCEL_PRECISION'])"
    )
    options = ["-n", "auto", "--backend", "jax", "--precision", "bf16"]
    assert run([*RUN, *options, "--device", "cpu", path]).stdout == "1 1 bf16\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["-n", 0, __file__], "-n must be from 1"),
        (["-n", 100000, __file__], "-n must be from 1"),
        (["-n", 2, "--parallel", "fsdp", __file__], "--parallel fsdp is not a layout"),
        (["--precision", "bf17", __file__], "--precision bf17 is not a precision"),
        (["-n", "auto", "--backend", "numpy", "--device", "npu", __file__], "cannot count"),
        (["-n", 2, "--restarts=-1", __file__], "--restarts must be"),
        (["-n", 2], "Name the script"),
        (["-n", 2, "missing.py"], "no script 'missing.py'"),
        (["-n", 2, "--backend", "tourch", __file__], "Did you mean 'torch'"),
    ],
)
def test_a_bad_command_line_starts_nothing(words, said):
    done = run([*RUN, *words], check=False)
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr
