"""The facts about GPUs, gathered once, before any rank starts and without taking GPU memory."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from diagdist.probes.check import Context
from diagdist.probes.facts import Gpu, Survey
from diagdist.probes.judging import broken
from diagdist.processes.plan import Plan
from diagdist.processes.runner import Finished
from diagdist.report.sanitize import one_line
from diagdist.repro.scenarios import devices

_PCI = Path("/sys/bus/pci/devices")
_QUERY = ("--query-gpu=uuid,name,memory.free,driver_version", "--format=csv,noheader,nounits")


async def survey(context: Context) -> Survey:
    started = context.facts.gpu_surveys
    key = frozenset(context.variables.items())
    if key not in started:
        started[key] = asyncio.ensure_future(_gather(context, fork=not started and not context.options.full))
    found = await started[key]
    context.facts.gpus = context.facts.gpus or found
    return found


async def _gather(context: Context, fork: bool) -> Survey:
    listing = await _ask_nvidia_smi(context)
    torch = context.facts.torch
    if torch and not torch.cuda and not torch.hip:
        return listing
    plan = Plan(devices.cuda_devices, ranks=1, extra_seconds=30)
    outcome = await context.runner.run([plan], 1, context.variables, context.deadlines(plan), fork)
    if fork and (not outcome.ok or (listing.attached and not outcome.value["devices"])):
        outcome = await context.run(plan)
    if not outcome.ok:
        return replace(listing, breakdown=broken(outcome))
    facts = outcome.value
    seen = [Gpu(uuid, name, architecture=kind) for uuid, name, kind in facts["devices"]]
    loaded_nccl, nccl_file = facts["loaded_nccl"] or (None, None)
    return replace(
        listing,
        build=facts["build"],
        usable=with_free_memory(seen, listing.attached, context.variables),
        error=one_line(facts["error"]),
        nccl=facts["nccl"],
        loaded_nccl=loaded_nccl,
        nccl_file=nccl_file,
        architectures=tuple(facts["architectures"]),
        is_rocm=facts["is_rocm"],
        is_windows=facts["is_windows"],
        is_on_bus=os.path.exists("/dev/kfd") if facts["is_rocm"] else _nvidia_is_on_bus(),
    )


def _nvidia_is_on_bus() -> bool | None:
    """WSL and sandboxes have GPUs that are on no bus."""
    try:
        devices = [(path / "vendor").read_text() + (path / "class").read_text() for path in _PCI.iterdir()]
    except OSError:
        return None
    if any(device.startswith("0x10de\n0x03") for device in devices):
        return True
    return False if devices and not os.path.exists("/dev/dxg") else None


async def nvidia_smi(context: Context, *arguments: str) -> Finished | None:
    """None if there is no such program."""
    if program := shutil.which("nvidia-smi", path=context.variables.get("PATH")):
        with contextlib.suppress(OSError):
            return await context.runner.command(
                [program, *arguments], context.variables, context.options.timeout
            )
    return None


async def _ask_nvidia_smi(context: Context) -> Survey:
    run = await nvidia_smi(context, *_QUERY)
    if run is None or run.exit_code == 0:
        return parse_listing(run.output if run else "")
    words = one_line(run.output, 300) or f"exit code {run.exit_code}"
    return Survey(smi_error=words if run.exit_code else "it did not answer")


def parse_listing(text: str) -> Survey:
    rows = [row for line in text.splitlines() if len(row := [cell.strip() for cell in line.split(",")]) == 4]
    attached = tuple(Gpu(uuid, name, int(free) if free.isdecimal() else None) for uuid, name, free, _ in rows)
    return Survey(attached=attached, driver=rows[0][3] if rows else None)


def with_free_memory(
    seen: list[Gpu], attached: tuple[Gpu, ...], variables: Mapping[str, str]
) -> tuple[Gpu, ...]:
    """Older torch gives no UUID. Both number identical cards alike, so the index serves then."""
    by_uuid = {gpu.uuid.removeprefix("GPU-"): gpu for gpu in attached}
    by_index = {str(n): gpu for n, gpu in enumerate(attached)} if len({g.name for g in attached}) == 1 else {}
    order = variables.get("CUDA_VISIBLE_DEVICES", ",".join(by_index)).replace(" ", "").split(",")
    indexes = dict(enumerate(order))
    listed = (
        by_uuid.get(gpu.uuid) if gpu.uuid else by_index.get(indexes.get(n, "")) for n, gpu in enumerate(seen)
    )
    return tuple(
        replace(gpu, free_mb=other.free_mb) if other else gpu for gpu, other in zip(seen, listed, strict=True)
    )
