"""Find an interpreter of a given version. Each candidate is asked, since a shim may lead nowhere."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from diagdist.matrix import commands

VERSION = (
    "import sys, sysconfig;"
    "print('python=%d.%d%s' % (*sys.version_info[:2], 't' * bool(sysconfig.get_config_var('Py_GIL_DISABLED'))))"
)


async def find(version: str, variables: Mapping[str, str]) -> list[str] | None:
    """The command that starts it."""
    for command in _candidates(version, variables):
        answer = await commands.run([*command, "-I", "-c", VERSION], variables, 60)
        if f"python={version}" in answer.output.split():
            return command
    return None


def _candidates(version: str, variables: Mapping[str, str]) -> Iterator[list[str]]:
    yield [sys.executable]
    folders = variables.get("PATH", "").split(os.pathsep)
    pyenv = Path(variables.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    folders += [str(folder) for folder in pyenv.glob(f"versions/{version.removesuffix('t')}.*/bin")]
    # Windows has no python3.12.exe, only a python.exe in each folder.
    for name in (f"python{version}", *(["python"] if sys.platform == "win32" else [])):
        paths = (shutil.which(os.path.join(folder, name)) for folder in folders if folder)
        yield from ([path] for path in dict.fromkeys(paths) if path)
    if launcher := shutil.which("py", path=variables.get("PATH")):
        yield [launcher, f"-{version}"]
