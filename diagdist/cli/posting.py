"""`diagdist report --post`."""

import argparse
import os
import sys

from diagdist.cli import output
from diagdist.errors import UsageError
from diagdist.github import comments
from diagdist.model.report import Report


def post(report: Report, arguments: argparse.Namespace) -> None:
    issue = comments.find_issue(arguments.post, os.environ)
    if not (token := comments.token(os.environ)):
        output.note(
            f"To open a new issue with a short form of the report:\n{comments.new_issue_link(issue, report)}\n"
        )
        raise UsageError(
            f"neither GITHUB_TOKEN nor GH_TOKEN is set, so nothing was posted. {_by_hand(arguments)}"
        )
    text = comments.body(report, os.environ)
    output.write(text)
    if not arguments.yes:
        output.note(f"\nPost the text above to {issue}? [y/N]")
        if not (answer := sys.stdin.readline() if sys.stdin else ""):
            raise UsageError("there was no answer, so nothing was posted; pass --yes to post without asking")
        if answer.strip().lower() not in ("y", "yes"):
            output.note("Nothing was posted.")
            return
    try:
        output.note(comments.post(issue, token, text))
    except UsageError as error:
        raise UsageError(f"{error}. {_by_hand(arguments)}") from None


def _by_hand(arguments: argparse.Namespace) -> str:
    path = arguments.paths[0]
    folder = path if path.is_dir() else path.parent
    if len(arguments.paths) == 1 and (folder / "report.md").exists():
        return f"To post by hand, paste {folder / 'report.md'} and attach {folder / 'report.zip'}"
    return "To post by hand, paste the output of `--format markdown`, or a bundle's report.md, and attach its report.zip"
