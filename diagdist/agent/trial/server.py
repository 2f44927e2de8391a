"""Import the job's libraries once, and then fork the ranks of one trial after another.

It is the first process of its sandbox, so no trial can signal it, and it can end all that a trial has started.
It reads orders as lines of JSON, and answers each with a line.
"""

# mypy: disable-error-code="attr-defined"
from __future__ import annotations

import contextlib
import importlib
import json
import multiprocessing.connection
import os
import random
import shutil
import signal
import sys
import types
from typing import Any

from .. import record, startup

SCRATCH = "/trial"  # all that can be written in the sandbox, but for /dev/shm and the records
_FOLDER = f"{SCRATCH}/folder"
_CHANGES = ("remove", "rename", "rmdir", "mkdir", "chmod", "chown", "link", "symlink", "truncate", "utime")
_CHANGING_EVENTS = {"shutil.rmtree", "shutil.move", *(f"os.{name}" for name in _CHANGES)}
_FORBIDDEN_EVENTS = {"os.system", "os.exec", "os.posix_spawn", "subprocess.Popen", "os.kill", "os.killpg"}


def serve() -> None:
    assert os.getpid() == 1, "outside the sandbox, kill(-1) would end every process of the user's"
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        order = json.loads(line)
        if "modules" in order:
            _import(order["modules"])
        elif "script" in order:
            os.mkdir(_FOLDER)
            if not os.fork():
                _lead(order["script"], order["ranks"])
        answers.write(json.dumps(_end_trial() if "end" in order else None) + "\n")


def _import(modules: list[str]) -> None:
    """Some remember a folder for their caches, which must be the one that the trials will have."""
    os.mkdir(_FOLDER)
    os.environ.update(HOME=_FOLDER, TMPDIR=_FOLDER)
    for name in modules:
        with contextlib.suppress(BaseException):
            importlib.import_module(name)
    _end_trial()


def _end_trial() -> bool:
    """Returns whether it kept to its own folder."""
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        while True:
            os.kill(-1, signal.SIGKILL)
            os.wait()
    names = os.listdir(SCRATCH)
    for folder in (SCRATCH, "/dev/shm"):
        shutil.rmtree(folder, ignore_errors=True)
    return set(names) <= {os.path.basename(_FOLDER)}


def _lead(script: str, size: int) -> None:
    """Stand in for torchrun, which holds the store. The ranks fork first, while there is no other thread."""
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        context = multiprocessing.get_context("fork")
        ports, sender = context.Pipe(duplex=False)
        lock = context.Lock()
        ranks = [
            context.Process(target=_run_rank, args=(script, rank, size, ports, lock)) for rank in range(size)
        ]
        for process in ranks:
            process.start()
        store = sys.modules["torch.distributed"].TCPStore(
            "127.0.0.1", 0, is_master=True, wait_for_workers=False
        )
        for _ in ranks:
            sender.send(store.port)
        while alive := [each.sentinel for each in ranks if each.is_alive()]:  # the agent notes the exit codes
            multiprocessing.connection.wait(alive)
    finally:
        os._exit(0)


def _run_rank(script: str, rank: int, size: int, ports: Any, lock: Any) -> None:
    with lock:
        port = ports.recv()
    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        record.REPRO_VARIABLE: _FOLDER,
        "GROUP_WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.chdir(_FOLDER)
    # As in a fresh process. A trial that passes only by luck must not do so every time.
    random.seed()
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    observer = startup.installed().observe_trial()
    sys.argv[:] = [script]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script
    with open(script, "rb") as file:
        code = compile(file.read(), script, "exec", dont_inherit=True)
    sys.addaudithook(_refuse_outside)
    try:
        exec(code, vars(main))
    except BaseException as error:
        observer.stay(error)
    observer.stay(None)


class ReachesOutside(BaseException):
    """Not an Exception, which the script could ignore. On somebody's machine, the same call would succeed."""


def _refuse_outside(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        paths = arguments[:1] if arguments[2] & (os.O_WRONLY | os.O_RDWR) else ()
    elif event in _CHANGING_EVENTS:
        paths = arguments[:2]
    elif event in _FORBIDDEN_EVENTS:
        # Libraries look at the machine and stop their own workers. What the script starts is not known.
        caller: Any = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__") in ("subprocess", "os"):
            caller = caller.f_back
        if caller.f_globals.get("__name__") == "__main__" and arguments[:1] != (os.getpid(),):
            raise ReachesOutside(f"it calls {event}")
        return
    else:
        return
    allowed = (f"{_FOLDER}/", "/dev/", f"{startup.installed().folder}/")
    for path in (os.fsdecode(each) for each in paths if isinstance(each, (str, bytes, os.PathLike))):
        if not f"{os.path.abspath(path)}/".startswith(allowed):
            raise ReachesOutside(f"it would change {path}")
