"""Each rank's pace, from its count of collectives, and a rank that the others wait for at step after step."""

import math
import os
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from diagdist.agent.record import TICK_SECONDS, Counters, Request
from diagdist.blame import frameworks
from diagdist.blame.waits import waiting_in
from diagdist.model import stacks
from diagdist.model.report import Frame
from diagdist.observe.workers import Worker, Workers
from diagdist.processes import live_stacks

MIN_SHARE = 0.4  # of the job's time
MIN_WAITS = 5  # one long wait is a download or an evaluation, not a slow rank
_JOIN_FILE = os.path.join("distributed", "algorithms", "join.py")
_STANDARD_DEVIATIONS = 3
_RATE_MOMENTS, _SHARE_MOMENTS = 10, 60
_MAX_LOOKS = 20  # at where one suspect is


@dataclass(frozen=True, kw_only=True)
class Straggler:
    ranks: tuple[int, ...]  # the slowest first, of which the other fields tell
    share: float  # of the time in which the others waited for it
    waits: int
    places: list[tuple[Frame, float]]  # where it was meanwhile, with each one's share
    is_saving: bool  # for most of that time


class _Moment(NamedTuple):
    at: float
    issued: int
    is_waiting: bool | None


@dataclass
class _Tally:
    awaited: int = 0  # moments at which most other ranks were ahead, and it was not
    waiting: int = 0  # the other way round
    waits: int = 0
    last_issued: int | None = None
    looks: int = 0
    # Looks at which it was not at fault: it waited for its own GPU, or the others had run out of inputs.
    excused: int = 0
    saving: int = 0
    functions: Counter[tuple[str, str]] = field(default_factory=Counter)
    frames: dict[tuple[str, str], Frame] = field(default_factory=dict)


class Stragglers:
    def __init__(self) -> None:
        self._moments = 0
        self._tallies: dict[int, _Tally] = {}
        self._last: dict[int, Counters] = {}
        self._moments_of: dict[int, deque[_Moment]] = {}  # by process id

    def pace_of(self, pid: int) -> tuple[float | None, float | None]:
        """Its calls a second, and the share of its time in which it waited for other ranks, if they are known."""
        moments = list(self._moments_of.get(pid, ()))
        recent = moments[-_RATE_MOMENTS:]
        seconds = recent[-1].at - recent[0].at if recent else 0
        known = [moment.is_waiting for moment in moments if moment.is_waiting is not None]
        rate = (recent[-1].issued - recent[0].issued) / seconds if seconds else None
        return rate, sum(known) / len(known) if known else None

    def observe(self, workers: Workers, waits: Collection[int]) -> None:
        """`waits` are the processes that are known to wait."""
        self._note_pace(workers, waits)
        ranks = {worker.rank: worker for worker in workers.ranks if worker.rank is not None}
        counts = {rank: w.counters for rank, w in ranks.items() if w.counters and w.gone_at is None}
        # The stages of a pipeline wait for each other by design.
        if len(ranks) < 2 or len(counts) < len(ranks) or any(each.messages for each in counts.values()):
            return
        before, self._last = self._last, counts
        ticks = {each.at // TICK_SECONDS for each in counts.values()}
        if len(ticks) > 1 or before.keys() != counts.keys() or before == counts:
            return
        self._moments += 1
        ahead = {rank for rank in counts if _is_ahead(counts[rank], before[rank], list(counts.values()))}
        for rank, worker in ranks.items():
            tally = self._tallies.setdefault(rank, _Tally())
            if rank in ahead:
                tally.waiting += 1
            elif 2 * len(ahead) > len(ranks) - 1:
                self._count_delay(tally, worker, counts[rank], ranks[min(ahead)])

    def _note_pace(self, workers: Workers, waits: Collection[int]) -> None:
        counts = {w.pid: w.counters for w in workers.ranks if w.counters and w.gone_at is None}
        self._moments_of = {pid: self._moments_of.get(pid) or deque(maxlen=_SHARE_MOMENTS) for pid in counts}
        for pid, own in counts.items():
            moments, is_waiting = self._moments_of[pid], None
            peers = [each for each in counts.values() if each.at // TICK_SECONDS == own.at // TICK_SECONDS]
            if pid in waits:
                is_waiting = True
            elif len(peers) > 1 and moments:
                is_waiting = _is_ahead(own, moments[-1], peers)
            moments.append(_Moment(own.at, own.issued, is_waiting))

    def worst(self) -> Straggler | None:
        ranks = [rank for rank, tally in self._tallies.items() if self._is_straggler(tally)]
        if not ranks:
            return None
        ranks.sort(key=lambda rank: -self._tallies[rank].awaited)
        tally = self._tallies[ranks[0]]
        seen = tally.functions.total()
        places = [(tally.frames[key], count / seen) for key, count in tally.functions.most_common(3)]
        return Straggler(
            ranks=tuple(ranks),
            share=tally.awaited / self._moments,
            waits=tally.waits,
            places=places,
            is_saving=2 * tally.saving > tally.looks,
        )

    def _is_straggler(self, tally: _Tally) -> bool:
        lead = tally.awaited - tally.waiting
        is_no_chance = lead >= _STANDARD_DEVIATIONS * math.sqrt(tally.awaited + tally.waiting)
        return self._is_suspect(tally) and is_no_chance and 2 * tally.excused <= tally.looks

    def _is_suspect(self, tally: _Tally) -> bool:
        return tally.waits >= MIN_WAITS and tally.awaited - tally.waiting >= MIN_SHARE * self._moments

    def _count_delay(self, tally: _Tally, worker: Worker, counters: Counters, waiter: Worker) -> None:
        tally.awaited += 1
        if counters.issued != tally.last_issued:
            tally.waits, tally.last_issued = tally.waits + 1, counters.issued
        if self._is_suspect(tally) and tally.looks < _MAX_LOOKS:
            tally.looks += 1
            _look_at(tally, worker, counters, waiter)


def _is_ahead(own: Counters, before: Counters | _Moment, everyone: list[Counters]) -> bool:
    """Whether it has issued a call that another has not, by more than the time between their counts explains."""
    rate = (own.issued - before.issued) / max(own.at - before.at, TICK_SECONDS)
    return any(own.lead_over(other) > 2 * rate * max(own.at - other.at, 0) for other in everyone)


def _look_at(tally: _Tally, worker: Worker, counters: Counters, waiter: Worker) -> None:
    found = live_stacks.from_outside([worker.pid, waiter.pid])
    stack, waiters_stack = (() if isinstance(threads, str) else threads[0] for threads in found.values())
    tally.saving += frameworks.is_saving(stack)
    if any(frame.file.endswith(_JOIN_FILE) for frame in waiters_stack):
        tally.excused += 1
    elif counters.uses_gpu:
        worker.records.ask(Request.STATUS)
        # A rank that is behind and has a call pending waits for its GPU, as all do. So may one that does not say.
        tally.excused += counters.status is None or counters.status.is_pending
    frame = None if waiting_in(stack) else stacks.own_frame(stack)
    if frame:
        tally.functions[frame.file, frame.function] += 1
        tally.frames[frame.file, frame.function] = frame
