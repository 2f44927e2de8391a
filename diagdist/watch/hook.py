"""--on-verdict: run the user's command beside the job, with the verdict on its standard input."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict

import psutil

from diagdist.model.report import Report
from diagdist.processes import trees
from diagdist.report import markers

LIMIT_SECONDS = 60


class Hook:
    def __init__(self, command: str, complain: Callable[[str], None]) -> None:
        self._command, self._complain = command, complain
        self._threads: list[threading.Thread] = []

    def start(self, report: Report, facts: Mapping[str, object]) -> None:
        """It runs in a thread, so that it holds up neither the job nor its watching."""
        from diagdist.report.redaction import without_secrets  # which a healthy job has no need of

        report = without_secrets(report)
        verdict = markers.verdict_of(report)
        unexplained = markers.Verdict(command=report.command, cause="", seen=report.results[0].summary)
        fields = {**asdict(verdict or unexplained), "cause": verdict and verdict.cause, **facts}
        thread = threading.Thread(target=self._run, args=(json.dumps(fields) + "\n",), daemon=True)
        thread.start()
        self._threads.append(thread)

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _run(self, verdict: str) -> None:
        try:
            process = subprocess.Popen(
                self._command,
                shell=True,
                stdin=subprocess.PIPE,
                stdout=2,  # standard output belongs to the job
                start_new_session=True,  # so that `kill 0` in it reaches nothing else
                preexec_fn=None if sys.platform == "win32" else _unblock_signals,
            )
        except OSError as error:
            self._complain(f"the command of --on-verdict cannot be run: {error.strerror}")
            return
        try:
            process.communicate(verdict.encode(), timeout=LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            _kill(process)
            self._complain(f"the command of --on-verdict was ended after {LIMIT_SECONDS} s")
        else:
            if process.returncode:
                self._complain(f"the command of --on-verdict failed with exit code {process.returncode}")


def _unblock_signals() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError, psutil.Error):
        if sys.platform == "win32":
            for child in trees.descendants([psutil.Process(process.pid)]):
                child.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
