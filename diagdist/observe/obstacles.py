"""What holds up a process that stands still, as its stacks and the kernel show it."""

import ast
import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from diagdist.model import stacks
from diagdist.model.report import Obstacle
from diagdist.model.stacks import Stack
from diagdist.processes import live_stacks, trees
from diagdist.processes.live_stacks import Threads

_OUTERMOST = (
    "<module>",
    "_run_module_as_main",
    "_bootstrap",
    "_find_and_load",
)  # of a program that has not ended
_STORE_CALL = re.compile(r"([\w.]+)\.(?:get|wait|multi_get)\(")
_SERVES = re.compile(r":(serve_forever|wait_for_termination)$|/socket\.py:accept$|/(uvicorn|tornado)/")
_LISTENS = re.compile(r"/(asyncio|uvloop|zmq)/")
_HOST_WAIT_FILE = re.compile(r"/(threading|queues?|selectors|socket|ssl|subprocess|connection)\.py$")
_HOST_WAIT_LINE = re.compile(r"\b(sleep|input|pause|acquire)\(")
_LOCK_LINE = re.compile(r"(?m)^\d+: +(-> )?\w+ +\w+ +\w+ +(-?\d+) \w+:\w+:(\d+) ")


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A process that stands still."""

    process: psutil.Process
    threads: Threads
    rank_of: Callable[[int], int | None]  # of any process, by its id
    uses_gpu: bool = False
    lingering: Sequence[str] = ()  # the functions of the threads that Python waits for at exit

    @property
    def stack(self) -> Stack:
        return self.threads[0] if self.threads else ()


def find(subject: Subject) -> Obstacle | None:
    for look in (_in_kernel, _file_lock, _build_lock, _store_key, _exit, _requests, _device):
        with contextlib.suppress(psutil.Error, OSError):
            if obstacle := look(subject):
                return obstacle
    return None


def telling_stack(subject: Subject, obstacle: Obstacle | None) -> Stack:
    """The stack that shows why it stands still, which need not be the main thread's."""
    others = subject.threads[1:]
    if obstacle and obstacle.kind == "exit":
        if obstacle.name == "a child process":
            children = live_stacks.from_outside(child.pid for child in trees.descendants([subject.process]))
            others = tuple(each[0] for each in children.values() if not isinstance(each, str))
        else:
            wanted = ["_feed"] if obstacle.name.endswith("queue") else subject.lingering
            for stack in others:
                if any(frame.function in wanted for frame in stack):
                    return stack
        if obstacle.name:
            return next(filter(_has_own_code, others), subject.stack)
    return subject.stack


def _has_own_code(stack: Stack) -> bool:
    return any(map(stacks.is_own_code, stack))


def _places(stack: Stack) -> list[str]:
    return [f"{frame.file}:{frame.function}".replace("\\", "/") for frame in stack]


def _in_kernel(subject: Subject) -> Obstacle | None:
    status = subject.process.status()
    if status == psutil.STATUS_STOPPED:
        return Obstacle(kind="stopped", name=f"process {subject.process.pid}")
    if status == psutil.STATUS_TRACING_STOP:
        return Obstacle(kind="debugger")
    if status == psutil.STATUS_DISK_SLEEP:
        function = ""
        with contextlib.suppress(OSError):
            function = Path(f"/proc/{subject.process.pid}/wchan").read_text().strip("0\n")
        return Obstacle(kind="disk", name=function)
    return None


