"""Start the processes of checks, tests and cells so that every one of them is ended, also on Ctrl-C."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

from diagdist.processes import guardian, trees

if sys.platform == "win32":
    from diagdist.processes.windows import OWN_CONSOLE, SUSPENDED, JobObject
else:
    OWN_CONSOLE = SUSPENDED = 0
T = TypeVar("T")


class Job:
    """A tree of processes, and a folder for their output and temporary files."""

    def __init__(self, folder: Path, finder: trees.ProcessFinder) -> None:
        self.folder = folder
        self.forked: set[int] = set()  # these still carry the fork server's marker
        self._finder = finder
        self._children: list[subprocess.Popen[bytes]] = []
        folder.mkdir()
        if sys.platform == "win32":
            self._job_object = JobObject()

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        # torchrun never removes its temporary folder, so it is given ours.
        return {**self._marked(variables), "TMPDIR": str(self.folder)}

    def _marked(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {**variables, trees.MARKER: str(self.folder)}

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def start(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str],
        stdin: int = subprocess.DEVNULL,
        keep_tmpdir: bool = False,
    ) -> "subprocess.Popen[bytes]":
        """Start a process. Its output goes to a file: a pipe could fill, or be held by an orphan."""
        with self.log(name).open("ab") as log:
            child = subprocess.Popen(
                command,
                env=self._marked(variables) if keep_tmpdir else self.environment(variables),
                stdin=stdin,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                creationflags=SUSPENDED | OWN_CONSOLE,
            )
        self._children.append(child)
        if sys.platform == "win32":
            self._job_object.admit(child.pid)
        return child

    def members(self) -> list[psutil.Process]:
        if sys.platform == "win32":
            found = []
            for pid in self._job_object.pids():
                with contextlib.suppress(psutil.Error):
                    found.append(psutil.Process(pid))
            return found
        else:
            mine, ours = str(self.folder), str(self.folder.parent) + os.sep
            running = {child.pid for child in self._children if child.poll() is None}
            return self._finder.find(
                lambda pid, marker: (
                    marker == mine or pid in running or (pid in self.forked and marker.startswith(ours))
                )
            )

    def end(self) -> None:
        if sys.platform == "win32":
            self._job_object.end()
        else:
            trees.end(self.members)
        for child in self._children:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
            if child.stdin:
                with contextlib.suppress(OSError):
                    child.stdin.close()


class Supervisor(contextlib.ExitStack):
    """Hands out jobs. Leaving it, or dying, ends them all and removes their files."""

    def __init__(self) -> None:
        super().__init__()
        self._scratch: Path | None = None
        self._numbers = itertools.count()
        self._finder = trees.ProcessFinder()

    def scratch(self) -> Path:
        """Made on first use, because a machine without a temporary folder is a finding."""
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="diagdist-", dir=_scratch_parent())).absolute()
            self.callback(_remove, self._scratch)
            if sys.platform != "win32":
                self.callback(guardian.dismiss, guardian.start(self._scratch))
                self.callback(guardian.clean_up, str(self._scratch), self._finder)
        return self._scratch

    @contextlib.contextmanager
    def job(self) -> Iterator[Job]:
        job = Job(self.scratch() / str(next(self._numbers)), self._finder)
        try:
            yield job
        finally:
            job.end()


def _scratch_parent() -> str:
    """Jobs get a TMPDIR inside it. Below macOS's own long one, their socket paths would exceed 104 bytes."""
    usual = tempfile.gettempdir()
    if usual.startswith("/var/folders/") and os.access("/tmp", os.W_OK):
        return "/tmp"
    return usual


def _remove(folder: Path) -> None:
    for _ in range(20):  # Windows releases a dead process's files a moment later
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
        time.sleep(0.1)


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. After a signal, let it unwind and then raise KeyboardInterrupt."""
    received: list[int] = []

    async def watch() -> T:
        task = asyncio.ensure_future(work)
        while not task.done() and not received:
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    previous = {number: signal.signal(number, lambda got, _: received.append(got)) for number in _signals()}
    try:
        return asyncio.run(watch())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            raise KeyboardInterrupt


def _signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    optional = [getattr(signal, name) for name in ("SIGHUP", "SIGQUIT", "SIGBREAK") if hasattr(signal, name)]
    # Under nohup a hang-up stays ignored.
    return [signal.SIGINT, signal.SIGTERM, *(s for s in optional if signal.getsignal(s) != signal.SIG_IGN)]
