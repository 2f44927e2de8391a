"""Record what a project's tests do: which torch they import, and between how many ranks they exchange data.

Each event is one line of JSON, written at once, so that a hang or a crash loses nothing before it.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from os import close, getpid, write  # bound now, since a test may patch them
from os import open as open_file
from typing import Any, Callable

from . import calls, startup, taps
from .record import Request
from .startup import TEST_VARIABLE

OUTERMOST_VARIABLE = "DIAGDIST_OUTERMOST_RUNNER"  # a runner that inherits it is part of a test
ORDERS_FILE, EVENTS_FOLDER = "orders.json", "events"
NO_TEST = "-"  # the name for what diagdist's own plugin does between two tests
MAX_TEXT = 20_000
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_CALLS = ("allreduce", "allgather", "_allgather", "alltoall", "all_", "broadcast", "reduce", "_reduce")
_MORE_CALLS = ("gather", "scatter", "barrier", "monitored_barrier", "send", "recv")
_RANDOM_START = 10**6  # old torch counts a group's calls from a random number
_encode = json.JSONEncoder().encode


def folder() -> str:
    return startup.installed().folder


def tell(kind: str, now: Callable[[], float] = time.time, **facts: object) -> None:
    """`now` is bound here, where a test that freezes the clock does not find it."""
    with contextlib.suppress(OSError, ValueError, StopIteration):
        file = open_file(f"{folder()}{os.sep}{EVENTS_FOLDER}{os.sep}{getpid()}", _FLAGS, 0o600)
        try:
            write(file, _encode({"kind": kind, "at": now(), **facts}).encode() + b"\n")
        finally:
            close(file)


def tell_of_runner() -> None:
    exchanges.is_runner = True
    tell("runner", python=_python(), executable=sys.executable)


def enter(test: str) -> None:
    """From now on, what this process and its new children do belongs to that test."""
    with taps.quietly():
        exchanges.count()
        os.environ[TEST_VARIABLE] = test
        Request.NEXT_TEST.ask(folder())


def shortened(text: str) -> str:
    """The start and the end, in whole lines: half a token would escape redaction."""
    if len(text) <= MAX_TEXT:
        return text
    start, end = text[: MAX_TEXT // 4], text[-MAX_TEXT * 3 // 4 :]
    first_lines = start.rpartition("\n")[0] or start.rpartition(" ")[0]
    return first_lines + "\n[... left out ...]\n" + end.partition("\n")[2]


def output_of(error: BaseException | None) -> str:
    """What a child process printed, if the test captured that and so it is only in the exception."""
    parts = []
    for name in ("output", "stderr") if type(error).__name__ == "CalledProcessError" else ():
        text = getattr(error, name, None) or ""
        parts.append(text.decode(errors="replace") if isinstance(text, bytes) else str(text))
    return "\n".join(parts).strip()


def _python() -> str:
    return "{}.{}{}".format(*sys.version_info[:2], "t" * ("t" in getattr(sys, "abiflags", "")))


class Exchanges:
    """Calls from Python are seen as they are made. Those from C++, such as DDP's, show only in torch's counts."""

    def __init__(self) -> None:
        self._folder = ""
        self._has_told_of_torch = False
        self.forget()

    def forget(self) -> None:
        self._told: set[tuple[int, str, int]] = set()
        self._counts: dict[int, int] = {}  # by the group's id
        self.is_runner = False
        self._counted_at: float | None = None  # None unless this process has joined a group itself

    def note_torch(self) -> None:
        if self._has_told_of_torch:
            return
        module = sys.modules.get("torch.version") or sys.modules.get("torch")
        version, file = getattr(module, "__version__", None), getattr(module, "__file__", None)
        if isinstance(version, str) and isinstance(file, str):
            self._has_told_of_torch = True
            tell("torch", version=str(version), python=_python(), executable=sys.executable)

    def tap(self) -> None:
        self._folder, group_class = folder(), calls.group_class()
        taps.hide_from_dynamo(self._on_call)
        for name in list(vars(group_class)):
            if name.startswith((*_CALLS, *_MORE_CALLS)):
                taps.on_method(group_class, name, self._on_call)
        taps.on_method(group_class, "shutdown", lambda *_: self.count())

    def note_join(self, size: int) -> None:
        self._counts, self._counted_at = {}, time.time()
        tell("group", test=os.environ.get(TEST_VARIABLE, ""), size=size, has_exchanged=False)

    def note_end(self) -> None:
        """A process that was started as one of several ranks, and never joined a group, has run alone."""
        self.count()
        size = os.environ.get("WORLD_SIZE", "")
        is_one_of_several = "RANK" in os.environ and size.isdecimal() and int(size) > 1
        if is_one_of_several and self._counted_at is None and not self.is_runner:
            self.note_join(1)

    def count(self) -> None:
        self.note_torch()
        if self._counted_at is None:
            return
        since, self._counted_at = self._counted_at, time.time()
        for group in calls.table("pg_names"):
            count = sum(calls.sequence_numbers(group).values())
            before = self._counts.get(id(group), count if count > _RANDOM_START else 0)
            self._counts[id(group)] = count
            if count > before:
                self._note(group, since)

    def _on_call(self, group: Any, _: object) -> None:
        self._note(group, None)

    def _note(self, group: Any, since: float | None) -> None:
        """Once for each test. A pool's worker outlives its test, and learns only that another has begun."""
        test = os.environ.get(TEST_VARIABLE, "")
        key = id(group), test, Request.NEXT_TEST.number(self._folder)
        if key not in self._told:
            self._told.add(key)
            if calls.is_real(group):
                tell("group", test=test, size=group.size(), has_exchanged=True, since=since)


exchanges = Exchanges()
