"""The pieces of a report, which the terminal, Markdown and HTML each write in their own way.

A plain string is prose, in which `backticks` mark code. Nothing in any piece is markup.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Literal, NamedTuple

from diagdist.model.report import RecordedCall, Timeline
from diagdist.report.sanitize import one_line
from diagdist.report.shells import POSIX, Shell
from diagdist.report.wording import name_ranges

_MAX_SPAN = 2000
_TRUSTED_LINK = re.compile(r"https://(github\.com|(\w+\.)?pytorch\.org)/[\w./#-]*", re.ASCII)


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Strong:
    text: str
    tone: str = ""  # a status, for colour


@dataclass(frozen=True)
class Link:
    text: str


Span = str | Code | Strong | Link
Line = tuple[Span, ...]
Emphasis = Literal["none", "strong", "faint"]


@dataclass(frozen=True)
class Heading:
    level: int
    line: Line


@dataclass(frozen=True)
class Paragraph:
    line: Line
    emphasis: Emphasis = "none"  # only the terminal, which has no other means, shows it


@dataclass(frozen=True)
class Verbatim:
    """Lines that must not be wrapped. With a `shell`, they are for pasting."""

    text: str
    language: str = "text"
    shell: Shell | None = None


@dataclass(frozen=True)
class Table:
    header: tuple[str, ...]
    rows: tuple[tuple[Line, ...], ...]


class CallRow(NamedTuple):
    label: str
    is_difference: bool
    cells: Sequence[Sequence[str]]  # the lines of each column


@dataclass(frozen=True)
class Calls:
    """The ranks' last calls, side by side."""

    timelines: Sequence[Timeline]
    first_difference: int | None

    @property
    def header(self) -> list[str]:
        return [name_ranges(timeline.ranks) for timeline in self.timelines]

    @property
    def rows(self) -> list[CallRow]:
        by_row = [{call.row: call for call in timeline.calls} for timeline in self.timelines]
        rows, previous = [], None
        for number in sorted({row for calls in by_row for row in calls}):
            if previous is not None and number > previous + 1:
                rows.append(CallRow("...", False, [[] for _ in by_row]))
            # Rows from 1 are the calls' numbers in their group. Others count back from the wait.
            label = f"#{number}" if number > 0 else str(number or "now")
            cells = [_call_cell(calls.get(number)) for calls in by_row]
            rows.append(CallRow(label, number == self.first_difference, cells))
            previous = number
        return rows


@dataclass(frozen=True)
class Field:
    """A part of a finding, under a label."""

    label: str
    parts: Sequence[Paragraph | Verbatim | Calls]


@dataclass(frozen=True)
class Folded:
    title: str
    blocks: "tuple[Block, ...]"


Block = Heading | Paragraph | Verbatim | Table | Calls | Field | Folded


def paragraph(*line: Span) -> Paragraph:
    return Paragraph(line)


def prose(text: str, emphasis: Emphasis = "none") -> Paragraph:
    """diagdist's own words."""
    return Paragraph((text,), emphasis)


def quote(text: str, emphasis: Emphasis = "none") -> Paragraph:
    """Text from the machine or the job."""
    return Paragraph((Code(text),), emphasis)


def unlabelled(field: Field) -> Iterator[Paragraph | Verbatim | Calls]:
    """A field's parts as a document shows them, with the label in front of the first."""
    label: Line = (Strong(f"{field.label}:"), " ") if field.label else ()
    for part in field.parts:
        if isinstance(part, Paragraph):
            yield Paragraph((*label, *part.line))
        else:
            yield from [Paragraph(label)] if label else []
            yield _with_caption(part) if isinstance(part, Verbatim) else part
        label = ()


def _with_caption(block: Verbatim) -> Verbatim:
    if block.shell is None:
        return block
    caption = "" if block.shell is POSIX else f"{block.shell.comment} {block.shell.name}\n"
    return Verbatim(caption + block.text, block.shell.name.lower())


def as_table(calls: Calls) -> Table:
    rows = []
    for row in calls.rows:
        label = Strong(f"{row.label}, first difference", "fail") if row.is_difference else row.label
        cells = (tuple(span for line in cell for span in (Code(line), " ")) for cell in row.cells)
        rows.append(((label,), *cells))
    return Table(("Call", *calls.header), tuple(rows))


def describe_call(call: RecordedCall) -> str:
    words = [call.name]
    if call.peer is not None:
        words.append(f"{'to' if call.name in ('send', 'reduce', 'gather') else 'from'} {call.peer}")
    if call.shape is not None:
        words.append(f"{call.dtype}[{','.join(map(str, call.shape))}]")
    if call.group:
        words.append(f"on {call.group}")
    return " ".join(words if call.is_finished else [*words, "(waits)"])


def _call_cell(call: RecordedCall | None) -> list[str]:
    if call is None:
        return ["-"]
    site = call.site
    places = [f"{PureWindowsPath(site.file).name}:{site.line} {site.function}"] if site else []
    return [describe_call(call), *places]


def link(address: str) -> Link | Code:
    return Link(address) if _TRUSTED_LINK.fullmatch(address) else Code(address)


def spans(line: Line) -> list[Span]:
    """Each on one line, and with prose split at its backticks. Empty ones are left out."""
    found: list[Span] = []
    for span in line:
        if isinstance(span, str):
            for number, part in enumerate(re.split("`([^`]+)`", _flattened(span))):
                if part:
                    found.append(Code(part) if number % 2 else part)
        elif isinstance(span, Link):
            found.append(span)
        elif text := one_line(span.text, _MAX_SPAN):
            found.append(replace(span, text=text))
    return found


def _flattened(prose: str) -> str:
    """On one line, keeping the spaces that set it apart from its neighbours."""
    if prose.isspace():
        return " "
    before = " " if prose[:1].isspace() else ""
    after = " " if prose[-1:].isspace() else ""
    return before + one_line(prose, _MAX_SPAN) + after
