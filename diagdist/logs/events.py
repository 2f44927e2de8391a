"""What a log can show: lines that the catalogue knows, and exceptions, each with what it did to its process."""

import builtins
import enum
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


class Fate(enum.IntEnum):
    """What an error's own lines say of its process, from the surest death on."""

    FATAL = enum.auto()  # it died: the launcher, the kernel or torch's hook for uncaught exceptions says so
    UNCAUGHT = (
        enum.auto()
    )  # a traceback from the top of a program, or a known error that programs do not survive
    LOGGED = enum.auto()  # the program has printed it, and may or may not have gone on
    CAUGHT = enum.auto()  # its words say that it was dealt with


RankIs = Literal["global", "local", "task"]
MAX_FRAMES = 40
HANDLED = re.compile(
    r"(?i)retry|trying \d|ignor|fall(ing)? ?back|Logging error|skipping(?!.{0,3}tests)|continuing"
    r"|Waiting in store|\bWARN.*(fail|exception|could not|unable)"
)
_OUTERMOST = re.compile(r"in (<module>|_run_module_as_main|_bootstrap|_wrap)$")
_DEATHS = ("worker-killed", "worker-crashed")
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
    fate: Fate = Fate.FATAL
    is_from_child: bool = False  # of multiprocessing
    is_plumbing: bool = False  # of a library's own thread, as often at a job's end
    rank_is: RankIs = "global"
    local_rank: int | None = None  # if that is all that the log tells
    began_with: str = ""  # the first exception of its chain, if that is not this one
    ended_with: str = ""  # and the last
    attempt: int = 0  # 1 if the launcher has restarted the job before it
    count: int = 1
    last_line: int = 0
    clock: tuple[float, ...] = ()  # the times of its first few lines, in seconds
    kind: Hashable = None  # equal for the same error on different ranks; set by `Events`
    # These two say how far its launch had got when it last came.
    steps: int = 0
    output: int = 0
    recurs: bool = False  # the job made steps between two of its copies
    # These two are set once the log has been read.
    may_be_caught: bool = False
    is_doubtful: bool = False  # it counts only if nothing says more

    @property
    def gist(self) -> str:
        if self.is_exception or self.cause in (None, "worker-crashed", "noise-child-failed-wrapper"):
            return _NUMBER.sub("", self.text[:80])
        return ""


class Events:
    """A bounded collection, in which a rank's repeat only adds to a count."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, dict[tuple[int | None, RankIs], Event]] = {}
        self._size = 0

    def __iter__(self) -> Iterator[Event]:
        events = (event for by_rank in self._kinds.values() for event in by_rank.values())
        return iter(sorted(events, key=lambda event: event.line or 0))

    def add(self, event: Event) -> None:
        event.kind = event.cause, event.fate, event.is_diagnosis, event.gist
        if event.kind not in self._kinds and len(self._kinds) >= MAX_KINDS:
            self._thin_out()
        by_rank = self._kinds.setdefault(event.kind, {})
        if same := by_rank.get((event.rank, event.rank_is)):
            same.recurs |= event.steps != same.steps
            same.count, same.last_line = same.count + 1, max(event.last_line, same.last_line)
            same.steps, same.output = max(event.steps, same.steps), max(event.output, same.output)
            same.clock = (same.clock + event.clock)[:20]
            return
        if first := next(iter(by_rank.values()), None):
            if self._size >= MAX_EVENTS and not event.cause:
                return
            event.kind = first.kind
            if (event.line or 0) > (first.line or 0):
                event.text = event.text[:_TEXT_OF_A_COPY]
            if event.stack == first.stack:
                event.stack = first.stack  # one copy serves thousands of ranks
        by_rank[event.rank, event.rank_is] = event
        self._size += 1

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


@dataclass(slots=True)
class Trace:
    """The traceback that one process is printing."""

    last_line: int = -1000
    column: int = 0
    frames: list[str] = field(default_factory=list)  # the first, the user's last, and the last few
    rank: int | None = None  # if only its first line says so
    is_announced: bool = False  # by a "Traceback" line; IPython prints no frames that we can read
    is_handled: bool = False
    is_ignored: bool = False
    is_fatal: bool = False  # the line before it says so
    exception: Event | None = None  # the one that ended it
    message_column: int = 0
    chained_to: Event | None = None
    before: Event | None = None  # the exception just above it
    # How far the launch had got when it began.
    steps: int = 0
    output: int = 0

    @property
    def wrapper(self) -> Event | None:
        """The exception whose message this traceback is part of."""
        cause = self.before.cause if self.before else None
        return self.before if cause and causes.catalogue()[cause].is_wrapper else None

    def add_frame(self, frame: str) -> None:
        self.frames.append(frame)
        if len(self.frames) > MAX_FRAMES:
            is_kept = "-packages" not in self.frames[1] and "-packages" in self.frames[2]
            del self.frames[2 if is_kept else 1]


def is_uncaught(prefix: str) -> bool:
    """torch adds this tag only in its hook for uncaught exceptions."""
    return bool(_UNCAUGHT.search(prefix[-20:]))


def of_message(entry: causes.Entry, line: str, position: int) -> Fate:
    """For a line that the catalogue knows, and that is no exception."""
    if entry.role not in ("cause", "vague"):
        return Fate.LOGGED if entry.is_survivable else Fate.FATAL
    if " death signal" in line:  # the launcher logs its own end as a warning
        return Fate.FATAL
    if entry.is_survivable:
        return Fate.CAUGHT if HANDLED.search(line[:position].replace("NCCL WARN", "")) else Fate.LOGGED
    if is_warning(line[:position]) or HANDLED.search(line) or (entry.generic and "NCCL WARN" not in line):
        return Fate.CAUGHT
    return Fate.FATAL if entry.id in _DEATHS or entry.is_reported_by_victims else Fate.UNCAUGHT


def of_exception(event: Event, entry: causes.Entry | None, prefix: str, trace: Trace, line: str) -> Fate:
    if is_uncaught(prefix) or trace.is_fatal:
        return Fate.FATAL
    has_trace = bool(trace.frames or trace.is_announced)
    if trace.is_handled or (not has_trace and HANDLED.search(prefix)):
        return Fate.CAUGHT
    # A caught exception's traceback begins where it was caught.
    is_whole = has_trace and (not trace.frames or bool(_OUTERMOST.search(trace.frames[0])))
    if entry and (
        not entry.generic or "torch" in event.stack or event.text.startswith(("RuntimeError", "torch."))
    ):
        was_logged = trace.is_announced or bool(re.search(r"[A-Za-z]{4}", _TAG.sub("", prefix)))
        if entry.is_survivable and was_logged and not is_whole:
            return Fate.LOGGED
        return Fate.UNCAUGHT if entry.role in ("cause", "vague") and entry.id not in _DEATHS else Fate.FATAL
    is_python = (
        event.text.partition(":")[0].partition("(")[0].endswith(("Error", "Exception", "Exit", "Interrupt"))
    )
    if is_whole or not (has_trace or is_python):  # argparse and a native assertion end their process
        return Fate.UNCAUGHT
    is_error = has_trace or (_reads_as_exception(event.text, prefix) and not HANDLED.search(line))
    return Fate.LOGGED if is_error else Fate.CAUGHT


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
