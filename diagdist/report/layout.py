"""A report laid out as a bug report: verdict, cause, fixes, reproducer, then the details folded away."""

from collections.abc import Iterator, Mapping, Sequence

from diagdist.model import stacks
from diagdist.model.report import JOB_NOTES, Fix, Report, Result
from diagdist.report import boundary, fields, grid
from diagdist.report.blocks import Block, Code, Folded, Heading, Line, Strong, Table, Verbatim, paragraph
from diagdist.report.findings import (
    Finding,
    best_fixes,
    findings,
    headline,
    system_line,
    tally,
    telling_evidence,
)
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate, counted, redaction_notice

_ROWS_IN_A_TABLE = 50
_RANKS_LISTED = 200


def document(report: Report, log_limit: int | None = None) -> list[Block]:
    """`log_limit` is the number of characters kept of each log and stack."""
    blocks = list(_grid(report, log_limit)) if report.cells else _single(report, log_limit)
    if report.changes is not None:
        rows = tuple(
            ((c.kind,), (Code(c.cell),), (Code(c.name),), (Code(c.before),), (Code(c.after),))
            for c in report.changes
        )
        body = (
            Table(("Change", "Cell", "What", "Before", "Now"), rows)
            if rows
            else paragraph("Nothing differs.")
        )
        first_detail = next((n for n, block in enumerate(blocks) if isinstance(block, Folded)), len(blocks))
        spot = len(blocks) if report.cells else first_detail
        blocks[spot:spot] = [Heading(3, ("Against the other report",)), body]
    if report.redactions:
        blocks.append(paragraph(redaction_notice(report.redactions)))
    return blocks


def _grid(report: Report, log_limit: int | None) -> Iterator[Block]:
    yield Heading(2, (f"diagdist matrix. {grid.headline(report)}",))
    for os, (columns, rows) in grid.tables(report).items():
        cells = (
            ((f"torch {torch}",), *(_states(row.get(c, [])) for c in columns)) for torch, row in rows.items()
        )
        yield Table((os, *columns), tuple(cells))
    if tested := grid.what_was_tested(report):
        yield Table(("Cell", "Its tests"), tuple(((Code(name),), (words,)) for name, words in tested))
    for (status, message), ids in grid.notices(report).items():
        word, _, reason = message.partition(": ")
        yield paragraph(
            Strong(word, status), ": ", Code(reason.replace("`", "")), " in ", Code(abbreviate(ids))
        )
    in_full, in_brief = grid.split_for_display(grid.groups(report))
    for group in in_full:
        yield from _group(group, report, log_limit)
    if in_brief:
        yield from _more_tests(in_brief, report)
    ranks = [((Code(name),), (count,)) for name, count in grid.ranks_by_test(report).items()]
    if ranks and log_limit != 0:
        table = Table(("Test", "Ranks that exchanged data"), tuple(ranks[:_RANKS_LISTED]))
        yield Folded(f"{counted(len(ranks), 'test')} formed a process group", (table,))


def _group(group: grid.Group, report: Report, log_limit: int | None) -> Iterator[Block]:
    cell, finding = group.members[0]
    yield _heading(finding, group.remark)
    yield from fields.of_group(group, report)
    log = _log(group.witness, log_limit, []) if log_limit != 0 else None
    logs = [log] if log else []
    if finding.root.family == "matrix":
        yield from logs
    else:
        yield Folded(
            f"Details from {group.cell_ids[0]}",
            (*_details(finding, best_fixes(cell), cell.environment.os), *logs),
        )


def _more_tests(groups: Sequence[grid.Group], report: Report) -> Iterator[Block]:
    yield Heading(3, (counted(len(groups), "more failing test"),))
    # In several tables, since one that does not fit a comment is left out whole.
    for start in range(0, len(groups), _ROWS_IN_A_TABLE):
        rows = (
            (
                (Code(group.finding.root.name), group.remark),
                (boundary.describe(group, report),),
                (Code(one_line(group.finding.root.summary, 100)),),
            )
            for group in groups[start : start + _ROWS_IN_A_TABLE]
        )
        yield Table(("Test", "Where", "Error"), tuple(rows))


