"""Argument types and options that several commands share."""

import argparse
from collections.abc import Callable

FORMATS = ("text", "json")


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


def add_python(add: Callable[..., object]) -> None:
    add("--python", metavar="PATH", help="the interpreter or environment to diagnose (default: this one)")
