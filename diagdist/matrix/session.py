"""The nox sessions."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import nox

from diagdist.errors import UsageError
from diagdist.matrix import plan
from diagdist.report.sanitize import for_log


def register() -> None:
    _add("distributed", "Run the doctor and the tests in this system's cells, or in those named after `--`.")
    with contextlib.suppress(UsageError):  # a bad matrix must not break the noxfile's other sessions
        for cell in _load_plan().cells:
            if cell.runs_here:
                _add(cell.id, "One cell of `distributed`.", [cell.id])


def _load_plan() -> plan.Matrix:
    return plan.load(Path(os.environ.get("DIAGDIST_MATRIX") or "matrix.yaml"))


def _add(name: str, description: str, ids: Sequence[str] = ()) -> None:
    def run(session: nox.Session) -> None:
        from diagdist.matrix import run

        environments = session.cache_dir.absolute() / "diagdist"
        try:
            report = run.run_here(_load_plan(), ids or session.posargs, environments)
        except UsageError as error:
            session.error(for_log(str(error)).rstrip("?."))
        if report.exit_code():
            session.error("a cell failed or was not run")

    run.__doc__ = description
    nox.session(name=name, venv_backend="none", default=False)(run)
