"""Stream a log, hand the few lines that are worth parsing to the parser, and see how it ends.

Every pattern has some literal text that a match must contain, and a prefilter looks only for that.
"""

import bisect
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from diagdist.causes import matching
from diagdist.causes.literals import LiteralSearch, shapes_of
from diagdist.logs import launches
from diagdist.logs.parser import STRUCTURE, Parser

MAX_LINE = 4000  # of a longer line, only this much on each side of a literal is read
_FOLLOWING = re.compile(rb"(?:[^\n]*\n?){9}")  # the rest of a line, and eight more
_TAIL_BYTES = 2**14  # of a stretch with nothing to parse, only so much is searched for progress

_ERROR = re.compile(r"\b(?:ERROR|CRITICAL)\b|^\[?E\d{3,4} \d|: error: ")
_STARTING = re.compile(
    r"NCCL INFO (?:Bootstrap|NET/|Channel|Trees|Ring|Using network|cudaDriverVersion|Setting affinity|P2P"
    r"|NVLS|NCCL_\w+ set by|threadThresholds|.*Init START)|NCCL version \d|is using nccl=="
)
_OVERLAP = 1000  # kept when a long line is cut
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()  # in a log that was copied off a web page


class Prefilter:
    def __init__(self, texts: Iterable[str]) -> None:
        self._literals = LiteralSearch(sorted(set(texts)))

    def may_match(self, chunk: bytes) -> bool:
        """For a chunk that has not been cleaned, which takes longer than this."""
        return bool(self._literals.candidates_in(_cleaned(shapes_of(chunk))))

    def passages(self, chunk: bytes) -> Iterator[tuple[int, int]]:
        """In order, the ranges that hold each line with a literal, the line before and a few after."""
        hits, start, end, number = self._literals.positions_in(chunk), 0, 0, 0
        while number < len(hits):
            hit = hits[number]
            if hit >= end:
                floor = max(hit - MAX_LINE, 0)
                first = chunk.rfind(b"\n", floor, max(chunk.rfind(b"\n", floor, hit), 0)) + 1 or floor
                if first > end:
                    yield start, end
                    start = first
            following = _FOLLOWING.match(chunk, hit, hit + MAX_LINE)
            end = max(end, following.end() if following else 0)
            # Of the hits that this passage has taken in, only the last can make it longer.
            number = max(bisect.bisect_left(hits, end, number) - 1, number + 1)
        yield start, end


class Ending(NamedTuple):
    in_nccl_start: str  # the last line, if it is one that NCCL prints as it starts
    last_line: int
    last_error: str  # the last line at the level ERROR, if no progress follows it
    has_only_nccl: bool  # as NCCL_DEBUG_FILE has, also for a job that ran well


def _read_ending(tail: bytes, line_count: int, progress: int) -> Ending:
    """`tail` is the end of a log that has this many lines, and whose last progress is at that line."""
    lines = tail.decode(errors="replace").removesuffix("\n").split("\n")
    numbered = [
        (line_count - back, line.strip()) for back, line in enumerate(reversed(lines)) if line.strip()
    ]
    last_number, last = numbered[0] if numbered else (0, "")
    is_starting = not progress and _STARTING.search(last[:1000]) and "error" not in last
    has_only_nccl = all("NCCL" in line for _, line in numbered)
    error = next((line for number, line in numbered if number > progress and _ERROR.search(line[:200])), "")
    return Ending(last if is_starting else "", last_number, error, has_only_nccl)


@functools.cache
def _prefilter(matcher: matching.Matcher) -> Prefilter:
    return Prefilter([*matcher.literals, *STRUCTURE])


def _cleaned(chunk: bytes) -> bytes:
    """Splitting and joining is faster than `sub`."""
    if b"\x1b" in chunk:
        chunk = b"".join(_COLOUR.split(chunk))
    return chunk.replace(_NO_BREAK_SPACE, b" ") if _NO_BREAK_SPACE[1:] in chunk else chunk


class Reader(Parser):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.size = self.lines = 0
        self.is_cut_short = False  # the file is, and not only the job
        self.line_in_file: Callable[[int], int] = int  # differs where wrapped lines were joined
        self._pending, self._is_in_passage, self._tail = b"", False, b""

    @property
    def ending(self) -> Ending:
        return _read_ending(self._tail, self.lines, max(self.launch.progress_line, self.launch.completed_at))

    def feed(self, data: bytes) -> None:
        self.size += len(data)
        data = self._pending + data
        cut = data.rfind(b"\n") + 1
        is_long = len(data) - cut > MAX_LINE
        self._pending = data[-_OVERLAP:] if is_long else data[cut:]
        if is_long or cut:
            self._read(data if is_long else data[:cut])

    def close(self) -> None:
        if self._pending:
            self.feed(b"\n")
        self.finish(self.lines)

    def _read(self, chunk: bytes) -> None:
        prefilter = _prefilter(matching.for_jobs())
        if b"\x1b" in chunk and not (self._is_in_passage or prefilter.may_match(chunk)):
            passages = [(0, 0)]
        else:
            chunk = _cleaned(chunk)
            passages = list(prefilter.passages(chunk))
        self._tail = (self._tail + _cleaned(chunk[-_TAIL_BYTES:]))[-_TAIL_BYTES:]
        if self._is_in_passage:  # it ran off the end of the last chunk
            passages[0] = 0, max(passages[0][1], chunk.rfind(b"\n", 0, MAX_LINE) + 1)
        done = 0
        for start, end in passages:
            if (start := max(start, done)) < end:
                self._skip(chunk, done, start)
                self._parse(chunk[start:end].decode(errors="replace"))
                self.lines += chunk.count(b"\n", start, end)
                done = end
        self._skip(chunk, done, len(chunk))
        self._is_in_passage = done == len(chunk)

    def _skip(self, chunk: bytes, start: int, end: int) -> None:
        """Of lines that have nothing to parse, only their size and their last progress count."""
        self.lines += chunk.count(b"\n", start, end)
        self.launch.output += end - start
        lines = _cleaned(chunk[max(start, end - _TAIL_BYTES) : end]).decode(errors="replace").split("\n")
        numbered = list(enumerate(lines, self.lines + 2 - len(lines)))
        for number, line in reversed(numbered):
            if figures := launches.figures_of(line):
                self.take_progress(figures, number)
                return
        for number, line in numbered:
            for piece in line.split("\r") if " [" in line else ():
                self.launch.note_bar(piece, number)

    def _parse(self, passage: str) -> None:
        for number, line in enumerate(passage.split("\n"), self.lines + 1):
            if line and len(line) <= MAX_LINE and "\r" not in line:
                self.take(line, number)
                continue
            for piece in line.split("\r"):  # a progress bar redraws itself within a line
                for start in range(0, len(piece), MAX_LINE):
                    self.take(piece[start : start + MAX_LINE + _OVERLAP], number)
