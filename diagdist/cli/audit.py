"""Run a job's first steps, and compare its ranks to find what is wrong without failing."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from diagdist.cli import run as run_command
from diagdist.cli.arguments import add_causes, add_format, add_out, seconds, whole_number

if TYPE_CHECKING:
    from diagdist.model.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--steps",
        metavar="N",
        type=whole_number(0, 10**9),
        default=20,
        help="stop the job after this many optimizer steps; 0 for the whole job (default: 20)",
    )
    add(
        "--on-cpu",
        action="store_true",
        help="run a job that was written for CUDA and NCCL on the CPU, over gloo",
    )
    add(
        "--hang-after",
        metavar="S",
        type=seconds,
        default=120.0,
        help="end a job that has done nothing for this long (default: 120)",
    )
    add_causes(parser)
    add_format(parser)
    add_out(parser)
    add("command", metavar="-- COMMAND", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> int:
    from diagdist.cli import output
    from diagdist.report.wording import counted
    from diagdist.watch.local import AuditOptions
    from diagdist.watch.watcher import INTERRUPTED, Settings

    command = run_command.command_of(arguments, "audit")
    output.prepare(arguments.out)
    reports: list[Report] = []
    settings = Settings(
        command=command,
        variables=dict(os.environ),
        hang_after=arguments.hang_after,
        kill_on_hang=True,
        show=reports.append,
        save=reports.append,
        complain=run_command.complain,
        audit=AuditOptions(arguments.steps, arguments.on_cpu),
    )
    length = f"for {counted(arguments.steps, 'optimizer step')}" if arguments.steps else "to its end"
    where = ", on the CPU" if arguments.on_cpu else ""
    run_command.complain(f"the job really runs {length}{where}, and writes whatever it would write")
    with contextlib.nullcontext() if arguments.format == "text" else _jobs_output_on_stderr():
        code = run_command.watch(settings)
    if not reports:
        return 3
    report = reports[-1]
    run_command.Reports(arguments).save(report, is_quiet=not report.exit_code())
    output.show(report, arguments)
    return INTERRUPTED if code == INTERRUPTED else report.exit_code() or int(code != 0)


@contextlib.contextmanager
def _jobs_output_on_stderr() -> Iterator[None]:
    """So that standard output holds only the document."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
