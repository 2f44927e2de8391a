"""`diagdist run`: start the user's job as it would start alone, and watch it from the side."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from diagdist.agent.startup import STEPS_VARIABLE, Part
from diagdist.errors import UsageError
from diagdist.processes import records, trees
from diagdist.watch import leftovers, signals
from diagdist.watch.local import AuditOptions, LocalJob
from diagdist.watch.output import Output
from diagdist.watch.signals import Signals, Witness
from diagdist.watch.watcher import AUDITED, Settings, Watcher

LOOK_SECONDS = 1
_STATUS_SECONDS = 0.25  # within which `diagdist status` is noticed
_CTRL_C_SECONDS = 60  # for which a Ctrl-C explains the job's end
_LAST_SIGNAL_SECONDS = 0.05
_PARTS = (Part.CRASHES, Part.FAILURES, Part.CALLS)


def run(settings: Settings) -> int:
    """The job's exit code. Raises OSError only if the command cannot be started."""
    _hold_closed_streams()
    caught, finder, folder = Signals(), trees.ProcessFinder(), None
    variables = _as_inherited(dict(settings.variables))
    try:
        folder = Path(tempfile.mkdtemp(prefix="diagdist-")).absolute()
        witness = Witness(settings.command, folder, settings.hang_after)
        caught.pass_on(witness)
    except (OSError, RuntimeError) as error:
        if settings.audit:
            raise UsageError(f"there is no temporary folder or no process for the audit: {error}") from None
        settings.complain(f"the job runs unwatched, for want of a temporary folder or a process: {error}")
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        caught.become(settings.command, variables)
    try:
        output = Output()
        variables = _with_agent(variables, folder, settings.audit)
        child = caught.start(settings.command, variables, output.streams)
        witness.guard(child.pid)
        output.after_start()
        _lift_processor_limit()
        members = trees.marked_with(str(folder), finder, child.pid)
        local = LocalJob(folder, child.pid, members, output, settings.hang_after, audit=settings.audit)
        code = _watch(child, caught, witness, Watcher(local, settings), output, settings)
    finally:
        witness.dismiss()
        shutil.rmtree(folder, ignore_errors=True)
    if sys.platform != "win32" and code == -signal.SIGINT:
        signals.die_of_ctrl_c()
    return signals.as_shell_code(code)


def _with_agent(variables: dict[str, str], folder: Path, audit: AuditOptions | None) -> dict[str, str]:
    parts, variables = list(_PARTS), {**variables, trees.MARKER: str(folder)}
    if audit:
        parts.append(Part.AUDIT)
        variables[STEPS_VARIABLE] = str(audit.steps)
    if audit and audit.is_on_cpu:
        parts.append(Part.ON_CPU)
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return records.with_agent(variables, folder, parts)


def _watch(
    child: "subprocess.Popen[bytes]",
    caught: Signals,
    witness: Witness,
    watcher: Watcher,
    output: Output,
    settings: Settings,
) -> int:
    workers, hangs, guarded = watcher.local.workers, watcher.local.hangs, watcher.guarded
    ending = _wait(child, caught, watcher)
    if ending is None:
        witness.guard(0)
        workers.note_exit(child.pid, child.returncode)  # under srun, the command is itself a rank
        ending = guarded(lambda: watcher.last_look(child.returncode))
    if ending is not None:
        command = child.pid if child.returncode is None else 0
        guarded(lambda: leftovers.end_job(command, workers, settings.complain, is_hung=ending != AUDITED))
        child.poll()
    code = child.returncode if ending is None else ending
    output.drain()
    guarded(lambda: watcher.conclude(code))
    if ending is None:
        guarded(
            lambda: leftovers.end_left_ranks(
                workers, hangs, settings.hang_after, settings.complain, code != 0
            )
        )
    return code


def _wait(child: "subprocess.Popen[bytes]", caught: Signals, watcher: Watcher) -> int | None:
    """Wait for the command's end. If it is to be ended instead, return the exit code for that."""
    interrupts: list[float] = []
    next_look, is_over = time.monotonic() + LOOK_SECONDS, False
    while True:
        if is_over:  # the signal that ended it may only now reach us
            number = caught.next(_LAST_SIGNAL_SECONDS if child.returncode else 0)
        else:
            number = caught.next(min(max(next_look - time.monotonic(), 0), _STATUS_SECONDS))
            watcher.guarded(watcher.answer_status)
        if number == signal.SIGINT:
            interrupts.append(time.monotonic())
            next_look = 0
        elif number in signals.STOPS:
            watcher.guarded(functools.partial(watcher.before_stop, number))
        elif number is None and is_over:
            return None
        if time.monotonic() >= next_look:
            next_look = time.monotonic() + LOOK_SECONDS
            interrupts = [at for at in interrupts if at > next_look - _CTRL_C_SECONDS]
            ending = watcher.guarded(functools.partial(watcher.look, len(interrupts)))
            if ending is not None:
                return ending
        is_over = child.poll() is not None


def _hold_closed_streams() -> None:
    """So that none of our own files gets the number of a standard stream. For the job they stay closed."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(number)


def _as_inherited(variables: dict[str, str]) -> dict[str, str]:
    """In the C locale, Python has set LC_CTYPE for itself. The job is not to inherit that."""
    if sys.platform != "win32" and "LC_CTYPE" in variables:
        inherited = psutil.Process().environ().get("LC_CTYPE")
        if inherited is None:
            del variables["LC_CTYPE"]
        else:
            variables["LC_CTYPE"] = inherited
    return variables


def _lift_processor_limit() -> None:
    """Once the job has inherited it. If diagdist reached it, that would end the job."""
    if sys.platform != "win32":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_CPU)[1]
        resource.setrlimit(resource.RLIMIT_CPU, (hard, hard))
