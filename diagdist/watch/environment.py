"""Describe a watched job for its report: its command, its Python and its packages."""

import glob
import platform
import re
import shlex
from collections.abc import Mapping, Sequence

from diagdist.agent.record import Identity
from diagdist.fixes.reported import reported_variables
from diagdist.observe.workers import Workers
from diagdist.report.model import UNKNOWN, Environment

_RELATED = re.compile(
    r"(?i)torch|lightning|accelerate|deepspeed|transformers|megatron|numpy|triton|nccl|^nvidia|^ray$|vllm|datasets"
)


def describe(command: Sequence[str], variables: Mapping[str, str], workers: Workers) -> Environment:
    identities = (worker.identity for worker in [*workers.ranks, *workers.all])
    identity = next((each for each in identities if each.torch), Identity())
    path = next(
        (worker.identity.path for worker in [*workers.ranks, *workers.all] if worker.identity.path), []
    )
    return Environment(
        os=platform.platform(),
        python=identity.python or UNKNOWN,
        torch=identity.torch,
        details={"Command": shlex.join(command)},
        packages=_packages(path),
        variables=reported_variables(variables),
    )


def _packages(path: list[str]) -> dict[str, str]:
    """By the names of their metadata folders, which is much faster than reading the metadata."""
    found: dict[str, str] = {}
    for folder in path:
        for metadata in glob.glob("*.dist-info", root_dir=folder or "."):
            name, _, version = metadata.removesuffix(".dist-info").partition("-")
            if _RELATED.search(name):
                found.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(found.items()))
