"""A watched job that exists only as its agents' records and the kernel's figures. Time passes when it is told to."""

import os
import signal
import time
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from diagdist.agent import record
from diagdist.agent.record import Counters, Failures, Identity, Raised, Request, Status
from diagdist.model.report import Frame, Obstacle
from diagdist.observe import hangs, obstacles, workers
from diagdist.observe.usage import Usage
from diagdist.observe.workers import Stop
from diagdist.processes import live_stacks, trees
from diagdist.watch import local
from diagdist.watch.watcher import Settings, Watcher

PARENT = 100
IN_STEP = (Frame("train.py", 7, "step"),)
IN_BARRIER = (Frame("/site-packages/torch/distributed/distributed_c10d.py", 9, "barrier"), *IN_STEP)
IN_SYNCHRONIZE = (Frame("/site-packages/torch/cuda/__init__.py", 9, "synchronize"), *IN_STEP)
IN_CHECKPOINT = (Frame("/site-packages/torch/distributed/checkpoint/utils.py", 9, "readinto"), *IN_STEP)
BUSY = Usage(is_computing=True, is_main_busy=True, has_main_run=True)


@dataclass
class Rank:
    """What a rank does, second after second."""

    stack: tuple = IN_STEP
    usage: Usage = field(default_factory=Usage)
    issued: int = 5
    calls_a_second: int = 0
    uses_gpu: bool = False
    is_pending: bool = False
    is_recorded: bool = True
    runs_python: bool = False
    is_silent: bool = False  # its agent writes nothing
    obstacle: Obstacle | None = None


class RecordedJob:
    def __init__(self, folder, monkeypatch, ranks, limit=30, kill_on_hang=False, world_size=None):
        self.ranks = [Rank() for _ in range(ranks)] if isinstance(ranks, int) else ranks
        self.processes = {PARENT + number for number in range(len(self.ranks) + 1)}
        self.now, self.looks = 1000.0, 0
        self._folder, self._patch, self._asked_at = folder, monkeypatch, None
        monkeypatch.setattr(workers.psutil, "Process", lambda pid: Process(pid))
        monkeypatch.setattr(trees, "is_alive", lambda process: process.pid in self.processes)
        monkeypatch.setattr(trees, "lineage", lambda pid: [pid, PARENT])
        monkeypatch.setattr(live_stacks, "take", self._take_stacks)
        monkeypatch.setattr(obstacles, "find", self._find_obstacle)
        monkeypatch.setattr(hangs, "Meter", lambda: SimpleNamespace(measure=self._measure))
        output = SimpleNamespace(size=0, tail="", since=lambda _: b"", has_lost_its_reader=lambda _: False)
        self.local = local.LocalJob(folder, PARENT, list, output, limit, clock=lambda: self.now)
        self.said, self.reports, self.saved = [], [], []
        settings = Settings(
            ["job"], {}, limit, kill_on_hang, self.reports.append, self.saved.append, self.said.append
        )
        self.watcher = Watcher(self.local, settings)
        self.save(PARENT, Identity())
        for rank in range(len(self.ranks)):
            self.save(
                PARENT + 1 + rank,
                Identity(parent=PARENT, rank=rank, world_size=world_size or len(self.ranks)),
            )

    def go_on(self, seconds, interrupts=0):
        """Returns the exit code with which the watcher ends the job meanwhile, if it does."""
        for _ in range(seconds):
            self.now += 1
            if self._asked_at is None and Request.STATUS.number(str(self._folder)):
                self._asked_at = self.now
            for pid, rank in enumerate(self.ranks, PARENT + 1):
                rank.issued += rank.calls_a_second
                if not (rank.is_silent and self.now > 1001):
                    self.save(pid, self._counters(rank))
            if code := self.look(interrupts=interrupts):
                return code
        return None

    def look(self, gone=(), interrupts=0):
        self.processes -= set(gone)
        return self.watcher.look(interrupts)

    def end(self, code):
        """The command exits. Returns the first result of the last report."""
        self.processes.clear()
        self.watcher.last_look(code)
        self.watcher.conclude(code)
        return self.reports[-1].results[0]

    def raises(self, pid, error):
        self.save(pid, Failures([Raised(time.time(), error, error, "uncaught")]))

    def ends(self, pid):
        self.save(pid, Failures(ended_at=time.time()))

    def reap(self, pid, code):
        (self._folder / f"{pid}.exit{code}").touch()

    def stop(self, seconds_ago=0):
        self.local.workers.stop = Stop(signal.SIGTERM, time.time() - seconds_ago)

    def _counters(self, rank):
        counters = Counters(at=self.now, collectives={"0": rank.issued}, uses_gpu=rank.uses_gpu)
        if self._asked_at is None or rank.calls_a_second:
            return counters
        held_since = self.now if rank.runs_python else self._asked_at
        return replace(counters, status=Status(0, rank.is_pending, rank.is_recorded), held_since=held_since)

    def save(self, pid, section):
        with self._patch.context() as patch:
            patch.setattr(record, "getpid", lambda: pid)
            record.save(os.fspath(self._folder), section)

    def _measure(self, *_, **__):
        return {pid: rank.usage for pid, rank in enumerate(self.ranks, PARENT + 1)}

    def _find_obstacle(self, subject):
        return (
            None if subject.process.pid == PARENT else self.ranks[subject.process.pid - PARENT - 1].obstacle
        )

    def _take_stacks(self, _, pids):
        pids = [pid for pid in pids if pid != PARENT]
        self.looks += len(pids)
        return {pid: (self.ranks[pid - PARENT - 1].stack,) for pid in pids}


@dataclass(frozen=True)
class Process:
    pid: int

    def memory_info(self):
        return SimpleNamespace(rss=2**30)
