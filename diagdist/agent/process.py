"""The agent of one process: who it is, and the one thread that counts its calls and answers requests."""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import multiprocessing.util
import os
import signal
import sys
import threading
from _thread import start_new_thread
from time import monotonic, sleep  # bound now, since a test may patch them
from types import FrameType
from typing import TYPE_CHECKING, Any, Collection

from . import calls, record, taps
from .failures import AbortHook, Exceptions
from .record import TICK_SECONDS, Counters, Identity, Request, Status
from .startup import PYTEST_RECORDER, TEST_VARIABLE, Part

if TYPE_CHECKING:
    from .audit.training import Audit
    from .suite import Exchanges
    from .trial.observer import Observer

if sys.platform != "win32":
    STACK_SIGNAL = signal.SIGURG  # harmless to a process that does not handle it

KEEP_STORE_SECONDS = 45
_LINK_SECONDS = 3  # within which diagdist notices a new group
_STATUS_SECONDS = 10  # for which an answer stands
_HISTORY_SECONDS = 3 * TICK_SECONDS  # within which a rank must be seen to stand still, to give its calls
_FATAL_SIGNALS = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK")
_PR_SET_PTRACER = 0x59616D61


class Agent:
    def __init__(self, folder: str, parts: Collection[str], watcher: int = 0) -> None:
        """`watcher` is the process id of the diagdist that may read this process from outside."""
        self.folder, self._parts, self._watcher = folder, parts, watcher
        self.calls = calls.Calls()
        self._exceptions = Exceptions(self._save_failures, self._issued)
        self._has_tapped_c10d = False
        self._crash_file: _KeptFile | None = None
        self._abort_hook: AbortHook | None = None
        self._has_inherited_group = False
        self._inherited_rank: str | None = None
        self._exchanges: Exchanges | None = None
        self._audit: Audit | None = None
        self._observer: Observer | None = None
        if Part.TESTS in parts:
            from .suite import exchanges

            self._exchanges = exchanges
        self._begin_process()

    def _begin_process(self) -> None:
        self._identity = Identity(began=int(monotonic() * 1e6), parent=os.getppid())
        self._is_recorded = self._has_thread = self._has_ended = False
        self._joined_at: float | None = None
        self._in_torch = threading.RLock()  # held while the agent calls into torch
        self._saving = threading.RLock()  # so that the identity which is written last is the latest
        self._history_stamp: tuple[int, int] | None = None

    def start(self) -> None:
        with taps.quietly():
            if sys.platform != "win32":
                os.register_at_fork(after_in_child=self._after_fork)
            atexit.register(self._at_exit)
            if Part.FAILURES in self._parts:
                self._exceptions.tap()
            self._allow_watcher()
            self._open_record()
            if Part.TRIAL in self._parts:
                self.observe(wants_facts=True)

    @property
    def rank(self) -> int | None:
        identity = self._identity
        return identity.claimed_rank if identity.rank is None and not identity.is_launcher else identity.rank

    def observe(self, wants_facts: bool) -> Observer:
        from .trial.observer import Observer

        self._open_record()
        self._observer = Observer(self, wants_facts)
        return self._observer

    def before_import(self, name: str) -> None:
        if name == "torch._inductor" and self.calls.dumping_thread == threading.get_ident():
            # To name a stack's frames, torch asks whether it has this module, and so would import it.
            raise AttributeError(name)
        if name == "torch.distributed.launcher.api" and "TORCHELASTIC_RUN_ID" not in os.environ:
            self._identity.is_launcher = True
            with taps.quietly():
                self._save_identity()
        if self._exchanges:
            with taps.quietly():
                self._exchanges.note_torch()
        self.tap_torch()

    def start_audit(self, _: object) -> None:
        """Call this once torch is imported. An error here ends the job, which would otherwise run unaudited."""
        from .audit.training import Audit

        self._audit = Audit(self.folder)
        if Part.ON_CPU in self._parts:
            from .audit import on_cpu

            on_cpu.install()

    def tap_torch(self) -> None:
        """Tap as much as has been imported."""
        if Part.CALLS not in self._parts or self._has_tapped_c10d:
            return
        if hasattr(calls.c10d(), "_update_default_pg"):
            self._has_tapped_c10d = True
            with taps.quietly():
                taps.on_function(calls.c10d(), "rendezvous", self._on_joining)
                taps.on_function(calls.c10d(), "_update_default_pg", self._on_joining)
                self.calls.tap()
                if self._exchanges:
                    self._exchanges.tap()
                if self._exchanges or Part.AUDIT in self._parts:
                    # A child of multiprocessing ends with this, and may then leave without running atexit.
                    taps.on_function(multiprocessing.util, "_flush_std_streams", self._on_flush)
                self._save_identity()

    def _open_record(self) -> None:
        if self._is_recorded:
            return
        self._is_recorded = True
        self._reserve("identity")
        if Part.FAILURES in self._parts:
            self._reserve("failures")
        if Part.CRASHES in self._parts:
            self._note_crashes()
        if Part.SIGNAL in self._parts and sys.platform != "win32":
            self._reserve(record.STACKS)
            faulthandler.register(STACK_SIGNAL, _KeptFile(self.folder, record.STACKS).number, chain=True)
            self._identity.takes_signal = True
        self._save_identity()
        if Part.STACKS in self._parts:
            self._start_thread()

    def _reserve(self, *sections: str) -> None:
        for section in sections:
            with taps.quietly():
                record.reserve(self.folder, section)

    def _note_crashes(self) -> None:
        """Only for signals that would end the process anyway. faulthandler then lets them do so."""
        self._reserve(record.CRASH)
        if self._crash_file:
            self._crash_file.point_at(record.open_section(self.folder, record.CRASH))
            return
        fatal = [getattr(signal, name) for name in _FATAL_SIGNALS if hasattr(signal, name)]
        # Not signal.getsignal(), which does not know of the handlers that native code has put in.
        handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
        if not any(map(handler_of, fatal)) and not faulthandler.is_enabled():
            self._crash_file = _KeptFile(self.folder, record.CRASH)
            # The other threads still run, and walking their stacks could turn an abort into a segfault.
            faulthandler.enable(self._crash_file.number, all_threads=False)

    def _allow_watcher(self) -> None:
        """Where Yama lets only an ancestor read a process, let diagdist's py-spy do so too."""
        if self._watcher and os.path.exists("/proc/sys/kernel/yama"):
            ctypes.CDLL(None)["prctl"](_PR_SET_PTRACER, ctypes.c_ulong(self._watcher), 0, 0, 0)

    def _after_fork(self) -> None:
        """A fork leaves no record unless it fails or joins a group. Most are a data loader's workers."""
        with taps.quietly():
            self._begin_process()
            self._exceptions.forget()
            if self._exchanges:
                self._exchanges.forget()
            self._has_inherited_group = calls.default_group() is not None
            self._inherited_rank = os.environ.get("RANK", "")
            if self._crash_file:
                self._crash_file.point_at(os.open(os.devnull, os.O_WRONLY))
            self._allow_watcher()
            if Part.STACKS in self._parts:
                self._open_record()

    def _on_joining(self, _: object, caller: FrameType) -> None:
        """init_process_group() is about to look for the other ranks, or has found them."""
        if caller.f_code.co_name != "init_process_group":
            self._count_exchanges()  # the default group is being destroyed
            return
        identity, values = self._identity, caller.f_locals
        group = values.get("default_pg")
        rank, size = (values["rank"], values["world_size"]) if group is None else (group.rank(), group.size())
        if rank >= 0 and size > 0:
            identity.rank, identity.world_size, identity.is_launcher = rank, size, False
        self._has_inherited_group = False
        self._open_record()
        if self._audit:
            self._audit.on_join()
        if group is not None:
            self._joined_at = monotonic()
            if self._exchanges:
                self._exchanges.note_join(size)
            identity.store_host, identity.store_port = _store_address(values["store"], values["init_method"])
        self._save_identity()
        self._start_thread()
        if group is not None:
            self.calls.tap_graphs()
            if Part.FAILURES in self._parts and calls.is_gloo(group):
                self._abort_hook = self._abort_hook or AbortHook()

    def _save_identity(self) -> None:
        identity, variables = self._identity, os.environ
        identity.executable, identity.python = sys.executable or "", sys.version.split()[0]
        identity.torch = getattr(sys.modules.get("torch.version"), "__version__", None)
        identity.path = list(map(str, sys.path))
        identity.is_pytest = PYTEST_RECORDER in sys.modules
        identity.test = variables.get(TEST_VARIABLE, "")
        identity.attempt = _number("TORCHELASTIC_RESTART_COUNT")
        if variables.get("RANK", "") != self._inherited_rank:
            identity.claimed_rank = _number(next((name for name in _RANKS if name in variables), "RANK"))
        if "TORCHELASTIC_RUN_ID" in variables:
            identity.claimed_size, identity.local_size = _number("WORLD_SIZE"), _number("LOCAL_WORLD_SIZE")
        if variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            identity.store_host, identity.store_port = variables.get("MASTER_ADDR"), _number("MASTER_PORT")
        if self._is_recorded:
            with self._saving:
                record.save(self.folder, identity)

    @property
    def _counts_calls(self) -> bool:
        """A data loader's worker inherits its rank's group, and must leave it alone."""
        return self._has_tapped_c10d and not self._has_inherited_group

    def _issued(self) -> int | None:
        return self.calls.count().issued if self._counts_calls and self._has_thread else None

    def _start_thread(self) -> None:
        if self._has_thread:
            return
        self._has_thread = True
        self._reserve(record.STACKS)
        if self._counts_calls:
            self._reserve("counters", "history")
        # Before the thread runs, so that it misses no request from now on.
        answered = {request: request.number(self.folder) for request in Request}
        if sys.platform == "win32":
            start_new_thread(self._serve, (answered,))
        else:
            # It is born with all signals blocked, so that it takes none that the job wants to wait for.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                start_new_thread(self._serve, (answered,))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _serve(self, answered: dict[Request, int]) -> None:
        self._identity.thread = threading.get_native_id()
        ticks = _Ticks(self, answered)
        with taps.quietly():
            self._save_identity()
        while ticks.is_watched():
            # All ranks count at the same moments, so that their counts can be compared.
            sleep(TICK_SECONDS - monotonic() % TICK_SECONDS)
            with self._in_torch:
                if self._has_ended:
                    return
                with taps.quietly():
                    self._tick(ticks)

    def _tick(self, ticks: _Ticks) -> None:
        if ticks.is_asked(Request.STACKS):
            self._save_stacks(ticks.answered[Request.STACKS])
        if Part.FAILURES in self._parts and getattr(threading, "_SHUTTING_DOWN", False):
            self._exceptions.note_uncaught()  # it may wait for its threads for long before it exits
        if self._is_aborting and self._counts_calls and self.calls.status(uses_gpu=False).is_pending:
            self._save_history_after_failure()
        if self._counts_calls:
            ticks.count()
            self._count_exchanges()

    def _count_exchanges(self) -> None:
        if self._exchanges:
            self._exchanges.count()

    def _on_flush(self, _: object, caller: FrameType) -> None:
        if caller.f_code.co_name == "_bootstrap":
            self._note_end()

    def _note_end(self) -> None:
        if self._exchanges:
            self._exchanges.note_end()
        if self._audit:
            has_failed = hasattr(sys, "last_value") or any(
                not each.is_held for each in self._exceptions.failures.errors
            )
            self._audit.on_exit(has_failed)

    def _save_stacks(self, request: int) -> None:
        """faulthandler holds the GIL, or stops the world, and makes no objects. That is safe on every Python."""
        record.reserve(self.folder, record.STACKS)
        file = record.open_section(self.folder, record.STACKS)
        try:
            faulthandler.dump_traceback(file, all_threads=True)
        finally:
            os.close(file)
        self._identity.stacks_answered = request
        self._save_identity()

    def save_history(self, counters: Counters, has_failed: bool = False) -> None:
        status = self.calls.status(counters.uses_gpu)
        stamp = counters.issued, status.completed
        if stamp != self._history_stamp:
            history = self.calls.history(counters, status, has_failed)
            if history:
                record.save(self.folder, history)
                self._history_stamp = stamp

    def _save_history_after_failure(self) -> None:
        """Keep what was saved while the rank waited: gloo now counts the call that failed as finished."""
        if not self._counts_calls or not self._in_torch.acquire(timeout=2):
            return
        try:
            counters = self.calls.count()
            is_saved = self._history_stamp is not None and self._history_stamp[0] == counters.issued
            if not counters.uses_gpu:
                record.save(self.folder, counters)
                if not is_saved:
                    Request.HISTORY.ask(self.folder)
                    self.save_history(counters, has_failed=True)
        finally:
            self._in_torch.release()

    def _save_failures(self, fatal: BaseException | None) -> None:
        if self._exceptions.failures.errors:
            self._open_record()
        if self._is_recorded:
            record.save(self.folder, self._exceptions.failures)
        if isinstance(fatal, RuntimeError) and "gloo" in str(fatal).lower():
            self._save_history_after_failure()

    @property
    def _is_aborting(self) -> bool:
        return self._abort_hook is not None and self._abort_hook.has_fired

    def _at_exit(self) -> None:
        try:
            if self._is_aborting:
                sleep(2 * AbortHook.SECONDS)  # alone, it would not have come this far
            with taps.quietly():
                self._note_end()
            if self._observer:
                self._observer.stay(getattr(sys, "last_value", None))
            if Part.FAILURES in self._parts:
                with taps.quietly():
                    self._exceptions.note_uncaught()
                    self._exceptions.note_end()
                    self._stay_for_other_nodes()
        except BaseException:  # a signal handler's. Alone, the process would be gone by now.
            pass
        self._has_ended = True
        # Python ends a thread that is inside torch by unwinding it, and torch then aborts the process.
        if self._in_torch.acquire(timeout=5):
            self._in_torch.release()

    def _stay_for_other_nodes(self) -> None:
        """The job's store ends with this process, and the nodes need it to come to one verdict."""
        identity, failures = self._identity, self._exceptions.failures
        has_failed = isinstance(getattr(sys, "last_value", None), Exception)
        if has_failed:
            is_first_rank = identity.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            holds_store = identity.is_launcher or bool(is_first_rank and identity.store_port)
        else:  # torchrun closes its store as soon as the ranks have succeeded
            holds_store = self._audit is not None and identity.rank == 0
        if not holds_store:
            return
        wanted = os.path.join(self.folder, record.KEEP_STORE)
        if self._joined_at and identity.world_size != (identity.local_size or 1):
            while monotonic() < self._joined_at + _LINK_SECONDS and not os.path.exists(wanted):
                sleep(0.1)
        if has_failed and os.path.exists(wanted):
            failures.is_leaving = True
            record.save(self.folder, failures)
        deadline = monotonic() + KEEP_STORE_SECONDS
        while os.path.exists(wanted) and monotonic() < deadline:
            sleep(0.1)


