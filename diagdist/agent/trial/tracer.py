"""Called by a script that diagdist has instrumented: which statements ran, and which values they had.

Each fact is a line of JSON, written at once, since a data loader's workers have some too.
"""

from __future__ import annotations

import json
import os
import sys
from types import FrameType
from typing import Any, Sequence

from .. import record, startup, taps
from .made_up import is_scalar, source_for

_LOOKS, _LOOKS_AT_LARGE = 200, 3  # at a statement's values
_DISTINCT = 3  # values that are kept of one expression

counts: dict[int, int] = {}  # by the statement's key
most_turns: dict[int, int] = {}  # of each loop, in one run of it
_turns: dict[int, int] = {}
_done: dict[tuple[str, int], int] = {}
_seen: dict[tuple[str, int, str], set[str]] = {}


def count(key: int) -> None:
    counts[key] = counts.get(key, 0) + 1


def before(key: int, loads: Sequence[str] = ()) -> None:
    count(key)
    _turns[key] = 0
    if counts[key] == 1:
        _write("ran", key)
    if counts[key] <= _LOOKS:
        for text, value in _values(loads, sys._getframe(1)):
            _note("load", key, text, source_for(value) if is_scalar(value) else "")


def turn(key: int) -> None:
    _turns[key] += 1
    most_turns[key] = max(most_turns.get(key, 0), _turns[key])


def after(key: int, stores: Sequence[str], kind: str = "store") -> None:
    number = _count_done(kind, key)
    if number <= _LOOKS:
        for text, value in _values(stores, sys._getframe(1)):
            _store(kind, key, text, value, number)


def returns(key: int, value: Any) -> Any:
    _store("store", key, "return", value, _count_done("store", key))
    return value


def after_exec(key: int) -> None:
    """Only running it shows which variables an exec() has set."""
    _count_done("store", key)
    for name, value in list(sys._getframe(1).f_globals.items()):
        if is_scalar(value) and not name.startswith("__"):
            _store("store", key, name, value, 1)


def _count_done(kind: str, key: int) -> int:
    number = _done[kind, key] = _done.get((kind, key), 0) + 1
    if number == 1 and kind == "store":
        _write("done", key)
    return number


def _store(kind: str, key: int, text: str, value: Any, number: int) -> None:
    if number <= (_LOOKS if is_scalar(value) else _LOOKS_AT_LARGE):
        source = ""
        with taps.quietly():
            source = source_for(value)
        _note(kind, key, text, source)


def _values(expressions: Sequence[str], frame: FrameType) -> list[tuple[str, Any]]:
    found = []
    for text in expressions:
        with taps.quietly():
            found.append((text, eval(text, frame.f_globals, frame.f_locals)))
    return found


def _note(kind: str, key: int, text: str, source: str) -> None:
    seen = _seen.setdefault((kind, key, text), set())
    if source not in seen and len(seen) < _DISTINCT:
        seen.add(source)
        _write(kind, key, text, source)


def _write(*fact: object) -> None:
    path = record.path_of(startup.installed().folder, os.getpid(), record.TRACE)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        os.write(file, json.dumps([int(os.environ["RANK"]), *fact]).encode() + b"\n")
    finally:
        os.close(file)
