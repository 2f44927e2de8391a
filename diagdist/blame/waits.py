"""Tell from a Python stack whether its process waits for other ranks."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Literal

from diagdist.model import stacks
from diagdist.model.report import Collective, Frame, RankState
from diagdist.model.stacks import Stack

RENDEZVOUS = "rendezvous"
JOINING = ("init_process_group", RENDEZVOUS)  # the calls in which ranks first look for each other

_COLLECTIVE_FILE = re.compile(
    r"torch/distributed/"
    r"(distributed_c10d|rendezvous|_functional_collectives|elastic/rendezvous/\w+|elastic/utils/store)\.py$"
)
_MAYBE_FILE = re.compile(r"torch/distributed/(?!elastic|launch|run).*\.py$")
_COMPUTING_FILE = re.compile(
    r"torch/(autograd/(graph|__init__)|nn/parallel/distributed|cuda/(__init__|streams)|_ops)\.py$"
)
_PLUMBING = re.compile(r"/(threading|socket|contextlib|logging/__init__)\.py$|/diagdist/agent/")
_MAYBE_LINE = re.compile(r"\.wait\(|[Ss]tore\b|\.(barrier|rendezvous)\(")
_COMPUTING_LINE = re.compile(r"\.(item|cpu|tolist|numpy)\(\)")


@dataclass(frozen=True)
class Wait:
    call: Collective
    # A "poll" asks again and again. "maybe" is a call such as wait(), which need not be about other ranks.
    # "computing" is one such as backward(), which waits only if a collective is unfinished.
    kind: Literal["collective", "poll", "maybe", "computing"]


def waiting_in(stack: Stack) -> Wait | None:
    """The wait that this stack of a process on this machine shows, if any."""
    frames = list(itertools.dropwhile(lambda frame: _PLUMBING.search(_path(frame)), stack))
    if not frames:
        return None
    in_torch = list(itertools.takewhile(lambda frame: "/torch/" in _path(frame), frames))
    site = stacks.with_code(frames[len(in_torch)]) if len(frames) > len(in_torch) else None
    if in_torch and _COLLECTIVE_FILE.search(_path(frames[0])):
        return Wait(Collective(name=_outermost_call(in_torch), site=site), "collective")
    if in_torch and _MAYBE_FILE.search(_path(frames[0])):
        name = in_torch[-1].function
        return Wait(Collective(name="" if name.startswith("__") else name, site=site), "maybe")
    if in_torch and _COMPUTING_FILE.search(_path(frames[0])):
        name = in_torch[-1].function
        return Wait(Collective(name="" if name.startswith("_") else name, site=site), "computing")
    if in_torch or site is None or len(frames) < len(stack):
        return None
    if _is_polling(site):
        # Without its line, so that every turn of the loop is the same wait.
        return Wait(Collective(name="is_completed", site=replace(site, line=0, code="")), "poll")
    if _MAYBE_LINE.search(site.code):
        return Wait(Collective(site=site), "maybe")
    return Wait(Collective(site=site), "computing") if _COMPUTING_LINE.search(site.code) else None


def is_in_data_loader(stack: Stack) -> bool:
    return any("torch/utils/data/" in _path(frame) for frame in stack)


def live_state(process: RankState, stack: Stack, wait: Wait | None, is_computing: bool = False) -> RankState:
    """The state of a live process on this machine. `process` says which it is."""
    frames = stacks.without_harness(stack) or stack
    shown = stacks.shown_frame(frames) if frames else None
    frames = tuple(stacks.with_code(frame) if frame is shown else frame for frame in frames)
    state = replace(process, frames=frames, stack=stacks.as_text(frames))
    if wait:
        return replace(state, kind="waiting", collective=wait.call)
    return replace(state, kind="running" if is_computing else "idle")


def _path(frame: Frame) -> str:
    return frame.file.replace("\\", "/")


def _outermost_call(frames: list[Frame]) -> str:
    if "elastic" in frames[0].file:
        return RENDEZVOUS
    names = [frame.function for frame in frames if _COLLECTIVE_FILE.search(_path(frame))]
    return next((name for name in reversed(names) if name != "wrapper"), "")


def _is_polling(frame: Frame) -> bool:
    """Whether it is on the line `while not work.is_completed():`, or on the first line of its body."""
    above = stacks.source_line(frame.file, frame.line - 1)
    return bool(
        re.match(r"while .*is_completed\(", frame.code) or re.fullmatch(r"while .*is_completed\(.*:", above)
    )
