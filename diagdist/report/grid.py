"""Merge reports into a grid, and group its problems by cause."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import diagdist
from diagdist.report.findings import Finding, findings
from diagdist.report.model import SCHEMA, UNKNOWN, WORST_FIRST, Cell, Environment, Report, Result, Status

# Each state that a cell can be in, and the status that it counts as.
STATES: dict[str, Status] = {
    "FAIL": "fail",
    "NOT RUN": "fail",
    "expected": "warn",
    "warn": "warn",
    "fixed": "pass",
    "ok": "pass",
}
_SYSTEMS = {"ubuntu": "Linux", "linux": "Linux", "windows": "Windows", "macos": "macOS", "darwin": "macOS"}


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
    if known and (found := re.match(r"\d{1,4}(\.\d{1,4}){1,2}(\.dev\d{1,12})?", known, re.ASCII)):
        return found[0]
    return report.cell.torch if report.cell else UNKNOWN


def version_order(version: str) -> tuple[float, ...]:
    release, is_early, _ = version.partition(".dev")
    numbers = [float(number) for number in re.findall(r"[0-9]{1,9}", release)] or [float("inf")]
    return (*numbers, -bool(is_early))


def state(report: Report) -> str:
    cell = label(report)
    if cell.not_run or not (report.count("pass") or report.exit_code() or cell.expected):
        return "NOT RUN"
    if report.exit_code():
        return "FAIL"
    return (
        "expected" if cell.expected else "fixed" if cell.fixed else "warn" if report.count("warn") else "ok"
    )


def merge(reports: Iterable[Report], why_empty: str = "no cell ran") -> Report:
    """One result for each cell. The logs stay in the cells' own bundles."""
    cells, results, taken = [], [], Counter[str]()
    for report in (cell for given in reports for cell in given.cells or [given]):
        cell = label(report)
        taken[cell.id] += 1
        if taken[cell.id] > 1:
            cell = replace(cell, id=f"{cell.id}-{taken[cell.id]}")
        lean = tuple(replace(r, log="") if r.log and r.family != "matrix" else r for r in report.results)
        cells.append(replace(report, cell=cell, results=lean))
        cause = next((found.root.cause for found in findings(report)), None)
        word = state(report)
        results.append(
            Result(
                f"cell.{cell.id}",
                STATES[word],
                cell.not_run or word,
                cause,
                seconds=report.seconds,
            )
        )
    return Report(
        SCHEMA,
        Environment(UNKNOWN, UNKNOWN, None),
        tuple(results) or (Result("matrix.plan", "fail", why_empty),),
        tuple({cause.id: cause for cell in cells for cause in cell.causes}.values()),
        diagdist.__version__,
        round(sum(cell.seconds for cell in cells), 2),
        "matrix",
        cells=tuple(cells),
    )


def headline(grid: Report) -> str:
    counts = Counter(map(state, grid.cells))
    words = {
        "FAIL": "failed",
        "NOT RUN": "not run",
        "expected": "failed as expected",
        "warn": "with warnings",
        "fixed": "fixed",
        "ok": "ok",
    }
    parts = ", ".join(f"{counts[name]} {words[name]}" for name in STATES if counts[name])
    return f"{'Red' if grid.exit_code() else 'Green'}: {len(grid.cells)} cell{'s' * (len(grid.cells) != 1)}, {parts}"


def tables(grid: Report) -> dict[str, tuple[list[str], dict[str, dict[str, list[str]]]]]:
    """For each OS: its columns, and the states by torch version and column."""
    found: dict[str, dict[str, dict[str, list[str]]]] = {}
    for report in sorted(grid.cells, key=lambda report: version_order(torch_of(report))):
        cell, torch = label(report), torch_of(report)
        row = f"{torch} ({cell.torch})" if cell.torch.isalpha() and cell.torch != torch else torch
        column = f"py{cell.python}{cell.id.partition(cell.torch)[2] if cell.torch != cell.python else ''}"
        found.setdefault(cell.os, {}).setdefault(row, {}).setdefault(column, []).append(state(report))
    return {
        os: (
            sorted({column for row in rows.values() for column in row}, key=lambda c: (version_order(c), c)),
            rows,
        )
        for os, rows in sorted(found.items())
    }


@dataclass(frozen=True)
class Group:
    """One cause at one severity, in every cell that has it."""

    members: Sequence[tuple[Report, Finding]]

    @property
    def finding(self) -> Finding:
        return self.members[0][1]

    @property
    def is_expected(self) -> bool:
        failures = [
            (report, r) for report, found in self.members for r in found.problems if r.status != "warn"
        ]
        return bool(failures) and all(result.id in label(report).expected for report, result in failures)

    @property
    def cell_ids(self) -> list[str]:
        return list(dict.fromkeys(label(report).id for report, _ in self.members))


def groups(grid: Report) -> list[Group]:
    """Those that make the grid red come first."""
    found: dict[tuple[str, Status], list[tuple[Report, Finding]]] = {}
    for report in sorted(grid.cells, key=lambda report: version_order(torch_of(report))):
        for finding in findings(report):
            if (root := finding.root).id != "matrix.cell":
                found.setdefault((root.cause or root.id, root.status), []).append((report, finding))
    ordered = map(Group, found.values())
    return sorted(
        ordered, key=lambda group: (WORST_FIRST.index(group.finding.root.status), group.is_expected)
    )


def notices(grid: Report) -> dict[tuple[Status, str], list[str]]:
    """The cells that did not run, by reason, and those whose expected failure has gone."""
    found: dict[tuple[Status, str], list[str]] = {}
    for report in grid.cells:
        cell = label(report)
        if state(report) == "NOT RUN":
            found.setdefault(("fail", f"Not run: {cell.not_run or 'nothing was tested'}"), []).append(cell.id)
        for cause in cell.fixed:
            found.setdefault(("pass", f"Fixed: {cause} was expected, and has gone"), []).append(cell.id)
    return found


def some(names: Sequence[str], shown: int = 6) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
