"""From what the agents recorded to the ranks' states."""

import itertools
import math
import re
import socket
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from diagdist.agent import record
from diagdist.agent.record import Raised
from diagdist.blame import exits
from diagdist.blame.failures import Strength, failures_in_order, strength
from diagdist.blame.waits import Wait, live_state, waiting_in
from diagdist.causes import matching
from diagdist.logs import states as log_states
from diagdist.logs.events import Event
from diagdist.logs.reader import Reader
from diagdist.observe.workers import Worker, Workers
from diagdist.report import stacks
from diagdist.report.model import RankState

_STOPPING_SIGNALS = (-15, -2, -1)  # how launchers and people end the other ranks
_QUEUE_SECONDS = 10
_FETCHER = re.compile(r"torch[\\/]utils[\\/]data[\\/]_utils[\\/]fetch\.py$")
_WRAPPERS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")


def failures(workers: Workers, log: Reader) -> list[RankState]:
    """Every error and death that bears on how the job's last attempt ended. `log` has that attempt's output."""
    main = [worker for worker in workers.current if _matters(worker, workers)]
    found = [state for worker in main for state in own_failures(worker)]
    # What a pool holds may have been dealt with, and a helper may fail harmlessly.
    if not any(strength(state) == Strength.DEFINITE for state in found):
        found += held_errors(main)
    if not found:
        found = [state for worker in workers.current for state in own_failures(worker)]
        found += held_errors(workers.current)
    found = failures_in_order(found)
    found = [*_printed_only(list(log.events), found), *found]
    return [*found, *_stop_behind(found, workers)]


def _stop_behind(found: list[RankState], workers: Workers) -> list[RankState]:
    """The stop, if all failures came after it and none says so. Ranks lose their peers as a job goes down."""
    if not (workers.stop and found) or any(state.cause == "job-stopped" for state in found):
        return []
    if not all(workers.follows_stop(state.at) for state in found):
        return []
    error = f"the job was sent {exits.signal_name(-workers.stop.number)}"
    # It comes last, so that a rank's own error on the way out still counts.
    at = max(state.at or 0 for state in found)
    return [RankState(process="the command", kind="raised", at=at, cause="job-stopped", error=error)]


def held_errors(workers: Iterable[Worker], since: float = 0) -> list[RankState]:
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


def snapshot(workers: Workers, waits: Mapping[int, Wait], working: Collection[int]) -> list[RankState]:
    """What each rank does now, and each other process that waits in a collective."""
    shown = [*workers.ranks, *(workers[pid] for pid in waits if workers[pid].rank is None)]
    return [_current(worker, waits.get(worker.pid), worker.pid in working) for worker in shown]


def loader_workers(worker: Worker) -> list[RankState]:
    """The workers of this rank's data loaders that are fetching a batch, each with the rank's number."""
    process, found = RankState(process=f"a loader worker of rank {worker.rank}", rank=worker.rank), []
    for stack in worker.child_stacks:
        # Further out, a forked worker has only its parent's frames.
        inner = tuple(itertools.takewhile(lambda frame: not _FETCHER.search(frame.file), stack))
        if len(inner) < len(stack):
            found.append(live_state(process, inner, None))
    return found


def finished_ranks(workers: Workers) -> list[RankState]:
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
    stack = next((each for each in worker.threads if wait and waiting_in(each) == wait), worker.stack)
    state = live_state(_blank(worker), stack, wait, is_computing)
    saved = worker.history if wait and not wait.call.name else None
    if state.collective and saved and saved.history.unfinished:  # its stack does not say what it waits for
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
    if code is not None and code < 0:
        return replace(
            _with_stack(state, worker.stack),
            kind=exits.kind_of(code),
            cause=exits.cause_of(code) or "worker-crashed",
            is_doubtful=exits.is_abort(code),
        )
    if code and worker.rank is not None:
        return replace(state, kind="exited", cause="worker-exited")
    if code is None and worker.rank is not None and not worker.ended_at:
        return replace(
            _with_stack(state, worker.stack), kind="vanished", cause="worker-exited", is_doubtful=True
        )
    return None


def _with_stack(state: RankState, stack: stacks.Stack) -> RankState:
    frames = stacks.without_harness(stack)
    return replace(state, frames=frames, stack=stacks.as_text(frames))


def _printed_only(events: list[Event], recorded: list[RankState]) -> list[RankState]:
    """Native code says why it aborts only on stderr. That counts if the agents saw nothing definite."""
    best = min(recorded, key=strength, default=None)
    if best and strength(best) == Strength.DEFINITE and best.cause != "worker-exited":
        return []
    printed = []
    for state in map(log_states.state_of, events):
        if not state.cause or state.kind != "raised" or strength(state) > Strength.VAGUE:
            continue
        if best and state.rank in (None, best.rank):  # the process that died has printed it
            state = replace(state, process=best.process, rank=best.rank)
            state = state if state.stack else replace(state, frames=best.frames, stack=best.stack)
        host = None if state.rank is None else socket.gethostname()
        printed.append(replace(state, host=host, file=None, line=None))
    return printed
