"""The variables that choose GPUs and interfaces, read the way CUDA, ROCm and NCCL read them."""

import contextlib
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from diagdist.probes.facts import Gpu, Survey
from diagdist.report.wording import counted

_HIDE_ALL = ("", "-1", "none", "void", "nodevfiles")


def visibility(gpus: Survey, variables: Mapping[str, str]) -> dict[str, str]:
    """Those that are set. Under ROCm, each one chooses among the GPUs that the one before has left."""
    names = ["CUDA_VISIBLE_DEVICES"]
    if gpus.is_rocm:
        names = [
            "ROCR_VISIBLE_DEVICES",
            "HIP_VISIBLE_DEVICES" if variables.get("HIP_VISIBLE_DEVICES") else names[0],
        ]
    return {name: variables[name] for name in names if name in variables}


def hider(gpus: Survey, variables: Mapping[str, str]) -> str | None:
    """The variable that hides all GPUs, if one does."""
    return next((name for name, value in visibility(gpus, variables).items() if hides_all(value)), None)


def why_none(gpus: Survey, variables: Mapping[str, str]) -> str:
    if not gpus.build:
        unused = f", though {counted(len(gpus.attached), 'GPU')} could be used" if gpus.attached else ""
        return f"no GPU: this torch is a CPU build{unused}"
    if name := hider(gpus, variables):
        return f"no GPU: {name} hides them all"
    return "no GPU: " + (gpus.error.split(". ")[0] or "torch finds none")


def slurm_isolation(variables: Mapping[str, str], visible: int) -> str | None:
    """How Slurm keeps this task from seeing the GPUs of its node's other tasks, if it does."""
    tasks = re.match(
        r"\d+", variables.get("SLURM_STEP_TASKS_PER_NODE") or variables.get("SLURM_TASKS_PER_NODE", "")
    )
    if not tasks or int(tasks[0]) <= visible:
        return None
    for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND"):
        value = variables.get(name, "")
        if value and "none" not in value and ("TRES" not in name or "gpu" in value):
            return f"{name}={value} shows each of this node's {tasks[0]} tasks only its own"
    return None


def hides_all(setting: str | None) -> bool:
    return setting is not None and setting.strip().lower() in _HIDE_ALL


def visible_devices_fault(setting: str, attached: Sequence[Gpu]) -> str | None:
    """CUDA stops reading the list at its first bad entry. With no GPUs known, only the form is checked."""
    entries = [entry.strip() for entry in setting.removesuffix(",").split(",")]
    for position, entry in enumerate(entries):
        if entry == "-1":
            break  # the usual way to hide the rest
        if not re.fullmatch(r"\d{1,9}|(GPU|MIG)-\S+", entry):
            return f"{entry!r} is neither an index nor a UUID"
        if entry in entries[:position]:
            return f"{entry} is listed twice"
        if attached and entry.isdecimal() and int(entry) >= len(attached):
            return f"there is no GPU {entry}: the last is {len(attached) - 1}"
        if attached and entry.startswith("GPU-") and not any(gpu.uuid.startswith(entry) for gpu in attached):
            return f"no GPU has the UUID {entry}"
    return None


def nccl_setting(name: str, variables: Mapping[str, str]) -> tuple[str, str] | None:
    """Its value, and where it is set."""
    if value := variables.get(name):
        return value, "the environment"
    for path in (variables.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            text = Path(path).read_text(errors="replace") if os.path.isfile(path) else ""
            if found := re.search(f"^{name}=(.+)", text, re.MULTILINE):
                return found[1], path
    return None


def interfaces_for_nccl(variables: Mapping[str, str]) -> list[str]:
    """NCCL passes over those that are not running, or that have no address of NCCL_SOCKET_FAMILY."""
    wanted = {"AF_INET": [socket.AF_INET], "AF_INET6": [socket.AF_INET6]}.get(
        variables.get("NCCL_SOCKET_FAMILY", ""), [socket.AF_INET, socket.AF_INET6]
    )
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        name
        for name, entries in psutil.net_if_addrs().items()
        if name.partition(":")[0] in running
        and any(entry.family in wanted and entry.address != "::1" for entry in entries)
    ]


def nccl_interfaces(setting: str, interfaces: Sequence[str]) -> list[str]:
    """A list of prefixes; a leading ^ excludes them, and a leading = makes them whole names."""
    exclude, rest = setting.startswith("^"), setting.removeprefix("^")
    exact = rest.startswith("=")
    wanted = tuple(entry.partition(":")[0] for entry in rest.removeprefix("=").split(",") if entry)
    return [name for name in interfaces if (name in wanted if exact else name.startswith(wanted)) != exclude]


def nccl_ports(setting: str, ports: Sequence[str]) -> list[str]:
    """Likewise for ports such as mlx5_0:1. An entry with no port of its own takes in all of its adapter's."""
    exclude, rest = setting.startswith("^"), setting.removeprefix("^")
    mode = "=" * rest.startswith("=")

    def is_listed(port: str) -> bool:
        adapter, _, number = port.partition(":")
        entries = [entry.split(":") for entry in rest.removeprefix("=").split(",") if entry]
        return any(
            nccl_interfaces(mode + name, [adapter]) and own[:1] in ([], [""], [number])
            for name, *own in entries
        )

    return [port for port in ports if is_listed(port) != exclude]
