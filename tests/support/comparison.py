"""Run one job alone and under `diagdist run`, do the same to both, and compare how they end."""

import contextlib
import difflib
import os
import pprint
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import CHECKOUT, DIAGDIST, PATIENCE, Tracked, wait_until

JOB = CHECKOUT / "tests/data/varied_job.py"
STUB = {"PYTHONPATH": CHECKOUT / "tests/data/stub_torch"}
_NO_PY_SPY = (
    "import diagdist.cli as c, diagdist.processes.live_stacks as s; s.py_spy = lambda: None; exit(c.main())"
)
WITHOUT_PY_SPY = (sys.executable, "-c", _NO_PY_SPY)
KINDS = "collects forks single coroutines pools handlers sigwait descriptors debugger profiler raises crashes exits"
TARGETS = ("the first", "the group", "every process", "its name", "the job")
HARMLESS = ("SIGURG", "SIGWINCH", "SIGCONT", "SIGPIPE", "SIGXFSZ", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGSTOP")
FATAL = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 ALRM TERM XCPU VTALRM PROF IO PWR SYS RTMIN"
SIGNALS = (*HARMLESS, *(f"SIG{name}" for name in FATAL.split()))
_OURS = re.compile(
    r"\n--- diagdist report\n.*?\n--- end of diagdist report[^\n]*\n|diagdist: [^\n]*\n", re.S | re.M
)
_FULL_DISK = 'mount -t tmpfs -o size=1m small "$TMPDIR"; exec "$@"'


@dataclass(frozen=True)
class Case:
    kind: str
    event: str = "nothing"  # a signal, "standstill", "full disk", "slow reader" or "lost reader"
    target: str = ""
    output: str = "pipes"  # or "merged", or "file"
    ignored: str = ""  # a signal that the job inherits as ignored
    has_py_spy: bool = True
    is_real: bool = False

    def __str__(self):
        return "-".join(str(value) for value in vars(self).values() if isinstance(value, str) and value)


def cases(count, seed):
    """Each signal goes to each set of processes in turn. The rest is drawn."""
    draw = random.Random(seed)
    events = [(name, target) for name in SIGNALS for target in TARGETS]
    events += [
        (name, "") for name in ("nothing", "standstill", "full disk", "slow reader", "lost reader")
    ] * 20
    for number in range(count):
        event, target = events[number % len(events)]
        kind = draw.choice([*KINDS.split(), *["handlers"] * 4 * bool(target)])
        if kind == "handlers" and event == "SIGSTOP":
            kind = "exits"
        output = draw.choice(["pipes", "merged"] if "reader" in event else ["pipes", "merged", "file"])
        ignored = draw.choice(["", "", "", "SIGINT", "SIGHUP"])
        yield Case(kind, event, target, output, ignored, has_py_spy=draw.random() < 0.6)


def difference(case, python, folder):
    """Empty if there is none."""
    os.mkfifo(folder / "pipe")
    run = (*(DIAGDIST if case.has_py_spy else WITHOUT_PY_SPY), "run", "--hang-after=2", "--")
    alone, watched = (
        _ending(case, (*prefix, python, JOB, case.kind, case.event), folder) for prefix in ((), run)
    )
    assert "ready" in alone["files"], alone
    lines = (pprint.pformat(ending, width=200).splitlines() for ending in (alone, watched))
    return "\n".join(list(difflib.unified_diff(*lines, "alone", "watched", n=0, lineterm=""))[:30])


def _ending(case, command, folder):
    torch = {"TORCHINDUCTOR_CACHE_DIR": folder / "cache"} if case.is_real else STUB
    tracked = Tracked({"OMP_NUM_THREADS": 1, "PYTHONHASHSEED": 0, **torch})
    (work := folder / "work").mkdir()
    if case.event == "full disk":
        command = ("unshare", "--mount", "sh", "-ec", _FULL_DISK, "sh", *command)
    start = ("env", "--default-signal", *([f"--ignore-signal={case.ignored}"] if case.ignored else []))
    with (folder / "log").open("w+b") as log, (folder / "pipe").open("r+b", 0) as pipe:
        out, err = {"pipes": (-1, -1), "merged": (-1, -2), "file": (log, log)}[case.output]
        job = subprocess.Popen(
            ["prlimit", "--core=0", *start, *map(str, command)],
            env=tracked.variables,
            cwd=work,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        wait_until(lambda: (work / "ready").exists() or job.poll() is not None)
        _do(case, job, tracked)
        pipe.write(b"\n")
        if case.event == "slow reader":
            time.sleep(2)
        outputs = job.communicate(timeout=PATIENCE)
        log.seek(0)
        texts = [(data or b"").decode() for data in (*outputs, log.read())]
    tracked.assert_clean(files=case.event != "SIGKILL")
    files = {path.name: path.is_file() and path.read_text() for path in work.iterdir()}
    shutil.rmtree(work)
    return {
        "code": 128 - job.returncode if job.returncode < 0 else job.returncode,
        "output": [re.sub(r"pid=\d+", "", _OURS.sub("", text)).splitlines() for text in texts],
        "files": files,
    }


def _do(case, job, tracked):
    if case.event == "full disk":
        subprocess.run(f"cat /dev/zero >/proc/{job.pid}/root{tracked.folder}/filler 2>&-", shell=True)
    if case.event == "lost reader":
        (job.stderr or job.stdout).close()
        job.stdout, job.stderr = job.stdout if job.stderr else None, None
        time.sleep(0.3)
    if not case.target:
        return
    first = psutil.Process(job.pid)
    everyone = [first, *first.children(recursive=True)]
    own = next(filter(_has_pipe, everyone))
    wait_until(lambda: own.status() == psutil.STATUS_SLEEPING)
    time.sleep(0.2)  # it is in its read by then, so that a traceback shows the same line
    chosen = {
        "the first": [first],
        "the group": [each for each in everyone if _group_of(each) == job.pid],
        "every process": everyone,
        "its name": [each for each in everyone if JOB.name in " ".join(_words_of(each))],
        "the job": [own],
    }[case.target]
    for name in (case.event, *(["SIGCONT"] if case.event == "SIGSTOP" else [])):
        for process in chosen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(getattr(signal, name))
    is_outlived = case.event in (*HARMLESS, case.ignored) or case.kind == "handlers"
    if is_outlived and case.event != "SIGKILL":
        time.sleep(0.8)
    else:
        wait_until(lambda: not own.is_running() or own.status() == psutil.STATUS_ZOMBIE)


def _has_pipe(process):
    with contextlib.suppress(OSError):
        return any(each.readlink().name == "pipe" for each in Path(f"/proc/{process.pid}/fd").iterdir())


def _group_of(process):
    with contextlib.suppress(OSError):
        return os.getpgid(process.pid)


def _words_of(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []
