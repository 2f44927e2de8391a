"""Find and read saved reports, in files, archives and folders."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from diagdist import files
from diagdist.errors import UsageError
from diagdist.model.report import SCHEMA, UNKNOWN, Cell, Environment, Report, Result
from diagdist.report import grid, json_format

REPORT = "report.json"
MAX_DEPTH, MAX_FOLDERS, MAX_REPORTS = 3, 20_000, 1000


def load(paths: Sequence[Path]) -> Report:
    """One report as it is; several, or a folder of them, as a grid."""
    if len(paths) == 1 and (not paths[0].is_dir() or (paths[0] / REPORT).exists()):
        return read(paths[0])
    reports = []
    for path in paths:
        found = search(path) if path.is_dir() and not (path / REPORT).exists() else [path]
        if not found:
            raise UsageError(f"{path}: has no {REPORT} in it, down to {MAX_DEPTH} levels")
        for each in found:
            try:
                reports.append(read(each))
            except UsageError as error:
                if each == path:
                    raise
                reports.append(_unreadable(each.name if each.is_dir() else each.stem, str(error)))
        if len(reports) > MAX_REPORTS:
            raise UsageError(f"there are more than the limit of {MAX_REPORTS} reports")
    return grid.merge(reports)


def search(top: Path) -> list[Path]:
    """Each bundle below `top`, even one that has lost its report; and the JSON and zip files in it."""
    found: list[Path] = []
    for number, (folder, inner, names) in enumerate(os.walk(top)):
        if number > MAX_FOLDERS or len(found) > MAX_REPORTS:
            raise UsageError(
                f"{top}: holds more than the limit of {MAX_FOLDERS} folders or {MAX_REPORTS} reports"
            )
        if is_bundle := bool({REPORT, "report.md", ".diagdist-files"} & set(names)):
            found.append(Path(folder))
        is_deep = len(Path(folder).relative_to(top).parts) >= MAX_DEPTH
        inner[:] = [] if is_bundle or is_deep else sorted(name for name in inner if not name.startswith("."))
    loose = (path for path in top.iterdir() if path.suffix.lower() in (".json", ".zip") and path.is_file())
    return found if top in found else found + sorted(path for path in loose if not found or _is_report(path))


def _is_report(path: Path) -> bool:
    """Beside bundles, a file that is something else is no lost cell."""
    try:
        return not read(path).cells
    except UsageError:
        return False


def read(path: Path) -> Report:
    """From report.json, report.zip or the folder that holds them."""
    if path.is_dir():
        path /= REPORT
    if path.suffix.lower() != ".zip":
        return json_format.parse(files.read_text(path, json_format.MAX_BYTES), str(path))
    try:
        with zipfile.ZipFile(path) as archive, archive.open(REPORT) as file:
            data = file.read(json_format.MAX_BYTES + 1)
    except KeyError:
        raise UsageError(f"{path}: holds no {REPORT}") from None
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path}: cannot be read as a zip file: {error}") from None
    return json_format.parse(files.decode(data, str(path), json_format.MAX_BYTES), str(path))


def not_run(cell: Cell, log: str = "", so_far: Report | None = None) -> Report:
    """The report of a cell that gave none, for the reason in `cell.not_run`."""
    report = so_far or Report(schema=SCHEMA, environment=Environment(UNKNOWN, UNKNOWN, None), results=())
    return replace(
        report,
        results=(
            *report.results,
            Result(id="matrix.cell", status="fail", summary=cell.not_run or "", log=log),
        ),
        cell=cell,
    )


def _unreadable(name: str, reason: str) -> Report:
    return not_run(Cell(name, UNKNOWN, "?", UNKNOWN, not_run=reason))
