"""Test one release, in the environment that a cell of the matrix has for it."""

import difflib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from diagdist.bisection.releases import Release
from diagdist.bisection.search import Verdict
from diagdist.blame.results import with_cause
from diagdist.errors import UsageError
from diagdist.matrix import proof, recording, sources, suite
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
_KIND = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception)\b:?|SIG[A-Z]+|(?<=code )\d+")
_INCIDENTAL = re.compile(r"0x[0-9a-f]+|\S*[/\\]\S*|(?<!code )(?<![\w.])[\d.]+|^in (?:process|rank) [^:]*: ")


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    why: str = ""
    report: Report | None = None
    errors: tuple[tuple[str, str], ...] = ()  # what failed, and how
    skipped: Mapping[str, str] = field(default_factory=dict)  # tests, with their reasons


class Quiet(Log):
    """A search makes many installs and runs, and says one line about each."""

    def __init__(self) -> None:
        self._can_fold = False

    def say(self, text: str) -> None: ...


class Tester:
    def __init__(
        self, cell: Cell, plan: Matrix, check: str | None, only: str | None, environments: Path
    ) -> None:
        """It runs `check`, or else the plan's tests, or `only` one of those. `cell` has all but the release."""
        self._only = only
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
        tests = await suite.run(
            self._plan, report, environment.test_variables, nothing_expected, Quiet(), self._only
        )
        described = replace(report.environment, torch=environment.torch)
        report = replace(report, environment=described, results=tuple(tests.results))
        if reason := proof.why_not_its_own(tests, cell.python, environment.torch):
            raise UsageError(reason)
        return _judge_tests(tests, report, self._only)

    def _not_installed(self, obstacle: NotInstalled, release: Release) -> Trial:
        """Every further release would be skipped for the same reason, if the source or the disk is at fault."""
        sources.why_unreachable.cache_clear()
        if reason := sources.why_unreachable(release.source):
            raise UsageError(reason)
        if "No space left on device" in obstacle.log:
            raise UsageError(f"{self._environments}: the disk is full; run the same command with --discard")
        return Trial("skip", str(obstacle).removesuffix(f". {sources.ADVICE}"))


def against(trial: Trial, known: Sequence[tuple[str, str]]) -> Trial:
    """A release is untested if it fails in another way than the bad end, or skips a test that fails there."""
    if trial.verdict == "bad" and known:
        if not any(_is_same(error, other) for error in trial.errors for other in known):
            return replace(trial, verdict="skip", why=f"it fails for another reason: {trial.why}")
    elif trial.verdict == "good" and known and any(name in trial.skipped for name, _ in known):
        name = next(name for name, _ in known if name in trial.skipped)
        return replace(trial, verdict="skip", why=one_line(f"{name} was skipped: {trial.skipped[name]}", 200))
    return trial


def _is_same(one: tuple[str, str], other: tuple[str, str]) -> bool:
    """The same test, the same kind of error, and much the same words, which a release may have changed."""
    texts = [_INCIDENTAL.sub("", text) for _, text in (one, other)]
    kinds = [_KIND.findall(text)[:1] for text in texts]
    if one[0] != other[0] or kinds[0] != kinds[1]:
        return False
    words = [_KIND.sub("", text).split() for text in texts]
    is_bare_assertion = all(each[:1] == ["assert"] for each in words)  # the rest is only values
    return is_bare_assertion or difflib.SequenceMatcher(a=words[0], b=words[1]).ratio() >= 0.5


def _judge_tests(tests: suite.SuiteOutcome, report: Report, only: str | None) -> Trial:
    overall, *failures = report.results
    if tests.exit_code == SKIP_CODE:
        return Trial("skip", f"the command exited with code {SKIP_CODE}")
    failures = [each for each in failures if each.status == "fail" and only in (None, each.test)]
    if failures:
        errors = [(each.test or "", "hung" if each.hung_after else each.summary) for each in failures]
        return Trial(
            "bad", one_line(f"{failures[0].test}: {failures[0].summary}", 150), report, tuple(errors)
        )
    if only and only not in tests.ran:
        return Trial(
            "skip", one_line(f"{only} was not run: {tests.skipped.get(only) or _last_words(overall)}", 200)
        )
    if overall.status == "fail" and not only:
        explained = with_own_words(overall)
        error = overall.summary.rpartition("` ")[2] if explained is overall else _last_words(overall)
        is_hung = tests.exit_code is None or overall.hung_after
        return Trial("bad", _last_words(overall), report, (("", "hung" if is_hung else error),))
    if tests.has_runner and not tests.ran:
        return Trial("skip", proof.why_none_ran(tests))
    return Trial("good", "", report, skipped=tests.skipped)


def _judge_check(check: str, report: Report) -> Trial:
    results = {result.id: result for result in report.results}
    result = results[check]
    if result.status == "pass":
        return Trial("good", "", report)
    if result.status in ("fail", "warn"):
        return Trial("bad", one_line(result.summary, 150), report, ((check, result.cause or result.summary),))
    blocker = f": {results[result.due_to].summary}" if result.due_to in results else ""
    return Trial("skip", one_line(f"{check} was not run: {result.summary}{blocker}", 200))


def _last_words(overall: Result) -> str:
    if (explained := with_own_words(overall)) is not overall:
        return one_line(explained.summary.removeprefix(f"{overall.summary}: "), 150)
    ending = overall.summary.rpartition("` ")[2]
    return one_line(": ".join([ending, *overall.log.strip().splitlines()[-1:]]), 150)


def with_own_words(failure: Result) -> Result:
    """A command that is not pytest has only its output to say why it failed."""
    if failure.id != PROJECT_TESTS or failure.due_to or not failure.log or failure.evidence:
        return failure
    root = suite.root_in(failure.log)
    if root is None:
        return failure
    explained = replace(failure, summary=f"{failure.summary}: {root.summary}", evidence=root.evidence)
    return explained if root.cause == "worker-exception" else with_cause(explained, root.cause)
