"""Follow the test runners that a cell's `test` command starts, through the agent."""

import bisect
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from diagdist.agent.startup import TEST_VARIABLE, VARIABLE, Part
from diagdist.agent.suite import EVENTS_FOLDER, NO_TEST, ORDERS_FILE, OUTERMOST_VARIABLE
from diagdist.matrix import hangs
from diagdist.matrix.hangs import ProcessStack, TestWatch
from diagdist.processes import records
from diagdist.processes.supervisor import Job

_PARTS = (Part.TESTS, Part.CALLS, Part.STACKS, Part.SIGNAL)
# Starts the agent in the cell's own Python even if the command sets PYTHONPATH.
_SITE_HOOK = (
    f"import os, sys; site = {str(records.SITE)!a}; "
    f"{VARIABLE!r} in os.environ and site not in sys.path and sys.path.insert(0, site)\n"
)
SECONDS_BEFORE_LIMIT = 4  # at which the stacks are taken, before pytest-timeout ends a test
_LOOK_SECONDS = 0.5
_WATCH_AFTER_SECONDS = 5  # most tests are over by then


@dataclass
class Started:
    """A test that has begun."""

    name: str
    file: str
    line: int
    since: float  # by time.monotonic()
    began_at: float = 0.0  # by the wall clock, as events have it
    ended_at: float = math.inf
    stacks: Sequence[ProcessStack] | None = None  # taken when its time was nearly up
    stacks_after: float = 0.0


@dataclass(frozen=True)
class Failure:
    """A test, or a file that could not be collected, as its runner reported it."""

    name: str
    at: float
    file: str
    when: str  # collect, setup, call or teardown
    message: str
    text: str
    output: str
    is_excused: bool  # the plugin turned it into an xfail
    started: Started | None
    has_marker: bool = False  # the plugin's `distributed`


class Interpreter(NamedTuple):
    """A Python that has run tests or imported torch."""

    executable: str
    python: str
    torch: str | None


@dataclass
class _Process:
    """One that writes events."""

    began_at: float = 0.0  # of its latest session of tests
    collected: int = 0
    begun: set[str] = field(default_factory=set)
    running: dict[str, Started] = field(default_factory=dict)
    bytes_read: int = 0


