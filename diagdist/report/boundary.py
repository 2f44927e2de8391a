"""Say where a problem begins and ends: which releases, systems, Pythons and other values have it."""

import functools
import itertools
import json
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from diagdist.model.report import PROJECT_TESTS, Report
from diagdist.report.grid import Group, label, system_of, torch_of, version_order
from diagdist.report.wording import abbreviate, counted

TABLE = Path(__file__).parents[1] / "model/torch-wheels.json"


class Gap(NamedTuple):
    """Between a release that passes and one that does not, with others that no cell tested."""

    good: str
    bad: str
    untested: int


class _Boundary(NamedTuple):
    parts: list[str]
    gaps: list[Gap]


def describe(group: Group, grid: Report) -> str:
    parts, gaps = _boundary(group, grid)
    untested = [
        f"{counted(gap.untested, 'release')} between {' and '.join(sorted(gap[:2], key=version_order))} not tested"
        for gap in gaps
    ]
    return "; ".join([", ".join(parts), *untested])


def bisect_commands(group: Group, grid: Report) -> list[str]:
    """One for each gap in the boundary."""
    root, commands = group.finding.root, []
    for gap in _boundary(group, grid).gaps:
        cell = next(label(report) for report, _ in group.members if torch_of(report) == gap.bad)
        words = ["diagdist", "bisect", "--good", gap.good, "--bad", gap.bad, "--python", cell.python]
        if cell.axes:
            words += ["--cell", cell.id]
        if root.test:
            words += _to_run_test(root.test, root.run_by)
        else:
            words += ["--check", group.witness.id if root.id != PROJECT_TESTS else root.id]
        commands.append(shlex.join(words))
    return commands


def reduce_commands(group: Group) -> list[str]:
    """One, for a test that has the plugin's marker. It keeps the variables that the cell's command sets."""
    root = group.finding.root
    if not (root.test and root.has_marker):
        return []
    variables = list(itertools.takewhile(re.compile(r"\w+=[\w,.:/-]*").fullmatch, root.run_by.split()))
    command = [*(["env", *variables] if variables else []), "python", "-m", "pytest", root.test]
    return [shlex.join(["diagdist", "reduce", "--out", "reduced", "--", *command])]


def _to_run_test(test: str, command: str) -> list[str]:
    """As the cell ran it, with the command's variables and flags."""
    if not command:  # an earlier release has not recorded it
        return ["--", "python", "-m", "pytest", test]
    if re.fullmatch(r"[\w@%+=:,./ -]+", command, re.ASCII):
        return ["--test", test, "--", *command.split()]
    return ["--test", test, "--", "sh", "-ec", command]


def _boundary(group: Group, grid: Report) -> _Boundary:
    root = group.finding.root
    hit = [report for report, _ in group.members]
    clear = _passing_cells(group, grid)
    systems = sorted(set(map(_system, hit)))
    notes = _system_notes(hit, clear, systems)
    clear, more_notes = _narrowed(hit, [report for report in clear if _system(report) in systems])

    verb = "warns" if root.status == "warn" else "fails"
    if root.test and root.hung_after is not None:
        verb = "hangs"
    on_these_systems = [report for report in grid.cells if _system(report) in systems]
    failing_otherwise = set()
    for report in on_these_systems:
        if any((result.id, result.status) == (root.id, root.status) for result in report.results):
            failing_otherwise.add(torch_of(report))
    newest = max(map(_order, on_these_systems))
    parts, gaps = _releases(
        set(map(torch_of, hit)), set(map(torch_of, clear)), failing_otherwise, verb, newest
    )
    return _Boundary([*parts, *notes, *more_notes], gaps)


def _passing_cells(group: Group, grid: Report) -> list[Report]:
    """A cell counts as passing only if it ran the checks or the test in question."""
    root = group.finding.root
    if root.test:
        return [report for report in grid.cells if label(report).has_passed(root.id)]
    checks = set()
    for _, finding in group.members:
        checks |= {
            each.id for each in finding.problems if each.status == root.status and each.family != "matrix"
        }
    return [report for report in grid.cells if _passes(report, checks or {root.id})]


