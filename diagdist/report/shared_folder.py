"""Find each `diagdist run` a place in an --out folder that others may use too, without replacing what is there.

The first to save gets the folder itself, and moves what earlier jobs left into `earlier/`. Any other that runs at
the same time, as another node or as another job, gets a folder inside it.
"""

import contextlib
import os
from pathlib import Path

from diagdist.errors import UsageError
from diagdist.report import bundle

_CLAIM = ".diagdist-job-"


class SharedFolder:
    def __init__(self, folder: Path) -> None:
        """Make this as the job starts, when every node sees the same claims of earlier jobs."""
        self._folder = folder
        self._own: Path | None = None
        numbers = [path.name.removeprefix(_CLAIM) for path in self._list(f"{_CLAIM}*")]
        self._old_claims = [int(number) for number in numbers if number.isdecimal()]
        self._claim = folder / f"{_CLAIM}{max(self._old_claims, default=0) + 1}"
        self._old_bundles = self._bundles()

    def place_for(self, first_rank: int | None) -> Path:
        """`first_rank` is that of one node among several. Raises UsageError."""
        name = "job" if first_rank is None else f"node-of-rank-{first_rank}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._own is None and self._take_folder():
                self._own = self._folder
            # A job that has started since may have taken the folder over, or a person may have edited a file.
            is_lost = self._own == self._folder and not self._claim.exists()
            if self._own is None or is_lost or not bundle.is_free(self._own):
                self._own = _new_folder(self._folder, name)
        except OSError as error:
            raise UsageError(f"{self._folder}: cannot be written: {error.strerror}") from None
        return self._own

    def _take_folder(self) -> bool:
        try:
            os.close(os.open(self._claim, os.O_CREAT | os.O_EXCL, 0o644))
        except FileExistsError:
            return False
        if any(self._is_later(path) for path in self._list(f"{_CLAIM}*")):
            self._claim.unlink()
            return False
        for number in self._old_claims:
            (self._folder / f"{_CLAIM}{number}").unlink(missing_ok=True)
        present = self._bundles()
        if any(path == self._folder for path, _ in present - self._old_bundles):
            return False  # another command has written it since this job began
        self._set_aside(sorted(path for path, _ in present & self._old_bundles))
        return True

    def _is_later(self, claim: Path) -> bool:
        number = claim.name.removeprefix(_CLAIM)
        return number.isdecimal() and int(number) > max(self._old_claims, default=0) + 1

    def _set_aside(self, folders: list[Path]) -> None:
        movable = [folder for folder in folders if bundle.is_free(folder)]
        if movable:
            earlier = _new_folder(self._folder / bundle.EARLIER, "job")
            for folder in movable:
                bundle.move(folder, earlier / folder.relative_to(self._folder))

    def _bundles(self) -> set[tuple[Path, int]]:
        found = set()
        for manifest in (*self._list(bundle.MANIFEST), *self._list(f"node-of-rank-*/{bundle.MANIFEST}")):
            with contextlib.suppress(OSError):
                found.add((manifest.parent, manifest.stat().st_mtime_ns))
        return found

    def _list(self, pattern: str) -> list[Path]:
        try:
            return list(self._folder.glob(pattern))
        except OSError:
            return []


def _new_folder(parent: Path, name: str) -> Path:
    """A folder that no other process has made."""
    parent.mkdir(exist_ok=True)
    folder, number = parent / name, 1
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
            folder = parent / f"{name}-{number}"
        else:
            return folder
