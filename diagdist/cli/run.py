"""Run your own job, and name the rank that fails first or holds the others up."""

import argparse
import contextlib
import os
import shutil
import sys
from typing import TYPE_CHECKING

from diagdist.cli.arguments import add_causes, add_no_redact, add_out, seconds
from diagdist.errors import UsageError

if TYPE_CHECKING:
    from diagdist.model.report import Report
    from diagdist.watch.watcher import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--hang-after",
        metavar="S",
        type=seconds,
        default=300.0,
        help="report a job that has done nothing for this long (default: 300)",
    )
    add("--kill-on-hang", action="store_true", help="then end the job, and exit with 124")
    add(
        "--on-verdict",
        metavar="COMMAND",
        help="run this at a hang or a failure, with the verdict as JSON on its input",
    )
    add(
        "--fix",
        metavar="CAUSE",
        type=str.lower,
        action="append",
        default=[],
        help="apply this cause's fix; may be repeated",
    )
    add_causes(parser)
    add_out(parser)
    add_no_redact(parser)
    add("command", metavar="-- COMMAND", nargs=argparse.REMAINDER)
    parser.epilog = "The exit code is the job's own."


def run(arguments: argparse.Namespace) -> int:
    from diagdist.fixes import applying
    from diagdist.watch.hook import Hook
    from diagdist.watch.watcher import Settings

    command = command_of(arguments, "run")
    variables = dict(os.environ)
    for cause in arguments.fix:
        variables = applying.with_fix(variables, applying.for_cause(cause))
    reports = Reports(arguments)
    hook = Hook(arguments.on_verdict, complain)
    settings = Settings(
        command=command,
        variables=variables,
        hang_after=arguments.hang_after,
        kill_on_hang=arguments.kill_on_hang,
        show=reports.show,
        save=reports.save,
        complain=complain,
        on_verdict=hook.start if arguments.on_verdict else None,
    )
    try:
        return watch(settings)
    finally:
        hook.wait()


def command_of(arguments: argparse.Namespace, name: str) -> list[str]:
    """The job's command. This also loads the causes that were named with it."""
    from diagdist.causes import matching

    command: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UsageError(f"give the job's command, as in `diagdist {name} -- torchrun train.py`")
    if arguments.causes:
        matching.add_causes(arguments.causes)
    if os.name == "nt":  # CreateProcess would look beside our own python.exe before PATH
        return [shutil.which(command[0]) or command[0], *command[1:]]
    return command


def watch(settings: "Settings") -> int:
    from diagdist.watch import job

    try:
        return job.run(settings)
    except OSError as error:
        raise UsageError(f"{settings.command[0]}: cannot be run: {error.strerror}") from None


class Reports:
    """Shows and saves reports. What that needs is imported only then, since a healthy job has nothing to show."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._folder = arguments, None
        if arguments.out:
            from diagdist.report import bundle
            from diagdist.report.bundle import SharedFolder

            self._folder = SharedFolder(arguments.out)
            try:
                bundle.make_folder(arguments.out)
            except UsageError as error:
                complain(f"{error}; the job starts all the same")

    def save(self, report: "Report", is_quiet: bool = True) -> None:
        if not self._folder:
            return
        from diagdist.cli import output

        try:
            self._arguments.out = self._folder.place_for(
                min(report.node.ranks, default=0) if report.node else None
            )
            output.save(report, self._arguments, is_quiet)
        except UsageError as error:
            complain(str(error))

    def show(self, report: "Report") -> None:
        self.save(report, is_quiet=not report.exit_code())
        if any(result.is_problem for result in report.results):
            from diagdist.cli import output

            output.show_beside_job(report, self._arguments)  # last, so that the verdict ends the output


def complain(text: str) -> None:
    from diagdist.report.redaction import secret_hider
    from diagdist.report.sanitize import for_log

    if sys.stderr:
        with contextlib.suppress(OSError):
            # In one write, or the job's output could come between the text and the end of its line.
            print(for_log(f"diagdist: {secret_hider(sys.argv)(text)}") + "\n", end="", file=sys.stderr)
