"""Start the job with the signals that it would have alone, and make each signal reach it once.

diagdist blocks all signals and changes no disposition, so the job inherits what diagdist did. It stays in
diagdist's process group, beside a witness that has the job's command line. A signal that the witness has had too
was sent to the group, to every process, or by the job's name, and is not passed on.
"""

import contextlib
import errno
import os
import queue
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

HELPERS = Path(__file__).with_name("helpers")
# Without a virtual environment's path, which may well have our name in it, for `pkill -f diagdist` to find.
HELPER_PYTHON = (os.path.realpath(getattr(sys, "_base_executable", sys.executable)), "-I", "-S", "-B")
STOPS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]  # Windows has only one
_WITNESS_SECONDS = 0.5  # a scheduler signals one process after another
_ANSWER_SECONDS = 10
_POLL_SECONDS = 0.05
_SI_KERNEL = 128
_LAST_SECONDS = 20  # that diagdist takes for its report, if it is told to stop after the job has ended


class Witness:
    def __init__(self, command: Sequence[str], folder: Path, limit: float) -> None:
        self._process = subprocess.Popen(
            [*HELPER_PYTHON, "-c", "exec(input())", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # which Ctrl-C does not reach
        )
        self._seen: list[tuple[int, float]] = []
        path = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        script = f"exec(open({str(HELPERS / 'witness.py')!a}, 'rb').read())"
        self._tell(f"{script}; main({str(folder)!a}, {min(limit, 1e9)}, {path!a})")

    def guard(self, pid: int) -> None:
        """Have it kill this process if diagdist is killed. 0 is none."""
        self._tell(str(pid))

    def has_seen(self, number: int) -> bool:
        """Each signal that it has had counts once."""
        self.catch_up()
        for seen in self._seen:
            if seen[0] == number:
                self._seen.remove(seen)
                return True
        return False

    def catch_up(self) -> None:
        """A signal that diagdist never got must not be taken for a later one's twin."""
        now, answer, output = time.monotonic(), b"", self._process.stdout
        self._seen = [(number, at) for number, at in self._seen if now - at < 4 * _WITNESS_SECONDS]
        self._tell("?")
        while output and not answer.endswith(b"\0") and select.select([output], [], [], _ANSWER_SECONDS)[0]:
            answer += output.read(256) or b"\0"
        self._seen += [(number, time.monotonic()) for number in answer if number]

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())


class Signals:
    """Make this before any other process or thread, since they are to inherit the block."""

    def __init__(self) -> None:
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._child: subprocess.Popen[bytes] | None = None
        self._has_started = threading.Event()
        if sys.platform == "win32":  # where Ctrl-C reaches the job through its console
            for number in (signal.SIGINT, signal.SIGBREAK):
                signal.signal(number, lambda got, _: self._received.put(got))
        else:
            self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the job's exit code is lost

    def pass_on(self, witness: Witness) -> None:
        """From a thread, so that nothing that diagdist does can hold a signal up. Raises RuntimeError."""
        if sys.platform != "win32":
            threading.Thread(target=self._pass_on_forever, args=(witness,), daemon=True).start()

    def start(
        self, command: Sequence[str], variables: Mapping[str, str], streams: Mapping[int, int]
    ) -> "subprocess.Popen[bytes]":
        """`streams` has the descriptors that are to replace some of ours. Raises OSError."""

        def spawn(words: Sequence[str]) -> "subprocess.Popen[bytes]":
            return subprocess.Popen(
                words,
                env=variables,
                stdout=streams.get(1),
                stderr=streams.get(2),
                close_fds=False,
                preexec_fn=None if sys.platform == "win32" else self._restore,
            )

        try:
            self._child = spawn(command)
        except OSError as error:
            self._child = spawn(_through_shell(command, error))
        self._has_started.set()
        return self._child

    def become(self, command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
        """Leave the job entirely alone. Raises OSError."""
        if sys.platform == "win32":
            sys.exit(self.start(command, variables, {}).wait())
        else:
            self._restore()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python has ignored for itself
                signal.signal(number, signal.SIG_DFL)
            try:
                os.execvpe(command[0], list(command), variables)
            except OSError as error:
                os.execve("/bin/sh", _through_shell(command, error), variables)

    def next(self, seconds: float) -> int | None:
        """Wait this long at most for a signal. The job's end may cut the wait short."""
        try:
            return self._received.get(timeout=seconds if sys.platform == "linux" else _POLL_SECONDS)
        except queue.Empty:
            return None

    def _restore(self) -> None:
        if sys.platform != "win32":
            signal.signal(signal.SIGCHLD, self._on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    if sys.platform != "win32":

        def _pass_on_forever(self, witness: Witness) -> None:
            self._has_started.wait()
            assert self._child
            while True:
                number, is_from_terminal = _take_signal()
                if not number:
                    witness.catch_up()
                    continue
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, where it stops nothing
                    self._received.put(number)
                    if self._child.returncode is not None and number in (*STOPS, signal.SIGINT):
                        time.sleep(_LAST_SECONDS)
                        os._exit(as_shell_code(self._child.returncode))
                if number != signal.SIGCHLD and not _has_reached_job(number, witness):
                    with contextlib.suppress(OSError):
                        if is_from_terminal and os.getpgid(self._child.pid) == self._child.pid:
                            os.killpg(self._child.pid, number)
                        else:
                            self._child.send_signal(number)
                if number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
                    _pause_with(self._child.pid, number)


def as_shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


def _through_shell(command: Sequence[str], error: OSError) -> list[str]:
    """A shell runs a script that has no `#!` line itself."""
    if error.errno != errno.ENOEXEC or sys.platform == "win32":
        raise error
    return ["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]]


def _has_reached_job(number: int, witness: Witness) -> bool:
    deadline = time.monotonic() + _WITNESS_SECONDS
    while not witness.has_seen(number):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


if sys.platform != "win32":

    def _take_signal() -> tuple[int, bool]:
        """The next one within a second that diagdist has not brought on itself, and whether a terminal sent it."""
        own_doing = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGXCPU)
        if sys.platform == "linux":
            if found := signal.sigtimedwait(signal.valid_signals(), 1):
                is_sent = found.si_code <= 0 and found.si_pid != os.getpid()
                if is_sent or found.si_signo not in own_doing:
                    return found.si_signo, found.si_code == _SI_KERNEL
        else:
            for _ in range(round(1 / _POLL_SECONDS)):
                for number in signal.sigpending() - set(own_doing):
                    return int(signal.sigwait([number])), False
                time.sleep(_POLL_SECONDS)
        return 0, False

    def _pause_with(pid: int, number: int) -> None:
        """If this signal pauses the job, pause too, so that the shell gets its terminal back."""
        deadline = time.monotonic() + 1
        with contextlib.suppress(psutil.Error):
            while time.monotonic() < deadline and signal.SIGCONT not in signal.sigpending():
                if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                    signal.raise_signal(number)
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
                    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
                    return
                time.sleep(0.01)


def die_of_ctrl_c() -> None:
    """At a terminal, a shell leaves its loop only if the command has died of Ctrl-C. It shows 130 either way."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(0) == os.getpgrp():
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.raise_signal(signal.SIGINT)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
