"""Launchers that are called from Python. Each starts `worker` once for every rank."""

import concurrent.futures
import multiprocessing
from typing import Any


def torch_spawn(worker: Any, world_size: int) -> None:
    import torch.multiprocessing

    torch.multiprocessing.spawn(worker, nprocs=world_size)


def process_pool(worker: Any, world_size: int) -> None:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(world_size, mp_context=context) as pool:
        list(pool.map(worker, range(world_size)))


def xla_spawn(worker: Any, world_size: int) -> None:
    import torch_xla.distributed.xla_multiprocessing as xmp

    xmp.spawn(worker)


def etcd_launch(worker: Any, world_size: int) -> None:
    from torch.distributed.elastic.rendezvous.etcd_server import EtcdServer
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    server = EtcdServer()
    server.start()
    try:
        rendezvous = {"rdzv_backend": "etcd", "rdzv_endpoint": server.get_endpoint(), "run_id": "check"}
        config = LaunchConfig(1, 1, world_size, max_restarts=0, monitor_interval=0.1, **rendezvous)
        elastic_launch(config, worker)()
    finally:
        server.stop()
