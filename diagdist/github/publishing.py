"""Show a redacted report on GitHub: as the job's summary, as annotations, as outputs and as a comment."""

import json
import os
from collections.abc import Sequence

from diagdist.errors import UsageError
from diagdist.github import comments, inputs, runner
from diagdist.github.api import DEFAULT_URL, Api, Refused
from diagdist.model.report import Report
from diagdist.report import boundary, grid, markdown
from diagdist.report.blocks import Code, Strong, paragraph
from diagdist.report.findings import findings
from diagdist.report.sanitize import for_log
from diagdist.report.wording import abbreviate

MAX_SUMMARY_BYTES = 1_000_000
_LEVELS = {"error": "error", "fail": "error", "warn": "warning", "pass": "notice"}


def warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        runner.annotate("warning", "diagdist", warning)
        runner.add_to_summary(markdown.write([paragraph(Strong("Warning"), ": ", Code(warning))]) + "\n")


def summarize(report: Report) -> None:
    runner.add_to_summary(markdown.render(report, MAX_SUMMARY_BYTES) + comments.run_link(os.environ))


def annotate(report: Report) -> None:
    """One annotation for each cause and each failing test. GitHub shows the first ten of each level."""
    if not report.cells:
        for finding in findings(report):
            root = finding.root
            runner.annotate(_LEVELS[root.status], root.cause or root.id, f"{finding.title}: {root.summary}")
        return
    for (status, message), cells in grid.notices(report).items():
        runner.annotate(_LEVELS[status], abbreviate(cells, 2), message)
    for group in grid.groups(report):
        _annotate_group(group, report)


def _annotate_group(group: grid.Group, report: Report) -> None:
    finding, root = group.finding, group.finding.root
    level = "notice" if group.is_expected else _LEVELS[root.status]
    where = f"{boundary.describe(group, report)}. In {group.cells_text}"
    if root.test:
        message = f"{finding.heading}{group.remark}: {root.summary}. It {where}"
        runner.annotate(level, root.test, message, root.file, root.line)
        return
    message = f"{finding.title}: {where}"
    if root.family == "matrix":
        message += f". {root.summary}"
    if group.broken_tests:
        message += f". It also broke {abbreviate(group.broken_tests)}"
    runner.annotate(level, root.cause or root.id, message)


def set_outputs(report: Report, is_red: bool) -> None:
    failing = [grid.label(cell).id for cell in report.cells if grid.STATES[grid.state(cell)] == "fail"]
    runner.set_output("verdict", "fail" if is_red else "pass")
    runner.set_output("failing-cells", json.dumps(failing))


def comment(report: Report, key: str) -> bool:
    """Keep the comment with this key up to date, if one is wanted. Returns False for a wrong input."""
    if not (target := inputs.given("comment_on")):
        return True
    try:
        issue = comments.find_issue(
            f"{os.environ['GITHUB_REPOSITORY']}#{target}" if target.isdecimal() else target, os.environ
        )
    except UsageError as error:
        runner.annotate("error", "diagdist could not comment", str(error))
        return False
    try:
        text = comments.body(report, os.environ, key)
        print(for_log(comments.post(issue, comments.token(os.environ), text)))
    except UsageError as error:
        # Forks get a read-only token, and an outage says nothing about torch.
        is_missing = isinstance(error, Refused) and error.status in (404, 410)
        is_elsewhere = issue.repository.lower() != os.environ.get("GITHUB_REPOSITORY", "").lower()
        advice = " Another repository needs a comment-token that may write there." if is_elsewhere else ""
        level = "error" if is_missing else "warning"
        runner.annotate(level, "diagdist could not comment", f"{str(error).rstrip('.')}.{advice}")
        return not is_missing
    return True


def watch(report: Report, is_red: bool) -> None:
    """With `open-issue`, in a scheduled run. A pull request's result says nothing about the main branch."""
    variables = os.environ
    if inputs.given("open_issue").lower() != "true" or variables.get("GITHUB_EVENT_NAME") != "schedule":
        return
    key = f"{variables.get('GITHUB_WORKFLOW', '')} {inputs.given('artifact_prefix')}"
    try:
        api = Api(variables.get("GITHUB_API_URL", "").strip() or DEFAULT_URL, comments.token(variables))
        print(for_log(comments.update(api, variables["GITHUB_REPOSITORY"], key, report, is_red, variables)))
    except UsageError as error:
        advice = "open-issue needs the permission `issues: write`"
        runner.annotate("warning", "diagdist could not keep the issue", f"{str(error).rstrip('.')}. {advice}")
