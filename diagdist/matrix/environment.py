"""A cell's own environment: built once, verified after every install, and reused."""

import ast
import contextlib
import hashlib
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from diagdist.matrix import commands, installer, sources
from diagdist.matrix.installer import QUESTION_SECONDS, Installer, NotInstalled
from diagdist.matrix.log import Log
from diagdist.matrix.plan import Cell
from diagdist.matrix.values import MOVING, release_of
from diagdist.model.report import Environment, Report

MOVING_LIFETIME = 24 * 3600  # after which latest and nightly are installed afresh
# These are compiled against one build of torch, so they must come from the same index.
COMPANIONS = ("torchvision", "torchaudio")
_ASK = f"""{installer.VERSION}
import importlib.metadata
print("site=" + ascii(sysconfig.get_path("purelib")))
for found in reversed(list(importlib.metadata.distributions())):
    print("package=%s %s" % (found.metadata["Name"], found.version))
"""
_SOURCE_FILE = re.compile(
    r".*\.(py[ix]?|toml|cfg|in|lock|c|cc|cpp|cuh?|h|hpp|rs|whl)|(requirements|constraints).*\.txt"
)
_USES_TORCH = re.compile(r"(python[\d.]*|py\.?test|coverage|torchrun|accelerate|deepspeed)(\.exe)?")
_NOT_SOURCE = re.compile(r"\..*|__pycache__|build|dist|node_modules|.*\.egg-info")


