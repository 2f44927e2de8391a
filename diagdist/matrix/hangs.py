"""Look inside the processes of a cell's tests: for their stacks, and for a deadlock while a test still runs."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from diagdist.agent.record import TICK_SECONDS, Identity, Request
from diagdist.blame import verdicts
from diagdist.blame.evidence import Evidence
from diagdist.model.stacks import Stack
from diagdist.observe import views
from diagdist.observe.hangs import Hangs
from diagdist.observe.workers import Workers
from diagdist.processes import clock, live_stacks, trees
from diagdist.processes.records import Records, current_histories
from diagdist.processes.supervisor import Job
from diagdist.recorder import live
from diagdist.recorder.live import Saved

# For how long nothing must have moved. A rank that only sleeps may yet come, so that takes much longer.
DEADLOCK_SECONDS, STALL_SECONDS = 40, 300
_JUDGE_EVERY_SECONDS = 10


@dataclass(frozen=True)
class ProcessStack:
    pid: int
    stack: Stack
    rank: int | None = None
    is_pytest: bool = False
    is_computing: bool = False
    test: str = ""  # the one that it runs, or that has started it
    history: Saved | None = None


def take_stacks(job: Job, folder: Path) -> list[ProcessStack]:
    """Of each process that has imported torch or runs pytest."""
    records = Records(folder)
    recorded = records.list()
    processes = [process for process in job.members() if process.pid in recorded]
    pids = [process.pid for process in processes]
    records.ask(Request.STACKS)  # an agent that answers also says which test it is in now
    histories = current_histories(records, [pid for pid in pids if records.counters(pid)])
    computing = clock.busy(processes, 2 * TICK_SECONDS)
    threads = live_stacks.take(records, pids, may_signal=True)
    identities = {pid: identity for pid in sorted(pids) if (identity := records.identity(pid))}
    return [
        ProcessStack(
            pid=pid,
            stack=threads[pid][0] if pid in threads else (),
            rank=_rank(identity, identities.get(identity.parent)),
            is_pytest=identity.is_pytest,
            is_computing=pid in computing,
            test=identity.test,
            history=live.read(histories[pid]) if pid in histories else None,
        )
        for pid, identity in identities.items()
    ]


def _rank(identity: Identity, parent: Identity | None) -> int | None:
    """A rank's child inherits its variables, and is no rank."""
    if identity.rank is not None:
        return identity.rank
    if parent and parent.claimed_rank == identity.claimed_rank and not parent.is_launcher:
        return None
    return identity.claimed_rank


def without_tests(found: Sequence[ProcessStack], names: Sequence[str]) -> list[ProcessStack]:
    """Leave out the processes of these tests, which xdist runs at the same time."""
    return [each for each in found if each.test not in names]


class TestWatch:
    """Follows the processes that one test has started, as `run` follows a job."""

    def __init__(self, job: Job, folder: Path, test: str, is_alone: Callable[[], bool]) -> None:
        """`test` is empty for a command that is no test runner. `is_alone` says that no other test is running."""
        self._job, self._is_alone = job, is_alone
        self._workers = Workers(Records(folder), own=(), only=lambda identity: identity.test == test)
        self._hangs = Hangs(self._workers, self._members, DEADLOCK_SECONDS)
        self._next_verdict = 0.0

    def is_hung(self, now: float) -> bool:
        workers, hangs = self._workers, self._hangs
        workers.refresh()
        hangs.observe(now)
        still_for = min(hangs.longest_wait, hangs.quiet_seconds)
        if still_for < DEADLOCK_SECONDS or now < self._next_verdict:
            return False
        self._next_verdict = now + _JUDGE_EVERY_SECONDS
        current_histories(
            workers.records, [worker.pid for worker in workers.ranks if worker.pid in hangs.waits]
        )
        workers.refresh()
        seen = views.take_snapshot(workers, hangs, now)
        evidence = Evidence(
            nodes=(views.of_snapshot(workers, seen),), histories=live.combine(seen.histories.values())
        )
        return still_for >= STALL_SECONDS or verdicts.is_deadlock(evidence)

    def end(self) -> None:
        """Not the test runner, unless it is a rank itself, so that it goes on with the next test."""
        doomed = []
        for worker in self._workers.alive:
            if worker.process and (worker.rank is not None or worker.is_launcher):
                doomed += [worker.process, *trees.descendants([worker.process])]
        trees.end(lambda: [process for process in doomed if trees.is_alive(process)])

    def _members(self) -> list[psutil.Process]:
        if self._is_alone():
            return self._job.members()
        own = [worker.process for worker in self._workers.alive if worker.process]
        for process in list(own):
            with contextlib.suppress(psutil.Error):
                own.append(psutil.Process(process.ppid()))
        return [*own, *trees.descendants(own)]
