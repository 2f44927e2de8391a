"""What the machine already reports about its GPUs and InfiniBand ports.

None of this has met real hardware, so a finding is a warning, and shows the raw value.
"""

import contextlib
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from diagdist import causes
from diagdist.causes.matching import definite_cause
from diagdist.model.report import Result
from diagdist.probes.check import Check, Context, passed, skipped, verdict
from diagdist.probes.gpu import settings
from diagdist.probes.gpu.survey import nvidia_smi, survey
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate, counted

INFINIBAND = Path("/sys/class/infiniband")
_CSV = "--format=csv,noheader,nounits"
_RECENT_SECONDS = 24 * 3600
_BURN_IN = "`dcgmi diag` tests them under load"


def _rows(text: str, width: int) -> list[list[str]]:
    rows = ([cell.strip() for cell in line.split(",")] for line in text.splitlines())
    return [row for row in rows if len(row) == width]


def judge_memory(errors: str, remapping: str) -> Result:
    """The two texts are nvidia-smi's answers. A GPU without ECC gives [N/A]."""
    counts = [(index, int(count)) for index, count in _rows(errors, 2) if count.isdecimal()]
    remapped = [
        (uuid, failure) for uuid, failure in _rows(remapping, 2) if failure in ("Yes", "No", "0", "1")
    ]
    faults = [
        f"GPU {index} has ecc.errors.uncorrected.volatile.total={count}" for index, count in counts if count
    ]
    faults += [
        f"{uuid} has remapped_rows.failure={failure}" for uuid, failure in remapped if failure in ("Yes", "1")
    ]
    if faults:
        return verdict("warn", "; ".join(faults), "gpu-memory-fault")
    if not counts:
        return skipped("nvidia-smi reports no ECC counts")
    rows = " and no failed row remapping" if remapped else ""
    return passed(f"no uncorrected ECC error{rows} on {counted(len(counts), 'GPU')}; {_BURN_IN}")


def judge_xids(log: str, uptime: float) -> Result:
    """A line whose time cannot be read counts as recent."""
    by_cause: dict[str, str] = {}
    for line in log.splitlines():
        stamp = re.match(r"\[ *(\d+)\.\d+\]", line)
        is_recent = not stamp or uptime - int(stamp[1]) < _RECENT_SECONDS
        cause = definite_cause(line) if is_recent and "Xid" in line else None
        if cause and causes.catalogue()[cause].action == "replace-node":  # others are faults of a job
            by_cause[cause] = line
    if by_cause:
        cause, line = by_cause.popitem()
        return verdict("warn", f"the kernel log has: {one_line(line, 300)}", cause)
    return passed("the kernel log has no Xid of a hardware fault from the last day")


def judge_nvlinks(status: str) -> Result:
    """A card that takes bridges has inactive links by design, unless others like it have more that are active."""
    gpus = []
    for block in re.split(r"(?m)^(?=GPU \d+:)", status):
        heading, links = re.match(r"GPU (\d+): ([^(\n]*)", block), re.findall(r"Link (\d+): (.*)", block)
        if heading and links:
            down = [f"Link {number}: {state.strip()}" for number, state in links if "inactive" in state]
            gpus.append((heading[1], heading[2], len(links) - len(down), down))
        elif heading and "all links are inactive" in block.lower():
            gpus.append((heading[1], heading[2], 0, ["all its links inactive"]))
    most = max((active for _, _, active, _ in gpus), default=0)
    if not most and not (
        len(gpus) > 1 and all(re.search("SXM|HBM|B[23]00|H200", name) for _, name, _, _ in gpus)
    ):
        return skipped("nvidia-smi shows no active NVLink")
    faults = [
        f"GPU {index} has {abbreviate(down, 3)}"
        for index, name, active, down in gpus
        if down and (0 < active < most or not re.search("PCI[eE]|NVL|RTX|Quadro|A40|A30", name))
    ]
    if faults:
        return verdict("warn", abbreviate(faults, 4), "nvlink-fault")
    return passed(f"{sum(active for _, _, active, _ in gpus)} NVLinks are active")


