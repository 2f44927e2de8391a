"""The folder that --out writes.

A manifest of checksums says which files in the folder are ours and unchanged. No other is touched.

The first to save gets the folder itself, and moves what earlier jobs left into `earlier/`. Any other that runs at
the same time, as another node or as another job, gets a folder inside it.
"""

import contextlib
import hashlib
import io
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from diagdist import files
from diagdist.errors import UsageError
from diagdist.model.report import Report, Result
from diagdist.report import html, json_format, markdown
from diagdist.report.findings import evidence_text
from diagdist.report.loading import REPORT
from diagdist.report.sanitize import plain

MANIFEST = ".diagdist-files"
EARLIER = "earlier"  # the folder in which `run` keeps the bundles of earlier jobs
NOT_SHARED = ("fixes", "local")  # folders that are for this machine alone
_HTML = "report.html"
_ALWAYS = (REPORT, "report.md", "report.zip")
_ENTRY = re.compile(r"^([0-9a-f]{64})  (report\.\w+|(?:logs|repro|fixes|local)/\w[\w.-]*)$", re.MULTILINE)
_CLAIM = ".diagdist-job-"


def prepare(folder: Path, *more: str) -> None:
    """Find out before a long run that its results could not be saved."""
    make_folder(folder)
    _refuse_foreign(folder, (*_ALWAYS, *more), _manifest(folder))


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise UsageError(f"{folder}: cannot be used as a folder: {reason}") from None
    if not os.access(folder, os.W_OK):
        raise UsageError(f"{folder}: cannot be written")


def write(
    folder: Path,
    report: Report,
    fixes: Mapping[str, str],
    whole: Report | None = None,
    own: Mapping[str, str] | None = None,
) -> None:
    """`report` is the copy to share. The `fixes`, the output in `whole`, and the `own` files are for this machine alone."""
    shared = {REPORT: json_format.render(report), "report.md": markdown.render(report)}
    shared[_HTML] = html.render(report)
    for result in report.results:
        name = _file_name(result)
        if result.is_problem:
            shared[f"logs/{name}.log"] = (
                plain(f"{result.test or ''}\n{result.summary}\n\n{evidence_text(result)}".strip()) + "\n"
            )
        if result.reproducer:
            shared[f"repro/{name}.py"] = result.reproducer.source
    if report.cell and report.environment.packages:
        pins = [f"{name}=={version}\n" for name, version in report.environment.packages.items()]
        shared["repro/requirements.txt"] = plain("".join(pins))
    contents = {name: text.encode() for name, text in shared.items()}
    contents["report.zip"] = _zipped(contents)
    contents |= {f"fixes/{name}": os.fsencode(text) for name, text in fixes.items()}
    contents |= {name: text.encode() for name, text in (own or {}).items()}
    for result in whole.results if whole else ():
        if result.is_problem and result.log:
            contents[f"local/{_file_name(result)}.log"] = plain(result.log).encode()
    earlier = _manifest(folder)
    if os.path.lexists(folder / _HTML) and not _is_ours(folder, _HTML, earlier):
        del contents[_HTML]  # the user's own, as from `report --format html`. The zip has ours.
    _refuse_foreign(folder, contents, earlier)
    current = {(_checksum(data), name) for name, data in contents.items()}
    _write_manifest(folder, earlier | current)  # if we are stopped half way, both are still ours
    for name, data in contents.items():
        files.write(folder / name, data)
    _remove(folder, {name for _, name in earlier} - contents.keys(), earlier)
    with contextlib.suppress(OSError):
        (folder / "logs").mkdir(exist_ok=True)
    _write_manifest(folder, current)


def _file_name(result: Result) -> str:
    return re.sub(r"[^\w.-]", "-", result.id, flags=re.ASCII)


def is_free(folder: Path) -> bool:
    """Whether a bundle can be written there, with no file in the way that is not ours or has been edited."""
    try:
        manifest = _manifest(folder)
        _refuse_foreign(folder, {*_ALWAYS, *(name for _, name in manifest)}, manifest)
    except UsageError:
        return False
    return True


def move(folder: Path, target: Path) -> None:
    """Our own files. Raises OSError."""
    for name in {*(name for _, name in _manifest(folder)), MANIFEST}:
        if (folder / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(folder / name, target / name)
    _remove(folder, (), set())
    with contextlib.suppress(OSError):
        folder.rmdir()


def remove(folder: Path) -> None:
    """Our own files, and the folders that this leaves empty."""
    manifest = _manifest(folder)
    _remove(folder, {name for _, name in manifest}, manifest)
    (folder / MANIFEST).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove(folder: Path, names: Iterable[str], manifest: set[tuple[str, str]]) -> None:
    for name in names:
        if _is_ours(folder, name, manifest):
            (folder / name).unlink()
    for inner in ("logs", "repro", *NOT_SHARED):
        with contextlib.suppress(OSError):
            (folder / inner).rmdir()


def _zipped(contents: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _manifest(folder: Path) -> set[tuple[str, str]]:
    path = folder / MANIFEST
    return set(_ENTRY.findall(files.read_text(path, 2**20))) if path.exists() else set()


def _write_manifest(folder: Path, entries: set[tuple[str, str]]) -> None:
    files.write(
        folder / MANIFEST, "".join(f"{checksum}  {name}\n" for checksum, name in sorted(entries)).encode()
    )


def _is_ours(folder: Path, name: str, manifest: set[tuple[str, str]]) -> bool:
    path = folder / name
    try:
        return path.is_file() and not path.is_symlink() and (_checksum(path.read_bytes()), name) in manifest
    except OSError:
        return False


def _refuse_foreign(folder: Path, names: Iterable[str], manifest: set[tuple[str, str]]) -> None:
    for name in names:
        if os.path.lexists(folder / name) and not _is_ours(folder, name, manifest):
            raise UsageError(
                f"{folder / name}: was not written by diagdist, or has been edited; move it or name another folder"
            )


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
            if self._own is None or is_lost or not is_free(self._own):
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
        movable = [folder for folder in folders if is_free(folder)]
        if movable:
            earlier = _new_folder(self._folder / EARLIER, "job")
            for folder in movable:
                move(folder, earlier / folder.relative_to(self._folder))

    def _bundles(self) -> set[tuple[Path, int]]:
        found = set()
        for manifest in (*self._list(MANIFEST), *self._list(f"node-of-rank-*/{MANIFEST}")):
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
