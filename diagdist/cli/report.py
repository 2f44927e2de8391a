"""Show a saved report in any format, merge several into a grid, or post one to an issue."""

import argparse
from pathlib import Path

from diagdist.cli.arguments import add_format
from diagdist.errors import UsageError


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
        from diagdist.cli.posting import post

        post(report, arguments)
    else:
        output.show(report, arguments)
    return min(report.exit_code(), 1)
