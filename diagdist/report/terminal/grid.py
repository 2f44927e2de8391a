"""A grid of cells, and a comparison, for a terminal."""

import itertools

from rich.text import Text

from diagdist.report import fields, grid
from diagdist.report.document.blocks import Field, quote
from diagdist.report.grid import boundary
from diagdist.report.model import Report
from diagdist.report.sanitize import one_line
from diagdist.report.terminal.page import LABELS, Page, label
from diagdist.report.wording import abbreviate


def write(page: Page, report: Report) -> None:
    for os, (columns, rows) in grid.tables(report).items():
        first = max(len(os), *(len(torch) + 8 for torch in rows)) + 2
        widths = [max(len(column), 8) + 2 for column in columns]
        header = "".join(
            one_line(title).ljust(width)
            for title, width in zip([os, *columns], [first, *widths], strict=True)
        )
        page.lines.append(Text(header.rstrip(), "bold"))
        for torch, states in rows.items():
            line = Text(f"  torch {one_line(torch)}".ljust(first))
            for column, width in zip(columns, widths, strict=True):
                words = states.get(column, [])
                line.append(
                    ("/".join(words) or "-").ljust(width),
                    LABELS[grid.STATES[words[0]]][1] if words else "dim",
                )
            line.rstrip()
            page.lines.append(line)
        page.blank()
    for (status, message), cells in grid.notices(report).items():
        page.prose(message, label(status), "bold")
        page.fields([Field("Cells", [quote(abbreviate(cells))])])
        page.blank()
    in_full, in_brief = grid.split_for_display(grid.groups(report))
    for group in in_full:
        page.prose(_heading(group), label(group.finding.root.status), "bold")
        page.fields(fields.of_group(group, report))
        page.blank()
    for group in in_brief:
        where = boundary.describe(group, report)
        page.prose(f"{_heading(group)}: {where}", label(group.finding.root.status))
    if in_brief:
        page.blank()
    page.prose(f"{grid.headline(report)}.", style="bold")


def _heading(group: grid.Group) -> str:
    return group.finding.heading + group.remark


def write_changes(page: Page, report: Report) -> None:
    if report.changes is None:
        return
    page.blank()
    page.prose(
        "Against the other report:" if report.changes else "Nothing differs from the other report.",
        style="bold",
    )
    for kind, changes in itertools.groupby(report.changes, lambda change: change.kind):
        page.prose(kind.capitalize(), Text("  "), "bold")
        for change in changes:
            page.prose(f"{change.cell} {change.name}: {change.before} -> {change.after}", Text("    "))
