"""Several reports side by side: each one's cell, their problems by cause or by test, and the overview."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.version import Version

import diagdist
from diagdist.model.report import (
    PROJECT_TESTS,
    SCHEMA,
    UNKNOWN,
    WORST_FIRST,
    Cell,
    Environment,
    Report,
    Result,
    Status,
    fingerprint,
)
from diagdist.report.findings import Finding, findings
from diagdist.report.wording import abbreviate, counted

# Each state that a cell can be in, and the status that it counts as.
STATES: dict[str, Status] = {
    "FAIL": "fail",
    "NOT RUN": "fail",
    "allowed": "warn",
    "expected": "warn",
    "warn": "warn",
    "fixed": "pass",
    "ok": "pass",
}
_VERSION = re.compile(r"\d{1,4}(\.\d{1,4}){1,2}(\.dev\d{1,12})?", re.ASCII)
_SYSTEMS = {"ubuntu": "Linux", "linux": "Linux", "windows": "Windows", "macos": "macOS", "darwin": "macOS"}
MAX_PASSED_BYTES = 8 * 2**20  # of fingerprints in one grid
MAX_TESTS_IN_FULL = 20  # any more failing tests get one line each
_ERROR_LINE = re.compile(
    r"^.{0,200}(?:\b(?:FAIL|FAILED|ERROR)\b|(?:Error|Exception)\b).{0,200}", re.MULTILINE
)
_INCIDENTAL = re.compile(r"0x[0-9a-fA-F]+|[^\s'\"]*[/\\][^\s'\"]*|(?<![A-Za-z_\d])[\d.]+")


def system_of(name: str) -> str:
    first = name.partition("-")[0]
    return _SYSTEMS.get(first.lower(), first)


def label(report: Report) -> Cell:
    """A report that no matrix made is labelled by its environment."""
    if report.cell:
        return report.cell
    system, python = system_of(report.environment.os), ".".join(report.environment.python.split(".")[:2])
    torch = torch_of(report)
    return Cell(f"{system.lower()}-py{python}-torch{torch}", system, python, torch)


def torch_of(report: Report) -> str:
    """The release that ran, without its build's suffix."""
    known = report.environment.torch or report.environment.packages.get("torch")
    if known and (found := _VERSION.match(known)):
        return found[0]
    return report.cell.torch if report.cell else UNKNOWN


def version_order(text: str) -> Version:
    """A key that sorts by the first version in a text, such as py3.13t. A text with none comes last."""
    found = _VERSION.search(text)
    return Version(found[0] if found else "9999")


def state(report: Report) -> str:
    cell = label(report)
    if cell.may_fail:
        strict = state(replace(report, cell=replace(cell, may_fail=False)))
        return "allowed" if STATES[strict] == "fail" else strict
    if cell.not_run or not (report.count("pass") or report.exit_code() or cell.expected):
        return "NOT RUN"
    if report.exit_code():
        return "FAIL"
    if cell.expected:
        return "expected"
    if cell.fixed:
        return "fixed"
    return "warn" if report.count("warn") else "ok"


def merge(reports: Iterable[Report], why_empty: str = "no cell ran") -> Report:
    """One result for each cell. The logs stay in the cells' own bundles."""
    cells, results, taken = [], [], Counter[str]()
    tests_with_log: set[tuple[str, str]] = set()
    for report in (cell for given in reports for cell in given.cells or [given]):
        cell = label(report)
        taken[cell.id] += 1
        if taken[cell.id] > 1:
            cell = replace(cell, id=f"{cell.id}-{taken[cell.id]}")
        lean = tuple(_without_repeated_log(result, tests_with_log) for result in report.results)
        cells.append(replace(report, cell=cell, results=lean))
        cause = next((found.root.cause for found in findings(report)), None)
        word = state(report)
        results.append(
            Result(
                id=f"cell.{cell.id}",
                status=STATES[word],
                summary=cell.not_run or word,
                cause=cause,
                seconds=report.seconds,
            )
        )
    return Report(
        schema=SCHEMA,
        environment=Environment(UNKNOWN, UNKNOWN, None),
        results=tuple(results) or (Result(id="matrix.plan", status="fail", summary=why_empty),),
        causes=tuple({cause.id: cause for cell in cells for cause in cell.causes}.values()),
        diagdist=diagdist.__version__,
        seconds=round(sum(cell.seconds for cell in cells), 2),
        command="matrix",
        cells=_without_excess_passes(cells),
    )


def _without_repeated_log(result: Result, tests_with_log: set[tuple[str, str]]) -> Result:
    """Keep the output of the project's commands, and that of each failing test once."""
    if not result.log:
        return result
    if result.test:
        key = result.id, gist(result)
        if key not in tests_with_log and len(tests_with_log) < 5 * MAX_TESTS_IN_FULL:
            tests_with_log.add(key)
            return result
    elif result.family == "matrix" and not result.due_to:
        return result
    return replace(result, log="")


