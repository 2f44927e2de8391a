"""Record this process's progress, error and stack in the job's folder."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from typing import Any, Iterator

STACK_REQUEST = "stacks-wanted"
if sys.platform != "win32":
    STACK_SIGNAL = signal.SIGUSR2


class Recorder:
    def __init__(self, folder: str, rank: int | None) -> None:
        self._folder = folder
        self._events = os.path.join(folder, f"{os.getpid()}.events")
        self._stack = os.open(os.path.join(folder, f"{os.getpid()}.stack"), os.O_WRONLY | os.O_CREAT)
        self._modules, self._last_tick = 0, 0.0
        faulthandler.enable(self._stack)
        if sys.platform == "win32":
            threading.Thread(target=self._serve_stack, daemon=True).start()
        else:
            faulthandler.register(STACK_SIGNAL, self._stack)
        self.note(rank=rank, attempt=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")))
        # A forked worker has inherited its launcher's recorder.
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if not isinstance(finder, Recorder))]

    def note(self, **event: Any) -> None:
        # Opened each time, to leave the process all but one of its file descriptors.
        with open(self._events, "a", encoding="ascii") as file:
            file.write(json.dumps(event) + "\n")

    def find_spec(self, *_: Any, **__: Any) -> None:
        """Called for every import: a growing list of modules is progress, however slow the disk."""
        if len(sys.modules) > self._modules and time.monotonic() - self._last_tick > 0.5:
            self._modules, self._last_tick = len(sys.modules), time.monotonic()
            with contextlib.suppress(OSError):
                self.note()

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                message = f"{type(error).__name__}: {str(error).strip()}".rstrip(": ")
                if error.__cause__ and "inner exception" in message:
                    message = f"{type(error).__name__}: {str(error.__cause__).strip()}"
                self.note(
                    failed_at=time.time(), error=message[:5000], traceback=traceback.format_exc()[-50000:]
                )
            raise

    def _serve_stack(self) -> None:
        """Windows has no signal to ask with, so watch for a file."""
        while not os.path.exists(os.path.join(self._folder, STACK_REQUEST)):
            # This fires only if native code keeps the GIL, and with it this thread, waiting.
            faulthandler.dump_traceback_later(3, file=self._stack)
            time.sleep(0.2)
            os.lseek(self._stack, 0, os.SEEK_SET)
            os.ftruncate(self._stack, 0)
        faulthandler.cancel_dump_traceback_later()
        faulthandler.dump_traceback(self._stack)
