"""Run one cell: install, the doctor, the user's tests, and the verdict against the expectations."""

import os
import re
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from diagdist.doctor import diagnose, selection
from diagdist.doctor.schedule import NoProgress
from diagdist.fixes import applying
from diagdist.matrix import commands
from diagdist.matrix.environment import Environment, NotInstalled
from diagdist.matrix.plan import Cell, Plan
from diagdist.matrix.rules import Rule
from diagdist.probes.check import Options
from diagdist.report import bundle, loading, model
from diagdist.report.findings import best_fixes
from diagdist.report.model import Report, Result
from diagdist.report.redaction import redact


def not_run(cell: Cell, reason: str, log: str = "", so_far: Report | None = None) -> Report:
    return loading.not_run(model.Cell(cell.id, cell.os, cell.python, cell.torch, not_run=reason), log, so_far)


async def run_cell(cell: Cell, plan: Plan, environments: Path, out: Path, say: commands.Say) -> Report:
    folder = out / cell.id

    def save(report: Report) -> Report:
        shared = redact(report)
        bundle.write(folder, shared, applying.folder_contents(best_fixes(report), folder / "fixes"))
        return shared

    # Saved ahead of each step, so that a cell that dies is red and never shows an earlier run.
    save(not_run(cell, "it was stopped before the doctor finished"))
    environment = Environment(cell, environments / cell.id, os.environ, say)
    report = None
    try:
        await environment.ensure_torch()
        say(f"Running the doctor on torch {environment.torch}")
        # torch 1.9 has no torchrun, and one from outside the cell says nothing about the cell.
        unwanted = ["install.torchrun"] if environment.torch.startswith("1.9.") else []
        options = Options(str(environment.python), full=True, gpus=cell.gpus, run_reproducers=True)
        report = await diagnose(
            options, *selection.select([], unwanted, full=True), NoProgress(), environment.variables
        )
        if plan.install or plan.test:
            save(not_run(cell, "it was stopped before the tests finished", so_far=report))
            await environment.ensure_packages(plan.install)
        if plan.test:
            report = replace(report, results=(*report.results, await _test(plan, report, environment, say)))
    except NotInstalled as problem:
        return save(not_run(cell, str(problem), problem.log, report))
    return save(judged(report, cell, plan, environment.torch))


async def _test(plan: Plan, report: Report, environment: Environment, say: commands.Say) -> Result:
    variables, began = environment.variables, time.monotonic()
    fixes = best_fixes(report) if plan.apply_fixes else []
    for fix in fixes:
        variables = applying.with_fix(variables, fix)
    how = " with the verified fixes" if fixes else ""
    result = Result("matrix.test", "pass", f"the tests pass{how}")
    for command in plan.test:
        say(f"Running {command}{how}")
        done = await commands.run(command, variables, plan.test_timeout, say)
        if done.exit_code != 0:
            ending = (
                f"exited with code {done.exit_code}"
                if done.exit_code
                else f"was stopped after {plan.test_timeout} s"
            )
            result = Result("matrix.test", "fail", f"`{command}` {ending}{how}", log=done.output)
            break
    return replace(result, seconds=round(time.monotonic() - began, 2))


def judged(report: Report, cell: Cell, plan: Plan, installed: str) -> Report:
    release = re.findall(r"\d+(?:\.\d+){0,2}", installed)[0]
    rules = [rule for rule in plan.expect if rule.picks(cell.os, cell.python, cell.torch, release)]
    expected = [r.id for r in report.results if r.status == "fail" and any(rule.covers(r) for rule in rules)]
    # A failure that another one has blocked has not gone.
    all_ran = not any(result.status == "skip" and result.due_to for result in report.results)
    gone = [rule for rule in rules if all_ran and _has_gone(rule, report)]
    fixed = dict.fromkeys(rule.cause or rule.check or "" for rule in gone)
    return replace(
        report, cell=model.Cell(cell.id, cell.os, cell.python, cell.torch, tuple(expected), tuple(fixed))
    )


def _has_gone(rule: Rule, report: Report) -> bool:
    is_tested = any(r.status == "pass" and fnmatchcase(r.id, rule.check or "*") for r in report.results)
    return is_tested and not any(result.is_problem and rule.covers(result) for result in report.results)
