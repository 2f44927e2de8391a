"""The plan and gather steps of .github/workflows/distributed.yml. Not a public interface."""

import json
import os
import sys
from pathlib import Path

from diagdist.errors import UsageError
from diagdist.github import commands, comments, inputs
from diagdist.github.api import Refused
from diagdist.report import boundary, grid, loading, markdown
from diagdist.report.model import Cell, Report
from diagdist.report.plain import for_log, one_line
from diagdist.report.redaction import redact

MAX_SUMMARY_BYTES = 1_000_000


def plan() -> int:
    try:
        matrix = inputs.make_plan()
    except UsageError as error:
        commands.annotate("error", "diagdist has no cell to run", str(error))
        commands.set_output("problem", one_line(str(error), 1000))
        return 1
    for warning in matrix.warnings:
        commands.annotate("warning", "diagdist", warning)
    print(
        for_log(
            "\n".join(
                [
                    *(cell.id for cell in matrix.cells),
                    *(f"dropped {n}: {why}" for n, why in matrix.dropped.items()),
                ]
            )
        )
    )
    commands.set_output("matrix", json.dumps({"include": [cell.as_json() for cell in matrix.cells]}))
    return 0


def gather(folder: str) -> int:
    planned = json.loads(inputs.given("plan") or '{"include": []}')["include"]
    report = redact(
        grid.merge(_planned_reports(planned, Path(folder)), inputs.given("problem") or "the plan job failed")
    )
    commands.add_to_summary(markdown.render(report, MAX_SUMMARY_BYTES) + comments.run_link(os.environ))
    for (status, message), cells in grid.notices(report).items():
        commands.annotate("error" if status == "fail" else "notice", grid.some(cells, 2), message)
    for group in grid.groups(report):
        root = group.finding.root
        level = "notice" if group.is_expected else "warning" if root.status == "warn" else "error"
        where = f"{boundary.describe(group, report)}. In {grid.some(group.cell_ids)}"
        commands.annotate(level, root.cause or root.id, f"{group.finding.title}: {where}")
    is_red = bool(report.exit_code()) or inputs.given("cells_result") != "success"
    failing = [grid.label(cell).id for cell in report.cells if grid.STATES[grid.state(cell)] == "fail"]
    commands.set_output("verdict", "fail" if is_red else "pass")
    commands.set_output("failing-cells", json.dumps(failing))
    if is_red and not report.exit_code():
        commands.annotate(
            "error", "diagdist", "Every report is green, but a cell's job failed or was cancelled"
        )
    return int(not _comment(report) or is_red)


def _planned_reports(planned: list[dict[str, str]], folder: Path) -> list[Report]:
    """The artifacts come from jobs that ran the caller's code, so nothing in them is taken on trust."""
    found = {}
    for path in loading.search(folder) if folder.is_dir() else ():
        try:
            if (report := loading.read(path)).cell and not report.cells:
                found[grid.label(report).id] = report
        except UsageError as error:
            commands.annotate("warning", "diagdist", str(error))
    return [
        found.get(c["id"])
        or loading.not_run(Cell(c["id"], c["os"], c["python"], c["torch"], not_run="its job left no report"))
        for c in planned
    ]


def _comment(report: Report) -> bool:
    if not (target := inputs.given("comment_on")):
        return True
    try:
        issue = comments.find_issue(
            f"{os.environ['GITHUB_REPOSITORY']}#{target}" if target.isdecimal() else target, os.environ
        )
        text = comments.body(report, os.environ, inputs.given("artifact_prefix"))
        print(for_log(comments.post(issue, comments.token(os.environ), text)))
    except UsageError as error:
        # Forks get a read-only token, and an outage says nothing about torch. A wrong input is an error.
        is_input = str(error).startswith(repr(target)) or (
            isinstance(error, Refused) and error.status in (404, 410)
        )
        commands.annotate("error" if is_input else "warning", "diagdist could not comment", str(error))
        return not is_input
    return True


if __name__ == "__main__":
    sys.exit(plan() if sys.argv[1] == "plan" else gather(sys.argv[2]))
