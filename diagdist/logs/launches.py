"""One launch of a job within a log: its errors, whether it went on after each, and how it ended."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from diagdist import causes
from diagdist.logs import collectives, origin
from diagdist.logs.events import Event, Events, Fate

# What a launcher prints first.
BANNERS = (
    "Setting OMP_NUM_THREADS environment",
    "nohup: ignoring input",
    ":main] cmd = ",
    "to `accelerate launch`",
)
COMPLETIONS = (
    "raining complete",
    "raining finished",
    "raining is complete",
    "raining done",
    "exits successfully",
)
# What it prints once all of its workers have gone, so that none can still flush its output.
_GIVES_UP = re.compile(
    r"failed \(exitcode|ChildFailedError|exits with return code|Process(Raised|Exited)Exception|CalledProcessError"
)
_HINTS = ("step", "epoch", "iter", "batch", "loss", "s/s", '" 200', "startup")
_FIGURE = r"\d[\d.,/e+-]*\d|\d"
_PROGRESS = re.compile(
    rf"\b(?:step|epoch|iter|iteration|batch)\b(?:[ :=#\[]*(?:{_FIGURE})|$)|loss\w*['\"]?[ :=]+(?:{_FIGURE})"
    r"|\d[\d.]* ?(?:tokens?/s|toks/s)|\" 200\b|startup complete"
)
_NOT_PROGRESS = re.compile(r"Error|Exception|File \"|wandb: |[Ff]ail|Namespace\(")
_BAR = re.compile(r"(?<!\d)(\d+(?:/\d+|it)) \[\d")
_MOVING_BAR = 3  # different counts. A bar is drawn once or twice more as its process dies.
# More ordinary output than a few processes can hold in their buffers, and flush as they die.
_LONG_OUTPUT = 32_000
_LAST_LINES = 20
_PERSISTENT = 3  # a warning that comes this often is a retry that does not succeed
_IMPORT_ERROR = ("ImportError", "ModuleNotFoundError")


class Launch:
    def __init__(self, file: str, first_line: int = 1, has_launcher: bool = False) -> None:
        self.file, self.first_line, self.last_line = file, first_line, first_line
        self.events = Events()
        self.launcher = origin.LauncherNotes(file)
        self.collectives = collectives.Collectives(file)
        self.nccl = collectives.NcclNotes()
        self.has_launcher = has_launcher  # which would report a worker's death at once
        self.has_given_up = False
        self.death: Event | None = None  # the first error that has ended a process
        self.completed_at = 0  # the line that says so
        self.progress, self.progress_line = "", 0  # the last that was seen, as its figures only
        self.steps = 0  # how often progress was seen
        self.output = 0  # bytes in which nothing was worth parsing
        self._bar_counts: set[str] = set()

    @property
    def has_begun(self) -> bool:
        return bool(self.steps or self.death or self.completed_at)

    def note(self, event: Event) -> None:
        """As soon as an error begins, since its end may come after other processes' lines."""
        event.steps, event.output = self.steps, self.output
        self._bar_counts.clear()

    def note_fate(self, event: Event) -> None:
        if event.fate <= Fate.UNCAUGHT and not _is_noise(event):
            self.death = self.death or event
            self.has_given_up |= bool(event.cause and _GIVES_UP.search(event.text))

    def note_progress(self, figures: str, number: int) -> None:
        self.progress, self.progress_line, self.steps = figures, number, self.steps + 1

    def note_bar(self, line: str, number: int) -> None:
        if found := _BAR.search(line[-300:]):
            if len(self._bar_counts) < _MOVING_BAR:
                self._bar_counts.add(found[1])
            if len(self._bar_counts) == _MOVING_BAR:
                self.note_progress(found[1], number)

    def is_over_before(self, figures: str) -> bool:
        """Whether this progress is that of another launch."""
        if self.completed_at and "loss" in figures and not self.has_given_up:
            return re.sub(_FIGURE, "", figures) == re.sub(_FIGURE, "", self.progress)
        return self.has_given_up

    def is_over_at(self, death: Event) -> bool:
        """With no launcher, a script that died and then made steps again was started anew."""
        earlier = self.death
        if earlier is None or self.has_launcher or self.steps == earlier.steps:
            return False
        return earlier.rank is None and earlier.fate is Fate.UNCAUGHT and earlier.gist != death.gist

    @property
    def has_failed(self) -> bool:
        """By the word of a launcher, a scheduler, or a process that dies."""
        return any(event.fate is Fate.FATAL and not _is_noise(event) for event in self.events)

    def went_on_after(self, event: Event) -> bool:
        is_long = self.output - event.output > _LONG_OUTPUT
        if event.fate is Fate.FATAL or _is_hardware(event):
            return False
        if event.fate is Fate.UNCAUGHT:  # what follows may have been held in its buffers
            is_excused = event.text.startswith(_IMPORT_ERROR) or (event.recurs and event.count >= _PERSISTENT)
            return self.steps > event.steps and (is_excused or (is_long and event.is_from_child))
        return self.steps > event.steps or is_long or 0 < self.completed_at < (event.line or 0)

    def counting_events(self, has_failed: bool) -> Iterator[Event]:
        """Those that bear on how it ended. `has_failed` says that this log, or another of the job's, shows a failure."""
        events = list(self.events)
        left = [event for event in events if not self.went_on_after(event) or _is_noise(event)]
        errors = [
            event for event in left if event.is_exception and event.fate <= Fate.UNCAUGHT and _is_own(event)
        ]
        last_error = max(errors, key=lambda event: event.steps, default=None)
        is_stopped = any(_role(event) == "last-resort" for event in left)
        last_nccl_error = max(
            (e.last_line for e in left if e.fate <= Fate.LOGGED and "nccl" in e.text.lower()), default=0
        )
        for event in left:
            if _is_noise(event) or event.fate is Fate.FATAL or _is_hardware(event):
                yield event
            elif event.fate is Fate.UNCAUGHT:
                if not (last_error and last_error.steps > event.steps):
                    has_gone_on = self.steps > event.steps and not (has_failed or event.cause)
                    has_rival = not event.is_exception and any(not error.cause for error in errors)
                    yield replace(event, may_be_caught=has_gone_on or has_rival)
            elif _is_nccls_reason(event) and event.last_line <= last_nccl_error:
                yield event
            elif _is_telling(event) and not (event.fate is Fate.CAUGHT and errors):
                yield replace(event, may_be_caught=event.is_exception and (bool(errors) or not has_failed))
            elif (has_failed and not is_stopped) or self._ends_with(event):
                yield replace(event, is_doubtful=True, may_be_caught=True)

    def _ends_with(self, event: Event) -> bool:
        if event.recurs or event.is_plumbing:
            return False
        if event.fate is Fate.CAUGHT:
            return self.last_line - event.last_line <= 2 and bool(event.stack or event.cause)
        return self.last_line - event.last_line <= _LAST_LINES


