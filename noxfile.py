# /// script
# dependencies = [
#   "charset-normalizer>=3.3", "nox>=2025.2.9", "packaging>=22", "psutil>=6",
#   "PyYAML>=6", "rich>=13", "tomli>=1.1; python_version < '3.11'",
# ]
# ///
import os
import shutil
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))  # this checkout's diagdist, not an installed one
from diagdist.matrix import add_nox_sessions

nox.options.reuse_existing_virtualenvs = True
nox.options.default_venv_backend = "virtualenv"
add_nox_sessions()


def install(session: nox.Session, *groups: str) -> None:
    """Install this checkout with some of its dependency groups."""
    session.install(
        "-e", ".", *nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), *groups)
    )


def run_pytest(session: nox.Session, *arguments: str, runner: tuple[str, ...] = ()) -> None:
    cached = {"PYTHONDONTWRITEBYTECODE": None}  # the tests start diagdist hundreds of times
    session.run(*runner, "pytest", "-n", "3", "--dist", "worksteal", *arguments, *session.posargs, env=cached)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, strict mypy on the source, and three linters on the workflows."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    for platform in ("linux", "win32"):
        session.run("mypy", "--platform", platform)
    workflows = sorted(map(str, Path(".github/workflows").glob("*.yml")))
    session.run("check-jsonschema", "--builtin-schema", "vendor.github-workflows", *workflows)
    session.run("check-jsonschema", "--builtin-schema", "vendor.github-actions", "action.yml")
    session.run("zizmor", "--offline", "--no-progress", "action.yml", *workflows)
    session.run(actionlint(session), *workflows, external=True)


def actionlint(session: nox.Session) -> str:
    """Its makers do not publish it on PyPI. It is on conda-forge, or Go builds it."""
    folder = session.cache_dir.absolute() / "actionlint"
    path = os.pathsep.join([os.environ["PATH"], str(folder / "bin"), str(folder / "Library/bin")])
    if not shutil.which("actionlint", path=path):
        if conda := shutil.which("micromamba") or shutil.which("conda"):
            session.run(
                conda,
                "create",
                "-qy",
                "-p",
                str(folder),
                "--override-channels",
                "-c",
                "conda-forge",
                "actionlint",
                external=True,
            )
        elif shutil.which("go"):
            module = "github.com/rhysd/actionlint/cmd/actionlint@v1.7.12"
            session.run("go", "install", module, env={"GOBIN": str(folder / "bin")}, external=True)
    return shutil.which("actionlint", path=path) or session.error("install actionlint, micromamba or Go")


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite, on real torch. `-- -m variant` runs the further jobs that it leaves to the lab."""
    install(session, "test", "torch")
    run_pytest(session, "-m", "not variant")


@nox.session(default=False)
def unit(session: nox.Session) -> None:
    """The tests that need no torch."""
    install(session, "test")
    run_pytest(session, "-m", "not torch")


@nox.session(default=False)
def coverage(session: nox.Session) -> None:
    """The test suite, and the lines that it misses."""
    install(session, "test", "torch")
    session.install("coverage>=7.10")  # which can follow child processes
    session.run("coverage", "erase")
    run_pytest(session, runner=("coverage", "run", "-m"))
    session.run("coverage", "combine", "--quiet")
    session.run("coverage", "report")


@nox.session(default=False)
def lab(session: nox.Session) -> None:
    """Slow, real environments. Needs Debian, root and micromamba; pick parts with `-- -k WORD`."""
    install(session, "test", "torch")
    session.run("pytest", "lab", *session.posargs)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Speed, as ratios to a peer in the same run. Name benchmarks after `--` to run only those."""
    install(session, "test", "torch")
    session.install("expecttest")
    session.run("python", "-m", "compileall", "-q", "diagdist")
    session.run("python", "bench/run.py", *session.posargs)
