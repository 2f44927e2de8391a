"""The Python processes of a watched job, as their agents describe them."""

import contextlib
import re
import signal
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import psutil

from diagdist.agent import record
from diagdist.agent.record import Counters, Failures, Identity, Raised
from diagdist.model.report import Obstacle
from diagdist.model.stacks import Stack
from diagdist.observe.memory import Gauge
from diagdist.processes import trees
from diagdist.processes.live_stacks import Threads
from diagdist.processes.records import Exit, Records
from diagdist.recorder import live
from diagdist.recorder.live import Saved

_DEBUGGER = re.compile(r"[\\/]([bp]db\.py$|(pudb|ipdb|debugpy|_?pydevd\w*)[\\/.])")
_KEPT_HELPERS = 20  # of those that have failed and gone
_LAST_WORDS_SECONDS = 4  # for which a helper that has gone is kept, so that its parent can say how
_EARLY_SECONDS = 0.5  # a scheduler signals one process after another
_STOP_SECONDS = 60  # a job that lives longer than this has handled the signal
REAP_SECONDS = 6  # older launchers look at their workers every five seconds


@dataclass(frozen=True)
class Stop:
    """A signal that told the job to stop."""

    number: int
    at: float

    def covers(self, at: float) -> bool:
        """Whether the job was going down at this time."""
        return -_EARLY_SECONDS <= at - self.at <= _STOP_SECONDS


@dataclass
class Worker:
    pid: int
    records: Records
    identity: Identity
    process: psutil.Process | None  # None if it had gone before it was first seen
    is_own: bool  # it descends from the command. Any other has only inherited the command's variables.
    failures: Failures = field(default_factory=Failures)
    counters: Counters | None = None
    rank: int | None = None
    has_spawned_ranks: bool = False
    exit_code: int | None = None  # as its parent saw it
    gone_at: float | None = None
    moved_at: float = 0.0  # when it was last seen to have issued a call
    gauge: Gauge | None = None  # of a rank's memory
    # These are taken only while it stands still, and are dropped with its next call.
    threads: Threads = ()
    runs_in_thread: bool = False  # the job's code does, and that thread comes first
    looked_at: float = 0.0
    obstacle: Obstacle | None = None
    telling_stack: Stack = ()  # that of the thread or the child that holds it up
    child_stacks: tuple[Stack, ...] = ()  # of its data loader's workers
    _history: tuple[int, record.History, Saved] | None = None  # with the time of its file

    @property
    def name(self) -> str:
        if self.rank is not None:
            return f"rank {self.rank}"
        return "the launcher" if self.is_launcher else f"process {self.pid}"

    @property
    def is_launcher(self) -> bool:
        return self.identity.is_launcher

    @property
    def errors(self) -> list[Raised]:
        return self.failures.errors

    @property
    def ended_at(self) -> float | None:
        return self.failures.ended_at

    @property
    def store(self) -> tuple[str, int] | None:
        """The host and port of the job's TCPStore."""
        host, port = self.identity.store_host, self.identity.store_port
        return (host, port) if host and port else None

    @property
    def stack(self) -> Stack:
        return self.threads[0] if self.threads else ()

    @property
    def has_raised(self) -> bool:
        return any(not error.is_held for error in self.errors)

    @property
    def has_vanished(self) -> bool:
        """Whether it has gone, and nobody has said how."""
        return self.gone_at is not None and self.exit_code is None and not (self.ended_at or self.has_raised)

    @property
    def is_in_debugger(self) -> bool:
        if self.obstacle and self.obstacle.kind == "debugger":
            return True
        return any(_DEBUGGER.search(frame.file) for frame in self.stack)

    @property
    def history(self) -> Saved | None:
        """Its calls up to now, if it has saved them."""
        self._read_history()
        if self._history is None or self.counters is None:
            return None
        _, stamped, saved = self._history
        status = self.counters.status
        # Once a call has failed, gloo counts it as ended.
        has_ended_more = status and status.completed != stamped.completed and not self.has_raised
        return None if has_ended_more or stamped.issued != self.counters.issued else saved

    def _read_history(self) -> None:
        try:
            written = self.records.path(self.pid, record.History.SECTION).stat().st_mtime_ns
        except OSError:
            return
        if self._history is None or written != self._history[0]:
            stamped = self.records.history(self.pid)
            self._history = (written, stamped, live.read(stamped)) if stamped else None

    def refresh(self, now: float) -> None:
        # First, so that all that it wrote before it went is read below.
        if self.gone_at is None and not (self.process and trees.is_alive(self.process)):
            self.gone_at = now
        self.failures = self.records.failures(self.pid) or self.failures
        counters = self.records.counters(self.pid) or self.counters
        if counters and (self.counters is None or counters.issued != self.counters.issued):
            self.moved_at, self.obstacle = now, None
            self.threads = self.child_stacks = self.telling_stack = ()
        self.counters = counters
        if self.process and self.rank is not None and self.gone_at is None:
            self.gauge = self.gauge or Gauge(self.process)
            self.gauge.read()


class Workers:
    def __init__(
        self, records: Records, own: Collection[int], only: Callable[[Identity], bool] = bool
    ) -> None:
        """`own` are the command's process id, and those of any descendants that are known already.

        Processes that `only` refuses when they are first seen are left out.
        """
        self._only, self._left_out = only, set[int]()
        self.records, self._roots = records, set(own)
        self._by_pid: dict[int, Worker] = {}  # in the order in which they were first seen
        self._command_exits: dict[int, Exit] = {}
        self.stop: Stop | None = None  # the last time that the job was told to stop

    def __getitem__(self, pid: int) -> Worker:
        return self._by_pid[pid]

    def get(self, pid: int) -> Worker | None:
        return self._by_pid.get(pid)

    @property
    def all(self) -> list[Worker]:
        """The job's processes. A job that it has submitted inherits its variables, but has another store."""
        workers = list(self._by_pid.values())
        own_ranks = [worker for worker in workers if worker.is_own and worker.rank is not None]
        if not own_ranks:  # as when srun starts them
            return workers
        stores = {worker.store for worker in own_ranks if worker.store}
        return [worker for worker in workers if worker.is_own or worker.store in stores]

    @property
    def attempt(self) -> int:
        """That of the latest process. A script's second torchrun counts from 0 again."""
        counted = [worker.identity for worker in self.all if worker.identity.attempt is not None]
        return max(counted, key=lambda identity: identity.began, default=Identity()).attempt or 0

    @property
    def current(self) -> list[Worker]:
        """Those of the latest attempt, and the launcher."""
        workers, attempt = self.all, self.attempt
        earlier = [
            worker.identity.began for worker in workers if worker.identity.attempt not in (None, attempt)
        ]
        since = max(earlier, default=-1)
        return [
            worker for worker in workers if worker.identity.attempt is None or worker.identity.began > since
        ]

    @property
    def ranks(self) -> list[Worker]:
        """Each rank's latest process, in the order of the ranks."""
        by_rank = {worker.rank: worker for worker in self.current if worker.rank is not None}
        return [by_rank[rank] for rank in sorted(by_rank)]

    @property
    def world_size(self) -> int:
        return max((w.identity.world_size or w.identity.claimed_size or 0 for w in self.ranks), default=0)

    @property
    def local_size(self) -> int:
        """The number of ranks that torchrun starts on this node, or else 0."""
        return max((worker.identity.local_size or 0 for worker in self.ranks), default=0)

    @property
    def is_one_of_several(self) -> bool:
        """Whether the job has ranks on other nodes."""
        return self.world_size > max(len(self.ranks), self.local_size)

    @property
    def alive(self) -> list[Worker]:
        return [worker for worker in self.all if worker.gone_at is None]

    @property
    def drivers(self) -> list[Worker]:
        """The live processes that have imported torch, are no ranks or launchers, and were not started by one."""
        found = []
        for worker in self.alive:
            parent = self.parent_of(worker)
            is_first = parent is None or parent.gone_at is not None
            if worker.is_own and worker.rank is None and not worker.is_launcher and is_first:
                found.append(worker)
        return found

    @property
    def is_leaving(self) -> bool:
        return any(worker.failures.is_leaving for worker in self.alive)

    def parent_of(self, worker: Worker) -> Worker | None:
        return self.get(worker.identity.parent)

    def rank_of(self, pid: int) -> int | None:
        worker = self.get(pid)
        return worker.rank if worker else None

    def note_exit(self, pid: int, code: int) -> None:
        """For the command, whose parent has no agent."""
        self._command_exits[pid] = Exit(code, time.time())

    def follows_stop(self, at: float | None) -> bool:
        """Whether what happened at this time was part of the job's being stopped."""
        return self.stop is not None and at is not None and self.stop.covers(at)

    def refresh(self) -> None:
        now, exits = time.time(), self.records.list()
        for pid in sorted(exits.keys() - self._left_out):
            self._identify(pid)
        for worker in self._by_pid.values():
            if worker.gone_at is None:
                worker.refresh(now)
            ending = exits.get(worker.pid) or self._command_exits.get(worker.pid)
            if ending and worker.gone_at is not None:
                worker.exit_code, worker.gone_at = ending.code, ending.at
            if self.stop and worker.has_vanished and self.follows_stop(worker.gone_at):
                worker.exit_code = -self.stop.number  # its parent may be dead too, and never tell
            self._assign_rank(worker)
        self._forget_helpers(now)

    def _identify(self, pid: int) -> None:
        identity, known = self.records.identity(pid), self.get(pid)
        if identity is None:
            return
        if known and known.identity.began == identity.began:
            known.identity = identity
            return
        if not self._only(identity):
            self._left_out.add(pid)
            return
        process, is_own = None, True
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            is_own = self._is_own(pid) or self._is_own(identity.parent)
        self._by_pid.pop(pid, None)
        self._by_pid[pid] = Worker(pid, self.records, identity, process, is_own)

    def _is_own(self, pid: int) -> bool:
        own = self._roots | {worker.pid for worker in self._by_pid.values() if worker.is_own}
        return not own.isdisjoint(trees.lineage(pid))

    def _assign_rank(self, worker: Worker) -> None:
        """Until it joins a group, a process has the rank that its variables claim, unless they are its parent's."""
        parent, claimed = self.parent_of(worker), worker.identity.claimed_rank
        is_inherited = parent and parent.identity.claimed_rank == claimed and not parent.is_launcher
        if worker.identity.rank is not None:
            worker.rank = worker.identity.rank
            if parent and is_inherited and parent.identity.rank is None:  # it only starts ranks, under mpirun
                parent.has_spawned_ranks = True
        elif worker.is_launcher or worker.has_spawned_ranks:
            worker.rank = None
        elif worker.rank is None and not is_inherited:
            worker.rank = claimed

    def _forget_helpers(self, now: float) -> None:
        """A data loader may spawn new workers for every epoch, so those that have gone must not pile up."""
        workers = list(self._by_pid.values())
        parents = {worker.identity.parent for worker in workers}
        failed, finished = [], []
        for worker in workers[1:]:
            is_helper = worker.rank is None and worker.pid not in parents and not worker.is_launcher
            if not is_helper or worker.gone_at is None or now - worker.gone_at < _LAST_WORDS_SECONDS:
                continue
            if worker.errors or worker.exit_code not in (None, 0, -signal.SIGTERM):
                failed.append(worker)
            else:
                finished.append(worker)
        for worker in [*finished, *failed[:-_KEPT_HELPERS]]:
            del self._by_pid[worker.pid]
            self.records.remove(worker.pid)
