"""The key-value stores through which ranks find each other."""

import os
import time
from typing import Any


def exchange(store: Any, rank: int, world_size: int) -> None:
    store.set(f"rank{rank}", str(rank * 10))
    seen = [int(store.get(f"rank{other}")) for other in range(world_size)]
    assert seen == [other * 10 for other in range(world_size)], f"the store returned {seen}"
    store.add("done", 1)
    while rank == 0 and store.add("done", 0) < world_size:  # the server must outlive its clients
        time.sleep(0.01)


def tcp_store(rank: int, world_size: int, **options: bool) -> object:
    import torch.distributed as dist

    if options and "use_libuv" not in (dist.TCPStore.__init__.__doc__ or ""):
        return {"skip": "this torch has no choice of TCPStore server"}
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(host, port, world_size, rank == 0, **options)
    exchange(store, rank, world_size)
    return {"libuv": getattr(store, "libuvBackend", None)}


def tcp_store_with_libuv(rank: int, world_size: int) -> object:
    return tcp_store(rank, world_size, use_libuv=True)


def tcp_store_without_libuv(rank: int, world_size: int) -> object:
    return tcp_store(rank, world_size, use_libuv=False)


def file_store(rank: int, world_size: int) -> None:
    import torch.distributed as dist

    exchange(dist.FileStore(os.environ["STORE_FILE"], world_size), rank, world_size)
