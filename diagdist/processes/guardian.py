"""The process that cleans up if diagdist is killed outright (POSIX; Windows has Job Objects)."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from diagdist.processes import trees

# Isolated from site hooks, and importing nothing until it is needed.
_WATCH = """\
import sys
sys.stdin.read()
sys.path[:] = sys.argv[2:]
from diagdist.processes.guardian import clean_up
clean_up(sys.argv[1])
"""


def start(scratch: Path) -> "subprocess.Popen[bytes]":
    """Start a guardian. It acts when its input closes, which means that we have died."""
    paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-B", "-c", _WATCH, str(scratch), *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def dismiss(guardian: "subprocess.Popen[bytes]") -> None:
    guardian.kill()
    guardian.communicate()


def clean_up(scratch: str, finder: trees.ProcessFinder | None = None) -> None:
    """The guardian has no finder that is as old as the processes."""
    find = (finder or trees.ProcessFinder(looks_at_all=True)).find
    trees.end(lambda: find(lambda _, marker: marker.startswith(scratch + os.sep)))
    shutil.rmtree(scratch, ignore_errors=True)
