"""From what the agents recorded to the ranks' states, and from those to this node's view of the job."""

import itertools
import math
import re
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import psutil

from diagdist.agent import record
from diagdist.agent.record import Raised
from diagdist.blame import exits
from diagdist.blame.failures import Strength, failures_in_order, is_abort, strength
from diagdist.blame.waits import JOINING, Wait, live_state, waiting_in
from diagdist.causes import matching
from diagdist.logs import states as log_states
from diagdist.logs.events import Event, Fate
from diagdist.logs.reader import Reader
from diagdist.model import stacks
from diagdist.model.report import NodeView, RankState
from diagdist.observe.hangs import Hangs
from diagdist.observe.workers import Worker, Workers
from diagdist.recorder.live import Saved

_ERROR_SECONDS = 30  # an exception from longer before a wait did not cause it
_ABORT_SECONDS = 5
_WATCHDOG_DELAY_SECONDS = 120  # from a timeout to the abort; torch sleeps for 60 by default
_WATCHDOG_SECONDS = 4  # a rank that aborts after waiting this long has timed out
_STOPPING_SIGNALS = (-15, -2, -1)  # how launchers and people end the other ranks
_QUEUE_SECONDS = 10
_FETCHER = re.compile(r"torch[\\/]utils[\\/]data[\\/]_utils[\\/]fetch\.py$")
_WRAPPERS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")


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
    has_all_callers: bool = False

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
    seen = _current_states(workers, hangs.waits, hangs.working)
    still_for = hangs.longest_wait if hangs.waits else hangs.quiet_seconds
    return Snapshot(
        states=seen,
        histories={worker.pid: saved for worker in workers.ranks if (saved := worker.history)},
        loaders=[state for worker in workers.ranks for state in _loader_workers(worker)],
        issued={pid: counters.issued for pid in hangs.waits if (counters := workers[pid].counters)},
        issued_by_others={
            worker.pid: worker.counters.issued
            for worker in workers.ranks
            if worker.counters and worker.counters.uses_gpu and worker.pid not in hangs.waits
        },
        seconds=hangs.longest_wait,
        quiet=hangs.quiet_seconds,
        taken_at=now,
        has_all_callers=any(wait.call.name in JOINING for wait in hangs.waits.values())
        and _has_all_callers(workers),
        waits_since=time.time() - still_for if still_for else None,
    )


def in_brief(workers: Workers) -> NodeView:
    """Only who this node is."""
    ranks = tuple(worker.rank for worker in workers.ranks if worker.rank is not None)
    return NodeView(host=socket.gethostname(), ranks=ranks, world_size=workers.world_size)


def of_snapshot(workers: Workers, snapshot: Snapshot) -> NodeView:
    """Without the histories, which only need packing for other nodes."""
    since = time.time() - max(snapshot.seconds, snapshot.quiet) - _ERROR_SECONDS
    holding = [worker for worker in workers.ranks if _held_errors([worker], since)]
    return replace(
        in_brief(workers),
        attempt=workers.attempt,
        states=tuple(snapshot.states),
        held=tuple(_held_errors(holding, since)),
        is_held_by_pool=any(error.holder != "thread" for worker in holding for error in worker.errors),
        loaders=tuple(snapshot.loaders),
        waited=snapshot.seconds,
        waits_since=snapshot.waits_since,
        quiet=snapshot.quiet,
        has_all_callers=snapshot.has_all_callers,
        has_watchdog=any(worker.counters and worker.counters.uses_gpu for worker in workers.ranks),
    )


