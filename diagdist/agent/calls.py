"""Count a rank's calls to its process groups and, on request, describe them."""

from __future__ import annotations

import binascii
import contextlib
import ctypes
import gc
import itertools
import json
import operator
import os
import sys
import threading
import zlib
from collections import deque
from dataclasses import dataclass
from time import time
from types import CodeType, FrameType
from typing import Any, Callable

from . import taps
from .record import Call, Counters, History, Status

C10D = "torch.distributed.distributed_c10d"
MAX_FRAMES = 60
_NATIVE = "torch._C._distributed_c10d"
_C10D_FILE = f"torch{os.sep}distributed{os.sep}distributed_c10d.py"
_COLLECTIVES = ("all_", "barrier", "monitored_barrier", "broadcast", "reduce", "gather", "scatter")
_COUNTING_BACKENDS = ("gloo", "nccl", "xccl", "ucc", "_wrapper")  # others raise an error when they are asked
# What the releases of torch call the peer's rank within the group.
_PEER_NAMES = ("group_dst", "group_src", "group_dst_rank", "group_src_rank", "dst", "src")
_CAPTURE_MODE_RELAXED = 2
_CAPTURES_KEPT, _ROOTS_KEPT = 200, 64


class Messages:
    """The sends to one peer, or the receives from it, and the last of them."""

    count = 0
    time: float
    shape: Any
    dtype: Any
    is_cuda: bool
    stack: list[tuple[CodeType, int]]


@dataclass
class _Recorder:
    read_status: Callable[[], bytes]
    take_entries: Callable[[], bytes]


class Calls:
    def __init__(self) -> None:
        self.messages: dict[tuple[int, str, int | None], Messages] = {}  # by the group's id, kind and peer
        self.dumping_thread: int | None = None
        self._captures: deque[tuple[float, float]] = deque(maxlen=_CAPTURES_KEPT)
        self._roots: deque[tuple[float, str, int, int]] = deque(maxlen=_ROOTS_KEPT)
        self._open_captures: dict[int, float] = {}
        self._has_tapped_graphs = False

    def tap(self) -> None:
        """Note what the recorder leaves out: gloo's messages, and roots. Call this once c10d is imported."""
        listeners = {name: self._message_counter(name[:4]) for name in ("send", "recv", "recv_anysource")}
        listeners.update(
            {name: self._root_keeper(name) for name in ("broadcast", "reduce", "gather", "scatter")}
        )
        for name, listener in listeners.items():
            taps.hide_from_dynamo(listener)
            taps.on_method(group_class(), name, listener)

    def tap_graphs(self) -> None:
        graph_class = getattr(sys.modules.get("torch.cuda"), "CUDAGraph", None)
        if graph_class and not self._has_tapped_graphs:
            self._has_tapped_graphs = True
            taps.on_method(graph_class, "capture_begin", self._begin_capture)
            taps.on_method(graph_class, "capture_end", self._end_capture)

    def _message_counter(self, kind: str) -> taps.Listener:
        # It calls no other Python function, which an older torch.compile would try to compile.
        def count(group: object, caller: FrameType) -> None:
            if not caller.f_code.co_filename.endswith(_C10D_FILE):
                return
            values, peer = caller.f_locals, None
            for name in _PEER_NAMES:
                if peer is None:
                    peer = values.get(name)
            stack: list[tuple[CodeType, int]] = []
            frame: FrameType | None = caller
            while frame is not None and len(stack) < MAX_FRAMES:
                stack.append((frame.f_code, frame.f_lineno or 0))
                frame = frame.f_back
            key, tensor = (id(group), kind, peer), values["tensor"]
            last = self.messages.get(key) or Messages()
            last.count, last.time, last.stack = last.count + 1, time(), stack
            last.shape, last.dtype, last.is_cuda = tensor.shape, tensor.dtype, tensor.is_cuda
            self.messages[key] = last

        return count

    def _root_keeper(self, name: str) -> taps.Listener:
        def keep(group: object, caller: FrameType) -> None:
            if caller.f_code.co_filename.endswith(_C10D_FILE):
                self._roots.append((time(), name, id(group), caller.f_locals["opts"].rootRank))

        return keep

    def _begin_capture(self, graph: object, _: FrameType) -> None:
        self._open_captures[id(graph)] = time()

    def _end_capture(self, graph: object, _: FrameType) -> None:
        self._captures.append((self._open_captures.pop(id(graph)), time()))

    def count(self) -> Counters:
        """Read plain numbers, which takes no lock and makes no call to a GPU."""
        counters = Counters(messages=sum(each.count for each in list(self.messages.values())))
        for group, name in table("pg_names").items():
            if not is_gloo(group) and _has_started_gpu():
                counters.uses_gpu = True
            for backend_name, number in sequence_numbers(group).items():
                counters.collectives[f"{name} {backend_name}"] = number
        return counters

    def status(self, uses_gpu: bool) -> Status:
        """Only for a rank that has stood still: torch reads its recorder's table of groups without a lock."""
        status = Status(completed=0, is_pending=False, is_recorded=False)
        for name, recorder in _recorders().items():
            for group in _groups_in(recorder):
                enqueued = int(group["last_enqueued_collective"])
                completed = int(group["last_completed_collective"])
                status.completed += completed
                status.is_pending |= enqueued != completed
                # With TORCH_NCCL_BLOCKING_WAIT, NCCL's numbers stay at -1.
                status.is_recorded |= enqueued >= 0 and (name != "gloo") == uses_gpu
        return status

    def history(self, counters: Counters, status: Status, has_failed: bool) -> History | None:
        """None if it is not safe to take now."""
        if self._open_captures or default_group() is None:
            return None
        dumps = []
        for name, recorder in _recorders().items():
            # With TORCH_NCCL_BLOCKING_WAIT nothing is counted, and an old entry has the state of the newest.
            is_counting = any(int(group["last_enqueued_collective"]) >= 0 for group in _groups_in(recorder))
            if is_counting and (name == "gloo" or _prepare_thread_for_gpu()):
                dumps.append(binascii.b2a_base64(zlib.compress(self._take_entries(recorder))).decode())
        groups = _describe_groups()
        names = {id(group): name for group, name in table("pg_names").items()}
        return History(
            rank=default_group().rank(),
            issued=counters.issued,
            completed=status.completed,
            uses_gpu=counters.uses_gpu,
            has_failed=has_failed,
            dumps=dumps,
            groups=groups,
            messages=self._describe_messages(groups, names),
            roots=[(at, name, names[key], root) for at, name, key, root in list(self._roots) if key in names],
            captures=list(self._captures),
            call=_current_call(),
            handling=_handled_exception(),
        )

    def _take_entries(self, recorder: _Recorder) -> bytes:
        self.dumping_thread = threading.get_ident()
        try:
            return recorder.take_entries()
        finally:
            self.dumping_thread = None

    def _describe_messages(
        self, groups: dict[str, tuple[str, list[int]]], names: dict[int, str]
    ) -> list[Call]:
        described = []
        for (group_id, kind, peer), last in list(self.messages.items()):
            if group_id not in names:
                continue
            _, members = groups[names[group_id]]
            if peer is not None and peer not in range(len(members)):  # torch has refused that call
                continue
            call = Call(
                name=kind,
                group=names[group_id],
                stack=[(code.co_filename, line, code.co_name) for code, line in last.stack],
                shape=list(last.shape),
                dtype=str(last.dtype),
                is_cuda=last.is_cuda,
                peer=None if peer is None else members[peer],
                count=last.count,
                time=last.time,
            )
            described.append(call)
        return described


