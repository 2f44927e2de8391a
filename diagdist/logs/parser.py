"""Split the lines of one log into launches and events, following each process's traceback separately."""

import functools
import re
import sys
from collections.abc import Callable, Hashable
from typing import NamedTuple

from diagdist import causes
from diagdist.causes import matching
from diagdist.causes.literals import LiteralSearch, literals
from diagdist.causes.matching import WARNING
from diagdist.logs import boxes, collectives, events, launches, origin, own_reports
from diagdist.logs.events import Event, Fate, Trace
from diagdist.logs.launches import Launch
from diagdist.model import stacks
from diagdist.model.stacks import FRAME

MAX_TEXT = 2000
MAX_LAUNCHES = 200  # of more, those in the middle are dropped
_MAX_TRACES = 100_000
_MESSAGE_LINES = 8
_THREAD = "hread 0x"  # in faulthandler's headings, "Thread 0x" and "Current thread 0x"
_CRASHED_THREAD = f"Current thread ({stacks.DUMP_HEADING}):"
# Errors that are no Python exceptions: argparse's, Python's own, a native assertion, and the shell's.
_OTHER_ERROR = re.compile(
    r": error: (the following arg|unrecognized arg|argument -|ambiguous option|one of the arg)|\.py: error: "
    r"|: can't open file '|python[\d.]*: (No module named |Error while finding module)|Check failed: |' panicked at "
    r"|(python[\d.]*|torchrun|deepspeed|accelerate|mpirun|srun): (command not found|No such file or dir)"
    r"|srun: error: Unable to "
)
_OTHER_ERRORS = literals(_OTHER_ERROR)
# Lines with these are parsed, though the catalogue may not know them.
STRUCTURE = (
    *(
        "Traceback (most",
        'File "',
        "Error: ",
        "Error\n",
        "Error\r",
        "Exception: ",
        "Exception\n",
        "above exception",
        _THREAD,
    ),
    *_OTHER_ERRORS,
    *launches.BANNERS,
    *launches.COMPLETIONS,
    *boxes.STRUCTURE,
    *collectives.STRUCTURE,
    *collectives.NCCL_STRUCTURE,
    *origin.STRUCTURE,
    *own_reports.STRUCTURE,
)
_LAST_WORD = re.compile(r"(?<!\S)\S*$|$")
_NOTES = LiteralSearch([*launches.BANNERS, *origin.STRUCTURE, *collectives.STRUCTURE])
_COMPLETION = re.compile("|".join(launches.COMPLETIONS))
_ANY_EXCEPTION = re.compile(r"(?:\w+\.){0,9}[A-Z][a-z]\w{0,60}(: |$)|(?:\w+\.){1,9}\w{1,60}: ")
_UNFINISHED = re.compile(r"(?:[:(\[,]|\b(?:the|an?|of|to|in|on|for|with|and|or|but|is|as|that|from|got))$")
# Programs raise these to steer, and then say what was wrong with another exception.
_STEERING = re.compile(r"(KeyError|AttributeError|StopIteration|BlockingIOError|_?queue\.Empty)\b|[\w.]+$")
_CLOCK = re.compile(r"\b([0-9]{2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]{1,6})?)")


class _Line(NamedTuple):
    match: matching.Match | None
    conditions: set[str]
    frame: re.Match[str] | None
    has_notes: bool  # on the launcher or on collectives


@functools.cache
def _look_up_with(matcher: matching.Matcher) -> Callable[[str], _Line]:
    @functools.lru_cache(maxsize=1024)  # the lines of a traceback come again and again
    def look_up(line: str) -> _Line:
        match, conditions = matcher.in_line_with_conditions(line)
        frame = None if match or 'File "' not in line else FRAME.search(line)
        return _Line(match, conditions, frame, bool(_NOTES.numbers_in(line)))

    return look_up


