"""Get the plain log back: out of JSON from Docker, Loki, CloudWatch, GCP or a notebook, or out of lines that
a terminal has wrapped.
"""

import bisect
import itertools
import json
import re
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from diagdist.errors import UsageError

MAX_DOCUMENT = 64 * 2**20  # characters. JSON with one record on each line may have any size.
_SORTED = 8 * 2**20  # of such JSON, only this much at a time is put in order
_TEXT_KEYS = ("log", "line", "textPayload", "message", "@message", "msg", "MESSAGE", "traceback", "text")
_TRACEBACK_KEYS = ("exc_info", "exception", "stack_trace", "py_callstack")
_TIME_KEYS = ("timestamp", "@timestamp", "time")
_OPENING = re.compile(r'\s*(\[\s*)*\{\s*"')
_KNOWN_KEY = re.compile(f'"({"|".join([*_TEXT_KEYS, "values", "cells"])})"\\s*[:,]')
_WIDTHS = range(40, 301)
_USUAL_WIDTH = 80
_MAX_PIECES = 100
# These fill the width by design, or by padding.
_ENDS_HERE = re.compile(r"(  |([-=*_#~])\2{3}|[\u2500-\u259f]|(/s|s/\w+|%)\])$")
_BEGINS_A_LINE = re.compile(
    r'\[(rank|default)\d+\]:|  File "|Traceback \(most|\[[EWI][ \d]|[EWI]\d{4} \d\d:|\[?\d{4}-\d\d-\d\d[ T]\d\d:'
    r"|(\w+\.)*[A-Z]\w*Error: "
)


class _Record(NamedTuple):
    time: tuple[int, ...]
    text: str


def is_export(head: str) -> bool:
    return bool(_OPENING.match(head) and _KNOWN_KEY.search(head))


def plain_text(pieces: Iterator[str], name: str) -> Iterator[str]:
    """The records' text, oldest first. What turns out not to be JSON is passed on as it is."""
    start = _take(pieces, _SORTED)
    first, _, rest = start.lstrip().partition("\n")
    if rest.strip() and _parse(first) is not None:
        return _from_lines(itertools.chain([start], pieces))
    text = start + _take(pieces, MAX_DOCUMENT)
    if len(text) > MAX_DOCUMENT:
        raise UsageError(
            f"{name}: is a JSON document over the limit of {MAX_DOCUMENT // 2**20} MB; export it as text or JSON lines"
        )
    document = _parse(text)
    if document is None and _is_cut_short(text):
        raise UsageError(f"{name}: is JSON that is cut short")
    return iter([text if document is None else _in_order(list(_records(document, ())))])


def _take(pieces: Iterator[str], size: int) -> str:
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (size := size - len(piece)) < 0:
            break
    return "".join(taken)


def _parse(text: str) -> object:
    try:
        return json.loads(text) if _OPENING.match(text) else None
    except (ValueError, RecursionError):
        return None


def _from_lines(pieces: Iterator[str]) -> Iterator[str]:
    pending = ""
    while text := _take(pieces, _SORTED):
        *lines, pending = (pending + text).split("\n")
        if len(pending) > _SORTED:
            lines, pending = [*lines, pending], ""
        yield _in_order([record for line in lines for record in _records_of_line(line)])
    yield _in_order(_records_of_line(pending)) if pending else ""


def _records_of_line(line: str) -> list[_Record]:
    return list(_records(_parse(line), ())) or [_Record((), line + "\n")]


def _in_order(records: list[_Record]) -> str:
    """GCP and Loki give the newest first, and Loki gives each stream by itself."""
    if records and all(record.time for record in records):
        if records[0].time > records[-1].time:
            records.reverse()  # so that lines with the same time come out in order too
        records.sort(key=lambda record: record.time)
    return "".join(record.text for record in records)


