"""Find the logs and dumps among the user's files, folders and archives, and read the logs as plain text."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from diagdist import files
from diagdist.errors import UsageError
from diagdist.logs import exports
from diagdist.logs.reader import Reader
from diagdist.recorder import dumps
from diagdist.report import bundle

CHUNK_BYTES = 2**20
MAX_FILES, MAX_DEPTH = 50_000, 6
STANDARD_INPUT = "-"
# In a folder or an archive, these are never logs. Source code would match the catalogue's own words.
_NOT_A_LOG = re.compile(
    r"^\.|\.(py[ci]?|sh|md|ya?ml|pt|pth|ckpt|bin|safetensors|np[yz]|pkl|so|whl|png|jpe?g)$|tfevents",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\x01-\x07\x0e-\x1a\x1c-\x1f]")
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 2**16
MAX_LAYERS = 4  # a .tar.gz has two
MAX_MEMBERS = 50_000
ALLOWED_BYTES, MAX_RATIO = 256 * 2**20, 250  # a file may unpack to so many bytes, plus so many times its size
# zipfile raises RuntimeError for a member that is encrypted, or packed by a method that it lacks.
DAMAGE = (
    OSError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    zipfile.BadZipFile,
    tarfile.TarError,
)

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}


class Stream(io.RawIOBase):
    """Bytes whose beginning can be looked at first. Where they are cut short, as a killed job's are, they end."""

    def __init__(self, source: Any, count: Callable[[int], None]) -> None:
        self._source, self._count, self._unread = source, count, b""
        self.is_cut_short = False
        self.head = self._unread = self.read(HEAD_BYTES)

    def read(self, size: int = HEAD_BYTES) -> bytes:
        pieces, self._unread = [self._unread[:size]], self._unread[size:]
        missing = size - len(pieces[0])
        try:
            while missing and (piece := self._source.read1(missing)):
                self._count(len(piece))
                pieces.append(piece)
                missing -= len(piece)
        except (EOFError, tarfile.ReadError):
            self.is_cut_short = True
        return b"".join(pieces)


@dataclass
class Sources:
    """What some paths hold. Dumps from archives are put under `scratch`."""

    scratch: Path
    logs: list[Reader] = field(default_factory=list)
    dumps: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # each with the reason

    def add(self, paths: Sequence[str]) -> None:
        for path in dict.fromkeys(paths):
            if path == STANDARD_INPUT or not os.path.isdir(path):
                self._add_file(path, was_named=True)
                continue
            found = list(itertools.islice(self._walk(path), MAX_FILES + 1))
            if len(found) > MAX_FILES:
                raise UsageError(f"{path}: holds more than the limit of {MAX_FILES} files")
            if not found:
                raise UsageError(f"{path}: has no log in it")
            for file in found:
                try:
                    self._add_file(file, was_named=False)
                except UsageError as error:
                    self.skipped.append(str(error))

    def _walk(self, path: str) -> Iterator[str]:
        for folder, inner, names in os.walk(
            path, onerror=lambda error: self._skip(error.filename, "cannot be read")
        ):
            is_deep = os.path.relpath(folder, path).count(os.sep) + 1 >= MAX_DEPTH
            for name in inner[:]:
                if is_deep or name[0] == "." or os.path.islink(os.path.join(folder, name)):
                    why = f"lies deeper than {MAX_DEPTH} levels" if is_deep else "is hidden, or a link"
                    self._skip(os.path.join(folder, name), why)
                    inner.remove(name)
            if bundle.MANIFEST in names and bundle.EARLIER in inner:
                self._skip(os.path.join(folder, bundle.EARLIER), "holds the bundles of earlier jobs")
                inner.remove(bundle.EARLIER)
            inner.sort(key=_natural)
            for name in sorted(names, key=_natural):
                file = os.path.join(folder, name)
                if not os.path.isfile(file):  # a pipe would never end
                    self._skip(file, "is not a regular file")
                elif _NOT_A_LOG.search(name) and not dumps.is_dump(file, was_named=False):
                    self._skip(file, "is not named like a log")
                else:
                    yield file

    def _add_file(self, path: str, was_named: bool) -> None:
        if os.path.isfile(path) and dumps.is_dump(path, was_named):
            self.dumps.append(path)
            return
        try:
            with (
                contextlib.nullcontext(sys.stdin.buffer)
                if path == STANDARD_INPUT
                else open(path, "rb") as file
            ):
                unpacker, known = Unpacker(path, file), len(self.logs)
                for name, stream in unpacker.members():
                    if dumps.begins_like_dump(stream.head, was_named=False):
                        self._add_packed_dump(name, stream)
                    elif name != path and _NOT_A_LOG.search(os.path.basename(name)):
                        self._skip(name, "is not named like a log")
                    else:
                        self._add_log(name, stream)
                if unpacker.is_cut_short and len(self.logs) > known:
                    self.logs[-1].is_cut_short = True
                elif unpacker.is_cut_short:
                    self._skip(path, "is cut short")
        except DAMAGE as error:
            raise UsageError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None

    def _add_packed_dump(self, name: str, stream: Stream) -> None:
        """Its name and its folder's are kept, since they hold its rank."""
        parts = [re.sub(r"[^\w-]", "_", part)[-100:] or "_" for part in re.split(r"[\\/]", name)[-3:]]
        copy = self.scratch.joinpath(*parts)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("wb") as file:
            shutil.copyfileobj(stream, file)
        self.dumps.append(str(copy))

    def _add_log(self, name: str, stream: Stream) -> None:
        pieces = _decoded(stream)
        head = next(pieces, "")
        if not head.strip("\0 \r\n") and len(stream.head) < HEAD_BYTES:
            self._skip(name, "is empty")
            return
        if len(_CONTROL.findall(head)) > 0.05 * len(head.replace("\0", "")):
            self._skip(name, "is not a text log")
            return
        reader, pieces, unwrapper = Reader(name), itertools.chain([head], pieces), None
        if exports.is_export(head):
            pieces = exports.plain_text(pieces, name)
        elif width := exports.width_of(head):
            unwrapper = exports.Unwrapper(width)
            pieces = unwrapper.unwrapped(pieces)
        for piece in pieces:
            for start in range(0, len(piece), CHUNK_BYTES):
                reader.feed(piece[start : start + CHUNK_BYTES].encode(errors="replace"))
        reader.close()
        if unwrapper:
            reader.line_in_file = unwrapper.line_in_file
        self.logs.append(reader)

    def _skip(self, name: str, why: str) -> None:
        self.skipped.append(f"{'standard input' if name == STANDARD_INPUT else name}: {why}")


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _decoded(stream: Stream) -> Iterator[str]:
    start = stream.read(HEAD_BYTES)
    while start[-1:] > b"\x7f" and len(start) < CHUNK_BYTES and (more := stream.read(4)):
        start += more  # to the end of a character
    chunks = itertools.chain([start], iter(lambda: stream.read(CHUNK_BYTES), b""))
    for piece in codecs.iterdecode(chunks, files.encoding_of(start), "replace"):
        yield piece.removeprefix(files.BYTE_ORDER_MARK)


