"""Show a saved report in any format."""

import argparse
from pathlib import Path

from diagdist.cli.arguments import add_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE|DIR", type=Path, help="report.json, report.zip or their folder")
    add_format(parser)


def run(arguments: argparse.Namespace) -> int:
    from diagdist.cli import output
    from diagdist.report import bundle

    report = bundle.read(arguments.path)
    output.show(report, arguments)
    return min(report.exit_code(), 1)
