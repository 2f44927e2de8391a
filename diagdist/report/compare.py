"""What changed between two runs, or differs between two machines."""

from collections.abc import Iterator
from dataclasses import replace

from diagdist.model.report import Change, Report, Result
from diagdist.report.grid import label, system_of, torch_of

KINDS = (
    "newly failing",
    "newly warning",
    "newly fixed",
    "no longer tested",
    "environment",
    "package",
    "cells",
)


def against(report: Report, earlier: Report) -> Report:
    now, before = report.cells or (report,), earlier.cells or (earlier,)
    changes: list[Change] = []
    if len(now) == len(before) == 1:
        changes += _differences(before[0], now[0], "")
    else:
        by_id, by_likeness = {label(r).id: r for r in before}, {_likeness(r): r for r in before}
        unmatched = dict.fromkeys(by_id)
        for cell in now:
            name = label(cell).id
            if other := by_id.get(name) or by_likeness.get(_likeness(cell)):
                unmatched.pop(label(other).id, None)
                changes += _differences(other, cell, name)
            else:
                changes.append(Change("cells", "", name, "absent", "present"))
        changes += [Change("cells", "", name, "present", "absent") for name in unmatched]
    return replace(report, changes=tuple(sorted(changes, key=lambda change: KINDS.index(change.kind))))


def _likeness(report: Report) -> tuple[str, str, str]:
    return system_of(label(report).os), label(report).python, torch_of(report)


def _differences(earlier: Report, report: Report, cell: str) -> Iterator[Change]:
    before, now = ({result.id: result for result in r.results} for r in (earlier, report))
    for check in {**now, **before}:
        old, new = (
            before.get(check) or _if_passed(check, earlier),
            now.get(check) or _if_passed(check, report),
        )
        if kind := _kind(old, new):
            name = (now.get(check) or before[check]).name
            yield Change(kind, cell, name, _described(old), _described(new))
    yield from _changed("environment", cell, _facts(earlier), _facts(report))
    yield from _changed("package", cell, earlier.environment.packages, report.environment.packages)


def _if_passed(result_id: str, report: Report) -> Result | None:
    """A test that passed has no result of its own."""
    return Result(id=result_id, status="pass", summary="") if label(report).has_passed(result_id) else None


def _changed(kind: str, cell: str, before: dict[str, str], now: dict[str, str]) -> Iterator[Change]:
    for name in {**now, **before}:
        if before.get(name) != now.get(name):
            yield Change(kind, cell, name, before.get(name, "none"), now.get(name, "none"))


def _kind(old: Result | None, new: Result | None) -> str | None:
    if _described(old) == _described(new):
        return None
    if new and new.is_problem:
        return "newly warning" if new.status == "warn" else "newly failing"
    if old and old.is_problem and old.id != "matrix.cell":
        return "newly fixed" if new and new.status == "pass" else "no longer tested"
    return None


def _described(result: Result | None) -> str:
    if result is None:
        return "not run"
    return f"{result.status} ({result.cause})" if result.cause else result.status


def _facts(report: Report) -> dict[str, str]:
    found = report.environment
    basics = {"OS": found.os, "Python": found.python, "torch": found.torch or "none"}
    return {**found.details, **found.variables, **basics}
