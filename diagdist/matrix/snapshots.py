"""Take the stack of every Python process of a cell's tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.agent.record import TICK_SECONDS, Identity, Request
from diagdist.processes import clock, live_stacks
from diagdist.processes.records import Records, current_histories
from diagdist.processes.supervisor import Job
from diagdist.recorder import live
from diagdist.recorder.live import Saved
from diagdist.report.stacks import Stack


@dataclass(frozen=True)
class ProcessStack:
    pid: int
    stack: Stack
    rank: int | None = None
    is_pytest: bool = False
    is_computing: bool = False
    test: str = ""  # PYTEST_CURRENT_TEST, which a process inherits from the test that starts it
    history: Saved | None = None


def take(job: Job, folder: Path) -> list[ProcessStack]:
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
    return [each for each in found if each.test.rpartition(" (")[0] not in names]
