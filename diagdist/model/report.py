"""The frozen report that every command produces and every format renders."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from diagdist.model.audit import RankAudit

SCHEMA = 1
UNKNOWN = "unknown"
PROJECT_TESTS = "matrix.test"  # the id of the result for a cell's `test` commands
# The results that say what an audit has covered, and what `reduce` has made.
JOB_NOTES = ("job.audit", "job.not-compared", "job.no-gpu", "job.reduced")

Status = Literal["pass", "warn", "fail", "skip", "error"]
Action = Literal["fix-code", "fix-environment", "retry", "replace-node"]
# The first five have failed. A rank that is idle is outside any collective, and not known to be working.
Kind = Literal[
    "raised", "crashed", "killed", "exited", "vanished", "waiting", "running", "idle", "finished", "unknown"
]
FAILED: tuple[Kind, ...] = ("raised", "crashed", "killed", "exited", "vanished")
WORST_FIRST: tuple[Status, ...] = ("error", "fail", "warn", "pass", "skip")


def fingerprint(test: str) -> str:
    """A short stand-in for a test's name, which can be long, private, and unfit for a file's name."""
    return hashlib.sha256(ascii(test).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Fix:
    """A next step. `verified` is true if the check passed with it, false if not, null if untried."""

    text: str
    verified: bool | None = None
    variables: dict[str, str | None] = field(default_factory=dict)  # None unsets
    flags: tuple[str, ...] = ()
    hook: str | None = None
    id: str = ""  # the same wherever this fix is offered, whatever its wording

    @property
    def key(self) -> Hashable:
        """Equal for the same fix on different checks. One from an earlier release has only its text."""
        if self.variables:
            return frozenset(self.variables.items()), self.flags, self.hook
        return self.id or self.text

    @property
    def is_setting(self) -> bool:
        """Whether a shell can apply it, with no change to the job's command."""
        return bool(self.variables or self.hook)


@dataclass(frozen=True)
class Reproducer:
    """A standalone script. `reproduced` says whether it failed in the same way; null if it was not run."""

    source: str
    reproduced: bool | None = None


@dataclass(frozen=True)
class Frame:
    """One frame of a Python stack. `code` is its line of source, if that could be read."""

    file: str
    line: int
    function: str
    code: str = ""


@dataclass(frozen=True)
class Excerpt:
    """Some lines of source code, and the number of the first."""

    first_line: int
    lines: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Collective:
    """The call in which a rank waits for others. A field is empty where the source could not tell."""

    name: str = ""  # such as all_reduce
    group: str = ""
    sequence: int | None = None
    elements: int | None = None  # of its input
    dtype: str = ""
    site: Frame | None = None  # the user's own call


@dataclass(frozen=True, kw_only=True)
class Obstacle:
    """What holds a process up, other than a collective. `name` is the lock's file, the key, the kernel's
    function, the process that is stopped, or what keeps it from exiting."""

    kind: Literal[
        "stopped", "debugger", "disk", "lock", "build-lock", "store-key", "exit", "requests", "device"
    ]
    name: str = ""
    holder: int | None = None  # the rank that holds the lock
    holder_pid: int | None = None


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Of a process that was killed, in bytes. `limit` is its cgroup's or its machine's, which it shared."""

    used: int  # when it was last seen
    limit: int
    oom_kills: int | None = None  # that the kernel counted in its cgroup while it lived


@dataclass(frozen=True, kw_only=True)
class RankState:
    """What one process was last seen doing. `frames` begin with the innermost."""

    process: str
    kind: Kind = "unknown"
    rank: int | None = None
    host: str | None = None
    at: float | None = None  # when it failed; a log gives only an order
    cause: str | None = None  # matched against this process's own words only
    is_doubtful: bool = False  # the job may have outlived this error, or it may only follow another
    may_be_caught: bool = False  # nothing proves that its process died of it
    error: str = ""
    exit_code: int | None = None
    frames: tuple[Frame, ...] = ()
    collective: Collective | None = None
    attempt: int = 0  # how often the job had been restarted
    is_oom_kill: bool = False  # the kernel or the scheduler has said so
    obstacle: Obstacle | None = None
    handling: str = ""  # the exception for which it is in an `except` or a `finally`
    memory: Memory | None = None
    stack_age: float = 0.0  # if the frames are not current: how many seconds before its end they were taken
    file: str | None = None  # the log that shows it
    line: int | None = None
    stage: str = ""  # for display only
    stack: str = ""  # for display only

    @property
    def has_failed(self) -> bool:
        return self.kind in FAILED

    def is_held_by(self, *kinds: str) -> bool:
        return self.obstacle is not None and self.obstacle.kind in kinds


@dataclass(frozen=True)
class RankRange:
    """The ranks from `first` to `last`, both included."""

    first: int
    last: int


def rank_ranges(ranks: Iterable[int]) -> tuple[RankRange, ...]:
    bounds: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if bounds and bounds[-1][1] == rank - 1:
            bounds[-1][1] = rank
        else:
            bounds.append([rank, rank])
    return tuple(RankRange(first, last) for first, last in bounds)


@dataclass(frozen=True, kw_only=True)
class RecordedCall:
    """One call in a rank's history. Calls that should go together have the same `row`."""

    row: int
    name: str
    group: str = ""  # empty for the default group
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    peer: int | None = None  # or the root
    site: Frame | None = None
    is_finished: bool = True
    at: float | None = None  # when it was issued


