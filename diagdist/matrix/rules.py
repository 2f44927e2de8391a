"""The entries under `exclude`, `expect` and `allow-failure`: patterns that pick cells."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet

from diagdist import causes
from diagdist.matrix import axes, values
from diagdist.matrix.yaml_fields import Node, suggest
from diagdist.model.report import PROJECT_TESTS, Result
from diagdist.probes import CHECKS

AXES = ("os", "python", "torch")
_CHECK_IDS = (*CHECKS, PROJECT_TESTS)
_MAX_STARS = 4  # each one multiplies the time that a match can take


@dataclass(frozen=True)
class Rule:
    place: str
    patterns: Mapping[str, tuple[str, ...]]  # by axis; an axis that is left out matches all
    reason: str = ""
    cause: str | None = None
    check: str | None = None
    test: str | None = None  # a glob for pytest's node ids
    error: str | None = None  # text that the failure's summary must have
    choices: Mapping[tuple[str, str], tuple[str, ...]] = field(default_factory=dict)  # under env and packages

    def picks(self, os: str, python: str, *torch: str, choices: Sequence[axes.Choice] = ()) -> bool:
        """`torch` is the cell's version as written, such as latest, and as resolved."""
        own = {(choice.key, choice.name): choice.value for choice in choices}
        if not all(_is_chosen(name[0], own.get(name), wanted) for name, wanted in self.choices.items()):
            return False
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
        if self.test and not (result.test and self.names_test(result.test)):
            return False
        if self.error and self.error not in " ".join(result.summary.split()):
            return False
        if result.id == PROJECT_TESTS and self.cause:
            return False  # one known error in a command's output says nothing about the rest of it
        check_id = PROJECT_TESTS if result.test else result.id
        return self.cause in (None, result.cause) and fnmatchcase(check_id, self.check or "*")

    @property
    def is_broad(self) -> bool:
        """Whether it accepts any failure of the project's tests."""
        return not (self.test or self.cause or self.error) and fnmatchcase(PROJECT_TESTS, self.check or "")

    @property
    def test_pattern(self) -> str:
        """`test` as a regular expression. Brackets hold a test's parameters, so only * and ? are special.

        As on pytest's command line, a folder, file, class or function stands for every test in it.
        """
        pieces = (re.escape(piece).replace(r"\?", ".") for piece in (self.test or "").split("*"))
        return "(?s)" + ".*".join(pieces) + r"($|/|::|\[)"

    def names_test(self, name: str) -> bool:
        return bool(self.test and re.match(self.test_pattern, name))


def read(node: Node, is_expectation: bool) -> Rule:
    node.pairs("a rule is wanted here, which picks cells by `key: value` pairs, such as {torch: nightly}")
    fields = node.fields(
        (*AXES, "env", "packages", "reason", *(("cause", "check", "test", "error") if is_expectation else ()))
    )
    patterns = {
        axis: tuple(_pattern(axis, item) for item in fields[axis].items() or [fields[axis]])
        for axis in AXES
        if axis in fields
    }
    cause, check = (fields[key].text().lower() if key in fields else None for key in ("cause", "check"))
    test = _test_glob(fields["test"]) if "test" in fields else None
    if is_expectation and not (cause or check or test):
        node.refuse("an expected failure needs a cause, a check or a test")
    if test and check and not fnmatchcase(PROJECT_TESTS, check):
        fields["check"].refuse(f"a test is no part of {check}; give the check a rule of its own")
    choices = axes.read(fields).values
    if not is_expectation and not (patterns or choices):
        node.refuse("this rule needs an os, a python or a torch, or a value under env or packages")
    if cause and cause not in causes.catalogue():
        fields["cause"].refuse(
            f"unknown cause {cause!r}; {suggest(cause, causes.catalogue()) or 'docs/causes.md lists them'}"
        )
    if check and not any(fnmatchcase(name, check) for name in _CHECK_IDS):
        fields["check"].refuse(
            f"no check matches {check!r}; {suggest(check, _CHECK_IDS) or 'docs/checks.md lists them'}"
        )
    reason = fields["reason"].text() if "reason" in fields else ""
    error = " ".join(fields["error"].text().split()) if "error" in fields else None
    return Rule(node.place, patterns, reason, cause, check, test, error, choices)


def for_tests(node: Node) -> Rule:
    """A rule that only names tests."""
    return Rule(node.place, {}, test=_test_glob(node))


def _test_glob(node: Node) -> str:
    if len(node.items()) > 1:
        node.refuse("`test` takes one pattern; give each test a rule of its own, or use *")
    text = (node.items() or [node])[0].text()
    path, colons, rest = text.partition("::")
    if re.search(r"\.py:\w", path):
        node.refuse(f"{text!r} is not a test's id; did you mean {text.replace('.py:', '.py::', 1)}?")
    if not colons and re.fullmatch(r"[Tt]est(_|[A-Z])[\w*]*(\[.*\])?", path):
        node.refuse(f'{text!r} lacks its file, with which a test\'s id begins; did you mean "*::{text}"?')
    if text.count("*") > _MAX_STARS or len(text) > 1000:
        node.refuse(f"a test's pattern may have at most {_MAX_STARS} stars and 1000 characters")
    return path.replace("\\", "/").removeprefix("./").rstrip("/") + colons + rest


def _pattern(axis: str, node: Node) -> str:
    text = node.text().lower()
    if len(text) > 100:
        node.refuse("a pattern is longer than 100 characters")
    if axis != "os" and values.is_range(node):
        return str(values.specifier(node))
    if axis == "os" or re.search("[*?]", text):
        return text
    return values.python(node) if axis == "python" else values.torch(node)


def _matches(pattern: str, name: str) -> bool:
    if pattern[0] in "<>=!~":
        return name[0].isdigit() and SpecifierSet(pattern).contains(name.removesuffix("t"))
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


def _is_chosen(key: str, value: str | None, wanted: Sequence[str]) -> bool:
    """A package's version may also be picked by a range, or by its series."""
    if key == "packages" and value and re.fullmatch(r"\d+(\.\d+)*", value):
        return any(_matches(pattern, value) for pattern in wanted)
    return value in wanted
