"""Confirm both ends, search between them, confirm the boundary, and report it."""

import math
import os
import shlex
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from diagdist.bisection import releases, search
from diagdist.bisection.releases import Release
from diagdist.bisection.search import Bounds, Memory, Verdict
from diagdist.bisection.trials import Quiet, Tester, Trial, against, with_own_words
from diagdist.blame.results import build_report, with_cause
from diagdist.errors import UsageError
from diagdist.matrix.plan import Cell, Matrix
from diagdist.model.report import UNKNOWN, Environment, Report, Result
from diagdist.report.wording import abbreviate, counted

_REPOSITORY = "https://github.com/pytorch/pytorch"


@dataclass(frozen=True, kw_only=True)
class Question:
    good: str
    bad: str
    check: str | None  # or else the plan's tests
    only: str | None = None  # one of those
    cell: Cell  # all but the release
    plan: Matrix
    environments: Path
    discard: bool


async def bisect(question: Question, say: Callable[[str], None]) -> Report:
    offered = await releases.offered(question.cell, {**os.environ, **question.cell.env}, Quiet())
    good = releases.resolve(question.good, "--good", offered, question.cell.python)
    bad = releases.resolve(question.bad, "--bad", offered, question.cell.python)
    if good == bad:
        raise UsageError(f"--good and --bad are both torch {good}")
    searching = _Search(question, offered, good, bad, say)
    try:
        return await searching.report()
    finally:
        if question.discard:
            searching.tester.discard(but=set())


class _Search:
    def __init__(
        self,
        question: Question,
        offered: Mapping[str, Release],
        good: str,
        bad: str,
        say: Callable[[str], None],
    ) -> None:
        self.tester = Tester(
            question.cell, question.plan, question.check, question.only, question.environments
        )
        self._question, self._offered, self._good, self._bad, self._say = question, offered, good, bad, say
        plan, source = question.plan, offered[bad].source
        asked = [
            question.check or question.only or "",
            *plan.test,
            *plan.install,
            *plan.setup,
            repr(question.cell),
            source,
        ]
        self._memory = Memory(question.environments, asked)
        self._trials: dict[str, Trial] = {}
        self._latest: dict[Verdict, str] = {}  # the present bounds
        self._has_measured = False

    async def report(self) -> Report:
        began, question = time.monotonic(), self._question
        oldest, newest = sorted((self._good, self._bad), key=Version)
        of_oldest: Verdict = "good" if oldest == self._good else "bad"
        candidates = self._from_to(oldest, newest, with_nightlies="dev" in oldest + newest)
        self._say(
            f"{counted(len(candidates) - 2, 'release')} between torch {oldest} and {newest}: "
            f"about {counted(2 + _steps(len(candidates) - 2), 'environment')}, in {question.environments}"
        )
        await self._confirm_ends(len(candidates) - 2)
        bounds = await search.narrow(candidates, of_oldest, self._test)
        good, bad = (bounds.older, bounds.newer) if of_oldest == "good" else (bounds.newer, bounds.older)
        self._say("Running the two releases at the boundary again")
        again = {version: await self._run(version, is_final=True) for version in (good, bad)}
        is_steady = (again[good].verdict, again[bad].verdict) == ("good", "bad")
        nightlies = await self._among_nightlies(bounds, of_oldest) if is_steady else None
        self._memory.forget()
        found = Found(good=good, bad=bad, bounds=bounds, trials=self._trials, again=again)
        first = result(found, question.check, question.plan, question.cell.python)
        more = [for_nightlies(nightlies, of_oldest)] if nightlies else []
        shown = self._failure([again[bad], self._trials[bad], again[good]])
        results = [first, *more, *(shown.results if shown else ())]
        environment = shown.environment if shown else bare_environment(bad, question.cell.python)
        return build_report("bisect", results, environment, time.monotonic() - began)

    def _from_to(self, oldest: str, newest: str, with_nightlies: bool) -> list[str]:
        low, high = Version(oldest), Version(newest)
        inside = (version for version in self._offered if low < Version(version) < high)
        return [oldest, *(version for version in inside if with_nightlies or "dev" not in version), newest]

    async def _confirm_ends(self, left: int) -> None:
        for version, option in ((self._good, "good"), (self._bad, "bad")):
            verdict = await self._test(version, left)
            if verdict == option == "bad":  # only now is it known which tests the good end had to run
                version, option = self._good, "good"
                self._trials[version] = against(self._trials[version], self._memory.errors)
                verdict = self._trials[version].verdict
            if verdict == option:
                continue
            self._memory.forget()
            why = self._trials[version].why
            if verdict == "skip":
                raise UsageError(f"--{option} {version} cannot be tested: {why}")
            if verdict == "bad":
                raise UsageError(f"--good {version} is bad too ({why}), so there is nothing to search for")
            raise UsageError(
                f"--bad {version} is good too: both ends pass, so there is nothing to search for"
            )

    async def _among_nightlies(self, bounds: Bounds, of_oldest: Verdict) -> Bounds | None:
        candidates = self._from_to(bounds.older, bounds.newer, with_nightlies=True)
        if bounds.between or len(candidates) == 2:
            return None
        self._say(f"The index has {len(candidates) - 2} nightlies between them")
        found = await search.narrow(candidates, of_oldest, self._test)
        return None if (found.older, found.newer) == (bounds.older, bounds.newer) else found

    async def _test(self, version: str, left: int) -> Verdict:
        if verdict := self._memory.verdicts.get(version):
            self._trials[version] = Trial(verdict)
            self._say(f"torch {version}: {verdict}, as found before the interruption")
        else:
            is_an_end = version in (self._good, self._bad)
            note = "" if is_an_end else f" ({counted(left, 'release')} in question)"
            self._trials[version] = trial = await self._run(version, note=note)
            self._memory.note(version, verdict := trial.verdict)
        self._tell_of_disk(version, left)
        self._latest[verdict] = version
        if self._question.discard:  # the bounds may be run again
            self.tester.discard(but={self._latest.get("good", ""), self._latest.get("bad", "")})
        return verdict

    async def _run(self, version: str, is_final: bool = False, note: str = "") -> Trial:
        if self._offered[version].has_wheel:
            verb = "Testing" if self.tester.folder(version).exists() else "Installing and testing"
            self._say(f"{verb} torch {version}{note}")
        trial = await self.tester.test(version, self._offered[version], is_final)
        if version == self._bad and not self._memory.errors:
            self._memory.errors = trial.errors
        trial = against(trial, self._memory.errors)
        self._say(f"torch {version}: {trial.verdict}{f' ({trial.why})' if trial.why else ''}")
        return trial

    def _tell_of_disk(self, version: str, left: int) -> None:
        folder = self.tester.folder(version)
        if self._has_measured or not folder.is_dir():
            return
        self._has_measured = True
        size = sum(
            os.lstat(os.path.join(top, name)).st_size for top, _, names in os.walk(folder) for name in names
        )
        count = 2 if self._question.discard else _steps(left) + 1
        free = shutil.disk_usage(folder).free
        advice = (
            "; --discard keeps at most three" if count * size > free and not self._question.discard else ""
        )
        self._say(
            f"An environment takes {_size(size)}, so the rest need about {_size(count * size)} of disk, "
            f"and {_size(free)} is free{advice}"
        )

    @staticmethod
    def _failure(trials: Sequence[Trial]) -> Report | None:
        report = next((trial.report for trial in trials if trial.verdict == "bad" and trial.report), None)
        return report and replace(report, results=tuple(map(with_own_words, report.results)))


