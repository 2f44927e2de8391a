"""From matrix.yaml to the cells that will run."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from diagdist import doctor, files
from diagdist.causes import matching
from diagdist.errors import UsageError
from diagdist.matrix import axes, commands, rules, values, wheels, yaml_fields
from diagdist.matrix.commands import SHELLS
from diagdist.matrix.rules import AXES, Rule
from diagdist.matrix.values import MOVING, release_of
from diagdist.matrix.yaml_fields import Node, suggest
from diagdist.model import report

_LEVELS = ("full", "default", "none")
_SHELL_MISTAKES = {"powershell": "pwsh"}  # Windows PowerShell goes on after a program has failed
MAX_BYTES, MAX_CELLS, MAX_COMBINATIONS = 2**20, 256, 4096
# A cell under `include` may set these for itself.
_SETTINGS = (
    "expect",
    "install",
    "test",
    "test-timeout",
    "apply-fixes",
    "checks",
    "setup",
    "shell",
    "needs-ranks",
)
_ALSO_IN_A_CELL = (*_SETTINGS, "env", "packages", "allow-failure")
KEYS = (*AXES, "exclude", "include", *_ALSO_IN_A_CELL, "causes")
_TOO_MANY = f"the matrix has more than {MAX_CELLS} cells, which is GitHub's limit; shorten an axis"
_NEWER_THAN_ANY = "99.0"


@dataclass(frozen=True)
class Checks:
    """What the doctor runs in a cell."""

    level: Literal["full", "default", "none", "listed"] = "full"
    patterns: tuple[str, ...] = ()


def read_checks(node: Node) -> Checks:
    items = node.items()
    if not items:
        node.refuse("a value is missing; write full, default, none or a list of checks")
    words = [item.text().lower() for item in items]
    if len(words) == 1 and words[0] in _LEVELS:
        return Checks(words[0])  # type: ignore[arg-type]
    for item, word in zip(items, words, strict=True):
        if word in _LEVELS:
            item.refuse(f"{word} cannot be part of a list; write `checks: {word}`, or list only checks")
        try:
            doctor.matching(word, "checks:")
        except UsageError as error:
            advice = suggest(word, _LEVELS)
            item.refuse(f"checks: {word!r} matches no check; {advice}" if advice else str(error))
    return Checks("listed", tuple(words))


def read_shell(node: Node) -> str:
    name = node.text().lower()
    if name not in SHELLS:
        advice = suggest(_SHELL_MISTAKES.get(name, name), SHELLS) or f"use one of {', '.join(SHELLS)}"
        node.refuse(f"{node.text()!r} is not a shell that diagdist can use; {advice}")
    return name


@dataclass(frozen=True)
class Cell:
    os: str
    python: str
    torch: str  # a release; or latest, nightly, or a series that is newer than the wheel table
    runs_on: tuple[str, ...] = ()
    source: str | None = None
    gpus: int = 0
    choices: tuple[axes.Choice, ...] = ()
    may_fail: bool = False

    @property
    def id(self) -> str:
        """Valid as a nox session, a job name, an artifact name and a folder."""
        torch = f"torch-{self.torch}" if self.torch in MOVING else f"torch{self.torch}"
        gpus = [f"{self.gpus}gpu"] if self.gpus else []
        labels = [re.sub(r"[^a-z0-9]+", "-", label.lower()) for label in self.runs_on]
        own = [choice.in_id for choice in self.choices if choice.is_axis]
        return "-".join([self.os, f"py{self.python}", torch, *own, *gpus, *labels])

    @property
    def env(self) -> dict[str, str]:
        return {choice.name: choice.value for choice in self.choices if choice.key == "env"}

    @property
    def packages(self) -> dict[str, str]:
        """Each one's requirement."""
        return {choice.name: choice.requirement for choice in self.choices if choice.key == "packages"}

    @property
    def label(self) -> report.Cell:
        """Its place in a grid."""
        signs = {"env": "=", "packages": " "}
        on_axes = {
            each.name: each.name + signs[each.key] + each.value for each in self.choices if each.is_axis
        }
        return report.Cell(self.id, self.os, self.python, self.torch, axes=on_axes, may_fail=self.may_fail)

    @property
    def runs_here(self) -> bool:
        return values.platform_of(self.os) == values.this_platform()

    def as_json(self) -> dict[str, object]:
        more = {"runs-on": list(self.runs_on), "gpus": self.gpus, "allow-failure": self.may_fail}
        return {"id": self.id, "os": self.os, "python": self.python, "torch": self.torch} | {
            k: v for k, v in more.items() if v
        }


@dataclass
class Matrix:
    cells: list[Cell] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # id: why
    warnings: list[str] = field(default_factory=list)
    expect: list[Rule] = field(default_factory=list)
    needs_ranks: list[Rule] = field(default_factory=list)
    install: list[str] = field(default_factory=list)
    test: list[str] = field(default_factory=list)
    test_timeout: int = 3600
    apply_fixes: bool = False
    checks: Checks = field(default_factory=Checks)
    setup: list[str] = field(default_factory=list)
    shell: str = commands.SYSTEM_SHELL
    own_settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # of included cells, by id

    def for_cell(self, cell: Cell) -> "Matrix":
        """With that cell's own settings. Its expectations come on top of the others."""
        own = self.own_settings.get(cell.id, {})
        return replace(replace(self, **own), expect=[*self.expect, *own.get("expect", ())])


