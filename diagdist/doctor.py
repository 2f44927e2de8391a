"""Select and order the checks, run them, and put what they found into a report."""

import difflib
import os
import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from diagdist.blame.results import build_report
from diagdist.checking import attribution, environment, remedies, reproducers
from diagdist.checking.schedule import Progress, Schedule
from diagdist.errors import UsageError
from diagdist.model.report import Report
from diagdist.probes import CHECKS
from diagdist.probes.check import Check, Context, Options
from diagdist.probes.host.resources import is_constrained
from diagdist.processes.runner import Runner
from diagdist.processes.supervisor import Supervisor


async def diagnose(
    options: Options,
    checks: Sequence[Check],
    excluded: set[str],
    progress: Progress,
    variables: Mapping[str, str] = os.environ,
) -> Report:
    """Run `checks` and what they need, except the `excluded` ids."""
    began = time.monotonic()
    with Supervisor() as supervisor:
        context = Context(options, Runner(supervisor, options.python, is_constrained()), dict(variables))
        context.runner.tell = progress.waiting
        schedule = Schedule(context, checks, excluded, progress)
        results = attribution.attribute(await schedule.run(), context.facts.lookups_stall)
        context.facts.import_seconds = results["install.torch"].seconds if context.facts.torch else 0
        results = attribution.relevant(results, {check.id for check in checks})
        results = await remedies.Remedies(context, schedule, progress).apply(results)
        described = environment.describe(context)
        results = await reproducers.attach(results, described, context, progress)
    ordered = [results[check_id] for check_id in CHECKS if check_id in results]
    return build_report("doctor", ordered, described, time.monotonic() - began)


def select(only: Sequence[str], skip: Sequence[str], full: bool) -> tuple[list[Check], set[str]]:
    """The checks to run, and the ids that must not run even as prerequisites."""
    usual = {
        check.id for check in CHECKS.values() if check.tier == "default" or (full and check.tier == "full")
    }
    wanted = set() if only else usual
    for pattern in only:
        # A pattern reaches into a rarer tier only if it matches nothing in a more usual one.
        found = matching(pattern, "--only")
        wanted |= found & usual or {i for i in found if CHECKS[i].tier == "full"} or found
    excluded = {check_id for pattern in skip for check_id in matching(pattern, "--skip")}
    if not wanted - excluded:
        raise UsageError("--skip leaves no check to run")
    return [check for check in CHECKS.values() if check.id in wanted - excluded], excluded


def matching(patterns: str, option: str) -> set[str]:
    """Commas separate patterns, and a family's name stands for all of its checks."""
    found = set()
    for pattern in patterns.lower().replace(" ", "").split(","):
        ids = {i for i in CHECKS if fnmatchcase(i, pattern) or i.partition(".")[0] == pattern}
        if not ids:
            raise UsageError(f"{option} {pattern!r} matches no check; {suggestion(pattern)}")
        found |= ids
    return found


def suggestion(name: str) -> str:
    close = difflib.get_close_matches(name, CHECKS, n=1)
    return f"did you mean {close[0]}?" if close else "`diagdist doctor --list` shows them"