def _records(node: object, time: tuple[int, ...], depth: int = 0) -> Iterator[_Record]:
    if depth > 20:
        return
    if isinstance(node, list):
        for item in node:
            yield from _records(item, time, depth + 1)
    elif isinstance(node, dict):
        time = next((_time(node[key]) for key in _TIME_KEYS if key in node), time)
        if node.get("field") == "@message":  # CloudWatch Logs Insights
            yield _Record(time, f"{node.get('value')}\n")
        if (text := _text(node)) is not None:
            yield _Record(time, text)
        if isinstance(node.get("values"), list) and "stream" in node:  # Loki's API
            pairs = (pair for pair in node["values"] if isinstance(pair, list) and len(pair) > 1)
            yield from (_Record(_time(pair[0]), f"{pair[1]}".removesuffix("\n") + "\n") for pair in pairs)
        else:
            yield from _records(list(node.values()), time, depth + 1)


def _text(record: dict[str, object]) -> str | None:
    parts = []
    for key in (*_TEXT_KEYS, *_TRACEBACK_KEYS):
        value = record.get(key)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):  # a notebook's output
            value = ("\n" if key == "traceback" else "").join(value)
        if isinstance(value, str):
            parts.append(value.removesuffix("\n"))
    if not parts:
        return None
    if str(record.get("level") or record.get("levelname")).lower() in ("debug", "info", "warn", "warning"):
        parts[0] = f"WARNING {parts[0]}"  # an error that is logged at such a level has been handled
    is_partial = "stream" in record and len(parts[0]) >= 2**14 and not str(record.get("log")).endswith("\n")
    return "\n".join(parts) + ("" if is_partial else "\n")  # Docker cuts long lines


def _time(value: object) -> tuple[int, ...]:
    """A key that sorts both counts since the epoch and ISO dates, whose fractions vary in length."""
    whole, _, fraction = str(value)[:60].partition(".")
    nanoseconds = re.split("[^0-9]", fraction)[0].ljust(9, "0")
    numbers = re.findall("[0-9]+", whole)
    return (*map(int, numbers), int(nanoseconds)) if numbers else ()


def width_of(head: str) -> int | None:
    """The terminal's width, if no line is longer than it and several different ones fill it exactly."""
    lines = head.splitlines()
    width = max(map(len, lines), default=0)
    if width not in _WIDTHS:
        return None
    cut = {
        re.sub(r"\d", "", line)
        for line, following in itertools.pairwise(lines)
        if len(line) == width and _goes_on(line, following)
    }
    return width if len(cut) >= (1 if width == _USUAL_WIDTH else 3) else None


def _goes_on(first: str, following: str) -> bool:
    is_alike = re.sub(r"\d", "0", first[:6]) == re.sub(r"\d", "0", following[:6])
    return bool(following) and not (
        is_alike or _ENDS_HERE.search(first[-8:]) or _BEGINS_A_LINE.match(following)
    )


class Unwrapper:
    def __init__(self, width: int) -> None:
        self._width = width
        self._joins = array("Q")  # for each piece that was joined on, the number of its whole line

    def line_in_file(self, number: int) -> int:
        return number + bisect.bisect_left(self._joins, number)

    def unwrapped(self, pieces: Iterator[str]) -> Iterator[str]:
        number, parts = 0, list[str]()
        for lines in _lines(pieces):
            whole = []
            for line in lines:
                if parts and self._continues(parts, line):
                    parts.append(line)
                    self._joins.append(number)
                    continue
                if parts:
                    whole.append("".join(parts).rstrip() + "\n")
                number, parts = number + 1, [line]
            yield "".join(whole)
        yield "".join(parts)

    def _continues(self, parts: list[str], line: str) -> bool:
        return len(parts[-1]) == self._width and len(parts) < _MAX_PIECES and _goes_on(parts[-1], line)


def _lines(pieces: Iterator[str]) -> Iterator[list[str]]:
    pending = ""
    for piece in pieces:
        *lines, pending = (pending[-(2**20) :] + piece).replace("\r\n", "\n").split("\n")
        yield lines
    yield [pending]


def _is_cut_short(text: str) -> bool:
    """Whether it is good JSON as far as it goes."""
    try:
        json.loads(text, strict=True)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated") or (
            error.msg != "Extra data" and len(text.rstrip()) - error.pos < 6
        )
    except (ValueError, RecursionError):
        pass
    return False
