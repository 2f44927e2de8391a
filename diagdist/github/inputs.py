"""The inputs of the workflow and the action. They arrive as variables, never as script text."""

import json
import os
import re
from pathlib import Path

from diagdist.errors import UsageError
from diagdist.matrix import plan, values, wheels, yaml_fields
from diagdist.matrix.rules import AXES
from diagdist.matrix.yaml_fields import Node
from diagdist.report.redaction import SECRET_PREFIX

_DEFAULT_AXES = {"os": "ubuntu-24.04", "python": "3.12", "torch": "latest"}
_DEFAULT_ORIGIN = "the default matrix"
_DEFAULT_MATRIX = """\
os: [{systems}]
python: "3.12"
torch: latest
expect: {{os: windows-*, torch: ">=2.4", cause: libuv-not-built}}
"""
_DEFAULT_SYSTEMS = "ubuntu-24.04, windows-latest, macos-latest"


def given(name: str) -> str:
    return os.environ.get(f"DIAGDIST_INPUT_{name.upper()}", "").strip()


def words(name: str) -> list[str]:
    """The values of an input that holds a list, separated by commas or written as JSON."""
    return _split(given(name))


def is_gathered() -> bool:
    """Whether the action runs inside the reusable workflow, whose other jobs do the warning and annotating."""
    return os.environ.get("DIAGDIST_GATHERED") == "true"


def enter_working_directory() -> None:
    folder = given("working_directory") or "."
    try:
        os.chdir(folder)
    except OSError as error:
        raise UsageError(f"the input working-directory is {folder!r}: {error.strerror}") from None


def take_secrets() -> None:
    """Set each NAME=value of `test-env` for the cell, and have both GitHub and the redaction hide the value."""
    lines = os.environ.pop("DIAGDIST_INPUT_TEST_ENV", "").splitlines()
    for number, line in enumerate(filter(str.strip, lines), 1):
        name, equals, value = line.strip().partition("=")
        if not (equals and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
            raise UsageError(f"line {number} of test-env is not NAME=value")
        if value:
            print(f"::add-mask::{value.replace('%', '%25')}", flush=True)
        os.environ[name] = os.environ[f"{SECRET_PREFIX}{number}"] = value


def artifact_prefix() -> str:
    prefix = given("artifact_prefix") or "diagdist"
    if not re.fullmatch(r"[A-Za-z0-9_.]+(-[A-Za-z0-9_.]+)*", prefix):
        raise UsageError(
            "the input artifact-prefix may hold only letters, digits, dots, underscores and single hyphens"
        )
    return prefix


def checks() -> plan.Checks | None:
    return plan.read_checks(_as_node("checks", given("checks"))) if given("checks") else None


def make_plan(only_this_runner: bool = False) -> plan.Matrix:
    """The matrix file, or else the default matrix, with the inputs in the place of its values."""
    artifact_prefix()  # a bad one should stop the run before any cell starts
    path = Path(given("matrix") or "matrix.yaml")
    this_runner = values.LABEL_OF_PLATFORM[values.this_platform()] if only_this_runner else None
    if given("matrix") or path.exists():
        fields = plan.read_fields(path)
    else:
        default = _DEFAULT_MATRIX.format(systems=this_runner or _DEFAULT_SYSTEMS)
        fields = yaml_fields.parse(default, _DEFAULT_ORIGIN).fields(plan.KEYS)
    if inline := {axis: given(axis) for axis in AXES if given(axis)}:
        fields.pop("include", None)
        missing = {axis: text for axis, text in _DEFAULT_AXES.items() if axis not in fields}
        if this_runner and "os" in missing:
            missing["os"] = this_runner
        fields |= {axis: _as_node(axis, text) for axis, text in (missing | inline).items()}
    table = wheels.load(path.parent)
    doubts = _doubts_about_a_lost_zero(table)
    try:
        matrix = plan.make(fields, table, str(path))
    except UsageError as error:
        raise UsageError(". ".join([str(error), *doubts])) from None
    matrix.warnings = [*doubts, *(text for text in matrix.warnings if not text.startswith(_DEFAULT_ORIGIN))]
    matrix.checks = checks() or matrix.checks
    if given("test"):
        matrix.test = [given("test")]
    if given("install"):
        matrix.install = [line.strip() for line in given("install").splitlines() if line.strip()]
    return matrix


def _doubts_about_a_lost_zero(table: wheels.Table) -> list[str]:
    """GitHub reads an unquoted 2.10 as a number, and passes on 2.1. Nothing shows which was written."""
    version = given("torch")
    if not re.fullmatch(r"[0-9]\.[0-9]", version) or not any(r.startswith(f"{version}0.") for r in table):
        return []
    return [
        f'The input torch is {version}. If you wrote {version}0, YAML has dropped the zero: write "{version}0" '
        f"in quotes. If you mean {version}, write {version}.x"
    ]


def _split(text: str) -> list[str]:
    """A range of versions keeps its commas and spaces."""
    bound = r"[<>=!~]+ *[\w.*]+"
    return re.findall(rf"""{bound}(?: *, *{bound})*|[^\s,\[\]"']+""", text)


def _as_node(name: str, text: str) -> Node:
    return yaml_fields.parse(json.dumps(_split(text)), f"the input {name}")
