"""Match text against the catalogue. Every command uses this matcher, so a line means the same to all."""

import functools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from diagdist.causes import loading
from diagdist.causes.entries import Entry
from diagdist.causes.literals import LiteralSearch, literals
from diagdist.causes.loading import catalogue

MAX_LINE = 4000

EXCEPTION = re.compile(
    r"(?<![\w.'\"(])(?<!raise )(?<!except )"
    r"((?:[A-Za-z_]\w*\.){0,9}(?:[A-Z_]\w{0,60})?(?:Error|Exception|Exit|Interrupt))"
    r"(?:\([\w.]+\))?(: |:?\s*$)"  # Ray writes RayTaskError(KeyError)
)
WARNING = re.compile(
    r"\[W[ \d\]]|(?:^|[ :\]])[WI]\d{4} \d|\b(?:WARNING|INFO|DEBUG|XFAIL|SKIPPED)\b|\w+Warning: |[Ww]arning: "
)
_TRACEBACK_LINE = re.compile(r'\s*File ".*", line \d|Traceback \(most')


class Match(NamedTuple):
    entry: Entry
    position: int  # in the line


class Matcher:
    """The catalogue's patterns, each behind a cheap test for its literal text."""

    def __init__(self, entries: Collection[Entry]) -> None:
        self._order = {entry.id: number for number, entry in enumerate(entries)}
        self._signatures = [
            (text, signature, entry)
            for entry in entries
            for signature in entry.signatures
            for text in literals(signature)
        ]
        conditions = {pattern for entry in entries for pattern in entry.when}
        conditions |= {pattern for entry in entries for other in entry.maybe for pattern in other.when}
        self._conditions = [(text, pattern) for pattern in conditions for text in literals(pattern)]
        self.literals = [row[0] for row in self._signatures] + [row[0] for row in self._conditions]
        self._literals = LiteralSearch(self.literals)

    def in_line(self, line: str) -> Match | None:
        """The most specific entry that this line shows. A warning shows only those that say it can."""
        return self._match(line, self._literals.numbers_in(line))

    def in_line_with_conditions(self, line: str) -> tuple[Match | None, set[str]]:
        rows = self._literals.numbers_in(line)
        return (self._match(line, rows), self._conditions_at(line, rows)) if rows else (None, set())

    def _match(self, line: str, rows: Sequence[int]) -> Match | None:
        for row in rows:
            if row >= len(self._signatures):
                break
            _, signature, entry = self._signatures[row]
            if not (found := signature.search(line)):
                continue
            if entry.in_warnings or entry.role == "noise" or not is_warning(line[: found.start()]):
                return Match(entry, found.start())
        return None

    def in_text(self, text: str, stack: str = "") -> Entry | None:
        """The entry that says most about an error or some output. `stack` is the error's traceback."""
        lines = dict.fromkeys([*_messages(stack), *_messages(text)])
        matches = filter(None, (self.in_line(line[:MAX_LINE]) for line in lines))
        entries = [
            entry
            for entry, _ in matches
            if entry.role != "noise" and not entry.is_wrapper and fits_stack(entry, stack)
        ]
        return min(entries, key=lambda entry: (entry.role != "cause", self._order[entry.id]), default=None)

    def conditions_in(self, text: str) -> set[str]:
        """The `when` patterns that this text has."""
        return self._conditions_at(text, self._literals.numbers_in(text))

    def _conditions_at(self, text: str, rows: Sequence[int]) -> set[str]:
        first = len(self._signatures)
        patterns = (self._conditions[row - first][1] for row in rows if row >= first)
        return {pattern.pattern for pattern in patterns if pattern.search(text)}


@functools.cache
def for_jobs() -> Matcher:
    return Matcher([entry for entry in catalogue().values() if not entry.doctor_only])


@functools.cache
def for_doctor() -> Matcher:
    return Matcher(catalogue().values())


def add_causes(paths: Sequence[Path]) -> None:
    """Put a project's own causes before the built-in ones, for the rest of this process."""
    loading.add_files(paths)
    for cached in (catalogue, for_jobs, for_doctor):
        cached.cache_clear()
    catalogue()


def is_definite(cause: str | None) -> bool:
    """Whether it is one thing that went wrong, and not an error with many reasons."""
    return cause is not None and catalogue()[cause].role == "cause"


def definite_cause(text: str) -> str | None:
    entry = for_doctor().in_text(text) if text else None
    return entry.id if entry and is_definite(entry.id) else None


def refined(cause: str, conditions: Collection[str]) -> str:
    """The more specific cause that the rest of the evidence points to, if there is one."""
    for entry in catalogue().values():
        if entry.refines == cause and all(pattern.pattern in conditions for pattern in entry.when):
            return entry.id
    return cause


def fits_stack(entry: Entry, stack: str) -> bool:
    """Whether the traceback passes where the entry says that it must. One frame is too few to tell."""
    return not entry.frames or stack.count('File "') < 2 or bool(entry.frames.search(stack))


def exception_in(line: str) -> re.Match[str] | None:
    """Where this line names an exception. The search is slow, and most lines are spared it."""
    has_name = "Error" in line or "Exception" in line or "Exit" in line or "Interrupt" in line
    return EXCEPTION.search(line) if has_name else None


def is_warning(prefix: str) -> bool:
    return bool(WARNING.search(prefix)) and not EXCEPTION.search(prefix)


def _messages(text: str) -> list[str]:
    """The lines that are neither a traceback's frames nor the source code under them."""
    messages, is_under_frame = [], False
    for line in text.splitlines():
        if _TRACEBACK_LINE.match(line):
            is_under_frame = True
        elif not (is_under_frame and line.startswith("    ")):
            is_under_frame = False
            messages.append(line)
    return messages
