"""Turn a log into events: lines that the catalogue knows, and Python's tracebacks."""

import functools
import re
from collections import deque
from dataclasses import dataclass, field

from diagdist import causes
from diagdist.logs import origin, sieve

MAX_EVENTS, MAX_FRAMES = 2000, 40
_OVERLAP = 1000  # kept when a line is longer than a chunk
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_STRUCTURE = (
    "Traceback (most",
    'File "',
    "Error: ",
    "Exception: ",
    "  host  ",
    " (local_rank: ",
    "Sending process",
    "MEMBER: ",
    "All distributed processes",
)
_FRAME = re.compile(r'File "[^"\n]{1,400}", line \d+(,? in \S+)?')
_EXCEPTION = re.compile(
    r"(?<![\w.'\"(])(?<!raise )(?<!except )"
    r"((?:[A-Za-z_]\w*\.){0,9}(?:[A-Z_]\w{0,60})?(?:Error|Exception|Exit|Interrupt))(: |:?\s*$)"
)
_ANY_EXCEPTION = re.compile(r"(?:\w+\.){0,9}[A-Z][a-z]\w{0,60}(: |$)|(?:\w+\.){1,9}\w{1,60}: ")
_WARNING = re.compile(
    r"\[W[ \d]|(?:^|[ :\]])[WI]\d{4} \d|\b(?:WARNING|INFO|DEBUG)\b|\w+Warning: |[Ww]arning: "
)
_HANDLED = re.compile(r"\bWARN|[Ww]arning|[Rr]etry|[Ii]gnor|[Ff]all(ing)? ?back|Logging error|[Ss]kipping")
_SUMMARY = re.compile(r" (host(?= {2,}: )|rank(?= *: \d+ \(local_rank)) *: (\S+)")


@dataclass
class Event:
    cause: str | None  # None: an exception that the catalogue does not know
    text: str
    rank: int | None = None
    host: str | None = None
    file: str | None = None
    line: int | None = None
    stack: str = ""
    is_exception: bool = False
    is_doubtful: bool = False  # it may have been caught, or merely be quoted
    count: int = 1
    last_line: int = 0
    clock: list[float] = field(default_factory=list)  # the times of its first few lines, in seconds


@dataclass
class _Trace:
    """The traceback that one rank is printing."""

    frames: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_FRAMES))
    column: int = 0
    last_line: int = 0
    is_doubtful: bool = False
    is_ignored: bool = False
    exception: Event | None = None  # the one that ended it


@dataclass(frozen=True)
class _Patterns:
    signatures: list[tuple[list[str], re.Pattern[str], causes.Entry]]
    context: list[tuple[list[str], re.Pattern[str]]]
    sieve: sieve.Sieve
    any_literal: re.Pattern[str]


@functools.cache
def _patterns() -> _Patterns:
    entries = [entry for entry in causes.catalogue().values() if not entry.doctor_only]
    signatures = [
        (sieve.literals(pattern), pattern, entry) for entry in entries for pattern in entry.signatures
    ]
    conditions = {
        pattern
        for entry in entries
        for patterns in (entry.when, *(when for _, when in entry.maybe))
        for pattern in patterns
    }
    context = [(sieve.literals(pattern), pattern) for pattern in conditions]
    texts = {
        text for some in (*(row[0] for row in signatures), *(row[0] for row in context)) for text in some
    }
    return _Patterns(
        signatures,
        context,
        sieve.Sieve([*texts, *_STRUCTURE]),
        re.compile("|".join(map(re.escape, sorted(texts)))),
    )


def known_cause(line: str) -> tuple[causes.Entry, int] | None:
    """The most specific entry that this line shows, and where."""
    for texts, pattern, entry in _patterns().signatures:
        if any(text in line for text in texts) and (found := pattern.search(line)):
            is_mere_warning = _WARNING.search(line, 0, found.start()) and not _EXCEPTION.search(
                line, 0, found.start()
            )
            if entry.in_warnings or entry.role == "noise" or not is_mere_warning:
                return entry, found.start()
    return None


