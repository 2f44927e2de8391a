"""From the events of some logs to the ranks' states: which events count, and whose they are."""

import bisect
import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from diagdist import causes
from diagdist.blame.failures import Strength, error_key, is_victim, strength
from diagdist.causes import matching
from diagdist.logs.events import Event
from diagdist.logs.reader import Reader
from diagdist.model import stacks
from diagdist.model.report import Kind, RankState

_NEAR_LINES = 60
_LAST_LINES = 300  # of a log that shows no progress after an error
_PERSISTENT = 3  # a warning that comes this often in a row is a retry that does not succeed
_WRAPPER = "noise-child-failed-wrapper"
_KINDS: dict[str | None, Kind] = {
    "worker-killed": "killed",
    "worker-crashed": "crashed",
    "worker-exited": "exited",
    _WRAPPER: "exited",
}
_IMPORT_ERROR = re.compile("ImportError|ModuleNotFoundError")
_OOM = re.compile(r"(?i)(?<![a-z])oom|out[ _]of[ _]memory")
_ABORT = re.compile(r"-6\b|SIGABRT|Aborted|terminate called")
# An exception gives 1, argparse and a missing script 2, and a shell's report of a signal 129 or more.
_CHOSEN_EXIT = re.compile(r"(exitcode *: |exit code |return code = )([3-9]|[1-9]\d|1[01]\d)\b")


def counting_events(readers: Sequence[Reader]) -> list[Event]:
    """The events that bear on how the job ended."""
    has_failed = any(_is_failure(event) for reader in readers for event in reader.events)
    return [event for reader in readers for event in _that_count(reader, has_failed)]


def states_of(events: Sequence[Event], readers: Sequence[Reader]) -> list[RankState]:
    """A state for each event, and one for each rank that a launcher's summary shows to exist."""
    states = _with_collectives([state_of(event) for event in events if not event.is_diagnosis], readers)
    # `diagdist run` saw more than the log shows, so its verdict wins a tie.
    verdicts = [_with_traceback(state_of(event), states) for event in events if event.is_diagnosis]
    listed = {rank for reader in readers for rank in reader.launcher.failed}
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
        is_doubtful=event.is_fatal != "yes" or _usually_follows(event),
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


def _with_collectives(failures: Sequence[RankState], readers: Sequence[Reader]) -> list[RankState]:
    """The failures with the calls at which they happened, and what torch's numbers say of the other ranks."""
    if all(strength(state) == Strength.NOISE for state in failures):
        return list(failures)
    seen = {rank: state for reader in readers for rank, state in reader.collectives.seen.items()}
    calls = {rank: state.collective for rank, state in seen.items() if state.kind == "waiting"}
    calls |= {rank: call for reader in readers for rank, call in reader.collectives.timed_out.items()}
    states = [
        replace(state, collective=calls[state.rank]) if state.rank in calls and is_victim(state) else state
        for state in failures
    ]
    if busy := next((reader.collectives.busy for reader in readers if reader.collectives.busy), None):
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


def _is_failure(event: Event) -> bool:
    return event.is_fatal == "yes" and strength(state_of(event)) != Strength.NOISE


def _that_count(reader: Reader, has_failed: bool) -> list[Event]:
    """An error that the job may have outlived counts only if the log ends, or the job fails, after it."""
    log, kept = _Surroundings(reader, has_failed), []
    for event in log.events:
        reader.launcher.settle(event)
        if event.is_fatal == "yes":
            kept.append(event)
        elif log.confirms(event):
            kept.append(replace(event, is_fatal="yes"))
        elif log.leaves_in_doubt(event):
            kept.append(event)
    _find_restarts(kept)
    _name_untagged_worker(kept, reader)
    return kept


class _Surroundings:
    """What the rest of a log says about an error that may have been caught."""

    def __init__(self, reader: Reader, has_failed: bool) -> None:
        self.events, self._lines, self._has_failed = list(reader.events), reader.lines, has_failed
        self._last_progress = reader.ending.last_progress
        self._failures: list[int] = []
        self._last_unsure, self._has_definite_error = 0, False
        end = max(self._last_progress, self._lines - _LAST_LINES)
        for event in self.events:
            if _is_failure(event) or (event.is_fatal == "if-last" and event.cause and event.last_line >= end):
                self._failures.append(event.line or 0)
            if event.is_fatal == "perhaps":
                self._last_unsure = max(self._last_unsure, event.last_line)
            if event.is_exception and strength(state_of(event)) == Strength.DEFINITE:
                self._has_definite_error = True

    def confirms(self, event: Event) -> bool:
        if event.is_fatal == "perhaps":
            if self._is_near_failure(event) or self._lines - event.last_line <= _NEAR_LINES:
                return True
            is_only_candidate = self._has_failed and not self._has_definite_error
            is_last = self._last_unsure <= event.last_line + _NEAR_LINES
            return is_last and (is_only_candidate or self._is_last_word(event))
        if event.is_fatal == "if-last" and self._is_last_word(event):
            if self._has_definite_error or self._last_unsure > self._last_progress:
                return False
            # Libraries print the errors of optional imports as they start.
            return bool(
                event.cause or (event.is_exception and event.stack and not _IMPORT_ERROR.match(event.text))
            )
        if _is_nccls_reason(event) and self._is_near_failure(event):
            return True
        return _is_persistent(event) and not _is_outlived(event, self._failures)

    def leaves_in_doubt(self, event: Event) -> bool:
        if event.is_fatal == "perhaps":
            return False
        if self._is_near_failure(event):
            return True
        if event.is_fatal == "if-last":
            return self._is_last_word(event)
        return self._lines - event.last_line <= 2 and bool(event.stack or event.cause)

    def _is_near_failure(self, event: Event) -> bool:
        following = bisect.bisect_left(self._failures, event.last_line)
        return following < len(self._failures) and self._failures[following] - event.last_line <= _NEAR_LINES

    def _is_last_word(self, event: Event) -> bool:
        if event.last_line < self._last_progress:
            return False
        return self._is_near_failure(event) or self._lines - event.last_line <= _LAST_LINES


def _is_nccls_reason(event: Event) -> bool:
    """NCCL gives the reason for a failure as a warning."""
    return "NCCL WARN" in event.text and matching.is_definite(event.cause)


def _is_persistent(event: Event) -> bool:
    is_survivable = event.cause is None or causes.catalogue()[event.cause].is_survivable
    return not is_survivable and not event.is_exception and event.count >= _PERSISTENT


def _is_outlived(event: Event, failures: Sequence[int]) -> bool:
    return (
        " INFO" in event.text
        or "Waiting" in event.text
        or bool(failures and failures[-1] > event.last_line + _NEAR_LINES)
    )


def _find_restarts(events: Sequence[Event]) -> None:
    """Only a restart brings new workers after the launcher has reported a failure and before it gives up."""
    is_restarting = False
    for event in events:
        if "failed (exitcode" in event.text or "ChildFailedError" in event.text:
            is_restarting = "failed (exitcode" in event.text
        elif is_restarting:
            event.attempt = 1


def _name_untagged_worker(events: Sequence[Event], reader: Reader) -> None:
    """Old torch does not tag tracebacks. If the launcher saw one rank fail, the one traceback is that rank's."""
    failed = set(reader.launcher.failed) or {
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
        reader.launcher.settle(untagged[0])
