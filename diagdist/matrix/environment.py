"""A cell's own environment: built once, verified after every install, and reused."""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from diagdist.matrix import commands, interpreters, sources
from diagdist.matrix.plan import Cell
from diagdist.matrix.values import MOVING, numbers
from diagdist.report.plain import one_line

INSTALL_SECONDS = 3600
MOVING_LIFETIME = 24 * 3600  # after which latest and nightly are installed afresh
_ASK = interpreters.VERSION + "; import importlib.metadata as m; print('torch=' + m.version('torch'))"
_SOURCE_FILE = re.compile(
    r".*\.(py[ix]?|toml|cfg|in|lock|c|cc|cpp|cuh?|h|hpp|rs|whl)|(requirements|constraints).*\.txt"
)
_NOT_SOURCE = re.compile(r"\..*|__pycache__|build|dist|node_modules|.*\.egg-info")


class NotInstalled(Exception):
    def __init__(self, reason: str, log: str = "") -> None:
        super().__init__(reason)
        self.log = log


class Environment:
    def __init__(self, cell: Cell, folder: Path, variables: Mapping[str, str], say: commands.Say) -> None:
        self._cell, self._folder, self._say = cell, folder, say
        self._source = sources.chosen(cell, variables)
        on_windows = sys.platform == "win32"
        scripts = folder / ("Scripts" if on_windows else "bin")
        self.python = (folder if on_windows and self._source == "conda" else scripts) / (
            "python.exe" if on_windows else "python"
        )
        own = dict.fromkeys(map(str, (self.python.parent, scripts, *[folder / "Library/bin"] * on_windows)))
        self._outside = dict(variables)
        self.variables = {n: v for n, v in variables.items() if n not in ("PYTHONHOME", "CONDA_PREFIX")}
        self.variables |= {
            "PATH": os.pathsep.join([*own, variables.get("PATH", "")]),
            "VIRTUAL_ENV": str(folder),
        }
        self.torch = ""

    async def ensure_torch(self) -> None:
        stamp, wanted = self._folder / "torch.stamp", _digest([self._source])
        with contextlib.suppress(OSError, NotInstalled):
            is_stale = self._cell.torch in MOVING and time.time() - stamp.stat().st_mtime > MOVING_LIFETIME
            if stamp.read_text() == wanted and not is_stale:
                return await self._verify()
        if self._cell.torch == "nightly" and self._source in ("pypi", "conda"):
            raise NotInstalled(f"{self._source} has no nightly torch. {sources.ADVICE}")
        if reason := sources.why_unreachable(self._source):
            raise NotInstalled(reason)
        self._say(f"Installing Python {self._cell.python} and torch {self._cell.torch}")
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        await (self._from_conda() if self._source == "conda" else self._from_wheels())
        await self._verify()
        stamp.write_text(wanted)

    async def ensure_packages(self, requirements: Sequence[str]) -> None:
        """diagdist, where this Python can run it, and the user's packages. Again only if a source file changed."""
        arguments = [
            word for item in requirements for word in (shlex.split(item) if item.startswith("-") else [item])
        ]
        folders = [Path(path) for word in arguments if os.path.isdir(path := word.partition("[")[0])]
        named = [Path(word) for word in arguments if os.path.isfile(word)]
        stamp = self._folder / "packages.stamp"
        wanted = _digest([*arguments, *_file_states([sources.PACKAGE, *folders], named)])
        if stamp.is_file() and stamp.read_text() == wanted:
            return
        self._say("Installing the packages for the tests")
        stamp.unlink(missing_ok=True)
        pins = self._folder / "constraints.txt"
        pins.write_text(f"torch=={self.torch}\n{self._numpy(self.torch)}\n")
        if numbers(self._cell.python) >= (3, 10):
            own = str(sources.own_copy(self._folder))
            await self._pip("diagdist", own)
            await self._pip("diagdist", "--force-reinstall", "--no-deps", own)
        before = self.torch
        if arguments:
            await self._pip("the packages under `install`", "--constraint", pins.as_uri(), *arguments)
        await self._verify()
        if self.torch != before:
            (self._folder / "torch.stamp").unlink()
            raise NotInstalled(f"the packages under `install` replaced torch {before} with {self.torch}")
        stamp.write_text(wanted)

    async def _verify(self) -> None:
        """From the metadata: a torch that cannot be imported is for the doctor to find."""
        answer = await commands.run([self.python, "-I", "-c", _ASK], self.variables, 120)
        found = dict(re.findall(r"^(python|torch)=(\S+)", answer.output, re.MULTILINE))
        cell, self.torch = self._cell, found.get("torch", "")
        wanted = numbers(cell.torch)
        is_right = self.torch and numbers(self.torch)[: len(wanted)] == wanted
        if (
            not is_right
            or found.get("python") != cell.python
            or (cell.torch == "nightly" and "dev" not in self.torch)
        ):
            raise NotInstalled(
                f"wanted Python {cell.python} and torch {cell.torch}, "
                f"but got {found.get('python')} and {self.torch or 'none'}",
                answer.output,
            )

    def _numpy(self, torch: str) -> str:
        first_for_numpy_2 = (2, 4, 1) if sys.platform == "win32" else (2, 3)
        return "numpy<2" if torch not in MOVING and numbers(torch) < first_for_numpy_2 else "numpy"

    async def _from_conda(self) -> None:
        cell, path = self._cell, self._outside.get("PATH")
        if not (
            program := next(
                filter(None, (shutil.which(n, path=path) for n in ("micromamba", "mamba", "conda"))), None
            )
        ):
            raise NotInstalled(f"the conda source needs micromamba on PATH. {sources.ADVICE}")
        build = (
            f"pytorch={'*' if cell.torch in MOVING else cell.torch + '.*'}={'cuda' if cell.gpus else 'cpu'}*"
        )
        python = "python-freethreading" if cell.python.endswith("t") else "python"
        packages = [f"{python}={cell.python.removesuffix('t')}", build, self._numpy(cell.torch), "pip"]
        create = [
            program,
            "create",
            "--yes",
            "--quiet",
            "--prefix",
            str(self._folder),
            "--override-channels",
            "-c",
            "conda-forge",
        ]
        await self._install("torch from conda-forge", [*create, *packages], sources.ADVICE)

    async def _from_wheels(self) -> None:
        cell = self._cell
        if python := await interpreters.find(cell.python, self._outside):
            create = [*python, "-m", "venv"]
        elif uv := shutil.which("uv", path=self._outside.get("PATH")):
            create = [uv, "venv", "--seed", "--no-project", "--python", cell.python]
        else:
            raise NotInstalled(
                f"there is no Python {cell.python} on PATH or in pyenv; install it or uv, or set {sources.VARIABLE}=conda"
            )
        await self._install(f"Python {cell.python}", [*create, str(self._folder)])
        series = ".*" * (len(numbers(cell.torch)) == 2)
        torch = {"latest": ["torch"], "nightly": ["--pre", "torch"]}.get(
            cell.torch, [f"torch=={cell.torch}{series}"]
        )
        index = [] if self._source == "pypi" else ["--index-url", self._source]
        await self._pip(f"torch {cell.torch}", *index, *torch, advice=sources.ADVICE)
        await self._verify()
        await self._pip("numpy", self._numpy(self.torch))

    async def _pip(self, what: str, *arguments: str, advice: str = "") -> None:
        installer = [str(self.python), "-m", "pip", "install", "--no-input"]
        if uv := shutil.which("uv", path=self._outside.get("PATH")):
            settings = await commands.run([self.python, "-m", "pip", "config", "list"], self.variables, 120)
            if not re.search(
                "index|find-links|constraint|cert|proxy", settings.output
            ):  # uv would ignore these
                installer = [uv, "pip", "install", "--python", str(self.python)]
        await self._install(what, [*installer, *arguments], advice)

    async def _install(self, what: str, command: list[str], advice: str = "") -> None:
        done = await commands.run(command, self._outside, INSTALL_SECONDS)
        if done.exit_code != 0:
            errors = (
                re.findall(r"(?im)^\W*(?:error|critical)\b.*", done.output)
                or done.output.strip().splitlines()
                or ["no output"]
            )
            why = one_line(errors[-1], 200) if done.exit_code else f"it took more than {INSTALL_SECONDS} s"
            raise NotInstalled(f"{what} could not be installed ({why}). {advice}".rstrip(". "), done.output)


def _file_states(folders: Sequence[Path], named: Sequence[Path]) -> Iterator[str]:
    paths = list(named)
    for top in folders:
        for folder, inner, names in os.walk(top):
            is_foreign = "pyvenv.cfg" in names or ".diagdist-files" in names  # an environment, or a report
            inner[:] = [] if is_foreign else [name for name in inner if not _NOT_SOURCE.fullmatch(name)]
            paths += [Path(folder, name) for name in names if _SOURCE_FILE.fullmatch(name) and not is_foreign]
    for path in sorted(paths):
        with contextlib.suppress(OSError):
            yield f"{path} {path.stat().st_mtime_ns} {path.stat().st_size}"


def _digest(parts: Sequence[str]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
