"""Turn the lines of one log into events, following each rank's traceback separately."""

import re
import sys
from collections.abc import Hashable

from diagdist import causes
from diagdist.causes import matching
from diagdist.causes.matching import WARNING
from diagdist.logs import boxes, collectives, events, origin, own_reports
from diagdist.logs.events import MAX_FRAMES, Event, Events, Trace
from diagdist.model.stacks import FRAME

MAX_TEXT = 2000
_MAX_TRACES = 100_000
# Lines with these are parsed, though the catalogue may not know them.
STRUCTURE = (
    "Traceback (most",
    'File "',
    "Error: ",
    "Error\n",
    "Error\r",
    "Exception: ",
    ".py: error: ",
    "the above exception",
    "The above exception",
    *boxes.STRUCTURE,
    *collectives.STRUCTURE,
    *collectives.NCCL_STRUCTURE,
    *origin.STRUCTURE,
    *own_reports.STRUCTURE,
)
_ANY_EXCEPTION = re.compile(r"(?:\w+\.){0,9}[A-Z][a-z]\w{0,60}(: |$)|(?:\w+\.){1,9}\w{1,60}: ")
_USAGE_ERROR = re.compile(r"\w+\.py: error: ")
_CLOCK = re.compile(r"\b([0-9]{2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]{1,6})?)")


class Parser:
    def __init__(self, name: str) -> None:
        self.name, self.events = name, Events()
        self.conditions: set[str] = set()  # of the catalogue's `when` patterns
        self.launcher = origin.LauncherNotes(name)
        self.collectives = collectives.Collectives(name)
        self.nccl = collectives.NcclNotes()
        self._unboxer = boxes.Unboxer(self._take_line)
        self._own_reports = own_reports.OwnReports(name, self.events, self._unboxer.take)
        self._traces: dict[Hashable, Trace] = {}  # by writer
        self._chained: dict[Hashable, Trace] = {}
        self._previous = ""

    def take(self, line: str, number: int) -> None:
        self._own_reports.take(line, number)

    def finish(self) -> None:
        self._own_reports.release()
        self._unboxer.finish()
        for writer, trace in self._traces.items():
            if trace.is_announced and trace.frames and not (trace.is_handled or trace.is_ignored):
                cut_off = Event(
                    cause="traceback-cut-off",
                    text=trace.frames[-1].strip(),
                    rank=writer if isinstance(writer, int) else None,
                    file=self.name,
                    line=trace.last_line,
                    last_line=trace.last_line,
                    stack="\n".join(trace.frames),
                    is_fatal="if-last",
                    rank_is="task",
                )
                self.events.add(cut_off)

    def _take_line(self, line: str, number: int) -> None:
        previous, self._previous = self._previous, line
        match, conditions = matching.for_jobs().in_line_with_conditions(line)
        self.conditions |= conditions
        entry, position = match or (None, len(line))
        if not entry and (frame := FRAME.search(line)):
            self._add_frame(line[: frame.start()], frame[0], number)
            return
        self.launcher.take(line, number)
        self.collectives.take(line, number, previous)
        self.nccl.take(line, number)
        if "above exception" in line:
            writer = origin.writer(line.partition("above exception")[0])
            self._chained[writer] = self._traces.get(writer, Trace())
        elif (column := line.find("Traceback (most")) >= 0 and (not entry or entry.is_wrapper):
            if entry:
                self._take_message(line[:column], number, entry, position)
            self._begin_trace(line[:column], previous, number)
        else:
            self._take_message(line, number, entry, position)

    def _new_trace(self, writer: Hashable, number: int) -> Trace:
        """A traceback that follows a wrapper's message is that of the exception inside it."""
        if len(self._traces) > _MAX_TRACES:
            self._traces.clear()
        before, trace = self._traces.get(writer), Trace()
        if before and before.exception and number - before.last_line <= 3 and _is_wrapper(before.exception):
            trace.wrapper = before.exception
        self._traces[writer] = trace
        return trace

    def _begin_trace(self, prefix: str, previous: str, number: int) -> None:
        rank = origin.announcer(prefix)
        writer = origin.writer(prefix)
        trace = self._new_trace(writer, number)
        trace.last_line, trace.column, trace.rank, trace.is_announced = number, len(prefix), rank, True
        if earlier := self._chained.pop(writer, None):
            trace.is_handled, trace.is_ignored = earlier.is_handled, earlier.is_ignored
            trace.chained_to, trace.rank = earlier.exception, earlier.rank
        elif not events.is_uncaught(prefix) and not trace.wrapper:
            is_unrelated = re.search(r"c10d|elastic|torch[./\\]|NCCL|Warning: |warnings\.warn", previous)
            trace.is_handled = bool(events.HANDLED.search(f"{previous} {prefix}")) and not is_unrelated
            trace.is_ignored = "Exception ignored" in previous

    def _add_frame(self, prefix: str, frame: str, number: int) -> None:
        writer = origin.writer(prefix)
        trace = self._traces.get(writer)
        if not trace or trace.exception or (writer is None and number - trace.last_line > 200):
            trace = self._new_trace(writer, number)
        trace.frames.append(sys.intern(f"  {frame}"))  # thousands of ranks print the same
        del trace.frames[:-MAX_FRAMES]
        trace.column, trace.last_line = max(len(prefix) - 2, 0), number
        trace.is_ignored |= frame.endswith("in _run_finalizers")
        crash = self.events.latest
        if (
            crash
            and crash.cause == "worker-crashed"
            and "atal " in crash.text
            and number - crash.last_line < 5
        ):
            crash.stack = f"{crash.stack or 'Stack (most recent call first):'}\n  {frame}"[:5000]
            crash.last_line = number

    def _take_message(self, line: str, number: int, entry: causes.Entry | None, position: int) -> None:
        raised = _exception_in(line, entry, position)
        prefix = line[: raised.start() if raised else position]
        writer = origin.writer(prefix)
        trace = self._traces.get(writer) or Trace()
        is_open = _is_open(trace, writer, number)
        if is_open and trace.frames:
            is_known_error = raised and entry and line[trace.column : raised.start()].isspace()
            if line.startswith("    ", trace.column) and not is_known_error:
                trace.last_line = number
                return  # a line of source code
            if not raised and number - trace.last_line <= 2 and "Warning" not in line:
                raised = _ANY_EXCEPTION.match(line, trace.column)
        if "what():" in line and (abort := self.events.latest) and "terminate called" in abort.text:
            abort.text += " " + line.partition("what():")[2].strip()
            raised = None
        if not (raised or entry) or self.launcher.has_stopped(line):
            return
        event = self._event(line, number, entry, prefix, raised.start() if raised else 0)
        if raised:
            trace = trace if is_open else self._new_trace(writer, number)
            self._take_exception(event, entry, line[: raised.start()], trace, line)
        elif entry and not self._continues_exception(event, entry, trace):
            event.is_fatal = events.of_message(entry, line, position)
            added = self.events.add(event)
            if entry.is_wrapper:
                self._traces[writer] = Trace(number, exception=added)

    def _continues_exception(self, event: Event, entry: causes.Entry, trace: Trace) -> bool:
        """If this line says more than the exception above it, put it in that one's place."""
        above = trace.exception
        if above is None or event.last_line - trace.last_line > 8 or not _says_more(entry, above):
            return False
        self.events.discard(above)
        above.cause, above.text, above.line = event.cause, event.text, event.line
        above.is_fatal = "unlikely" if trace.is_handled else "yes"
        trace.exception = self.events.add(above)
        return True

    def _event(self, line: str, number: int, entry: causes.Entry | None, prefix: str, start: int) -> Event:
        rank, rank_is = origin.tag(prefix)
        event = Event(
            cause=entry.id if entry else None,
            text=line[start:].strip()[:MAX_TEXT],
            rank=rank,
            rank_is=rank_is,
            host=origin.host(line),
            file=self.name,
            line=number,
            last_line=number,
        )
        self.launcher.place(event, line)
        is_passed_on, source = collectives.signalling_rank(line)
        if is_passed_on:
            event.rank, event.host = source, None
        if entry and entry.role == "noise" and (clock := _CLOCK.search(line, 0, 200)):
            event.clock = (3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3]),)
        return event

    def _take_exception(
        self, event: Event, entry: causes.Entry | None, prefix: str, trace: Trace, line: str
    ) -> None:
        event.is_exception, event.stack = True, "\n".join(trace.frames)
        if entry and not matching.fits_stack(entry, event.stack):
            entry, event.cause = None, None
        has_trace = bool(trace.frames or trace.is_announced)
        if not (trace.is_ignored or (not entry and not has_trace and WARNING.search(prefix))):
            event.is_fatal = events.of_exception(event, entry, prefix, trace, line)
            if event.rank is None and trace.rank is not None:
                event.rank, event.rank_is = trace.rank, "global"
            if wrapper := trace.wrapper:
                event.is_fatal = wrapper.is_fatal
                if event.rank is None:
                    event.rank, event.rank_is, event.host = wrapper.rank, wrapper.rank_is, wrapper.host
            if trace.chained_to:
                self._chain(trace.chained_to, event, entry)
            event = self.events.add(event)
        trace.exception, trace.last_line, trace.frames, trace.is_announced = event, event.last_line, [], False

    def _chain(self, earlier: Event, event: Event, entry: causes.Entry | None) -> None:
        """The last of a chain says most, unless it only tells of a lost peer or wraps, or the first is a known cause."""
        if earlier.cause or (entry and entry.role != "cause"):
            earlier.is_fatal = event.is_fatal
        else:
            event.began_with = earlier.began_with or earlier.text
            self.events.discard(earlier)


