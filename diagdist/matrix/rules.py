"""The entries under `exclude` and `expect`: patterns that pick cells."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from diagdist import causes
from diagdist.matrix import values
from diagdist.matrix.nodes import Node, suggest
from diagdist.probes import CHECKS
from diagdist.report.model import Result

AXES = ("os", "python", "torch")
_CHECK_IDS = (*CHECKS, "matrix.test")


@dataclass(frozen=True)
class Rule:
    place: str
    patterns: Mapping[str, tuple[str, ...]]  # by axis; an axis that is left out matches all
    reason: str = ""
    cause: str | None = None
    check: str | None = None

    def picks(self, os: str, python: str, *torch: str) -> bool:
        """`torch` is the cell's version as written, such as latest, and as resolved."""
        names = {
            "os": (os,),
            "python": (python,),
            "torch": [name for name in torch[:-1] if name.isalpha()] + [torch[-1]],
        }
        return all(
            any(_matches(pattern, name) for pattern in patterns for name in names[axis])
            for axis, patterns in self.patterns.items()
        )

    def covers(self, result: Result) -> bool:
        return self.cause in (None, result.cause) and fnmatchcase(result.id, self.check or "*")


def read(node: Node, is_expectation: bool) -> Rule:
    fields = node.fields((*AXES, "reason", *(("cause", "check") if is_expectation else ())))
    patterns = {
        axis: tuple(_pattern(axis, item) for item in fields[axis].items() or [fields[axis]])
        for axis in AXES
        if axis in fields
    }
    cause, check = (fields[key].text().lower() if key in fields else None for key in ("cause", "check"))
    if is_expectation and not (cause or check):
        node.refuse("an expected failure needs a cause or a check")
    if not is_expectation and not patterns:
        node.refuse("an exclusion needs an os, a python or a torch")
    if cause and cause not in causes.catalogue():
        fields["cause"].refuse(
            f"unknown cause {cause!r}; {suggest(cause, causes.catalogue()) or 'docs/causes.md lists them'}"
        )
    if check and not any(fnmatchcase(name, check) for name in _CHECK_IDS):
        fields["check"].refuse(
            f"no check matches {check!r}; {suggest(check, _CHECK_IDS) or 'docs/checks.md lists them'}"
        )
    return Rule(node.place, patterns, fields["reason"].text() if "reason" in fields else "", cause, check)


def _pattern(axis: str, node: Node) -> str:
    text = node.text().lower()
    if len(text) > 100:
        node.refuse("a pattern is longer than 100 characters")
    if axis != "os" and text[0] in "<>=!~":
        try:
            return str(
                SpecifierSet(
                    re.sub(r"(<=|>|==|!=) *(\d+)\.(\d+)(?![\d.])", _whole_series, text.replace("===", "=="))
                )
            )
        except InvalidSpecifier:
            node.refuse(f'{text!r} is not a version range such as ">=2.4,<2.8"')
    if axis == "os" or re.search("[*?]", text):
        return text
    return values.python(node) if axis == "python" else values.torch(node)


def _matches(pattern: str, name: str) -> bool:
    if pattern[0] in "<>=!~":
        return name[0].isdigit() and SpecifierSet(pattern).contains(name.removesuffix("t"))
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


def _whole_series(bound: re.Match[str]) -> str:
    """As on an axis, 2.4 stands for 2.4.1 too."""
    operator, major, minor = bound.groups()
    if operator in ("==", "!="):
        return f"{operator}{major}.{minor}.*"
    return f"{'<' if operator == '<=' else '>='}{major}.{int(minor) + 1}"
