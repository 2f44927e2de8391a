"""Reading the files that users give us, and writing ours without losing theirs."""

import codecs
import contextlib
import os
import stat
from pathlib import Path

from diagdist.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """Windows PowerShell redirects into UTF-16. Without a byte order mark, its zeros give it away."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0:200:2], start[1:200:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros and zeros.count(0) > 0.8 * len(zeros) and 0 not in letters:
            return encoding
    return "utf-8-sig"


def decode(data: bytes, name: str, limit: int) -> str:
    if len(data) > limit:
        raise UsageError(f"{name}: is larger than the limit of {limit // 2**20} MB")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what older Windows editors save
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int) -> str:
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            raise UsageError(f"{path}: is a folder, not a file")
        with path.open("rb") as file:
            return decode(file.read(limit + 1), str(path), limit)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None


def write(path: Path, data: bytes) -> None:
    """All or nothing: a reader never sees half a file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(data)
        os.replace(partial, path)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def refuse_foreign(path: Path, mark: str) -> None:
    """Stop unless `path` is free, or is a file that begins with diagdist's `mark`."""
    if not os.path.lexists(path):
        return
    with contextlib.suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                if file.read(len(mark)) == mark.encode():
                    return
    raise UsageError(f"{path}: exists and was not written by diagdist; move it or name another file")
