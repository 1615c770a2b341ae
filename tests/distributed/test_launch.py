"""`launch` and `polyaccel run --restarts`."""

import os
import signal
import sys
import threading
import traceback

import numpy as np
import pytest

import polyaccel as pa
from tests.distributed.jobs import Process, is_alive, wait_until
from tests.processes import clean_environment, launcher_command, run

slow = pytest.mark.integration


@pytest.fixture(autouse=True)
def numpy_is_selected():
    pa.set_backend("numpy")


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        ((3,), {"ranks": 2}, TypeError, "takes a function"),
        ((print,), {"ranks": 0}, ValueError, "ranks must be at least 1"),
        ((print,), {"ranks": 10**6}, ValueError, "ranks must be from 1 to 256"),
        ((print,), {"ranks": 2, "restarts": -1}, ValueError, "restarts must be at least 0"),
        ((print, threading.Lock()), {"ranks": 2}, TypeError, "cannot send the function"),
    ],
)
def test_a_bad_call_starts_nothing(arguments, options, kind, words):
    with pytest.raises(kind, match=words):
        pa.launch(*arguments, **options)


@slow
def test_a_closure_runs_on_each_rank_from_any_thread(capsys):
    offset, results = 10, []

    def work(scale):
        print("héllo")
        return (
            pa.get_backend().framework,
            pa.all_reduce(pa.get_rank()) * scale + offset,
            os.getpid(),
        )

    thread = threading.Thread(target=lambda: results.extend(pa.launch(work, 2, ranks=3)))
    thread.start(), thread.join()
    assert [result[:2] for result in results] == [("numpy", 16)] * 3
    assert len({os.getpid(), *(result[2] for result in results)}) == 4
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[{r}] héllo" for r in range(3)]


@slow
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (lambda: {}["a bad key"], KeyError, "a bad key"),
        (lambda: os.kill(os.getpid(), 9), pa.errors.DistributedError, "1 was killed by SIGKILL"),
        (lambda: sys.exit(7), pa.errors.DistributedError, "exited with code 7"),
    ],
)
def test_the_first_failure_is_raised_and_not_its_effects(fault, kind, words):
    def work():
        pa.barrier()
        if pa.get_rank() == 1:
            fault()
        pa.barrier()

    with pytest.raises(kind, match=words) as caught:
        pa.launch(work, ranks=2)
    if kind is KeyError:
        shown = "".join(traceback.format_exception(caught.value))
        assert "on rank 1" in shown and "in work\n    fault()" in shown


TRAIN = """
import os, sys, numpy as np, polyaccel as pa

def train(folder, dies_at):
    pa.set_backend("numpy")
    pa.set_seed(3, per_rank=True)
    loader = pa.Loader(np.arange(24.0).reshape(12, 2), 4, shuffle=True)
    state = {"w": np.ones(2), "loader": loader}
    pa.resume(folder, state)
    while loader.epoch < 3:
        for rows in loader:
            gradient = (rows * np.random.rand() * state["w"]).mean(0)
            state["w"] = state["w"] - 0.01 * pa.all_reduce(gradient, "mean")
            restarts = int(os.environ["POLYACCEL_RESTART_COUNT"])
            if pa.get_rank() == 1 and restarts < len(dies_at) and loader.step == dies_at[restarts]:
                os.kill(os.getpid(), 9)
            if loader.step % 2 == 0:
                pa.save_checkpoint(folder, state, step=loader.step)
    return state["w"].tolist()
"""


@slow
def test_a_killed_rank_restarted_reaches_the_unbroken_runs_weights(tmp_path):
    scope = {}
    exec(TRAIN, scope)
    [unbroken, _] = pa.launch(scope["train"], tmp_path / "a", [], ranks=2)
    assert not np.allclose(unbroken, 1)
    assert pa.launch(scope["train"], tmp_path / "b", [5], ranks=2, restarts=1) == [unbroken] * 2
    script = tmp_path / "train.py"
    script.write_text(f"{TRAIN}\npa.print_main(train(sys.argv[1], [3, 7]))")
    done = run([*launcher_command("polyaccel", 2), "--restarts", 2, script, tmp_path / "c"])
    assert done.stdout == f"[0] {unbroken}\n" and "restart 2 of 2" in done.stderr


@slow
def test_restarts_run_out_and_do_not_undo_a_stop(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, time; print('up', flush=True); time.sleep(int(sys.argv[1])); sys.exit(5)"
    )
    command = [*launcher_command("polyaccel", 1), "--restarts", 2, script]
    done = run([*command, 0], check=False)
    assert (done.returncode, done.stdout.count("up")) == (5, 3)
    with Process([*command, 600]) as job:
        wait_until(lambda: "up" in job.output)
        job.child.send_signal(signal.SIGTERM)
        assert job.wait() == -signal.SIGTERM and job.output.count("up") == 1


@slow
def test_a_module_that_launches_on_import_is_refused(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import polyaccel as pa\ndef work(): pass\npa.launch(work, ranks=1)"
    )
    done = run([sys.executable, "-c", "import eager"], cwd=tmp_path, check=False)
    assert done.returncode == 1 and 'under `if __name__ == "__main__":`' in done.stderr


@slow
def test_in_a_jupyter_kernel(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), kernel_name="python3")
    manager.connection_file = str(tmp_path / "kernel.json")
    env = clean_environment({"IPYTHONDIR": tmp_path / "ipython"})
    manager.start_kernel(env=env, cwd=tmp_path)
    client = manager.client()
    # By default a kernel drops the cells that reach it just after it has reported an error.
    keep_going = {"stop_on_error": False}

    def cell(code):
        shown = []
        options = {"timeout": 200, "output_hook": shown.append, **keep_going}
        reply = client.execute_interactive(code, **options)["content"]
        assert reply["status"] != "aborted"
        text = "".join(message["content"].get("text", "") for message in shown)
        return text + "\n".join(reply.get("traceback", []))

    try:
        client.start_channels()
        client.wait_for_ready(120)
        # JAX has started, and so this process could neither join nor be forked.
        assert "2.0" in cell("import jax, polyaccel as pa; print(jax.numpy.ones(2).sum())")
        cell("class Score:\n    def __init__(self, value): self.value = value\nSCALE = 3")
        shown = cell("""
def train():
    pa.set_backend("jax", "cpu")
    pa.print_main("training")
    return Score(pa.all_reduce(jax.numpy.float32(SCALE + pa.get_rank())))
print([(type(score) is Score, float(score.value)) for score in pa.launch(train, ranks=2)])
""")
        assert "[0] training" in shown and "[(True, 7.0), (True, 7.0)]" in shown
        shown = cell("def broken():\n    return 1 / 0  # the culprit\npa.launch(broken, ranks=1)")
        assert "ZeroDivisionError" in shown and "in broken\n    return 1 / 0" in shown
        idles = """
import os, time
def idle():
    open(f"{os.getpid()}.pid", "w").close()
    time.sleep(600)
pa.launch(idle, ranks=2)
"""
        client.execute(idles, **keep_going)
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=100)["content"]["ename"] == "KeyboardInterrupt"
        wait_until(lambda: not any(is_alive(int(path.stem)) for path in tmp_path.glob("*.pid")), 20)
        assert "alive" in cell("print('alive')")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
