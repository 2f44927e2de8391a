"""Start, check, run or refresh the OS x Python x torch matrix."""

import argparse
import json
import os
import textwrap
from pathlib import Path

from diagdist import files
from diagdist.cli.bisect import ENVIRONMENTS
from diagdist.errors import UsageError

WORKFLOW = Path(".github/workflows/diagdist.yml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    actions.add_parser("init", help=f"write matrix.yaml, noxfile.py and {WORKFLOW.as_posix()}").set_defaults(
        action=_init
    )
    plan = actions.add_parser(
        "plan", help="list the cells, and say why others were dropped", allow_abbrev=False
    )
    plan.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="default: DIAGDIST_MATRIX, or matrix.yaml"
    )
    plan.add_argument("--format", choices=("text", "json"), type=str.lower, default="text")
    plan.set_defaults(action=_plan)
    cells = actions.add_parser("run", help="run this system's cells, as `nox -s distributed` does")
    cells.add_argument("ids", nargs="*", metavar="ID", help="only these cells")
    cells.set_defaults(action=_run)
    refresh = actions.add_parser("refresh", help="download which torch wheels exist", allow_abbrev=False)
    refresh.add_argument("--index", metavar="URL", default="https://pypi.org/simple", help="default: PyPI")
    refresh.add_argument(
        "--out",
        metavar="FILE",
        type=Path,
        default=Path("torch-wheels.json"),
        help="default: torch-wheels.json",
    )
    refresh.set_defaults(action=_refresh)


def run(arguments: argparse.Namespace) -> int:
    return arguments.action(arguments) or 0


def _run(arguments: argparse.Namespace) -> int:
    from diagdist.matrix import plan
    from diagdist.matrix.run import run_here

    matrix = plan.load(Path(os.environ.get("DIAGDIST_MATRIX") or "matrix.yaml"))
    return int(bool(run_here(matrix, arguments.ids, ENVIRONMENTS.absolute()).exit_code()))


def _init(arguments: argparse.Namespace) -> None:
    from diagdist.cli import output
    from diagdist.matrix import project
    from diagdist.matrix.run import DEFAULT_OUT, keep_out_of_git
    from diagdist.report.sanitize import for_log

    if os.path.lexists("matrix.yaml"):
        raise UsageError("matrix.yaml already exists, and is left as it is")
    templates = Path(__file__).parents[1] / "matrix/templates"
    text, choices = project.first_matrix((templates / "matrix.yaml").read_text(encoding="utf-8"))
    files.write(Path("matrix.yaml"), text.encode())
    output.write(for_log("\n  ".join(["Wrote matrix.yaml", *choices])) + "\n")
    keep_out_of_git(Path(DEFAULT_OUT))
    if os.path.lexists(WORKFLOW):
        output.write(f"Kept your {WORKFLOW}\n")
    else:
        files.write(WORKFLOW, (templates / "workflow.yml").read_bytes())
        output.write(f"Wrote {WORKFLOW}\n")
    noxfile, lines = Path("noxfile.py"), (templates / "noxfile.txt").read_text(encoding="utf-8")
    if os.path.lexists(noxfile):
        output.write(f"Kept your {noxfile}. It needs these lines:\n\n{textwrap.indent(lines, '    ')}")
    else:
        files.write(noxfile, lines.encode())
        output.write(f"Wrote {noxfile}\n")
    output.write("\nLook over matrix.yaml, then run `diagdist matrix run`, or `nox -s distributed`.\n")


def _plan(arguments: argparse.Namespace) -> None:
    from diagdist.cli import output
    from diagdist.matrix import plan
    from diagdist.report.sanitize import one_line
    from diagdist.report.wording import counted

    matrix = plan.load(arguments.file or Path(os.environ.get("DIAGDIST_MATRIX") or "matrix.yaml"))
    for warning in matrix.warnings:
        output.note(f"diagdist: warning: {warning}")
    dropped = [f"dropped {name}: {one_line(why)}" for name, why in matrix.dropped.items()]
    if arguments.format == "json":
        for line in dropped:
            output.note(line)
        output.write(json.dumps({"include": [cell.as_json() for cell in matrix.cells]}) + "\n")
    else:
        total = f"{counted(len(matrix.cells), 'cell')}, {len(dropped)} dropped"
        sections = ([cell.id for cell in matrix.cells], dropped, [total])
        output.write("\n\n".join("\n".join(lines) for lines in sections if lines) + "\n")


def _refresh(arguments: argparse.Namespace) -> None:
    from diagdist.cli import output
    from diagdist.matrix import wheels

    files.refuse_foreign(arguments.out, wheels.MARK)
    table = wheels.fetch(arguments.index)
    files.write(arguments.out, wheels.render(table).encode())
    output.note(f"Wrote {arguments.out}: torch {next(iter(table))} to {list(table)[-1]}")
