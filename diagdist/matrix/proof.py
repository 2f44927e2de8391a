"""Judge what a cell's tests were seen to test: on which torch, whether any ran, and across how many ranks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from diagdist.matrix import project
from diagdist.matrix.plan import Matrix
from diagdist.matrix.suite import SuiteOutcome, result_id
from diagdist.model.report import Result, Tested
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate, counted

MAX_LISTED = 2000  # skipped tests, and tests that formed a group, in one cell's report
_MAX_NEEDING_RANKS = 200


def judge(outcome: SuiteOutcome, plan: Matrix, python: str, torch: str) -> list[Result]:
    """The outcome's results, and those about what it proves. `python` and `torch` are the cell's own."""
    found = [*outcome.results, *_about_needed_ranks(outcome, plan)]
    if reason := why_not_its_own(outcome, python, torch):
        found.append(Result(id="matrix.torch", status="fail", summary=f"{reason}. {_what_to_write()}"))
    elif outcome.has_runner and not outcome.ran and found[0].status == "pass":
        found.append(Result(id="matrix.skipped", status="fail", summary=why_none_ran(outcome)))
    else:
        found += _about_ranks(outcome, found)
    if found[0].status == "pass" and any(result.status == "fail" for result in found):
        found[0] = replace(found[0], status="skip", summary=f"the commands succeeded: {found[0].summary}")
    return found


def tally(outcome: SuiteOutcome) -> Tested:
    ranks = {name: max(outcome.exchanged.get(name, 1), 1) for name in outcome.formed if name in outcome.ran}
    versions = sorted({each.torch for each in outcome.interpreters if each.torch})
    skips = {name: one_line(reason, 150) for name, reason in outcome.skipped.items()}
    return Tested(
        torch=", ".join(versions),
        passed=len(outcome.passed),
        failed=len(outcome.failed),
        skipped=len(outcome.skipped),
        xfailed=len(outcome.xfailed),
        crossed=sum(count > 1 for count in ranks.values()),
        most_ranks=max(outcome.exchanged.values(), default=0),
        seconds=outcome.results[0].seconds,
        ranks=dict(sorted(ranks.items())[:MAX_LISTED]),
        skips=dict(sorted(skips.items())[:MAX_LISTED]),
    )


def why_not_its_own(outcome: SuiteOutcome, python: str, torch: str) -> str | None:
    for seen in sorted(outcome.interpreters, key=lambda each: (each.torch is None, each.executable)):
        if seen.torch and _release(seen.torch) != _release(torch):
            return f"the tests imported torch {seen.torch} in {seen.executable}, and this cell is for {torch}"
        if seen.python != python:
            return (
                f"the tests ran on Python {seen.python} in {seen.executable}, and this cell is for {python}"
            )
    if outcome.unseen:
        command = one_line(outcome.unseen[0], 200)
        return (
            f"`{command}` ran tests outside this cell's environment, so nothing shows which torch they used"
        )
    return None


def why_none_ran(outcome: SuiteOutcome) -> str:
    if not outcome.skipped:
        return "the test runner started, and ran no test"
    reasons = Counter(one_line(reason, 150) or "no reason given" for reason in outcome.skipped.values())
    listed = abbreviate([f"{reason} ({count})" for reason, count in reasons.most_common()], 5)
    return f"{counted(len(outcome.skipped), 'test')} skipped, and none ran: {listed}"


def _release(version: str) -> object:
    """Without its build, which the metadata and torch itself may spell differently."""
    try:
        return Version(version).release, Version(version).dev
    except InvalidVersion:
        return version


def _what_to_write() -> str:
    requirements = ", ".join(f'"{item}"' for item in project.read().install)
    return (
        "Tools such as tox and hatch make environments of their own. Run the tests without them: "
        f"in matrix.yaml, write `install: [{requirements}]` and `test: python -m pytest`"
    )


def _about_needed_ranks(outcome: SuiteOutcome, plan: Matrix) -> list[Result]:
    failures = []
    for name in sorted(outcome.passed):
        if outcome.exchanged.get(name, 0) < 2 and any(rule.names_test(name) for rule in plan.needs_ranks):
            how = _how_it_stayed_alone(outcome.formed.get(name, 0))
            summary = f"it is under needs-ranks, and passed with no data exchanged between ranks: {how}"
            failures.append(Result(id=result_id(name), status="fail", summary=summary, test=name))
    known = {result.id for result in outcome.results}
    return [failure for failure in failures if failure.id not in known][:_MAX_NEEDING_RANKS]


def _how_it_stayed_alone(size: int) -> str:
    if size > 1:
        return f"its group of {size} made no call"
    return "it formed only groups of one" if size else "it formed no process group"


def _about_ranks(outcome: SuiteOutcome, found: list[Result]) -> Iterator[Result]:
    failed = {result.test for result in found}
    alone = sorted(name for name, size in outcome.formed.items() if size == 1 and name in outcome.passed)
    if alone := [name for name in alone if name not in failed]:
        summary = f"these ran their ranks alone or in groups of one, where every collective passes: {abbreviate(alone, 20)}"
        yield Result(id="matrix.groups", status="warn", summary=summary, log="\n".join(alone))
    if found[0].status == "pass" and max(outcome.exchanged.values(), default=0) < 2:
        summary = "no two ranks exchanged data in any test, so this cell says little about distributed code"
        if not any(each.torch for each in outcome.interpreters):
            summary = "no process of the `test` commands was seen to import torch"
        yield Result(id="matrix.ranks", status="warn", summary=summary)
