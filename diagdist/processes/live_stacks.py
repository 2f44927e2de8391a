"""Take the Python stacks of running processes: from outside with py-spy, and otherwise from their agents."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Collection, Iterable

from diagdist.agent import record
from diagdist.agent.record import Request
from diagdist.model import stacks
from diagdist.model.report import Frame
from diagdist.model.stacks import Stack
from diagdist.processes.records import Records
from diagdist.report.sanitize import one_line

Threads = tuple[Stack, ...]  # the main thread first

MAX_FRAMES = 100  # of a stack that faulthandler has written
_SPY_SECONDS = 20
_SPIES_AT_ONCE = 8
_ANSWER_SECONDS = 2
_SIGNAL_SECONDS = 3
_THREAD_HEADING = re.compile(r"^(?:Current thread|Thread|Stack).*\(most recent call first\):$", re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[a-f][0-9a-f]|u[0-9a-f]{4})")  # how faulthandler writes what is not ASCII


def take(records: Records, pids: Collection[int], may_signal: bool = False) -> dict[int, Threads]:
    """The stacks of those that could be read. Signal only a process that is about to be ended."""
    found = {pid: threads for pid, threads in from_outside(pids).items() if not isinstance(threads, str)}
    found |= _from_agents(records, set(pids) - found.keys())
    if may_signal:
        found |= _by_signal(records, set(pids) - found.keys())
    return found


@functools.cache
def py_spy() -> str | None:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def from_outside(pids: Iterable[int]) -> dict[int, Threads | str]:
    """Each one's stacks, or why there are none. py-spy only reads memory: it neither pauses nor runs anything."""
    waiting, found = list(pids), dict[int, Threads | str]()
    while waiting:
        batch, waiting = waiting[:_SPIES_AT_ONCE], waiting[_SPIES_AT_ONCE:]
        spies = {pid: _start_spy(pid) for pid in batch}
        deadline = time.monotonic() + _SPY_SECONDS
        for pid, spy in spies.items():
            found[pid] = spy if isinstance(spy, str) else _read_spy(spy, pid, deadline)
    return found


def variables(pid: int) -> dict[str, str]:
    """The main thread's local variables, as py-spy shows them. An inner frame's hide an outer one's."""
    spy = _start_spy(pid, "--locals")
    if isinstance(spy, str):
        return {}
    try:
        threads = json.loads(spy.communicate(timeout=_SPY_SECONDS)[0])
        main = next((thread for thread in threads if thread.get("os_thread_id") == pid), threads[-1])
        return {
            each["name"]: each["repr"] or "" for frame in main["frames"][::-1] for each in frame["locals"]
        }
    except (subprocess.TimeoutExpired, ValueError, LookupError, TypeError):
        spy.kill()
        return {}


def _start_spy(pid: int, *flags: str) -> "subprocess.Popen[bytes] | str":
    program = py_spy()
    if program is None:
        return "it is not installed"
    try:
        return subprocess.Popen(
            [program, "dump", "--json", "--nonblocking", *flags, "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        return str(error.strerror)


def _read_spy(spy: "subprocess.Popen[bytes]", pid: int, deadline: float) -> Threads | str:
    try:
        output, errors = spy.communicate(timeout=max(deadline - time.monotonic(), 0.1))
    except subprocess.TimeoutExpired:
        spy.kill()
        return "it did not answer"
    try:
        threads = json.loads(output)[::-1]  # the main thread is the oldest, which comes last
        threads.sort(key=lambda thread: thread.get("os_thread_id") != pid)
        found = tuple(tuple(map(_frame, thread["frames"])) for thread in threads)
    except (ValueError, LookupError, TypeError):
        return one_line((errors or output).decode(errors="replace").partition("\n")[0], 150)
    return found if found and found[0] else "it shows no Python frame"


def _frame(described: dict[str, str | int]) -> Frame:
    function = str(described["name"]).rpartition(".")[2]  # as Python's own stacks have it, without its class
    return Frame(str(described["filename"]), int(described["line"]), function)


def _from_agents(records: Records, pids: Collection[int]) -> dict[int, Threads]:
    serving = [pid for pid in pids if (identity := records.identity(pid)) and identity.thread]
    number = records.ask(Request.STACKS) if serving else 0
    if not number:
        return {}

    def has_answered(pid: int) -> bool:
        identity = records.identity(pid)
        return identity is not None and identity.stacks_answered == number

    return _dumps(records, _wait_for(has_answered, serving, _ANSWER_SECONDS))


def _by_signal(records: Records, pids: Collection[int]) -> dict[int, Threads]:
    """For native code that keeps the GIL. It can make a call fail with EINTR, or crash a thread that runs."""
    if sys.platform == "win32":
        return {}
    else:
        signalled = []
        for pid in pids:
            identity = records.identity(pid)
            if identity and identity.takes_signal:
                with contextlib.suppress(OSError):
                    os.truncate(records.path(pid, record.STACKS), 0)
                    os.kill(pid, signal.SIGURG)
                    signalled.append(pid)
        answered = _wait_for(lambda pid: bool(records.text(pid, record.STACKS)), signalled, _SIGNAL_SECONDS)
        if answered:
            time.sleep(0.1)  # a stack is written in many pieces
        return _dumps(records, answered)


def _wait_for(has_answered: Callable[[int], bool], pids: Collection[int], seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    while not all(map(has_answered, pids)) and time.monotonic() < deadline:
        time.sleep(0.03)
    return list(filter(has_answered, pids))


def _dumps(records: Records, pids: Iterable[int]) -> dict[int, Threads]:
    found = {}
    for pid in pids:
        text = _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), records.text(pid, record.STACKS))
        parts = _THREAD_HEADING.split(text)[:0:-1]  # the main thread is listed last
        if parts and not text.endswith("\n..."):  # with over 100 threads, it leaves the main one out
            found[pid] = tuple(stacks.parse(f"{stacks.DUMP_HEADING}\n{part}") for part in parts)
    return found
