"""The variables that can change how a job runs, and the search for those that break a check."""

import re
from collections.abc import Awaitable, Callable, Mapping

from diagdist.processes import plan
from diagdist.report.secrets import SECRET_NAME

# What torch, its launcher, gloo, NCCL and their maths libraries read.
SETTINGS = re.compile(
    r"(TORCH|PYTORCH|TORCHELASTIC|ATEN|GLOO|NCCL|PET|CUDA|HIP|ROCR|HSA|RCCL|OMP|GOMP|KMP|MKL|OPENBLAS)_\w+"
    r"|USE_LIBUV|LOGLEVEL|PYTHON_EXEC"
)
# These decide which code runs at all. Unsetting one can cure a failure without being its cause.
LOADERS = re.compile(
    r"PYTHON(PATH|HOME|WARNINGS|MALLOC|IOENCODING|HASHSEED)|LD_(PRELOAD|LIBRARY_PATH)|DYLD_\w+"
)
# Changing how NCCL moves data has frozen a machine, so that is never tried unasked.
NCCL_TRANSPORT = re.compile(r"NCCL_(P2P|SHM|IB|NET|NVLS|NVB|PXN|CUMEM|MNNVL|COLLNET|DMABUF)\w*")
# Without these, a check would use GPUs that the user has not been given.
_KEEP = re.compile(r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|CUDA_MPS_\w+")

Passes = Callable[[list[str]], Awaitable[bool]]


def suspects(variables: Mapping[str, str], kind: re.Pattern[str], nccl_transports: bool) -> list[str]:
    names = [name for name in sorted(variables) if kind.fullmatch(name) and not _KEEP.fullmatch(name)]
    return [name for name in names if nccl_transports or not NCCL_TRANSPORT.fullmatch(name)]


async def find(names: list[str], passes_without: Passes, hint: str = "") -> list[str]:
    """The fewest of `names` whose removal makes the check pass. Those in `hint` are tried first."""
    for likely in ([name for name in names if name in hint], names):
        if likely and await passes_without(likely):
            return await _narrow(likely, [], passes_without)
        if likely == names:
            break
    return []


async def _narrow(names: list[str], removed: list[str], passes_without: Passes) -> list[str]:
    """The check is known to pass without `removed + names`, and to fail without `removed` alone."""
    if len(names) == 1:
        return names
    first, second = names[: len(names) // 2], names[len(names) // 2 :]
    for half in (first, second):
        if await passes_without(removed + half):
            return await _narrow(half, removed, passes_without)
    needed = await _narrow(first, removed + second, passes_without)
    return needed + await _narrow(second, removed + needed, passes_without)


def reported_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(variables.items()) if _is_reported(name)}


def _is_reported(name: str) -> bool:
    allowed = SETTINGS.fullmatch(name) or LOADERS.fullmatch(name) or name in plan.PLACEMENT
    return bool(allowed) and not SECRET_NAME.search(name)