def _without_excess_passes(cells: Sequence[Report]) -> tuple[Report, ...]:
    """If the passing tests would make the grid too large to open, keep those that failed in another cell."""
    if (
        sum(len(label(cell).passed_tests) + len(repr(label(cell).tested)) for cell in cells)
        <= MAX_PASSED_BYTES
    ):
        return tuple(cells)
    failed = {r.id.rpartition(".")[2] for cell in cells for r in cell.results if r.test}
    lean = []
    for cell in cells:
        kept = sorted(failed.intersection(label(cell).passed_tests.split()))
        tested = label(cell).tested
        tested = tested and replace(tested, ranks={}, skips={})
        lean.append(replace(cell, cell=replace(label(cell), passed_tests=" ".join(kept), tested=tested)))
    return tuple(lean)


@dataclass(frozen=True)
class Group:
    """One cause, or one failure of one test, in every cell that has it. The cells that it turns red come first."""

    members: Sequence[tuple[Report, Finding]]

    @property
    def finding(self) -> Finding:
        return self.members[0][1]

    @property
    def witness(self) -> Result:
        """The result whose stacks and log are shown."""
        if not self.finding.root.test:
            return self.finding.witness
        return next((found.root for _, found in self.members if found.root.log), self.finding.root)

    @property
    def is_expected(self) -> bool:
        return all(_is_expected(report, found) for report, found in self.members)

    @property
    def remark(self) -> str:
        """To follow its heading."""
        if not self.is_expected:
            return ""
        return " (allowed)" if all(label(report).may_fail for report, _ in self.members) else " (expected)"

    @property
    def cell_ids(self) -> list[str]:
        return list(dict.fromkeys(label(report).id for report, _ in self.members))

    @property
    def cells_text(self) -> str:
        """The cells' ids, with those where it is expected set apart if the others are red."""
        expected = [label(report).id for report, found in self.members if _is_expected(report, found)]
        others = [name for name in self.cell_ids if name not in expected]
        if expected and others:
            return f"{abbreviate(others)}; expected in {abbreviate(expected)}"
        return abbreviate(self.cell_ids)

    @property
    def accepts_any_error(self) -> bool:
        return any(found.root.id in label(report).any_error for report, found in self.members)

    @property
    def broken_tests(self) -> list[str]:
        """The project's tests, or its command, that the cause broke besides."""
        broken = [r for _, found in self.members for r in found.broke if r.family == "matrix"]
        if self.finding.root.test:
            return []
        return list(dict.fromkeys(r.test for r in broken if r.test)) or [r.summary for r in broken[:1]]


def _is_expected(report: Report, finding: Finding) -> bool:
    failures = [result for result in finding.problems if result.status != "warn"]
    cell = label(report)
    return bool(failures) and (cell.may_fail or all(result.id in cell.expected for result in failures))


def groups(grid: Report) -> list[Group]:
    """Those that make the grid red come first."""
    found: dict[tuple[str, Status, str], list[tuple[Report, Finding]]] = {}
    for report in sorted(grid.cells, key=lambda report: version_order(torch_of(report))):
        for finding in findings(report):
            if (root := finding.root).id != "matrix.cell":
                key = root.cause or root.id, root.status, "" if root.cause else gist(root)
                found.setdefault(key, []).append((report, finding))
    ordered = (Group(sorted(members, key=lambda pair: _is_expected(*pair))) for members in found.values())
    return sorted(
        ordered, key=lambda group: (WORST_FIRST.index(group.finding.root.status), group.is_expected)
    )


def split_for_display(all_groups: Sequence[Group]) -> tuple[list[Group], list[Group]]:
    """The groups to show in full, and the failing tests that are too many for that."""
    brief = [group for group in all_groups if group.finding.root.test][MAX_TESTS_IN_FULL:]
    left_out = set(map(id, brief))
    return [group for group in all_groups if id(group) not in left_out], brief


def gist(result: Result) -> str:
    """What tells two failures with no known cause apart, without the paths and numbers of one run."""
    if result.hung_after is not None:
        return "hung"
    if result.id != PROJECT_TESTS:
        return f"{result.line} {_INCIDENTAL.sub('', result.summary)}"
    errors = _ERROR_LINE.findall(result.log) or result.log.strip().splitlines()[-1:]
    command = re.sub(r"\d+ (passed|s)\b", "", result.summary)
    return "\n".join([command, *sorted({_INCIDENTAL.sub("", line[:400]) for line in errors})])


def headline(grid: Report) -> str:
    counts = Counter(map(state, grid.cells))
    words = {
        "FAIL": "failed",
        "NOT RUN": "not run",
        "allowed": "allowed to fail",
        "expected": "failed as expected",
        "warn": "with warnings",
        "fixed": "fixed",
        "ok": "ok",
    }
    parts = ", ".join(f"{counts[name]} {words[name]}" for name in STATES if counts[name])
    colour = "Red" if grid.exit_code() else "Green"
    return f"{colour}: {counted(len(grid.cells), 'cell')}, {parts}"