def judge_ports(ports: Mapping[str, Sequence[str]], chosen: str) -> Result:
    """Each port has its state, physical state and link layer. `chosen` is NCCL_IB_HCA."""
    if chosen:
        ports = {name: ports[name] for name in settings.nccl_ports(chosen, list(ports))}
    else:  # an adapter's spare Ethernet port is often left unplugged
        ports = {name: port for name, port in ports.items() if port[2] != "Ethernet" or "ACTIVE" in port[0]}
    if down := [
        f"{name} is {port[0]} ({port[1]})" for name, port in ports.items() if "ACTIVE" not in port[0]
    ]:
        return verdict(
            "warn", f"{abbreviate(down, 4)}, of {counted(len(ports), 'port')}", "infiniband-port-down"
        )
    return (
        passed(f"{counted(len(ports), 'port')} active") if ports else skipped("there is no InfiniBand port")
    )


async def _why_not_nvidia(context: Context) -> Result | None:
    gpus = await survey(context)
    if gpus.attached:
        return None
    return skipped("nvidia-smi lists no GPU" if gpus.usable else settings.why_none(gpus, context.variables))


async def _answer(context: Context, *arguments: str) -> str:
    run = await nvidia_smi(context, *arguments)
    return run.output if run and run.exit_code == 0 else ""


async def _memory(context: Context) -> Result:
    return await _why_not_nvidia(context) or judge_memory(
        await _answer(context, "--query-gpu=index,ecc.errors.uncorrected.volatile.total", _CSV),
        await _answer(context, "--query-remapped-rows=gpu_uuid,remapped_rows.failure", _CSV),
    )


async def _nvlinks(context: Context) -> Result:
    if reason := await _why_not_nvidia(context):
        return reason
    run = await nvidia_smi(
        context, "nvlink", "--status"
    )  # whatever its exit code, since a GPU's fault may set that
    return judge_nvlinks(run.output if run else "")


async def _xids(context: Context) -> Result:
    # A GPU that has fallen off the bus makes nvidia-smi fail.
    if not (await survey(context)).smi_error and (reason := await _why_not_nvidia(context)):
        return reason
    if program := shutil.which("dmesg", path=context.variables.get("PATH")):
        with contextlib.suppress(OSError):
            command = [
                "sh",
                "-c",
                'log=$("$0") && printf "%s\\n" "$log" | grep -a Xid || test -n "$log"',
                program,
            ]
            run = await context.runner.command(command, context.variables, context.options.timeout)
            if run.exit_code == 0:
                return judge_xids(run.output, time.monotonic())
    return skipped("the kernel log cannot be read")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


async def _infiniband(context: Context) -> Result:
    ports = {
        f"{port.parents[1].name}:{port.name}": [
            _read(port / name) for name in ("state", "phys_state", "link_layer")
        ]
        for port in sorted(INFINIBAND.glob("*/ports/*"))
    }
    readable = {name: port for name, port in ports.items() if port[0]}
    if not readable and not (gpus := await survey(context)).usable:
        return skipped(settings.why_none(gpus, context.variables))
    chosen = settings.nccl_setting("NCCL_IB_HCA", context.variables)
    return judge_ports(readable, chosen[0] if chosen else "")


_TORCH = ("install.distributed",)
CHECKS = (
    Check("gpu.ecc", "No GPU reports an uncorrected ECC error or a failed row remapping", _memory, _TORCH),
    Check("gpu.xid", "The kernel log has no recent Xid of a hardware fault", _xids, _TORCH),
    Check("gpu.nvlink", "No NVLink is down", _nvlinks, _TORCH),
    Check("gpu.infiniband", "No InfiniBand port is down", _infiniband, _TORCH),
)
