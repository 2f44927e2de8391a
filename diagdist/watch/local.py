"""Follow the processes of a job on this node, and keep what a verdict will need of the past."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from diagdist.agent.record import Request
from diagdist.blame import nodes
from diagdist.logs.reader import Reader
from diagdist.observe import views
from diagdist.observe.hangs import MAX_PAUSE_SECONDS, WINDOW_SECONDS, Hangs
from diagdist.observe.views import Snapshot
from diagdist.observe.workers import REAP_SECONDS, Workers
from diagdist.processes.records import HISTORY_SECONDS, Records
from diagdist.recorder import live
from diagdist.report.model import NodeView, Result
from diagdist.watch import cautions, judging
from diagdist.watch.output import Output


class LocalJob:
    def __init__(
        self,
        folder: Path,
        command: int,
        members: Callable[[], list[psutil.Process]],
        output: Output,
        limit: float,
    ) -> None:
        """`command` is its process id, `members` finds all that may work for it, and `limit` is --hang-after."""
        self.folder, self.workers = folder, Workers(Records(folder), [command])
        self.hangs = Hangs(self.workers, members, limit)
        self.last_wait = Snapshot()
        self._output, self._limit = output, limit
        self._last_whole = Snapshot()  # before any rank had failed
        self._attempt, self._attempt_began = 0, 0  # the latest, and the place in stderr at which it began
        self._asked_at: float | None = None  # for the histories

    @property
    def is_whole(self) -> bool:
        return all(not worker.exit_code and not worker.has_raised for worker in self.workers.ranks)

    @property
    def has_failed_rank(self) -> bool:
        """Also one whose death its parent has not noticed yet."""
        return not self.is_whole or any(worker.has_vanished for worker in self.workers.ranks)

    def refresh(self) -> None:
        self.workers.refresh()
        if self.workers.attempt != self._attempt:
            self._attempt, self._attempt_began = self.workers.attempt, self._output.size
            self.last_wait = Snapshot()
        if self.last_wait.is_outlived(self.workers):
            self.last_wait = Snapshot()
        self.hangs.observe(time.monotonic())
        if self._is_at_standstill():
            self.has_histories()  # a timeout, or another node, may end the job without warning

    def _is_at_standstill(self) -> bool:
        hangs = self.hangs
        if hangs.waits and hangs.longest_wait >= min(self._limit, MAX_PAUSE_SECONDS):
            return True
        may_be_awaited = hangs.is_looking and self.workers.is_one_of_several
        return hangs.quiet_seconds >= WINDOW_SECONDS and bool(hangs.waits or may_be_awaited)

    def remember(self) -> None:
        """Keep the present, unless the job is already going down."""
        wait, last = self.hangs.longest_wait, self.last_wait
        if not self.is_whole or self._has_unreaped_rank() or self.workers.follows_stop(time.time()):
            return
        if wait and not (wait < last.seconds and last.is_unanswered(self.workers)):
            self.last_wait = self.snapshot()
        is_alive = all(worker.gone_at is None or worker.ended_at for worker in self.workers.ranks)
        if self.workers.is_one_of_several and is_alive:  # another node may be waiting for this one
            self._last_whole = self.snapshot()

    def snapshot(self) -> Snapshot:
        return views.take_snapshot(self.workers, self.hangs)

    def has_histories(self) -> bool:
        """Whether the ranks have saved them, or have had their chance to. One that makes calls gives none."""
        counted = [worker for worker in self.workers.ranks if worker.counters and worker.gone_at is None]
        if all(worker.history for worker in counted):
            return True
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            self.workers.records.ask(Request.HISTORY)
        return time.monotonic() - self._asked_at >= HISTORY_SECONDS

    def forget_request(self) -> None:
        self._asked_at = None

    def view(self, has_failed: bool) -> NodeView:
        """For other nodes, and for a bundle."""
        if not has_failed:
            now = self._look_again()
            return judging.packed(views.of_snapshot(self.workers, now), list(now.histories.values()))
        before = self.last_wait if self.last_wait.states else self._last_whole
        return judging.packed(self._failure(before), views.histories(self.workers, before))

    def hang(self) -> list[Result]:
        now = self._look_again()
        found = nodes.for_hang([views.of_snapshot(self.workers, now)], live.combine(now.histories.values()))
        return self.with_earlier_attempts(found)

    def failure(self, long_wait: float) -> list[Result]:
        histories = live.combine(views.histories(self.workers, self.last_wait))
        found = nodes.for_failure([self._failure(self.last_wait)], histories, long_wait)
        return self.with_earlier_attempts(found) if found else []

    def with_earlier_attempts(self, results: Sequence[Result]) -> list[Result]:
        return [*results, *cautions.for_earlier_attempts(self.workers)]

    def _look_again(self) -> Snapshot:
        """For a verdict, which shows each rank's stack as it is now."""
        self.hangs.take_stacks([worker for worker in self.workers.ranks if worker.gone_at is None])
        return self.snapshot()

    def _has_unreaped_rank(self) -> bool:
        """Whether a rank has gone so recently that its parent may yet say how."""
        vanished = (worker.gone_at for worker in self.workers.ranks if worker.has_vanished)
        return any(gone_at and time.time() - gone_at < REAP_SECONDS for gone_at in vanished)

    def _failure(self, before: Snapshot) -> NodeView:
        log = Reader("stderr")
        log.feed(self._output.since(self._attempt_began))
        log.close()
        return views.of_failure(self.workers, log, before)