def _states(words: list[str]) -> Line:
    return tuple(span for word in words for span in (Strong(word, grid.STATES[word]), " "))


def _single(report: Report, log_limit: int | None) -> list[Block]:
    blocks: list[Block] = [
        Heading(2, (f"diagdist {report.command}: {headline(report)}",)),
        paragraph(Code(system_line(report)), ": " if system_line(report) else "", f"{tally(report)}."),
    ]
    for result in report.results:
        if result.family == "bisect":
            blocks += [paragraph(Strong(result.summary)), *fields.of_search(result)]
    found, best = findings(report), best_fixes(report)
    for finding in found:
        blocks += [_heading(finding), *_details(finding, best, report.environment.os)]
    if report.is_about_a_job:
        notes = [result for result in report.results if result.id in JOB_NOTES and not result.is_problem]
        blocks += [paragraph(f"{note.summary}.") for note in notes]
    if report.digest:
        blocks += [Heading(3, ("Digest",)), Verbatim("\n".join(report.digest))]
    blocks += [_checks(report), _environment(report)]
    if log_limit != 0:
        shown: list[str] = []
        blocks += [
            log for finding in found for result in finding.problems if (log := _log(result, log_limit, shown))
        ]
    return blocks


def _heading(finding: Finding, remark: str = "") -> Heading:
    root = finding.root
    word = (
        Strong(remark.strip(" ()").capitalize(), "warn")
        if remark
        else Strong(root.status.upper(), root.status)
    )
    return Heading(3, (word, f" {finding.title} ", Code(root.test or root.cause or "")))


def _details(finding: Finding, best: Sequence[Fix], system: str) -> Iterator[Block]:
    """The finding's fields, and its reproducer."""
    yield from fields.of_finding(finding, best, system)
    if (result := finding.reproduced_by) and result.reproducer:
        note = ". It has not been run." if result.reproducer.reproduced is None else ""
        yield paragraph(Strong("Reproducer"), " ", Code(f"{result.id}.py"), note)
        yield Verbatim(result.reproducer.source, "python")


def _checks(report: Report) -> Block:
    rows = (((Code(r.name),), (Strong(r.status, r.status),), (Code(r.summary),)) for r in report.results)
    tables = [pairs(result.id, result.details) for result in report.results if result.details]
    return Folded("All checks", (Table(("Check", "Status", "Summary"), tuple(rows)), *tables))


def _environment(report: Report) -> Block:
    environment = report.environment
    basics = {"OS": environment.os, "Python": environment.python, "torch": environment.torch or "none"}
    sections = {
        "System": {**basics, **environment.details, "diagdist": report.diagdist},
        "Package": environment.packages,
        "Variable": environment.variables,
    }
    return Folded("Environment", tuple(pairs(name, items) for name, items in sections.items() if items))


def pairs(title: str, items: Mapping[str, str]) -> Table:
    return Table((title, "Value"), tuple(((name,), (Code(value),)) for name, value in items.items()))


def _log(result: Result, limit: int | None, shown: list[str]) -> Block | None:
    """`shown` has the texts that the document holds so far, and gains this result's."""

    def once(text: str) -> Block:
        shown.append(shortened := _shortened(stacks.without_repeats(f"{text}\n", shown).rstrip(), limit))
        return Verbatim(shortened)

    blocks: list[Block] = []
    for who, item in telling_evidence(result):
        blocks.append(paragraph(Code(f"{who}: {item.stage}" if item.stage else who)))
        if text := item.stack or item.error:
            blocks.append(once(text))
    if result.log:
        blocks += [paragraph("Output:"), once(result.log)]
    return Folded(f"Stacks and log of {result.name}", tuple(blocks)) if blocks else None


def _shortened(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit} characters left out ...]\n{text[-limit // 2 :]}"
