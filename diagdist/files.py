"""Reading the files that users give us, and writing ours without losing theirs."""

import contextlib
import logging
import os
import stat
from pathlib import Path

from diagdist.errors import UsageError

BYTE_ORDER_MARK = "\ufeff"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "gb18030"]


def encoding_of(data: bytes) -> str:
    import charset_normalizer  # most commands read no file

    logging.getLogger("charset_normalizer").setLevel(logging.WARNING)  # nox would print its notes
    found = charset_normalizer.from_bytes(
        data, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # All that can decode it, the likeliest first. UTF-8 is hardly ever valid by chance, unless the
    # text is UTF-16, of which ASCII has a zero in every other byte.
    names = [each.encoding for each in found] or ["utf_8"]
    return "utf_8" if "utf_8" in names and data[:2].count(0) != 1 else names[0]


def decode(data: bytes, name: str, limit: int) -> str:
    if len(data) > limit:
        raise UsageError(f"{name}: is larger than the limit of {limit // 2**20} MB")
    text = data.decode(encoding_of(data), errors="replace").removeprefix(BYTE_ORDER_MARK)
    if "\0" in text:
        raise UsageError(f"{name}: is not a text file")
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
