"""Talking to the Actions runner: annotations, outputs, the job summary and the names of artifacts."""

import os
import re
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from diagdist.report.sanitize import one_line

_ATTEMPT = re.compile(r"--attempt-([0-9]{1,6})$")


def annotate(level: str, title: str, message: str, file: str | None = None, line: int | None = None) -> None:
    properties = {"title": title, "file": file, "line": line if file else None}
    listed = ",".join(
        f"{name}={_escaped(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in properties.items()
        if value
    )
    text = f"::{level} {listed}::{_escaped(message)}\n"
    # The runner reads UTF-8, whatever the code page.
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


def _escaped(text: str) -> str:
    return one_line(text, 1000).replace("%", "%25").replace("##[", "## [")


def set_output(name: str, value: str) -> None:
    end = secrets.token_hex(16)
    _append("GITHUB_OUTPUT", f"{name}<<{end}\n{value}\n{end}\n")


def add_to_summary(text: str) -> None:
    _append("GITHUB_STEP_SUMMARY", text)


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8", newline="\n") as file:
        file.write(text)


def name(prefix: str, subject: str, attempt: str) -> str:
    plain_name = f"{prefix}--{subject}"
    return plain_name if attempt in ("", "1") else f"{plain_name}--attempt-{attempt}"


def latest_attempts(bundles: Sequence[Path], downloads: Path) -> list[Path]:
    """Of the bundles in downloaded artifacts, those from each artifact's highest attempt."""
    attempts: dict[str, dict[int, list[Path]]] = {}
    for path in bundles:
        # A download of just one artifact has no folder with its name.
        artifact = next(iter(path.relative_to(downloads).parts), "")
        numbered = _ATTEMPT.search(artifact)
        attempt = int(numbered[1]) if numbered else 1
        attempts.setdefault(_ATTEMPT.sub("", artifact), {}).setdefault(attempt, []).append(path)
    return [path for by_attempt in attempts.values() for path in by_attempt[max(by_attempt)]]
