"""CUDA_VISIBLE_DEVICES and NCCL_SOCKET_IFNAME, read the way CUDA and NCCL read them."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from diagdist.probes.gpu.survey import Gpu

_HIDE_ALL = ("", "-1", "none", "void", "nodevfiles")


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


def nccl_interface_setting(variables: Mapping[str, str]) -> tuple[str, str] | None:
    """The value of NCCL_SOCKET_IFNAME, and where it is set."""
    if value := variables.get("NCCL_SOCKET_IFNAME"):
        return value, "the environment"
    for path in (variables.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            text = Path(path).read_text(errors="replace") if os.path.isfile(path) else ""
            if found := re.search(r"^NCCL_SOCKET_IFNAME=(.+)", text, re.MULTILINE):
                return found[1], path
    return None


def nccl_interfaces(setting: str, interfaces: Sequence[str]) -> list[str]:
    """A list of prefixes; a leading ^ excludes them, and a leading = makes them whole names."""
    exclude, rest = setting.startswith("^"), setting.removeprefix("^")
    exact = rest.startswith("=")
    wanted = tuple(entry.partition(":")[0] for entry in rest.removeprefix("=").split(",") if entry)
    return [name for name in interfaces if (name in wanted if exact else name.startswith(wanted)) != exclude]