class Reader:
    def __init__(self, name: str) -> None:
        self.name, self.size, self.lines = name, 0, 0
        self.seen: set[re.Pattern[str]] = set()  # of the catalogue's `when` patterns
        self.hosts: dict[int, str] = {}
        self.members: dict[int, Event] = {}  # Lightning's ranks, until it says that all have come
        self._events: dict[tuple[object, ...], Event] = {}
        self._traces: dict[int | None, _Trace] = {}
        self._stopped_by_launcher: deque[str] = deque(maxlen=1000)
        self._file_rank = origin.rank_of_file(name)
        self._summary_host: str | None = None
        self._summary_rank: tuple[int, int] | None = None  # a rank that the log has just named, and the line
        self._pending, self._previous, self._open_until = b"", "", 0

    @property
    def events(self) -> list[Event]:
        return list(self._events.values())

    def feed(self, data: bytes) -> None:
        self.size += len(data)
        data = self._pending + data
        cut = data.rfind(b"\n") + 1
        if len(data) - cut > sieve.MAX_LINE:
            self._pending = data[-_OVERLAP:]
            self._read(data)
        else:
            self._pending = data[cut:]
            self._read(data[:cut])

    def close(self) -> None:
        if self._pending:
            self._read(self._pending + b"\n")
            self._pending = b""

    def _read(self, chunk: bytes) -> None:
        if b"\x1b" in chunk:
            chunk = _COLOUR.sub(b"", chunk)
        chunk = chunk.replace(
            "\N{NO-BREAK SPACE}".encode(), b" "
        )  # from a log that was copied off a web page
        passages = list(_patterns().sieve.passages(chunk))
        if self._open_until > self.lines:  # a passage ran off the end of the last chunk
            passages[0] = 0, max(passages[0][1], min(len(chunk), sieve.MAX_LINE))
        done = 0
        for start, end in passages:
            start = max(start, done)
            if start >= end:
                continue
            self.lines += chunk.count(b"\n", done, start)
            for offset, line in enumerate(
                chunk[start:end].decode(errors="replace").removesuffix("\n").split("\n"), 1
            ):
                for piece in filter(None, line.split("\r")):  # a progress bar redraws itself within a line
                    for place in range(0, len(piece), sieve.MAX_LINE):
                        self._take(piece[place : place + sieve.MAX_LINE + _OVERLAP], self.lines + offset)
            self.lines += chunk.count(b"\n", start, end)
            done = end
        self.lines += chunk.count(b"\n", done)
        self._open_until = self.lines + (done == len(chunk))

    def _take(self, line: str, number: int) -> None:
        previous, self._previous = self._previous, line
        known = None
        if _patterns().any_literal.search(line):
            self.seen.update(
                p for texts, p in _patterns().context if any(t in line for t in texts) and p.search(line)
            )
            known = known_cause(line)
        self._note_launchers(line, number)
        if (column := line.find("Traceback (most")) >= 0 and not known:
            return self._begin_trace(line, column, number, previous)
        if (frame := _FRAME.search(line)) and not known:
            trace = self._trace(origin.tagged_rank(line[: frame.start()]), number)
            trace.frames.append(f"  {frame[0]}")
            trace.column, trace.last_line = max(frame.start() - 2, 0), number
            if crash := self._crash_above(number):
                crash.stack, crash.last_line = (
                    f"{crash.stack or 'Stack (most recent call first):'}\n  {frame[0]}"[:5000],
                    number,
                )
            return
        raised = _EXCEPTION.search(line)
        start = raised.start() if raised else known[1] if known else len(line)
        tag = origin.tagged_rank(line[:start])
        trace = self._traces.get(tag, _Trace())
        is_open = (
            bool(trace.frames)
            and not trace.exception
            and number - trace.last_line <= (6 if tag is None else 200)
        )
        if (
            is_open
            and line[trace.column :].startswith("    ")
            and not (raised and line[trace.column : start].strip() == "" and known)
        ):
            return  # a line of source code
        if (
            not raised
            and is_open
            and number - trace.last_line <= 3
            and _ANY_EXCEPTION.match(line, trace.column)
            and "Warning" not in line
        ):
            raised, start = _ANY_EXCEPTION.match(line, trace.column), trace.column
        if raised or known:
            self._record(
                line, number, start if raised else None, known[0] if known else None, tag, trace, is_open
            )

    def _begin_trace(self, line: str, column: int, number: int, previous: str) -> None:
        tag = origin.tagged_rank(line[:column])
        is_handled = bool(_HANDLED.search(f"{previous} {line[:column]}")) and not origin.is_uncaught(
            line[:column]
        )
        is_handled = is_handled and not re.search(
            r"c10d|elastic|torch[./\\]|NCCL|Warning: |warnings\.warn", previous
        )
        self._traces[tag] = _Trace(
            column=column,
            last_line=number,
            is_doubtful=is_handled,
            is_ignored="Exception ignored" in previous,
        )

    def _trace(self, tag: int | None, number: int) -> _Trace:
        trace = self._traces.get(tag)
        if not trace or trace.exception or number - trace.last_line > 200:
            trace = self._traces[tag] = _Trace()
        return trace

    def _crash_above(self, number: int) -> Event | None:
        last = next(reversed(self._events.values()), None)
        return (
            last
            if last
            and "atal " in last.text
            and last.cause == "worker-crashed"
            and number - last.last_line < 5
            else None
        )

    def _record(
        self,
        line: str,
        number: int,
        raised_at: int | None,
        entry: causes.Entry | None,
        tag: int | None,
        trace: _Trace,
        is_open: bool,
    ) -> None:
        if re.search(r"pid: (\d+)", line) and any(
            f"pid: {pid})" in line for pid in self._stopped_by_launcher
        ):
            return
        rank = next(
            (
                r
                for r in (
                    tag,
                    self._summary_rank_at(number),
                    self._file_rank,
                    entry and origin.named_rank(line),
                )
                if isinstance(r, int)
            ),
            None,
        )
        event = Event(
            entry.cause.id if entry else None,
            line[raised_at:].strip(),
            rank,
            origin.host(line),
            self.name,
            number,
            last_line=number,
        )
        if raised_at is not None:
            event.is_exception, event.stack = True, "\n".join(trace.frames) if is_open else ""
            is_uncaught = origin.is_uncaught(line[:raised_at])
            if is_open:
                event.is_doubtful = trace.is_doubtful or not (
                    is_uncaught or entry or _starts_at_the_top(trace)
                )
                trace.exception, trace.last_line = event, number
                if trace.is_ignored:
                    return
            elif not entry and _WARNING.search(line, 0, raised_at):
                return
            else:
                self._traces[tag] = _Trace(last_line=number, exception=event)
                event.is_doubtful = (
                    bool(_HANDLED.search(line)) and not is_uncaught if entry else not is_uncaught
                )
        elif (
            entry
            and (above := trace.exception)
            and number - trace.last_line <= 8
            and _says_more(entry, above)
        ):
            above.cause, above.text, above.line = entry.cause.id, event.text, number
            above.is_doubtful = trace.is_doubtful
            return
        if clock := re.search(r"\b(\d\d):(\d\d):(\d\d(?:\.\d+)?)", line[:200]):
            event.clock = [3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3][:9])]
        self._add(event)

    def _add(self, event: Event) -> None:
        is_vacant = event.is_exception and event.text.endswith(":")
        key = (
            event.cause,
            event.rank,
            event.is_doubtful,
            event.line
            if is_vacant
            else re.sub(r"\d+", "", event.text[:80])
            if event.is_exception or event.cause == "worker-crashed"
            else "",
        )
        if same := self._events.get(key):
            same.count, same.last_line, same.clock = (
                same.count + 1,
                event.last_line,
                (same.clock + event.clock)[:20],
            )
            return
        if len(self._events) >= MAX_EVENTS:  # keep the earliest, the latest, and one of each known cause
            crowd = list(self._events.items())[MAX_EVENTS // 2 :]
            firsts = {each.cause: name for name, each in reversed(crowd) if each.cause}
            for name in {name for name, _ in crowd[: MAX_EVENTS // 4]} - set(firsts.values()):
                del self._events[name]
        self._events[key] = event

    def _note_launchers(self, line: str, number: int) -> None:
        if found := _SUMMARY.search(line):
            if found[1] == "host":
                self._summary_host = found[2]
            elif re.fullmatch("[0-9]{1,6}", found[2]):
                self._summary_rank = int(found[2]), number + 2
                self.hosts[int(found[2])] = self._summary_host or ""
        elif found := re.search(r"-- Process ([0-9]{1,6}) terminated", line):
            self._summary_rank = int(found[1]), number + 300
        elif found := re.search(r"Sending process (\d+) closing signal", line):
            self._stopped_by_launcher.append(found[1])
        elif found := re.search(r"GLOBAL_RANK: ([0-9]{1,6}), MEMBER: \d+/\d+", line):
            self.members[int(found[1])] = Event("world-size-mismatch", found[0], file=self.name, line=number)
        elif "All distributed processes" in line:
            self.members.clear()

    def _summary_rank_at(self, number: int) -> int | None:
        return self._summary_rank[0] if self._summary_rank and number <= self._summary_rank[1] else None


def _starts_at_the_top(trace: _Trace) -> bool:
    """A caught exception's traceback begins where it was caught."""
    return len(trace.frames) == MAX_FRAMES or bool(
        re.search(r"in (<module>|_run_module_as_main|_bootstrap|_wrap)$", trace.frames[0])
    )


def _says_more(entry: causes.Entry, exception: Event) -> bool:
    """An exception's message can go on for some lines before it says what is wrong."""
    if exception.cause is None:
        return entry.role in ("cause", "vague") and not entry.cause.id.startswith("worker-")
    return (
        entry.role == "cause"
        and causes.catalogue()[exception.cause].role == "vague"
        and not entry.cause.id.startswith("worker-")
    )
