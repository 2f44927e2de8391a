"""A report's problems, one for each root cause, as every format presents them."""

import re
from collections.abc import Hashable
from dataclasses import dataclass

from diagdist.model import stacks
from diagdist.model.report import PROJECT_TESTS, UNKNOWN, WORST_FIRST, Cause, Fix, RankState, Report, Result
from diagdist.report.wording import counted, name_processes, name_ranges, name_ranks

_OF_A_CELL = {
    PROJECT_TESTS: "The project's tests failed",
    "matrix.torch": "The tests did not run on this cell's torch and Python",
    "matrix.skipped": "No test ran",
    "matrix.groups": "Tests ran with one rank",
    "matrix.ranks": "No test crossed ranks",
    "matrix.rules": "A rule matches no test",
}


@dataclass(frozen=True)
class Step:
    """A fix, and how it did on each check that it was tried on."""

    fix: Fix
    helped: tuple[str, ...]
    did_not_help: tuple[str, ...]
    host: str | None = None  # the node that tried it, if only one did

    @property
    def works(self) -> bool:
        """Satisfying a host check counts only if the fix failed no check that runs torch."""
        if any(not check.startswith("host.") for check in self.helped):
            return True
        return bool(self.helped) and all(check.startswith("host.") for check in self.did_not_help)


@dataclass(frozen=True)
class Finding:
    root: Result
    cause: Cause | None
    broke: tuple[Result, ...]
    blocked: tuple[Result, ...]

    @property
    def title(self) -> str:
        if self.root.test:
            return "Test failed:" if self.root.hung_after is None else "Test hung:"
        if self.cause:
            return self.cause.title
        if self.root.family == "matrix":
            return _OF_A_CELL.get(self.root.id, "Nothing was run")
        return (
            "A fault in diagdist" if self.root.status == "error" else f"{self.root.id}, with no known cause"
        )

    @property
    def heading(self) -> str:
        """The title as plain text, with the test's name or the cause's id."""
        if self.root.test:
            return f"{self.title} {self.root.test}"
        title = self.title
        if self.root.is_likely and not self.root.reported_by:  # or else only the rank is in doubt
            title = f"Likely: {title}"
        return f"{title} [{self.root.cause}]" if self.root.cause else title

    @property
    def also_hit(self) -> list[str]:
        """The names of the other checks and tests that it broke."""
        has_tests = any(result.test for result in self.problems)
        return [result.name for result in self.broke if not (has_tests and result.id == PROJECT_TESTS)]

    @property
    def problems(self) -> tuple[Result, ...]:
        return (self.root, *self.broke)

    @property
    def witness(self) -> Result:
        """The result that best shows the problem: one where torch itself ran, if any did."""
        with_evidence = [result for result in self.problems if result.evidence]
        if self.root.is_about_a_job or self.root.family == "matrix":
            return self.root
        return min(with_evidence, key=lambda result: result.family == "host", default=self.root)

    @property
    def steps(self) -> list[Step]:
        """Those that helped most come first, and those that did not help last."""
        tried: dict[Hashable, list[tuple[str, Fix]]] = {}
        for result in (self.root,) if self.root.is_about_a_job else (*self.problems, *self.blocked):
            for fix in result.fixes:
                tried.setdefault(fix.key, []).append((result.id, fix))
        steps = [
            Step(
                trials[0][1],
                tuple(check for check, fix in trials if fix.verified),
                tuple(check for check, fix in trials if fix.verified is False),
                None if self.root.family == "cluster" else self.root.host,
            )
            for trials in tried.values()
        ]
        working = sorted(
            (step for step in steps if step.works),
            key=lambda step: (-len(step.helped), len(step.did_not_help)),
        )
        others = sorted((step for step in steps if not step.works), key=lambda step: len(step.did_not_help))
        return working + others

    @property
    def reproduced_by(self) -> Result | None:
        """The result with the most convincing reproducer: one that worked, and launches a real job."""
        return min(
            (result for result in self.problems if result.reproducer),
            key=lambda r: (
                not (r.reproducer and r.reproducer.reproduced),
                r.family == "host",
                r.family != "launch",
            ),
            default=None,
        )


def findings(report: Report) -> list[Finding]:
    """The worst first."""
    problems = {result.id: result for result in report.results if result.is_problem}
    causes = {cause.id: cause for cause in report.causes}
    # In a report from elsewhere, due_to may lead nowhere or in a circle. Such a result stands alone.
    roots = [
        r for r in problems.values() if r.due_to not in problems or problems[r.due_to].due_to in problems
    ]
    root_ids = {root.id for root in roots}
    due_to: dict[str | None, list[Result]] = {}
    for result in report.results:
        due_to.setdefault(result.due_to, []).append(result)
    found = []
    for root in sorted(roots, key=lambda result: WORST_FIRST.index(result.status)):
        broke = tuple(r for r in due_to.get(root.id, ()) if r.is_problem and r.id not in root_ids)
        blocked = tuple(r for each in (root, *broke) for r in due_to.get(each.id, ()) if r.status == "skip")
        cause = causes.get(root.cause, Cause(root.cause, root.cause)) if root.cause else None
        found.append(Finding(root, cause, broke, blocked))
    return found


