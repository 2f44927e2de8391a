"""From the events of a launch to the ranks' states."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from diagdist.blame.failures import Strength, error_key, is_victim, strength
from diagdist.logs.events import Event
from diagdist.logs.launches import Launch
from diagdist.model import stacks
from diagdist.model.report import Kind, RankState

_WRAPPER = "noise-child-failed-wrapper"
_KINDS: dict[str | None, Kind] = {
    "worker-killed": "killed",
    "worker-crashed": "crashed",
    "worker-exited": "exited",
    _WRAPPER: "exited",
}
_OOM = re.compile(r"(?i)(?<![a-z])oom|out[ _]of[ _]memory")
_ABORT = re.compile(r"-6\b|SIGABRT|Aborted|terminate called")
# An exception gives 1, argparse and a missing script 2, and a shell's report of a signal 129 or more.
_CHOSEN_EXIT = re.compile(r"(exitcode *: |exit code |return code = )([3-9]|[1-9]\d|1[01]\d)\b")


def counting_events(launches: Sequence[Launch]) -> list[Event]:
    """The events that bear on how the job ended, with their global ranks. Each launch is from another log."""
    has_failed, found = any(launch.has_failed for launch in launches), []
    for launch in launches:
        for event in launch.events:
            launch.launcher.settle(event)
        events = list(launch.counting_events(has_failed))
        _find_restarts(events)
        _name_untagged_worker(events, launch)
        found += events
    return found


def states_of(events: Sequence[Event], launches: Sequence[Launch]) -> list[RankState]:
    """A state for each event, and one for each rank that a launcher's summary shows to exist."""
    states = _with_collectives([state_of(event) for event in events if not event.is_diagnosis], launches)
    # `diagdist run` saw more than the log shows, so its verdict wins a tie.
    verdicts = [_with_traceback(state_of(event), states) for event in events if event.is_diagnosis]
    listed = {rank for launch in launches for rank in launch.launcher.failed}
    return [
        *verdicts,
        *_with_ranks_of_deaths(states),
        *(RankState(process=f"rank {rank}", rank=rank) for rank in listed),
    ]


def state_of(event: Event) -> RankState:
    state = RankState(
        process="the job" if event.rank is None else f"rank {event.rank}",
        kind=_KINDS.get(event.cause, "raised"),
        rank=event.rank,
        host=event.host,
        cause=event.cause,
        is_doubtful=event.is_doubtful or _usually_follows(event),
        may_be_caught=event.may_be_caught,
        error=event.text,
        attempt=event.attempt,
        is_oom_kill=event.cause == "worker-killed" and bool(_OOM.search(event.text)),
        frames=_frames(event.stack),
        file=event.file,
        line=event.line,
        stack=event.stack,
    )
    if event.cause == _WRAPPER and event.rank is not None and _CHOSEN_EXIT.search(event.text):
        return replace(state, cause="worker-exited", is_doubtful=True)
    return state


@functools.lru_cache(maxsize=256)
def _frames(stack: str) -> stacks.Stack:
    return stacks.parse(stack)


def _with_collectives(failures: Sequence[RankState], launches: Sequence[Launch]) -> list[RankState]:
    """The failures with the calls at which they happened, and what torch's numbers say of the other ranks."""
    if all(strength(state) == Strength.NOISE for state in failures):
        return list(failures)
    seen = {rank: state for launch in launches for rank, state in launch.collectives.seen.items()}
    calls = {rank: state.collective for rank, state in seen.items() if state.kind == "waiting"}
    calls |= {rank: call for launch in launches for rank, call in launch.collectives.timed_out.items()}
    states = [
        replace(state, collective=calls[state.rank]) if state.rank in calls and is_victim(state) else state
        for state in failures
    ]
    if busy := next((launch.collectives.busy for launch in launches if launch.collectives.busy), None):
        # Work that one rank does for all is rank 0's by custom.
        states.append(busy if 0 in calls else replace(busy, process="rank 0", rank=0))
    return [*states, *seen.values()]


def _usually_follows(event: Event) -> bool:
    """An abort follows a message that says more, and srun kills the remaining tasks of a job that has failed."""
    if event.cause == "worker-crashed":
        return bool(_ABORT.search(event.text))
    return event.cause == "worker-killed" and event.text.rpartition(": ")[2] == "Killed"


def _with_traceback(verdict: RankState, states: Sequence[RankState]) -> RankState:
    """The rank's own traceback says more than the line that `diagdist run` quoted from it."""
    for state in states:
        is_same = state.rank in (None, verdict.rank) and error_key(state) == error_key(verdict)
        if is_same and state.kind == "raised" and state.stack:
            return replace(state, process=verdict.process, rank=verdict.rank, host=verdict.host)
    return verdict


def _with_ranks_of_deaths(states: Sequence[RankState]) -> list[RankState]:
    """A dying process does not say its rank. The launcher, which reports the same death later, does."""
    named = {(state.cause, state.file): state for state in reversed(states) if state.rank is not None}
    completed = []
    for state in states:
        later = named.get((state.cause, state.file))
        if later and state.rank is None and state.kind in ("killed", "crashed"):
            completed.append(replace(state, process=later.process, rank=later.rank, host=later.host))
        else:
            completed.append(state)
    return completed


def _find_restarts(events: Sequence[Event]) -> None:
    """Only a restart brings new workers after the launcher has reported a failure and before it gives up."""
    is_restarting = False
    for event in events:
        if "failed (exitcode" in event.text or "ChildFailedError" in event.text:
            is_restarting = "failed (exitcode" in event.text
        elif is_restarting:
            event.attempt = 1


def _name_untagged_worker(events: Sequence[Event], launch: Launch) -> None:
    """Old torch does not tag tracebacks. If the launcher saw one rank fail, the one traceback is that rank's."""
    failed = set(launch.launcher.failed) or {
        e.rank for e in events if "failed (exitcode" in e.text and e.rank is not None
    }
    raised = [
        e
        for e in events
        if e.is_exception and e.cause != _WRAPPER and not re.search(r"elastic[\\/]agent", e.stack)
    ]
    untagged = [event for event in raised if event.rank is None and event.cause != "peer-exited"]
    suspects = failed - {event.rank for event in raised}
    has_untagged_victim = any(event.rank is None and event.cause == "peer-exited" for event in raised)
    if len(suspects) == 1 and len(untagged) == 1 and untagged[0].count == 1 and not has_untagged_victim:
        untagged[0].rank = suspects.pop()
        launch.launcher.settle(untagged[0])
