"""Find a rank that the others wait for at step after step, from the ranks' counts of collectives."""

import math
from collections import Counter
from dataclasses import dataclass, field

from diagdist.agent.record import TICK_SECONDS, Counters, Request
from diagdist.blame.waits import waiting_in
from diagdist.model import stacks
from diagdist.model.report import Frame
from diagdist.observe.workers import Worker, Workers
from diagdist.processes import live_stacks

MIN_SHARE = 0.4  # of the job's time
MIN_WAITS = 5  # one long wait is a download or an evaluation, not a slow rank
_STANDARD_DEVIATIONS = 3
_MAX_LOOKS = 20  # at where one suspect is


@dataclass(frozen=True, kw_only=True)
class Straggler:
    ranks: tuple[int, ...]  # the slowest first, of which the other fields tell
    share: float  # of the time in which the others waited for it
    waits: int
    places: list[tuple[Frame, float]]  # where it was meanwhile, with each one's share


@dataclass
class _Tally:
    awaited: int = 0  # moments at which most other ranks were ahead, and it was not
    waiting: int = 0  # the other way round
    waits: int = 0
    last_issued: int | None = None
    looks: int = 0
    own_waits: int = (
        0  # looks at which it waited itself. With a GPU, the rank that fetches a value falls behind.
    )
    functions: Counter[tuple[str, str]] = field(default_factory=Counter)
    frames: dict[tuple[str, str], Frame] = field(default_factory=dict)


class Stragglers:
    def __init__(self) -> None:
        self._moments = 0
        self._tallies: dict[int, _Tally] = {}
        self._last: dict[int, Counters] = {}

    def observe(self, workers: Workers) -> None:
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
                self._count_delay(tally, worker, counts[rank])

    def worst(self) -> Straggler | None:
        ranks = [rank for rank, tally in self._tallies.items() if self._is_straggler(tally)]
        if not ranks:
            return None
        ranks.sort(key=lambda rank: -self._tallies[rank].awaited)
        tally = self._tallies[ranks[0]]
        seen = tally.functions.total()
        places = [(tally.frames[key], count / seen) for key, count in tally.functions.most_common(3)]
        return Straggler(
            ranks=tuple(ranks), share=tally.awaited / self._moments, waits=tally.waits, places=places
        )

    def _is_straggler(self, tally: _Tally) -> bool:
        lead = tally.awaited - tally.waiting
        is_no_chance = lead >= _STANDARD_DEVIATIONS * math.sqrt(tally.awaited + tally.waiting)
        return self._is_suspect(tally) and is_no_chance and 2 * tally.own_waits <= tally.looks

    def _is_suspect(self, tally: _Tally) -> bool:
        return tally.waits >= MIN_WAITS and tally.awaited - tally.waiting >= MIN_SHARE * self._moments

    def _count_delay(self, tally: _Tally, worker: Worker, counters: Counters) -> None:
        tally.awaited += 1
        if counters.issued != tally.last_issued:
            tally.waits, tally.last_issued = tally.waits + 1, counters.issued
        if self._is_suspect(tally) and tally.looks < _MAX_LOOKS:
            tally.looks += 1
            _look_at(tally, worker, counters)


def _is_ahead(own: Counters, before: Counters, everyone: list[Counters]) -> bool:
    """Whether it has issued a call that another has not, by more than the time between their counts explains."""
    rate = (own.issued - before.issued) / max(own.at - before.at, TICK_SECONDS)
    return any(own.lead_over(other) > 2 * rate * max(own.at - other.at, 0) for other in everyone)


def _look_at(tally: _Tally, worker: Worker, counters: Counters) -> None:
    threads = live_stacks.from_outside([worker.pid])[worker.pid]
    stack = () if isinstance(threads, str) else threads[0]
    if counters.uses_gpu:
        worker.records.ask(Request.STATUS)
        # A rank that is behind and has a call pending waits for its GPU, as all do. So may one that does not say.
        tally.own_waits += counters.status is None or counters.status.is_pending
    frame = None if waiting_in(stack) else stacks.own_frame(stack)
    if frame:
        tally.functions[frame.file, frame.function] += 1
        tally.frames[frame.file, frame.function] = frame
