"""Running diagdist as a user does, and breaking the machine under it."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
DIAGDIST = (sys.executable, "-m", "diagdist")
UNSHARE = ("unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")
PATIENCE = int(os.environ.get("TEST_PATIENCE", 600))  # only ends a test that would never end
QUICK_VENV = {"PYTHONPATH": CHECKOUT / "tests/data/quick_venv"}

# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _can_unshare():
    return (
        bool(shutil.which("unshare") and shutil.which("ip"))
        and not subprocess.run([*UNSHARE, "true"], capture_output=True).returncode
    )


def _can_sandbox():
    command = [
        "bwrap",
        "--unshare-all",
        "--ro-bind",
        "/",
        "/",
        "--overlay-src",
        "/usr/bin",
        "--tmp-overlay",
        "/mnt",
        "true",
    ]
    return bool(shutil.which("bwrap")) and not subprocess.run(command, capture_output=True).returncode


needs_namespaces = pytest.mark.skipif(not _can_unshare(), reason="needs root, unshare and ip")
needs_sandbox = pytest.mark.skipif(not _can_sandbox(), reason="needs bubblewrap 0.10, and user namespaces")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and signals")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def variant(*values, **options):
    """A parameter set for a further real job of a kind that the test's other sets cover."""
    return pytest.param(*values, marks=pytest.mark.variant, **options)


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def report(self):
        assert self.out.startswith("{"), self.err
        return json.loads(self.out)

    @property
    def results(self):
        return {result["id"]: result for result in self.report["results"]}

    @property
    def roots(self):
        """The status of each root cause, in order."""
        problems = [r for r in self.report["results"] if r["status"] not in ("pass", "skip")]
        return [(result["status"], result["cause"]) for result in problems if not result["due_to"]]

    def refused(self, *words):
        """Whether it gave exit 2 and one line with these words."""
        assert (self.code, self.out, len(self.err.splitlines())) == (2, "", 1), self
        return all(word in self.err for word in words)


class Tracked:
    """Variables that mark a command's descendants and give them a temporary folder of their own."""

    def __init__(self, variables=None):
        self.mark, self.folder = uuid.uuid4().hex, Path(tempfile.mkdtemp(prefix="t-"))
        ours = {"TEST_MARK": self.mark, "TMPDIR": str(self.folder), "TEMP": str(self.folder)}
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        outer = {
            n: v
            for n, v in os.environ.items()
            if not n.startswith(("GITHUB_", "GH_", "DIAGDIST_", "PYTEST_"))
        }
        self.variables = {**outer, "PATH": path, **ours, **{n: str(v) for n, v in (variables or {}).items()}}

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def assert_clean(self, files=True):
        with contextlib.suppress(AssertionError):
            wait_until(
                lambda: not self.processes(), 20
            )  # multiprocessing's tracker ends just after its parent
        survivors = self.processes()
        commands = [process.cmdline() for process in survivors]
        for process in survivors:
            process.kill()
        left = [path.name for path in self.folder.iterdir()]
        shutil.rmtree(self.folder, ignore_errors=True)
        assert not commands
        assert not (files and left), left


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def execute(
    *command, variables=None, cwd=None, shell=None, host=None, stdin="", leaves_files=False, patience=PATIENCE
):
    """Run a command, and assert that it leaves nothing behind.

    `shell` runs first in the same shell. So does `host`, but on a new machine with only loopback.
    """
    command = [str(word) for word in command]
    if shell or host is not None:
        setup = shell or f"ip link set lo up; hostname localhost\n{host}"
        command = [*(() if shell else UNSHARE), "sh", "-ec", f'{setup}\nexec "$@"', "sh", *command]
    tracked = Tracked(variables)
    done = subprocess.run(
        command,
        env=tracked.variables,
        cwd=cwd,
        input=stdin,
        capture_output=True,
        timeout=patience,
        encoding="utf-8",
        errors="replace",
    )
    tracked.assert_clean(files=not leaves_files)
    return Run(done.returncode, done.stdout, done.stderr)


def diagdist(*arguments, **options):
    return execute(*DIAGDIST, *arguments, **options)


def doctor(*arguments, **options):
    return diagdist("doctor", "--format=json", *arguments, **options)


def replacing(path, text):
    """Shell code that puts `text` in the place of a system file, inside a namespace."""
    return (
        f'f=$(mktemp -p /dev/shm); printf %s {shlex.quote(text)} >"$f"; mount --bind "$f" {path}; rm "$f"\n'
    )


_SABOTAGE = """\
import builtins, os, signal, sys, time
def sabotage(torch, dist):
{code}
def importing(name, *arguments, real=builtins.__import__, **options):
    module = real(name, *arguments, **options)
    torch = sys.modules.get("torch")
    if builtins.__import__ is importing and torch and not torch.__spec__._initializing:
        builtins.__import__ = real
        sabotage(torch, torch.distributed)
    return module
builtins.__import__ = importing
"""


def python_with(folder, files, setup=""):
    """An interpreter that finds these files first."""
    for name, text in files.items():
        (folder / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "site" / name).write_text(text)
    path = folder / "python"
    site, real = shlex.quote(str(folder / "site")), shlex.quote(sys.executable)
    path.write_text(
        f'#!/bin/sh\n{setup}\nexport PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{site}\nexec {real} "$@"\n'
    )
    path.chmod(0o755)
    return path


def sabotaged_python(folder, code):
    """An interpreter that runs `code` in every process, just after the real torch is imported."""
    body = textwrap.indent(textwrap.dedent(code), "    ")
    return python_with(folder, {"sitecustomize.py": _SABOTAGE.format(code=body)})


# What the Windows wheels do.
NO_LIBUV = """
    real = dist.TCPStore.__init__
    def init(self, *arguments, use_libuv=True, **options):
        "use_libuv"
        if use_libuv:
            raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")
        real(self, *arguments, use_libuv=False, **options)
    hooked = getattr(real, "__wrapped__", None)
    if hooked:  # the hook belongs on the outside
        real.__closure__[0].cell_contents, real = init, hooked
    else:
        dist.TCPStore.__init__ = init
"""
ALL_REDUCE_JOB = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
print(f"total={int(total)}", flush=True)
dist.destroy_process_group()
"""
TORCHRUN = ("-m", "torch.distributed.run", "--nproc_per_node=2")