def _exception_in(line: str, entry: causes.Entry | None, position: int) -> re.Match[str] | None:
    raised = matching.exception_in(line)
    if raised is None:
        return _USAGE_ERROR.search(line) if ".py: e" in line and not entry else None
    is_word_in_message = raised[0].startswith("Error") and position < raised.start()
    return None if is_word_in_message else raised


def _is_open(trace: Trace, writer: Hashable, number: int) -> bool:
    """Whether this line may belong to a traceback that has not come to its exception."""
    if trace.exception or not (trace.frames or trace.is_announced):
        return False
    # Any number of other ranks' lines can come between two that have the same tag.
    return writer is not None or number - trace.last_line <= (6 if trace.frames else 200)


def _is_wrapper(event: Event) -> bool:
    return event.cause is not None and causes.catalogue()[event.cause].is_wrapper


def _says_more(entry: causes.Entry, exception: Event) -> bool:
    """An exception's message can go on for some lines before it says what is wrong."""
    if entry.cause.id.startswith("worker-") or (entry.generic and not exception.cause):
        return False
    if exception.cause is None:
        return entry.role in ("cause", "vague") and (exception.text.endswith(":") or not entry.in_warnings)
    above = causes.catalogue()[exception.cause]
    return entry.role == "cause" and (above.role == "vague" or above.is_wrapper)