def _has_all_callers(workers: Workers) -> bool:
    """Whether rank 0 holds the store at which the ranks meet, and nobody but the ranks here is connected to it."""
    first = next((worker for worker in workers.ranks if worker.rank == 0), None)
    if first is None or first.store:
        return False
    try:
        sockets = {
            w.pid: w.process.net_connections("tcp") for w in workers.ranks if w.process and not w.gone_at
        }
    except psutil.Error:
        return False
    listening = {each.laddr.port for each in sockets.get(first.pid, ()) if each.laddr and not each.raddr}
    callers, called = set(), set()
    for pid, connections in sockets.items():
        for each in connections:
            if not (each.laddr and each.raddr):
                continue
            if pid == first.pid and each.laddr.port in listening:
                callers.add(each.raddr.port)
            else:
                called.add((pid, each.laddr.port))
    calls_itself = any((first.pid, port) in called for port in callers)  # which tells a store from gloo
    return calls_itself and callers <= {port for _, port in called}


def of_failure(workers: Workers, log: Reader, before: Snapshot) -> NodeView:
    """`before` is the last wait. It shows for whom the ranks that timed out had waited."""
    failures = _failures(workers, log)
    finished = _finished_ranks(workers)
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


def _failures(workers: Workers, log: Reader) -> list[RankState]:
    """Every error and death that bears on how the job's last attempt ended. `log` has that attempt's output."""
    main = [worker for worker in workers.current if _matters(worker, workers)]
    found = [state for worker in main for state in own_failures(worker)]
    # What a pool holds may have been dealt with, and a helper may fail harmlessly.
    if not any(strength(state) == Strength.DEFINITE for state in found):
        found += _held_errors(main)
    if not found:
        found = [state for worker in workers.current for state in own_failures(worker)]
        found += _held_errors(workers.current)
    # Ray's handler of SIGTERM aborts.
    found = failures_in_order(s for s in found if not (is_abort(s) and workers.follows_stop(s.at)))
    events = [event for launch in log.launches for event in launch.events]
    found = _with_printed_stack(events, found)
    found = [*_printed_only(events, found), *found]
    return [*found, *_stop_behind(found, workers)]


def _stop_behind(found: list[RankState], workers: Workers) -> list[RankState]:
    """The stop, if all failures came after it and none says so. Ranks lose their peers as a job goes down."""
    has_aborted = any(
        exits.is_abort(worker.exit_code) and workers.follows_stop(worker.gone_at)
        for worker in workers.current
    )
    if not (workers.stop and (found or has_aborted)) or any(state.cause == "job-stopped" for state in found):
        return []
    if not all(workers.follows_stop(state.at) for state in found):
        return []
    error = f"the job was sent {exits.signal_name(-workers.stop.number)}"
    # It comes last, so that a rank's own error on the way out still counts.
    at = max((state.at or 0 for state in found), default=workers.stop.at)
    return [RankState(process="the command", kind="raised", at=at, cause="job-stopped", error=error)]


def _held_errors(workers: Iterable[Worker], since: float = 0) -> list[RankState]:
    """The exceptions that pools and threads keep, unless they are older than `since` or their rank went on."""
    return [
        _raised(worker, error)
        for worker in workers
        for error in _distinct(worker)
        if error.is_held and error.time >= since and not _has_gone_on(worker, error)
    ]


def _has_gone_on(worker: Worker, error: Raised) -> bool:
    """A rank can run for a moment on what a thread that has just died had queued."""
    has_made_calls = error.issued is not None and worker.counters and worker.counters.issued > error.issued
    return bool(has_made_calls) and (
        error.holder != "thread" or worker.moved_at - error.time > _QUEUE_SECONDS
    )


def _current_states(workers: Workers, waits: Mapping[int, Wait], working: Collection[int]) -> list[RankState]:
    """What each rank does now, and each other process that waits in a collective or may hold the job up."""
    shown = [*workers.ranks, *(workers[pid] for pid in waits if workers[pid].rank is None)]
    has_live_rank = any(worker.gone_at is None for worker in workers.ranks)
    for driver in workers.drivers:
        is_serving = driver.obstacle is not None and driver.obstacle.kind == "requests"
        if driver.pid not in waits and driver.threads and (is_serving or not has_live_rank):
            shown.append(driver)
    return [_current(worker, waits.get(worker.pid), worker.pid in working) for worker in shown]


