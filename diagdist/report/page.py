"""Styled lines for a terminal. They hold no markup, so nothing in a log can act as any."""

import textwrap

from rich.text import Text

from diagdist.report.model import Status
from diagdist.report.plain import one_line, plain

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


def label(status: Status, then: str = "") -> Text:
    word, style = LABELS[status]
    return Text.assemble((f"{word:<6}", style), plain(then))


def field(name: str) -> Text:
    return Text.assemble("      ", (f"{name:<9}", "bold"))
