"""The steps of the composite action, which runs cells or the doctor in its caller's job, and those of the
reusable workflow, which plans the cells and gathers their reports.
"""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from diagdist import files
from diagdist.checking import environment
from diagdist.errors import UsageError
from diagdist.fixes.applying import folder_contents
from diagdist.github import inputs, publishing, runner
from diagdist.matrix.log import Log
from diagdist.matrix.plan import Checks
from diagdist.matrix.run import choose, run_cells, run_doctor
from diagdist.model.report import Cell, Report
from diagdist.probes.check import Options
from diagdist.processes.supervisor import run_interruptibly
from diagdist.report import bundle, grid, json_format, loading, terminal
from diagdist.report.findings import best_fixes
from diagdist.report.redaction import redact
from diagdist.report.sanitize import for_log, one_line

_REPORTS = "diagdist-reports"


def run(temporary: Path) -> int:
    """Run what the inputs ask for. `temporary` is a folder that lasts as long as the job."""
    try:
        inputs.enter_working_directory()
        inputs.take_secrets()
        command = inputs.given("command").lower() or "cell"
        if command not in ("cell", "doctor"):
            raise UsageError(f"the input command is {command!r}; write cell or doctor")
        report = _run_cells(temporary) if command == "cell" else _run_doctor()
    except UsageError as error:
        runner.annotate("error", "diagdist could not run", str(error))
        runner.set_output("verdict", "fail")
        return 1
    publishing.summarize(report)
    if not inputs.is_gathered():
        publishing.annotate(report)
    publishing.set_outputs(report, is_red=bool(report.exit_code()))
    saved = Path(tempfile.mkdtemp(dir=temporary), loading.REPORT)
    files.write(saved, json_format.render(report).encode())
    runner.set_output("report", str(saved))
    return int(bool(report.exit_code()))


def comment(saved: Path) -> int:
    """A step of its own, so that the caller's tests never get the token."""
    report = loading.read(saved)
    return int(not publishing.comment(report, inputs.given("comment_key")))


def _run_cells(temporary: Path) -> Report:
    matrix = inputs.make_plan(only_this_runner=not inputs.is_gathered())
    if not inputs.is_gathered():
        publishing.warn(matrix.warnings)
    chosen = choose(matrix, inputs.words("cell"))
    subject = chosen[0].id if len(chosen) == 1 else f"{chosen[0].id}-and-{len(chosen) - 1}-more"
    out = Path(_REPORTS).absolute()
    _offer_for_upload([out / cell.id for cell in chosen], subject)
    return run_cells(matrix, chosen, temporary / "diagdist-cells", out)


def _run_doctor() -> Report:
    for name in ("cell", "matrix", "python", "torch", "install", "test"):
        if inputs.given(name):
            raise UsageError(
                f"the input {name} is for cells. The doctor examines the environment that the job has set "
                "up, or the one that the input interpreter names"
            )
    checks = inputs.checks() or Checks("default")
    if checks.level == "none":
        raise UsageError("with `checks: none` the doctor has nothing to run")
    given = inputs.given("interpreter") or ("python" if shutil.which("python") else "python3")
    options = Options(run_interruptibly(environment.resolve(given)), run_reproducers=True)
    log = Log()
    with log.stage("Running the doctor"):
        report = run_interruptibly(run_doctor(checks, [], options, dict(os.environ), log))
    shared = redact(report)
    log.say("\n".join(line.plain for line in terminal.render(shared)))
    folder = Path(_REPORTS, "doctor").absolute()
    bundle.write(folder, shared, folder_contents(best_fixes(report), folder / "fixes"), report)
    _offer_for_upload([folder], re.sub(r"[^\w.-]", "-", f"doctor-{grid.label(shared).id}"))
    return shared


def _offer_for_upload(folders: list[Path], subject: str) -> None:
    prefix = inputs.artifact_prefix()
    unredacted = [f"!{folder / name}" for folder in folders for name in bundle.NOT_SHARED]
    runner.set_output("artifact-name", runner.name(prefix, subject, inputs.given("attempt")))
    runner.set_output("artifact-paths", "\n".join([*map(str, folders), *unredacted]))
    runner.set_output("comment-key", f"{prefix}--{subject}")


def plan() -> int:
    try:
        inputs.enter_working_directory()
        matrix = inputs.make_plan()
    except UsageError as error:
        runner.annotate("error", "diagdist has no cell to run", str(error))
        runner.set_output("problem", one_line(str(error), 1000))
        return 1
    publishing.warn(matrix.warnings)
    dropped = [f"dropped {name}: {why}" for name, why in matrix.dropped.items()]
    print(for_log("\n".join([*(cell.id for cell in matrix.cells), *dropped])))
    runner.set_output("matrix", json.dumps({"include": [cell.as_json() for cell in matrix.cells]}))
    return 0


def gather(folder: Path) -> int:
    planned = json.loads(inputs.given("plan") or '{"include": []}')["include"]
    why_empty = inputs.given("problem") or "the plan job failed"
    report = redact(grid.merge(_planned_reports(planned, folder), why_empty))
    publishing.summarize(report)
    publishing.annotate(report)
    is_red = bool(report.exit_code()) or inputs.given("cells_result") != "success"
    publishing.set_outputs(report, is_red)
    if is_red and not report.exit_code():
        runner.annotate(
            "error", "diagdist", "Every report is green, but a cell's job failed or was cancelled"
        )
    has_commented = publishing.comment(report, inputs.given("artifact_prefix"))
    publishing.watch(report, is_red)
    return int(is_red or not has_commented)


def _planned_reports(planned: list[dict[str, str]], folder: Path) -> list[Report]:
    """The artifacts come from jobs that ran the caller's code, so nothing in them is taken on trust."""
    found = {}
    paths = loading.search(folder) if folder.is_dir() else []
    for path in runner.latest_attempts(paths, folder):
        try:
            if (report := loading.read(path)).cell and not report.cells:
                found[grid.label(report).id] = report
        except UsageError as error:
            runner.annotate("warning", "diagdist", str(error))
    return [
        found.get(c["id"])
        or loading.not_run(
            Cell(
                c["id"],
                c["os"],
                c["python"],
                c["torch"],
                not_run="its job left no report",
                may_fail=bool(c.get("allow-failure")),
            )
        )
        for c in planned
    ]
