"""Python stacks: the one parser, the one filter, and the choice of frames worth showing."""

import itertools
import linecache
import os
import re
import textwrap
from collections.abc import Iterable
from dataclasses import replace

from diagdist.model.report import Excerpt, Frame

Stack = tuple[Frame, ...]  # innermost first

FRAME = re.compile(r'File "(?P<file>[^"\n]{1,1000})", line (?P<line>\d{1,9})(?:,? in (?P<function>\S+))?')
# On Windows, faulthandler also reports exceptions that are then handled. It gives those only a code.
CRASH_HEADING = re.compile(r"(?:Fatal Python error|Windows fatal exception: (?!code)).*")
_TRACEBACK = re.compile(
    r"^(?P<tag>(?:\[rank\d+\]: )?)Traceback \(most recent call last\):\n(?:(?P=tag)  .*\n)+", re.MULTILINE
)
DUMP_HEADING = "most recent call first"
_EXTENSION_LIST = re.compile(r"^Extension modules: .*\n?", re.MULTILINE)
# These only say how diagdist, pytest or the import system got to the code that matters.
_HARNESS_FILE = re.compile(
    r"[\\/](_pytest|pluggy|xdist|execnet)[\\/]|[\\/]bin[\\/]py\.?test$|[\\/]runpy\.py$|^<frozen "
    r"|diagdist[\\/](agent|processes|testing)[\\/]"
)
_WRAPPER_FILE = re.compile(
    r"c10d_logger\.py$|[\\/]_contextlib\.py$|[\\/]torch[\\/]nn[\\/]modules[\\/]module\.py$"
)
_STANDARD_WAIT = re.compile(r"[\\/](selectors|threading|connection|queues?)\.py$")
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_TORCH_FILE = re.compile(r"(-packages|pytorch)[\\/]torch[\\/]|^torch[\\/]")
_LIBRARY_FILE = re.compile(r"-packages|[\\/]lib(64)?[\\/]python|\\[Ll]ib\\|^<")
_LINES_BEFORE, _LINES_AFTER = 2, 1  # of an excerpt


def parse(text: str) -> Stack:
    """The frames of a traceback or of a dump by faulthandler.

    Of a chain of exceptions it takes the last. Of a dump it takes the thread that crashed, or else the main
    thread, which is listed last.
    """
    if DUMP_HEADING not in text:
        return _frames(text.rpartition("Traceback (most recent call last)")[2])[::-1]
    if CRASH_HEADING.search(text) and "Current thread" in text:
        crashed = _frames(text.rpartition("Current thread")[2].partition("\n\n")[0])
        if without_harness(crashed):
            return crashed
    return _frames(text.rpartition(DUMP_HEADING)[2])


def _frames(text: str) -> Stack:
    return tuple(
        Frame(found["file"], int(found["line"]), found["function"] or "?") for found in FRAME.finditer(text)
    )


def as_text(stack: Stack) -> str:
    lines = [f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in stack]
    return "\n".join([f"Stack ({DUMP_HEADING}):", *lines]) if lines else ""


def without_harness(stack: Iterable[Frame]) -> Stack:
    return tuple(frame for frame in stack if not _HARNESS_FILE.search(frame.file))


def text_without_harness(text: str) -> str:
    """Some output without the harness's frames, the source lines under them, and faulthandler's list of modules."""
    kept, is_dropping = [], False
    for line in _EXTENSION_LIST.sub("", text).splitlines():
        if found := FRAME.match(line.lstrip()):
            is_dropping = bool(_HARNESS_FILE.search(found["file"]))
        elif not line.startswith("    "):
            is_dropping = False
        if not is_dropping:
            kept.append(line)
    return "\n".join(kept).strip("\n")


def without_repeats(output: str, shown: Iterable[str]) -> str:
    """The output with each traceback cut down to its exception if it has come before, or is among those shown."""
    seen = {_frames(block[0]) for text in shown for block in _TRACEBACK.finditer(text)}

    def once(block: re.Match[str]) -> str:
        frames = _frames(block[0])
        is_new = frames not in seen
        seen.add(frames)
        return block[0] if is_new else f"{block['tag']}(the same traceback as above)\n"

    return _TRACEBACK.sub(once, output)


def text_after_frames(text: str) -> str:
    """The exception at the end of a traceback."""
    end = max((frame.end() for frame in FRAME.finditer(text)), default=0)
    lines = text[end:].splitlines()[1:]
    return "\n".join(itertools.dropwhile(lambda line: line.startswith("    "), lines)).strip()


def is_torch(frame: Frame) -> bool:
    return bool(_TORCH_FILE.search(frame.file))


def own_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code, or else the innermost outside torch."""
    outside = [frame for frame in without_harness(stack) if not is_torch(frame)]
    return next(filter(is_own_code, outside), outside[0] if outside else None)


def shown_frame(stack: Stack) -> Frame:
    """The one frame that best says where a process is: the user's innermost function, if there is one."""
    own = [frame for frame in stack if is_own_code(frame)]
    return next((frame for frame in own if frame.function not in _COMPREHENSIONS), (own or stack)[0])


def is_own_code(frame: Frame) -> bool:
    return not _LIBRARY_FILE.search(frame.file) and not _HARNESS_FILE.search(frame.file)


def source_line(file: str, line: int) -> str:
    """Only for a process on this machine: a path from a log or from another node is never opened."""
    return linecache.getline(file, line).strip()[:200] if file.endswith(".py") else ""


def with_code(frame: Frame) -> Frame:
    return replace(frame, code=source_line(frame.file, frame.line))


def excerpt(frame: Frame) -> Excerpt | None:
    """A frame's line with its neighbours. Like `source_line`, it is only for a process on this machine."""
    if not source_line(frame.file, frame.line):
        return None
    first = max(frame.line - _LINES_BEFORE, 1)
    lines = linecache.getlines(frame.file)[first - 1 : frame.line + _LINES_AFTER]
    text = textwrap.dedent("".join(lines).expandtabs(4))
    return Excerpt(first, tuple(line.rstrip()[:200] for line in text.rstrip().split("\n")))


def has_changed_since(file: str, moment: float) -> bool:
    try:
        return os.stat(file).st_mtime > moment
    except (OSError, ValueError):
        return True


def telling_frames(stack: Stack, limit: int) -> Stack:
    """The innermost frame, the call by which the user's code entered a library, and the user's own frames."""
    stack = tuple(frame for frame in stack if not _WRAPPER_FILE.search(frame.file)) or stack
    own = [number for number, frame in enumerate(stack) if is_own_code(frame)]
    if not own:
        return stack[:limit]
    chosen = sorted({0, max(own[0] - 1, 0), *own})
    if _STANDARD_WAIT.search(stack[0].file) and own[0] > 1:
        chosen.remove(0)  # that it is in select() or a lock says nothing
    return tuple(stack[number] for number in chosen[:limit])


def describe(frame: Frame) -> str:
    return f"{re.sub(r'^.*-packages.', '', frame.file)}:{frame.line} in {frame.function}"
