"""Read a Python stack: is it waiting in a collective, and which processes share it?"""

import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from diagdist.report.model import Evidence


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # innermost first

_COLLECTIVE_FILE = re.compile(
    r"torch/distributed/(distributed_c10d|rendezvous|_functional_collectives|elastic/rendezvous/\w+|elastic/utils/store)\.py$"
)
_MAYBE_FILE = re.compile(
    r"torch/(autograd/(graph|__init__)|nn/parallel/distributed|cuda/(__init__|streams)|distributed/(?!elastic|launch|run).*)\.py$"
)
_PLUMBING = re.compile(r"/(threading|socket|contextlib|logging/__init__)\.py$|diagdist_agent\.py$")
_MAYBE_LINE = re.compile(r"\.wait\(|[Ss]tore\b|\.(barrier|rendezvous)\(|\.(item|cpu|tolist|numpy)\(\)")
_DUMPED_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


@dataclass(frozen=True)
class Wait:
    call: str
    site: Frame | None  # where the call was made
    # "maybe" is a call such as backward(), which waits or computes. A "poll" asks again and again.
    kind: Literal["collective", "poll", "maybe"]


def waiting_in(stack: Stack) -> Wait | None:
    frames = [frame._replace(file=frame.file.replace("\\", "/")) for frame in stack]
    frames = frames[
        next((n for n, frame in enumerate(frames) if not _PLUMBING.search(frame.file)), len(frames)) :
    ]
    if not frames:
        return None
    inside = next((n for n, frame in enumerate(frames) if "/torch/" not in frame.file), len(frames))
    site = frames[inside] if inside < len(frames) else None
    if _COLLECTIVE_FILE.search(frames[0].file):
        names = [
            f.function for f in frames[:inside] if _COLLECTIVE_FILE.search(f.file) and f.function != "wrapper"
        ]
        return Wait(
            "the rendezvous" if "elastic" in frames[0].file else f"{(names or ['a collective'])[-1]}()",
            site,
            "collective",
        )
    if _MAYBE_FILE.search(frames[0].file):
        return Wait(f"{frames[inside - 1].function}()", site, "maybe")
    if inside or len(frames) < len(stack):
        return None
    if _is_polling(frames[0]):
        return Wait("a loop over is_completed()", frames[0]._replace(line=0), "poll")
    line = source_line(frames[0])
    return Wait(f"`{line}`", site, "maybe") if _MAYBE_LINE.search(line) else None


def _is_polling(frame: Frame) -> bool:
    """On the line `while not work.is_completed():`, or on the first line of its body."""
    above, here = (source_line(frame._replace(line=frame.line - up)) for up in (1, 0))
    return bool(
        re.match(r"while .*is_completed\(", here) or re.fullmatch(r"while .*is_completed\(.*:", above)
    )


def source_line(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()[:200] if frame.file.endswith(".py") else ""


def from_dump(text: str) -> Stack:
    """The main thread, which is last, of faulthandler's latest dump."""
    return tuple(
        Frame(file, int(line), name)
        for file, line, name in _DUMPED_FRAME.findall(text.rpartition("most recent call first")[2])
    )


def as_text(stack: Stack) -> str:
    lines = [
        f'  File "{f.file}", line {f.line} in {f.function}'
        for f in stack
        if not f.file.endswith("diagdist_agent.py")
    ]
    return "\n".join(["Stack (most recent call first):", *lines]) if stack else ""


def evidence(name: str, rank: int | None, stack: Stack, wait: Wait | None) -> Evidence:
    if wait:
        return Evidence(name, rank, f"waits in {wait.call}", stack=as_text(stack))
    line = source_line(stack[0]) if stack else ""
    doing = f"in `{line}`" if line else f"in {stack[0].function}()" if stack else "not answering"
    return Evidence(name, rank, f"is {doing}", stack=as_text(stack))


def story(items: Sequence[Evidence]) -> str:
    """Who waits where, then the odd ones out."""
    groups: dict[str, list[Evidence]] = {}
    for item in sorted(
        items, key=lambda item: (not item.stage.startswith("waits"), item.rank is None, item.rank)
    ):
        groups.setdefault(item.stage, []).append(item)
    parts = []
    for stage, members in list(groups.items())[:4]:
        who = ", ".join(member.process for member in members[:4]) + (
            f" and {len(members) - 4} more" if len(members) > 4 else ""
        )
        parts.append(
            f"{who} {re.sub('^waits', 'wait', re.sub('^is', 'are', stage)) if len(members) > 1 else stage}"
        )
    return "; ".join(parts)
