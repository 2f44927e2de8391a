"""`diagdist run` and `explain --pid` on real jobs."""

import json
import os
import signal
import subprocess
import sys

import pytest
from harness import (
    CHECKOUT,
    DIAGDIST,
    NO_LIBUV,
    PATIENCE,
    TORCHRUN,
    Tracked,
    diagdist,
    execute,
    linux_only,
    sabotaged_python,
    variant,
    wait_until,
)

JOB = CHECKOUT / "tests/data/job.py"
pytestmark = linux_only


def watched(folder, fault, *flags, python=sys.executable):
    launcher = () if fault in ("pool", "spawn") else TORCHRUN
    run = diagdist(
        "run", *flags, "--out", folder / "out", "--", python, *launcher, JOB, fault, leaves_files=True
    )
    print(run.err)
    return run, json.loads((folder / "out/report.json").read_text())["results"]


def explained(log):
    first = diagdist("explain", "-", "--format=json", stdin=log).report["results"][0]
    return (first["cause"], first["rank"]) if first["status"] == "fail" else (None, None)


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("exception", "worker-exception", "the loss is nan"),
        variant("spawn", "worker-exception", "the loss is nan"),
        ("kill", "worker-killed", "SIGKILL"),
        ("segfault", "worker-crashed", "in misbehave"),
        ("recorded-segfault", "worker-crashed", "ctypes.string_at(0)"),
        variant("exit", "worker-exited", "code 7"),
    ],
)
@pytest.mark.torch
def test_the_rank_that_failed_first_is_named(fault, cause, words, tmp_path):
    run, results = watched(tmp_path, fault)
    assert (run.code, results[0]["cause"], results[0]["rank"]) == (1, cause, 1)
    assert words in run.err.partition("diagdist run:")[2]
    assert explained(run.err) == (cause, 1)


@pytest.mark.parametrize(
    ("fault", "causes", "words"),
    [
        ("pool", ["worker-exception", "pool-swallows-exception"], "Rank 0 waits in barrier()"),
        variant("threads", ["worker-exception", "pool-swallows-exception"], "ZeroDivisionError"),
        ("sleep", ["rank-stalled"], "time.sleep(9999)"),
        variant("backward", ["rank-stalled"], "Rank 0 waits in backward()"),
        variant("spin", ["rank-stalled"], "is_completed"),
    ],
)
@pytest.mark.torch
def test_a_hang_names_the_odd_rank(fault, causes, words, tmp_path):
    run, results = watched(tmp_path, fault, "--hang-after=5", "--kill-on-hang")
    assert (run.code, [result["cause"] for result in results], results[0]["rank"]) == (124, causes, 1)
    assert words in " ".join(run.err.split())
    assert fault not in ("pool", "sleep") or "in misbehave" in run.err
    assert explained(run.err) == (causes[0], 1)


@pytest.mark.parametrize(
    ("fault", "cause"), [("timeout", "rank-stalled"), variant("late", "slow-rank-timeout")]
)
@pytest.mark.torch
def test_a_timeout_is_laid_at_the_rank_that_was_waited_for(fault, cause, tmp_path):
    run, (first, second, *_) = watched(tmp_path, fault)
    assert (run.code, first["cause"], first["rank"]) == (1, cause, 1)
    assert (second["cause"], second["due_to"]) == ("collective-timeout", first["id"])


@pytest.mark.torch
@pytest.mark.variant
def test_a_wait_that_ends_is_taken_back(tmp_path):
    run, results = watched(tmp_path, "nap", "--hang-after=2")
    assert (run.code, results[0]["status"]) == (0, "pass")
    assert "that wait has ended" in run.err.partition("left running")[2]
    assert explained(run.err) == (None, None)


@pytest.mark.parametrize("fault", [variant("compute"), "slow"])
@pytest.mark.torch
def test_quiet_computing_and_slow_steps_are_no_hang(fault, tmp_path):
    run, results = watched(tmp_path, fault, "--hang-after=5", "--kill-on-hang")
    assert (run.code, results[-1]["status"], "FAIL" in run.err) == (0, "pass", False)
    assert ("[slow-rank-timeout]" in run.err) == (fault == "compute")


@pytest.mark.torch
def test_a_hang_is_reported_and_left_running_and_ctrl_c_leaves_no_orphan(tmp_path):
    tracked = Tracked()
    command = [*DIAGDIST, "run", "--hang-after=2", "--", sys.executable, JOB, "pool"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, env=tracked.variables, stderr=log, start_new_session=True) as process,
    ):
        wait_until(lambda: "left running" in (tmp_path / "log").read_text() or process.poll() is not None)
        assert process.poll() is None
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    tracked.assert_clean()


def test_input_output_signals_and_the_exit_code_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    code = (
        "import os, signal, sys, time; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9));"
        "print(input(), flush=True);"
        "os.kill(os.getppid(), signal.SIGUSR1); time.sleep(9999)"
    )
    run = diagdist(
        "run",
        "env",
        f"X={tmp_path}",
        "sh",
        "-c",
        'PYTHONPATH=$PYTHONPATH:$X exec "$0" "$@"',
        sys.executable,
        "-c",
        code,
        stdin="typed\n",
    )
    assert (run.code, run.out) == (9, "mine\ntyped\n")
    assert diagdist("run", "--", "sh", "-c", "kill -9 $$").code == 137


@pytest.mark.torch
def test_a_fault_in_diagdist_does_not_end_the_job():
    code = "import sys, diagdist.cli as c, diagdist.observe.hangs as h; h.Hangs.observe = None; sys.exit(c.main())"
    run = execute(sys.executable, "-c", code, "run", "--", "sh", "-c", "sleep 3; echo finished; exit 5")
    assert (run.code, run.out, "Traceback" in run.err) == (5, "finished\n", False)
    assert "diagdist could not go on: TypeError" in run.err


@pytest.mark.torch
def test_fix_applies_the_hook_to_the_launcher_and_its_workers(tmp_path):
    python = sabotaged_python(tmp_path, NO_LIBUV)
    assert watched(tmp_path, "healthy", python=python)[1][0]["cause"] == "libuv-not-built"
    assert watched(tmp_path, "healthy", "--fix=libuv-not-built", python=python)[0].code == 0


def test_bad_usage():
    assert diagdist("run").refused("command")
    assert diagdist("run", "--", "no-such-program").refused("cannot be run")
    assert diagdist("run", "--fix=worker-killed", "--", "true").refused("libuv-not-built")
    assert diagdist("explain", "--pid", 2**31 - 1).refused("no such process")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="py-spy needs root")
@pytest.mark.torch
def test_explain_pid_groups_the_stacks_and_ends_nothing():
    tracked = Tracked()
    with subprocess.Popen(
        [sys.executable, *TORCHRUN, JOB, "sleep"], env=tracked.variables, stdout=subprocess.PIPE
    ) as job:
        try:
            job.stdout.readline()
            result = wait_until(
                lambda: (
                    (r := diagdist("explain", "--pid", job.pid, "--format=json").report["results"][0])[
                        "cause"
                    ]
                    and r
                )
            )
            assert job.poll() is None
        finally:
            job.terminate()
    assert (result["cause"], result["rank"]) == ("rank-stalled", 1)
    assert "rank 0 waits in barrier()" in result["summary"]
    tracked.assert_clean(files=False)
