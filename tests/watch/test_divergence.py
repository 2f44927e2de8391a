"""`diagdist run` on real jobs whose ranks diverge. lab/test_more_divergence.py has more, and lab/test_gpus.py NCCL's."""

import json
import socket
import subprocess
import sys
import threading
import time

import pytest
from diverging_jobs import JOB, assert_divergence, watched
from harness import DIAGDIST, TORCHRUN, Tracked, linux_only, variant, wait_until

pytestmark = [linux_only, pytest.mark.torch]


@pytest.mark.parametrize(
    ("fault", "ranks", "cause", "culprits", "words"),
    [
        ("uneven", 2, "uneven-inputs", [0], "rank 0 ran 5 backward passes"),
        (
            "dtype",
            3,
            "collective-dtype-mismatch",
            [1],
            "rank 1 passed float64 [100] and ranks 0, 2 float32 [100]",
        ),
        ("messages", 3, "p2p-deadlock", [1], "rank 1 never made that send"),
        variant("groups", 3, "process-group-mismatch", [0], "rank 0 skipped a new_group()"),
        (
            "loader",
            2,
            "dataloader-stalled",
            [0],
            "a loader worker of rank 0 is in `threading.Event().wait()`",
        ),
        ("leaves", 2, "rank-left-early", [0], "rank 0 has exited with code 0"),
        variant("thread", 2, "worker-exception", [0], "ZeroDivisionError"),
        variant("handled", 2, "rank-stalled", [0], "wait_for_storage()"),
    ],
)
def test_a_divergence(fault, ranks, cause, culprits, words, tmp_path):
    _, report = watched(tmp_path, fault, ranks)
    assert_divergence(report, cause, culprits, words)
    assert all(result["due_to"] for result in report["results"][1:])


@pytest.mark.variant
def test_a_job_that_is_stopped_during_a_notice_keeps_that_diagnosis(tmp_path):
    tracked, log = Tracked(), tmp_path / "log"
    command = [
        *DIAGDIST,
        "run",
        "--hang-after=4",
        "--kill-on-hang",
        "--out",
        tmp_path / "out",
        "--",
        sys.executable,
    ]
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*command, *TORCHRUN, "--standalone", JOB, "endless"], env=tracked.variables, stderr=output
        ) as job,
    ):
        wait_until(lambda: "[slow-rank-timeout]" in log.read_text() or job.poll() is not None)
        job.terminate()
    tracked.assert_clean(files=False)
    assert_divergence(
        json.loads((tmp_path / "out/report.json").read_text()), "slow-rank-timeout", [0], "shuffle_slowly()"
    )


def test_an_extra_call_is_found_long_after_and_shown_last(tmp_path):
    run, report = watched(tmp_path, "extra")
    assert_divergence(
        report, "rank-conditional-collective", [1], "only rank 1 called all_reduce() in report_progress()"
    )
    assert "25 calls later" in report["results"][0]["summary"]
    assert [line for line in run.err.splitlines() if "> #7 " in line and line.count("all_reduce") == 2]
    assert run.err.splitlines()[-2].startswith("Verdict: rank 1.")
    assert "diagdist run`" not in run.err
    environment = report["environment"]
    assert environment["details"]["Command"].endswith(".py ...")
    assert environment["packages"]["torch"].startswith("2.")


@pytest.mark.variant
def test_the_last_attempt_leads(tmp_path):
    fresh_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    _, report = watched(tmp_path, "restart", 2, "--max-restarts=1", variables=fresh_store)
    assert_divergence(report, "rank-stalled", [0], "wait_for_storage()")
    assert (report["results"][1]["status"], "first attempt" in report["results"][1]["summary"]) == (
        "warn",
        True,
    )


def test_a_straggler_is_a_warning(tmp_path):
    run, report = watched(tmp_path, "straggler")
    assert_divergence(report, "straggler", [0], "shuffle_slowly()")
    assert (run.code, report["results"][0]["status"]) == (0, "warn")


def test_a_rank_that_downloads_gets_a_notice_and_is_not_killed(tmp_path):
    def serve(server):
        with server, server.accept()[0] as client:
            for _ in range(32):
                client.sendall(bytes(50_000))
                time.sleep(0.5)

    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    threading.Thread(target=serve, args=(server,), daemon=True).start()
    run, report = watched(tmp_path, "download", variables={"SERVER_PORT": port})
    assert (run.code, [result["status"] for result in report["results"]]) == (0, ["pass"])
    assert "[slow-rank-timeout]" in run.err.partition("that wait has ended")[0]
