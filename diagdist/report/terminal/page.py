"""Styled lines for a terminal. They hold no markup, so nothing in a log can act as any."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence

from rich.text import Text

from diagdist.report import shells
from diagdist.report.document.blocks import Calls, Field, Span, Verbatim
from diagdist.report.model import Status
from diagdist.report.sanitize import one_line, plain

_LISTING_INDENT = 17
_MIN_COLUMN = 18
_STYLES = {"none": "", "strong": "bold", "faint": "dim"}
LABELS: dict[Status, tuple[str, str]] = {
    "pass": ("ok", "green"),
    "warn": ("WARN", "bold yellow"),
    "fail": ("FAIL", "bold red"),
    "skip": ("skip", "dim"),
    "error": ("ERROR", "bold magenta"),
}


class Page:
    def __init__(self, width: int) -> None:
        self.lines: list[Text] = []
        self._width = max(width, 60)

    def blank(self) -> None:
        self.lines.append(Text())

    def prose(self, text: str, lead: Text | None = None, style: str = "") -> None:
        """Wrapped text, hanging under the end of `lead`."""
        lead = lead or Text()
        room = max(self._width - len(lead), 30)
        for line in textwrap.wrap(one_line(text, 1200), room, break_long_words=False, break_on_hyphens=False):
            self.lines.append(Text.assemble(lead, (line, style)))
            lead = Text(" " * len(lead))

    def verbatim(self, text: str, indent: int, style: str = "") -> None:
        """Never wrapped, so that it can be pasted."""
        self.lines.extend(Text(" " * indent + line, style) for line in plain(text).splitlines())

    def fields(self, fields: Iterable[Field]) -> None:
        for field in fields:
            for number, part in enumerate(field.parts):
                lead = Text.assemble("      ", (f"{'' if number else field.label:<9}", "bold"))
                if isinstance(part, Verbatim):
                    self._listing(part)
                elif isinstance(part, Calls):
                    self._table(part, lead)
                else:
                    self.prose("".join(map(_text_of, part.line)), lead, _STYLES[part.emphasis])

    def _table(self, table: Calls, lead: Text) -> None:
        label_width = max((len(row.label) for row in table.rows), default=0) + 3
        width = max((self._width - len(lead) - label_width) // len(table.header), _MIN_COLUMN)

        def add(label: str, cells: Sequence[Sequence[str]], style: str) -> None:
            columns = [
                [piece for line in cell for piece in textwrap.wrap(one_line(line), width - 2)]
                for cell in cells
            ]
            for number, pieces in enumerate(list(itertools.zip_longest(*columns, fillvalue="")) or [()]):
                text = ("" if number else label).ljust(label_width) + "".join(
                    each.ljust(width) for each in pieces
                )
                margin = lead if len(self.lines) == first_line else Text(" " * len(lead))
                self.lines.append(Text.assemble(margin, (text.rstrip(), style)))

        first_line = len(self.lines)
        add("", [[title] for title in table.header], "bold")
        for row in table.rows:
            add(
                f"> {row.label}" if row.is_difference else f"  {row.label}",
                row.cells,
                "bold" if row.is_difference else "",
            )
        if table.first_difference is not None:
            self.prose("> marks the first call that differs.", Text(" " * len(lead)), "dim")

    def _listing(self, listing: Verbatim) -> None:
        if listing.shell is None:
            self.verbatim(listing.text, _LISTING_INDENT, "dim")
        elif listing.shell is shells.POSIX:
            self.verbatim(listing.text, _LISTING_INDENT, "cyan")
        else:
            self.verbatim(f"{listing.shell.name + ':':<12}{listing.text}", _LISTING_INDENT, "cyan")


def _text_of(span: Span) -> str:
    return span if isinstance(span, str) else span.text


def label(status: Status, then: str = "") -> Text:
    word, style = LABELS[status]
    return Text.assemble((f"{word:<6}", style), plain(then))
