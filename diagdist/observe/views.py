"""What is known of a watched job on this node, in the form that the rule and the other nodes take."""

import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from diagdist.causes import matching
from diagdist.logs.reader import Reader
from diagdist.observe import states
from diagdist.observe.hangs import Hangs
from diagdist.observe.workers import Workers
from diagdist.recorder.live import Saved
from diagdist.report.model import NodeView, RankState

_ERROR_SECONDS = 30  # an exception from longer before a wait did not cause it
_ABORT_SECONDS = 5
_WATCHDOG_DELAY_SECONDS = 120  # from a timeout to the abort; torch sleeps for 60 by default
_WATCHDOG_SECONDS = 4  # a rank that aborts after waiting this long has timed out


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The job at one moment."""

    states: Sequence[RankState] = ()
    histories: Mapping[int, Saved] = field(default_factory=dict)  # by process id
    loaders: Sequence[RankState] = ()  # the workers of data loaders, each with its rank
    issued: Mapping[int, int] = field(default_factory=dict)  # each waiting process's count of calls
    issued_by_others: Mapping[int, int] = field(default_factory=dict)  # and that of each other rank
    seconds: float = 0.0  # of the longest wait
    quiet: float = 0.0  # seconds since anything worked
    taken_at: float = 0.0  # by the monotonic clock
    waits_since: float | None = None  # by the wall clock

    def is_outlived(self, workers: Workers, now: float) -> bool:
        """Whether every rank that waited then has made further calls since."""
        if now - self.taken_at < _ABORT_SECONDS or self.is_unanswered(workers, now):
            return False
        issued = {pid: counters.issued for pid in self.issued if (counters := workers[pid].counters)}
        return bool(issued) and all(count > self.issued[pid] for pid, count in issued.items())

    def is_unanswered(self, workers: Workers, now: float) -> bool:
        """Whether this was a long wait, and the ranks that it was for have still made no call.

        Then it can only have ended by a timeout. A rank goes on for a while before the watchdog ends its process.
        """
        is_recent = now - self.taken_at < _WATCHDOG_DELAY_SECONDS
        if not (is_recent and self.seconds >= _WATCHDOG_SECONDS and self.issued_by_others):
            return False
        issued = {
            pid: counters.issued for pid in self.issued_by_others if (counters := workers[pid].counters)
        }
        return issued == self.issued_by_others


def take_snapshot(workers: Workers, hangs: Hangs, now: float) -> Snapshot:
    seen = states.snapshot(workers, hangs.waits, hangs.working)
    return Snapshot(
        states=seen,
        histories={worker.pid: saved for worker in workers.ranks if (saved := worker.history)},
        loaders=[state for worker in workers.ranks for state in states.loader_workers(worker)],
        issued={pid: counters.issued for pid in hangs.waits if (counters := workers[pid].counters)},
        issued_by_others={
            worker.pid: worker.counters.issued
            for worker in workers.ranks
            if worker.counters and worker.counters.uses_gpu and worker.pid not in hangs.waits
        },
        seconds=hangs.longest_wait,
        quiet=hangs.quiet_seconds,
        taken_at=now,
        waits_since=time.time() - hangs.longest_wait if hangs.waits else None,
    )


def in_brief(workers: Workers) -> NodeView:
    """Only who this node is."""
    ranks = tuple(worker.rank for worker in workers.ranks if worker.rank is not None)
    return NodeView(host=socket.gethostname(), ranks=ranks, world_size=workers.world_size)


def of_snapshot(workers: Workers, snapshot: Snapshot) -> NodeView:
    """Without the histories, which only need packing for other nodes."""
    since = time.time() - max(snapshot.seconds, snapshot.quiet) - _ERROR_SECONDS
    holding = [worker for worker in workers.ranks if states.held_errors([worker], since)]
    return replace(
        in_brief(workers),
        attempt=workers.attempt,
        states=tuple(snapshot.states),
        held=tuple(states.held_errors(holding, since)),
        is_held_by_pool=any(error.holder != "thread" for worker in holding for error in worker.errors),
        loaders=tuple(snapshot.loaders),
        waited=snapshot.seconds,
        waits_since=snapshot.waits_since,
        quiet=snapshot.quiet,
        has_watchdog=any(worker.counters and worker.counters.uses_gpu for worker in workers.ranks),
    )


def of_failure(workers: Workers, log: Reader, before: Snapshot) -> NodeView:
    """`before` is the last wait. It shows for whom the ranks that timed out had waited."""
    failures = states.failures(workers, log)
    finished = states.finished_ranks(workers)
    gone = {state.rank for state in finished}
    in_stacks = matching.for_jobs().conditions_in("\n".join(each.stack for each in failures))
    return replace(
        of_snapshot(workers, before),
        failures=tuple(failures),
        states=(*finished, *(state for state in before.states if state.rank not in gone)),
        conditions=tuple(sorted(log.conditions | in_stacks)),
    )


def histories(workers: Workers, before: Snapshot) -> list[Saved]:
    """Each rank's present history, or else the one that it had then."""
    saved = (worker.history or before.histories.get(worker.pid) for worker in workers.ranks)
    return list(filter(None, saved))