class _Ticks:
    """What the agent's thread keeps from one tick to the next."""

    def __init__(self, agent: Agent, answered: dict[Request, int]) -> None:
        self._agent, self.answered = agent, answered
        self._last = Counters()
        self._status: Status | None = None
        self._status_until = self._history_until = 0.0
        self._probe: _MainThreadProbe | None = None

    def is_watched(self) -> bool:
        return os.access(self._agent.folder, os.F_OK)

    def is_asked(self, request: Request) -> bool:
        number, before = request.number(self._agent.folder), self.answered[request]
        self.answered[request] = number
        return number not in (0, before)

    def count(self) -> None:
        agent = self._agent
        counters = agent.calls.count()
        counters.at = now = monotonic()
        is_still, self._last = counters.issued == self._last.issued, counters
        if not is_still or now > self._status_until:
            self._status = None
        if self.is_asked(Request.STATUS) and is_still:
            self._status, self._status_until = agent.calls.status(counters.uses_gpu), now + _STATUS_SECONDS
        if self._status:
            self._probe = self._probe or _MainThreadProbe()
            counters.status, counters.held_since = self._status, self._probe.held_since(now)
        if getattr(threading, "_SHUTTING_DOWN", False):
            counters.lingering = _lingering_threads()
        record.save(agent.folder, counters)
        if self.is_asked(Request.HISTORY):
            self._history_until = now + _HISTORY_SECONDS
        if is_still and now < self._history_until:
            self._history_until = 0
            agent.save_history(counters)


