"""Confine a command with bubblewrap: its own processes, its own loopback, and files under a throwaway layer.

A layer also cuts a socket or a pipe in the file system off from whatever listens there.
"""

import contextlib
import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from diagdist.agent import record
from diagdist.agent.trial.server import SCRATCH
from diagdist.errors import UsageError

_NEEDS = "reduce runs changed copies of your code, and does so only in a sandbox, which needs"
_APART = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session", "--die-with-parent"]
_NOT_LAYERED = ("/proc", "/sys", "/dev", "/run")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib*", "/etc", "/nix/store", "/gnu/store", "/opt/rocm*")
_GPUS = ("/dev/nvidia*", "/dev/kfd", "/dev/dri")
_PROBE_SECONDS = 20

Flags = list[str]


class Sandbox:
    records: Path
    _program: str

    def __init__(self, records: Path) -> None:
        """`records` is the one folder that a command can really write. Raises UsageError if there is no guard."""
        if sys.platform != "linux":
            raise UsageError(f"{_NEEDS} Linux and bubblewrap 0.10 or later")
        program = shutil.which("bwrap")
        if program is None:
            raise UsageError(
                f"{_NEEDS} bubblewrap 0.10 or later: install it from your system or from conda-forge"
            )
        self._program, self.records = program, records
        if problem := self._problem_with(["--overlay-src", str(records), "--tmp-overlay", "/mnt"]):
            raise UsageError(
                f"{_NEEDS} bubblewrap 0.10 or later, with user namespaces allowed. Here: {problem}"
            )

    def with_all_files(self, folder: str) -> Flags:
        """The job sees the files as they are, and whatever it writes is gone when it ends."""
        layers = [layer for path in ("/", folder) for layer in _layers(path)]
        return [*self._usable(layers), *self._rest(), "--chdir", folder]

    def with_file_in(self, folder: str, file: Path) -> Flags:
        """In the sandbox, the file is in `folder`. Its own folder, two levels into the records, is a link to that."""
        placed = ["--ro-bind", str(file), os.path.join(folder, file.name)]
        return [*placed, "--tmpfs", str(file.parents[1]), "--symlink", folder, str(file.parent)]

    def with_only(self, installed: Sequence[str], project: str) -> Flags:
        """It sees only the system and these folders, and can write only into an empty one."""
        flags: Flags = []
        system = [path for pattern in _SYSTEM for path in glob.glob(pattern)]
        if any(Path(project).is_relative_to(path) for path in system):
            hidden = ["--tmpfs", project]
        else:
            hidden = []
        agent = str(Path(record.__file__).parent)
        for paths, then in ((system, hidden), (_outermost([*installed, agent]), [])):
            flags += [*self._usable([layer for path in paths for layer in _layers(path)]), *then]
        mounts = [
            flags[place + 1] for place, flag in enumerate(flags) if flag in ("--tmp-overlay", "--tmpfs")
        ]
        flags += [*self._rest(), "--tmpfs", SCRATCH, "--chdir", SCRATCH]
        return [*flags, *(word for path in dict.fromkeys([*mounts, "/"]) for word in ("--remount-ro", path))]

    def start(
        self,
        flags: Flags,
        command: Sequence[str],
        variables: Mapping[str, str],
        output: IO[bytes],
        pipes: bool = False,
    ) -> "subprocess.Popen[bytes]":
        """Killing the process ends all that is in the sandbox."""
        process = subprocess.Popen(
            [self._program, *_APART, "--hostname", "localhost", *flags, "--", *command],
            env=variables,
            stdin=subprocess.PIPE if pipes else subprocess.DEVNULL,
            stdout=subprocess.PIPE if pipes else output,
            stderr=output,
            start_new_session=True,
            preexec_fn=_be_first_to_go,
        )
        return process

    def _rest(self) -> Flags:
        flags = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm", "--ro-bind-try", "/sys", "/sys"]
        for device in (path for pattern in _GPUS for path in glob.glob(pattern)):
            flags += ["--dev-bind", device, device]
        return [*flags, "--bind", str(self.records), str(self.records)]

    def _usable(self, layers: Sequence[Flags]) -> Flags:
        """Some file systems take no layer. Those stay out of sight."""
        flags = [word for layer in layers for word in layer]
        if not self._problem_with(_probing(layers)):
            return flags
        if len(layers) == 1:
            return []
        half = len(layers) // 2
        return [*self._usable(layers[:half]), *self._usable(layers[half:])]

    def _problem_with(self, flags: Flags) -> str:
        command = [self._program, *_APART, "--ro-bind", "/", "/", *flags, "--", "true"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        return (done.stderr.strip() or "it failed") if done.returncode else ""


def _probing(layers: Sequence[Flags]) -> Flags:
    """The same layers, each at a place of its own."""
    flags = ["--tmpfs", "/mnt"]
    for number, layer in enumerate(layers):
        flags += [*layer[:-1], f"/mnt/{number}"]
    return flags


def _layers(path: str) -> Iterator[Flags]:
    """The kernel puts no layer over a folder that has mounts in it, so such a one is taken entry by entry."""
    if path in _NOT_LAYERED:
        return
    if os.path.islink(path):
        yield ["--symlink", os.readlink(path), path]
    elif os.path.isfile(path):
        yield ["--ro-bind", path, path]
    elif not os.path.isdir(path):
        return
    elif any(mount != path and Path(mount).is_relative_to(path) for mount in _mounts()):
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(path)):
                yield from _layers(os.path.join(path, name))
    else:
        yield ["--overlay-src", path, "--tmp-overlay", path]


def _mounts() -> list[str]:
    lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    return [re.sub(r"\\(\d{3})", lambda found: chr(int(found[1], 8)), line.split(" ")[4]) for line in lines]


def _outermost(paths: Sequence[str]) -> list[str]:
    """Each also under its real name, and none that is inside another."""
    found = sorted(
        {each for path in paths for each in (os.path.abspath(path), os.path.realpath(path))} - {"/"}
    )
    return [
        path
        for path in found
        if not any(other != path and Path(path).is_relative_to(other) for other in found)
    ]


def _be_first_to_go() -> None:
    """If a trial fills the memory, the kernel is to end that, and not the user's other work."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
