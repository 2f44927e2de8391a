"""Show what each rank of a job under `diagdist run` is doing now."""

import argparse
import contextlib
import time

from diagdist.cli.arguments import whole_number

_WATCH_SECONDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--pid",
        type=whole_number(1, 2**31 - 1),
        help="that of `diagdist run` (default: all of your jobs here)",
    )
    add("--watch", action="store_true", help=f"show it again every {_WATCH_SECONDS} s, until the job ends")
    add("--format", choices=("text", "json"), type=str.lower, default="text", help="default: text")


def run(arguments: argparse.Namespace) -> int:
    from diagdist.watch import status

    jobs = status.find_jobs(arguments.pid)
    asked = status.ask(jobs)  # first, so that the jobs answer while the rest is imported

    from diagdist.cli import output

    with output.LiveOverview(arguments.format, arguments.watch) as view, contextlib.suppress(BrokenPipeError):
        view.show(status.answers(asked))
        while arguments.watch:
            time.sleep(_WATCH_SECONDS)
            jobs = [job for job in jobs if job.folder.exists()]
            if not jobs:
                break
            view.show(status.answers(status.ask(jobs), is_needed=False))
    if arguments.watch:
        output.note("diagdist: the job has ended")
    return 0
