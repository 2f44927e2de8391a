"""What a log can show: lines that the catalogue knows, and exceptions, each with whether it ended the job."""

import builtins
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from diagdist import causes
from diagdist.causes.matching import is_warning

MAX_KINDS = 2000  # of different errors. Any number of ranks can report each.
MAX_EVENTS = 200_000  # beyond this, a further rank's copy of an unknown exception is not kept
_TEXT_OF_A_COPY = 400
_UNCAUGHT = re.compile(r"\[rank\d+\]: $")
_NUMBER = re.compile(r"(?<![-\d])\d+")  # a negative one is an exit code, which tells deaths apart

# Did it end the job? "perhaps" needs a later failure to confirm it, "if-last" a log that shows no progress
# after it, and "unlikely" a failure just after it.
Fatality = Literal["yes", "perhaps", "if-last", "unlikely"]
RankIs = Literal["global", "local", "task"]
MAX_FRAMES = 40
HANDLED = re.compile(
    r"(?i)retry|trying \d|ignor|fall(ing)? ?back|Logging error|skipping(?!.{0,3}tests)|continuing"
    r"|Waiting in store|\bWARN.*(fail|exception|could not|unable)"
)
_OUTERMOST = re.compile(r"in (<module>|_run_module_as_main|_bootstrap|_wrap)$")
_TAG = re.compile(r"\[\w+\]:|\(\w+ pid=[^)]*\)|<std\w+>|^[\w.-]*\d: ")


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


@dataclass(slots=True)
class Trace:
    """The traceback that one process is printing."""

    last_line: int = -1000
    column: int = 0
    frames: list[str] = field(default_factory=list)  # the last few
    rank: int | None = None  # if only its first line says so
    is_announced: bool = False  # by a "Traceback" line; IPython prints no frames that we can read
    is_handled: bool = False
    is_ignored: bool = False
    exception: Event | None = None  # the one that ended it
    chained_to: Event | None = None
    wrapper: Event | None = None  # the exception whose message this traceback is part of


def is_uncaught(prefix: str) -> bool:
    """torch adds this tag only in its hook for uncaught exceptions."""
    return bool(_UNCAUGHT.search(prefix[-20:]))


def of_message(entry: causes.Entry, line: str, position: int) -> Fatality:
    """For a line that the catalogue knows, and that is no exception."""
    if entry.role not in ("cause", "vague"):
        return "if-last" if entry.is_survivable else "yes"
    if " death signal" in line:  # the launcher logs its own end as a warning
        return "yes"
    if entry.is_survivable:
        return "unlikely" if HANDLED.search(line[:position].replace("NCCL WARN", "")) else "if-last"
    is_soft = (
        is_warning(line[:position]) or HANDLED.search(line) or (entry.generic and "NCCL WARN" not in line)
    )
    return "unlikely" if is_soft else "yes"


def of_exception(event: Event, entry: causes.Entry | None, prefix: str, trace: Trace, line: str) -> Fatality:
    if is_uncaught(prefix):
        return "yes"
    has_trace = bool(trace.frames or trace.is_announced)
    is_torchs = entry is not None and (
        not entry.generic or "torch" in event.stack or event.text.startswith(("RuntimeError", "torch."))
    )
    if trace.is_handled or (not has_trace and HANDLED.search(prefix)):
        return "unlikely"
    # A caught exception's traceback begins where it was caught.
    is_whole = has_trace and (
        not trace.frames or len(trace.frames) == MAX_FRAMES or bool(_OUTERMOST.search(trace.frames[0]))
    )
    if entry and is_torchs:
        was_logged = bool(re.search(r"[A-Za-z]{4}", _TAG.sub("", prefix))) or bool(
            trace.is_announced and not is_whole
        )
        return "if-last" if entry.is_survivable and was_logged and not is_whole else "yes"
    if is_whole:
        return "perhaps"
    return (
        "if-last"
        if has_trace or (_reads_as_exception(event.text, prefix) and not HANDLED.search(line))
        else "unlikely"
    )


def _reads_as_exception(text: str, prefix: str) -> bool:
    """Whether a line with no traceback names an exception, and not a metric such as `Test Error: 0.3`."""
    name, _, message = text.partition(":")
    if name == "SystemExit":
        return False
    if hasattr(builtins, name):
        return bool(message.strip()) or not prefix.strip() or prefix.endswith(("] ", ": "))
    if name == "Error" and prefix.strip()[-1:].isalpha():
        return False
    return bool(re.match(r" *[^\d\s.+-]", message)) and not re.match(r" *(nan|inf|None|tensor\()", message)
