"""Judge a cell's results against the rules under `expect`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from packaging.version import Version

from diagdist.matrix.plan import Cell, Matrix
from diagdist.matrix.rules import Rule
from diagdist.model.report import PROJECT_TESTS, Report, Result, Tested, fingerprint
from diagdist.report.wording import abbreviate


class Expectations:
    """The rules that apply to one cell."""

    def __init__(self, plan: Matrix, cell: Cell, installed_torch: str) -> None:
        release = Version(installed_torch).base_version
        self._plan, self._cell = plan, cell
        self._rules = [
            rule
            for rule in plan.expect
            if rule.picks(cell.os, cell.python, cell.torch, release, choices=cell.choices)
        ]

    @property
    def test_patterns(self) -> list[str]:
        """Regular expressions for the tests that may fail, whatever the cause."""
        return [rule.test_pattern for rule in self._rules if rule.test and not rule.cause]

    def covers(self, result: Result) -> bool:
        return bool(self._covering(result))

    def accepts(self, results: Sequence[Result]) -> bool:
        """Whether every failure among these is expected."""
        return len(self._expected(results)) == sum(result.status == "fail" for result in results)

    def unmatched(self, tests: Collection[str]) -> list[Result]:
        """A warning of the rules that name none of these tests, which are all that were seen."""
        rules = [rule for rule in (*self._rules, *self._plan.needs_ranks) if rule.test]
        stale = [f"{rule.test} ({rule.place})" for rule in rules if not any(map(rule.names_test, tests))]
        summary = f"no test matches {abbreviate(stale)}"
        return [Result(id="matrix.rules", status="warn", summary=summary)] if stale else []

    def judge(
        self, report: Report, passed_tests: Collection[str] = (), tested: Tested | None = None
    ) -> Report:
        """The report, labelled with its cell and with what was expected there."""
        cell, expected = self._cell, self._expected(report.results)
        gone = [rule for rule in self._rules if self._has_gone(rule, report, passed_tests)]
        label = replace(
            cell.label,
            expected=tuple(result.id for result in expected),
            fixed=tuple(dict.fromkeys(rule.test or rule.cause or rule.check or "" for rule in gone)),
            hidden=tuple(result.id for result in expected if self._is_hidden(result, report.results)),
            passed_tests=" ".join(sorted(map(fingerprint, passed_tests))),
            tested=tested,
            any_error=tuple(result.id for result in expected if self._accepts_any_error(result)),
        )
        return replace(report, cell=label)

    def _covering(self, result: Result) -> list[Rule]:
        rules = [rule for rule in self._rules if rule.covers(result)]
        if result.test and self._plan.apply_fixes:
            # The fixes were meant to keep that cause away from the tests.
            return [rule for rule in rules if rule.test or rule.check]
        return rules

    def _expected(self, results: Sequence[Result]) -> list[Result]:
        failures = [result for result in results if result.status == "fail"]
        tests_are_expected = all(self.covers(result) for result in failures if result.test)
        return [
            result
            for result in failures
            if self.covers(result) or (tests_are_expected and _only_sums_up_tests(result, results))
        ]

    def _accepts_any_error(self, result: Result) -> bool:
        return any(rule.test and not (rule.error or rule.cause) for rule in self._covering(result))

    def _is_hidden(self, result: Result, results: Sequence[Result]) -> bool:
        if result.family != "matrix" or _only_sums_up_tests(result, results):
            return False
        return all(rule.is_broad for rule in self._covering(result))

    def _has_gone(self, rule: Rule, report: Report, passed_tests: Collection[str]) -> bool:
        """Only a failure that was looked for, and not found, has gone."""
        if any(result.is_problem and rule.covers(result) for result in report.results):
            return False
        if rule.test:
            if any(result.is_problem and rule.names_test(result.test or "") for result in report.results):
                return False  # it fails in another way
            return any(map(rule.names_test, passed_tests))
        if any(result.status == "skip" and result.due_to for result in report.results):
            return False  # another failure may have blocked it
        if not rule.check and self._plan.checks.level != "full":
            return False  # the check that shows this cause may not have run
        return any(r.status == "pass" and fnmatchcase(r.id, rule.check or "*") for r in report.results)


def _only_sums_up_tests(result: Result, results: Sequence[Result]) -> bool:
    """Whether this is a command that failed just because tests did, which have their own results."""
    return result.id == PROJECT_TESTS and bool(result.due_to) and any(other.test for other in results)
