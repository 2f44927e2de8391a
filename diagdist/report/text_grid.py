"""A grid of cells, and a comparison, for a terminal."""

import itertools

from rich.text import Text

from diagdist.report import boundary, grid
from diagdist.report.model import Report
from diagdist.report.page import LABELS, Page, field, label
from diagdist.report.plain import one_line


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
        page.prose(grid.some(cells), field("Cells"))
        page.blank()
    for group in grid.groups(report):
        finding = group.finding
        cause = f" [{finding.root.cause}]" if finding.root.cause else ""
        page.prose(
            finding.title + cause + " (expected)" * group.is_expected, label(finding.root.status), "bold"
        )
        page.prose(boundary.describe(group, report), field("Where"))
        page.prose(grid.some(group.cell_ids), field("Cells"))
        page.prose(f"{finding.root.id}: {finding.root.summary}", field("Seen"))
        for step in [step for step in finding.steps if step.works][:1]:
            page.prose(f"{step.fix.text.removesuffix('.')} (verified in {group.cell_ids[0]})", field("Fix"))
        page.blank()
    page.prose(f"{grid.headline(report)}.", style="bold")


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