def _system_notes(hit: list[Report], clear: list[Report], systems: list[str]) -> list[str]:
    elsewhere = [report for report in clear if _system(report) not in systems]
    if not elsewhere:
        return []
    low, high = min(map(_order, hit)), max(map(_order, hit))
    if any(low <= _order(report) <= high for report in elsewhere):
        return [f"{' and '.join(systems)} only"]
    return [f"seen only on {' and '.join(systems)}"]


def _narrowed(hit: list[Report], clear: list[Report]) -> tuple[list[Report], list[str]]:
    """If only some Pythons or values have the problem, the passing cells that have those too, and notes of that."""
    notes, versions = [], set(map(torch_of, hit))
    pythons = sorted(set(map(_python, hit)), key=version_order)
    passing_pythons = {_python(report) for report in clear if torch_of(report) in versions}
    if passing_pythons and passing_pythons.isdisjoint(pythons):
        notes.append(f"Python {' and '.join(pythons)} only")
        clear = [report for report in clear if _python(report) in pythons]
    for name in dict.fromkeys(name for report in hit for name in label(report).axes):
        values = list(dict.fromkeys(label(report).axes.get(name) for report in hit))
        passing = {label(report).axes.get(name) for report in clear if torch_of(report) in versions}
        if passing and None not in values and passing.isdisjoint(values):
            notes.append(f"only with {' or '.join(map(str, values))}")
            clear = [report for report in clear if label(report).axes.get(name) in values]
    return clear, notes


def _passes(report: Report, checks: set[str]) -> bool:
    ran = [r for r in report.results if r.id in checks and (r.status != "skip" or r.due_to)]
    return bool(ran) and all(result.status == "pass" for result in ran)


def _releases(hit: set[str], clear: set[str], also_tested: set[str], verb: str, newest: Version) -> _Boundary:
    def kind(version: str) -> str:
        if version not in hit:
            return "passes"
        return f"{verb} in some cells" if version in clear else verb

    runs = [
        (word, list(run)) for word, run in itertools.groupby(sorted(hit | clear, key=version_order), kind)
    ]
    parts, gaps = [], []
    for number, (word, run) in enumerate(runs):
        word_before, before = (runs[number - 1][0], runs[number - 1][1][-1]) if number else ("", "")
        untested = _releases_between(before, run[0], also_tested) if number else 0
        if untested and "passes" in (word, word_before):
            gaps.append(Gap(*((run[0], before) if word == "passes" else (before, run[0])), untested))
        goes_on = version_order(run[-1]) == newest or (word == "passes" and number == len(runs) - 1)
        if number == 0 and word == "passes":
            parts.append(f"passes on {run[-1]}")
        elif number and goes_on and not untested:
            parts.append(f"{word} from {run[0]}")
        elif len(run) > 1 and not any(itertools.starmap(_releases_between, itertools.pairwise(run))):
            parts.append(f"{word} on {run[0]} to {run[-1]}")
        else:
            parts.append(f"{word} on {' and '.join(run) if len(run) < 3 else abbreviate(run, 6)}")
    return _Boundary(parts, gaps)


def _system(report: Report) -> str:
    return system_of(label(report).os)


def _python(report: Report) -> str:
    return label(report).python


def _order(report: Report) -> Version:
    return version_order(torch_of(report))


@functools.cache
def _known() -> list[Version]:
    return sorted(map(Version, json.loads(TABLE.read_text(encoding="ascii"))["releases"]))


def _releases_between(older: str, newer: str, but: Collection[str] = ()) -> int:
    """How many releases are known to lie between. Beyond the table, each series that is left out counts as one."""
    low, high = version_order(older), version_order(newer)
    if len(low.release) < 2 or len(high.release) < 2:
        return 0
    newest = max(_known()[-1], low)
    beyond = max(high.minor - newest.minor - 1, 0) if high.major == newest.major else 0
    others = set(_known()) - set(map(version_order, but))
    return sum(low < release < high for release in others) + beyond
