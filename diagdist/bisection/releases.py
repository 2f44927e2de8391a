"""The torch releases and nightlies that a source has, and which of them this Python can install."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from diagdist.errors import UsageError
from diagdist.matrix import commands, sources, values, wheels
from diagdist.matrix.environment import CellEnvironment
from diagdist.matrix.installer import QUESTION_SECONDS, NotInstalled
from diagdist.matrix.log import Log
from diagdist.matrix.plan import Cell
from diagdist.report.sanitize import one_line

VERSION = r"\d{1,2}\.\d{1,2}\.\d{1,2}(?:\.dev\d{8})?"
_WHEEL = re.compile(rf"\btorch-({VERSION})(?:\+[\w.]+)?(?:-\d+)?-([\w.]+)-(\w+)-([\w.]+)\.whl")


@dataclass(frozen=True)
class Release:
    source: str
    has_wheel: bool  # for this Python and platform


async def offered(cell: Cell, variables: Mapping[str, str], log: Log) -> dict[str, Release]:
    """By version, the oldest first."""
    source, table = sources.chosen(cell, variables), wheels.load(Path())
    if source == "conda":  # what it lacks fails to install, and is skipped then
        found = {version: Release(source, has_wheel=True) for version in table}
    elif source == "pypi":
        available = await _ask_pip(cell, variables, log)
        found = {version: Release(source, version in available) for version in (*table, *available)}
    else:
        if reason := sources.why_unreachable(source):
            raise UsageError(reason)
        found = _listed(source, cell.python)
        if source == sources.CPU_INDEX and not sources.why_unreachable(sources.NIGHTLY_INDEX):
            found |= _listed(sources.NIGHTLY_INDEX, cell.python)
    supported = (version for version in found if values.release_of(version) >= (1, 9))
    return {version: found[version] for version in sorted(supported, key=Version)}


def _listed(index: str, python: str) -> dict[str, Release]:
    page = sources.page_of(index, "torch")
    if page is None:
        raise UsageError(f"the torch index has no page for torch. {sources.ADVICE}")
    found: dict[str, Release] = {}
    for version, interpreter, abi, platform in _WHEEL.findall(wheels.read_page(page)):
        tag = "cp" + python.replace(".", "")
        is_for_python = interpreter in ("py3", "py2.py3") or abi in (tag, f"{tag}m")
        fits = is_for_python and (
            platform == "any" or wheels.platform_of_tag(platform) == values.this_platform()
        )
        found[version] = Release(index, fits or (version in found and found[version].has_wheel))
    return found


async def _ask_pip(cell: Cell, variables: Mapping[str, str], log: Log) -> set[str]:
    """pip knows the user's mirror and credentials."""
    with tempfile.TemporaryDirectory(prefix="diagdist-") as folder:
        environment = CellEnvironment(replace(cell, source="pypi"), Path(folder, "env"), variables, log)
        try:
            await environment.create_venv()
        except NotInstalled as problem:
            raise UsageError(str(problem)) from None
        question = [
            os.fspath(environment.python),
            "-m",
            "pip",
            "index",
            "versions",
            "--pre",
            "--retries=1",
            "torch",
        ]
        answer = await commands.run(question, variables, QUESTION_SECONDS)
    if not (listing := re.search(r"Available versions: (.*)", answer.output)):
        last = one_line(answer.output.strip().rpartition("\n")[2], 200)
        raise UsageError(f"pip finds no torch for Python {cell.python} ({last}). {sources.ADVICE}")
    return set(re.findall(rf"({VERSION})(?:\+[\w.]+)?(?:,|\s*$)", listing[1]))


def resolve(text: str, option: str, releases: Mapping[str, Release], python: str) -> str:
    """The version that the user means: a release, the newest of a series, a nightly or its date, or the newest."""
    wanted = text.strip().lower().removeprefix("v").partition("+")[0]
    if wanted in values.MOVING:
        matching = [version for version in releases if ("dev" in version) == (wanted == "nightly")]
    elif re.fullmatch(r"\d{4}-?\d\d-?\d\d", wanted):
        matching = [version for version in releases if version.endswith(f".dev{wanted.replace('-', '')}")]
    else:
        matching = [v for v in releases if v == wanted or (v.startswith(f"{wanted}.") and "dev" not in v)]
    if not matching:
        has = f"it has {next(iter(releases))} to {list(releases)[-1]}" if releases else "it has none"
        raise UsageError(f"{option} {text}: the source has no such torch; {has}")
    usable = [version for version in matching if releases[version].has_wheel]
    if not usable:
        raise UsageError(
            f"{option} {text}: that torch has no wheel for Python {python} here; try another --python"
        )
    return usable[-1]
