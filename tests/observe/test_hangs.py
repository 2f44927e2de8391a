"""When a job counts as hung, which is what lets --kill-on-hang end it."""

from dataclasses import replace

import pytest
from recorded_job import BUSY, IN_BARRIER, IN_CHECKPOINT, IN_SYNCHRONIZE, PARENT, Rank, RecordedJob

from diagdist.agent.record import Identity
from diagdist.model.report import Frame, Obstacle
from diagdist.observe.usage import Usage
from diagdist.watch.transitions import State

SLEEPS = Rank()
WAITS = Rank(IN_BARRIER, issued=6, is_pending=True)
GPU_SLEEPS = Rank(uses_gpu=True)
GPU_SPINS = Rank(IN_SYNCHRONIZE, BUSY, uses_gpu=True)
GPU_WAITS = replace(GPU_SPINS, issued=6, is_pending=True)
REPLAYS = replace(GPU_SPINS, runs_python=True)
STOPPED = Rank(IN_BARRIER, is_silent=True, obstacle=Obstacle(kind="stopped"))
READS = Usage(uses_files=True, has_main_run=True)
JOBS = {
    "a stall": ("hung", WAITS, SLEEPS),
    "a stall on GPUs": ("hung", GPU_WAITS, GPU_SLEEPS),
    "with no recorder, one rank is ahead": (
        "hung",
        replace(GPU_SPINS, issued=6, is_recorded=False),
        GPU_SLEEPS,
    ),
    "native code keeps the GIL": ("hung", WAITS, replace(SLEEPS, is_silent=True)),
    "one computes": ("notice", WAITS, replace(SLEEPS, usage=BUSY, runs_python=True)),
    "one loads a checkpoint": ("notice", GPU_WAITS, Rank(IN_CHECKPOINT, READS, uses_gpu=True)),
    "one plans a checkpoint": (
        "notice",
        GPU_WAITS,
        Rank(IN_CHECKPOINT, BUSY, uses_gpu=True, runs_python=True),
    ),
    "a thread saves one": ("notice", replace(WAITS, usage=Usage(uses_files=True)), SLEEPS),
    "one's GPU may be at work": ("notice", GPU_WAITS, GPU_SPINS),
    "a wait inside a graph": ("notice", GPU_SPINS, GPU_SLEEPS),
    "a long queue on each GPU": ("notice", GPU_SPINS, GPU_SPINS),
    "the same, with no recorder": ("notice", *[replace(GPU_SPINS, is_recorded=False)] * 2),
    "the same, with no spinning": ("notice", *[replace(GPU_SPINS, usage=Usage())] * 2),
    "one computes with a call pending": ("notice", replace(GPU_WAITS, runs_python=True), GPU_SLEEPS),
    "one cannot be counted": ("notice", WAITS, Rank(usage=Usage(has_main_run=True), is_silent=True)),
    "none can be counted": ("well", *[Rank(IN_BARRIER, Usage(has_main_run=True), is_silent=True)] * 2),
    "graphs are replayed": ("well", REPLAYS, REPLAYS),
    "the same, with none recorded": ("well", *[replace(REPLAYS, is_recorded=False)] * 2),
    "all sleep": ("hung", SLEEPS, SLEEPS),
    "all poll": ("hung", *[Rank(usage=Usage(has_main_run=True), runs_python=True)] * 2),
    "one sleeps and one computes": ("well", SLEEPS, replace(SLEEPS, usage=BUSY, runs_python=True)),
    "all may wait for their GPUs": ("notice", *[replace(GPU_SLEEPS, obstacle=Obstacle(kind="device"))] * 2),
    "a server": ("notice", WAITS, Rank(obstacle=Obstacle(kind="requests"))),
    "one is stopped": ("hung", WAITS, STOPPED),
    "all are paused": ("notice", STOPPED, STOPPED),
    "one is under gdb": ("notice", WAITS, Rank(obstacle=Obstacle(kind="debugger"))),
    "many short waits": ("well", *[replace(WAITS, calls_a_second=1)] * 2),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_is_hung_only_on_fresh_evidence_that_nothing_moves(name, tmp_path, monkeypatch):
    expected, *ranks = JOBS[name]
    job = RecordedJob(tmp_path, monkeypatch, [replace(rank) for rank in ranks])
    job.go_on(50)
    assert job.watcher.state is {"hung": State.HUNG, "notice": State.NOTICED, "well": State.WELL}[expected]


def test_a_loop_that_polls_a_future_is_no_wait_for_other_ranks(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text("while not upload.done():\n    time.sleep(1)\n")
    polls = Rank((Frame(str(tmp_path / "job.py"), 2, "main"),), Usage(has_main_run=True), runs_python=True)
    job = RecordedJob(tmp_path, monkeypatch, [polls, replace(polls)], kill_on_hang=True)
    assert job.go_on(100) == 124
    assert job.end(124).cause == "job-idle"


def test_a_scripts_second_torchrun_is_watched_after_the_first_has_restarted(tmp_path, monkeypatch):
    job = RecordedJob(tmp_path, monkeypatch, [replace(WAITS), replace(SLEEPS)], kill_on_hang=True)
    for pid, began, attempt, rank in ((50, 1, 0, 0), (51, 2, 1, 0), (101, 3, 0, 0), (102, 4, 0, 1)):
        job.save(pid, Identity(began=began, parent=PARENT, rank=rank, world_size=2, attempt=attempt))
    job.raises(50, "ValueError: the first job's")
    assert job.go_on(50) == 124
    job.watcher.conclude(124)
    assert [result.cause for result in job.reports[0].results] == ["rank-stalled"]


def test_pauses_that_recur_are_no_longer_looked_at(tmp_path, monkeypatch):
    job, looks = RecordedJob(tmp_path, monkeypatch, 2), []
    for _ in range(6):
        job.go_on(8)
        looks.append(job.looks)
        for rank in job.ranks:
            rank.issued += 1
    assert 0 < looks[2] == looks[-1]
    job.go_on(14)
    assert job.looks > looks[-1]


def test_a_standstill_is_never_longer_than_the_job_has_run(tmp_path, monkeypatch):
    job = RecordedJob(tmp_path, monkeypatch, 0)
    job.save(PARENT, Identity(is_launcher=True))
    for seconds in range(1, 10):
        job.go_on(1)
        assert job.local.hangs.quiet_seconds <= seconds
    assert job.local.hangs.quiet_seconds > 0


@pytest.mark.parametrize(("usage", "is_quiet"), [(BUSY, False), (Usage(is_computing=True), True)])
def test_a_launcher_works_only_while_its_main_thread_does(usage, is_quiet, tmp_path, monkeypatch):
    monkeypatch.setattr(RecordedJob, "_measure", lambda *_, **__: {PARENT: usage})
    job = RecordedJob(tmp_path, monkeypatch, 0)
    job.save(PARENT, Identity(is_launcher=True))
    job.go_on(10)
    assert (job.local.hangs.quiet_seconds > 0) == is_quiet
