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
# AbortHook's handler. Its five addresses follow from byte 64 on, in the order in which it uses them.
_HANDLERS = {
    "x86_64-linux-gnu": (
        "f30f1efa 50"  # endbr64; push rax
        "ff1535000000 483b0536000000 7515"  # call [type]; cmp rax, [wanted]; jne done
        "488b0535000000 c60001"  # mov rax, [flag]; mov byte [rax], 1
        "bf02000000 ff152f000000"  # mov edi, 2; call [sleep]
        "58 ff2530000000"  # done: pop rax; jmp [previous]
    ),
    "aarch64-linux-gnu": (
        "fd7bbfa9"  # stp x29, x30, [sp, -16]!
        "f0010058 00023fd6 e1010058 1f0001eb c1000054"  # ldr x16, type; blr x16; ldr x1, wanted; cmp; b.ne done
        "c1010058 40008052 20000039"  # ldr x1, flag; mov w0, 2; strb w0, [x1]
        "b0010058 00023fd6"  # ldr x16, sleep; blr x16
        "fd7bc1a8 90010058 00021fd6"  # done: ldp x29, x30, [sp], 16; ldr x16, previous; br x16
    ),
}
_READ_AND_EXECUTE = 5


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
    """Holds up gloo's own abort for two seconds, in which the ranks save their calls. Linux only.

    gloo aborts when the ranks' sizes differ, and the calls that show whose would be lost with the process.
    The handler for std::terminate is machine code, since a Python function could wait for the GIL for ever:

        if (__cxa_current_exception_type() == &typeid(gloo::EnforceNotMet)) { *flag = 1; sleep(2); }
        previous_handler();
    """

    SECONDS = 2

    def __init__(self) -> None:
        """Raises an error, and changes nothing, where the processor, torch or the system does not allow it."""
        code = bytes.fromhex(_HANDLERS[sys.implementation._multiarch]).ljust(64, b"\0")
        torch = ctypes.CDLL(
            sys.modules["torch._C"].__file__
        )  # through which its libraries' symbols are found

        def function(name: str, *arguments: Any) -> Any:
            return ctypes.CFUNCTYPE(ctypes.c_size_t, *arguments)((name, torch))

        def address(name: str) -> int:
            return ctypes.addressof(ctypes.c_char.in_dll(torch, name))

        word = ctypes.c_size_t
        # Neither is ever freed, since another library may chain to this handler.
        self._flag = function("calloc", word, word)(1, 1)
        page = function("valloc", word)(torch.getpagesize())
        addresses = [
            address("__cxa_current_exception_type"),
            address("_ZTIN4gloo13EnforceNotMetE"),
            self._flag,
            address("sleep"),
            function("_ZSt13get_terminatev")(),
        ]
        code += bytes((word * 5)(*addresses))
        ctypes.memmove(page, code, len(code))
        if function("mprotect", word, word, ctypes.c_int)(page, len(code), _READ_AND_EXECUTE) == 0:
            function("_ZSt13set_terminatePFvvE", word)(page)

    @property
    def has_fired(self) -> bool:
        return ctypes.c_bool.from_address(self._flag).value
