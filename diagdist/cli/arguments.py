"""Argument types and options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

FORMATS = ("text", "json", "markdown", "html", "junit")


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.strip().isdecimal() and len(text) < 20 and low <= int(text) <= high:
            return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")

    return parse


def seconds(text: str) -> float:
    try:
        if 0 < float(text) <= 86400:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to 86400")


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, type=str.lower, default="text", help="default: text")
    add_no_redact(parser)


def add_no_redact(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-redact", action="store_true", help="keep names, addresses and secrets in the output"
    )
    parser.add_argument(
        "--with-output", action="store_true", help="also share the output that no finding cites"
    )


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="also save the report, logs, reproducers and fixes here"
    )


def add_python(add: Callable[..., object]) -> None:
    add("--python", metavar="PATH", help="the interpreter or environment to diagnose (default: this one)")


def add_causes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--causes",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a project's own causes, in YAML; may be repeated",
    )