def _file_lock(subject: Subject) -> Obstacle | None:
    """The kernel lists those that block on a lock. The filelock package asks again and again instead."""
    pid, path = subject.process.pid, ""
    locks = _LOCK_LINE.findall(Path("/proc/locks").read_text())
    inode = next((int(inode) for waits, owner, inode in locks if waits and int(owner) == pid), None)
    if inode is not None:
        path = next((file.path for file in subject.process.open_files() if _inode(file.path) == inode), "")
    elif any("/filelock/" in place for place in _places(subject.stack[:1])):
        path = _text(live_stacks.variables(pid), "lock_filename")
        inode = _inode(os.path.join(subject.process.cwd(), path)) if path else None
    else:
        return None
    holders = [int(owner) for waits, owner, each in locks if not waits and int(each) == inode]
    holders.sort(key=lambda holder: holder == pid)
    if not holders or holders[0] <= 0:  # on another machine, or in another container
        return Obstacle(kind="lock", name=path)
    rank = next((rank for rank in map(subject.rank_of, trees.lineage(holders[0])) if rank is not None), None)
    return Obstacle(kind="lock", name=path, holder=rank, holder_pid=holders[0])


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _build_lock(subject: Subject) -> Obstacle | None:
    if not any(place.endswith("torch/utils/file_baton.py:wait") for place in _places(subject.stack[:1])):
        return None
    folder = _text(live_stacks.variables(subject.process.pid), "build_directory")
    return Obstacle(kind="build-lock", name=folder and os.path.join(folder, "lock"))


def _store_key(subject: Subject) -> Obstacle | None:
    if not subject.stack or stacks.is_torch(subject.stack[0]):
        return None
    code = stacks.with_code(subject.stack[0]).code
    call = _STORE_CALL.search(code)
    if call is None:
        return None
    variables = live_stacks.variables(subject.process.pid)
    if "store" not in call[1].lower() and "Store at " not in variables.get(call[1], ""):
        return None
    return Obstacle(kind="store-key", name=_first_argument(code[call.start() :], variables))


def _first_argument(call: str, variables: Mapping[str, str]) -> str:
    """Its value, as far as the variables show it, and otherwise its source."""

    def value(node: ast.expr) -> str:
        match node:
            case ast.Constant():
                return str(node.value)
            case ast.Name() if node.id in variables:
                return variables[node.id].strip("[]").replace('"', "")
            case ast.List():
                return ", ".join(map(value, node.elts))
            case ast.JoinedStr():
                return "".join(map(value, node.values))
            case ast.FormattedValue(format_spec=None):
                return value(node.value)
        return f"{{{ast.unparse(node)}}}"

    for end in re.finditer(r"\)", call):
        with contextlib.suppress(SyntaxError, ValueError):
            parsed = ast.parse(call[: end.end()], mode="eval").body
            if isinstance(parsed, ast.Call) and parsed.args:
                return value(parsed.args[0])
    return ""


def _text(variables: Mapping[str, str], name: str) -> str:
    shown = variables.get(name, "")
    return shown[1:-1] if shown.startswith('"') else ""


def _exit(subject: Subject) -> Obstacle | None:
    places = _places(subject.stack)
    if any(place.endswith("/queues.py:_finalize_join") for place in places):
        return Obstacle(kind="exit", name="the unread items of a multiprocessing queue")
    if any(place.endswith("/threading.py:_shutdown") for place in places):
        return Obstacle(kind="exit", name="a thread")
    if any(place.endswith("/multiprocessing/util.py:_exit_function") for place in places):
        return Obstacle(kind="exit", name="a child process")
    is_whole = 0 < len(places) < live_stacks.MAX_FRAMES
    return Obstacle(kind="exit") if is_whole and subject.stack[-1].function not in _OUTERMOST else None


def _requests(subject: Subject) -> Obstacle | None:
    main = _places(subject.stack)
    is_serving = any(map(_SERVES.search, main)) or any(map(_LISTENS.search, main[:2]))
    if not any("/torch/" in place for place in main[:6] if "/elastic/" not in place):
        for places in map(_places, subject.threads[1:]):
            is_plumbing = any("/multiprocessing/" in place for place in places)
            is_serving |= any(map(_SERVES.search, places)) and not is_plumbing
    return Obstacle(kind="requests") if is_serving else None


def _device(subject: Subject) -> Obstacle | None:
    """Any line may wait for a GPU that is at work, and use no processor meanwhile."""
    if not subject.uses_gpu:
        return None
    for frame in subject.stack[:1]:
        if _HOST_WAIT_FILE.search(frame.file) or _HOST_WAIT_LINE.search(stacks.with_code(frame).code):
            return None
    return Obstacle(kind="device")
