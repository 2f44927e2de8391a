"""Follow the processes of a job on this node, and keep what a verdict will need of the past."""

import glob
import platform
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from diagdist.agent.record import Identity, Request
from diagdist.blame import results
from diagdist.fixes.culprits import reported_variables
from diagdist.logs.reader import Reader
from diagdist.model import stacks
from diagdist.model.report import UNKNOWN, Environment, NodeView, RankState, Result
from diagdist.observe import audits, views
from diagdist.observe.hangs import MAX_PAUSE_SECONDS, WINDOW_SECONDS, Hangs
from diagdist.observe.views import Snapshot
from diagdist.observe.workers import REAP_SECONDS, Workers
from diagdist.processes.records import HISTORY_SECONDS, Records
from diagdist.recorder.live import Saved
from diagdist.report.cited import COMMAND
from diagdist.watch import exchange
from diagdist.watch.output import Output

_RELATED = re.compile(
    r"(?i)torch|lightning|accelerate|deepspeed|transformers|megatron|numpy|triton|nccl|^nvidia|^ray$|vllm|datasets"
)


@dataclass(frozen=True)
class AuditOptions:
    steps: int  # 0 for the whole job
    is_on_cpu: bool = False


class LocalJob:
    def __init__(
        self,
        folder: Path,
        command: int,
        members: Callable[[], list[psutil.Process]],
        output: Output,
        limit: float,
        clock: Callable[[], float] = time.monotonic,
        audit: AuditOptions | None = None,
    ) -> None:
        """`command` is its process id, `members` finds all that may work for it, and `limit` is --hang-after."""
        self.folder, self.workers = folder, Workers(Records(folder), [command])
        self.hangs = Hangs(self.workers, members, limit)
        self._last_wait = Snapshot()
        self.output, self.clock, self._limit, self._audit = output, clock, limit, audit
        self._began_at = time.time()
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

    @property
    def holds_a_rank(self) -> bool:
        """Whether the audit does, after its last step."""
        return self._audit is not None and any(audits.end_of(each) == "held" for each in self.workers.alive)

    @property
    def may_audit_be_over(self) -> bool:
        """Also if this node's ranks have exited, since the other nodes need to hear of that."""
        if self._audit is None:
            return False
        workers = self.workers
        have_exited = workers.is_one_of_several and all(
            audits.end_of(each) == "exited" for each in workers.ranks
        )
        return self.holds_a_rank or (have_exited and self.is_whole)

    def refresh(self) -> None:
        self.workers.refresh()
        if self.workers.attempt != self._attempt:
            self._attempt, self._attempt_began = self.workers.attempt, self.output.size
            self._last_wait = Snapshot()
        if self._last_wait.is_outlived(self.workers, self.clock()):
            self._last_wait = Snapshot()
        self.hangs.observe(self.clock())
        if not (self.hangs.quiet_seconds or self.hangs.longest_wait):
            self.forget_request()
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
        wait, last = self.hangs.longest_wait, self._last_wait
        if not self.is_whole or self._has_unreaped_rank() or self.workers.follows_stop(time.time()):
            return
        is_still = wait or self.hangs.quiet_seconds
        if is_still and not (wait < last.seconds and last.is_unanswered(self.workers, self.clock())):
            self._last_wait = self.snapshot()
        elif not (is_still or last.seconds):  # it was only idle, and has gone on
            self._last_wait = Snapshot()
        is_alive = all(worker.gone_at is None or worker.ended_at for worker in self.workers.ranks)
        if self.workers.is_one_of_several and is_alive:  # another node may be waiting for this one
            self._last_whole = self.snapshot()

    def snapshot(self) -> Snapshot:
        return views.take_snapshot(self.workers, self.hangs, self.clock())

    def has_histories(self) -> bool:
        """Whether the ranks have saved them, or have had their chance to. One that makes calls gives none."""
        counted = [worker for worker in self.workers.ranks if worker.counters and worker.gone_at is None]
        if all(worker.history for worker in counted):
            return True
        if self._asked_at is None:
            self._asked_at = self.clock()
            self.workers.records.ask(Request.HISTORY)
        return self.clock() - self._asked_at >= HISTORY_SECONDS

    def forget_request(self) -> None:
        self._asked_at = None

    def view(self, has_failed: bool) -> tuple[NodeView, list[Saved]]:
        """What this node has seen, and its ranks' histories."""
        view, saved = self._view(has_failed)
        if self._audit:
            view = replace(view, audits=audits.read(self.workers), is_on_cpu=self._audit.is_on_cpu)
        return view, saved

    def _view(self, has_failed: bool) -> tuple[NodeView, list[Saved]]:
        if has_failed:
            before = self._last_wait if self._last_wait.states else self._last_whole
            view = views.of_failure(self.workers, self._read_output(), before)
            # A rank that was told to stop has not failed, and the others may still be waiting for it.
            is_still_waiting = any(self.workers[pid].gone_at is None for pid in self.hangs.waits)
            if view.failures or not is_still_waiting:
                return view, views.histories(self.workers, before)
        now = self._look_again()
        return views.of_snapshot(self.workers, now), list(now.histories.values())

    def packed_view(self, has_failed: bool) -> NodeView:
        """For other nodes, and for a bundle."""
        return exchange.packed(*self.view(has_failed))

    def earlier_attempts(self) -> list[Result]:
        """Why the job was restarted, the last few times."""
        found, last = [], self.workers.attempt
        for attempt in range(max(last - 3, 0), last):
            failures: list[RankState] = []
            for worker in self.workers.all:
                if worker.identity.attempt == attempt and worker.rank is not None:
                    failures += views.own_failures(worker)
            found += results.of_earlier_attempt(failures, attempt + 1, last + 1)
        return found

    def with_source(self, result: Result) -> Result:
        """With the lines around the one at fault, unless the file has changed since the job read it."""
        site = result.site
        if site is None or stacks.has_changed_since(site.file, self._began_at):
            return result
        return replace(result, site=stacks.with_code(site), context=stacks.excerpt(site))

    def environment(self, command: Sequence[str], variables: Mapping[str, str]) -> Environment:
        """The job's command, its Python and its packages."""
        identities = [worker.identity for worker in (*self.workers.ranks, *self.workers.all)]
        with_torch = next((identity for identity in identities if identity.torch), Identity())
        path = next((identity.path for identity in identities if identity.path), [])
        return Environment(
            os=platform.platform(),
            python=with_torch.python or UNKNOWN,
            torch=with_torch.torch,
            details={COMMAND: shlex.join(command)},
            packages=_packages(path),
            variables=reported_variables(variables),
        )

    def _read_output(self) -> Reader:
        log = Reader("stderr")
        log.feed(self.output.since(self._attempt_began))
        log.close()
        return log

    def _look_again(self) -> Snapshot:
        """For a verdict, which shows each rank's stack as it is now."""
        ranks = [worker for worker in self.workers.ranks if worker.gone_at is None]
        self.hangs.take_stacks([*ranks, *self.workers.drivers])
        return self.snapshot()

    def _has_unreaped_rank(self) -> bool:
        """Whether a rank has gone so recently that its parent may yet say how."""
        vanished = (worker.gone_at for worker in self.workers.ranks if worker.has_vanished)
        return any(gone_at and time.time() - gone_at < REAP_SECONDS for gone_at in vanished)


def _packages(path: list[str]) -> dict[str, str]:
    """By the names of their metadata folders, which is much faster than reading the metadata."""
    found: dict[str, str] = {}
    for folder in path:
        for metadata in glob.glob("*.dist-info", root_dir=folder or "."):
            name, _, version = metadata.removesuffix(".dist-info").partition("-")
            if _RELATED.search(name):
                found.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(found.items()))
