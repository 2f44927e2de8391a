"""Turn the tracebacks that rich draws in boxes into plain ones."""

import re
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from diagdist.logs import origin
from diagdist.logs.events import MAX_FRAMES

_SIDE, _BOTTOM = "\N{BOX DRAWINGS LIGHT VERTICAL}", "\N{BOX DRAWINGS LIGHT HORIZONTAL}" * 3
STRUCTURE = (f"{_SIDE} /", f"{_SIDE} \u2771", f"\u2570{_BOTTOM}", f"\u2514{_BOTTOM}")
_TOP = re.compile("[\u256d\u250c]\u2500+ Traceback \\(most recent call last\\) \u2500+[\u256e\u2510]")
_END = re.compile("[\u2570\u2514]\u2500+[\u256f\u2518]")
_SOURCE = re.compile(f"(\u2771 +)?\\d+( |$)(?!in )|[{_SIDE}\u256d\u2570\u2771]")
_HEADING = re.compile(r"(.+\.py):(\d+)in(\S+)")  # with its spaces removed, since it can be wrapped anywhere
_MAX_LINES, _MAX_TEXT = 200, 4000


@dataclass
class _Box:
    width: int
    last_line: int
    heading: str = ""  # of the frame that is being drawn
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_FRAMES))
    is_closed: bool = False
    message: str = ""  # the exception under the box, with its line's prefix
    message_line: int = 0
    last_width: int = 0


class Unboxer:
    def __init__(self, take_plain: Callable[[str, int], None]) -> None:
        self._take_plain = take_plain
        self._boxes: dict[Hashable, _Box] = {}  # by writer

    def take(self, line: str, number: int) -> None:
        if not line.isascii() and (top := _TOP.search(line)):
            prefix = line[: top.start()]
            self._close(origin.writer(prefix))
            self._boxes[origin.writer(prefix)] = _Box(len(top[0]), number)
            self._take_plain(f"{prefix}Traceback (most recent call last):", number)
        elif not self._boxes or not self._continues(line, number):
            self._take_plain(line, number)

    def finish(self) -> None:
        for writer in list(self._boxes):
            self._close(writer)

    def _continues(self, line: str, number: int) -> bool:
        writer = origin.writer(line.partition(_SIDE)[0])
        box = self._boxes.get(writer)
        if box is None:
            return False
        gap, box.last_line = number - box.last_line, number
        if box.is_closed:
            is_taken = self._add_to_message(box, line, number, is_next=gap == 1)
        elif _SIDE in line or _END.search(line):
            self._take_inside(box, line, number)
            is_taken = True
        else:  # another process's line, or the exception of a box whose end is missing
            is_taken, box.last_line = False, number - gap
            if gap <= _MAX_LINES:
                return False
        if not is_taken:
            self._close(writer)
        return is_taken

    def _take_inside(self, box: _Box, line: str, number: int) -> None:
        prefix, _, inside = line.partition(_SIDE)
        text = inside.rstrip().removesuffix(_SIDE).strip()
        if text and not _SOURCE.match(text):
            box.heading = (box.heading + text.replace(" ", ""))[:_MAX_TEXT]
            return
        if found := _HEADING.fullmatch(box.heading):
            box.frames.append(f'{prefix}  File "{found[1]}", line {found[2]}, in {found[3]}')
        box.heading, box.is_closed = "", _SIDE not in line

    def _add_to_message(self, box: _Box, line: str, number: int, is_next: bool) -> bool:
        """A line goes on from the one before if its first word would not have fitted there."""
        text = re.sub(r"^\[rank\d+\]: ", "", line)
        if not box.message:
            box.message, box.message_line = line.rstrip(), number
        elif is_next and text.strip() and box.width >= box.last_width >= box.width - len(text.split()[0]) - 1:
            box.message = f"{box.message} {text.strip()}"[:_MAX_TEXT]
        else:
            return False
        box.last_width = len(text.rstrip())
        return True

    def _close(self, writer: Hashable) -> None:
        if box := self._boxes.pop(writer, None):
            for line in filter(None, (*box.frames, box.message)):
                self._take_plain(line, box.message_line or box.last_line)
