"""What accelerators torch can use, found without taking memory on any."""

from typing import Any, Dict


def cuda_devices(rank: int, world_size: int) -> object:
    import torch
    import torch.distributed as dist

    build = torch.version.cuda or getattr(torch.version, "hip", None)
    facts: Dict[str, Any] = {"build": build, "devices": [], "error": "", "nccl": None}
    if build:
        try:
            torch.cuda.init()  # device_count() alone may only ask NVML
            for index in range(torch.cuda.device_count()):
                device = torch.cuda.get_device_properties(index)
                facts["devices"].append({"name": device.name, "uuid": str(getattr(device, "uuid", ""))})
        except Exception as error:
            facts["error"] = str(error).strip()
    if dist.is_nccl_available():
        version = torch.cuda.nccl.version()
        if isinstance(version, int):  # before torch 1.10
            version = (version // 1000, version % 1000 // 100, version % 100)
        facts["nccl"] = ".".join(map(str, version))
    return facts


def xla_devices(rank: int, world_size: int) -> object:
    import torch_xla.runtime

    kind = torch_xla.runtime.device_type()
    return {"kind": kind, "count": torch_xla.runtime.addressable_runtime_device_count() if kind else 0}
