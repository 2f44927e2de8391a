"""Show a saved report in any format, merge several into a grid, or post one to an issue."""

import argparse
import os
import sys
from pathlib import Path

from diagdist.cli import output
from diagdist.cli.arguments import add_format
from diagdist.errors import UsageError
from diagdist.github import comments
from diagdist.model.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        metavar="FILE|DIR",
        type=Path,
        nargs="+",
        help="report.json, report.zip, or a folder with reports in it",
    )
    add_format(parser)
    add(
        "--against",
        metavar="FILE|DIR",
        type=Path,
        help="show what changed since this run, or differs from this machine",
    )
    add(
        "--post",
        metavar="OWNER/REPO#N",
        help="keep one redacted comment up to date on this issue or pull request",
    )
    add("--yes", action="store_true", help="post without asking")


def run(arguments: argparse.Namespace) -> int:
    from diagdist.cli import output
    from diagdist.report import compare, loading

    if arguments.yes and not arguments.post:
        raise UsageError("--yes goes with --post")
    report = loading.load(arguments.paths)
    if arguments.against:
        report = compare.against(report, loading.load([arguments.against]))
    if arguments.post:
        post(report, arguments)
    else:
        output.show(report, arguments)
    return min(report.exit_code(), 1)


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
