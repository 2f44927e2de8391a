"""The report as styled lines for a terminal. They hold no markup, so nothing in a log can act as any."""

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from diagdist.model.report import JOB_NOTES, WORST_FIRST, Report, Result, Status
from diagdist.report import boundary, fields, grid, markers, shells
from diagdist.report.blocks import Calls, Field, Span, Verbatim, quote
from diagdist.report.findings import (
    Finding,
    best_fixes,
    findings,
    headline,
    system_line,
    tally,
)
from diagdist.report.sanitize import one_line, plain
from diagdist.report.wording import abbreviate, name_ranks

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
_NOTES = ("log.skipped", "log.ending", "log.bundles", "log.cut-short", *JOB_NOTES)
_WITH_FIGURES = ("gpu.nccl", "gpu.kernel", "gpu.all-reduce", "gpu.ecc")
_OUTCOMES = {"pass": "passed", "fail": "failed", "warn": "warned", "error": "broke", "skip": "blocked"}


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


def render(report: Report, width: int = 100) -> list[Text]:
    page = Page(width)
    if report.cells:
        _write_grid(page, report)
    elif report.is_about_a_job:
        _write_job(page, report)
    else:
        _write_checks(page, report)
    _write_changes(page, report)
    return page.lines


def marked(report: Report, lines: list[Text], is_brief: bool = False) -> list[Text]:
    """The lines between the two markers, for output that may end up in a log."""
    return [Text(markers.BEGIN, "dim"), *lines, Text(markers.end_line(report, not is_brief), "dim")]


def _write_job(page: Page, report: Report) -> None:
    titles = {cause.id: cause for cause in report.causes}
    found = findings(report)
    for finding in found:
        page.prose(finding.heading, label(finding.root.status), "bold")
        page.fields(fields.of_finding(finding, (), report.environment.os))
        page.blank()
    for result in report.results:
        if result.status == "pass" and (cause := titles.get(result.cause or "")):
            page.prose(
                f"Harmless, line {result.line}: {cause.title} [{cause.id}]. {cause.explanation}",
                label("pass"),
                "dim",
            )
    notes = [
        result
        for result in report.results
        if (result.family == "dumps" or result.id in _NOTES) and not result.is_problem
    ]
    for note in notes:
        page.prose(note.summary, Text("Note  "))
    if not found and report.command == "audit":
        is_pass = any(result.id == "job.audit" for result in notes)
        page.prose(
            "No fault found." if is_pass else f"No verdict: {report.results[0].summary}.", style="bold"
        )
    elif not found and report.command != "reduce":
        done = "; ".join(
            result.summary for result in report.results if not result.cause and result not in notes
        )
        page.prose(
            f"No known cause of failure: {done}." if done else "No known cause of failure.", style="bold"
        )
        if report.command == "explain":
            page.prose("A job that hangs often prints nothing. Rerun it under `diagdist run`, or use --pid.")
    elif report.command in ("run", "audit"):
        page.prose(
            f"{'Warning' if found[0].root.status == 'warn' else 'Verdict'}: {_verdict(found[0])}",
            style="bold",
        )
    if report.digest:
        if page.lines[-1]:
            page.blank()
        page.prose("Digest", style="bold")
        page.verbatim("\n".join(report.digest), 2)
    while page.lines and not page.lines[-1]:
        page.lines.pop()


def _verdict(finding: Finding) -> str:
    root = finding.root
    if not root.culprits:
        return finding.heading
    return f"{'likely ' if root.is_likely and root.reported_by else ''}{name_ranks(root.culprits)}. {finding.heading}"


