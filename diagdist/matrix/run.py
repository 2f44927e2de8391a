"""Run the cells that suit this machine. Each installs, runs the doctor and the user's tests, and is judged."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from diagdist import doctor, files
from diagdist.blame.sentences import describe_exit
from diagdist.doctor import diagnose
from diagdist.errors import UsageError
from diagdist.fixes import applying
from diagdist.matrix import commands, proof, recording, sources, suite, values, yaml_fields
from diagdist.matrix.environment import CellEnvironment
from diagdist.matrix.expectations import Expectations
from diagdist.matrix.installer import INSTALL_SECONDS, NotInstalled
from diagdist.matrix.log import Log
from diagdist.matrix.plan import Cell, Checks, Matrix
from diagdist.model.report import Report
from diagdist.probes import CHECKS
from diagdist.probes.check import Options
from diagdist.processes.supervisor import run_interruptibly
from diagdist.report import bundle, grid, loading, terminal
from diagdist.report.findings import best_fixes
from diagdist.report.redaction import redact
from diagdist.report.sanitize import one_line

DEFAULT_OUT = "diagdist-reports"
_DESCRIBES_PACKAGES = "install.python"


def not_run(cell: Cell, reason: str, log: str = "", so_far: Report | None = None) -> Report:
    return loading.not_run(replace(cell.label, not_run=reason), log, so_far)


async def run_cell(cell: Cell, plan: Matrix, environments: Path, out: Path, log: Log) -> Report:
    """Run a cell, save its bundle under `out`, and return its redacted report."""
    folder = out / cell.id

    def save(report: Report) -> Report:
        shared = redact(report)
        bundle.write(folder, shared, applying.folder_contents(best_fixes(report), folder / "fixes"), report)
        return shared

    # Saved ahead of each step, so that a cell that dies is red and never shows an earlier run.
    save(not_run(cell, "it was stopped before the doctor finished"))
    environment = CellEnvironment(cell, environments / cell.id, {**os.environ, **cell.env}, log)
    try:
        await environment.ensure_torch()
    except NotInstalled as problem:
        return save(not_run(cell, str(problem), problem.log))
    # The doctor comes after the project's packages, so that it sees what the tests will see.
    obstacle = await prepare_project(plan, environment, log)
    options = Options(str(environment.python), gpus=cell.gpus, run_reproducers=True)
    # torch 1.9 has no torchrun, and one from outside the cell says nothing about the cell.
    unwanted = ["install.torchrun"] if environment.torch.startswith("1.9.") else []
    with log.stage(f"Running the doctor on torch {environment.torch}"):
        report = await run_doctor(plan.checks, unwanted, options, environment.variables, log)
    report = replace(report, environment=environment.described(report))
    if obstacle:
        return save(not_run(cell, str(obstacle), obstacle.log, report))
    expectations = Expectations(plan, cell, environment.torch)
    if not plan.test:
        return save(expectations.judge(report))
    save(not_run(cell, "it was stopped before the tests finished", so_far=report))
    recording.install_site_hook(environment.site_packages)
    tests = await suite.run(plan, report, environment.test_variables, expectations, log)
    return save(judged(report, tests, plan, expectations, (cell.python, environment.torch)))


def judged(
    doctor: Report, tests: suite.SuiteOutcome, plan: Matrix, expectations: Expectations, own: tuple[str, str]
) -> Report:
    """The cell's whole report. `own` are the versions of its Python and its torch."""
    found = proof.judge(tests, plan, *own)
    if tests.exit_code == 0 and not any(result.status == "fail" and not result.test for result in found):
        found += expectations.unmatched(tests.ran | tests.skipped.keys())
    passed = tests.passed - {result.test for result in found}
    return expectations.judge(replace(doctor, results=(*doctor.results, *found)), passed, proof.tally(tests))


async def prepare_project(plan: Matrix, environment: CellEnvironment, log: Log) -> NotInstalled | None:
    """Run `setup` and `install`, and return what went wrong. The doctor is worth running either way."""
    try:
        for text in plan.setup:
            with log.stage(f"Running {text}"):
                script = commands.Script(text, plan.shell)
                done = await commands.run(script, environment.variables, INSTALL_SECONDS, log.say)
            if done.exit_code != 0:
                ending = describe_exit(done.exit_code) if done.exit_code else "ran out of time"
                return NotInstalled(f"the setup command `{one_line(text, 200)}` {ending}", done.output)
            await environment.refuse_another_torch("`setup`")
        await environment.ensure_versions()
        if plan.install or plan.test:
            await environment.ensure_packages(plan.install)
    except NotInstalled as problem:
        return problem
    for command in plan.test:
        if reason := environment.why_not_tested_by(command, allows_paths=True):
            return NotInstalled(reason)
    return None


