"""Parse the arguments, run the command, and turn errors into exit codes. Commands import their machinery when run."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import diagdist
from diagdist.cli import audit, bisect, doctor, explain, matrix, reduce, report, repro, run, status
from diagdist.errors import UsageError

EXIT_CODES = (
    "exit codes: 0 nothing failed, 1 something failed, 2 bad usage or input, "
    "3 a fault in diagdist, 130 interrupted"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def build_parser(words: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="diagdist",
        description="Find out why PyTorch distributed fails or hangs on this machine, and what fixes it.",
        epilog=EXIT_CODES,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"diagdist {diagdist.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (doctor, run, status, audit, explain, reduce, repro, report, matrix, bisect):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=EXIT_CODES, allow_abbrev=False
        )
        module.add_arguments(command)
        if module is doctor and words[:1] == [name]:
            doctor.add_later_flags(command, words)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a legacy code page lacks most characters
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        arguments = build_parser(words).parse_args(words)
        code: int = arguments.run(arguments)
        return code
    except UsageError as error:
        return _complain(f"error: {error}", 2)
    except KeyboardInterrupt:
        return _complain("interrupted", 130)
    except Exception:
        import traceback

        traceback.print_exc()
        return _complain("this is a fault in diagdist; please report it with the text above", 3)
    finally:
        _flush()


def _complain(message: str, code: int) -> int:
    from diagdist.report.sanitize import escape_workflow_commands, one_line

    with contextlib.suppress(OSError):  # after a hang-up there is no terminal
        print(f"diagdist: {escape_workflow_commands(one_line(message, 1000))}", file=sys.stderr)
    return code


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # the reader has gone or the disk is full; at exit, Python would change our exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