def read_fields(path: Path) -> dict[str, Node]:
    if not path.exists():
        raise UsageError(f"{path}: no such file; `diagdist matrix init` writes one")
    return yaml_fields.parse(files.read_text(path, MAX_BYTES), str(path)).fields(KEYS)


def load(path: Path) -> Matrix:
    return make(read_fields(path), wheels.load(path.parent), str(path))


def make(fields: Mapping[str, Node], table: wheels.Table, origin: str) -> Matrix:
    if "causes" in fields:
        matching.add_causes([Path(origin).parent / node.text() for node in _listed(fields, "causes")])
    plan = Matrix(**_settings(fields))
    builder = _CellList(plan, fields, table)
    for count, (wanted, node, own) in enumerate(_wanted(fields, _listed(fields, "include"), table)):
        builder.add(wanted, node, own)
        if count >= 2 * MAX_COMBINATIONS or len(builder.cells) > MAX_CELLS:
            node.refuse(_TOO_MANY)
    plan.cells = list(builder.cells.values())
    if not plan.cells:
        reasons = "; ".join(f"{name}: {why}" for name, why in itertools.islice(plan.dropped.items(), 3))
        place = next((node.place for node in fields.values()), f"{origin}, line 1")
        raise UsageError(
            f"{place}: no cell is left to run ({reasons or 'give os, python and torch, or include'})"
        )
    plan.warnings = [f"{rule.place}: this rule matches no cell" for rule in builder.unused_rules]
    if plan.apply_fixes and plan.checks.level == "none":
        plan.warnings.append(f"{fields['checks'].place}: with no checks, apply-fixes has no fix to apply")
    return plan


class _CellList:
    """Takes the cells that are asked for, and keeps those that no rule excludes and that have a wheel."""

    def __init__(self, plan: Matrix, fields: Mapping[str, Node], table: wheels.Table) -> None:
        self._plan, self._table = plan, table
        self._exclusions = [rules.read(node, is_expectation=False) for node in _listed(fields, "exclude")]
        self._allowances = [
            rules.read(node, is_expectation=False) for node in _listed(fields, "allow-failure")
        ]
        self._rules = self.unused_rules = [*self._exclusions, *self._allowances, *plan.expect]
        self._included_at: dict[str, Node] = {}
        self.cells: dict[str, Cell] = {}

    def add(self, wanted: Cell, node: Node, own: dict[str, Any] | None) -> None:
        """`own` are the settings of a cell under `include`, which no rule excludes."""
        cell, obstacle = _resolve(wanted, self._table)
        names = cell.os, cell.python, wanted.torch, _likely_version(cell, self._table)
        picking = [rule for rule in self._rules if rule.picks(*names, choices=cell.choices)]
        self.unused_rules = [rule for rule in self.unused_rules if rule not in picking]
        if own is None and picking and picking[0] in self._exclusions:
            obstacle = f"excluded: {picking[0].reason}" if picking[0].reason else "excluded"
        if obstacle:
            self._plan.dropped[cell.id] = obstacle
            return
        if self.cells.get(cell.id, cell).source not in (None, cell.source):
            node.refuse(f"the cell {cell.id} is included twice, with different sources")
        if own is not None:
            self._include(cell, node, own)
        if any(rule in self._allowances for rule in picking):
            cell = replace(cell, may_fail=True)
        self.cells[cell.id] = cell
        self._plan.dropped.pop(cell.id, None)

    def _include(self, cell: Cell, node: Node, own: dict[str, Any]) -> None:
        is_again = self._included_at.setdefault(cell.id, node) is not node
        if is_again and (own, cell.choices) != (
            self._plan.own_settings[cell.id],
            self.cells[cell.id].choices,
        ):
            node.refuse(f"the cell {cell.id} is included twice, with different settings; make them a list")
        self._plan.own_settings[cell.id] = own


def _listed(fields: Mapping[str, Node], key: str) -> list[Node]:
    return fields[key].items() if key in fields else []


def _settings(fields: Mapping[str, Node]) -> dict[str, Any]:
    """Those that are given, by the names of Matrix's fields."""
    found: dict[str, Any] = {}
    for key in ("install", "test", "setup"):
        if key in fields:
            found[key] = [node.text() for node in fields[key].items()]
    if "expect" in fields:
        found["expect"] = [rules.read(node, is_expectation=True) for node in fields["expect"].items()]
    if "needs-ranks" in fields:
        found["needs_ranks"] = list(map(rules.for_tests, fields["needs-ranks"].items()))
    if "apply-fixes" in fields:
        found["apply_fixes"] = any(node.yes() for node in fields["apply-fixes"].items())
    if "checks" in fields:
        found["checks"] = read_checks(fields["checks"])
    if "shell" in fields:
        found["shell"] = read_shell(fields["shell"])
    for node in _listed(fields, "test-timeout"):
        found["test_timeout"] = node.number(1, 86400)
    return found