class CellEnvironment:
    def __init__(self, cell: Cell, folder: Path, variables: Mapping[str, str], log: Log) -> None:
        self._cell, self._folder, self._log = cell, folder, log
        self._source = sources.chosen(cell, variables)
        if sys.platform != "win32":
            self.python, programs = folder / "bin/python", [folder / "bin"]
        elif self._source == "conda":
            self.python, programs = (
                folder / "python.exe",
                [folder, folder / "Scripts", folder / "Library/bin"],
            )
        else:
            self.python, programs = folder / "Scripts/python.exe", [folder / "Scripts"]
        self._outside = dict(variables)
        self._installer = Installer(self.python, self._outside, log)
        self.variables = {n: v for n, v in variables.items() if n not in ("PYTHONHOME", "CONDA_PREFIX")}
        self.variables |= {
            "PATH": os.pathsep.join([*map(str, programs), variables.get("PATH", "")]),
            "VIRTUAL_ENV": str(folder),
        }
        # Known once ensure_torch has run.
        self.torch = ""
        self.site_packages = folder
        self._packages: dict[str, str] = {}

    @property
    def test_variables(self) -> dict[str, str]:
        """With these, `uv run` uses this environment as it is. Poetry follows VIRTUAL_ENV by itself."""
        for_uv = {
            "UV_PROJECT_ENVIRONMENT": str(self._folder),
            "UV_PYTHON": str(self.python),
            "UV_NO_SYNC": "1",
        }
        return self.variables | for_uv

    def described(self, doctor: Report) -> Environment:
        """With every package, and with torch's version even if no check has imported it."""
        is_broken = any(result.id == "install.torch" and result.is_problem for result in doctor.results)
        torch = doctor.environment.torch or (None if is_broken else self.torch)
        return replace(doctor.environment, torch=torch, packages=dict(sorted(self._packages.items())))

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
        with self._log.stage(f"Installing Python {self._cell.python} and torch {self._cell.torch}"):
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            await (self._from_conda() if self._source == "conda" else self._from_wheels())
        await self._verify()
        stamp.write_text(wanted)

    async def ensure_versions(self) -> None:
        """Install the versions that the cell has under `packages`."""
        stamp, wanted = self._folder / "versions.stamp", list(self._cell.packages.values())
        if wanted and not (stamp.is_file() and stamp.read_text() == _digest(wanted)):
            stamp.unlink(missing_ok=True)
            with self._log.stage(f"Installing {', '.join(wanted)}"):
                await self._install_beside_torch(["--upgrade", *wanted], "`packages`")
            stamp.write_text(_digest(wanted))

    async def ensure_packages(self, requirements: Sequence[str]) -> None:
        """Install the user's packages, and diagdist if this Python can run it, unless no source has changed."""
        arguments = [
            word for item in requirements for word in (shlex.split(item) if item.startswith("-") else [item])
        ]
        folders = [Path(path) for word in arguments if os.path.isdir(path := word.partition("[")[0])]
        named = [Path(word) for word in arguments if os.path.isfile(word)]
        stamp = self._folder / "packages.stamp"
        wanted = _digest(
            [*arguments, *self._cell.packages.values(), *_file_states([sources.PACKAGE, *folders], named)]
        )
        if stamp.is_file() and stamp.read_text() == wanted:
            return
        stamp.unlink(missing_ok=True)
        with self._log.stage("Installing the packages for the tests"):
            if release_of(self._cell.python) >= (3, 10):
                own = str(sources.own_copy(self._folder))
                await self._installer.install("diagdist", own)
                await self._installer.install("diagdist", "--force-reinstall", "--no-deps", own)
            if arguments:
                await self._install_beside_torch(arguments, "`install`")
            else:
                await self._verify()  # which lists the packages anew
        stamp.write_text(wanted)

    async def refuse_another_torch(self, culprit: str) -> None:
        """Raise NotInstalled if `culprit` has replaced torch. The next run then starts afresh."""
        before = self.torch
        await self._verify()
        if self.torch != before:
            (self._folder / "torch.stamp").unlink()
            raise NotInstalled(f"{culprit} replaced torch {before} with {self.torch}")

    def why_not_tested_by(self, command: str, allows_paths: bool) -> str | None:
        """A program that the environment lacks is found elsewhere on PATH, and tests whatever torch is there."""
        word = next((word for word in command.split() if "=" not in word), "").strip("'\"")
        name = os.path.basename(word)
        if not _USES_TORCH.fullmatch(name) or (allows_paths and name != word):
            return None
        found = shutil.which(word, path=self.variables["PATH"])
        if not found or Path(found).absolute().is_relative_to(self._folder.absolute()):
            return None
        advice = "leave out its path" if name != word else "add its package to those to install"
        return (
            f"{word} is not in the environment of torch {self.torch}, and would test another torch; {advice}"
        )

    async def _install_beside_torch(self, arguments: Sequence[str], key: str) -> None:
        """Keep torch as it is, and offer its index for the companions, even if only a dependency wants them."""
        pages = {name: page for name in COMPANIONS if (page := sources.page_of(self._source, name))}
        constraints = [
            f"torch=={self.torch}",
            *({"numpy": self._numpy(self.torch)} | self._cell.packages).values(),
        ]
        if "dev" in self.torch:
            constraints += [f"{name}>=0.dev0" for name in pages]  # this admits their pre-releases
        pins = self._folder / "constraints.txt"
        pins.write_text("\n".join(constraints) + "\n")
        links = [f"--find-links={page}" for page in pages.values()]
        what = f"the packages under {key}"
        await self._installer.install(what, "--constraint", pins.as_uri(), *links, *arguments)
        await self.refuse_another_torch(what)
        # A build such as +cpu outranks PyPI's. Without that mark, there is no telling which one was taken.
        for name, version in self._packages.items():
            if name in pages and "+" not in version:
                await self._reinstall_from_torchs_index(f"{name}=={version}")

    async def _reinstall_from_torchs_index(self, requirement: str) -> None:
        flags = ("--force-reinstall", "--no-deps", "--index-url", self._source)
        try:
            await self._installer.install(requirement, *flags, requirement)
        except NotInstalled:
            self._log.say(f"warning: torch's index lacks {requirement}, so it may not fit torch {self.torch}")

    async def _verify(self) -> None:
        """Read the versions from the metadata: a torch that cannot be imported is for the doctor to find."""
        answer = await commands.run([self.python, "-I", "-c", _ASK], self.variables, QUESTION_SECONDS)
        found = dict(re.findall(r"^(\w+)=(.+)", answer.output, re.MULTILINE))
        listed = re.findall(r"^package=(\S+) (\S+)", answer.output, re.MULTILINE)
        self._packages = {canonicalize_name(name): version for name, version in listed}
        cell, self.torch = self._cell, self._packages.get("torch", "")
        wanted = () if cell.torch in MOVING else release_of(cell.torch)
        is_right = self.torch and release_of(self.torch)[: len(wanted)] == wanted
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
        self.site_packages = Path(ast.literal_eval(found["site"]))

    def _numpy(self, torch: str) -> str:
        first_for_numpy_2 = (2, 4, 1) if sys.platform == "win32" else (2, 3)
        return "numpy<2" if torch not in MOVING and release_of(torch) < first_for_numpy_2 else "numpy"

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
        await self._installer.run("torch from conda-forge", [*create, *packages], sources.ADVICE)

    async def create_venv(self) -> None:
        version, folder = self._cell.python, str(self._folder)
        uv = shutil.which("uv", path=self._outside.get("PATH"))
        if python := await installer.find(version, self._outside):
            try:
                return await self._installer.run(f"Python {version}", [*python, "-m", "venv", folder])
            except NotInstalled:
                if not uv:
                    raise
                shutil.rmtree(folder, ignore_errors=True)  # Debian's Python can lack ensurepip
        if not uv:
            raise NotInstalled(
                f"there is no Python {version} on PATH or in pyenv; install it or uv, "
                f"or set {sources.VARIABLE}=conda"
            )
        await self._installer.run(
            f"Python {version}", [uv, "venv", "--seed", "--no-project", "--python", version, folder]
        )

    async def _from_wheels(self) -> None:
        cell = self._cell
        await self.create_venv()
        if cell.torch in MOVING:
            torch = ["--pre", "torch"] if cell.torch == "nightly" else ["torch"]
        else:
            is_series = len(release_of(cell.torch)) == 2
            torch = [f"torch=={cell.torch}.*" if is_series else f"torch=={cell.torch}"]
        index = [] if self._source == "pypi" else ["--index-url", self._source]
        await self._installer.install(f"torch {cell.torch}", *index, *torch, advice=sources.ADVICE)
        await self._verify()
        await self._installer.install("numpy", self._numpy(self.torch))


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
