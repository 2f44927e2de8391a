import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_existing_virtualenvs = True
nox.options.default_venv_backend = "virtualenv"

TORCH = "torch==2.13.0"


def install(session: nox.Session) -> None:
    session.install(TORCH, "numpy", "-e", ".[test]")


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite, on real torch."""
    install(session)
    session.run("pytest", "-n", "2", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and strict mypy on the source."""
    session.install("ruff", "mypy", "types-psutil", "types-PyYAML", "-e", ".")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    for platform in ("linux", "win32"):
        session.run("mypy", "--platform", platform)


@nox.session
def lab(session: nox.Session) -> None:
    """Slow, real environments. Needs Debian, root and micromamba; pick parts with `-- -k WORD`."""
    install(session)
    session.run("pytest", "lab", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Speed, as ratios to a peer in the same run. Name benchmarks after `--` to run only those."""
    install(session)
    session.run("python", "-m", "compileall", "-q", "diagdist")
    session.run("python", "bench/run.py", *session.posargs)