def _write_checks(page: Page, report: Report) -> None:
    for result in report.results:
        if result.family == "bisect":
            page.prose(result.summary, style="bold")
            page.fields(fields.of_search(result))
            page.blank()
    page.prose(system_line(report), style="bold")
    page.blank()
    families: dict[str, list[Result]] = {}
    for result in report.results:
        if not result.test and result.family != "bisect":
            families.setdefault(result.family, []).append(result)
    for family, results in families.items():
        if family == "cluster":
            _layers(page, results)
        else:
            _area(page, family, results)
    best = best_fixes(report)
    for finding in findings(report):
        page.blank()
        page.prose(finding.heading, label(finding.root.status), "bold")
        page.fields(fields.of_finding(finding, best, report.environment.os))
    page.blank()
    page.prose(f"{headline(report)}: {tally(report)} in {report.seconds:.1f} s.", style="bold")


def _area(page: Page, family: str, results: Sequence[Result]) -> None:
    """One line for a family of checks, and under it what was not run and why."""
    not_run = [result for result in results if result.status == "skip" and not result.due_to]
    others = [result for result in results if result not in not_run]
    worst = min((result.status for result in results), key=WORST_FIRST.index)
    if worst == "pass" and any(result.status == "skip" for result in others):
        worst = "skip"  # an area that was cut short is not "ok"
    lead = label(worst, f"{family:<13}")
    indent = Text(" " * len(lead))
    if others:
        page.prose(_outcomes(others), lead)
    if not_run:
        page.prose(_reasons(not_run, is_whole_area=not others), indent if others else lead, "dim")
    for line in _tables(results):
        page.prose(line, indent, "dim")


def _outcomes(results: Sequence[Result]) -> str:
    if all(result.status == "pass" for result in results):
        return _short_names(results)
    parts = []
    for status in WORST_FIRST:
        if alike := [result for result in results if result.status == status]:
            which = str(len(alike)) if status in ("pass", "skip") else _short_names(alike)
            parts.append(f"{which} {_OUTCOMES[status]}")
    return "; ".join(parts)


def _reasons(not_run: Sequence[Result], is_whole_area: bool) -> str:
    by_reason: dict[str, list[Result]] = {}
    for result in not_run:
        by_reason.setdefault(result.summary, []).append(result)
    if is_whole_area and len(by_reason) == 1:
        return not_run[0].summary
    return "not run: " + "; ".join(f"{_short_names(alike)} ({why})" for why, alike in by_reason.items())


def _short_names(results: Sequence[Result]) -> str:
    return ", ".join(result.id.partition(".")[2] for result in results)


def _layers(page: Page, results: Sequence[Result]) -> None:
    """One line for each, since their figures matter even when they pass."""
    for result in results:
        if not (result.status == "skip" and result.due_to):
            lead = label(result.status, f"{result.id.partition('.')[2]:<16}")
            page.prose("see below" if result.is_problem else result.summary, lead)
    if blocked := [r.id.partition(".")[2] for r in results if r.status == "skip" and r.due_to]:
        page.prose(", ".join(blocked), label("skip", f"{'blocked':<16}"), "dim")


def _tables(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if result.status == "pass" and result.id in _WITH_FIGURES:
            yield result.summary
        if result.details and set(result.details.values()) <= {"yes", "no"}:
            for answer, heading in (("yes", "supported"), ("no", "not supported")):
                if names := [name for name, value in result.details.items() if value == answer]:
                    yield f"{heading}: {', '.join(names)}"


def _write_grid(page: Page, report: Report) -> None:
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
    tested = grid.what_was_tested(report)
    for name, counts in tested:
        page.prose(counts, Text(f"{one_line(name)}: ", "bold"))
    _crossing_tests(page, report)
    if tested:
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


def _crossing_tests(page: Page, report: Report) -> None:
    crossing = [f"{name} ({ranks})" for name, ranks in grid.ranks_by_test(report).items() if ranks != "1"]
    if crossing:
        page.prose(abbreviate(crossing, 8), Text("Crossed ranks: ", "bold"), "dim")


def _heading(group: grid.Group) -> str:
    return group.finding.heading + group.remark


def _write_changes(page: Page, report: Report) -> None:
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