@dataclass(frozen=True)
class Timeline:
    """The last calls of some ranks that all did the same."""

    ranks: tuple[RankRange, ...]
    calls: tuple[RecordedCall, ...]


@dataclass(frozen=True, kw_only=True)
class Result:
    """One check's verdict. `due_to` names the check whose problem broke or blocked this one."""

    id: str
    status: Status
    summary: str
    cause: str | None = None
    rank: int | None = None
    seconds: float = 0.0
    fixes: tuple[Fix, ...] = ()
    due_to: str | None = None
    variables: dict[str, str] = field(default_factory=dict)  # the settings at fault
    limits: dict[str, int] = field(default_factory=dict)  # the resource limits at fault
    world_size: int | None = None
    host: str | None = None
    file: str | None = None  # where in a log the evidence is
    line: int | None = None
    details: dict[str, str] = field(default_factory=dict)
    evidence: tuple[RankState, ...] = ()
    log: str = ""
    reproducer: Reproducer | None = None
    hung_after: float | None = None  # the seconds without progress after which it was given up
    test: str | None = None  # pytest's node id, if this is one of a project's own tests
    culprits: tuple[int, ...] = ()  # every rank at fault; `rank` is the first
    action: Action | None = None
    is_likely: bool = False  # the evidence points to this cause and these ranks, and does not prove it
    reported_by: tuple[RankRange, ...] = ()  # the ranks that reported it while they waited for another
    silent: tuple[RankRange, ...] = ()  # the ranks that left no evidence
    timelines: tuple[Timeline, ...] = ()
    first_difference: int | None = None  # the row of the timelines in which the ranks diverge
    sentences: tuple[str, ...] = ()  # what a finding shows in the place of a long summary
    site: Frame | None = None  # the line at fault
    context: Excerpt | None = None  # the source around it. A report that is shared has none.
    at: float | None = None  # when it failed, or when the wait began
    run_by: str = ""  # the command under `test` that ran this test
    has_marker: bool = False  # the test has the plugin's, so `reduce` can take it
    may_be_unrelated: bool = False  # it came with the one in `due_to`, and nothing shows that it came of it
    topic: str = ""  # the framework or the kind of work, if the cause may have advice for that

    @property
    def name(self) -> str:
        """What to call it in front of a user."""
        return self.test or self.id

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]

    @property
    def is_about_a_job(self) -> bool:
        """Whether it comes from the user's own job or its logs, and not from a check."""
        return self.family in ("job", "log")

    @property
    def is_problem(self) -> bool:
        return self.status in ("warn", "fail", "error")


@dataclass(frozen=True, kw_only=True)
class PackedCall:
    """A call that ranks have made, once or many times."""

    name: str
    group: str = ""
    backend: str = ""
    shapes: tuple[tuple[int, ...], ...] | None = None
    dtype: str = ""
    peer: int | None = None
    root: int | None = None
    frames: tuple[int, ...] = ()  # places in the list of frames
    is_backward: bool = False


@dataclass(frozen=True, kw_only=True)
class PackedFrame:
    """A frame of a call's stack, with the loops and tests around its line."""

    frame: Frame
    loops: tuple[int, ...] | None = None  # None if its source could not be read
    condition: Literal["none", "other", "rank"] = "none"


@dataclass(frozen=True, kw_only=True)
class PackedGroup:
    """A process group. A group of evenly spaced ranks has only its first, its end and its step."""

    name: str
    description: str = ""
    ranks: tuple[int, ...] | None = None
    is_range: bool = False


@dataclass(frozen=True, kw_only=True)
class PackedHistory:
    """One rank's last calls. Each takes four numbers: its place in the list of calls, its sequence number,
    1 if it has ended, and its time in milliseconds."""

    rank: int
    entries: tuple[int, ...] = ()
    messages: tuple[int, ...] = ()  # the last send and receive with each peer, likewise
    groups: tuple[int, ...] = ()  # places in the list of groups
    is_whole: bool = False
    is_in_message: bool = False