def c10d() -> Any:
    return sys.modules.get(C10D)


def group_class() -> Any:
    return sys.modules[_NATIVE].ProcessGroup


def default_group() -> Any:
    return getattr(getattr(c10d(), "GroupMember", None), "WORLD", None)


def table(name: str) -> dict[Any, Any]:
    """One of c10d's tables of groups. Before torch 2.0 they were variables of the module."""
    world = getattr(c10d(), "_world", None)
    return dict(getattr(world, name) if world else getattr(c10d(), f"_{name}", {}))


def _backends(group: Any) -> dict[str, Any]:
    """A group's backends by name. Before torch 2.0, and for a group written in Python, it is its own."""
    backends = [group._get_backend(device) for device in getattr(group, "_device_types", ())] or [group]
    return {type(each).__name__.replace("ProcessGroup", "").lower(): each for each in backends}


def sequence_numbers(group: Any) -> dict[str, int]:
    """How many collectives each of its backends has issued."""
    numbers = {}
    for name, backend in _backends(group).items():
        if name.startswith(_COUNTING_BACKENDS):
            with contextlib.suppress(RuntimeError, AttributeError):
                numbers[name] = backend._get_sequence_number_for_group()
    return numbers


def is_real(group: Any) -> bool:
    """Whether its calls reach other ranks, which those of torch's fake backend do not."""
    return not any("fake" in name for name in (*_backends(group), type(group).__name__.lower()))


def is_gloo(group: Any) -> bool:
    return list(_backends(group)) == ["gloo"]


def _has_started_gpu() -> bool:
    return any(getattr(sys.modules.get(f"torch.{name}"), "_initialized", False) for name in ("cuda", "xpu"))


def _recorders() -> dict[str, _Recorder]:
    native, found = sys.modules[_NATIVE], {}
    if hasattr(native, "_dump_fr_trace_json"):
        found["gloo"] = _Recorder(lambda: native._dump_fr_trace_json(False), native._dump_fr_trace)
        if "backend" in (native._dump_fr_trace_json.__doc__ or ""):
            found["nccl2"] = _Recorder(
                lambda: native._dump_fr_trace_json(False, backend="nccl2"),
                lambda: native._dump_fr_trace(backend="nccl2"),
            )
    if hasattr(native, "_dump_nccl_trace_json"):
        found["nccl"] = _Recorder(lambda: native._dump_nccl_trace_json(False), native._dump_nccl_trace)
    return found


