"""When a job counts as hung, which is what lets --kill-on-hang end it."""

from dataclasses import replace

import pytest
from recorded_job import BUSY, IN_BARRIER, IN_CHECKPOINT, IN_SYNCHRONIZE, Rank, RecordedJob

from diagdist.observe.usage import Usage
from diagdist.watch.transitions import State

SLEEPS = Rank()
WAITS = Rank(IN_BARRIER, issued=6, is_pending=True)
GPU_SLEEPS = Rank(uses_gpu=True)
GPU_SPINS = Rank(IN_SYNCHRONIZE, BUSY, uses_gpu=True)
GPU_WAITS = replace(GPU_SPINS, issued=6, is_pending=True)
REPLAYS = replace(GPU_SPINS, runs_python=True)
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
    "many short waits": ("well", *[replace(WAITS, calls_a_second=1)] * 2),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_is_hung_only_on_fresh_evidence_that_nothing_moves(name, tmp_path, monkeypatch):
    expected, *ranks = JOBS[name]
    job = RecordedJob(tmp_path, monkeypatch, [replace(rank) for rank in ranks])
    job.go_on(50)
    assert job.watcher.state is {"hung": State.HUNG, "notice": State.NOTICED, "well": State.WELL}[expected]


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
