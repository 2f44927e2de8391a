"""The nox sessions."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import nox

from diagdist.errors import UsageError
from diagdist.matrix import nodes, plan, sources, values
from diagdist.matrix.plan import Cell, Plan
from diagdist.report.plain import for_log

DEFAULT_OUT = "diagdist-reports"


def plan_from_file() -> Plan:
    return plan.load(Path(os.environ.get("DIAGDIST_MATRIX") or "matrix.yaml"))


def register(make_plan: Callable[[], Plan]) -> None:
    def add(name: str, description: str, ids: Sequence[str] = ()) -> None:
        def run(session: nox.Session) -> None:
            try:
                is_green = _run(
                    make_plan(), ids or session.posargs, session.cache_dir.absolute() / "diagdist"
                )
            except UsageError as error:
                session.error(for_log(str(error)).rstrip("?."))
            if not is_green:
                session.error("a cell failed or was not run")

        run.__doc__ = description
        nox.session(name=name, venv_backend="none", default=False)(run)

    add("distributed", "Run the doctor and the tests in this system's cells, or in those named after `--`.")
    with contextlib.suppress(UsageError):  # a bad matrix must not break the noxfile's other sessions
        for cell in filter(_runs_here, make_plan().cells):
            add(cell.id, "One cell of `distributed`.", [cell.id])


def _runs_here(cell: Cell) -> bool:
    return values.platform_of(cell.os) == values.this_platform()


def _choose(matrix: Plan, ids: Sequence[str]) -> list[Cell]:
    by_id = {cell.id: cell for cell in matrix.cells}
    for name in map(str.lower, ids):
        if name not in by_id:
            why = (
                matrix.dropped.get(name) or nodes.suggest(name, by_id) or "`diagdist matrix plan` lists them"
            )
            raise UsageError(f"the plan has no cell {name}: {why}")
        if not _runs_here(by_id[name]):
            raise UsageError(f"{name} cannot run on this machine, which is {values.this_platform()}")
    cells = [by_id[name] for name in dict.fromkeys(map(str.lower, ids))] or list(
        filter(_runs_here, matrix.cells)
    )
    if not cells:
        raise UsageError(
            f"no cell ran: the plan has none for this machine, which is {values.this_platform()}"
        )
    return cells


def _run(matrix: Plan, ids: Sequence[str], environments: Path) -> bool:
    from diagdist.matrix.run import not_run, run_cell
    from diagdist.processes.interrupts import run_interruptibly
    from diagdist.report import bundle, grid, loading, text
    from diagdist.report.redaction import redact

    def say(message: str) -> None:
        encoding = sys.stdout.encoding or "ascii"
        print(for_log(message).encode(encoding, "backslashreplace").decode(encoding), flush=True)

    cells, out = _choose(matrix, ids), Path(os.environ.get("DIAGDIST_OUT") or DEFAULT_OUT)
    for warning in matrix.warnings:
        say(f"warning: {warning}")
    for cell in cells:
        sources.chosen(cell, os.environ)
        bundle.write(out / cell.id, redact(not_run(cell, "the run was stopped before this cell")), {})
    for folder in out.iterdir():
        if folder.is_dir() and folder.name not in {cell.id for cell in matrix.cells}:
            with contextlib.suppress(UsageError):
                if (earlier := loading.read(folder).cell) and earlier.id == folder.name:
                    bundle.remove(folder)  # the cell has left the matrix
    reports = []
    for number, cell in enumerate(cells, 1):
        say(f"\n[{number}/{len(cells)}] {cell.id}")
        reports.append(run_interruptibly(run_cell(cell, matrix, environments, out, say)))
        say(f"{cell.id}: {grid.state(reports[-1])}")
    merged = grid.merge(reports)
    say("\n" + "\n".join(line.plain for line in text.render(merged)))
    say(f"Reports, logs and reproducers are in {out}. `diagdist report {out}` shows the grid again.")
    return merged.exit_code() == 0
