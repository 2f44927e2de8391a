"""Pass the job's error output and signals through."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from diagdist.logs.reader import Reader

KEPT_BYTES = 100_000


class Tee:
    """Reads stderr on its way, unless it is a terminal, which the job must go on seeing."""

    def __init__(self) -> None:
        self.reader, self._tail = Reader("stderr"), b""
        self._thread: threading.Thread | None = None
        self.streams: dict[str, Any] = {}
        with contextlib.suppress(OSError):
            if not os.isatty(2):
                self.streams["stderr"] = subprocess.PIPE
                if os.fstat(1).st_ino and os.path.samestat(os.fstat(1), os.fstat(2)):  # 2>&1 keeps its order
                    self.streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

    def start(self, child: "subprocess.Popen[bytes]") -> None:
        if pipe := child.stdout or child.stderr:
            self._thread = threading.Thread(target=self._copy, args=(pipe,), daemon=True)
            self._thread.start()

    def _copy(self, pipe: Any) -> None:
        with pipe, contextlib.suppress(OSError):  # if our reader has gone, so must the job's
            while data := os.read(pipe.fileno(), 2**16):
                sys.stderr.buffer.write(data)
                sys.stderr.buffer.flush()
                with contextlib.suppress(Exception):
                    self._tail = (self._tail + data)[-KEPT_BYTES:]
                    self.reader.feed(data)

    def finish(self) -> None:
        """Once the job's processes are gone. Only a slow reader of ours can hold this up."""
        if self._thread:
            self._thread.join(60)

    @property
    def tail(self) -> str:
        whole_lines = self._tail.partition(b"\n")[2] if len(self._tail) == KEPT_BYTES else self._tail
        return whole_lines.decode(errors="replace")


def shares_terminal() -> bool:
    """Whether Ctrl-C reaches the job without us, as long as it stays in our process group."""
    if sys.platform == "win32":
        return True
    else:
        try:
            with open("/dev/tty", "rb", buffering=0) as terminal:
                return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        except OSError:
            return False


@contextlib.contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yields the list to which they are added. One that is ignored, as under nohup, stays ignored."""
    received: list[int] = []
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    previous = {
        n: signal.signal(n, lambda got, _: received.append(got))
        for n in numbers
        if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def forward(number: int, child: "subprocess.Popen[bytes]", is_shared: bool) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            if number not in (signal.SIGINT, signal.SIGQUIT):
                child.send_signal(number)
            elif not is_shared:
                os.killpg(child.pid, number)  # as a terminal would
