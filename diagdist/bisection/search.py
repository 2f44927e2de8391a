"""A binary search over releases, some of which cannot be tested. It can go on after an interruption."""

import contextlib
import hashlib
import json
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from diagdist import files

Verdict = Literal["good", "bad", "skip"]


@dataclass(frozen=True)
class Bounds:
    older: str
    newer: str
    between: tuple[str, ...]  # these could not be tested


async def narrow(
    releases: Sequence[str], of_oldest: Verdict, test: Callable[[str, int], Awaitable[Verdict]]
) -> Bounds:
    """The first and the last of `releases` are known to differ. `test` is also told how many are in question."""
    low, high, skipped = 0, len(releases) - 1, set[int]()
    while places := [place for place in range(low + 1, high) if place not in skipped]:
        middle = places[len(places) // 2]
        verdict = await test(releases[middle], len(places))
        if verdict == "skip":
            skipped.add(middle)
        elif verdict == of_oldest:
            low = middle
        else:
            high = middle
    return Bounds(releases[low], releases[high], tuple(releases[low + 1 : high]))


class Memory:
    def __init__(self, folder: Path, question: Sequence[str]) -> None:
        """Another `question`, or a change to a file that it names, starts afresh."""
        paths = (word.strip("'\"").partition("::")[0] for text in question for word in text.split())
        changed = [os.stat(path).st_mtime_ns for path in paths if os.path.isfile(path)]
        digest = hashlib.sha256(ascii([*question, *changed]).encode()).hexdigest()[:16]
        self._path = folder / f"bisect-{digest}.json"
        self.verdicts: dict[str, Verdict] = {}
        self.errors: Sequence[tuple[str, str]] = ()  # how the bad end fails
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            saved = json.loads(self._path.read_bytes())
            self.errors = [(str(name), str(text)) for name, text in saved["errors"]]
            self.verdicts = {
                name: word for name, word in saved["verdicts"].items() if word in ("good", "bad")
            }

    def note(self, version: str, verdict: Verdict) -> None:
        """A skip is tried again, since its reason may pass."""
        if verdict != "skip":
            self.verdicts[version] = verdict
            files.write(self._path, json.dumps({"verdicts": self.verdicts, "errors": self.errors}).encode())

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)
