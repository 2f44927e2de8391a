"""The roles that a process in the diagnosed interpreter can have."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import sys
import time
import traceback
from typing import Any, Iterator

from ...agent import record
from ...agent.process import Agent
from ...agent.startup import Part
from . import forkserver


class Reporter:
    """Records how far this process has got, and its error."""

    def __init__(self, rank: int | None, counts_calls: bool = False) -> None:
        # Windows has no signal to ask for a stack with, so there a thread has to answer.
        parts = [Part.CRASHES, Part.STACKS if sys.platform == "win32" else Part.SIGNAL]
        self.agent = Agent(job_folder(), [*parts, Part.CALLS] if counts_calls else parts)
        self.agent.start()
        self.progress = record.Progress(rank, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")))
        self._modules, self._last_import = 0, 0.0
        self.save()
        # A forked worker has inherited its launcher's.
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if not isinstance(finder, Reporter))]

    def save(self) -> None:
        self.progress.changes += 1
        record.save(self.agent.folder, self.progress)

    def announce(self, stage: str) -> None:
        self.progress.stage = stage
        self.save()

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        """Called for every import: a growing list of modules is progress, however slow the disk."""
        self.agent.before_import(name)
        if len(sys.modules) > self._modules and time.monotonic() - self._last_import > 0.5:
            self._modules, self._last_import = len(sys.modules), time.monotonic()
            with contextlib.suppress(OSError):
                self.save()

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                message = f"{type(error).__name__}: {str(error).strip()}".rstrip(": ")
                if error.__cause__ and "inner exception" in message:
                    message = f"{type(error).__name__}: {str(error.__cause__).strip()}"
                self.progress.failed_at, self.progress.error = time.time(), message[:5000]
                self.progress.traceback = traceback.format_exc()[-50000:]
                self.save()
            raise


def main(arguments: list[str]) -> None:
    # torch.distributed.launch, and torchrun on 1.9.0, put --local_rank first.
    role, *rest = arguments[1:] if arguments[0].startswith("--local") else arguments
    if role == "rank":
        run_rank(int(rest[0]) if rest else None)
    elif role == "fork-ranks":
        fork_ranks(rest[0])
    elif role == "spawn-and-fork":
        spawn_and_fork()
    elif role == "serve":
        serve(rest)
    else:
        run_launcher(rest)


def serve(modules: list[str]) -> None:
    for name in modules:
        import_quickly(name)
    main(forkserver.serve(job_folder()))
    if not read_instructions()["checks_exit"]:
        sys.stdout.flush()
        os._exit(0)


def run_rank(rank: int | None = None) -> None:
    """Run the job's scenarios. Without `rank`, a launcher has set the variables."""
    instructions = read_instructions()
    world_size = instructions["world_size"]
    if rank is None:
        rank = int(os.environ["RANK"])
    elif not instructions["driver"]:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    reporter = Reporter(rank, instructions["counts_calls"])
    with reporter.errors():
        if instructions["imports_torch"]:
            reporter.announce("importing torch")
            import_quickly("torch")
            reporter.agent.tap_torch()
        for number, step in enumerate(instructions["steps"]):
            scenario = load(*step["scenario"], announce=reporter.announce, agent=reporter.agent)
            os.environ.update(step["variables"])
            reporter.progress.step = number
            reporter.announce("running the check")
            reporter.progress.values.append(scenario(rank, world_size))
            reporter.save()
        reporter.progress.finished = True
        reporter.announce("exiting")


def fork_ranks(slow_module: str) -> None:
    """Import once what each rank would import for itself. Older torch may not have it."""
    with contextlib.suppress(ImportError):
        import_quickly(slow_module)
    start = importlib.import_module("torch.multiprocessing").start_processes
    start(run_rank, nprocs=read_instructions()["world_size"], start_method="fork")


def spawn_and_fork() -> None:
    """Screens torch's spawn at a fraction of its cost: one child is spawned and does nothing, and the ranks are forked."""
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    child = context.Process(target=ready.set)
    child.start()
    child.join()
    assert ready.is_set() and child.exitcode == 0
    forking = multiprocessing.get_context("fork")
    vars(multiprocessing)["get_context"] = lambda *_: forking
    run_launcher([])


def run_launcher(module_command: list[str]) -> None:
    """Do what `python -m MODULE ...` does or, without a module, call the job's driver."""
    instructions = read_instructions()
    reporter = Reporter(None)
    with reporter.errors():
        reporter.announce("importing torch")
        import_quickly("torch")
        reporter.announce("running the job")
        if module_command:
            sys.argv = module_command
            sys.modules.pop(module_command[0], None)  # the fork server has imported it
            runpy.run_module(module_command[0], run_name="__main__", alter_sys=True)
        else:
            load(*instructions["driver"])(run_rank, instructions["world_size"])


def import_quickly(name: str) -> None:
    """Importing torch makes next to no garbage, yet spends a quarter of its time looking for some."""
    gc.disable()
    try:
        importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def load(path: str, name: str, **replacements: Any) -> Any:
    namespace: dict[str, Any] = {"__name__": "scenario"}
    with open(path, encoding="utf-8") as file:
        # Scenarios assert their values, whatever PYTHONOPTIMIZE says.
        exec(compile(file.read(), path, "exec", optimize=0), namespace)
    namespace.update(replacements)
    return namespace[name]


def job_folder() -> str:
    return os.environ["DIAGDIST_JOB"]


def read_instructions() -> Any:
    with open(os.path.join(job_folder(), "instructions.json"), encoding="ascii") as file:
        return json.load(file)
