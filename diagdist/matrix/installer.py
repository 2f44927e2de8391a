"""Find an interpreter for a cell's environment, and install packages into that with uv or pip."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from diagdist.matrix import commands
from diagdist.matrix.log import Log
from diagdist.report.sanitize import one_line

VERSION = (
    "import sys, sysconfig;"
    "print('python=%d.%d%s' % (*sys.version_info[:2], 't' * bool(sysconfig.get_config_var('Py_GIL_DISABLED'))))"
)
INSTALL_SECONDS = 3600
QUESTION_SECONDS = 120
# An older pip rejects the wheels of PyTorch's indexes whose names are not normalised, such as Jinja2.
_PIP_REQUIREMENT = "pip>=24.2"
_SETTINGS_THAT_UV_IGNORES = re.compile("index|find-links|constraint|cert|proxy")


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


class NotInstalled(Exception):
    def __init__(self, reason: str, log: str = "") -> None:
        super().__init__(reason)
        self.log = log


class Installer:
    def __init__(self, python: Path, variables: Mapping[str, str], log: Log) -> None:
        self._python, self._variables, self._log = str(python), variables, log
        self._command: list[str] = []

    async def install(self, what: str, *arguments: str, advice: str = "") -> None:
        """Pass `arguments` to `pip install`. Raises NotInstalled, with `what` and `advice` in its message."""
        self._command = self._command or await self._choose_command()
        if self._command[0] != self._python:
            # uv would let UV_DEFAULT_INDEX, as a mirror sets it, override --index-url.
            arguments = tuple(re.sub(r"^--index-url\b", "--default-index", word) for word in arguments)
        await self.run(what, [*self._command, *arguments], advice)

    async def run(self, what: str, command: Sequence[str], advice: str = "") -> None:
        """Run any program that installs `what`."""
        done = await commands.run(command, self._variables, INSTALL_SECONDS, self._log.detail)
        if done.exit_code == 0:
            return
        why = _last_error(done.output) if done.exit_code else f"it took more than {INSTALL_SECONDS} s"
        raise NotInstalled(f"{what} could not be installed ({why}). {advice}".rstrip(". "), done.output)

    async def _choose_command(self) -> list[str]:
        pip = [self._python, "-m", "pip"]
        if uv := shutil.which("uv", path=self._variables.get("PATH")):
            settings = await commands.run([*pip, "config", "list"], self._variables, QUESTION_SECONDS)
            if not _SETTINGS_THAT_UV_IGNORES.search(settings.output):
                return [uv, "pip", "install", "--python", self._python]
        install = [*pip, "install", "--no-input"]
        try:
            await self.run("a recent pip", [*install, "--retries=1", _PIP_REQUIREMENT])
        except NotInstalled as problem:
            self._log.detail(f"{problem}. Going on with the old one.")  # a wheelhouse need not have pip
        return install


def _last_error(output: str) -> str:
    errors = re.findall(r"(?im)^\W*(?:error|critical|cause:)(?!\w).*", output)
    lines = errors or output.strip().splitlines() or ["no output"]
    return one_line(lines[-1], 200)