async def run_doctor(
    checks: Checks, unwanted: list[str], options: Options, variables: dict[str, str], log: Log
) -> Report:
    """Run the chosen checks. The report describes the environment even if there are none."""
    is_full = checks.level == "full"
    chosen, excluded = doctor.select(checks.patterns, [], is_full)
    chosen = [] if checks.level == "none" else [check for check in chosen if check.id not in unwanted]
    extra = [] if CHECKS[_DESCRIBES_PACKAGES] in chosen else [CHECKS[_DESCRIBES_PACKAGES]]
    options = replace(options, full=is_full)
    report = await diagnose(options, [*chosen, *extra], excluded | set(unwanted), log, variables)
    unasked = {check.id for check in extra}
    return replace(report, results=tuple(r for r in report.results if r.is_problem or r.id not in unasked))


def choose(matrix: Matrix, ids: Sequence[str]) -> list[Cell]:
    """The cells with these ids or, if there are none, all of this machine's."""
    by_id = {cell.id: cell for cell in matrix.cells}
    for name in map(str.lower, ids):
        if name not in by_id:
            why = (
                matrix.dropped.get(name)
                or yaml_fields.suggest(name, by_id)
                or "`diagdist matrix plan` lists them"
            )
            raise UsageError(f"the plan has no cell {name}: {why}")
        if not by_id[name].runs_here:
            raise UsageError(f"{name} cannot run on this machine, which is {values.this_platform()}")
    cells = [by_id[name] for name in dict.fromkeys(map(str.lower, ids))] or [
        cell for cell in matrix.cells if cell.runs_here
    ]
    if not cells:
        raise UsageError(
            f"no cell ran: the plan has none for this machine, which is {values.this_platform()}"
        )
    return cells


def run_here(matrix: Matrix, ids: Sequence[str], environments: Path) -> Report:
    """What `diagdist matrix run` and `nox -s distributed` do."""
    out = Path(os.environ.get("DIAGDIST_OUT") or DEFAULT_OUT)
    return run_cells(matrix, choose(matrix, ids), environments, out)


def run_cells(matrix: Matrix, cells: Sequence[Cell], environments: Path, out: Path) -> Report:
    """Run the cells, save their bundles under `out`, and print and return their grid."""
    log = Log()
    for folder in (out, environments):
        keep_out_of_git(folder)
    for warning in matrix.warnings:
        log.say(f"warning: {warning}")
    for cell in cells:
        sources.chosen(cell, {**os.environ, **cell.env})  # refuses a bad source before any work is done
        bundle.write(out / cell.id, redact(not_run(cell, "the run was stopped before this cell")), {})
    _remove_former_cells(matrix, out)
    reports = []
    for number, cell in enumerate(cells, 1):
        log.say(f"\n[{number}/{len(cells)}] {cell.id}")
        reports.append(run_interruptibly(run_cell(cell, matrix.for_cell(cell), environments, out, log)))
        log.say(f"{cell.id}: {grid.state(reports[-1])}")
    merged = grid.merge(reports)
    log.say("\n" + "\n".join(line.plain for line in terminal.render(merged)))
    log.say(f"Reports, logs and reproducers are in {out}. `diagdist report {out}` shows the grid again.")
    return merged


def keep_out_of_git(folder: Path) -> None:
    """Only a folder that is ours alone: one of the user's may hold files that are meant to be committed."""
    if (folder.name == DEFAULT_OUT or not folder.exists()) and not os.path.lexists(folder / ".gitignore"):
        files.write(folder / ".gitignore", b"# Written by diagdist.\n*\n")


def _remove_former_cells(matrix: Matrix, out: Path) -> None:
    current = {cell.id for cell in matrix.cells}
    for folder in out.iterdir():
        if folder.is_dir() and folder.name not in current:
            with contextlib.suppress(UsageError):
                if (earlier := loading.read(folder).cell) and earlier.id == folder.name:
                    bundle.remove(folder)
