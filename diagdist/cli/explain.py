"""Find the root cause in a job's logs or dumps, or show where a hung job's ranks are."""

import argparse

from diagdist.cli.arguments import add_causes, add_format, add_out, whole_number
from diagdist.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="FILE|DIR|-",
        nargs="*",
        help="logs and flight-recorder dumps, also packed or as JSON; - is standard input",
    )
    parser.add_argument(
        "--pid", type=whole_number(1, 2**31 - 1), help="a running launcher, to read with py-spy"
    )
    add_causes(parser)
    add_format(parser)
    add_out(parser)


def run(arguments: argparse.Namespace) -> int:
    from diagdist.causes import matching
    from diagdist.cli import output
    from diagdist.logs.explain import explain

    if bool(arguments.paths) == bool(arguments.pid):
        raise UsageError("give either logs (- for standard input) or --pid")
    matching.add_causes(arguments.causes)
    output.prepare(arguments.out)
    if arguments.pid:
        from diagdist.observe.py_spy import explain_process

        report = explain_process(arguments.pid)
    else:
        report = explain(arguments.paths)
    output.show(report, arguments)
    output.save(report, arguments)
    return report.exit_code()
