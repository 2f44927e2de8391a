"""Make sure that --python can be diagnosed, and describe its environment from what the checks found out."""

import importlib.util
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import psutil

from diagdist.errors import UsageError
from diagdist.fixes.culprits import reported_variables
from diagdist.model.report import UNKNOWN, Environment
from diagdist.probes.check import Context
from diagdist.probes.facts import Survey
from diagdist.processes.runner import Runner
from diagdist.processes.supervisor import Supervisor

OLDEST = (3, 8)
_ANSWER_SECONDS = 20
# With -E and -S, a broken environment or site hook is left for the checks to find.
_ASK = ("-E", "-S", "-c", "import sys; print('python=%d.%d' % sys.version_info[:2])")


async def resolve(given: str | None) -> str:
    """The interpreter for a path, a name on PATH or an environment's folder. Links are kept as they are."""
    given = given or _active_with_torch()
    if given is None:
        return sys.executable
    path = _locate(os.path.expanduser(given))
    with Supervisor() as supervisor:
        try:
            supervisor.scratch()
        except OSError:
            return path  # host.tempdir will say so
        try:
            run = await Runner(supervisor, path).command([path, *_ASK], os.environ, _ANSWER_SECONDS)
        except OSError as error:
            raise UsageError(f"--python {given}: cannot be run: {error.strerror}") from None
    if not (answer := re.search(r"^python=(\d+)\.(\d+)", run.output, re.MULTILINE)):
        how = "did not answer as" if run.exit_code is None else "is not"
        raise UsageError(f"--python {given}: {how} a working Python interpreter")
    if (int(answer[1]), int(answer[2])) < OLDEST:
        raise UsageError(f"--python {given}: is Python {answer[1]}.{answer[2]}; diagdist needs 3.8 or later")
    return path


def _active_with_torch() -> str | None:
    """The active environment, if it has torch and ours has none, as under uvx or pipx."""
    pattern = "Lib/site-packages/torch" if sys.platform == "win32" else "lib/*/site-packages/torch"
    for folder in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        if any(Path(folder).glob(pattern)) and not importlib.util.find_spec("torch"):
            return folder
    return None


def _locate(given: str) -> str:
    if found := shutil.which(given):
        return os.path.abspath(found)
    if os.path.isdir(given):
        for inside in ("bin/python", "Scripts/python.exe", "python.exe"):
            if found := shutil.which(os.path.join(given, inside)):
                return os.path.abspath(found)
        raise UsageError(f"--python {given}: is a folder with no Python environment in it")
    raise UsageError(f"--python {given}: {'is not executable' if os.path.exists(given) else 'no such file'}")


def describe(context: Context) -> Environment:
    python, torch, gpus = context.facts.python, context.facts.torch, context.facts.gpus or Survey()
    details: dict[str, object] = {
        "Interpreter": python.executable if python else context.options.python,
        "Distribution": _distribution(),
        "Processor": f"{_processor()}, {os.cpu_count()} logical cores",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.1f} GB",
    }
    if torch:
        details |= {
            "torch location": torch.location,
            "torch commit": torch.commit,
            "torch debug build": torch.debug,
            "Built for CUDA": torch.cuda or "no",
            "Built for ROCm": torch.hip,
        }
    details |= {
        "Backends": ", ".join(context.facts.backends),
        "NCCL": gpus.loaded_nccl or gpus.nccl,
        "NVIDIA driver": gpus.driver,
        "GPUs": ", ".join(gpu.name for gpu in gpus.attached or gpus.usable),
    }
    return Environment(
        os=platform.platform(),
        python=python.python if python else UNKNOWN,
        torch=torch.version if torch else None,
        details={name: str(value) for name, value in details.items() if value not in (None, "")},
        packages=dict(sorted(context.facts.packages.items())),
        variables=reported_variables(context.variables),
    )


def _distribution() -> str | None:
    try:
        return platform.freedesktop_os_release().get("PRETTY_NAME")
    except OSError:
        return None


def _processor() -> str:
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            return next(line.partition(":")[2].strip() for line in file if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()
