"""The matrix that the reusable workflow's inputs describe. They arrive as variables, never as script text."""

import json
import os
import re
from pathlib import Path

from diagdist.errors import UsageError
from diagdist.matrix import nodes, plan, wheels
from diagdist.matrix.rules import AXES

_DEFAULT_AXES = {"os": "ubuntu-24.04", "python": "3.12", "torch": "latest"}
_DEFAULT_MATRIX = """\
os: [ubuntu-24.04, windows-latest, macos-latest]
python: "3.12"
torch: latest
expect: {os: windows-*, cause: libuv-not-built}
"""


def given(name: str) -> str:
    return os.environ.get(f"DIAGDIST_INPUT_{name.upper()}", "").strip()


def make_plan() -> plan.Plan:
    path = Path(given("matrix") or "matrix.yaml")
    inline = {axis: text for axis in AXES if (text := given(axis))}
    if given("matrix") or path.exists():
        fields = plan.read_fields(path)
    else:
        fields = {} if inline else nodes.parse(_DEFAULT_MATRIX, "the default matrix").fields(plan.KEYS)
    if inline:
        fields.pop("include", None)
        for axis in AXES:
            if axis in inline or axis not in fields:
                words = re.findall(r"""[^\s,\[\]"']+""", inline.get(axis, _DEFAULT_AXES[axis]))
                fields[axis] = nodes.parse(json.dumps(words), f"the input {axis}")
    matrix = plan.make(fields, wheels.load(path.parent), str(path))
    matrix.test = [given("test")] if given("test") else matrix.test
    matrix.install = [
        line.strip() for line in given("install").splitlines() if line.strip()
    ] or matrix.install
    if not re.fullmatch(r"[A-Za-z0-9_.]+(-[A-Za-z0-9_.]+)*", given("artifact_prefix") or "diagdist"):
        raise UsageError(
            "the input artifact-prefix may hold only letters, digits, dots, underscores and single hyphens"
        )
    return matrix
