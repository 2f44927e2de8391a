"""Read the end of the job's error output, without changing what the job writes to.

A file is read back. A pipe gets another pipe in front of it. A terminal or a device is left alone, and not read.
"""

import contextlib
import os
import select
import signal
import stat
import subprocess
import sys
from typing import BinaryIO, Protocol

import psutil

from diagdist.watch.signals import HELPER_PYTHON, HELPERS

KEPT_BYTES, SHOWN_BYTES = 2**21, 100_000


class _Source(Protocol):
    def size(self) -> int: ...
    def tail(self) -> tuple[int, bytes]: ...  # the size, and the last bytes


class _File:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start = os.fstat(2).st_size  # what is before that, an earlier job has written

    def size(self) -> int:
        return max(os.fstat(self._file.fileno()).st_size - self._start, 0)

    def tail(self) -> tuple[int, bytes]:
        size = self.size()
        self._file.seek(self._start + max(size - KEPT_BYTES, 0))
        return size, self._file.read(min(size, KEPT_BYTES))


class _Relay:
    def __init__(self) -> None:
        source, self.entrance = os.pipe()
        try:
            self._process = subprocess.Popen(
                [*HELPER_PYTHON, str(HELPERS / "relay.py"), str(source), str(KEPT_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[source],
                start_new_session=True,
            )
        finally:
            os.close(source)

    def size(self) -> int:
        return self.ask("size")[0]

    def tail(self) -> tuple[int, bytes]:
        return self.ask("tail")

    def ask(self, question: str) -> tuple[int, bytes]:
        assert self._process.stdin and self._process.stdout
        try:
            os.write(self._process.stdin.fileno(), f"{question}\n".encode())
            size, length = map(int, self._process.stdout.readline().split())
        except (OSError, ValueError):
            return 0, b""
        return size, self._process.stdout.read(length)


class Output:
    def __init__(self) -> None:
        self.streams: dict[int, int] = {}  # the descriptors that the job gets in the place of ours
        self._source: _Source | None = None
        if not sys.stderr:  # it was closed, and its number may be anything's by now
            return
        with contextlib.suppress(OSError, psutil.Error):
            errors = os.fstat(2)
            is_stream = stat.S_ISFIFO(errors.st_mode) or stat.S_ISSOCK(errors.st_mode)
            if stat.S_ISREG(errors.st_mode):
                self._source = _File(_open_for_reading(errors))
            elif is_stream and sys.platform != "win32" and not _has_no_reader(2):
                self._source = relay = _Relay()
                self.streams[2] = relay.entrance
                if sys.stdout and os.path.samestat(os.fstat(1), errors):  # 2>&1 keeps its order
                    self.streams[1] = relay.entrance

    def after_start(self) -> None:
        if self.streams:
            os.close(self.streams[2])

    def drain(self) -> None:
        """Once the job has ended. A slow reader holds this up, as it would have held up the job."""
        if isinstance(self._source, _Relay):
            self._source.ask("drain")

    @property
    def size(self) -> int:
        return self._source.size() if self._source else 0

    @property
    def tail(self) -> str:
        return self.since(self.size - SHOWN_BYTES).decode(errors="replace")

    def since(self, start: int) -> bytes:
        """From this byte on, as far as it is kept. Whole lines only: half a token would escape redaction."""
        size, data = self._source.tail() if self._source else (0, b"")
        skipped = size - len(data)
        start = max(start, skipped)
        return data[max(start - skipped - 1, 0) :].partition(b"\n")[2] if start > 0 else data

    def has_lost_its_reader(self, code: int) -> bool:
        """Whether the job failed as it would have alone, because its output went to a program such as `head`."""
        if sys.platform == "win32":
            return False
        else:
            is_signal = code in (-signal.SIGPIPE, 128 + signal.SIGPIPE)
            return _has_no_reader(2) or (_has_no_reader(1) and (is_signal or b"Broken pipe" in self.since(0)))


def _open_for_reading(errors: os.stat_result) -> BinaryIO:
    """Our descriptor is for writing only, and its position is the job's."""
    if sys.platform == "linux":
        return open("/proc/self/fd/2", "rb", buffering=0)
    for file in psutil.Process().open_files():
        if os.path.samestat(os.stat(file.path), errors):
            return open(file.path, "rb", buffering=0)
    raise FileNotFoundError


def _has_no_reader(descriptor: int) -> bool:
    if sys.platform == "win32":
        return False
    else:
        poller = select.poll()
        poller.register(descriptor, 0)
        is_broken = any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
        return is_broken and not os.isatty(descriptor)
