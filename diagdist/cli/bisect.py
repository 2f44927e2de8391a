"""Find the torch release that broke a check or your own command, or that mended it."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from diagdist.cli.arguments import add_format, add_out, whole_number
from diagdist.errors import UsageError

if TYPE_CHECKING:
    from diagdist.matrix.plan import Cell, Matrix

ENVIRONMENTS = Path(".nox/.cache/diagdist")  # where `nox -s distributed` keeps its cells'
DEFAULT_TIMEOUT = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--good", metavar="VERSION", required=True, help="a release or a nightly that works")
    add(
        "--bad",
        metavar="VERSION",
        required=True,
        help="one that does not; if it is the older, the fix is found",
    )
    add("--python", metavar="X.Y", help="the version of Python (default: this one's)")
    add("--check", metavar="ID", type=str.lower, help="a check of the doctor's, in the place of a command")
    add(
        "--install",
        metavar="REQUIREMENT",
        action="append",
        help="in the place of matrix.yaml's; may be repeated",
    )
    add("--test", metavar="ID", help="of the command's tests, run and judge only this one")
    add("--cell", metavar="ID", type=str.lower, help="take the variables, packages and settings of this cell")
    add(
        "--timeout",
        metavar="S",
        type=whole_number(1, 86400),
        help=f"a command that takes longer is bad (default: {DEFAULT_TIMEOUT})",
    )
    add("--discard", action="store_true", help="delete each environment that it makes, as it goes")
    add_format(parser)
    add_out(parser)
    add("command", metavar="-- COMMAND", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> int:
    from diagdist import doctor
    from diagdist.bisection.run import Question, bisect
    from diagdist.cli import output
    from diagdist.model.report import PROJECT_TESTS
    from diagdist.probes import CHECKS
    from diagdist.processes.supervisor import run_interruptibly

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if bool(command) == bool(arguments.check):
        raise UsageError("give either --check ID, or a command after `--`")
    if arguments.check and arguments.check not in (*CHECKS, PROJECT_TESTS):
        raise UsageError(f"there is no check {arguments.check!r}; {doctor.suggestion(arguments.check)}")
    cell, plan = _setting(arguments)
    if command:
        plan.test = [subprocess.list2cmdline(command) if plan.shell == "cmd" else shlex.join(command)]
    elif arguments.check != PROJECT_TESTS:
        plan.test = []
    elif not plan.test:
        raise UsageError(f"--check {PROJECT_TESTS} needs a matrix.yaml with `test`")
    if arguments.test and not plan.test:
        raise UsageError(f"--test goes with a command, or with --check {PROJECT_TESTS}")
    output.prepare(arguments.out)
    question = Question(
        good=arguments.good,
        bad=arguments.bad,
        check=None if plan.test else arguments.check,
        only=arguments.test,
        cell=cell,
        plan=plan,
        environments=ENVIRONMENTS.absolute(),
        discard=arguments.discard,
    )
    try:
        report = run_interruptibly(bisect(question, output.note))
    except KeyboardInterrupt:
        output.note("diagdist: run the same command to go on from here")
        raise
    output.show(report, arguments)
    output.save(report, arguments)
    return report.exit_code(strict=True)


def _setting(arguments: argparse.Namespace) -> "tuple[Cell, Matrix]":
    """What a cell of the project's matrix has besides its release, if there is a matrix."""
    from diagdist.matrix import plan, values
    from diagdist.matrix.run import choose

    if arguments.python and not re.fullmatch(r"3\.([89]|[1-9]\d)t?", arguments.python):
        raise UsageError(f"--python {arguments.python}: give a version from 3.8 on, such as 3.12")
    path = Path(os.environ.get("DIAGDIST_MATRIX") or "matrix.yaml")
    python = "{}.{}".format(*sys.version_info)
    cell, matrix = plan.Cell(values.LABEL_OF_PLATFORM[values.this_platform()], python, ""), plan.Matrix()
    matrix.test_timeout = DEFAULT_TIMEOUT
    if arguments.cell:
        matrix = plan.load(path)
        [cell] = choose(matrix, [arguments.cell])
        matrix = matrix.for_cell(cell)
    elif path.exists():
        matrix = plan.load(path)
        model = next((each for each in matrix.cells if each.runs_here and not each.gpus), matrix.cells[0])
        cell = replace(cell, os=model.os if model.runs_here else cell.os, choices=model.choices)
    matrix.install = arguments.install or matrix.install
    matrix.test_timeout = arguments.timeout or matrix.test_timeout
    return replace(cell, python=arguments.python or cell.python, torch="", may_fail=False), replace(
        matrix, apply_fixes=False
    )
