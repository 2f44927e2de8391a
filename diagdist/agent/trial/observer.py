"""Say, twenty times a second, whether a rank runs, stands still, has raised or has finished.

A rank that has raised or finished stays, so that the others end where they are, and not with a lost peer.
"""

from __future__ import annotations

import ast
import gc
import json
import linecache
import multiprocessing
import os
import sys
import time
import traceback
from _thread import start_new_thread
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from .. import calls, record, taps
from ..record import Standing
from . import tracer

if TYPE_CHECKING:
    from ..process import Agent

_TICK_SECONDS = 0.05
_BUSY_SHARE = 0.1
_FACTS_SECONDS = 0.5


class Observer:
    def __init__(self, agent: Agent, wants_facts: bool) -> None:
        self._agent, self._pid = agent, os.getpid()
        self._ending: Standing | None = None
        self._facts = _first_facts() if wants_facts else None
        self._modules, self._facts_at = 0, 0.0
        self._exit, os._exit = os._exit, self._on_exit  # type: ignore[assignment]
        self._leaving: SystemExit | None = None
        sys.exit = self._on_leaving  # type: ignore[assignment]
        start_new_thread(self._serve, ())

    def _on_leaving(self, code: Any = None) -> None:
        """Nothing else tells an `atexit` function that the exit is a failure."""
        leaving = SystemExit(code)
        if not (code and self._leaving and self._leaving.__context__):  # multiprocessing exits once more
            self._leaving = leaving
        raise leaving

    def _on_exit(self, code: int) -> None:
        if not code:
            self.stay(None)
        self._exit(code)

    def stay(self, error: BaseException | None) -> None:
        """Call this when the rank's code has ended. It returns only once all ranks have finished."""
        if os.getpid() != self._pid or self._agent.rank is None:
            return
        gc.disable()  # or our thread could be the one to wait for a data loader's workers
        error = error or self._leaving
        if isinstance(error, SystemExit):  # hydra, for one, prints an exception and then exits
            error = (error.__context__ or error) if error.code else None
        if error is None:
            self._ending = Standing(state="finished")
        else:
            frames = list(traceback.walk_tb(error.__traceback__))[::-1]
            self._ending = Standing(
                state="raised",
                stack=[(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames],
                error=f"{type(error).__name__}: {str(error).strip()}".rstrip(": ")[:3000],
                values=_asserted(*frames[0]) if frames and isinstance(error, AssertionError) else "",
            )
        while error or not os.path.exists(os.path.join(self._agent.folder, record.RELEASE)):
            sleep(0.2)

    def _serve(self) -> None:
        quiet, used, last, stack = 0.0, 0.0, monotonic(), None
        while True:
            sleep(_TICK_SECONDS)
            with taps.quietly():
                now, used_before, stack_before = monotonic(), used, stack
                used = time.process_time() - time.thread_time()
                stack = [
                    (each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name)
                    for each in calls.main_frames()
                ]
                counters = self._agent.calls.count()
                is_busy = used - used_before > _BUSY_SHARE * (now - last) or self._is_runnable()
                if counters.uses_gpu:  # on which a wait spins
                    is_busy = stack != stack_before
                was_still, quiet, last = quiet > 0, 0 if is_busy else quiet + now - last, now
                if was_still and quiet:
                    self._agent.save_history(counters)
                self._write(self._ending or Standing(state="still", stack=stack), quiet, counters.issued)

    def _is_runnable(self) -> bool:
        """On a busy machine, it may only be waiting for its turn."""
        with open(f"/proc/self/task/{self._pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] in "RD"

    def _write(self, standing: Standing, quiet: float, issued: int) -> None:
        if self._agent.rank is None:
            return
        standing.rank, standing.quiet, standing.issued = self._agent.rank, quiet, issued
        standing.work = time.process_time()
        standing.counts, standing.turns = list(tracer.counts.items()), list(tracer.most_turns.items())
        is_due = self._ending is not None or monotonic() > self._facts_at + _FACTS_SECONDS
        if self._facts and is_due and len(sys.modules) != self._modules:
            self._modules, self._facts_at = len(sys.modules), monotonic()
            path = record.path_of(self._agent.folder, self._pid, record.FACTS)
            with open(f"{path}.partial", "w") as file:
                json.dump(
                    {
                        **self._facts,
                        "modules": _modules(),
                        "torch": getattr(sys.modules.get("torch.version"), "__version__", None),
                        "path": list(map(str, sys.path)),
                    },
                    file,
                )
            os.replace(f"{path}.partial", path)
        record.save(self._agent.folder, standing)


def _first_facts() -> dict[str, Any]:
    """How the rank was started, before the job changes any of it."""
    main = vars(sys.modules["__main__"])
    return {
        "script": os.path.abspath(main["__file__"]) if "__file__" in main else "",
        "package": main.get("__package__") or "",
        "arguments": sys.argv[1:],
        "variables": dict(os.environ),
        "folder": os.getcwd(),
        "python": sys.executable,
        "version": sys.version.split()[0],
        "prefixes": [sys.prefix, sys.base_prefix],
        "is_spawned": "--multiprocessing-fork" in getattr(sys, "orig_argv", ())
        or bool(getattr(multiprocessing.current_process(), "_inheriting", multiprocessing.parent_process())),
    }


def _modules() -> dict[str, str]:
    """Each one's file. A package with no __init__.py has that file's name all the same."""
    found = {}
    for name, module in list(sys.modules.items()):
        with taps.quietly():
            spec = object.__getattribute__(module, "__spec__")  # a lazy module would import more
            if spec.name == name:
                folders = list(spec.submodule_search_locations or ())
                file = spec.origin if spec.has_location else os.path.join(folders[0], "__init__.py")
                found[name] = os.path.abspath(file)
    return found


def _asserted(frame: Any, line: int) -> str:
    """The small values that an `assert` names. Most say nothing themselves of why they failed."""
    values = []
    with taps.quietly():
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        for node in ast.walk(tree):
            if isinstance(node, ast.Assert) and node.lineno <= line <= (node.end_lineno or 0):
                names = [each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)]
                scope = {**frame.f_globals, **frame.f_locals}
                kinds = (int, float, str, list, tuple, sys.modules["torch"].Tensor)
                values = [repr(scope[name])[:200] for name in names if isinstance(scope.get(name), kinds)]
    return ", ".join(values)