class Recording:
    def __init__(self, folder: Path, expected_patterns: Sequence[str], only: str | None = None) -> None:
        """`folder` is empty. The patterns are for the tests that may fail. pytest runs `only` that test."""
        self._folder = folder
        self._processes: dict[str, _Process] = {}
        self._limits: dict[str, float] = {}
        self._all_started: list[Started] = []
        self._groups: list[dict[str, Any]] = []
        self._watches: dict[str, TestWatch] = {}
        self._began, self._next_look = time.monotonic(), 0.0
        self.has_runner = False
        self.interpreters: set[Interpreter] = set()
        self.exit_codes: list[int] = []  # of pytest's sessions
        self.failures: dict[str, Failure] = {}  # each test's last
        self.passed: dict[str, float] = {}  # with the start of the last session in which it did
        self.xfailed: set[str] = set()
        self.skipped: dict[str, str] = {}  # with the reason
        self.deadlocked: dict[
            str, Started
        ] = {}  # those that were ended for it. The command itself has no name.
        self.last_stacks: list[ProcessStack] = []
        (folder / EVENTS_FOLDER).mkdir()
        (folder / ORDERS_FILE).write_text(json.dumps({"expected": list(expected_patterns), "only": only}))

    def variables(self, others: Mapping[str, str]) -> dict[str, str]:
        """The variables under which a command is recorded."""
        variables = records.with_agent(others, self._folder, _PARTS)
        return {
            name: value
            for name, value in variables.items()
            if name not in (OUTERMOST_VARIABLE, TEST_VARIABLE)
        }

    @property
    def running(self) -> list[Started]:
        """The tests that have begun and not ended. With pytest on every rank, each is listed once."""
        by_name = {name: test for each in self._processes.values() for name, test in each.running.items()}
        return list(by_name.values())

    @property
    def never_begun(self) -> int:
        return max((each.collected - len(each.begun) for each in self._processes.values()), default=0)

    def has_recovered(self, failure: Failure) -> bool:
        """Whether a later session has passed that test, as with `pytest || pytest --lf`."""
        return self.passed.get(failure.name, 0) > failure.at

    def group_sizes(self) -> tuple[dict[str, int], dict[str, int]]:
        """By test, the largest group that was formed, and the largest in which data was exchanged.

        What belongs to no test has the empty name.
        """
        formed: dict[str, int] = {}
        exchanged: dict[str, int] = {}
        started = sorted(self._all_started, key=lambda test: test.began_at)
        ends = {test.name: test.ended_at for test in sorted(started, key=lambda test: test.ended_at)}
        for event in self._groups:
            name = event["test"]
            if name == NO_TEST:
                continue
            since = event.get("since") or event["at"]
            if since > ends.get(name, 0) or event["at"] > ends[name] + _LOOK_SECONDS:
                name = _only_test_between(started, since, event["at"])  # the process has outlived its test
            for sizes in (formed, exchanged) if event["has_exchanged"] else (formed,):
                sizes[name] = max(sizes.get(name, 0), event["size"])
        return formed, exchanged

    def observe(self, job: Job, is_out_of_time: bool) -> None:
        """Take in new events, end a deadlock, and take the stacks of any test that is about to be stopped."""
        now = time.monotonic()
        if now < self._next_look and not is_out_of_time:
            return
        self._next_look = now + _LOOK_SECONDS
        self.read_events()
        due = [test for test in self.running if is_out_of_time or self._is_near_its_limit(test, now)]
        if due or is_out_of_time:
            self._take_stacks(job, due, now)
        else:
            self._end_deadlocks(job, now)

    def read_events(self) -> None:
        for entry in os.scandir(self._folder / EVENTS_FOLDER):
            process = self._processes.setdefault(entry.name, _Process())
            if os.stat(entry).st_size == process.bytes_read:
                continue
            with open(entry, "rb") as file:
                file.seek(process.bytes_read)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            process.bytes_read += len(whole_lines + newline)
            for line in whole_lines.splitlines():
                try:
                    self._apply(json.loads(line), process)
                except ValueError:
                    continue  # a full disk can leave half a line

    def _take_stacks(self, job: Job, tests: Sequence[Started], now: float) -> None:
        self.last_stacks = hangs.take_stacks(job, self._folder)
        for test in tests:
            others = [other.name for other in self.running if other.name != test.name]
            test.stacks = hangs.without_tests(self.last_stacks, others)
            test.stacks_after = now - test.since

    def _end_deadlocks(self, job: Job, now: float) -> None:
        running = self.running if self.has_runner else [Started("", "", 0, self._began)]
        running = [test for test in running if now - test.since >= _WATCH_AFTER_SECONDS]
        self._watches = {
            test.name: self._watches.get(test.name) or self._watch(job, test) for test in running
        }
        for test in running:
            if self._watches[test.name].is_hung(now):
                self._take_stacks(job, [test], now)
                self.deadlocked.setdefault(test.name, test)
                self._watches.pop(test.name).end()

    def _watch(self, job: Job, test: Started) -> TestWatch:
        return TestWatch(job, self._folder, test.name, is_alone=lambda: len(self.running) <= 1)

    def _is_near_its_limit(self, test: Started, now: float) -> bool:
        limit = self._limits.get(test.name)
        if not limit or test.stacks is not None:
            return False
        return now - test.since >= max(limit - SECONDS_BEFORE_LIMIT, limit / 2)

    def _apply(self, event: dict[str, Any], process: _Process) -> None:
        name, at = event.get("test", ""), event["at"]
        match event["kind"]:
            case "runner":
                self.has_runner, process.began_at = True, at
                self.interpreters.add(Interpreter(event["executable"], event["python"], None))
            case "torch":
                self.interpreters.add(Interpreter(event["executable"], event["python"], event["version"]))
            case "group":
                self._groups.append(event)
            case "collected":
                process.collected = max(process.collected, event["count"])
            case "finished":
                self.exit_codes.append(event["code"])
            case "limit":
                self._limits[name] = event["seconds"]
            case "began":
                process.begun.add(name)
                process.running[name] = Started(name, event["file"], event["line"], time.monotonic(), at)
                self._all_started.append(process.running[name])
            case "ended" if name in process.running:
                process.running.pop(name).ended_at = at
            case "passed":
                self.passed[name] = max(self.passed.get(name, 0), process.began_at)
            case "xfailed":
                self.xfailed.add(name)
            case "skipped":
                self.skipped[name] = event["reason"]
            case "failed" if name not in self.failures or self.failures[name].at < process.began_at:
                facts = {
                    key: event[key]
                    for key in ("at", "file", "when", "message", "text", "output", "is_excused")
                }
                facts["has_marker"] = event.get("has_marker", False)
                self.failures[name] = Failure(name=name, started=process.running.get(name), **facts)


def _only_test_between(started: Sequence[Started], since: float, until: float) -> str:
    """The one test that ran for all that time, while no other did. Empty if there is none."""
    end = bisect.bisect_right(started, until, key=lambda test: test.began_at)
    overlapping = [test for test in started[max(end - 256, 0) : end] if test.ended_at >= since]
    if len({test.name for test in overlapping}) == 1 and overlapping[0].began_at <= since:
        return overlapping[0].name
    return ""


def install_site_hook(site_packages: Path) -> None:
    (site_packages / "diagdist-cell.pth").write_text(_SITE_HOOK, encoding="ascii")