def _loader_workers(worker: Worker) -> list[RankState]:
    """The workers of this rank's data loaders that are fetching a batch, each with the rank's number."""
    process, found = RankState(process=f"a loader worker of rank {worker.rank}", rank=worker.rank), []
    for stack in worker.child_stacks:
        # Further out, a forked worker has only its parent's frames.
        inner = tuple(itertools.takewhile(lambda frame: not _FETCHER.search(frame.file), stack))
        if len(inner) < len(stack):
            found.append(live_state(process, inner, None))
    return found


def _finished_ranks(workers: Workers) -> list[RankState]:
    """The ranks that came to their end by themselves, before the launcher or a signal began to stop them."""
    deaths = (worker.gone_at for worker in workers.ranks if worker.exit_code and worker.gone_at)
    first_death = min(deaths, default=math.inf)
    finished = []
    for worker in workers.ranks:
        ended_at = worker.ended_at or (worker.gone_at if worker.exit_code == 0 else None)  # as by os._exit(0)
        is_clean = worker.exit_code in (None, 0, *_STOPPING_SIGNALS) and not worker.has_raised
        if is_clean and ended_at and ended_at < first_death and not workers.follows_stop(ended_at):
            finished.append(replace(_blank(worker), kind="finished"))
    return finished


def _blank(worker: Worker) -> RankState:
    host = None if worker.rank is None else socket.gethostname()
    return RankState(process=worker.name, rank=worker.rank, host=host, exit_code=worker.exit_code or None)


def _current(worker: Worker, wait: Wait | None, is_computing: bool) -> RankState:
    if worker.gone_at is not None:
        return _death(worker) or replace(_blank(worker), kind="finished")
    # The wait may be in another thread than the main one.
    stack = next((each for each in worker.threads if wait and waiting_in(each) == wait), None)
    state = live_state(_blank(worker), stack or worker.telling_stack, wait, is_computing)
    obstacle = worker.obstacle
    if obstacle and not is_computing and (not wait or obstacle.kind in ("stopped", "store-key")):
        if obstacle.kind == "stopped":  # whatever call it is in, it waits for nobody
            return replace(state, kind="idle", collective=None, obstacle=obstacle)
        return replace(state, obstacle=obstacle)
    saved = worker.history if wait else None
    state = replace(state, handling=saved.handling) if saved else state
    if (
        state.collective and not state.collective.name and saved and saved.history.unfinished
    ):  # its stack does not say what it waits for
        call, sequence, *_ = saved.history.unfinished[0]
        return replace(state, collective=replace(state.collective, name=call.name, sequence=sequence))
    return state


def _matters(worker: Worker, workers: Workers) -> bool:
    """Whether it is a rank, a launcher or the job's first process, and not just a helper of theirs."""
    parent = workers.parent_of(worker)
    if worker.rank is not None or worker.is_launcher or parent is None:
        return True
    return bool(worker.identity.torch) and parent.rank is None


def own_failures(worker: Worker) -> Iterator[RankState]:
    yield from (_raised(worker, error) for error in _distinct(worker) if not error.is_held)
    if worker.gone_at is not None and (death := _death(worker)):
        yield death


def _distinct(worker: Worker) -> Iterable[Raised]:
    """Several hooks can see one exception."""
    return {error.error: error for error in reversed(worker.errors)}.values()


def _raised(worker: Worker, error: Raised) -> RankState:
    if error.error.startswith(_WRAPPERS):
        cause: str | None = "noise-child-failed-wrapper"
    else:
        entry = matching.for_jobs().in_text(error.error, error.traceback)
        cause = entry.id if entry else None
    return replace(
        _blank(worker),
        kind="raised",
        attempt=worker.identity.attempt or 0,
        at=error.time,
        cause=cause,
        error=error.error,
        stage="in a background thread" if error.holder == "thread" else "",
        frames=stacks.without_harness(stacks.parse(error.traceback)),
        stack=stacks.text_without_harness(error.traceback),
    )