class Unpacker:
    """Unpacks one of the user's files."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        self._packed = self._unpacked = self._members = 0
        self.is_cut_short = False

    def members(self) -> Iterator[tuple[str, Stream]]:
        """Each innermost file, with its name. A plain file is its own only member."""
        return self._open(self._name, Stream(self._file, self._count_packed), 0)

    def _open(self, name: str, stream: Stream, layers: int) -> Iterator[tuple[str, Stream]]:
        if (contents := self._contents(name, stream)) is None:
            yield name, stream
            self.is_cut_short |= stream.is_cut_short
            return
        if layers == MAX_LAYERS:
            raise UsageError(f"{name}: is packed in more than the limit of {MAX_LAYERS} layers")
        for inner_name, source in contents:
            self._members += 1
            if self._members > MAX_MEMBERS:
                raise UsageError(f"{self._name}: holds more than the limit of {MAX_MEMBERS} files")
            yield from self._open(inner_name, Stream(source, self._count_unpacked), layers + 1)
        self.is_cut_short |= stream.is_cut_short

    def _contents(self, name: str, stream: Stream) -> Iterator[tuple[str, Any]] | None:
        for magic, decompress in _DECOMPRESSORS.items():
            if stream.head.startswith(magic):
                return iter([(name, decompress(stream))])
        if stream.head.startswith(b"PK\x03\x04"):
            return _in_zip(name, stream)
        return _in_tar(name, stream) if stream.head.startswith(b"ustar", 257) else None

    def _count_packed(self, size: int) -> None:
        self._packed += size

    def _count_unpacked(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > ALLOWED_BYTES + MAX_RATIO * self._packed:
            raise UsageError(
                f"{self._name}: unpacks to more than the limit of {ALLOWED_BYTES // 2**20} MB plus {MAX_RATIO} "
                "times its size; unpack it yourself if you trust it"
            )


def _in_zip(name: str, stream: Stream) -> Iterator[tuple[str, Any]]:
    with tempfile.TemporaryFile() as copy:  # a zip is read from its end
        shutil.copyfileobj(stream, copy)
        with zipfile.ZipFile(copy) as archive:
            for member in archive.infolist():
                if not member.is_dir():
                    with archive.open(member) as source:
                        yield f"{name}/{member.filename}", source


def _in_tar(name: str, stream: Stream) -> Iterator[tuple[str, Any]]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        try:
            for member in archive:
                if member.isfile():
                    yield f"{name}/{member.name.removeprefix('./')}", archive.extractfile(member)
        except tarfile.ReadError:
            stream.is_cut_short = True