class Parser:
    def __init__(self, name: str) -> None:
        self.name, self.launch = name, Launch(name)
        self.launches = [self.launch]
        self.conditions: set[str] = set()  # of the catalogue's `when` patterns
        self._look_up = _look_up_with(matching.for_jobs())
        self._unboxer = boxes.Unboxer(self._take_line)
        self._own_reports = own_reports.OwnReports(name, lambda: self.launch, self._unboxer.take)
        self.take = self._own_reports.take
        # By writer. A traceback's exception joins the launch's events only once nothing can be added to it.
        self._traces: dict[Hashable, Trace] = {}
        self._chained: dict[Hashable, Trace] = {}
        self._crash: Event | None = None  # its reason and its stack come on later lines
        self._previous = ""

    def finish(self, last_line: int) -> None:
        self._own_reports.release()
        self._unboxer.finish()
        self._end_launch(last_line)

    def take_progress(self, figures: str, number: int) -> None:
        if self.launch.is_over_before(figures):
            self._begin_launch(number, self.launch.has_launcher)
        self.launch.note_progress(figures, number)

    def _begin_launch(self, number: int, has_launcher: bool) -> None:
        self._end_launch(number - 1)
        self.launch = Launch(self.name, number, has_launcher)
        self.launches.append(self.launch)
        if len(self.launches) > MAX_LAUNCHES:
            del self.launches[MAX_LAUNCHES // 2]

    def _end_launch(self, last_line: int) -> None:
        self.launch.last_line = last_line
        for writer, trace in self._traces.items():
            if trace.is_announced and trace.frames and not (trace.is_handled or trace.is_ignored):
                self._add_cut_off(writer, trace)
        self._close_traces()

    def _close_traces(self) -> None:
        for trace in (*self._chained.values(), *self._traces.values()):
            self._close(trace)
        self._traces, self._chained = {}, {}

    def _close(self, trace: Trace) -> None:
        for event in (trace.chained_to, trace.exception):
            if event and not trace.is_ignored:
                self.launch.events.add(event)
        trace.chained_to = trace.exception = None

    def _add_cut_off(self, writer: Hashable, trace: Trace) -> None:
        stack = "\n".join(trace.frames)
        if trace.rank is not None and trace.before and not trace.before.stack and trace.before.rank is None:
            trace.before.rank, trace.before.stack = (
                trace.rank,
                stack,
            )  # the checkpointer lists one error by rank
            return
        event = Event(
            "traceback-cut-off", trace.frames[-1].strip(), file=self.name, stack=stack, fate=Fate.LOGGED
        )
        event.rank, event.rank_is = writer if isinstance(writer, int) else None, "task"
        event.line = event.last_line = trace.last_line
        event.steps, event.output = trace.steps, trace.output
        self.launch.events.add(event)

    def _take_line(self, line: str, number: int) -> None:
        previous, self._previous = self._previous, line
        match, conditions, frame, has_notes = self._look_up(line)
        if conditions:
            self.conditions |= conditions
        entry, position = match or (None, len(line))
        if frame:
            self._add_frame(line[: frame.start()], frame[0], number)
            return
        if self._crash and _THREAD in line:
            self._take_thread(self._crash, line, number)
        if has_notes:
            self._take_notes(line, number, previous)
        self.launch.nccl.take(line, number)
        if "above exception" in line:
            writer = origin.writer(line.partition("above exception")[0])
            if writer in self._traces and self._traces[writer].exception:
                self._close(self._chained.get(writer, Trace()))
                self._chained[writer] = self._traces.pop(writer)
        elif (column := line.find("Traceback (most")) >= 0 and (not entry or entry.is_wrapper):
            if entry:
                self._take_message(line[:column], number, entry, position)
            self._begin_trace(line, column, previous, number)
        else:
            self._take_message(line, number, entry, position)

    def _take_notes(self, line: str, number: int, previous: str) -> None:
        if any(map(line.__contains__, launches.BANNERS)):
            if self.launch.has_begun:
                self._begin_launch(number, has_launcher=False)
            self.launch.has_launcher |= "nohup" not in line
        self.launch.launcher.take(line, number)
        self.launch.collectives.take(line, number, previous)

    def _new_trace(self, writer: Hashable, number: int) -> Trace:
        """A traceback that follows a wrapper's message is that of the exception inside it."""
        if len(self._traces) > _MAX_TRACES:
            self._close_traces()
        trace = Trace(steps=self.launch.steps, output=self.launch.output)
        if before := self._traces.get(writer):
            if before.exception and number - before.last_line <= 3:
                trace.before = before.exception
                if not trace.before.cause and trace.before.text.endswith(
                    ":"
                ):  # its message is that traceback
                    trace.before.cause = "error-wrapper"
            self._close(before)
        self._traces[writer] = trace
        return trace

    def _begin_trace(self, line: str, column: int, previous: str, number: int) -> None:
        prefix = line[:column]
        writer = origin.writer(prefix)
        trace = self._new_trace(writer, number)
        trace.last_line, trace.column, trace.rank, trace.is_announced = (
            number,
            column,
            origin.announcer(line),
            True,
        )
        if earlier := self._chained.pop(writer, None):
            trace.is_handled, trace.is_ignored, trace.is_fatal = (
                earlier.is_handled,
                earlier.is_ignored,
                earlier.is_fatal,
            )
            trace.chained_to, trace.rank, trace.before = earlier.exception, earlier.rank, earlier.before
        elif "Error executing job with" in previous:  # Hydra cuts the traceback short, and exits
            trace.is_fatal = True
        elif not events.is_uncaught(prefix) and not trace.wrapper:
            if events.HANDLED.search(f"{previous[-300:]} {prefix}"):
                trace.is_handled = not re.search(
                    r"c10d|elastic|torch[./\\]|NCCL|Warning: |warnings\.warn", previous
                )
            trace.is_ignored = "Exception ignored" in previous or "Error in atexit" in previous

    def _take_thread(self, crash: Event, line: str, number: int) -> None:
        """A crash's dump lists every thread. If it says which one crashed, only that one's stack is kept."""
        if crash.stack.startswith(_CRASHED_THREAD):
            self._crash = None
        elif "Current thread" in line and _is_from_faulthandler(crash):
            crash.stack, crash.last_line = _CRASHED_THREAD, number

    def _add_frame(self, prefix: str, frame: str, number: int) -> None:
        crash = self._crash
        is_dumped = ", in " not in frame  # a traceback has that comma, and faulthandler has not
        if crash and is_dumped and _is_from_faulthandler(crash) and number - crash.last_line < 5:
            crash.stack = f"{crash.stack or 'Stack (most recent call first):'}\n  {frame}"[:5000]
            crash.last_line = number
        writer = origin.writer(prefix)
        trace = self._traces.get(writer)
        if not trace or trace.exception or (writer is None and number - trace.last_line > 200):
            trace = self._new_trace(writer, number)
        trace.add_frame(sys.intern(f"  {frame}"))  # thousands of ranks print the same
        trace.column, trace.last_line = max(len(prefix) - 2, 0), number
        trace.is_ignored |= frame.endswith("in _run_finalizers")

    def _is_source(self, line: str, number: int) -> bool:
        """A short cut for the commonest line: that under a frame, with no prefix."""
        trace = self._traces.get(None)
        if not (trace and trace.frames and not trace.column and line.startswith("    ")):
            return False
        if number == trace.last_line + 1:
            trace.last_line = number
        return number == trace.last_line

    def _take_message(self, line: str, number: int, entry: causes.Entry | None, position: int) -> None:
        if entry is None and self._is_source(line, number):
            return
        raised = _exception_in(line, entry is not None, position)
        prefix = line[: raised.start() if raised else position]
        writer = origin.writer(prefix)
        trace = self._traces.get(writer)
        is_open = trace is not None and _is_open(trace, writer, number)
        if trace and is_open and trace.frames:
            is_known_error = raised and entry and line[trace.column : raised.start()].isspace()
            if line.startswith("    ", trace.column) and not is_known_error:
                trace.last_line = number
                return  # a line of source code
            if not raised and number - trace.last_line <= 2 and "Warning" not in line:
                raised = _ANY_EXCEPTION.match(line, trace.column)
        if "what():" in line and self._crash and "terminate called" in self._crash.text:
            if "what():" not in self._crash.text:
                self._crash.text += f" what(): {line.partition('what():')[2].strip()}"[:MAX_TEXT]
            raised = None
        if not (raised or entry):
            if not (trace and _continues_message(trace, line, number)):
                self._take_output(line, number)
            return
        if self.launch.launcher.has_stopped(line):
            return
        event = self._event(line, number, entry, prefix, raised.start() if raised else 0)
        if raised:
            trace = trace if trace and is_open else self._new_trace(writer, number)
            self._take_exception(event, entry, line[: raised.start()], trace, line)
        elif entry and not (trace and _says_more_than_exception(event, entry, trace)):
            event.fate = events.of_message(entry, line, position)
            self.launch.note_fate(event)
            if entry.is_wrapper:
                wrapping = self._new_trace(writer, number)
                wrapping.last_line, wrapping.exception = number, event
            else:
                self.launch.events.add(event)
            if entry.id == "worker-crashed":
                self._crash = event

    def _take_output(self, line: str, number: int) -> None:
        if _COMPLETION.search(line) and not re.search(r"\bnot\b|[Ff]ail", line):
            self.launch.completed_at, self.launch.steps = number, self.launch.steps + 1
        elif figures := launches.figures_of(line):
            self.take_progress(figures, number)
        elif " [" in line:
            self.launch.note_bar(line, number)

    def _event(self, line: str, number: int, entry: causes.Entry | None, prefix: str, start: int) -> Event:
        rank, rank_is = origin.tag(prefix)
        event = Event(
            cause=entry.id if entry else None,
            text=line[start:].strip()[:MAX_TEXT],
            rank=rank,
            rank_is=rank_is,
            host=origin.host(line) if prefix or entry else None,
            file=self.name,
            line=number,
            last_line=number,
        )
        self.launch.launcher.place(event, line)
        self.launch.note(event)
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
        event.is_from_child = bool(trace.frames) and trace.frames[0].endswith("in _bootstrap")
        is_from_thread = bool(trace.frames) and trace.frames[0].endswith("in _bootstrap_inner")
        event.is_plumbing = is_from_thread and not any(map(stacks.is_own_code, stacks.parse(event.stack)))
        if entry and not matching.fits_stack(entry, event.stack):
            entry, event.cause = None, None
        if not (entry or trace.frames or trace.is_announced) and WARNING.search(prefix):
            trace.is_ignored = True
        event.fate = events.of_exception(event, entry, prefix, trace, line)
        if event.rank is None and trace.rank is not None:
            event.rank, event.rank_is = trace.rank, "global"
        if wrapper := trace.wrapper:
            event.fate = wrapper.fate
            if event.rank is None:
                event.rank, event.rank_is, event.host = wrapper.rank, wrapper.rank_is, wrapper.host
        if not trace.is_ignored:
            self._note_death(event, trace)
        if trace.chained_to:
            event, trace.chained_to = _of_chain(trace.chained_to, event), None
        trace.exception, trace.last_line, trace.message_column = event, event.last_line, len(prefix)
        trace.frames, trace.is_announced = [], False

    def _note_death(self, event: Event, trace: Trace) -> None:
        if event.fate is Fate.UNCAUGHT and event.stack and not event.cause and self.launch.is_over_at(event):
            others = {writer: each for writer, each in self._traces.items() if each is not trace}
            own = {writer: each for writer, each in self._traces.items() if each is trace}
            earlier, self._traces = self.launch, others
            assert earlier.death
            self._begin_launch(earlier.death.last_line + 1, has_launcher=False)
            self.launch.note_progress(earlier.progress, earlier.progress_line)
            earlier.progress, earlier.steps, self._traces = "", earlier.death.steps, own
            self.launch.note(event)
        self.launch.note_fate(event)


def _of_chain(inner: Event, outer: Event) -> Event:
    """A chain is one event. Its innermost exception says most, unless that only steers, or a later one is known."""
    is_outer_own = outer.cause is None or matching.is_definite(outer.cause)
    is_outer_known = matching.is_definite(outer.cause) and not matching.is_definite(inner.cause)
    is_inner_empty = (inner.cause is None and _STEERING.match(inner.text)) or _is_wrapper(inner)
    stack = "\n".join(filter(None, [outer.stack, inner.stack]))[-20_000:]
    if is_outer_known or (is_outer_own and is_inner_empty):
        event, outer.began_with = outer, inner.began_with or inner.text
    else:
        event, inner.ended_with = inner, outer.text
    event.stack, event.fate, event.last_line = stack, outer.fate, outer.last_line
    event.steps, event.output, event.is_from_child = outer.steps, outer.output, outer.is_from_child
    return event


def _continues_message(trace: Trace, line: str, number: int) -> bool:
    """Add the line to the exception above it, if that one's message has not come to its end."""
    event = trace.exception
    if not event or event.cause or event.ended_with or number - (event.line or 0) > _MESSAGE_LINES:
        return False
    if number - trace.last_line > 2 or not _UNFINISHED.search(event.text[-20:]):
        return False
    column = trace.message_column
    has_prefix = column > 0 and line[:column].endswith((": ", "] ", ") ", "| ", "Z ", ":"))
    if text := line[column if has_prefix else 0 :].strip():
        event.text = f"{event.text} {text}"[:MAX_TEXT]
        event.last_line = trace.last_line = number
    return True


def _says_more_than_exception(event: Event, entry: causes.Entry, trace: Trace) -> bool:
    """An exception's message can go on for some lines before it says what is wrong. That line takes its place."""
    above = trace.exception
    if above is None or event.last_line - trace.last_line > _MESSAGE_LINES:
        return False
    if entry.id.startswith("worker-") or (entry.generic and not above.cause):
        return False
    if above.cause is None:
        says_more = entry.role in ("cause", "vague") and (above.text.endswith(":") or not entry.in_warnings)
    else:
        says_more = entry.role == "cause" and (
            causes.catalogue()[above.cause].role == "vague" or _is_wrapper(above)
        )
    if says_more:
        above.cause, above.text, above.line = event.cause, event.text, event.line
        above.fate = above.fate if trace.is_handled else min(above.fate, Fate.UNCAUGHT)
    return says_more


@functools.lru_cache(maxsize=1024)
def _exception_in(line: str, is_known: bool, position: int) -> re.Match[str] | None:
    raised = matching.exception_in(line)
    if raised is None:
        other = not is_known and any(map(line.__contains__, _OTHER_ERRORS)) and _OTHER_ERROR.search(line)
        return _LAST_WORD.search(line, 0, other.start()) if other else None  # the program's name
    is_word_in_message = raised[0].startswith("Error") and position < raised.start()
    return None if is_word_in_message else raised


def _is_open(trace: Trace, writer: Hashable, number: int) -> bool:
    """Whether this line may belong to a traceback that has not come to its exception."""
    if trace.exception or not (trace.frames or trace.is_announced):
        return False
    # Any number of other ranks' lines can come between two that have the same tag.
    return writer is not None or number - trace.last_line <= (6 if trace.frames else 200)


def _is_from_faulthandler(crash: Event) -> bool:
    """It says "Fatal Python error" or "Windows fatal exception", and then gives the stacks."""
    return "atal " in crash.text


def _is_wrapper(event: Event) -> bool:
    return event.cause is not None and causes.catalogue()[event.cause].is_wrapper