def _death(worker: Worker) -> RankState | None:
    """How a process that has gone came to its end, unless it finished or was stopped."""
    state, code = replace(_blank(worker), at=worker.gone_at), worker.exit_code
    dump = worker.records.text(worker.pid, record.CRASH)
    if (crash := stacks.CRASH_HEADING.search(dump)) and not worker.ended_at:
        return replace(
            _with_stack(state, stacks.parse(dump)),
            kind="crashed",
            at=worker.records.path(worker.pid, record.CRASH).stat().st_mtime,
            cause="worker-crashed",
            is_doubtful=exits.is_abort(code) or "Aborted" in crash[0],
            error=crash[0],
        )
    if worker.has_raised or code in _STOPPING_SIGNALS:
        return None
    if code is not None and exits.kind_of(code) == "crashed" and not exits.is_abort(code):
        # It ran on to its crash, so a stack from before that would point at an innocent line.
        return replace(state, kind="crashed", cause="worker-crashed")
    if code is not None and code < 0:
        if exits.cause_of(code) == "worker-killed" and worker.gauge:
            memory = worker.gauge.at_death()
            state = replace(state, memory=memory, is_oom_kill=bool(memory.oom_kills))
        return replace(
            _with_last_stack(state, worker),
            kind=exits.kind_of(code),
            cause=exits.cause_of(code) or "worker-crashed",
            is_doubtful=exits.is_abort(code),
        )
    if code and worker.rank is not None:
        return replace(state, kind="exited", cause="worker-exited")
    if code is None and worker.rank is not None and not worker.ended_at:
        return replace(
            _with_last_stack(state, worker), kind="vanished", cause="worker-exited", is_doubtful=True
        )
    return None


def _with_last_stack(state: RankState, worker: Worker) -> RankState:
    """A process that was killed has left none, but it may have been looked at while it stood still."""
    if not (worker.stack and worker.gone_at):
        return state
    return replace(
        _with_stack(state, worker.stack), stack_age=max(round(worker.gone_at - worker.looked_at), 1)
    )


def _with_stack(state: RankState, stack: stacks.Stack) -> RankState:
    frames = stacks.without_harness(stack)
    return replace(state, frames=frames, stack=stacks.as_text(frames))


def _with_printed_stack(events: list[Event], recorded: list[RankState]) -> list[RankState]:
    """torch's `@record` and pytest point faulthandler at stderr, where a dump does not say whose it is."""
    crashes = [state for state in recorded if state.kind == "crashed" and not state.error]
    dumps = [event for event in events if stacks.CRASH_HEADING.search(event.text) and event.stack]
    if len(crashes) != 1 or sum(dump.count for dump in dumps) != 1:
        return recorded
    crash = replace(_with_stack(crashes[0], stacks.parse(dumps[0].stack)), stack_age=0)
    return [crash if state is crashes[0] else state for state in recorded]


def _printed_only(events: list[Event], recorded: list[RankState]) -> list[RankState]:
    """Native code says why it aborts only on stderr. That counts if the agents saw nothing definite."""
    best = min(recorded, key=strength, default=None)
    if best and strength(best) == Strength.DEFINITE and best.cause != "worker-exited":
        return []
    printed = []
    for state in (log_states.state_of(event) for event in events if event.fate <= Fate.UNCAUGHT):
        if not state.cause or strength(state) > Strength.VAGUE:
            continue
        # On Windows a process's exit code may be unknown, and then only its dump shows that it crashed.
        is_unseen_crash = state.kind == "crashed" and state.stack and not recorded
        if state.kind != "raised" and not is_unseen_crash:
            continue
        if best and state.rank in (None, best.rank):  # the process that died has printed it
            state = replace(state, process=best.process, rank=best.rank)
            state = state if state.stack else replace(state, frames=best.frames, stack=best.stack)
        host = None if state.rank is None else socket.gethostname()
        printed.append(replace(state, host=host, file=None, line=None))
    return printed
