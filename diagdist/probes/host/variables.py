"""Variables that no live check can vouch for: those that local checks replace, and NCCL's.

Any other variable reaches the ranks unchanged. If it breaks one, fixes/culprits.py finds it.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from diagdist.model.report import Fix, Result, Status
from diagdist.probes.check import Check, Context, Live, passed, verdict
from diagdist.probes.gpu.survey import survey
from diagdist.processes.plan import PLACEMENT, PROGRAM, Plan
from diagdist.repro.scenarios import install


class Fault(NamedTuple):
    name: str
    complaint: str
    status: Status = "fail"


@dataclass(frozen=True)
class Rule:
    names: str  # a regular expression
    accepts: Callable[[str], object]
    wanted: str
    status: Status = "fail"


def _number(text: str) -> int | None:
    try:
        return int(text)
    except ValueError:
        return None


def _between(low: int, high: int = 2**31) -> Callable[[str], bool]:
    return lambda text: (number := _number(text)) is not None and low <= number <= high


def _matches(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern, re.IGNORECASE).fullmatch


def _names_one_of(words: str) -> Callable[[str], object]:
    return re.compile(words, re.IGNORECASE).search


def _can_be_folder(text: str) -> bool:
    nearest = next(
        path for path in (Path(text).absolute(), *Path(text).absolute().parents) if os.path.exists(path)
    )
    return nearest.is_dir() and os.access(nearest, os.W_OK)


RULES = (
    Rule("(PET_)?MASTER_PORT", _between(0, 65535), "a port from 0 to 65535"),
    Rule("(LOCAL_)?WORLD_SIZE", _between(1), "a positive number"),
    Rule("RANK|LOCAL_RANK", _between(-1), "a rank"),  # -1 means "not distributed" to some libraries
    Rule("PET_NODE_RANK", _between(0), "a rank"),
    Rule("PET_LOG_DIR", _can_be_folder, "a folder that can be written"),
    # The rest spoil only some jobs, or are ignored where the user expects an effect.
    Rule("OMP_NUM_THREADS", _matches(r"\s*0*[1-9]\d*(\s*,\s*\d+)*\s*"), "a positive number", "warn"),
    Rule(
        r"NCCL_\w+_(DISABLE|ENABLE|TIMEOUT|SEC|MILSEC|SIZE|INDEX|NCHANNELS|NTHREADS)|NCCL_(BUFFSIZE|NTHREADS)",
        _matches(r"\s*-?(\d+|0x[\da-f]+)\s*"),
        "a number",
        "warn",
    ),
    Rule(
        "NCCL_DEBUG",
        _matches("version|warn|attn|info|abort|trace|none|off"),
        "VERSION, WARN, INFO or TRACE",
        "warn",
    ),
    Rule("NCCL_SOCKET_FAMILY", _matches("AF_INET6?"), "AF_INET or AF_INET6", "warn"),
    Rule("NCCL_ALGO", _names_one_of("ring|tree|collnet|nvls|pat"), "one of NCCL's algorithms", "warn"),
    Rule("NCCL_PROTO", _names_one_of(r"\b(ll|ll128|simple)\b"), "LL, LL128 or Simple", "warn"),
    Rule("NCCL_(TOPO|GRAPH|CONF)_FILE", os.path.isfile, "a file that exists", "warn"),
)
# torch raises on any other value, even an empty one, when it creates an NCCL group.
_READ_BY_TORCH = (
    Rule("(TORCH_)?NCCL_ASYNC_ERROR_HANDLING", _between(0, 3), "0, 1, 2 or 3"),
    Rule(
        "(TORCH_)?NCCL_(BLOCKING_WAIT|DESYNC_DEBUG|ENABLE_TIMING)|TORCH_NCCL_(ENABLE_MONITORING|DUMP_ON_TIMEOUT|NAN_CHECK)",
        _matches("[01ynft]|yes|no|true|false"),
        "0 or 1",
    ),
    Rule(r"TORCH_NCCL_\w+_(SEC|MILSEC|SIZE)|TORCH_FR_BUFFER_SIZE", _matches(r"\s*-?\d.*"), "a number"),
)
_BELOW = (("RANK", "WORLD_SIZE"), ("LOCAL_RANK", "LOCAL_WORLD_SIZE"), ("LOCAL_RANK", "WORLD_SIZE"))


def _malformed(variables: Mapping[str, str]) -> Iterator[Fault]:
    for name, value in sorted(variables.items()):
        rule = next((rule for rule in RULES if re.fullmatch(rule.names, name)), None)
        if rule and value and not rule.accepts(value):
            yield Fault(name, f"is not {rule.wanted}", rule.status)


def _refused_by_torch(variables: Mapping[str, str], status: Status) -> Iterator[Fault]:
    for name, value in sorted(variables.items()):
        for rule in _READ_BY_TORCH:
            if re.fullmatch(rule.names, name) and not rule.accepts(value):
                yield Fault(name, f"is not {rule.wanted}, so torch cannot create an NCCL group", status)


def _contradictory(variables: Mapping[str, str]) -> Iterator[Fault]:
    for rank_name, size_name in _BELOW:
        rank, size = _number(variables.get(rank_name, "")), _number(variables.get(size_name, ""))
        if rank is not None and size is not None and rank >= size > 0:
            yield Fault(rank_name, f"is not below {size_name}={size}")
    most = node_counts(variables)[1]
    if "PET_NNODES" in variables and (_number(variables.get("PET_NODE_RANK", "")) or 0) >= most > 0:
        yield Fault("PET_NODE_RANK", f"is not below the number of nodes, {most}")


def judge_variables(variables: Mapping[str, str], uses_nccl: bool = False, has_peers: bool = False) -> Result:
    found = (
        *_launcher_faults(variables, has_peers),
        *_contradictory(variables),
        *_malformed(variables),
        *_refused_by_torch(variables, "fail" if uses_nccl else "warn"),
    )
    faults = {fault.name: fault for fault in found}
    if not faults:
        return passed("no rank, port, launcher or NCCL variable is at fault")
    return verdict(
        "fail" if any(fault.status == "fail" for fault in faults.values()) else "warn",
        "; ".join(f"{name}={variables[name]!r} {fault.complaint}" for name, fault in faults.items()),
        "bad-variable",
        variables={name: variables[name] for name in faults},
        fixes=(Fix(f"Unset {', '.join(faults)}.", variables=dict.fromkeys(faults)),),
    )


async def _variables(context: Context) -> Result:
    uses_nccl = False
    if any(_refused_by_torch(context.variables, "warn")):
        gpus = await survey(context)
        uses_nccl = bool(context.options.gpus or (gpus.usable and gpus.nccl))
    return judge_variables(context.variables, uses_nccl, context.options.is_one_of_several)


async def _with_inherited_settings(context: Context, plan: Plan) -> Plan:
    # torchrun would create PET_LOG_DIR just by reading it, and host.variables has reported these.
    reported = {"PET_LOG_DIR", *(fault.name for fault in _malformed(context.variables))}
    dropped = {name for name in PLACEMENT | PROGRAM if name.startswith("PET_")} - reported
    return replace(plan, variables={n: context.variables[n] for n in dropped if n in context.variables})


CHECKS = (
    Check(
        "host.variables",
        "Rank, port, thread and NCCL variables can work, and none changes a plain torchrun",
        _variables,
    ),
    Check(
        "host.launcher-variables",
        "torchrun's own parser accepts the inherited PET_* variables",
        Live(
            Plan(install.launcher_settings, ranks=1),
            "torchrun accepts the inherited settings",
            prepare=_with_inherited_settings,
        ),
        requires=("install.launcher",),
    ),
)


# A scheduler sets these variables for a job that does have several nodes.
_SCHEDULERS = ("KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "PBS_JOBID", "LSB_JOBID")
_ADDRESSES = ("PET_MASTER_ADDR", "PET_RDZV_ENDPOINT", "MASTER_ADDR")
_SWITCHES = {
    "PET_MODULE": Fault("", "makes torchrun take a script's name for a module's"),
    "PET_NO_PYTHON": Fault("", "makes torchrun start a script without Python"),
    "PET_RUN_PATH": Fault("", "makes torchrun run a script inside its own interpreter", "warn"),
    "PET_STANDALONE": Fault(
        "", "makes torchrun ignore the flags for rendezvous, so that no other node can join", "warn"
    ),
    "PET_REDIRECTS": Fault("", "hides the workers' output", "warn"),
}
# The doctor's own fixes set some of these. The rest change nothing that a job's author would notice.
_HARMLESS = re.compile(
    r"PET_(LOCAL_ADDR|MASTER_(ADDR|PORT)|RDZV_\w+|LOG_\w+|TEE|MONITOR_INTERVAL|NNODES|NODE_RANK|ROLE)"
)
_DEFAULTS = {"PET_NPROC_PER_NODE": "1", "PET_MAX_RESTARTS": "0", "PET_START_METHOD": "spawn"}


def is_scheduled(variables: Mapping[str, str]) -> bool:
    """Whether a scheduler has placed this process, and told it where the master is."""
    return any(map(variables.get, _SCHEDULERS)) and any(map(variables.get, _ADDRESSES))


def node_counts(variables: Mapping[str, str]) -> tuple[int, int]:
    """The fewest and the most."""
    numbers = [int(part) for part in variables.get("PET_NNODES", "").split(":") if part.strip().isdecimal()]
    return (numbers[0], numbers[-1]) if numbers else (1, 1)


def _launcher_faults(variables: Mapping[str, str], has_peers: bool) -> Iterator[Fault]:
    """`has_peers` says that this is known to be one node of several."""
    for name, fault in _SWITCHES.items():
        if variables.get(name, "0").strip() not in ("", "0"):
            yield fault._replace(name=name)
    if not has_peers and not is_scheduled(variables):
        yield from _waits(variables)
        for name, value in variables.items():
            is_known = name in _SWITCHES or _HARMLESS.fullmatch(name) or _DEFAULTS.get(name) == value
            if name.startswith("PET_") and value and not is_known:
                flag = name.removeprefix("PET_").lower().replace("_", "-")
                yield Fault(name, f"gives every torchrun the flag --{flag}", "warn")


def _waits(variables: Mapping[str, str]) -> Iterator[Fault]:
    fewest, most = node_counts(variables)
    if fewest > 1:
        yield Fault(
            "PET_NNODES", "makes a plain torchrun wait for other nodes; if there are some, use --cluster"
        )
    elif most > 1:
        yield Fault("PET_NNODES", "makes a plain torchrun wait a while for other nodes", "warn")
    if variables.get("PET_NODE_RANK", "0").strip().lstrip("0").isdecimal():
        yield Fault("PET_NODE_RANK", "makes a plain torchrun wait for node 0")
    backend = variables.get("PET_RDZV_BACKEND", "")
    if backend.startswith("etcd"):
        yield Fault(
            "PET_RDZV_BACKEND",
            "makes every torchrun need an etcd server",
            "warn" if variables.get("PET_RDZV_ENDPOINT") else "fail",
        )
    if re.search(r"(?i)\bis_host=(0|f|false|n|no)\b", variables.get("PET_RDZV_CONF", "")):
        yield Fault("PET_RDZV_CONF", "makes a plain torchrun wait for another node to host the rendezvous")
