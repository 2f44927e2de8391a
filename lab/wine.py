"""Windows CPython and the official Windows wheels of torch, under Wine. Needs Debian, root and micromamba."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from environments import CHECKOUT, LAB, built, call, conda, debian, programs

WINE = "/usr/lib/wine/wine64"
PYTHON = "3.10"
LIBRARIES = """
    colorama exceptiongroup filelock fsspec iniconfig jinja2 lightning-utilities markdown-it-py markupsafe
    mdurl mpmath<1.4 networkx numpy<2 packaging pluggy psutil pygments pytest pytorch-lightning==2.4.0 pyyaml
    backports.zstd charset-normalizer rich
    setuptools<80 sympy tomli torchmetrics==1.4.3 tqdm typing-extensions
"""
# What the test suite needs besides.
# Programs from a recent Rust compiler, such as ruff and a later rpds-py, need a DLL that Wine 8 lacks.
TEST_LIBRARIES = """
    argcomplete attrs colorlog coverage dependency-groups distlib execnet humanize hypothesis jsonschema
    jsonschema-specifications nox platformdirs pytest-cov pytest-timeout pytest-xdist python-discovery referencing
    rpds-py==0.10.6 sortedcontainers virtualenv
"""
# Wine's own C runtime makes all_reduce time out, and its dbghelp takes minutes over each C++ backtrace.
_NATIVE = "dbghelp,msvcp140,msvcp140_atomic_wait,ucrtbase,vcruntime140,vcruntime140_1"
_VARIABLES = {
    "WINEPREFIX": str(LAB / "wine-prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": f"{_NATIVE}=n,b;mscoree,mshtml,winedbg.exe,mountmgr.sys=d",
    "KMP_AFFINITY": "disabled",  # Wine lacks the NUMA calls that Intel's OpenMP makes
}
# From Python 3.12 on, os.getppid() calls PssCaptureSnapshot, which Wine 8 lacks.
_GETPPID = "import os; os.getppid = lambda: __import__('psutil').Process().ppid()\n"
_SYMBOL_CALLS = ("Initialize", "Cleanup", "GetOptions", "SetOptions", "FromAddr", "GetLineFromAddr64")


def windows_path(path: Path) -> str:
    return f"Z:{path}"


def run(
    *command: object, cwd: Path | None = None, variables: Mapping[str, str] = {}, timeout: float = 1500
) -> "subprocess.CompletedProcess[str]":
    """Windows programs need pipes, not files, as their standard streams."""
    return subprocess.run(
        [WINE, *map(str, command)],
        env={**os.environ, **_VARIABLES, **variables},
        cwd=cwd,
        input="",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )


def windows_python(torch: str, as_shipped: bool = False, python: str = PYTHON) -> Path:
    """A python.exe with this torch and the checkout's diagdist."""
    base = _base(python)
    libraries = built(
        f"windows-libraries-py{python}",
        lambda folder: _install(folder, python, *(LIBRARIES + TEST_LIBRARIES).split()),
    )

    def build(folder: Path) -> None:
        run(base / "python.exe", "-m", "venv", "--without-pip", windows_path(folder)).check_returncode()
        site = folder / "Lib/site-packages"
        _install(site, python, f"torch=={torch}")
        for import_library in site.glob("torch/lib/*.lib"):
            import_library.unlink()  # most of the wheel's size
        if torch == "2.3.1":  # the one release that leaves MKL to other wheels
            _install(folder / "mkl", python, "mkl==2021.4.0", "intel-openmp==2021.4.0")
            shutil.move(folder / "mkl/Library", folder / "Library")
        if torch == "2.4.0" and not as_shipped:
            shutil.copy(site / "torch/lib/libiomp5md.dll", site / "torch/lib/libomp140.x86_64.dll")

    folder = built(f"windows-{torch}-py{python}{'-as-shipped' if as_shipped else ''}", build)
    (folder / "Lib/site-packages/lab.pth").write_text(
        f"{windows_path(libraries)}\n{windows_path(CHECKOUT)}\n{_GETPPID if python != PYTHON else ''}"
    )
    # As an install would, register the pytest plugin.
    (metadata := folder / "Lib/site-packages/diagdist-0.dist-info").mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: diagdist\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[pytest11]\ndiagdist = diagdist.testing.plugin\n")
    return folder / "Scripts/python.exe"


def _base(python: str) -> Path:
    def build(folder: Path) -> None:
        conda(folder, "--platform", "win-64", f"python={python}")
        (folder / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # from 3.12 on; it does not work under Wine 8
        for name in ("lib", "bin"):  # on a case-sensitive disk these would hide Lib
            shutil.rmtree(folder / name, ignore_errors=True)
        _build_dbghelp(folder)

    debian(WINE, "wine", "wine64", "binutils")
    built("wine-prefix", lambda _: run("wineboot", "--init").check_returncode())
    return built(f"windows-py{python}", build)


def _build_dbghelp(folder: Path) -> None:
    """A DLL in which every symbol look-up fails at once."""
    (folder / "none.s").write_text(".globl load, none\nload: movl $1, %eax\nret\nnone: movl $0, %eax\nret\n")
    (folder / "none.def").write_text("EXPORTS\n" + "".join(f"Sym{name} = none\n" for name in _SYMBOL_CALLS))
    call("as", "none.s", "-o", "none.o", cwd=folder)
    call("objcopy", "--output-target=pe-x86-64", "none.o", cwd=folder)
    call("ld", "-mi386pep", "--dll", "--entry=load", "none.o", "none.def", "-o", "dbghelp.dll", cwd=folder)


def _install(folder: Path, python: str, *packages: str) -> None:
    windows = ("--platform=win_amd64", f"--python-version={python}", "--only-binary=:all:", "--no-deps")
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-compile")
    call(*pip, *windows, "--target", folder, *packages)
    # Byte code is the same on Linux, and compiling it under Wine is slow. Some of torch's files are too new.
    linux = programs(f"python-{python}", f"python={python}") / "python"
    subprocess.run([linux, "-m", "compileall", "-qq", folder], check=False)
