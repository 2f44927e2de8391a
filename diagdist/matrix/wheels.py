"""Which torch releases have a wheel for which platform and Python."""

import http.client
import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

from diagdist import files
from diagdist.errors import UsageError
from diagdist.matrix.values import numbers

NAME = "torch-wheels.json"
MARK = '{"from": "diagdist matrix refresh",'
MAX_INDEX_BYTES = 32 * 2**20
_RELEASE = r"\d{1,2}\.\d{1,2}\.\d{1,2}"
_WHEEL = re.compile(rf"torch-({_RELEASE})(?:\+[\w.]+)?(?:-\d+)?-cp3(\d+)-(\w+)-([\w.]+)\.whl")

Table = dict[str, dict[str, list[str]]]  # release, platform, Pythons


def load(folder: Path) -> Table:
    """The shipped table, updated by the one in `folder` if `matrix refresh` wrote one."""
    table: Table = json.loads(Path(__file__).with_name(NAME).read_text(encoding="ascii"))["releases"]
    if (folder / NAME).is_file() and (text := files.read_text(folder / NAME, 2**20)).startswith(MARK):
        try:
            for release, platforms in json.loads(text)["releases"].items():
                if re.fullmatch(_RELEASE, release):
                    table[release] = {name: [str(v) for v in pythons] for name, pythons in platforms.items()}
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
            raise UsageError(f"{folder / NAME}: is damaged; run `diagdist matrix refresh` again") from None
    return dict(sorted(table.items(), key=lambda item: numbers(item[0])))


def fetch(index: str) -> Table:
    try:
        with urllib.request.urlopen(f"{index.rstrip('/')}/torch/", timeout=30) as reply:
            listing = urllib.parse.unquote(reply.read(MAX_INDEX_BYTES).decode(errors="replace"))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UsageError(
            f"cannot read the torch page of the index: {getattr(error, 'reason', error)}"
        ) from None
    table: Table = {}
    for release, minor, abi, tag in sorted(
        set(_WHEEL.findall(listing)), key=lambda w: (numbers(w[0]), int(w[1]), w[2:])
    ):
        system = "macos" if "macos" in tag else "windows" if tag.startswith("win") else "linux"
        machine = re.search("x86_64|amd64|aarch64|arm64", tag)
        if machine and numbers(release) >= (1, 9):
            pythons = table.setdefault(release, {}).setdefault(
                f"{system}-{machine[0].replace('amd64', 'x86_64')}", []
            )
            if (python := f"3.{minor}{'t' * abi.endswith('t')}") not in pythons:
                pythons.append(python)
    if not table:
        raise UsageError("the index lists no torch wheel")
    return table


def render(table: Table) -> str:
    lines = [f'"{release}": {json.dumps(platforms, sort_keys=True)}' for release, platforms in table.items()]
    return f'{MARK} "releases": {{\n' + ",\n".join(lines) + "\n}}\n"
