"""What a log can show: lines that the catalogue knows, and exceptions."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

MAX_KINDS = 2000  # of different errors. Any number of ranks can report each.
MAX_EVENTS = 200_000  # beyond this, a further rank's copy of an unknown exception is not kept
_TEXT_OF_A_COPY = 400
_NUMBER = re.compile(r"(?<![-\d])\d+")  # a negative one is an exit code, which tells deaths apart

# Did it end the job? "perhaps" needs a later failure to confirm it, "if-last" a log that shows no progress
# after it, and "unlikely" a failure just after it.
Fatality = Literal["yes", "perhaps", "if-last", "unlikely"]
RankIs = Literal["global", "local", "task"]


@dataclass(slots=True)
class Event:
    cause: str | None  # None: an exception that the catalogue does not know
    text: str
    rank: int | None = None
    host: str | None = None
    file: str | None = None
    line: int | None = None
    stack: str = ""
    is_exception: bool = False
    is_diagnosis: bool = False  # by `diagdist run`, which saw more than the log shows
    is_fatal: Fatality = "yes"
    rank_is: RankIs = "global"
    local_rank: int | None = None  # if that is all that the log tells
    began_with: str = ""  # the first exception of its chain
    attempt: int = 0  # 1 if the launcher has restarted the job before it
    count: int = 1
    last_line: int = 0
    clock: tuple[float, ...] = ()  # the times of its first few lines, in seconds
    kind: Hashable = None  # equal for the same error on different ranks; set by `Events`


class Events:
    """A bounded collection, in which a rank's repeat only adds to a count."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, dict[tuple[int | None, RankIs], Event]] = {}
        self._size = 0
        self.latest: Event | None = None

    def __iter__(self) -> Iterator[Event]:
        events = (event for by_rank in self._kinds.values() for event in by_rank.values())
        return iter(sorted(events, key=lambda event: event.line or 0))

    def add(self, event: Event) -> Event:
        event.kind = _kind_of(event)
        if event.kind not in self._kinds and len(self._kinds) >= MAX_KINDS:
            self._thin_out()
        by_rank = self._kinds.setdefault(event.kind, {})
        if same := by_rank.get((event.rank, event.rank_is)):
            same.count, same.last_line = same.count + 1, event.last_line
            same.clock = (same.clock + event.clock)[:20]
            return same
        if first := next(iter(by_rank.values()), None):
            if self._size >= MAX_EVENTS and not event.cause:
                return event
            event.kind, event.text = first.kind, event.text[:_TEXT_OF_A_COPY]
            if event.stack == first.stack:
                event.stack = first.stack  # one copy serves thousands of ranks
        by_rank[event.rank, event.rank_is] = self.latest = event
        self._size += 1
        return event

    def discard(self, event: Event) -> None:
        by_rank = self._kinds.get(event.kind, {})
        if by_rank.pop((event.rank, event.rank_is), None):
            self._size -= 1
        if not by_rank:
            self._kinds.pop(event.kind, None)

    def _thin_out(self) -> None:
        """Keep the earliest kinds, the latest, and the first of each known cause."""
        seen: set[str | None] = {None}
        for place, (kind, by_rank) in enumerate(list(self._kinds.items())):
            cause = next(iter(by_rank.values())).cause
            if cause in seen and MAX_KINDS // 2 <= place < MAX_KINDS * 3 // 4:
                self._size -= len(self._kinds.pop(kind))
            seen.add(cause)


def _kind_of(event: Event) -> Hashable:
    gist: Hashable = None
    if event.is_exception or event.cause in (None, "worker-crashed", "noise-child-failed-wrapper"):
        # The message of an exception that ends in a colon is still to come.
        is_unfinished = event.is_exception and not event.cause and event.text.endswith(":")
        gist = event.line if is_unfinished else _NUMBER.sub("", event.text[:80])
    return event.cause, event.is_fatal, event.is_diagnosis, gist
