"""The catalogue of causes, and matching it against text."""

import functools
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from diagdist.report.model import Cause, Fix


@dataclass(frozen=True)
class Candidate:
    """A fix that may help. With nothing to apply and no `instead`, it is advice."""

    fix: Fix
    checks: tuple[str, ...] = ("*",)  # the checks that it is meant for
    instead: str | None = None  # the check that does the job the recommended way

    def suits(self, check_id: str) -> bool:
        return any(fnmatchcase(check_id, pattern) for pattern in self.checks)


@dataclass(frozen=True)
class Entry:
    cause: Cause
    signatures: tuple[re.Pattern[str], ...]
    candidates: tuple[Candidate, ...]
    variables: tuple[str, ...]  # settings that are part of this cause, rather than another cause


@functools.cache
def catalogue() -> dict[str, Entry]:
    import yaml  # a healthy run never needs it

    text = Path(__file__).with_name("catalogue.yaml").read_text(encoding="utf-8")
    return {item["id"]: _entry(item) for item in yaml.safe_load(text)}


def match(*texts: str) -> str | None:
    """The first cause, in the catalogue's order, in the first text that shows one."""
    for text in filter(None, texts):
        for entry in catalogue().values():
            if any(signature.search(text) for signature in entry.signatures):
                return entry.cause.id
    return None


def _entry(item: dict[str, Any]) -> Entry:
    return Entry(
        Cause(item["id"], item["title"], item["explanation"], item.get("link")),
        tuple(re.compile(signature) for signature in item.get("signatures", ())),
        tuple(_candidate(fix) for fix in item["fixes"]),
        tuple(item.get("variables", ())),
    )


def _candidate(item: dict[str, Any]) -> Candidate:
    fix = Fix(item["text"], None, item.get("variables", {}), tuple(item.get("flags", ())), item.get("hook"))
    return Candidate(fix, tuple(item.get("checks", ["*"])), item.get("instead"))
