"""Follow a running launch to its end or its deadline, and gather the evidence."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import psutil

from diagdist.model import stacks
from diagdist.processes import live_stacks
from diagdist.processes.clock import Clock, busy
from diagdist.processes.outcome import Journal, Outcome, read_log
from diagdist.processes.plan import Plan
from diagdist.processes.records import Records, current_histories
from diagdist.processes.supervisor import Job

POLL_SECONDS = 0.03
TELL_SECONDS = 15
PEER_GRACE_SECONDS = 0.5  # for the other ranks, and the launcher, to react to a failure


class Child(Protocol):
    def poll(self) -> int | None: ...


@dataclass
class Deadlines:
    """Seconds without progress that make a hang. They may be changed while a launch runs."""

    scenario: float
    startup: float  # while processes import torch, find each other or exit


class Monitor:
    def __init__(
        self,
        job: Job,
        children: Mapping[str, Child],
        plan: Plan,
        world_size: int,
        deadlines: Deadlines,
        tell: Callable[[str], None],
    ) -> None:
        """`tell` hears now and then of a stage that is allowed to be slow, and is."""
        self._tell, self._told_at = tell, time.monotonic()
        self._job, self._children, self._plan = job, children, plan
        self._world_size, self._deadlines = world_size, deadlines
        self._records = Records(job.folder)
        self._journal = Journal(self._records)
        self._clock, self._began = Clock(job.members), time.monotonic()

    async def outcome(self) -> Outcome:
        if self._plan.terminate_launcher and await self._until(self._all_ranks_began, self._limit):
            self._terminate_launcher()
        ended = await self._until(self._has_ended, self._limit)
        seconds = time.monotonic() - self._began
        hung_after = None if ended or self._has_failed() else self._limit()
        exit_codes = {name: child.poll() for name, child in self._children.items()}
        survivors: list[int] = []
        if ended and (self._plan.raises_on_purpose or self._plan.terminate_launcher):
            await self._until(lambda: not self._running_ranks(), lambda: 5)
            survivors = self._running_ranks()
        self._journal.refresh()
        output = self._output()
        self._journal.read_crashes()
        if not ended or survivors:
            self._look_inside()
        for record in self._journal.records:
            record.exit_code = exit_codes.get(record.name)
        return Outcome(
            self._world_size,
            tuple(self._journal.records),
            tuple(exit_codes.values()),
            output,
            hung_after,
            tuple(survivors),
            seconds,
        )

    async def _until(self, condition: Callable[[], bool], limit: Callable[[], float]) -> bool:
        self._clock.reset()
        while True:
            if self._journal.refresh():
                self._job.forked |= self._journal.pids
                self._clock.reset()
            if condition():
                return True
            if self._clock.elapsed() >= limit():
                return False
            self._tell_of_slow_stage()
            await asyncio.sleep(POLL_SECONDS)

    def _slow_stage(self) -> str | None:
        slow = self._plan.slow_stages
        stages = (record.stage for record in self._journal.records if record.stage in slow) if slow else ()
        return max(stages, key=slow.__getitem__, default=None)

    def _tell_of_slow_stage(self) -> None:
        now, stage = time.monotonic(), self._slow_stage()
        if not stage:
            self._told_at = now
        elif now - self._told_at >= TELL_SECONDS:
            self._told_at = now
            self._tell(
                f"still {stage} after {now - self._began:.0f} s, which may take up to {self._limit():.0f} s"
            )

    def _limit(self) -> float:
        if self._has_failed():
            return PEER_GRACE_SECONDS
        if stage := self._slow_stage():
            return self._deadlines.scenario + self._plan.slow_stages[stage]
        working = self._all_ranks_began() and not all(
            r.finished for r in self._journal.records if r.rank is not None
        )
        return self._deadlines.scenario if working else self._deadlines.startup

    def _all_ranks_began(self) -> bool:
        return (
            sum(record.step is not None for record in self._journal.records) >= self._world_size
            or self._has_ended()
        )

    def _has_ended(self) -> bool:
        return all(child.poll() is not None for child in self._children.values())

    def _has_failed(self) -> bool:
        if self._plan.raises_on_purpose or self._plan.terminate_launcher:
            return False
        dying = {f"rank {rank}" for rank in self._plan.dying}
        if any(record.error for record in self._journal.records if record.name not in dying):
            return True
        return any(child.poll() for name, child in self._children.items() if name not in dying)

    def _recording(self) -> dict[int, psutil.Process]:
        return {process.pid: process for process in self._job.members() if process.pid in self._journal.pids}

    def _running_ranks(self) -> list[int]:
        running = self._recording()
        return [r.rank for r in self._journal.records if r.rank is not None and r.pid in running]

    def _terminate_launcher(self) -> None:
        running = self._recording()
        for record in self._journal.records:
            if record.rank is None and record.pid in running:
                with contextlib.suppress(psutil.Error):
                    running[record.pid].terminate()

    def _look_inside(self) -> None:
        """Taking a stack can make a call fail, so the journal is not read again after this."""
        running = self._recording()
        ranks = [pid for pid in running if self._records.counters(pid) and not self._has_failed()]
        histories = current_histories(self._records, ranks)
        computing = busy(running.values()) if ranks else set()
        threads = live_stacks.take(self._records, running, may_signal=True)
        for record in self._journal.records:
            record.history, record.is_computing = histories.get(record.pid), record.pid in computing
            if record.pid in threads and not record.stack:
                record.stack = stacks.as_text(threads[record.pid][0])

    def _output(self) -> str:
        logs = {name: read_log(self._job.log(name)).strip() for name in self._children}
        if len(logs) == 1:
            return "".join(logs.values())
        return "\n".join(f"--- {name}\n{text}" for name, text in logs.items() if text)