def tables(grid: Report) -> dict[str, tuple[list[str], dict[str, dict[str, list[str]]]]]:
    """For each OS: its columns, and the states by torch version and column."""
    found: dict[str, dict[str, dict[str, list[str]]]] = {}
    for report in sorted(grid.cells, key=lambda report: version_order(torch_of(report))):
        cell, torch = label(report), torch_of(report)
        row = f"{torch} ({cell.torch})" if cell.torch.isalpha() and cell.torch != torch else torch
        column = _place(report)[1]
        found.setdefault(cell.os, {}).setdefault(row, {}).setdefault(column, []).append(state(report))
    return {
        os: (
            sorted({column for row in rows.values() for column in row}, key=lambda c: (version_order(c), c)),
            rows,
        )
        for os, rows in sorted(found.items())
    }


def notices(grid: Report) -> dict[tuple[Status, str], list[str]]:
    """The cells that did not run, by reason, those whose expected failure has gone, and what is hidden."""
    found: dict[tuple[Status, str], list[str]] = {}
    for report in grid.cells:
        cell = label(report)
        if state(report) == "NOT RUN":
            found.setdefault(("fail", f"Not run: {cell.not_run or 'nothing was tested'}"), []).append(cell.id)
        elif cell.not_run:
            found.setdefault(("warn", f"Not run, and allowed to fail: {cell.not_run}"), []).append(cell.id)
        for cause in cell.fixed:
            found.setdefault(("pass", f"Fixed: {cause} was expected, and has gone"), []).append(cell.id)
        if hidden := [result for result in report.results if result.id in cell.hidden]:
            found.setdefault(("warn", _describe_hidden(hidden)), []).append(cell.id)
        for message in _newly_skipped(report, grid):
            found.setdefault(("warn", message), []).append(cell.id)
    return found


def _newly_skipped(report: Report, grid: Report) -> Iterator[str]:
    """The tests that this cell skips, and that one which differs only in its torch runs."""
    cell = label(report)
    skips = cell.tested.skips if cell.tested else {}
    if not skips:
        return
    alike = [
        other
        for other in grid.cells
        if _place(other) == _place(report) and torch_of(other) != torch_of(report)
    ]
    ran = {
        torch_of(other): _fingerprints_run(other)
        for other in sorted(alike, key=lambda each: version_order(torch_of(each)))
    }
    by_reason: dict[tuple[str, str], list[str]] = {}
    for name, reason in skips.items():
        mark = fingerprint(name)
        if releases := [torch for torch, marks in ran.items() if mark in marks]:
            by_reason.setdefault((abbreviate(releases, 4), reason), []).append(name)
    for (elsewhere, reason), names in list(by_reason.items())[:MAX_TESTS_IN_FULL]:
        yield f"Skipped on torch {torch_of(report)}, and run on {elsewhere}: {abbreviate(names)} ({reason})"


def _place(report: Report) -> tuple[str, str]:
    """Its system, and its column in that system's table."""
    cell = label(report)
    return cell.os, f"py{cell.python}{cell.id.partition('-torch')[2].partition(cell.torch)[2]}"


def _fingerprints_run(report: Report) -> set[str]:
    failed = {result.id.rpartition(".")[2] for result in report.results if result.test}
    return failed | set(label(report).passed_tests.split())


def what_was_tested(grid: Report) -> list[tuple[str, str]]:
    """For each cell that has tests: its id, and the torch, the counts and the time in words."""
    rows = []
    for report in grid.cells:
        tested = label(report).tested
        if tested is None:
            continue
        counts = {
            "passed": tested.passed,
            "failed": tested.failed,
            "skipped": tested.skipped,
            "xfailed": tested.xfailed,
        }
        parts = [f"{count} {word}" for word, count in counts.items() if count]
        if parts:
            crossing = f"{counted(tested.crossed, 'test')} crossed ranks"
        else:
            crossing = (
                f"{tested.most_ranks} ranks exchanged data"
                if tested.most_ranks > 1
                else "no ranks exchanged data"
            )
        torch = f"imported torch {tested.torch}" if tested.torch else "imported no torch"
        ran = f"{', '.join(parts) or 'ran'} in {tested.seconds:.0f} s"
        rows.append((label(report).id, f"{torch}; {ran}; {crossing}"))
    return rows


def ranks_by_test(grid: Report) -> dict[str, str]:
    """The most ranks that exchanged data in each test that formed a group: one number, or the cells' range."""
    seen: dict[str, set[int]] = {}
    for report in grid.cells:
        tested = label(report).tested
        for name, count in tested.ranks.items() if tested else ():
            seen.setdefault(name, set()).add(count)
    return {
        name: " to ".join(map(str, sorted({min(counts), max(counts)})))
        for name, counts in sorted(seen.items())
    }


def _describe_hidden(hidden: Sequence[Result]) -> str:
    names = sorted(
        f"{r.test} (hung)" if r.test and r.hung_after is not None else r.test or r.summary for r in hidden
    )
    return (
        f"Hidden: the rule for {PROJECT_TESTS} accepts any failure, and keeps {counted(len(names), 'failure')} "
        f"green: {abbreviate(names, 10)}. Name the known ones with `test:` instead"
    )
