"""Shrink your own failing job, or one test, to a single file that fails in the same way."""

import argparse
import sys
import time
from pathlib import Path

from diagdist.cli import run as run_command
from diagdist.cli.arguments import add_causes, add_format, seconds

SCRIPT = "repro/job.py"
_LINE_SECONDS = 10  # between two lines of progress in a log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, required=True, help=f"save the report and {SCRIPT} here")
    add(
        "--time-limit",
        metavar="S",
        type=seconds,
        default=600.0,
        help="then give the shortest script so far (default: 600)",
    )
    add("--with-script", action="store_true", help="also put the script into the report and its zip")
    add_causes(parser)
    add_format(parser)
    add("command", metavar="-- COMMAND", nargs=argparse.REMAINDER)
    parser.epilog = "It exits with 0 if it has written the script, and with 1 if it could not."


def run(arguments: argparse.Namespace) -> int:
    import signal
    import tempfile
    import warnings
    from dataclasses import replace

    from diagdist.cli import output
    from diagdist.model.report import Reproducer
    from diagdist.reduce.job import Reducer
    from diagdist.reduce.runs import Runner
    from diagdist.reduce.sandbox import Sandbox
    from diagdist.report import bundle

    command, folder = run_command.command_of(arguments, "reduce --out DIR"), arguments.out
    warnings.simplefilter("ignore")  # Python has many about code that has been cut
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="diagdist-") as records:
        runner = Runner(Sandbox(Path(records).resolve()))
        bundle.prepare(folder, SCRIPT)
        progress = _Progress()
        reduction = Reducer(runner, arguments.time_limit, progress.say, progress.show).reduce(command)
        progress.end_line()
    report = reduction.report
    if reduction.script and arguments.with_script:
        root = replace(report.results[0], reproducer=Reproducer(reduction.script, reproduced=True))
        report = replace(report, results=(root, *report.results[1:]))
    output.show(report, arguments)
    if not reduction.script and (folder / SCRIPT).exists():
        output.note(f"{folder} is left as it was, with the script of an earlier run.")
        return 1
    output.save(
        report,
        arguments,
        is_quiet=not report.exit_code(),
        own={SCRIPT: reduction.script} if reduction.script else {},
    )
    if reduction.script:
        place = (
            "It is in the report too"
            if arguments.with_script
            else "It is not in the report, unless you add --with-script"
        )
        output.note(f"{folder / SCRIPT} is your own code, so read it before you share it. {place}.")
    return int(not reduction.script)


class _Progress:
    """On a terminal, one line that is kept current. Elsewhere, a line now and then."""

    def __init__(self) -> None:
        self._is_open, self._shown_at = False, 0.0

    def say(self, text: str) -> None:
        self.end_line()
        run_command.complain(text)

    def show(self, lines: int, ranks: int, trials: int) -> None:
        text = f"{lines} lines on {ranks} ranks, after {trials} trials"
        if sys.stderr and sys.stderr.isatty():
            self._is_open = True
            print(f"\rdiagdist: {text}   ", end="", file=sys.stderr, flush=True)
        elif time.monotonic() > self._shown_at + _LINE_SECONDS:
            self._shown_at = time.monotonic()
            run_command.complain(text)

    def end_line(self) -> None:
        if self._is_open:
            self._is_open = False
            print(file=sys.stderr)