def _steps(count: int) -> int:
    return math.ceil(math.log2(count + 1))


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


@dataclass(frozen=True, kw_only=True)
class Found:
    good: str
    bad: str
    bounds: Bounds
    trials: Mapping[str, Trial]
    again: Mapping[str, Trial]  # the second runs of the two


def result(found: Found, check: str | None, plan: Matrix, python: str) -> Result:
    commands = plan.test
    install = " ".join(item if item.startswith("-") else shlex.quote(item) for item in plan.install)
    bounds, good, bad = found.bounds, found.good, found.bad
    summary = _boundary(bounds, "good" if good == bounds.older else "bad", "release")
    tried = sorted(found.trials.items(), key=lambda item: Version(item[0]))
    details = {
        "good": good,
        "bad": bad,
        "tested": f"{check or '; '.join(commands)}, on Python {python}",
        "tried": ", ".join(
            f"{version} {trial.verdict}" for version, trial in tried if trial.verdict != "skip"
        ),
        "skipped": abbreviate(
            [f"{version} ({trial.why})" for version, trial in tried if trial.verdict == "skip"], 8
        ),
        "changes": _changes(bounds),
        "reproduce": ""
        if check
        else "\n".join([*plan.setup, f"pip install torch=={bad} {install}".strip(), *commands]),
    }
    first = Result(
        id="bisect.boundary", status="pass", summary=summary, details={k: v for k, v in details.items() if v}
    )
    changed = [
        f"{version} was {found.trials[version].verdict} and then {trial.verdict}"
        for version, trial in found.again.items()
        if trial.verdict != found.trials[version].verdict
    ]
    if not changed:
        return first
    summary = (
        f"The result is flaky, and cannot be trusted: torch {', and '.join(changed)}. "
        f"The search had ended at {bounds.older} and {bounds.newer}"
    )
    return with_cause(replace(first, status="warn", summary=summary, is_likely=True), "intermittent-failure")


def for_nightlies(bounds: Bounds, of_oldest: Verdict) -> Result:
    summary = _boundary(bounds, of_oldest, "build") + ". Each nightly was run once"
    return Result(
        id="bisect.nightlies", status="pass", summary=summary, details={"changes": _changes(bounds)}
    )


def _boundary(bounds: Bounds, of_oldest: Verdict, noun: str) -> str:
    of_newest = "bad" if of_oldest == "good" else "good"
    text = f"torch {bounds.older} is the last {of_oldest} {noun}, and {bounds.newer} is the first {of_newest} one"
    if bounds.between:
        text += f" that could be tested. The change may be in any that was skipped: {abbreviate(bounds.between, 12)}"
    return text


def _changes(bounds: Bounds) -> str:
    """A nightly has no tag, so its changes are found by date."""
    older, newer = Version(bounds.older), Version(bounds.newer)
    if not (older.is_devrelease or newer.is_devrelease):
        return f"{_REPOSITORY}/compare/v{older}...v{newer}"
    dates = {"since": older.dev, "until": newer.dev}
    query = "&".join(
        f"{name}={day // 10000}-{day // 100 % 100:02}-{day % 100:02}" for name, day in dates.items() if day
    )
    return f"{_REPOSITORY}/commits/nightly?{query}"


def bare_environment(torch: str, python: str) -> Environment:
    return Environment(UNKNOWN, python, torch)