def best_fixes(report: Report) -> list[Fix]:
    """The few verified settings that together cure the most checks (a greedy cover)."""
    steps = [step for found in findings(report) for step in found.steps if step.works and step.fix.is_setting]
    chosen: list[Fix] = []
    cured: set[str] = set()
    while steps := [step for step in steps if set(step.helped) - cured]:
        best = max(steps, key=lambda step: len(set(step.helped) - cured))
        chosen.append(best.fix)
        cured.update(best.helped)
        steps = [step for step in steps if not step.fix.variables.keys() & best.fix.variables.keys()]
    return chosen


def system_line(report: Report) -> str:
    environment = report.environment
    if environment.torch:
        torch = f"torch {environment.torch}"
    else:
        broken = any(result.id == "install.torch" and result.is_problem for result in report.results)
        torch = "no working torch" if broken else ""
    python = f"Python {environment.python}" if environment.python != UNKNOWN else ""
    return ", ".join(part for part in (torch, python, environment.os) if part and part != UNKNOWN)


def telling_evidence(result: Result) -> list[tuple[str, RankState]]:
    """Each distinct state, with the names of the processes that were in it. The failing rank comes first."""
    groups: dict[Hashable, list[RankState]] = {}
    for state in sorted(
        result.evidence, key=lambda state: result.rank is not None and state.rank != result.rank
    ):
        error = re.sub(r"\d+", "", state.error)  # ports and times differ from rank to rank
        groups.setdefault((state.kind, state.stage, state.cause or error, state.frames), []).append(state)
    return [(name_processes(alike), alike[0]) for alike in groups.values()]


def seen_text(result: Result) -> str:
    """The summary, after the check's id or the test's file and line."""
    if not result.test:
        return f"{result.id}: {result.summary}"
    return f"{result.file}:{result.line}: {result.summary}" if result.file else result.summary


def place(result: Result, beside: Result | None = None) -> str:
    """The rank, host and log line, as far as they are known. A file that `beside` names is not named again."""
    return ", ".join(filter(None, [who(result), log_line(result, beside)]))


def log_line(result: Result, beside: Result | None = None) -> str:
    if not result.line:
        return ""
    if result.file == "-" or (beside and beside.file == result.file):
        return f"line {result.line}"
    return f"line {result.line} of {result.file}"


def who(result: Result) -> str:
    if result.reported_by and result.culprits:
        others = name_ranges(result.reported_by)
        return f"likely {name_ranks(result.culprits)}, which reported no timeout, while {others} did"
    if result.reported_by:
        victims = f"reported by {name_ranges(result.reported_by)}, not necessarily at fault"
        return f"{victims} (no such error from {name_ranges(result.silent)})" if result.silent else victims
    if result.rank is None:
        local = f"local rank {result.details['local rank']}" if "local rank" in result.details else ""
        return " on ".join(filter(None, (local, f"host {result.host}" if result.host else "")))
    first = f"rank {result.rank} on {result.host}" if result.host else f"rank {result.rank}"
    if len(result.culprits) > 1:
        return f"{name_ranks(result.culprits)} ({first})" if result.host else name_ranks(result.culprits)
    return f"{first} (seen on ranks {result.details['ranks']})" if "ranks" in result.details else first


def evidence_text(result: Result) -> str:
    """Each process's state, then the output."""
    parts = [
        f"--- {names}: {item.stage}\n{item.stack or item.error}".strip()
        for names, item in telling_evidence(result)
    ]
    output = stacks.without_repeats(result.log, [state.stack for state in result.evidence])
    return "\n\n".join([*parts, f"--- output\n{output}"] if output else parts)


def tally(report: Report) -> str:
    words = {"error": "broke", "fail": "failed", "warn": "warned", "pass": "passed", "skip": "not run"}
    return ", ".join(
        f"{report.count(status)} {words[status]}" for status in WORST_FIRST if report.count(status)
    )


def headline(report: Report) -> str:
    found = findings(report)
    if failures := sum(finding.root.status != "warn" for finding in found):
        return f"{counted(failures, 'problem')} found"
    if found:
        return f"Nothing failed, {counted(len(found), 'warning')}"
    return "No problem found" if report.count("pass") else "Nothing was tested"
