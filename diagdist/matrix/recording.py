"""Follow the pytest sessions that a cell's `test` command starts, through the agent."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diagdist.agent.record import TICK_SECONDS, Identity, Request
from diagdist.agent.startup import VARIABLE, Part
from diagdist.model.stacks import Stack
from diagdist.processes import clock, live_stacks, records
from diagdist.processes.records import Records, current_histories
from diagdist.processes.supervisor import Job
from diagdist.recorder import live
from diagdist.recorder.live import Saved

_PARTS = (Part.TESTS, Part.CALLS, Part.STACKS, Part.SIGNAL)
# Starts the agent in the cell's own Python even if the command sets PYTHONPATH.
_SITE_HOOK = (
    f"import os, sys; site = {str(records.SITE)!a}; "
    f"{VARIABLE!r} in os.environ and site not in sys.path and sys.path.insert(0, site)\n"
)
SECONDS_BEFORE_LIMIT = 4  # at which the stacks are taken, before pytest-timeout ends a test


@dataclass(frozen=True)
class ProcessStack:
    pid: int
    stack: Stack
    rank: int | None = None
    is_pytest: bool = False
    is_computing: bool = False
    test: str = ""  # PYTEST_CURRENT_TEST, which a process inherits from the test that starts it
    history: Saved | None = None


def _take_stacks(job: Job, folder: Path) -> list[ProcessStack]:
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


def _without_tests(found: Sequence[ProcessStack], names: Sequence[str]) -> list[ProcessStack]:
    """Leave out the processes of these tests, which xdist runs at the same time."""
    return [each for each in found if each.test.rpartition(" (")[0] not in names]


@dataclass
class Started:
    """A test that has begun."""

    name: str
    file: str
    line: int
    since: float  # by time.monotonic()
    stacks: Sequence[ProcessStack] | None = None  # taken when its time was nearly up
    stacks_after: float = 0.0


@dataclass(frozen=True)
class Failure:
    """A test, or a file that could not be collected, as pytest reported it."""

    name: str
    file: str
    when: str  # collect, setup, call or teardown
    message: str
    text: str
    output: str
    is_excused: bool  # the plugin turned it into an xfail
    started: Started | None


@dataclass
class Session:
    """One pytest process."""

    collected: int = 0
    begun: set[str] = field(default_factory=set)
    running: dict[str, Started] = field(default_factory=dict)
    bytes_read: int = 0


class Recording:
    def __init__(self, folder: Path, expected_patterns: Sequence[str]) -> None:
        """`folder` is empty. The patterns are regular expressions for the tests that may fail."""
        self._folder = folder
        self._sessions: dict[Path, Session] = {}
        self._limits: dict[str, float] = {}
        self.failures: dict[str, Failure] = {}
        self.passed: set[str] = set()
        self.last_stacks: list[ProcessStack] = []
        (folder / "expected.json").write_text(json.dumps(list(expected_patterns)))

    def variables(self, others: Mapping[str, str]) -> dict[str, str]:
        """The variables under which a command is recorded."""
        variables = records.with_agent(others, self._folder, _PARTS)
        variables.pop("DIAGDIST_OUTERMOST_PYTEST", None)
        return variables

    @property
    def running(self) -> list[Started]:
        """The tests that have begun and not ended. With pytest on every rank, each is listed once."""
        by_name = {name: test for each in self._sessions.values() for name, test in each.running.items()}
        return list(by_name.values())

    @property
    def never_begun(self) -> int:
        return max((each.collected - len(each.begun) for each in self._sessions.values()), default=0)

    def observe(self, job: Job, is_out_of_time: bool) -> None:
        """Take in new events, and take the stacks of any test that is about to be stopped."""
        self._read_events()
        running, now = self.running, time.monotonic()
        due = [test for test in running if is_out_of_time or self._is_near_its_limit(test, now)]
        if due or is_out_of_time:
            self.last_stacks = _take_stacks(job, self._folder)
        for test in due:
            others = [other.name for other in running if other is not test]
            test.stacks = _without_tests(self.last_stacks, others)
            test.stacks_after = now - test.since

    def _is_near_its_limit(self, test: Started, now: float) -> bool:
        limit = self._limits.get(test.name)
        if not limit or test.stacks is not None:
            return False
        return now - test.since >= max(limit - SECONDS_BEFORE_LIMIT, limit / 2)

    def _read_events(self) -> None:
        for name in os.listdir(self._folder):
            if not name.endswith(".tests"):
                continue
            path = self._folder / name
            session = self._sessions.setdefault(path, Session())
            with path.open("rb") as file:
                file.seek(session.bytes_read)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            session.bytes_read += len(whole_lines + newline)
            for line in whole_lines.splitlines():
                try:
                    self._apply(json.loads(line), session)
                except ValueError:
                    continue  # a full disk can leave half a line

    def _apply(self, event: dict[str, Any], session: Session) -> None:
        kind, name = event["kind"], event.get("test", "")
        if kind == "collected":
            session.collected = max(session.collected, event["count"])
        elif kind == "limit":
            self._limits[name] = event["seconds"]
        elif kind == "began":
            session.begun.add(name)
            session.running[name] = Started(name, event["file"], event["line"], time.monotonic())
        elif kind == "ended":
            session.running.pop(name, None)
        elif kind == "passed":
            self.passed.add(name)
        elif kind == "failed" and name not in self.failures:
            facts = {key: event[key] for key in ("file", "when", "message", "text", "output", "is_excused")}
            self.failures[name] = Failure(name=name, started=session.running.get(name), **facts)


def install_site_hook(site_packages: Path) -> None:
    (site_packages / "diagdist-cell.pth").write_text(_SITE_HOOK, encoding="ascii")