def _wanted(
    fields: Mapping[str, Node], included: list[Node], table: wheels.Table
) -> Iterator[tuple[Cell, Node, dict[str, Any] | None]]:
    """Each cell, where it is asked for, and its own settings if that is under `include`."""
    options = axes.read(fields)
    if given := [fields[axis] for axis in AXES if axis in fields]:
        yield from ((cell, given[0], None) for cell in _product(fields, options, given[0], table))
    for node in included:
        extras = node.fields((*AXES, "runs-on", "source", "gpus", *_ALSO_IN_A_CELL))
        labels = tuple(map(_own_label, _listed(extras, "runs-on")))
        gpus = extras["gpus"].number(0, 128) if "gpus" in extras else 0
        may_fail = "allow-failure" in extras and extras["allow-failure"].yes()
        source, own = None, _settings(extras)
        if "source" in extras and not (source := values.source(extras["source"].text())):
            extras["source"].refuse("the source is none of cpu, pypi, conda or the URL of an index")
        for cell in _product(extras, options.overridden_by(axes.read(extras)), node, table):
            yield replace(cell, runs_on=labels, source=source, gpus=gpus, may_fail=may_fail), node, own


def _own_label(node: Node) -> str:
    if not re.fullmatch(r"[\w.:=/ -]{1,60}", node.text(), re.ASCII):
        node.refuse(f"{node.text()!r} is not a runner label")
    return node.text()


def _product(
    fields: Mapping[str, Node], options: axes.Options, where: Node, table: wheels.Table
) -> Iterator[Cell]:
    for axis in AXES:
        if axis not in fields or not fields[axis].items():
            fields.get(axis, where).refuse(f"no {axis} is given; os, python and torch go together")
    systems = dict.fromkeys(map(values.runner, fields["os"].items()))
    pythons = dict.fromkeys(map(values.python, fields["python"].items()))
    torches = dict.fromkeys(
        version
        for node in fields["torch"].items()
        for version in (
            axes.torch_range(node, table) if values.is_range(node) else [_known_torch(node, table)]
        )
    )
    count = math.prod(map(len, (systems, pythons, torches, *options.values.values())))
    if count > MAX_COMBINATIONS:
        where.refuse(f"the axes make {count} combinations, and the limit is {MAX_CELLS} cells; shorten one")
    for system, python, torch, choices in itertools.product(
        systems, pythons, torches, options.combinations()
    ):
        yield Cell(system, python, torch, choices=choices)


def _known_torch(node: Node, table: wheels.Table) -> str:
    version = values.torch(node)
    # The two newest series may still get a patch release that the table lacks.
    closed = sorted({release_of(release)[:2] for release in table})[-2]
    if version not in MOVING and release_of(version) < closed and not _releases(version, table):
        nearest = [release for release in table if release_of(release) < release_of(version)][-1]
        node.refuse(f"there is no torch {version}; did you mean {nearest}?")
    return version


def _releases(version: str, table: wheels.Table) -> list[str]:
    if version in MOVING:
        return list(table)[-1 if version == "nightly" else 0 :]
    return [release for release in table if f"{release}.".startswith(f"{version}.")]


def _with_wheel(cell: Cell, table: wheels.Table) -> list[str]:
    platform = values.platform_of(cell.os)
    return [r for r in _releases(cell.torch, table) if cell.python in table[r].get(platform, ())]


def _resolve(cell: Cell, table: wheels.Table) -> tuple[Cell, str]:
    """The cell with a series made into its newest release, and why it cannot run, if it cannot."""
    releases, available = _releases(cell.torch, table), _with_wheel(cell, table)
    if not releases:
        return cell, ""  # newer than the table
    platform = values.platform_of(cell.os)
    pythons = table[releases[-1]].get(platform, [])
    if cell.torch not in MOVING:
        cell = replace(cell, torch=(available or releases)[-1])
    elif pythons and release_of(cell.python) > max(map(release_of, pythons)):
        return cell, ""
    if available or cell.source not in (None, "cpu", "pypi"):  # the table says nothing of other sources
        return cell, ""
    if platform == "windows-arm64" and cell.source != "pypi" and _has_windows_arm_wheel(cell):
        return cell, ""
    has = f"it has Python {', '.join(pythons)}" if pythons else "it has none for that platform"
    return cell, f"torch {cell.torch} has no wheel for Python {cell.python} on {platform} ({has})"


def _has_windows_arm_wheel(cell: Cell) -> bool:
    """Only PyTorch's own index has these, and the table is PyPI's."""
    return release_of(cell.python) >= (3, 11) and (cell.torch in MOVING or release_of(cell.torch) >= (2, 7))


def _likely_version(cell: Cell, table: wheels.Table) -> str:
    if cell.torch not in MOVING:
        return cell.torch
    available = _with_wheel(cell, table)
    return available[-1] if available and cell.torch == "latest" else _NEWER_THAN_ANY