@dataclass(frozen=True, kw_only=True)
class PackedHistories:
    """The histories of one node's ranks, in which what they share stands once."""

    ranks: tuple[PackedHistory, ...] = ()
    calls: tuple[PackedCall, ...] = ()
    frames: tuple[PackedFrame, ...] = ()
    groups: tuple[PackedGroup, ...] = ()


@dataclass(frozen=True, kw_only=True)
class NodeView:
    """What `diagdist run` saw of a job on one node."""

    host: str
    ranks: tuple[int, ...] = ()
    world_size: int = 0
    attempt: int = 0
    states: tuple[RankState, ...] = ()  # now, or during the last wait before a failure
    failures: tuple[RankState, ...] = ()
    held: tuple[RankState, ...] = ()  # recent exceptions that a pool or a thread keeps
    is_held_by_pool: bool = False
    loaders: tuple[RankState, ...] = ()  # the workers of data loaders, each with its rank's number
    waited: float = 0.0  # seconds, of the longest wait
    waits_since: float | None = None  # when that began
    quiet: float = 0.0  # seconds since anything worked
    conditions: tuple[str, ...] = ()  # the catalogue's `when` patterns that the output met
    histories: PackedHistories = PackedHistories()
    has_watchdog: bool = False  # its ranks use a backend that aborts them at a timeout, as NCCL does
    has_all_callers: bool = False  # rank 0 waits here for ranks to join, and only this node's have called it
    has_shared_verdict: bool = False  # the report's results come from all nodes
    audits: tuple[RankAudit, ...] = ()  # only between nodes; a report holds none
    is_on_cpu: bool = False  # by `audit --on-cpu`


@dataclass(frozen=True)
class Cause:
    """A catalogue entry as it read when the report was made."""

    id: str
    title: str
    explanation: str = ""
    link: str | None = None


@dataclass(frozen=True)
class Environment:
    """The diagnosed interpreter and its machine. `torch` is null if it could not be imported."""

    os: str
    python: str
    torch: str | None
    details: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Tested:
    """What a cell's own tests were seen to do."""

    torch: str = ""  # the version that they imported, if any
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    xfailed: int = 0
    crossed: int = 0  # the tests in which several ranks exchanged data
    most_ranks: int = 0  # that did so anywhere, also outside a test
    seconds: float = 0.0
    ranks: dict[str, int] = field(default_factory=dict)  # of each test that formed a group
    skips: dict[str, str] = field(default_factory=dict)  # each skipped test's reason


@dataclass(frozen=True)
class Cell:
    """A report's place in a matrix. `expected` lists failed checks, and `fixed` expectations that have gone."""

    id: str
    os: str
    python: str
    torch: str
    expected: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    not_run: str | None = None
    hidden: tuple[str, ...] = ()  # the failures that are expected only because a rule accepts any test's
    passed_tests: str = ""  # the fingerprint of each test that passed, separated by spaces
    axes: dict[str, str] = field(
        default_factory=dict
    )  # under `env` and `packages`, such as {"numpy": "numpy 2"}
    may_fail: bool = False  # it is under `allow-failure`
    tested: Tested | None = None
    any_error: tuple[str, ...] = ()  # the tests that are expected by a rule which names no error

    def has_passed(self, result_id: str) -> bool:
        """Whether the test that has this id where it fails, passed here."""
        family, _, mark = result_id.rpartition(".")
        return family == PROJECT_TESTS and mark in self.passed_tests


@dataclass(frozen=True)
class Change:
    """One difference from the report that --against named."""

    kind: str
    cell: str
    name: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of one diagdist run. A grid has `cells`, and one result for each."""

    schema: int
    environment: Environment
    results: tuple[Result, ...]
    causes: tuple[Cause, ...] = ()
    diagdist: str = ""
    seconds: float = 0.0
    command: str = "doctor"
    hosts: tuple[str, ...] = ()  # the nodes of a cluster
    cell: Cell | None = None
    cells: tuple[Report, ...] = ()
    changes: tuple[Change, ...] | None = None
    node: NodeView | None = None  # from `run`, on one of several nodes
    digest: tuple[str, ...] = ()  # from `explain`: the logs' launches and errors, in a few lines
    redactions: int | None = None  # how many different things were hidden; null if it was not redacted

    @property
    def is_about_a_job(self) -> bool:
        return self.command in ("explain", "run", "audit", "reduce", "pytest")

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.results)

    def exit_code(self, strict: bool = False) -> int:
        if self.cell and self.cell.may_fail:
            return 0
        if self.count("error"):
            return 3
        expected = self.cell.expected if self.cell else ()
        failed = any(result.status == "fail" and result.id not in expected for result in self.results)
        return int(failed or bool(strict and self.count("warn")))