def _groups_in(recorder: _Recorder) -> list[dict[str, str]]:
    with contextlib.suppress(RuntimeError, TypeError, KeyError, ValueError):  # an older or a newer form
        return list(json.loads(recorder.read_status())["pg_status"].values())
    return []


def _prepare_thread_for_gpu() -> bool:
    """Taking NCCL's entries queries CUDA events. Make that safe for this thread, as torch's watchdog does.

    Otherwise the query would open a context on GPU 0, and break a graph that another thread is capturing.
    """
    native, loaded = sys.modules["torch._C"], ctypes.CDLL(None)
    prefix = "hip" if getattr(sys.modules["torch.version"], "hip", None) else "cuda"
    try:
        set_device, set_mode = (
            loaded[f"{prefix}SetDevice"],
            loaded[f"{prefix}ThreadExchangeStreamCaptureMode"],
        )
    except AttributeError:
        return False
    in_use = [
        index for index in range(native._cuda_getDeviceCount()) if native._cuda_hasPrimaryContext(index)
    ]
    if not in_use:
        return False
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    return bool(set_mode(ctypes.byref(mode)) == 0 and set_device(in_use[-1]) == 0)


def _describe_groups() -> dict[str, tuple[str, list[int]]]:
    members, groups = table("pg_group_ranks"), {}
    for group, name in table("pg_names").items():
        if group in members:
            ranks = sorted(members[group], key=members[group].get)
        else:
            ranks = list(range(group.size()))
        groups[name] = "default_pg" if group is default_group() else getattr(group, "group_desc", ""), ranks
    return groups


def _current_call() -> Call | None:
    """The call that the main thread is in, read from its arguments.

    The recorder does not know a call before its communicator exists, and older torch has no recorder.
    """
    frames = main_frames()
    stack = [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]
    for frame in frames:
        if frame.f_code.co_filename.endswith("c10d_logger.py"):
            continue
        if not frame.f_code.co_filename.endswith(_C10D_FILE):
            break
        name, values = frame.f_code.co_name, frame.f_locals
        if name == "_new_process_group_helper" and values.get("global_ranks_in_group"):
            members = list(values["global_ranks_in_group"])
            return Call("new_group", str(values["group_name"]), stack, members=members)
        if name in ("send", "recv"):
            return Call(name, stack=stack)
        if name.lstrip("_").startswith(_COLLECTIVES):
            call = Call(name, table("pg_names").get(values.get("group") or default_group(), ""), stack)
            tensor = values.get("tensor")
            if tensor is not None:
                call.shape, call.dtype, call.is_cuda = list(tensor.shape), str(tensor.dtype), tensor.is_cuda
            return call
    return None


def main_frames() -> list[FrameType]:
    """Innermost first. Without the GIL another thread's frames cannot be read safely, so there are none."""
    frame = _of_main_thread(sys._current_frames) if _has_gil() else None
    frames: list[FrameType] = []
    while frame is not None and len(frames) < MAX_FRAMES:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _handled_exception() -> str:
    """The one that the main thread is in an `except` or a `finally` for, with where it was raised."""
    if sys.version_info < (3, 10) or not _has_gil():
        return ""
    found = _of_main_thread(sys._current_exceptions)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        return ""
    where, inner = "", error.__traceback__
    while inner is not None:
        code = inner.tb_frame.f_code
        if not where or "-packages" not in code.co_filename:
            where = f", from {code.co_name}() at {os.path.basename(code.co_filename)}:{inner.tb_lineno}"
        inner = inner.tb_next
    # Not str(error), which may run the job's own code.
    words = error.args[0] if error.args and type(error.args[0]) is str else ""
    return f"{type(error).__name__}: {words[:500]}".rstrip(": ") + where


def _has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _of_main_thread(by_thread: Callable[[], Any]) -> Any:
    """Its item of sys._current_frames() or the like, which is called with no garbage collection inside it.

    Before Python 3.12, one that starts there can deadlock the process (CPython's gh-106883). The steps are
    chained in C, so that no other thread gets a turn in which to see or change the collector's state.
    """
    if sys.version_info >= (3, 12):
        return by_thread().get(threading.main_thread().ident)
    call = operator.methodcaller("__call__")
    plans = {True: iter([gc.disable, by_thread, gc.enable]), False: iter([by_thread])}
    steps = itertools.chain.from_iterable(map(plans.__getitem__, map(call, [gc.isenabled])))
    answers = list(map(call, steps))
    return next(answer for answer in answers if answer is not None).get(threading.main_thread().ident)