class _MainThreadProbe:
    """Tells one long call of the main thread from many short ones, as in a loop that replays a CUDA graph.

    It asks Python to empty a set when the main thread next runs Python code. That takes no signal and no frame.
    """

    def __init__(self) -> None:
        self._mark: set[float] = set()
        self._add_pending_call = ctypes.pythonapi["Py_AddPendingCall"]
        self._add_pending_call.argtypes = [ctypes.c_void_p, ctypes.py_object]
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(self._mark))  # the call may come as Python ends

    def held_since(self, now: float) -> float | None:
        if sys.version_info < (3, 9):  # where a call that is pending slows every other thread
            return None
        for since in list(self._mark):
            return since
        self._mark.add(now)
        if self._add_pending_call(ctypes.pythonapi["PySet_Clear"], self._mark) != 0:
            self._mark.clear()
        return now


class _KeptFile:
    """A section that stays open for faulthandler, under a number so high that the job's own files keep theirs."""

    def __init__(self, folder: str, section: str) -> None:
        self.number = record.open_section(folder, section)
        if sys.platform != "win32":
            top = min(os.sysconf("SC_OPEN_MAX"), 1024)
            for number in range(top - 4, max(top - 12, self.number), -1):
                if not os.path.exists(number):
                    low, self.number = self.number, os.dup2(self.number, number, inheritable=False)
                    os.close(low)
                    break
        self._stat = os.fstat(self.number)

    def point_at(self, other: int) -> None:
        """Take over and close `other`, unless the job has closed our file and so owns its number."""
        try:
            if os.path.samestat(os.fstat(self.number), self._stat):
                os.dup2(other, self.number, inheritable=False)
                self._stat = os.fstat(self.number)
        finally:
            os.close(other)


def _lingering_threads() -> list[str]:
    """The function that each runs. threading.enumerate() would take a lock."""
    threads = [thread for thread in list(vars(threading)["_active"].values()) if not thread.daemon]
    threads = [thread for thread in threads if thread is not threading.main_thread()]
    return [getattr(getattr(thread, "_target", None), "__name__", "") for thread in threads[:50]]


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _store_address(store: Any, init_method: object) -> tuple[str | None, int | None]:
    """Only of a store that this job is known to use. MASTER_ADDR alone may be left over from another job."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "host"):
        return store.host, store.port
    if init_method == "env://":
        return os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    return None, None
