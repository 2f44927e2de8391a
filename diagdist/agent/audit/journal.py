"""Where a rank writes what the audit sees: one line of JSON for each fact, with the fields of model/audit.py."""

from __future__ import annotations

import json
import os
import re
import sys
from types import FrameType
from typing import Any, Callable, Dict, Iterator, Optional

from .. import record, taps

Site = Optional[Dict[str, Any]]  # a file, a line and a function

_LIBRARY = re.compile(r"-packages|[\\/]lib(64)?[\\/]python|\\Lib\\|^<|diagdist[\\/]agent")
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_MAX_NOTES = 20


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._torch: Any = sys.modules["torch"]
        self.is_compiling = getattr(getattr(self._torch, "compiler", None), "is_compiling", bool)
        self.begin()

    def begin(self) -> None:
        """Only this process writes from now on, and none that it forks."""
        self._pid, self.step = os.getpid(), 0  # the number of steps that have ended
        self._notes: set[str] = set()

    @property
    def is_active(self) -> bool:
        return os.getpid() == self._pid

    def write(self, field: str, value: object) -> None:
        file = os.open(record.path_of(self.folder, self._pid, record.AUDIT), _FLAGS, 0o600)
        try:
            os.write(file, json.dumps([field, value], separators=(",", ":")).encode() + b"\n")
        finally:
            os.close(file)

    def note(self, text: str) -> None:
        """Say, once, that something cannot be compared."""
        if text not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(text)
            self.write("notes", text)

    def guarded(self, hook: Callable[..., None]) -> Callable[..., None]:
        """The hook, out of sight of the job's modes and compilers. Its errors become notes."""
        torch = self._torch

        def guarded(*arguments: Any) -> None:
            if self.is_compiling() or not self.is_active:
                return
            with taps.quietly(self._note_fault):
                if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                    self.note("what runs in a CUDA graph")
                elif not torch.jit.is_tracing():
                    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                        hook(*arguments)

        taps.hide_from_dynamo(guarded)
        return guarded

    def _note_fault(self, error: Exception) -> None:
        with taps.quietly():
            self.note(f"whatever diagdist's own {type(error).__name__} hid ({str(error)[:100]})")


def outer_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_own(file: str) -> bool:
    return not _LIBRARY.search(file)


def own_sites(frame: FrameType) -> list[Site]:
    """The job's own frames from this one outwards."""
    own = (each for each in outer_frames(frame) if is_own(each.f_code.co_filename))
    return [site(each.f_code, each.f_lineno or 0) for each in own]


def own_site() -> Site:
    return next(iter(own_sites(sys._getframe(1))), None)


def site(code: Any, line: int) -> Site:
    return {"file": code.co_filename, "line": line, "function": code.co_name}
