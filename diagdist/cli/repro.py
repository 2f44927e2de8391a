"""Write one check as a standalone script that needs only torch."""

import argparse
from pathlib import Path

from diagdist.cli.arguments import add_no_redact, add_python
from diagdist.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("check", metavar="CHECK", type=str.lower, help="an id from `diagdist doctor --list`")
    origin = parser.add_mutually_exclusive_group()
    add_python(origin.add_argument)
    origin.add_argument(
        "--report", metavar="FILE", type=Path, help="rebuild it from this report, running nothing"
    )
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: standard output")
    add_no_redact(parser)


def run(arguments: argparse.Namespace) -> int:
    from diagdist import doctor, files
    from diagdist.checking import environment, reproducers
    from diagdist.cli import output
    from diagdist.doctor import diagnose
    from diagdist.probes import CHECKS
    from diagdist.probes.check import Live, Options
    from diagdist.processes.supervisor import run_interruptibly
    from diagdist.report import loading
    from diagdist.repro.generate import MARK

    if not (check := CHECKS.get(arguments.check)):
        raise UsageError(f"there is no check {arguments.check!r}; {doctor.suggestion(arguments.check)}")
    if not isinstance(check.how, Live):
        raise UsageError(f"{check.id} only inspects the machine and runs no ranks, so it has no reproducer")
    if arguments.out:
        files.refuse_foreign(arguments.out, MARK)
    if arguments.report:
        report = loading.read(arguments.report)
    else:
        options = Options(run_interruptibly(environment.resolve(arguments.python)), try_fixes=False)
        with output.LiveProgress() as progress:
            report = run_interruptibly(diagnose(options, [check], set(), progress))
    report = output.shareable(report, arguments)
    results = {result.id: result for result in report.results}
    if check.id not in results:
        raise UsageError(f"{arguments.report}: has no result for {check.id}")
    script = reproducers.source(results[check.id], results, report.environment)
    if arguments.out:
        files.write(arguments.out, script.encode())
        output.note(f"Wrote {arguments.out}")
    else:
        output.write(script)
    return 0
