"""Is the interpreter, and the torch in it, whole?"""

import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import platform
import re
import signal
import sys


def describe_python(rank: int, world_size: int) -> object:
    related = re.compile(
        r"torch|lightning|accelerate|deepspeed|transformers|numpy|triton|nccl|^nvidia-(cuda-runtime|cudnn)|^mkl|etcd",
        re.IGNORECASE,
    )
    packages = {}
    for distribution in importlib.metadata.distributions():
        # The folder's name is enough to pass over the rest, whose metadata is slow to parse.
        if related.search(os.path.basename(str(getattr(distribution, "_path", "torch"))).replace("_", "-")):
            name = distribution.metadata["Name"]
            if name and related.search(name):
                packages[name.lower().replace("_", "-")] = distribution.version
    return {
        "python": platform.python_version(),
        "executable": sys.executable,
        "prefix": sys.prefix,
        "packages": packages,
    }


def import_torch(rank: int, world_size: int) -> object:
    import torch

    origin = getattr(torch, "__file__", None) or ", ".join(getattr(torch, "__path__", []))
    assert hasattr(torch, "_C") and hasattr(torch, "version"), f"{origin} is not the real torch package"
    assert (torch.tensor([1.0, 2.0]) * 3).tolist() == [3.0, 6.0], "torch computes wrong values"
    return {
        "version": str(torch.__version__),
        "location": os.path.dirname(origin),
        "commit": torch.version.git_version,
        "debug": torch.version.debug,
        "cuda": torch.version.cuda,
        "hip": getattr(torch.version, "hip", None),
    }


def distributed_is_built(rank: int, world_size: int) -> None:
    import torch.distributed as dist

    assert dist.is_available(), "torch.distributed.is_available() is False"


def backends(rank: int, world_size: int) -> object:
    import torch.distributed as dist

    names = ["gloo", "nccl", "mpi", "ucc", "xccl"]
    built = [name for name in names if getattr(dist, f"is_{name}_available", bool)()]
    assert built, "this torch has no distributed backend"
    return built


def import_launcher(rank: int, world_size: int) -> object:
    for name in ["elastic.multiprocessing", "elastic.rendezvous", "elastic.timer", "launcher.api", "launch"]:
        importlib.import_module(f"torch.distributed.{name}")
    run = importlib.import_module("torch.distributed.run")
    return {
        "default_port": run.get_args_parser().get_default("master_port"),
        "standalone_port_is_fixed": '= "localhost:29400"' in inspect.getsource(run),
    }


def launcher_signals(rank: int, world_size: int) -> object:
    from torch.distributed.elastic.multiprocessing import api

    # These choose the signals that the launcher really sends here.
    choosers = [getattr(api, name, None) for name in ["_get_default_signal", "_get_kill_signal"]]
    sent = [signal.Signals(choose()).name for choose in choosers if choose]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.signal(number, lambda *_: None))
    named = sorted(set(re.findall(r"\bSIG[A-Z]{3,5}\b", inspect.getsource(api))))
    return {
        "sent": sent,
        "present": [name for name in named if hasattr(signal, name)],
        "absent": [name for name in named if not hasattr(signal, name)],
    }


def launcher_settings(rank: int, world_size: int) -> None:
    """Let torchrun read the PET_* variables as it would for a job, without starting one."""
    from torch.distributed import run
    from torch.distributed.elastic import rendezvous
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    arguments = run.parse_args(["train.py"])
    if arguments.master_port is None:
        arguments.master_port = 29500
    config = run.config_from_args(arguments)[0]
    parse_rendezvous_endpoint(config.rdzv_endpoint, 29400)
    known = rendezvous.rendezvous_handler_registry._registry
    assert config.rdzv_backend in known, f"unknown rendezvous backend {config.rdzv_backend!r}"
    assert config.nproc_per_node > 0, f"torchrun would start {config.nproc_per_node} workers"
    assert config.monitor_interval > 0, "the monitor interval must be positive"


def import_accelerate(rank: int, world_size: int) -> None:
    from accelerate import Accelerator

    assert callable(Accelerator)


def import_lightning(rank: int, world_size: int) -> None:
    name = "lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"
    assert callable(importlib.import_module(name).Trainer)


def import_trainer(rank: int, world_size: int) -> None:
    from transformers import Trainer

    assert callable(Trainer)
