"""torch's real NCCL code, on this machine's GPUs if it has one for each rank, and otherwise under the stand-in."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import gpus
import pytest
from environments import cuda_python
from harness import DIAGDIST, Tracked, diagdist, wait_until

JOB = Path(__file__).with_name("nccl_job.py")
NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": 0}
pytestmark = pytest.mark.parametrize("torch", ["2.14.1", "newest"])


def job(torch, ranks, fault, folder):
    """The command, with the stand-in in front of it, so that diagdist itself runs without."""
    variables = gpus.variables_for(torch, ranks, folder) | {
        "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/dumps/rank_",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "5000",
    }
    (folder / "dumps").mkdir()
    launcher = ("-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}")
    return [
        "env",
        *(f"{name}={value}" for name, value in variables.items()),
        cuda_python(torch),
        *launcher,
        JOB,
        fault,
    ]


def first_result(folder):
    return json.loads((folder / "out/report.json").read_text())["results"][0]


def run_of(torch, ranks, fault, folder, variables=None, flags=("--hang-after=5", "--kill-on-hang")):
    command = job(torch, ranks, fault, folder)
    run = diagdist(
        "run", *flags, "--out", folder / "out", "--", *command, variables=variables, leaves_files=True
    )
    print(run.err)
    return run


def watched(torch, ranks, fault, folder, variables=None):
    return run_of(torch, ranks, fault, folder, variables).code, first_result(folder)


@pytest.mark.parametrize(
    ("fault", "ranks", "cause", "words"),
    [
        (
            "item",
            2,
            "rank-stalled",
            "rank 0 waits in all_reduce(); rank 1 is in `time.sleep(9999)`, in fetch()",
        ),
        ("format", 2, "rank-stalled", "fetch()"),
        ("kernels", 2, "rank-stalled", "fetch()"),
        ("unnamed", 2, "rank-stalled", "fetch()"),
        ("after-capture", 2, "rank-stalled", "rank 0 waits in all_reduce()"),
        ("after-uneven-gather", 2, "rank-stalled", "rank 0 waits in all_reduce()"),
        ("chain", 4, "rank-stalled", "fetch()"),
        ("uneven", 2, "uneven-inputs", "rank 1 ran 4 backward passes"),
        ("extra", 2, "rank-conditional-collective", "only rank 1 called all_reduce() in report()"),
        ("shape", 3, "collective-shape-mismatch", "float32 [8]"),
        ("swapped", 3, "process-group-mismatch", "swapped_groups()"),
    ],
)
def test_a_hang_names_the_last_rank(torch, fault, ranks, cause, words, tmp_path):
    code, result = watched(torch, ranks, fault, tmp_path)
    assert (code, result["cause"], result["culprits"]) == (124, cause, [ranks - 1])
    assert words in result["summary"]


@pytest.mark.skipif(gpus.real_gpus() >= 2, reason="only the stand-in can break on request")
@pytest.mark.parametrize(("fault", "culprits"), [("link", []), ("device", [1])])
def test_broken_hardware(torch, fault, culprits, tmp_path):
    _, result = watched(torch, 2, fault, tmp_path)
    assert (result["cause"], result["culprits"]) == (f"{fault}-stalled", culprits)


@pytest.mark.parametrize("fault", ["pipeline", "overlap", "checkpoint", "long-queue"])
def test_a_healthy_job_is_left_alone(torch, fault, tmp_path):
    code, result = watched(torch, 2, fault, tmp_path)
    assert (code, result["status"]) == (0, "pass")


def test_a_capture_is_not_broken(torch, tmp_path):
    assert run_of(torch, 2, "capture", tmp_path, flags=()).code == 0


@pytest.mark.parametrize("variables", [{}, NO_RECORDER], ids=["recorder", "none"])
def test_a_loop_of_replays_is_seen_to_move(torch, variables, tmp_path):
    run = run_of(torch, 2, "replays", tmp_path, variables)
    assert (run.code, "diagdist" in run.err) == (0, False)


def test_a_wait_inside_a_graph_gets_a_notice_and_is_left_alone(torch, tmp_path):
    run = run_of(torch, 2, "replays-pause", tmp_path)
    notice = " ".join(run.err.partition("left running")[2].split())
    assert (run.code, "[rank-stalled] Who rank 1" in notice) == (0, True)


@pytest.mark.parametrize(
    "variables", [NO_RECORDER, {"TORCH_NCCL_BLOCKING_WAIT": 1}], ids=["none", "blocking"]
)
def test_a_stall_that_the_recorder_does_not_count(torch, variables, tmp_path):
    code, result = watched(torch, 2, "item", tmp_path, variables)
    assert (code, result["cause"], result["culprits"]) == (124, "rank-stalled", [1])


@pytest.mark.parametrize("fault", ["watchdog", "watchdog-polling"])
def test_the_rank_that_the_watchdog_aborts_stays_a_victim_and_the_dumps_say_so_too(torch, fault, tmp_path):
    """On a terminal, where diagdist cannot read what the watchdog prints."""
    tracked, (screen, terminal) = Tracked(), pty.openpty()
    command = [*DIAGDIST, "run", "--out", tmp_path / "out", "--", *job(torch, 2, fault, tmp_path)]
    with (
        subprocess.Popen(command, env=tracked.variables, stderr=terminal),
        open(screen, "rb", buffering=0) as output,
    ):
        os.close(terminal)
        with pytest.raises(OSError, match="Input/output"):  # how a terminal says that it has been closed
            while True:
                print(output.read(2**16).decode(errors="replace"), end="")
    tracked.assert_clean(files=False)
    assert (first_result(tmp_path)["cause"], first_result(tmp_path)["culprits"]) == ("rank-stalled", [1])
    results = diagdist("explain", "--format=json", tmp_path / "dumps").results
    if torch == "newest":  # only the rank that timed out writes a dump
        assert (results["log.hang"]["culprits"], "rank 1" in results["dumps.missing"]["summary"]) == (
            [],
            True,
        )
    else:
        assert (results["log.hang"]["cause"], results["log.hang"]["culprits"]) == ("rank-stalled", [1])


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="py-spy needs root")
def test_explain_pid_takes_a_spinning_rank_for_a_waiting_one(torch, tmp_path):
    tracked = Tracked({"PYTHONUNBUFFERED": 1})
    with subprocess.Popen(
        job(torch, 2, "format", tmp_path), env=tracked.variables, stdout=subprocess.PIPE
    ) as process:
        try:
            for _ in range(6):
                process.stdout.readline()
            explained = wait_until(
                lambda: diagdist("explain", "--pid", process.pid, "--format=json").roots, 60
            )
        finally:
            process.terminate()
    assert explained == [("fail", "rank-stalled")]
    tracked.assert_clean(files=False)