def figures_of(line: str) -> str:
    """What a line says of the job's steps, without its other words. Empty if it shows no progress."""
    lowered = line[-1000:].lower()
    if "%|" in line or not any(map(lowered.__contains__, _HINTS)):
        return ""
    found = _PROGRESS.findall(lowered.rstrip())
    return " ".join(" ".join(found[:3]).split()) if found and not _NOT_PROGRESS.search(line) else ""


def first_failed(launches: Sequence[Launch]) -> Launch:
    """The first that died of an error of its own, or else the first that failed, or else the last."""
    counting = [(launch, list(launch.counting_events(launch.has_failed))) for launch in launches]
    for is_enough in (_is_own, lambda event: not _is_noise(event)):
        for launch, events in counting:
            if any(is_enough(event) and not event.is_doubtful for event in events):
                return launch
    return launches[-1]


def _role(event: Event) -> str:
    return causes.catalogue()[event.cause].role if event.cause else "cause"


def _is_noise(event: Event) -> bool:
    return _role(event) == "noise"


def _is_own(event: Event) -> bool:
    """Whether it says what went wrong, and not only that something did."""
    return _role(event) in ("cause", "vague")


def _is_hardware(event: Event) -> bool:
    """Such a fault counts whatever follows it, as in a kernel's log."""
    is_known = event.cause is not None and event.fate is Fate.UNCAUGHT
    return is_known and causes.catalogue()[event.cause or ""].action == "replace-node"


def _is_nccls_reason(event: Event) -> bool:
    """NCCL gives the reason for a failure as a warning."""
    return "NCCL WARN" in event.text and event.cause is not None and _role(event) == "cause"


def _is_telling(event: Event) -> bool:
    """Whether an error that was only logged is enough for a failure, given that nothing went on after it."""
    if event.recurs:
        return False
    if event.fate is Fate.CAUGHT:
        is_retried = (
            event.cause and not causes.catalogue()[event.cause].is_survivable and not event.is_exception
        )
        return bool(is_retried) and event.count >= _PERSISTENT and not re.search(" INFO|Waiting", event.text)
    # Libraries print the errors of optional imports as they start.
    return bool(
        event.cause or (event.stack and not event.is_plumbing and not event.text.startswith(_IMPORT_ERROR))
    )
