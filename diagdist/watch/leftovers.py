"""End what diagdist may end: a hung or audited job that it was asked to, and ranks that were left behind and do nothing."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from diagdist.processes import trees

if TYPE_CHECKING:  # take_over() must kill before it spends time on these
    from diagdist.observe.hangs import Hangs
    from diagdist.observe.workers import Worker, Workers

IDLE_SECONDS = 15  # after which a rank that was left behind has stopped working
PATIENCE_SECONDS = 120  # after which one that still works is left to it
PATIENCE_AFTER_SUCCESS = 30  # when it was probably left running on purpose
_NAMED = 8

Say = Callable[[str], None]


def end_job(command: int, workers: "Workers", say: Say, is_hung: bool = True) -> None:
    """The command and its descendants, and the job's own Python processes that have lost their parents."""
    own = [worker for worker in workers.alive if worker.is_own]
    roots = [worker.process for worker in own if worker.process]
    with contextlib.suppress(psutil.Error):
        roots += [psutil.Process(command)] if command else []
    _end(roots)
    if not is_hung:
        say("ended the job between two steps")
        return
    ranks = [worker for worker in own if worker.rank is not None]
    say("ended the hung job's command and its children" + (f", among them {_names(ranks)}" if ranks else ""))


def end_left_ranks(
    workers: "Workers", hangs: "Hangs", limit: float, say: Say, has_failed: bool = True
) -> None:
    """Once the command has exited. Other work that it leaves running, such as an upload, is its own business."""
    idle_seconds, exited_at = min(IDLE_SECONDS, max(limit, 4)), time.monotonic()
    deadline = exited_at + (PATIENCE_SECONDS if has_failed else PATIENCE_AFTER_SUCCESS)
    while left := _left_ranks(workers):
        now = time.monotonic()
        # A rank that waits may be waiting for another node, on which a checkpoint is being saved.
        may_wait_for_work = workers.is_one_of_several and hangs.waits
        idle = min(now - exited_at, *(hangs.untouched_seconds(worker.pid) for worker in left))
        if idle >= idle_seconds and not may_wait_for_work:
            _end([worker.process for worker in left if worker.process])
            say(f"the command has exited and left ranks that did nothing, which were ended: {_names(left)}")
            return
        if now > deadline:
            say(f"the command has exited and left ranks that may still work, which go on: {_names(left)}")
            return
        time.sleep(0.2)
        workers.refresh()
        hangs.observe(time.monotonic())


def take_over(command: int, folder: str, limit: float) -> None:
    """What the witness does if diagdist is killed: pass that on to the command, and clean up."""
    own = []
    with contextlib.suppress(psutil.Error):
        if command:
            process = psutil.Process(command)
            own = [command, *(each.pid for each in trees.descendants([process]))]
            process.kill()

    from diagdist.observe.hangs import Hangs
    from diagdist.observe.workers import Workers
    from diagdist.processes.records import Records

    def say(text: str) -> None:
        print(f"diagdist: {text}", file=sys.stderr)

    with contextlib.suppress(OSError):
        workers = Workers(Records(Path(folder)), own)
        workers.refresh()
        members = trees.marked_with(folder, trees.ProcessFinder(looks_at_all=True))
        end_left_ranks(workers, Hangs(workers, members, limit), limit, say)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _left_ranks(workers: "Workers") -> list["Worker"]:
    """Those whose launcher has gone. One that is still there will see to its own."""
    left = []
    for worker in workers.alive:
        parent = workers.parent_of(worker)
        # Any other process may only have inherited a rank's variables.
        is_rank = worker.identity.rank is not None or (
            worker.rank is not None and parent and parent.is_launcher
        )
        ancestors = (workers.get(pid) for pid in trees.lineage(worker.pid))
        has_launcher = any(each and each.rank is None for each in ancestors)
        if worker.is_own and is_rank and not has_launcher:
            left.append(worker)
    return left


def _end(roots: Sequence[psutil.Process]) -> None:
    doomed = set(roots)

    def members() -> list[psutil.Process]:
        alive = [process for process in doomed if trees.is_alive(process)]
        doomed.update(trees.descendants(alive))
        return [process for process in doomed if trees.is_alive(process)]

    trees.end(members)


def _names(workers: Sequence["Worker"]) -> str:
    names = [f"{worker.name} (process {worker.pid})" for worker in workers]
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")
