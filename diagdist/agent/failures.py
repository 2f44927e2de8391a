"""Note the exceptions that end this process, and those that its pools and threads keep to themselves."""

from __future__ import annotations

import concurrent.futures
import ctypes
import multiprocessing.util
import os
import sys
import threading
import traceback
from time import time
from types import FrameType
from typing import Any, Callable

from . import taps
from .record import Failures, Raised

MAX_ERROR, MAX_TRACEBACK = 3000, 16_000  # characters
MAX_HELD, MAX_HELD_TRACEBACK = 2, 6000
_HELD_EVERY_SECONDS = 1  # a pool may fail thousands of tasks, and each takes time to format
# The functions that format an exception in order to report it, by the end of their file and their name.
_REPORTERS = {
    ("multiprocessing/process.py", "_bootstrap"): "uncaught",
    ("multiprocessing/spawn.py", "_wrap"): "uncaught",  # torch's
    ("multiprocessing/pool.py", "__init__"): "pool",
    ("futures/process.py", "__init__"): "pool",
}


class Exceptions:
    def __init__(
        self, on_change: Callable[[BaseException | None], None], issued: Callable[[], int | None]
    ) -> None:
        """`on_change` gets the exception if one has just ended the process. `issued` counts the rank's calls."""
        self._on_change, self._issued = on_change, issued
        self.forget()

    def forget(self) -> None:
        self.failures = Failures()
        self._by_future: dict[int, Raised] = {}
        self._last_held_at = 0.0

    def tap(self) -> None:
        taps.on_method(traceback.TracebackException, "__init__", self._on_format)
        taps.on_function(threading, "excepthook", self._on_thread_error)
        taps.on_function(multiprocessing.util, "_flush_std_streams", self._on_flush)
        taps.on_method(concurrent.futures.Future, "set_exception", self._on_future_error)
        for name in ("_Future__get_result", "exception"):
            taps.on_method(concurrent.futures.Future, name, self._on_collect)

    def note_uncaught(self) -> None:
        """Python keeps it in sys.last_value, whichever excepthook the job has."""
        error = getattr(sys, "last_value", None)
        if error is not None and not any(each.holder == "uncaught" for each in self.failures.errors):
            self._note(error, "uncaught")

    def note_end(self) -> None:
        self.failures.ended_at = time()
        self._on_change(None)

    def _on_format(self, _: object, caller: FrameType) -> None:
        if caller.f_code.co_name not in ("format_exception", "print_exception"):
            return
        while caller.f_code.co_filename == traceback.__file__ and caller.f_back:
            caller = caller.f_back
        file = "/".join(caller.f_code.co_filename.split(os.sep)[-2:])
        holder = _REPORTERS.get((file, caller.f_code.co_name))
        if holder:
            self._note(sys.exc_info()[1], holder)

    def _on_thread_error(self, *_: object) -> None:
        self._note(sys.exc_info()[1], "thread")

    def _on_flush(self, _: object, caller: FrameType) -> None:
        """A child of multiprocessing ends with this, and may then leave without running atexit."""
        if caller.f_code.co_name == "_bootstrap" and multiprocessing.parent_process():
            self.note_end()

    def _on_future_error(self, future: object, _: FrameType) -> None:
        raised = self._note(sys.exc_info()[1], "future")
        if raised:
            kept = self.failures.errors
            self._by_future = {key: each for key, each in self._by_future.items() if each in kept}
            self._by_future[id(future)] = raised

    def _on_collect(self, future: object, _: FrameType) -> None:
        raised = self._by_future.pop(id(future), None)
        if raised and getattr(future, "_exception", None) is not None:
            self.failures.errors = [each for each in self.failures.errors if each is not raised]
            self._on_change(None)

    def _note(self, error: BaseException | None, holder: str) -> Raised | None:
        if error is None or isinstance(error, SystemExit):
            return None
        now, is_fatal = time(), holder == "uncaught"
        if holder == "future":
            if abs(now - self._last_held_at) < _HELD_EVERY_SECONDS and self._by_future:
                return None
            self._last_held_at = now
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        raised = Raised(
            time=now,
            error=f"{type(error).__name__}: {str(error).strip()}".rstrip(": ")[:MAX_ERROR],
            traceback=text[-(MAX_TRACEBACK if is_fatal else MAX_HELD_TRACEBACK) :],
            holder=holder,
            issued=self._issued(),
        )
        errors = [*self.failures.errors, raised]
        dropped = [each for each in errors if each.is_held][:-MAX_HELD]
        self.failures.errors = [each for each in errors if each not in dropped]
        self._on_change(error if is_fatal else None)
        return raised


class AbortHook:
    """Runs `before_abort` when C++ gives up on the process, as gloo does when the ranks' sizes differ. Linux only.

    It needs the GIL. So it must be removed where an abort has to get through without, and before Python ends.
    """

    def __init__(self, before_abort: Callable[[], None]) -> None:
        self._before_abort = before_abort
        self._set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        self._set_terminate.argtypes, self._set_terminate.restype = [ctypes.c_void_p], ctypes.c_void_p
        self._handler: Any = ctypes.CFUNCTYPE(None)(self._handle)
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(self._handler))  # a library may chain to it for ever
        self._previous = self._set_terminate(self._handler)

    def remove(self) -> None:
        current = self._set_terminate(self._previous)
        if current != ctypes.cast(self._handler, ctypes.c_void_p).value:
            self._set_terminate(current)  # another library has put in its own since

    def _handle(self) -> None:
        try:
            self._before_abort()
        finally:
            ctypes.CFUNCTYPE(None)(self._previous)()
