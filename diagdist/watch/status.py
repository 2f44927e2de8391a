"""`diagdist status`: find this user's jobs, and ask each one's watcher for an overview.

The request and the answer are files in the job's folder, which only its user can enter.
"""

import contextlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from diagdist.agent import startup
from diagdist.agent.record import Request
from diagdist.errors import UsageError
from diagdist.model import overview
from diagdist.model.overview import Overview
from diagdist.report import json_format

_ANSWER_SECONDS = 30


@dataclass(frozen=True, order=True)
class Job:
    pid: int  # of `diagdist run`
    folder: Path


def find_jobs(pid: int | None) -> list[Job]:
    """By the variable that each job's processes have inherited. `pid` may also be one of theirs."""
    jobs, user = set(), _user_of(psutil.Process())
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            if _user_of(process) != user:
                continue
            watcher, _, folder = process.environ().get(startup.VARIABLE, "").split(" ", 2)
            is_watched = Path(folder, overview.FILE).exists() and psutil.pid_exists(int(watcher))
            if is_watched and pid in (None, int(watcher), process.pid):
                jobs.add(Job(int(watcher), Path(folder)))
    if not jobs:
        where = "on this machine" if pid is None else f"with the process id {pid}"
        raise UsageError(
            f"you have no job under `diagdist run` {where}; for any other, try `diagdist explain --pid`"
        )
    return sorted(jobs)


def _user_of(process: psutil.Process) -> object:
    return process.uids().real if hasattr(process, "uids") else process.username()


def ask(jobs: Sequence[Job]) -> dict[Job, int]:
    """The number of each request."""
    asked = {}
    for job in jobs:
        with contextlib.suppress(OSError):
            asked[job] = Request.OVERVIEW.ask(str(job.folder))
    return asked


def answers(asked: dict[Job, int], is_needed: bool = True) -> list[Overview]:
    found, deadline = dict[Job, Overview](), time.monotonic() + _ANSWER_SECONDS
    while waiting := [job for job in asked if job not in found and job.folder.exists()]:
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
        for job in waiting:
            with contextlib.suppress(OSError, ValueError):
                answer = json_format.build(
                    Overview, json.loads((job.folder / overview.FILE).read_bytes()), "it"
                )
                if answer.request >= asked[job]:
                    found[job] = answer
    if is_needed and not found:
        raise UsageError(
            "the job has not answered; it has just ended, is paused, or its temporary folder is full"
        )
    return [found[job] for job in sorted(found)]
