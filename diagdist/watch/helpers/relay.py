"""Copies a job's error output from one pipe to another, and keeps its end for diagdist. POSIX only.

It is a process of its own, so that no byte is lost or held up by what happens to diagdist. It lives for as long
as anything can still write. Each line on standard input is a question, and the answer is a line with two
numbers: the bytes so far, and how many of the last ones follow.
"""

# mypy: disable-error-code="attr-defined"
import contextlib
import os
import select
import sys
import threading
import time
from collections import deque

ERROR_OUTPUT = 2
_CHUNK_BYTES = 2**16
_IDLE_SECONDS = 0.3  # for which work in the background may keep diagdist from going on


class Relay:
    def __init__(self, source: int, kept_bytes: int) -> None:
        self._source, self._kept_bytes = source, kept_bytes
        self._chunks: deque[bytes] = deque()
        self._size = self._kept = 0
        self._lock = threading.Lock()
        self._is_writing = self._has_ended = False

    def copy(self) -> None:
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        poller.register(ERROR_OUTPUT, 0)
        try:
            # Once our reader has gone, so must the job's.
            while ERROR_OUTPUT not in dict(poller.poll()):
                self._is_writing = True
                data = os.read(self._source, _CHUNK_BYTES)
                if not data:
                    break
                self._keep(data)
                _write(data)
                self._is_writing = False
        except OSError:
            pass
        os.close(self._source)
        self._has_ended = True

    def answer(self) -> None:
        for question in sys.stdin:
            if question == "drain\n":
                self._drain()
            with self._lock:
                size, data = self._size, b"".join(self._chunks) if question == "tail\n" else b""
            sys.stdout.buffer.write(b"%d %d\n%s" % (size, len(data), data))
            sys.stdout.buffer.flush()

    def _keep(self, data: bytes) -> None:
        with self._lock:
            self._chunks.append(data)
            self._size, self._kept = self._size + len(data), self._kept + len(data)
            while self._kept - len(self._chunks[0]) >= self._kept_bytes:
                self._kept -= len(self._chunks.popleft())

    def _drain(self) -> None:
        """Wait until all that the job has written is passed on, however slow the reader."""
        enough, idle = self._size + self._kept_bytes, 0.0
        while not self._has_ended and self._size < enough and idle < _IDLE_SECONDS:
            time.sleep(0.005)
            try:
                if not select.select([self._source], [], [], 0)[0] and not self._is_writing:
                    idle += 0.005
            except OSError:  # it has just been closed
                return


def _write(data: bytes) -> None:
    """In whole lines, and pieces that a pipe keeps whole, as the job's own writes were. Others may share it."""
    start = 0
    while start < len(data):
        end = start + select.PIPE_BUF
        if end < len(data):
            end = data.rfind(b"\n", start, end) + 1 or end
        try:
            start += os.write(ERROR_OUTPUT, data[start:end])
        except BlockingIOError:
            select.select([], [ERROR_OUTPUT], [])


if __name__ == "__main__":
    # So that `pkill -9 python` does not take the job's error output away.
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("stderr-relay")
    relay = Relay(int(sys.argv[1]), int(sys.argv[2]))
    threading.Thread(target=relay.copy).start()
    try:
        relay.answer()
    except OSError:  # diagdist has gone
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
