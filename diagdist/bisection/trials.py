"""Test one release, in the environment that a cell of the matrix has for it."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from diagdist.bisection.releases import Release
from diagdist.bisection.search import Verdict
from diagdist.blame.results import with_cause
from diagdist.errors import UsageError
from diagdist.logs.explain import judge
from diagdist.logs.reader import Reader
from diagdist.matrix import recording, sources, suite
from diagdist.matrix.environment import CellEnvironment
from diagdist.matrix.expectations import Expectations
from diagdist.matrix.installer import NotInstalled
from diagdist.matrix.log import Log
from diagdist.matrix.plan import Cell, Checks, Matrix
from diagdist.matrix.run import prepare_project, run_doctor
from diagdist.model.report import PROJECT_TESTS, Report, Result
from diagdist.probes.check import Options
from diagdist.report.sanitize import one_line

SKIP_CODE = 125  # as for `git bisect run`


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    why: str = ""
    report: Report | None = None


class Quiet(Log):
    """A search makes many installs and runs, and says one line about each."""

    def __init__(self) -> None:
        self._can_fold = False

    def say(self, text: str) -> None: ...


class Tester:
    def __init__(self, cell: Cell, plan: Matrix, check: str | None, environments: Path) -> None:
        """It runs `check`, or else the plan's tests. `cell` has all but the release."""
        self.made: dict[str, Path] = {}  # the environments that were not there before
        self._cell, self._plan, self._check, self._environments = cell, plan, check, environments

    def folder(self, version: str) -> Path:
        return self._environments / replace(self._cell, torch=version).id

    def discard(self, but: set[str]) -> None:
        for version in self.made.keys() - but:
            shutil.rmtree(self.made.pop(version), ignore_errors=True)

    async def test(self, version: str, release: Release, is_final: bool = False) -> Trial:
        """A final trial also tries fixes, and runs the reproducer."""
        if not release.has_wheel:
            return Trial("skip", f"no wheel for Python {self._cell.python}")
        cell, folder = replace(self._cell, torch=version, source=release.source), self.folder(version)
        if not folder.exists():
            self.made[version] = folder
        environment = CellEnvironment(cell, folder, {**os.environ, **cell.env}, Quiet())
        try:
            await environment.ensure_torch()
            obstacle = await prepare_project(replace(self._plan, test=[]), environment, Quiet())
        except NotInstalled as problem:
            obstacle = problem
        if obstacle:
            return self._not_installed(obstacle, release)
        for command in self._plan.test:
            if reason := environment.why_not_tested_by(command, allows_paths=False):
                raise UsageError(reason)
        options = Options(str(environment.python), try_fixes=is_final, run_reproducers=is_final)
        checks = Checks("listed", (self._check,)) if self._check else Checks("none")
        report = await run_doctor(checks, [], options, environment.variables, Quiet())
        if self._check:
            return _judge_check(self._check, report)
        recording.install_site_hook(environment.site_packages)
        nothing_expected = Expectations(replace(self._plan, expect=[]), cell, environment.torch)
        tests = await suite.run(self._plan, report, environment.variables, nothing_expected, Quiet())
        described = replace(report.environment, torch=environment.torch)
        report = replace(report, environment=described, results=tuple(tests.results))
        if tests.exit_code == SKIP_CODE:
            return Trial("skip", f"the command exited with code {SKIP_CODE}")
        return (
            Trial("good", "", report) if tests.exit_code == 0 else Trial("bad", _last_words(report), report)
        )

    def _not_installed(self, obstacle: NotInstalled, release: Release) -> Trial:
        """Every further release would be skipped for the same reason, if the source or the disk is at fault."""
        sources.why_unreachable.cache_clear()
        if reason := sources.why_unreachable(release.source):
            raise UsageError(reason)
        if "No space left on device" in obstacle.log:
            raise UsageError(f"{self._environments}: the disk is full; run the same command with --discard")
        return Trial("skip", str(obstacle).removesuffix(f". {sources.ADVICE}"))


def _judge_check(check: str, report: Report) -> Trial:
    results = {result.id: result for result in report.results}
    result = results[check]
    if result.status == "pass":
        return Trial("good", "", report)
    if result.status in ("fail", "warn"):
        return Trial("bad", one_line(result.summary, 150), report)
    blocker = f": {results[result.due_to].summary}" if result.due_to in results else ""
    return Trial("skip", one_line(f"{check} was not run: {result.summary}{blocker}", 200))


def _last_words(report: Report) -> str:
    overall, *tests = report.results
    if tests:
        return one_line(f"{tests[0].test}: {tests[0].summary}", 150)
    if (explained := with_own_words(overall)) is not overall:
        return one_line(explained.summary.removeprefix(f"{overall.summary}: "), 150)
    ending = overall.summary.rpartition("` ")[2]
    return one_line(": ".join([ending, *overall.log.strip().splitlines()[-1:]]), 150)


def with_own_words(failure: Result) -> Result:
    """A command that is not pytest has only its output to say why it failed."""
    if failure.id != PROJECT_TESTS or failure.due_to or not failure.log or failure.evidence:
        return failure
    reader = Reader("the output")
    reader.feed(failure.log.encode(errors="replace"))
    reader.close()
    if (root := judge([reader])[0]).status != "fail":
        return failure
    explained = replace(failure, summary=f"{failure.summary}: {root.summary}", evidence=root.evidence)
    return explained if root.cause == "worker-exception" else with_cause(explained, root.cause)
