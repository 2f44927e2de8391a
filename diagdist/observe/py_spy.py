"""`diagdist explain --pid`: the stacks of a job that is already running, through py-spy. It ends nothing."""

import contextlib
import platform
import socket
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from diagdist.blame import results, verdicts
from diagdist.blame.waits import Wait, live_state, waiting_in
from diagdist.errors import UsageError
from diagdist.model.report import UNKNOWN, Collective, Environment, RankState, Report
from diagdist.model.stacks import Stack, with_code
from diagdist.processes import clock, live_stacks

LOOKS, SECONDS_APART = 4, 0.7


def explain_process(pid: int) -> Report:
    began = time.monotonic()
    if not live_stacks.py_spy():
        raise UsageError("--pid needs py-spy; install it with `pip install py-spy`")
    try:
        processes = _ranks(psutil.Process(pid))
    except psutil.Error:
        raise UsageError(f"--pid {pid}: there is no such process, or it belongs to another user") from None
    looks, was_busy = [], Counter[int]()
    for number in range(LOOKS):
        was_busy.update(clock.busy(processes, SECONDS_APART) if number else ())
        found = live_stacks.from_outside(process.pid for process in processes).values()
        looks.append([threads if isinstance(threads, str) else threads[0] for threads in found])
    if all(isinstance(seen, str) for seen in looks[-1]):
        raise UsageError(
            f"--pid {pid}: py-spy cannot read it ({looks[-1][0]}); it may need sudo, or SYS_PTRACE in a container"
        )
    watched = [
        _Watched(process, rank, stacks_seen, is_busy=was_busy[process.pid] > 0)
        for place, (process, rank) in enumerate(processes.items())
        if (stacks_seen := [stack for look in looks if isinstance(stack := look[place], tuple) and stack])
    ]
    watched = [each for each in watched if not each.is_helper]
    spinning = [each.state for each in watched if each.is_spinning]
    is_moving = any(each.is_moving for each in watched)
    result = verdicts.of_short_look([each.state for each in watched], spinning, is_moving)
    environment = Environment(platform.platform(), UNKNOWN, None)
    return results.build_report("explain", [result], environment, time.monotonic() - began)


@dataclass(frozen=True)
class _Watched:
    process: psutil.Process
    rank: int | None
    stacks: Sequence[Stack]  # one for each look
    is_busy: bool

    @property
    def is_helper(self) -> bool:
        return self.rank is None and self.stacks[-1][0].file.endswith("resource_tracker.py")

    @property
    def is_spinning(self) -> bool:
        """On one line at full speed: in a long native call, or in CUDA's wait for the GPU."""
        return self.is_busy and len(set(self.stacks)) == 1

    @property
    def wait(self) -> Wait | None:
        wait = waiting_in(self.stacks[-1])
        if wait and (wait.kind in ("collective", "poll") or not self.is_busy):
            return wait
        if self.is_spinning and _uses_cuda(self.process):
            return wait or Wait(Collective(site=with_code(self.stacks[-1][0])), "maybe")
        return None

    @property
    def is_moving(self) -> bool:
        has_changed_wait = len(set(map(waiting_in, self.stacks))) > 1
        return has_changed_wait or (self.is_busy and not self.wait and not self.is_spinning)

    @property
    def state(self) -> RankState:
        name = f"process {self.process.pid}" if self.rank is None else f"rank {self.rank}"
        process = RankState(process=name, rank=self.rank, host=socket.gethostname())
        return live_state(process, self.stacks[-1], self.wait, self.is_busy)


def _uses_cuda(process: psutil.Process) -> bool:
    """Whether it has mapped the driver's library, which only happens once CUDA is used."""
    with contextlib.suppress(psutil.Error, OSError, AttributeError):  # macOS has no maps
        return any("libcuda.so" in part.path or "nvcuda" in part.path for part in process.memory_maps())
    return False


def _ranks(launcher: psutil.Process) -> dict[psutil.Process, int | None]:
    """The processes that were given a RANK of their own or, if none were, every Python process."""
    family = [launcher, *launcher.children(recursive=True)]
    claimed: dict[psutil.Process, int | None] = {}
    for process in family:
        with contextlib.suppress(psutil.Error, OSError):
            variables = process.environ()
            if (rank := variables.get("RANK") or variables.get("LOCAL_RANK") or "").isdecimal() and int(
                rank
            ) not in claimed.values():
                claimed[process] = int(rank)
    if claimed and 0 not in claimed.values() and "TORCHELASTIC_RUN_ID" not in next(iter(claimed)).environ():
        claimed[launcher] = 0  # Lightning's first rank starts the others
    return claimed or dict.fromkeys(family[1:] or family)
