"""`run` on real jobs that wait outside an ordinary collective, `status`, and --on-verdict."""

import json
import signal
import socket
import subprocess
import sys

import pytest
from harness import CHECKOUT, DIAGDIST, TORCHRUN, Tracked, diagdist, linux_only, variant, wait_until

from diagdist.blame import results
from diagdist.model.overview import Overview, Row
from diagdist.model.report import Environment, Result
from diagdist.report import overview
from diagdist.watch import hook

JOB = CHECKOUT / "tests/data/waiting_job.py"
pytestmark = linux_only


def watched(folder, case, ranks=2, *flags):
    launcher = ("-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}", *flags)
    if case == "absent":
        with socket.create_server(("127.0.0.1", 0)) as free:
            launcher, case = (), free.getsockname()[1]
    options = ("--hang-after=5", "--kill-on-hang", "--out", folder / "out")
    run = diagdist("run", *options, "--", sys.executable, *launcher, JOB, case, leaves_files=True)
    print(run.err)
    return run, json.loads((folder / "out/report.json").read_text())["results"][0]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("case", "ranks", "cause", "culprits", "words"),
    [
        ("root", 3, "collective-root-mismatch", [2], "rank 2 called broadcast() from rank 2"),
        variant("absent", 2, "rank-never-joined", [2], "2 of 3 ranks have joined"),
        variant("linger", 2, "exit-stalled", [1], "in write_metrics()"),
        variant("lock", 2, "lock-deadlock", [1], "cache.lock, which rank 1 holds"),
        variant("polled_lock", 2, "lock-deadlock", [1], "cache.lock, which rank 1 holds"),
        variant("threads", 2, "collectives-from-threads", [], "from a thread"),
        ("clean_up", 2, "exception-hidden", [1], "IndexError: list index out of range, from clean_up()"),
        variant("key", 2, "store-key-missing", [], "`port/1`"),
        variant("build", 2, "build-lock-stale", [], "/lock, in build()"),
        variant("stop", 2, "process-stopped", [1], "in stop()"),
        variant("poll", 2, "job-idle", [], "in poll()"),
    ],
)
def test_a_wait_is_named(case, ranks, cause, culprits, words, tmp_path):
    run, result = watched(tmp_path, case, ranks)
    assert (run.code, result["cause"], result["culprits"]) == (124, cause, culprits)
    assert words in result["summary"]


@pytest.mark.torch
@pytest.mark.variant
def test_ranks_that_have_run_out_of_inputs_in_join_wait_for_no_straggler(tmp_path):
    run, result = watched(tmp_path, "join")
    assert (run.code, result["status"], "diagdist" in run.err) == (0, "pass", False)


@pytest.mark.torch
@pytest.mark.variant
def test_a_rank_that_saves_gets_advice_on_saving(tmp_path):
    _, result = watched(tmp_path, "save")
    assert (result["cause"], "async_save" in result["fixes"][0]["text"]) == ("straggler", True)


@pytest.mark.torch
@pytest.mark.variant
def test_a_job_that_succeeded_after_a_restart_says_so(tmp_path):
    run, _ = watched(tmp_path, "restart", 1, "--max-restarts=1")
    assert (run.code, run.err.splitlines()[-1]) == (0, "diagdist: the job succeeded, after 1 restart")
    assert "this ended attempt 1 of 2: AssertionError: the first attempt" in run.err


@pytest.mark.torch
def test_with_default_options_a_deadlock_is_reported_paged_and_shown_by_status(tmp_path):
    tracked, page = Tracked(), tmp_path / "page"
    command = [*DIAGDIST, "run", "--on-verdict", f"cat >>{page}; kill 0", "--", sys.executable, *TORCHRUN]
    with subprocess.Popen([*command, "--standalone", JOB, "lock"], env=tracked.variables) as job:
        try:
            verdict = json.loads(wait_until(lambda: page.exists() and page.read_text()))
            [seen] = json.loads(diagdist("status", "--pid", job.pid, "--format=json").out)
            text = diagdist("status", "--pid", job.pid).out
            assert job.poll() is None
        finally:
            job.send_signal(signal.SIGTERM)
    tracked.assert_clean(files=False)
    facts = [verdict[name] for name in ("cause", "culprits", "action", "exit_code")]
    assert facts == ["lock-deadlock", [1], "fix-code", None]
    assert [(row["rank"], row["site"]["function"], row["memory"] > 0) for row in seen["rows"]] == [
        (0, "lock", True),
        (1, "lock", True),
    ]
    assert (seen["rows"][1]["state"], "which rank 1 holds" in seen["rows"][0]["detail"]) == ("waiting", True)
    assert "[lock-deadlock]" in text
    assert len(page.read_text().splitlines()) == 2  # and once more when the job had ended


def test_status_with_no_job_says_so():
    assert diagdist("status", "--pid", 1).refused(
        "you have no job under `diagdist run` with the process id 1"
    )


def test_status_puts_like_ranks_in_one_line_and_keeps_text_harmless():
    rows = [
        Row(process=f"rank {n}", rank=n, host="a", pid=n, state="waiting", still_for=20) for n in range(999)
    ]
    rows[7] = Row(
        process="rank 7", rank=7, host="b", pid=7, state="compiling", detail="\x1b[2J", memory=2**31
    )
    lines = [
        " ".join(line.plain.split()) for line in overview.render(Overview(world_size=1000, rows=rows), 100)
    ]
    assert lines[3:] == [
        "ranks 0-6, 8-998 waiting 20 s - - - -",
        "on a",
        "rank 7 compiling - - - 2.0 GB",
        "on b",
        "Nothing is known here of rank 999.",
    ]


def test_the_verdict_is_on_the_commands_input_and_its_failure_changes_nothing(tmp_path):
    command = f"cat >{tmp_path}/page; echo paged; exit 9"
    run = diagdist("run", "--on-verdict", command, "--", "sh", "-c", "echo job; exit 3")
    verdict = json.loads((tmp_path / "page").read_text())
    assert (run.code, run.out, verdict["exit_code"], verdict["cause"]) == (3, "job\n", 3, None)
    assert "paged\ndiagdist: the command of --on-verdict failed with exit code 9" in run.err
    assert diagdist("run", "--on-verdict", "echo paged", "--", "true").err == ""


def test_a_command_that_does_not_end_is_ended(monkeypatch):
    monkeypatch.setattr(hook, "LIMIT_SECONDS", 0.2)
    said, failed = [], Result(id="job.exit", status="fail", summary="$(touch x)")
    paging = hook.Hook("sleep 9999 & sleep 9999", said.append)
    paging.start(results.build_report("run", [failed], Environment("", "", None), 1), {})
    paging.wait()
    assert said == ["the command of --on-verdict was ended after 0.2 s"]
